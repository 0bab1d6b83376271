"""Counts gross and invalid clicks per day, ad, province and city."""

from collections import defaultdict

from adflow.engine.batch import Batch
from adflow.jobs.clicks.tables import COUNTS, PROVINCE_ADS

_GROSS, _INVALID = range(2)


def add_clicks(
    batch: Batch, day: str, gross: list[tuple[str, int]], invalid: list[tuple[str, int]]
) -> tuple[tuple[int, int], dict[str, dict[str, int]]]:
    """Gives the gross and invalid clicks that were added, and the new valid clicks by province and ad."""
    changed: defaultdict[str, dict[str, int]] = defaultdict(dict)
    return (_add(batch, day, _GROSS, gross, changed), _add(batch, day, _INVALID, invalid, changed)), changed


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
