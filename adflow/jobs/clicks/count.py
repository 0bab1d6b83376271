"""The `count` agent's sums for each day and ad: by place, by publisher and by reason.

Under a backlog the changes are held back for some seconds, so that each row is written less often. What is
held is stored as it came, so a crash loses none of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import admit
from adflow.engine.frames import concat, cut, pack_to_fit, repeated, sum_by, unpack
from adflow.engine.state.rows import Rows
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Table, join_key, shard_of, split_key
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.bills import Ads, Reasons, add_to_ads
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.tables import (
    AD_PUBLISHERS,
    AREA_ADS,
    COUNTS,
    HELD_CHANGES,
    PROVINCE_ADS,
    PUBLISHER_DAYS,
)
from adflow.jobs.clicks.top import Areas, ValidClicks, update_leaders
from adflow.lazy import pl

_HOLD_MS = 10_000
_HELD_ROWS = 100_000
_MOST_STEP_ROWS = 1_000_000
# In pages of rows: the changes that are summed in one step, and the sums after which a batch stops.
_STEP_PAGES, _SUM_PAGES = 30, 10

# What the changes are summed by, and the sums.
_GROUPS = (
    (["ad", "province", "city"], ["gross", "invalid"]),
    (["ad", "minute"], ["gross", "invalid"]),
    (["ad", "publisher", "reason"], ["clicks", "priced", "micros"]),
)
# (ad, publisher, reason, clicks, those that have a cost, their cost in millionths)
Tally = tuple[str, str, str, int, int, int]


@dataclass
class _Held:
    # The keys in `held_changes`, oldest first.
    keys: list[str]
    since_ms: int = 0


def _held(batch: Batch) -> _Held:
    def load() -> _Held:
        keys = [key for key, _ in batch.rows(HELD_CHANGES).scan()]
        return _Held(sorted(keys, key=lambda key: split_key(key)[1]))

    return batch.remember("held", load)


def is_held(batch: Batch, day: str) -> bool:
    return any(key.startswith(day) for key in _held(batch).keys)


def count_changes(batch: Batch, areas: Areas, ads: Ads) -> None:
    held, sums = _held(batch), defaultdict[str, _Sums](_Sums)
    if not held.keys:
        held.since_ms = batch.now_ms
    is_due = not (batch.shard.is_backlogged and 0 <= batch.now_ms - held.since_ms < _HOLD_MS)
    for day, changes in _take_held(batch, held, sums) if is_due else ():
        sums[day].add(changes)
    for day, _, changes in batch.received_frames(channels.CHANGES):
        admit(batch, day)
        if is_due and not held.keys:
            sums[day].add(changes)
        else:
            _hold(batch, held, day, changes)
    for day, of_day in sorted(sums.items()):
        of_day.write(batch, areas, ads, day)
    if held.keys:
        batch.wake_at(batch.now_ms)


def _hold(batch: Batch, held: _Held, day: str, changes: pl.DataFrame) -> None:
    for part in cut(changes, _HELD_ROWS):
        for _, packed in pack_to_fit(part):
            number = int(split_key(held.keys[-1])[1]) + 1 if held.keys else 0
            held.keys.append(join_key(day, f"{number:012}"))
            batch.rows(HELD_CHANGES).put(held.keys[-1], packed)


def _take_held(batch: Batch, held: _Held, sums: dict[str, _Sums]) -> Iterator[tuple[str, pl.DataFrame]]:
    """The oldest changes by day, some at a time, until they have made enough sums for one transaction."""
    table = batch.rows(HELD_CHANGES)
    while held.keys and sum(map(len, sums.values())) < _SUM_PAGES * batch.page_rows:
        by_day, room = defaultdict(list), min(_STEP_PAGES * batch.page_rows, _MOST_STEP_ROWS)
        while held.keys and room > 0:
            key = held.keys.pop(0)
            by_day[split_key(key)[0]].append(changes := unpack(table.get(key)))
            table.delete(key)
            room -= len(changes)
        yield from ((day, concat(frames)) for day, frames in by_day.items())


class _Sums:
    """One day's changes, summed by city, by minute, and by publisher and reason."""

    def __init__(self) -> None:
        self._parts: list[pl.DataFrame] = []

    def __len__(self) -> int:
        return max(map(len, self._parts), default=0)

    def add(self, changes: pl.DataFrame) -> None:
        clicks, publisher = pl.col("clicks"), repeated("publisher", UNKNOWN, len(changes))
        if "publisher" in changes:
            publisher = changes["publisher"].fill_null(UNKNOWN)
        sums = [clicks.alias("gross"), (clicks * (pl.col("reason") != "")).alias("invalid")]
        costs = [(clicks * 0).alias("priced"), (clicks * 0).cast(pl.Int128).alias("micros")]
        if "cost" in changes:
            micros = clicks * pl.col("cost").str.to_decimal(scale=6).to_physical()
            costs = [(clicks * pl.col("cost").is_not_null()).alias("priced"), micros.alias("micros")]
        changes = changes.with_columns(publisher, *sums, *costs)
        parts = [pl.DataFrame([changes[name] for name in keys + values]) for keys, values in _GROUPS]
        if self._parts:
            parts = [concat([old, new]) for old, new in zip(self._parts, parts, strict=True)]
        self._parts = [sum_by(part, keys) for (keys, _), part in zip(_GROUPS, parts, strict=True)]

    def write(self, batch: Batch, areas: Areas, ads: Ads, day: str) -> None:
        cities, minutes, bills = self._parts
        add_to_places(batch, areas, day, cities)
        add_tallies(batch.shard, ads, day, bills.rows())
        rows = minutes.rows()
        batch.send(channels.GROSS_BY_MINUTE, batch.shard.index, [(r[:2], r[2]) for r in rows if r[2]], day)
        batch.send(channels.INVALID_BY_MINUTE, batch.shard.index, [(r[:2], r[3]) for r in rows if r[3]], day)


def add_to_places(batch: Batch, areas: Areas, day: str, cities: pl.DataFrame) -> None:
    """`cities` has the `gross` and `invalid` clicks to add, once for each ad, province and city."""
    _add_pairs(batch, COUNTS, day, cities)
    places = {"province": sum_by(cities.drop("city"), ["province", "ad"])}
    if areas.entries:
        area = pl.Series("area", map(areas.area_of, places["province"]["province"].to_list()), pl.String)
        places["area"] = sum_by(places["province"].drop("province").hstack([area]), ["area", "ad"])
    changed: ValidClicks = defaultdict(dict)
    for kind, sums in places.items():
        rows = _add_pairs(batch, PROVINCE_ADS if kind == "province" else AREA_ADS, day, sums)
        for key, (gross, invalid) in rows.items():
            _, place, ad = key.split("\t")
            changed[kind, place][ad] = gross - invalid
    if not areas.entries:
        changed |= {("area", province): clicks for (_, province), clicks in changed.items()}
    update_leaders(batch, areas, day, changed)
    totals = (int(cities["gross"].sum()), int(cities["invalid"].sum()))
    batch.send(channels.TOTALS, shard_of(day, batch.settings.partitions), [totals], day)


def _add_pairs(batch: Batch, table: Table, day: str, sums: pl.DataFrame) -> dict[str, tuple[int, int]]:
    """Add to a table of [gross, invalid] whose key is the day and some columns. Gives the new rows."""
    sums = sums.select("gross", "invalid", key=pl.concat_str(pl.lit(day), *table.key[1:], separator="\t"))
    # RocksDB reads and writes many keys far faster in their order.
    gross, invalid, keys = (column.to_list() for column in (sums.sort("key") if len(sums) > 1000 else sums))
    added = zip(keys, batch.rows(table).load_each(keys, (0, 0)), gross, invalid, strict=True)
    rows = {key: (old[0] + more_gross, old[1] + more_invalid) for key, old, more_gross, more_invalid in added}
    batch.rows(table).update(rows)
    return rows


def add_tallies(shard: Shard, ads: Ads, day: str, tallies: list[Tally]) -> None:
    added: defaultdict[str, Reasons] = defaultdict(dict)
    for ad, _, reason, clicks, priced, micros in tallies:
        total = added[ad].setdefault(reason, [0, 0, 0])
        total[0] += clicks
        total[1] += priced
        total[2] += micros
    add_to_ads(shard, ads, day, added)
    by_both = [(f"{day}\t{ad}\t{publisher}", reason, n) for ad, publisher, reason, n, _, _ in tallies]
    _add_by_reason(shard.rows(AD_PUBLISHERS), by_both)
    by_publisher = [(f"{day}\t{publisher}", reason, n) for _, publisher, reason, n, _, _ in tallies]
    _add_by_reason(shard.rows(PUBLISHER_DAYS), by_publisher)


def _add_by_reason(table: Rows, sums: list[tuple[str, str, int]]) -> None:
    rows = table.load({key for key, _, _ in sums})
    for key, reason, clicks in sums:
        reasons = rows.setdefault(key, {})
        if total := reasons.pop(reason, 0) + clicks:
            reasons[reason] = total
    table.update(rows)
