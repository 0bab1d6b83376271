"""Counts valid clicks per ad and minute, and what the hours of a day need beside those."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from adflow.engine.batch import Batch
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key
from adflow.jobs.clicks.hours import DAY_HOURS, INVALID_HOURS, UNKNOWN_HOUR, hour_of_minutes
from adflow.jobs.clicks.tables import TREND, hour_key

# ((ad, minute), clicks)
MinuteSums = list[tuple[tuple[str, int], int]]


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
