"""The `count` agent's sums for each day and ad: by place, by publisher and by reason.

Under a backlog the changes are held back for some seconds, so that each row is written less often.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import admit
from adflow.engine.frames import concat, repeated, sum_by
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Table, join_key, shard_of
from adflow.jobs.clicks import channels, tables
from adflow.jobs.clicks.ads import Ads
from adflow.jobs.clicks.bills import Reasons, Repriced, add_to_ads
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.pricing import ads_of, note_repriced
from adflow.jobs.clicks.store import held_in
from adflow.jobs.clicks.top import Areas, ValidClicks, update_leaders
from adflow.lazy import pl

_FEW_ROWS = 50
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


def count_changes(batch: Batch, areas: Areas) -> None:
    held, sums = held_in(batch, tables.HELD_CHANGES), defaultdict[str, _Sums](_Sums)
    is_due = held.is_due(batch)
    # The oldest come first, until they have made enough sums for one transaction.
    while is_due and held.keys and sum(map(len, sums.values())) < _SUM_PAGES * batch.page_rows:
        for day, changes in held.take(min(_STEP_PAGES * batch.page_rows, _MOST_STEP_ROWS)).items():
            sums[day].add(changes)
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


class _Sums:
    """One day's changes, summed by city, by minute, and by publisher and reason."""

    def __init__(self) -> None:
        self._parts: list[pl.DataFrame] = []
        # What makes up for the changes that are marked `earlier`: see `add`.
        self._uncounted_costs: list[Tally] = []

    def __len__(self) -> int:
        return max(map(len, self._parts), default=0)

    def add(self, changes: pl.DataFrame) -> None:
        clicks, publisher = pl.col("clicks"), repeated("publisher", UNKNOWN, len(changes))
        if "publisher" in changes:
            publisher = changes["publisher"].fill_null(UNKNOWN)
        sums = [clicks.alias("gross"), (clicks * (pl.col("reason") != "")).alias("invalid")]
        costs = [(clicks * 0).alias("priced"), (clicks * 0).cast(pl.Int128).alias("micros")]
        if "cost" in changes:
            micros = clicks * pl.col("cost").str.to_decimal(scale=6).to_physical().fill_null(0)
            costs = [(clicks * pl.col("cost").is_not_null()).alias("priced"), micros.alias("micros")]
        changes = changes.with_columns(publisher, *sums, *costs)
        parts = [pl.DataFrame([changes[name] for name in keys + values]) for keys, values in _GROUPS]
        if "earlier" in changes:
            # These take off what release 2 had counted, and it never added costs to publishers.
            earlier = sum_by(parts[-1].filter(changes["earlier"].is_not_null()), _GROUPS[-1][0])
            self._uncounted_costs += earlier.with_columns(pl.col("priced", "micros") * -1, clicks=0).rows()
        if self._parts:
            parts = [concat([old, new]) for old, new in zip(self._parts, parts, strict=True)]
        # Only the places must be distinct. A few other rows cost less to add one by one than to group.
        self._parts = [
            sum_by(part, keys) if "city" in keys or len(part) > _FEW_ROWS else part
            for (keys, _), part in zip(_GROUPS, parts, strict=True)
        ]

    def write(self, batch: Batch, areas: Areas, day: str) -> None:
        cities, minutes, bills = self._parts
        add_to_places(batch, areas, day, cities)
        tallies = bills.rows()
        of_publishers = tallies + self._uncounted_costs
        note_repriced(batch, add_tallies(batch.shard, ads_of(batch), day, tallies, of_publishers))
        rows = minutes.rows()
        batch.send(channels.GROSS_BY_MINUTE, batch.shard.index, [(r[:2], r[2]) for r in rows if r[2]], day)
        batch.send(channels.INVALID_BY_MINUTE, batch.shard.index, [(r[:2], r[3]) for r in rows if r[3]], day)


def add_to_places(batch: Batch, areas: Areas, day: str, cities: pl.DataFrame) -> None:
    """`cities` has the `gross` and `invalid` clicks to add, once for each ad, province and city."""
    _add_pairs(batch, tables.COUNTS, day, cities)
    places = {"province": sum_by(cities.drop("city"), ["province", "ad"])}
    if areas.entries:
        area = pl.Series("area", map(areas.area_of, places["province"]["province"].to_list()), pl.String)
        places["area"] = sum_by(places["province"].drop("province").hstack([area]), ["area", "ad"])
    changed: ValidClicks = defaultdict(dict)
    for kind, sums in places.items():
        rows = _add_pairs(batch, tables.PROVINCE_ADS if kind == "province" else tables.AREA_ADS, day, sums)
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


def add_tallies(
    shard: Shard, ads: Ads, day: str, tallies: list[Tally], of_publishers: list[Tally] | None = None
) -> Repriced:
    """`of_publishers` is what each ad's publishers get. By default it is no cost, as in earlier releases."""
    added: defaultdict[str, Reasons] = defaultdict(dict)
    for ad, _, reason, clicks, priced, micros in tallies:
        total = added[ad].setdefault(reason, [0, 0, 0])
        total[0] += clicks
        total[1] += priced
        total[2] += micros
    _add_to_publishers(shard, day, of_publishers or [(*tally[:4], 0, 0) for tally in tallies])
    return add_to_ads(shard, ads, day, added)


def _add_to_publishers(shard: Shard, day: str, tallies: list[Tally]) -> None:
    keys = [f"{day}\t{tally[0]}\t{tally[1]}" for tally in tallies]
    rows, of_days = shard.rows(tables.AD_PUBLISHERS).load(set(keys)), defaultdict[str, Counter[str]](Counter)
    for key, (_, publisher, reason, clicks, priced, micros) in zip(keys, tallies, strict=True):
        of_days[publisher][reason] += clicks
        reasons = rows.setdefault(key, {})
        old = reasons.pop(reason, 0)
        if isinstance(old, int):
            clicks += old
        else:
            clicks, priced, micros = clicks + old[0], priced + old[1], micros + int(old[2])
        if priced or micros:
            reasons[reason] = [clicks, priced, str(micros)]
        elif clicks:
            reasons[reason] = clicks
    shard.rows(tables.AD_PUBLISHERS).update(rows)
    days = shard.rows(tables.PUBLISHER_DAYS).load([join_key(day, publisher) for publisher in of_days])
    for publisher, added in of_days.items():
        added.update(days.get(key := join_key(day, publisher), {}))
        days[key] = {reason: clicks for reason, clicks in added.items() if clicks}
    shard.rows(tables.PUBLISHER_DAYS).update(days)
