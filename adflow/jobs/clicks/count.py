"""Counts gross and invalid clicks per day, ad, province and city."""

from collections import defaultdict

from adflow.engine.batch import Batch
from adflow.engine.state.table import shard_of
from adflow.jobs.clicks.areas import Areas
from adflow.jobs.clicks.leaders import follow_areas, update_leaders
from adflow.jobs.clicks.tables import COUNTS, PROVINCE_ADS

_GROSS, _INVALID = range(2)


def count(areas: Areas, batch: Batch) -> None:
    if batch.woken:
        follow_areas(batch, areas)
    gross, invalid = batch.received("gross"), batch.received("invalid")
    for day in sorted(gross | invalid):
        changed: defaultdict[str, dict[str, int]] = defaultdict(dict)
        totals = [
            _add(batch, day, column, received.get(day, []), changed)
            for column, received in ((_GROSS, gross), (_INVALID, invalid))
        ]
        update_leaders(batch, areas, day, changed)
        batch.send("rank", shard_of(day, batch.settings.partitions), "totals", [totals], day)


def _add(
    batch: Batch, day: str, column: int, items: list[tuple[str, int]], changed: dict[str, dict[str, int]]
) -> int:
    """Add to one column of both tables, note the new valid clicks by province and ad, and give the sum."""
    by_city: dict[str, int] = {}
    for where, clicks in items:
        by_city[where] = by_city.get(where, 0) + clicks
    by_province: dict[str, int] = {}
    for where, clicks in by_city.items():
        where = where.rpartition("\t")[0]
        by_province[where] = by_province.get(where, 0) + clicks

    keys = [f"{day}\t{where}" for where in by_city]
    rows = batch.rows(COUNTS).load(keys)
    for key, clicks in zip(keys, by_city.values(), strict=True):
        rows.setdefault(key, [0, 0])[column] += clicks
    batch.rows(COUNTS).update(rows)

    pairs = [where.split("\t") for where in by_province]
    keys = [f"{day}\t{province}\t{ad}" for ad, province in pairs]
    rows = batch.rows(PROVINCE_ADS).load(keys)
    for key, (ad, province), clicks in zip(keys, pairs, by_province.values(), strict=True):
        row = rows.setdefault(key, [0, 0])
        row[column] += clicks
        changed[province][ad] = row[_GROSS] - row[_INVALID]
    batch.rows(PROVINCE_ADS).update(rows)
    return sum(by_province.values())
