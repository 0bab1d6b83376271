"""Counts valid clicks per ad and minute."""

from collections.abc import Mapping

from adflow.engine.batch import Batch
from adflow.engine.state.table import join_key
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
