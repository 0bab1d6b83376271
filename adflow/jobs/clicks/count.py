"""The `count` agent's sums for each day and ad: by place, by minute, and by publisher and reason.

Under a backlog the changes are held back for some seconds, so that each row is written less often.
Under light traffic a batch has few changes, and adding them one by one costs less than grouping them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import admit
from adflow.engine.frames import concat, sum_by
from adflow.engine.state.table import Table, join_key, shard_of, split_key
from adflow.jobs.clicks import channels, tables
from adflow.jobs.clicks.bills import Tally, add_to_ads, add_to_publishers
from adflow.jobs.clicks.click import UNKNOWN, in_micros, pick
from adflow.jobs.clicks.pricing import ads_of, note_repriced
from adflow.jobs.clicks.store import HeldFrames, held_in
from adflow.jobs.clicks.top import Areas, ValidClicks, update_leaders
from adflow.lazy import pl

# Up to so many rows are added one by one, without being grouped or sorted.
_FEW_ROWS = 200
# In pages of rows: the most changes that are summed in one step, and the sums after which a batch stops.
_STEP_PAGES, _SUM_PAGES = 30, 10
_MOST_STEP_ROWS = 1_000_000
# An ad's own rows and the look for its price cost about as much as this many sums.
_AD_SUMS = 5
# These columns are added up. Any other is a key.
_SUMMED = ("clicks", "invalid", "priced", "micros")
# The columns of a `Tally`, each with what stands for a missing value.
_TALLY = {"ad": "", "publisher": UNKNOWN, "reason": "", "clicks": 0, "priced": 0, "micros": 0}


def count_changes(batch: Batch, areas: Areas) -> None:
    held, sums = held_in(batch, tables.HELD_CHANGES), defaultdict[str, _Sums](_Sums)
    is_due = held.is_due(batch)
    if is_due and held.keys:
        _sum_held(batch, held, sums)
    for day, _, changes in batch.received_frames(channels.CHANGES):
        admit(batch, day)
        if is_due and not held.keys:
            sums[day].add(changes)
        else:
            held.add(changes, day)
    for day, of_day in sorted(sums.items()):
        of_day.write(batch, areas, day)
    if held.keys:
        batch.wake_at(batch.now_ms)


def _sum_held(batch: Batch, held: HeldFrames, sums: dict[str, _Sums]) -> None:
    """The oldest changes, until they have made enough sums for one transaction.

    A change may make no new sum or several, so each step is sized by what the steps before it have made.
    """
    enough, taken, made = _SUM_PAGES * batch.page_rows, 0, 0
    while held.keys and made < enough:
        step = taken * enough // made if made else batch.page_rows
        for day, changes in held.take(min(step, _STEP_PAGES * batch.page_rows, _MOST_STEP_ROWS)).items():
            sums[day].add(changes)
            taken += len(changes)
        made = sum(of_day.weight() for of_day in sums.values())


class _Sums:
    """One day's changes, summed by city, by minute, and by publisher and reason."""

    def __init__(self) -> None:
        self._parts: list[pl.DataFrame] = []

    def weight(self) -> int:
        """The work of writing them, counted in sums."""
        return sum(map(len, self._parts)) + _AD_SUMS * self._parts[-1]["ad"].n_unique()

    def add(self, changes: pl.DataFrame) -> None:
        changes = changes.hstack([(changes["clicks"] * (changes["reason"] != "")).alias("invalid")])
        cities = pick(changes, "ad", "province", "city", "clicks", "invalid")
        minutes = pick(changes, "ad", "minute", "clicks", "invalid")
        parts = [cities, minutes, tally_columns(changes)]
        if self._parts:
            parts = [concat([old, new]) for old, new in zip(self._parts, parts, strict=True)]
        self._parts = [_summed(part) for part in parts]

    def write(self, batch: Batch, areas: Areas, day: str) -> None:
        cities, minutes, bills = self._parts
        add_to_places(batch, areas, day, cities)
        tallies = tallies_of(bills)
        add_to_publishers(batch, day, tallies)
        note_repriced(batch, add_to_ads(batch, ads_of(batch), day, tallies))
        gross, invalid = [], []
        for ad, minute, clicks, invalid_clicks in minutes.rows():
            if clicks:
                gross.append(((ad, minute), clicks))
            if invalid_clicks:
                invalid.append(((ad, minute), invalid_clicks))
        batch.send(channels.GROSS_BY_MINUTE, batch.shard.index, gross, day)
        batch.send(channels.INVALID_BY_MINUTE, batch.shard.index, invalid, day)


def _summed(rows: pl.DataFrame) -> pl.DataFrame:
    """Few rows stay as they are, so a key may recur in the result."""
    keys = [name for name in rows.columns if name not in _SUMMED]
    return sum_by(rows, keys) if len(rows) > _FEW_ROWS else rows


def tally_columns(changes: pl.DataFrame) -> pl.DataFrame:
    """The columns of a `Tally` that the changes have. A cost becomes `priced` and `micros`."""
    if "cost" in changes:
        clicks, cost = pl.col("clicks"), pl.col("cost")
        micros = in_micros(cost).cast(pl.Int128)
        changes = changes.with_columns(priced=clicks * cost.is_not_null(), micros=clicks * micros)
    return pick(changes, *(name for name in _TALLY if name in changes))


def tallies_of(sums: pl.DataFrame) -> list[Tally]:
    columns = []
    for name, default in _TALLY.items():
        values = sums[name].to_list() if name in sums else [default] * len(sums)
        columns.append([value or default for value in values] if None in values else values)
    return list(zip(*columns, strict=True))


def add_to_places(batch: Batch, areas: Areas, day: str, cities: pl.DataFrame) -> None:
    """`cities` has the `clicks` to add and the `invalid` ones among them, by ad, province and city."""
    _add_pairs(batch, tables.COUNTS, day, cities)
    provinces = _summed(pick(cities, "province", "ad", "clicks", "invalid"))
    rows = {"province": _add_pairs(batch, tables.PROVINCE_ADS, day, provinces)}
    if areas.entries:
        area = pl.Series("area", map(areas.area_of, provinces["province"].to_list()), pl.String)
        by_area = _summed(pick(provinces, "ad", "clicks", "invalid").hstack([area]))
        rows["area"] = _add_pairs(batch, tables.AREA_ADS, day, by_area)
    changed: ValidClicks = defaultdict(dict)
    for kind, of_kind in rows.items():
        for key, (gross, invalid) in of_kind.items():
            _, place, ad = split_key(key)
            changed[kind, place][ad] = gross - invalid
    if not areas.entries:
        changed |= {("area", province): clicks for (_, province), clicks in changed.items()}
    update_leaders(batch, areas, day, changed)
    totals = (int(cities["clicks"].sum()), int(cities["invalid"].sum()))
    batch.send(channels.TOTALS, shard_of(day, batch.settings.partitions), [totals], day)


def _add_pairs(batch: Batch, table: Table, day: str, sums: pl.DataFrame) -> dict[str, Sequence[int]]:
    """Add to a table of [gross, invalid]. Gives the new rows."""
    keys, clicks, invalid = keyed(table, day, sums, "clicks", "invalid")
    stored, rows = batch.rows(table).load_each(keys, (0, 0)), dict[str, Sequence[int]]()
    for key, old, more_gross, more_invalid in zip(keys, stored, clicks, invalid, strict=True):
        old_gross, old_invalid = rows.get(key, old)
        rows[key] = (old_gross + more_gross, old_invalid + more_invalid)
    batch.rows(table).update(rows)
    return rows


def keyed(table: Table, day: str, sums: pl.DataFrame, *columns: str) -> list[list[Any]]:
    """Each row's key in a table that is keyed by the day and some columns, and then these columns."""
    if len(sums) <= _FEW_ROWS:
        keys = [join_key(day, *parts) for parts in pick(sums, *table.key[1:]).rows()]
        return [keys, *(sums[name].to_list() for name in columns)]
    key = pl.concat_str(pl.lit(day), *table.key[1:], separator="\t").alias("key")
    # RocksDB reads and writes many keys far faster in their order.
    return [column.to_list() for column in sums.select(key, *columns).sort("key")]
