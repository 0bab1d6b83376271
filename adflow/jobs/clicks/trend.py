"""Valid clicks per ad and minute: how they are counted, and how an hour of them is read.

A local hour is known by its first minute since the epoch. So the hour that daylight saving repeats is two
hours, and a zone that is half an hour off UTC still has hours that start on the hour.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from heapq import merge
from itertools import groupby
from operator import itemgetter
from zoneinfo import ZoneInfo

from adflow.engine.batch import Batch
from adflow.engine.days.dates import MINUTE_MS, day_of_minute, next_day, start_of
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key
from adflow.jobs.clicks.tables import DAY_HOURS, INVALID_HOURS, TREND, UNKNOWN_HOUR, hour_key

# ((ad, minute), clicks)
MinuteSums = list[tuple[tuple[str, int], int]]

# An ad, and its valid clicks in each of 60 minutes.
Series = tuple[str, list[int]]


def add_to_minutes(batch: Batch, sums: Mapping[str, MinuteSums], sign: int) -> int:
    """Add each day's gross clicks, or with a `sign` of -1 take off its invalid ones. Gives their total."""
    total = 0
    for day, items in sums.items():
        total += _add_to_hours(batch, day, items, invalid=sign < 0)
        prefixes = {hour: join_key(day, hour_key(hour), "") for hour in {m // 60 for (_, m), _ in items}}
        keys = [prefixes[minute // 60] + ad for (ad, minute), _ in items]
        rows = batch.rows(TREND).load(set(keys))
        for key, ((_, minute), clicks) in zip(keys, items, strict=True):
            if key not in rows:
                rows[key] = [0] * 60
            rows[key][minute % 60] += sign * clicks
        batch.rows(TREND).update(rows)
    return total


def lacks_hours(view: View, day: str) -> bool:
    """Whether this shard counted some of the day's invalid clicks without their hour."""
    return bool(view.rows(DAY_HOURS).get(join_key(day, UNKNOWN_HOUR)))


def _add_to_hours(batch: Batch, day: str, items: MinuteSums, *, invalid: bool) -> int:
    """Gives their total."""
    hour_of, table = hour_of_minutes(day, batch.settings.zone), batch.rows(DAY_HOURS)
    by_hour: defaultdict[str, int] = defaultdict(int)
    for (_, minute), clicks in items:
        by_hour[hour_of[minute]] += clicks
    keys = [join_key(day, hour) for hour in by_hour]
    rows = table.load(keys)
    for key, clicks in zip(keys, by_hour.values(), strict=True):
        rows.setdefault(key, [0, 0])[invalid] += clicks
    table.update(rows)
    if invalid:
        by_ad: Counter[str] = Counter()
        for (ad, minute), clicks in items:
            by_ad[join_key(day, hour_of[minute], ad)] += clicks
        by_ad.update(batch.rows(INVALID_HOURS).load(by_ad))
        batch.rows(INVALID_HOURS).update({key: clicks or None for key, clicks in by_ad.items()})
    return sum(by_hour.values())


def read_series(view: View, last_minute: int, ads: Sequence[str] = (), after: str = "") -> Iterator[Series]:
    """The hour up to `last_minute` for each ad beyond `after` that has a valid click in it, in key order.

    It reads rows only as they are needed. An ad has at most three: one for each day and hour in the window.
    """
    first_minute, zone = last_minute - 59, view.settings.zone
    hours = {(day_of_minute(minute, zone), minute // 60) for minute in range(first_minute, last_minute + 1)}
    rows = merge(*(hour_rows(view, day, hour, ads, after) for day, hour in hours))
    for ad, own_rows in groupby(rows, itemgetter(0)):
        series: list[int] = []
        for _, hour, counts in own_rows:
            # This is where the hour's first minute falls in the window. It is negative if before the window.
            shift = hour * 60 - first_minute
            part = counts[-shift:] + [0] * -shift if shift < 0 else [0] * shift + counts[: 60 - shift]
            series = list(map(int.__add__, series, part)) if series else part
        if any(series):
            yield ad, series


def hour_rows(
    view: View, day: str, hour: int, ads: Sequence[str], after: str
) -> Iterator[tuple[str, int, list[int]]]:
    """The ad, the hour and the 60 counts of each stored row beyond the ad `after`."""
    table, prefix = view.rows(TREND), join_key(day, hour_key(hour), "")
    rows: Iterable[tuple[str, list[int]]]
    if ads:
        rows = table.load([prefix + ad for ad in ads if ad > after]).items()
    else:
        rows = table.scan(day, hour_key(hour), after=prefix + after)
    return ((key.removeprefix(prefix), hour, counts) for key, counts in rows)


@lru_cache(maxsize=1024)
def hours_of(day: str, zone: ZoneInfo) -> dict[str, range]:
    """The minutes of each of the day's hours, by the hour's key, in order."""

    def on_the_clock(minute: int) -> tuple[str, str]:
        text = name_minute(minute, zone)
        return text[:13], text[19:]

    # A clock that is put back just after midnight returns to the day for another hour.
    minutes = range(start_of(day, zone) // MINUTE_MS, start_of(next_day(day), zone) // MINUTE_MS + 120)
    runs = (list(run) for (hour, _), run in groupby(minutes, on_the_clock) if hour.startswith(day))
    return {f"{run[0]:08}": range(run[0], run[-1] + 1) for run in runs}


@lru_cache(maxsize=64)
def hour_of_minutes(day: str, zone: ZoneInfo) -> dict[int, str]:
    return {minute: hour for hour, minutes in hours_of(day, zone).items() for minute in minutes}


def name_minute(minute: int, zone: ZoneInfo) -> str:
    return datetime.fromtimestamp(minute * 60, zone).isoformat()


@lru_cache(maxsize=128)
def minute_label(minute: int, zone: ZoneInfo) -> str:
    return f"{datetime.fromtimestamp(minute * 60, zone):%H:%M}"
