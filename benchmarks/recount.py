"""What a file of clicks must give, worked out in two passes. It imports nothing of adflow.

Unlike the recount of the tests it knows no commands, zones or closed days, and so copes with 20 million.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache

from tests.recount.clicks import rank

MINUTE_MS = 60_000
_DAY_MINUTES = 1440


@dataclass(frozen=True)
class Recount:
    """Days are ISO text, in UTC. A minute is whole minutes since the epoch."""

    pairs: int
    # user -> the day they are banned from
    bans: dict[str, str]
    # (day, province, city, ad) -> (gross, valid)
    counts: dict[tuple[str, str, str, str], tuple[int, int]]
    # (ad, minute) -> valid, where there are any
    minutes: dict[tuple[str, int], int]
    last_minute: int
    # banned user -> all their clicks
    bot_clicks: dict[str, int]

    def ledger(self) -> dict[str, int]:
        gross, valid = map(sum, zip(*self.counts.values(), strict=True))
        return {
            "read": gross,
            "valid": valid,
            "invalid": gross - valid,
            "rejected": 0,
            "skipped": 0,
            "in_flight": 0,
        }

    def top(self) -> dict[tuple[str, str], list[tuple[str, int]]]:
        """(day, province) -> its three best (ad, valid clicks)."""
        return {place: best for place, ads in by_province(self.counts).items() if (best := rank(ads, 3))}

    def hour(self, last_minute: int) -> dict[str, list[int]]:
        """ad -> its 60 counts up to `last_minute`."""
        ads: defaultdict[str, list[int]] = defaultdict(lambda: [0] * 60)
        for (ad, minute), clicks in self.minutes.items():
            if last_minute - 60 < minute <= last_minute:
                ads[ad][minute - last_minute - 1] = clicks
        return dict(ads)


def recount(lines: Callable[[], Iterable[str]], threshold: int) -> Recount:
    """`lines` is called once for each pass."""
    pairs, bans = _find_bans(lines(), threshold)
    gross: Counter[tuple[str, str, str, str]] = Counter()
    invalid: Counter[tuple[str, str, str, str]] = Counter()
    minutes: Counter[tuple[str, int]] = Counter()
    bot_clicks: Counter[str] = Counter()
    last_minute = 0
    for line in lines():
        time_ms, province, city, user, ad = line.split(",")
        minute = int(time_ms) // MINUTE_MS
        day = day_name(minute // _DAY_MINUTES)
        last_minute = max(last_minute, minute)
        gross[day, province, city, ad] += 1
        if user in bans:
            bot_clicks[user] += 1
        if user in bans and day >= bans[user]:
            invalid[day, province, city, ad] += 1
        else:
            minutes[ad, minute] += 1
    counts = {key: (clicks, clicks - invalid[key]) for key, clicks in gross.items()}
    return Recount(pairs, bans, counts, dict(minutes), last_minute, dict(bot_clicks))


def by_province(
    counts: dict[tuple[str, str, str, str], tuple[int, int]],
) -> dict[tuple[str, str], Counter[str]]:
    """(day, province) -> the valid clicks of each ad."""
    places: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for (day, province, _, ad), (_, valid) in counts.items():
        places[day, province][ad] += valid
    return places


@cache
def day_name(days_since_epoch: int) -> str:
    return datetime.fromtimestamp(days_since_epoch * 86_400, UTC).date().isoformat()


def _find_bans(lines: Iterable[str], threshold: int) -> tuple[int, dict[str, str]]:
    """The number of distinct (day, user, ad), and each offender's first day of offence."""
    clicks = Counter(
        f"{int(time_ms) // MINUTE_MS // _DAY_MINUTES},{pair}"
        for time_ms, _, _, pair in (line.split(",", 3) for line in lines)
    )
    offences = (key.split(",") for key, count in clicks.items() if count > threshold)
    latest_first = sorted(((day_name(int(day)), user) for day, user, _ in offences), reverse=True)
    return len(clicks), {user: day for day, user in latest_first}
