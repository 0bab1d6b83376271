"""Counts valid clicks per ad and minute. Any hour is read from at most three rows of an ad."""

from collections.abc import Collection, Mapping

from adflow.engine.batch import Batch
from adflow.engine.days.dates import day_of_minute
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.tables import TREND, hour_key


def add_to_minutes(batch: Batch, sums: Mapping[str, list[tuple[tuple[str, int], int]]], sign: int) -> int:
    """Add each day's ((ad, minute), clicks), or with a `sign` of -1 subtract them. Gives their total."""
    total = 0
    for day, items in sums.items():
        prefixes = {hour: join_key(day, hour_key(hour), "") for hour in {m // 60 for (_, m), _ in items}}
        keys = [prefixes[minute // 60] + ad for (ad, minute), _ in items]
        rows = batch.rows(TREND).load(set(keys))
        for key, ((_, minute), clicks) in zip(keys, items, strict=True):
            if key not in rows:
                rows[key] = [0] * 60
            rows[key][minute % 60] += sign * clicks
            total += clicks
        batch.rows(TREND).update(rows)
    return total


def sliding_hour(view: View, last_minute: int, ads: Collection[str] | None = None) -> dict[str, list[int]]:
    """The 60 counts up to and including `last_minute`, for each of this shard's ads that has any."""
    first_minute = last_minute - 59
    window = range(first_minute, last_minute + 1)
    table = view.rows(TREND)
    counts: dict[str, list[int]] = {}
    for day, hour in {(day_of_minute(minute, view.settings.zone), minute // 60) for minute in window}:
        prefix = (day, hour_key(hour))
        rows = (
            table.scan(*prefix) if ads is None else table.load([join_key(*prefix, ad) for ad in ads]).items()
        )
        # Where the hour's first minute falls in the window; negative if before it.
        shift = hour * 60 - first_minute
        for key, row in rows:
            part = row[-shift:] + [0] * -shift if shift < 0 else [0] * shift + row[: 60 - shift]
            if any(part):
                ad = split_key(key)[2]
                counts[ad] = list(map(int.__add__, counts[ad], part)) if ad in counts else part
    return counts
