"""A task's work on one slice of a shard: it picks the sessions, and finds their lengths and categories."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from hashlib import sha256
from heapq import nlargest, nsmallest
from itertools import chain
from math import inf
from operator import itemgetter
from typing import Any, TypedDict
from zoneinfo import ZoneInfo

from adflow.engine.days.dates import day_of
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.sessions.tables import (
    CLICKS,
    FIRST_MS,
    KEYWORDS,
    LAST_MS,
    ORDERS,
    PAYMENTS,
    PROFILES,
    SESSION_DAYS,
    SESSIONS,
    STEP_BUCKETS,
    STEPS,
    VISIT_BUCKETS_S,
    session_key,
    slot_key,
)
from adflow.jobs.sessions.task import PROFILE_KEYS, Task

# A session's row, summed over its days and pages, by its user and session id, joined as in a key.
Sessions = dict[str, list[Any]]

TOP = 10
MEASURES = {"clicks": CLICKS, "orders": ORDERS, "payments": PAYMENTS}

# The cutoffs are sent with every slice, so only a few thousand categories can be followed at once.
_MAX_CUTOFF_CHARACTERS = 200_000

# [clicks, session, user]
Clicker = Sequence[Any]

# The most keywords, and the most categories, that are listed for one session.
MAX_LISTED = 100

# [hash, start hour, user and session, first ms, last ms, steps]
Candidate = list[Any]

_QUARTER_HOUR_MS = 900_000
_ANY_HOUR = ""
_ABOVE_EVERY_HASH = "g"


def session_days(view: View, task: Task) -> dict[str, int]:
    """The stored days within the task's dates, and the rows of each."""
    days = view.rows(SESSION_DAYS).scan()
    return {day: rows for day, rows in days if task.get("startDate", day) <= day <= task.get("endDate", day)}


def select(view: View, task: Task, slots: Sequence[int]) -> Sessions:
    """The sessions from the first slot up to the second that pass every filter."""
    keywords, categories = set(task.get("keywords", ())), set(task.get("categoryIds", ()))
    sessions: Sessions = {}
    for day in session_days(view, task):
        for who, row in _read_day(view, day, slots):
            if (known := sessions.setdefault(who, row)) is not row:
                _merge(known, row, keywords)
    if keywords:
        sessions = {who: row for who, row in sessions.items() if not keywords.isdisjoint(row[KEYWORDS])}
    if categories:
        sessions = {who: row for who, row in sessions.items() if not categories.isdisjoint(row[CLICKS])}
    if not PROFILE_KEYS.isdisjoint(task):
        users = [who.partition("\t")[0] for who in sessions]
        fits = _profile_filter(task)
        kept = {user for user, facts in view.rows(PROFILES).load(set(users)).items() if fits(*facts)}
        sessions = {who: sessions[who] for who, user in zip(sessions, users, strict=True) if user in kept}
    return sessions


def _profile_filter(task: Task) -> Callable[..., bool]:
    """A fact that is missing fails the filters on it, and no others."""
    any_age = "startAge" not in task and "endAge" not in task
    youngest, oldest = task.get("startAge", -inf), task.get("endAge", inf)
    professionals, cities = set(task.get("professionals", ())), set(task.get("cities", ()))

    def fits(age: float | None, professional: str | None, city: str | None, sex: str | None) -> bool:
        return (
            (any_age or (age is not None and youngest <= age <= oldest))
            and (not professionals or professional in professionals)
            and (not cities or city in cities)
            and task.get("sex", sex) == sex
        )

    return fits


def _read_day(view: View, day: str, slots: Sequence[int]) -> Iterator[tuple[str, list[Any]]]:
    start, stop = (join_key(day, slot_key(slot)) for slot in slots)
    skip = len(start) + 1
    for key, row in view.rows(SESSIONS).scan(day, after=start, before=stop):
        yield key[skip:] if row[STEPS] else key[skip:].rpartition("\t")[0], row


def _merge(known: list[Any], row: list[Any], keywords: set[str]) -> None:
    """Add a row to its session. Only the task's keywords are kept, since a bot can search without end."""
    known[FIRST_MS] = min(known[FIRST_MS], row[FIRST_MS])
    known[LAST_MS] = max(known[LAST_MS], row[LAST_MS])
    known[STEPS] += row[STEPS]
    known[KEYWORDS] = keywords.intersection([*known[KEYWORDS], *row[KEYWORDS]])
    for column in (CLICKS, ORDERS, PAYMENTS):
        counts = known[column]
        for category, count in row[column].items():
            counts[category] = counts.get(category, 0) + count


def count_categories(sessions: Sessions) -> dict[str, dict[str, int]]:
    """For each measure, each category's total."""
    measures: dict[str, dict[str, int]] = {}
    for measure, column in MEASURES.items():
        totals = measures[measure] = {}
        for counts in [row[column] for row in sessions.values() if row[column]]:
            for category in counts:
                totals[category] = totals.get(category, 0) + counts[category]
    return measures


def top_categories(measures: Mapping[str, Mapping[str, int]]) -> list[dict[str, Any]]:
    """The top categories by clicks, then orders, then payments, then id."""
    clicks, orders, payments = (measures[measure] for measure in MEASURES)

    def score(category: str) -> tuple[int, int, int]:
        return clicks.get(category, 0), orders.get(category, 0), payments.get(category, 0)

    categories = {*clicks, *orders, *payments}
    floor = min(nlargest(TOP, map(score, categories)), default=(0, 0, 0))
    contenders = (category for category in categories if score(category) >= floor)
    ranked = nsmallest(TOP, contenders, key=lambda each: (*(-count for count in score(each)), id_order(each)))
    return [
        {"category": category, **dict(zip(MEASURES, score(category), strict=True))} for category in ranked
    ]


class TopSessions:
    """Follows the given categories; or else every category, unless there turn out to be too many."""

    def __init__(self, categories: Collection[str] | None = None) -> None:
        self.follows_all = categories is None
        # By category, the clicks and id of the last session in a full top.
        self.cutoffs: dict[str, tuple[int, str]] = dict.fromkeys(categories or (), (0, ""))
        self._tops: dict[str, list[Clicker]] = {}

    def add(self, found: Mapping[str, list[Clicker]]) -> None:
        for category, clickers in found.items():
            top = self._tops[category] = _top([*self._tops.get(category, ()), *clickers])
            self.cutoffs[category] = (top[-1][0], top[-1][1]) if len(top) == TOP else (0, "")
        if self.follows_all and found and len(str(self.cutoffs)) > _MAX_CUTOFF_CHARACTERS:
            self.follows_all, self.cutoffs, self._tops = False, {}, {}

    def of(self, category: str) -> list[dict[str, Any]]:
        top = self._tops.get(category, ())
        return [{"session": session, "user": user, "clicks": clicks} for clicks, session, user in top]


def find_clickers(
    sessions: Sessions, cutoffs: Mapping[str, Sequence[Any]], follows_all: bool
) -> dict[str, list[Clicker]]:
    """For each category that is followed, the top sessions among those that reach its cutoff."""
    floors = {category: clicks for category, (clicks, _) in cutoffs.items()}
    last = {category: id_order(session) for category, (_, session) in cutoffs.items()}
    otherwise = 0 if follows_all else float("inf")
    found: dict[str, list[Clicker]] = {}
    for who, row in sessions.items():
        for category, clicks in row[CLICKS].items():
            if clicks >= (floor := floors.get(category, otherwise)):
                user, session = split_key(who)
                if clicks > floor or id_order(session) <= last[category]:
                    found.setdefault(category, []).append((clicks, session, user))
    return {category: _top(each) if len(each) > TOP else each for category, each in found.items()}


def _top(clickers: Iterable[Clicker]) -> list[Clicker]:
    return nsmallest(TOP, clickers, key=lambda each: (-each[0], id_order(each[1]), id_order(each[2])))


def share_out(size: int, hours: Mapping[str, int]) -> dict[str, int]:
    """Each hour's quota in the sample. It goes by largest remainder, and a tie to the earlier hour."""
    total = sum(hours.values())
    quotas = {hour: size * count // total for hour, count in hours.items()}
    by_remainder = sorted(hours, key=lambda hour: (-(size * hours[hour] % total), hour))
    for hour in by_remainder[: size - sum(quotas.values())]:
        quotas[hour] += 1
    return {hour: count for hour, count in quotas.items() if count}


class Draw:
    """Holds the lowest hashes of each hour, and more of all hours together.

    An hour's quota is known only at the end, and is in proportion to its sessions. Its share of the lowest
    hashes is nearly in that proportion too, so with room to spare they almost always hold the whole sample.
    """

    def __init__(self, per_hour: int, overall: int) -> None:
        self._per_hour, self._overall = per_hour, overall
        self._lowest: defaultdict[str, list[Candidate]] = defaultdict(list)
        # For each hour that is full, the hash that a candidate has to be under.
        self.cutoffs: dict[str, str] = {}

    def add(self, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            hash_, start_hour, *_ = candidate
            for hour in (start_hour, _ANY_HOUR):
                if hash_ < self.cutoffs.get(hour, _ABOVE_EVERY_HASH):
                    self._lowest[hour].append(candidate)
        for hour, lowest in self._lowest.items():
            room = self._overall if hour == _ANY_HOUR else self._per_hour
            if len(lowest) > room:
                lowest.sort(key=itemgetter(0))
                del lowest[room:]
                # A cutoff is rounded up to a few digits, because it is sent with every slice.
                self.cutoffs[hour] = lowest[-1][0][:8] + _ABOVE_EVERY_HASH

    def winners(self, quotas: Mapping[str, int]) -> list[Candidate] | None:
        """The sample, by start hour and then by hash. None if an hour has too few candidates."""
        by_hour: defaultdict[str, dict[str, Candidate]] = defaultdict(dict)
        for candidate in chain.from_iterable(self._lowest.values()):
            hash_, start_hour, *_ = candidate
            by_hour[start_hour][hash_] = candidate
        if any(len(by_hour[hour]) < count for hour, count in quotas.items()):
            return None
        return [each for hour in sorted(quotas) for each in sorted(by_hour[hour].values())[: quotas[hour]]]


def find_candidates(
    sessions: Sessions, hours: list[str], seed: str, cutoffs: Mapping[str, str]
) -> list[Candidate]:
    any_hour_cutoff = cutoffs.get(_ANY_HOUR, _ABOVE_EVERY_HASH)
    own_cutoffs = {hour: max(any_hour_cutoff, cutoffs.get(hour, _ABOVE_EVERY_HASH)) for hour in set(hours)}
    hashes = [sha256(f"{seed}\t{who}".replace("\t", "\0").encode()).hexdigest() for who in sessions]
    return [
        [hash_, hour, who, *sessions[who][:KEYWORDS]]
        for hash_, hour, who in zip(hashes, hours, sessions, strict=True)
        if hash_ < own_cutoffs[hour]
    ]


def start_hours(rows: Iterable[list[Any]], zone: ZoneInfo) -> list[str]:
    return [_hour_of(row[FIRST_MS] // _QUARTER_HOUR_MS, zone) for row in rows]


@lru_cache(maxsize=1 << 16)
def _hour_of(quarter: int, zone: ZoneInfo) -> str:
    """Every zone's hours begin on a quarter hour of UTC."""
    return datetime.fromtimestamp(quarter * _QUARTER_HOUR_MS // 1000, zone).strftime("%Y-%m-%d %H")


def describe_sessions(view: View, winners: Sequence[Candidate]) -> list[dict[str, Any]]:
    """The sample's entries for sessions of this shard."""
    days = list(session_days(view, {}))
    return [_describe(view, days, who, *totals) for _, _, who, *totals in winners]


def _describe(view: View, days: list[str], who: str, *totals: int) -> dict[str, Any]:
    zone, rows = view.settings.zone, view.rows(SESSIONS)
    first_day, last_day = day_of(totals[FIRST_MS], zone), day_of(totals[LAST_MS], zone)
    keywords: list[str] = []
    categories: list[str] = []
    for key in (session_key(day, who) for day in days if first_day <= day <= last_day):
        for _, row in chain(rows.load([key]).items(), rows.scan(key)):
            keywords = nsmallest(MAX_LISTED + 1, {*keywords, *row[KEYWORDS]})
            categories = nsmallest(MAX_LISTED + 1, {*categories, *row[CLICKS]}, key=id_order)
    user, session = split_key(who)
    return {
        "session": session,
        "user": user,
        "start_time": datetime.fromtimestamp(totals[FIRST_MS] // 1000, zone).isoformat(),
        "seconds": (totals[LAST_MS] - totals[FIRST_MS]) // 1000,
        "steps": totals[STEPS],
        "search_keywords": keywords[:MAX_LISTED],
        "click_category_ids": categories[:MAX_LISTED],
        "truncated": max(len(keywords), len(categories)) > MAX_LISTED,
    }


class Tally(TypedDict):
    # The keys are "visit_length", "step_length", "hours" and the measures of categories. Slices add up.
    counts: dict[str, dict[str, int]]
    candidates: list[Candidate]
    clickers: dict[str, list[Clicker]]


def tally_sessions(
    view: View,
    task: Task,
    slots: Sequence[int],
    hash_cutoffs: Mapping[str, str],
    click_cutoffs: Mapping[str, Sequence[Any]],
    follows_all: bool,
) -> Tally:
    """The cutoffs are those of `Draw` and `TopSessions`: they keep out the sessions that cannot win."""
    sessions = select(view, task, slots)
    rows = sessions.values()
    hours = start_hours(rows, view.settings.zone)
    counts = {
        "visit_length": _bucket([(row[LAST_MS] - row[FIRST_MS]) // 1000 for row in rows], VISIT_BUCKETS_S),
        "step_length": _bucket([row[STEPS] for row in rows], STEP_BUCKETS),
        "hours": Counter(hours),
        **count_categories(sessions),
    }
    return Tally(
        counts=counts,
        candidates=find_candidates(sessions, hours, task["seed"], hash_cutoffs),
        clickers=find_clickers(sessions, click_cutoffs, follows_all),
    )


def _bucket(values: list[int], buckets: Mapping[str, float]) -> dict[str, int]:
    names, ends = list(buckets), list(buckets.values())
    counts = dict.fromkeys(names, 0)
    for value, count in Counter(values).items():
        counts[names[bisect_left(ends, value)]] += count
    return counts
