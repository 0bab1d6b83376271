"""Counts gross and invalid clicks per day and ad: by city, by province and by area."""

from collections import defaultdict

from adflow.engine.batch import Batch
from adflow.jobs.clicks.areas import Areas
from adflow.jobs.clicks.tables import AREA_ADS, COUNTS, PROVINCE_ADS

# For each (kind of place, place), the valid clicks of some ads there.
ValidClicks = defaultdict[tuple[str, str], dict[str, int]]

_GROSS, _INVALID = range(2)


def add_clicks(
    batch: Batch, areas: Areas, day: str, gross: dict[str, int], invalid: dict[str, int]
) -> tuple[tuple[int, int], ValidClicks]:
    """Gives the gross and invalid clicks that were added, and the valid clicks of the ads that changed."""
    changed: ValidClicks = defaultdict(dict)
    totals = []
    for column, items in ((_GROSS, gross), (_INVALID, invalid)):
        by_province = _add_to_cities(batch, day, column, items)
        _add_to_places(batch, day, "province", column, by_province, changed)
        if areas.entries:
            by_area: dict[str, int] = defaultdict(int)
            for where, clicks in by_province.items():
                ad, province = where.split("\t")
                by_area[f"{ad}\t{areas.area_of(province)}"] += clicks
            _add_to_places(batch, day, "area", column, by_area, changed)
        totals.append(sum(by_province.values()))
    if not areas.entries:
        changed |= {("area", province): clicks for (_, province), clicks in changed.items()}
    return (totals[_GROSS], totals[_INVALID]), changed


def _add_to_cities(batch: Batch, day: str, column: int, by_city: dict[str, int]) -> dict[str, int]:
    """Gives the same clicks, summed by the key of ad and province."""
    by_province: dict[str, int] = {}
    for where, clicks in by_city.items():
        where = where.rpartition("\t")[0]
        by_province[where] = by_province.get(where, 0) + clicks
    keys = [f"{day}\t{where}" for where in by_city]
    rows = batch.rows(COUNTS).load(keys)
    for key, clicks in zip(keys, by_city.values(), strict=True):
        rows.setdefault(key, [0, 0])[column] += clicks
    batch.rows(COUNTS).update(rows)
    return by_province


def _add_to_places(
    batch: Batch, day: str, kind: str, column: int, sums: dict[str, int], changed: ValidClicks
) -> None:
    """`sums` are by the key of ad and place."""
    table = batch.rows(PROVINCE_ADS if kind == "province" else AREA_ADS)
    pairs = [where.split("\t") for where in sums]
    keys = [f"{day}\t{place}\t{ad}" for ad, place in pairs]
    rows = table.load(keys)
    for key, (ad, place), clicks in zip(keys, pairs, sums.values(), strict=True):
        row = rows.setdefault(key, [0, 0])
        row[column] += clicks
        changed[kind, place][ad] = row[_GROSS] - row[_INVALID]
    table.update(rows)
