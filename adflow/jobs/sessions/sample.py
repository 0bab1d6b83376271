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
    """Each hour's places in the sample: by largest remainder, with ties to the earlier hour."""
    total = sum(hours.values())
    places = {hour: size * count // total for hour, count in hours.items()}
    by_remainder = sorted(hours, key=lambda hour: (-(size * hours[hour] % total), hour))
    for hour in by_remainder[: size - sum(places.values())]:
        places[hour] += 1
    return {hour: count for hour, count in places.items() if count}


class Draw:
    """Holds the lowest hashes of each hour, and more of all hours together.

    An hour's places are known only at the end. They are in proportion to its sessions, as its share of the
    lowest hashes nearly is, so with room to spare these almost always hold the whole sample.
    """

    def __init__(self, per_hour: int, overall: int) -> None:
        self._per_hour, self._overall = per_hour, overall
        self._lowest: defaultdict[str, list[Candidate]] = defaultdict(list)
        # For each hour that is full, the hash that a candidate has to be under.
        self.bars: dict[str, str] = {}

    def add(self, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            for hour in (candidate[1], _ANY_HOUR):
                if candidate[0] < self.bars.get(hour, _ABOVE_EVERY_HASH):
                    self._lowest[hour].append(candidate)
        for hour, lowest in self._lowest.items():
            room = self._overall if hour == _ANY_HOUR else self._per_hour
            if len(lowest) > room:
                lowest.sort(key=itemgetter(0))
                del lowest[room:]
                # Rounded up to a few digits, as the bars are sent with every slice.
                self.bars[hour] = lowest[-1][0][:8] + _ABOVE_EVERY_HASH

    def winners(self, places: Mapping[str, int]) -> list[Candidate] | None:
        """By start hour, then by hash. None if an hour has more places than candidates."""
        by_hour: defaultdict[str, dict[str, Candidate]] = defaultdict(dict)
        for candidate in chain.from_iterable(self._lowest.values()):
            by_hour[candidate[1]][candidate[0]] = candidate
        if any(len(by_hour[hour]) < count for hour, count in places.items()):
            return None
        return [each for hour in sorted(places) for each in sorted(by_hour[hour].values())[: places[hour]]]


def find_candidates(
    sessions: Sessions, hours: list[str], seed: str, bars: Mapping[str, str]
) -> list[Candidate]:
    any_hour_bar = bars.get(_ANY_HOUR, _ABOVE_EVERY_HASH)
    own_bars = {hour: max(any_hour_bar, bars.get(hour, _ABOVE_EVERY_HASH)) for hour in set(hours)}
    hashes = [sha256(f"{seed}\t{who}".replace("\t", "\0").encode()).hexdigest() for who in sessions]
    return [
        [hash_, hour, who, *sessions[who][:KEYWORDS]]
        for hash_, hour, who in zip(hashes, hours, sessions, strict=True)
        if hash_ < own_bars[hour]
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
    return [_describe(view, days, *winner[2:]) for winner in winners]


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
