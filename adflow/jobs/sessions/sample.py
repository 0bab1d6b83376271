"""The random sample: shared among start hours, and within an hour the sessions with the lowest hashes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from hashlib import sha256
from heapq import nsmallest
from itertools import chain
from operator import itemgetter
from typing import Any
from zoneinfo import ZoneInfo

from adflow.engine.days.dates import day_of
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.jobs.sessions.selection import Sessions, session_days
from adflow.jobs.sessions.tables import CLICKS, FIRST_MS, KEYWORDS, LAST_MS, SESSIONS, STEPS, session_key

# The most keywords, and the most categories, that are listed for one session.
MAX_LISTED = 100

# [hash, start hour, user and session, first ms, last ms, steps]
Candidate = list[Any]

_QUARTER_HOUR_MS = 900_000
_ANY_HOUR = ""
_ABOVE_EVERY_HASH = "g"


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
