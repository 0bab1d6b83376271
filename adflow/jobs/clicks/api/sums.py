"""A day's stored sums as frames, for the questions that need no single click.

They are far fewer than the clicks of a large day, and some days have nothing else. A frame has some of a
click's columns, and for each row its `clicks` and their `billed` price in all.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.state.shard import View
from adflow.engine.state.table import Retention, Table, join_key, split_key
from adflow.jobs.clicks import tables
from adflow.jobs.clicks.api.filters import ClickFilter, filtered_columns, passing
from adflow.jobs.clicks.api.scan import Day, stored_columns
from adflow.jobs.clicks.api.shared import Paged, local_query, pages, rows_under
from adflow.jobs.clicks.bills import REASONS, Reasons, read_publishers, with_costs
from adflow.jobs.clicks.trend import hours_of, lacks_hours, read_series
from adflow.lazy import pl

# One call to a shard gives about so many rows.
_STEP_ROWS = 100_000
# The reason of the invalid clicks, in a table that knows no reasons.
_ANY_REASON = "?"

# (the rest of a key after its day, a reason, clicks, those that have a cost, their cost in millionths)
Sum = tuple[str, str, int, int, str]


class Source(NamedTuple):
    table: Table
    # The parts of a sum's key, and whether it also tells the reasons apart.
    columns: tuple[str, ...]
    has_reasons: bool = False


# The fewest rows first.
_SOURCES = (
    Source(tables.DAY_TOTALS, ()),
    Source(tables.DAY_HOURS, ("hour",)),
    Source(tables.PUBLISHER_DAYS, ("publisher",), has_reasons=True),
    Source(tables.AD_DAYS, ("ad",), has_reasons=True),
    Source(tables.PROVINCE_ADS, ("province", "ad")),
    Source(tables.AD_PUBLISHERS, ("ad", "publisher"), has_reasons=True),
    Source(tables.COUNTS, ("ad", "province", "city")),
    Source(tables.TREND, ("hour", "ad")),
)


def sources_for(columns: Collection[str], only: ClickFilter) -> list[Source]:
    """Those that can sum by the columns under the filter, the quickest first."""
    # Every source tells the valid clicks from the invalid ones.
    needed = key_parts([*columns, *filtered_columns(only | ClickFilter(invalid=False, valid=False))])
    found = []
    for source in _SOURCES:
        if set(needed) <= {*source.columns, *["reason"] * source.has_reasons}:
            found.append(source)
    if only.get("ad"):
        # Its key starts with the province, so it is read whole, while `counts` gives just these ads' rows.
        found.sort(key=lambda source: source.table is tables.PROVINCE_ADS)
    return found


def key_parts(columns: Iterable[str]) -> list[str]:
    """What sums must be keyed by, beside their day, to give these columns."""
    return ["hour" if name == "time" else name for name in stored_columns(columns)]


class Stored(NamedTuple):
    """What decides which of a day's sums can answer."""

    is_expired: bool
    has_bill: bool
    # Whether some click has a cost of its own, which its ad's price does not tell.
    has_costs: bool
    has_publisher_costs: bool
    # Whether release 1 counted some of its invalid clicks without their hour.
    lacks_hours: bool

    def has(self, source: Source) -> bool:
        """An expired day has only the sums behind its bill."""
        return not self.is_expired or (self.has_bill and source.table.keep is Retention.GOOD)

    def gives_money(self, source: Source) -> bool:
        knows_costs = source.table is tables.AD_DAYS or (
            source.table is tables.AD_PUBLISHERS and self.has_publisher_costs
        )
        return knows_costs or ("ad" in source.columns and not self.has_costs)


async def read_stored(
    cluster: Cluster, days: Sequence[str], expired: Sequence[str], by_publisher: bool
) -> dict[str, Stored]:
    """For the days and the expired ones, in order.

    The costs by publisher, and those of an expired day, may take all of a day's rows to find. They matter
    only to a question `by_publisher`, and for any other they are False.
    """
    parts = await cluster.gather(stored_sums_part, days, expired, by_publisher)
    return {
        day: Stored(day in expired, *map(any, zip(*(part[day] for part in parts), strict=True)))
        for day in sorted([*days, *expired])
    }


@local_query
def stored_sums_part(
    view: View, days: Sequence[str], expired: Sequence[str], by_publisher: bool
) -> dict[str, list[bool]]:
    found, bills = {}, view.rows(tables.AD_DAYS)
    for day in (*days, *expired):
        has_bill, has_costs = True, view.rows(tables.CLICK_FIELDS).get(join_key(day, "cost")) is not None
        if day in expired:
            has_bill = any(bills.scan(day)) and not view.rows(tables.UNBILLED_DAYS).get(day)
            with_cost = (priced for _, row in bills.scan(day) for _, priced, _ in row[REASONS].values())
            has_costs = by_publisher and any(with_cost)
        rows = view.rows(tables.AD_PUBLISHERS).scan(day) if has_costs and by_publisher else ()
        has_publisher_costs = any(isinstance(sums, list) for _, row in rows for sums in row.values())
        found[day] = [has_bill, has_costs, has_publisher_costs, lacks_hours(view, day)]
    return found


async def scan_sums(
    cluster: Cluster, day: Day, source: Source, only: ClickFilter, columns: Sequence[str]
) -> AsyncIterator[pl.DataFrame]:
    """As `scan.scan_day`. In a source that knows no reasons, all invalid clicks have the same one."""
    if (narrowed := await day.narrow(only)) is None:
        return
    # If the filter names the first part of the key, only the rows under its values are read.
    given: dict[str, Any] = dict(narrowed)
    firsts = given.get("ad" if source.table is tables.TREND else "".join(source.columns[:1]), ())

    def to_frame(sums: list[Sum]) -> pl.DataFrame:
        types = {"key": str, "reason": str, "clicks": int, "priced": int, "cost": str}
        rows = pl.DataFrame(sums, types, orient="row")
        parts = rows["key"].str.split_exact("\t", len(source.columns)).struct.unnest()
        rows = rows.hstack([part.alias(name) for part, name in zip(parts, source.columns, strict=False)])
        return passing(rows.cast({"hour": pl.Int64} if "hour" in rows else {}), narrowed)

    is_billed = source.table is tables.AD_PUBLISHERS and "billed" in columns
    sums: list[Sum] = []
    ads = narrowed.get("ad", ())
    async for page in pages(cluster, sums_part, day.name, source.table.name, is_billed, firsts, ads=ads):
        sums += page
        if len(sums) >= _STEP_ROWS:
            yield await day.derive(await off_loop(to_frame, sums), ["clicks", *columns])
            sums = []
    if sums:
        yield await day.derive(await off_loop(to_frame, sums), ["clicks", *columns])


@local_query
def sums_part(view: View, day: str, name: str, is_billed: bool, firsts: Sequence[str], after: str) -> Paged:
    """The next sums of a table, of the keys that start with one of `firsts`, or of all.

    With `is_billed`, the sums by publisher are read as the bill reads them, which checks their costs.
    """
    table = next(source.table for source in _SOURCES if source.table.name == name)
    steps: Iterable[tuple[str, Iterable[Sum]]]
    if table is tables.TREND or (table is tables.DAY_HOURS and lacks_hours(view, day)):
        hours = hours_of(day, view.settings.zone).items()
        steps = (
            (hour, _ads_in_hour(view, day, hour, minutes, firsts)) for hour, minutes in hours if hour > after
        )
    else:
        read, stored = _READERS.get(table, _of_pair), tables.AD_DAYS if is_billed else table
        rows = rows_under(view, stored, [day], firsts, after)
        if is_billed:
            steps = ((key, _of_publishers(view, key, row[REASONS])) for key, row in rows)
        else:
            steps = ((key, read(key[len(day) + 1 :], row)) for key, row in rows)
    found: list[Sum] = []
    for position, sums in steps:
        # Retractions and cleared days leave sums of no clicks.
        found += [each for each in sums if each[2]]
        if len(found) >= _STEP_ROWS:
            return found, position
    return found, None


def _of_pair(key: str, row: Sequence[int]) -> list[Sum]:
    gross, invalid = row
    return [(key, "", gross - invalid, 0, "0"), (key, _ANY_REASON, invalid, 0, "0")]


def _of_costs(key: str, reasons: Reasons) -> list[Sum]:
    return [(key, reason, clicks, priced, cost) for reason, (clicks, priced, cost) in reasons.items()]


def _of_publishers(view: View, key: str, reasons: Reasons) -> Iterator[Sum]:
    for publisher, own in read_publishers(view, key, reasons).items():
        yield from _of_costs(join_key(split_key(key)[1], publisher), own)


_READERS: dict[Table, Callable[[str, Any], list[Sum]]] = {
    tables.DAY_TOTALS: lambda key, row: _of_pair(key, (row["gross"], row["invalid"])),
    tables.AD_DAYS: lambda key, row: _of_costs(key, row[REASONS]),
    tables.PUBLISHER_DAYS: lambda key, row: _of_costs(key, with_costs(row)),
    tables.AD_PUBLISHERS: lambda key, row: _of_costs(key, with_costs(row)),
}


def _ads_in_hour(view: View, day: str, hour: str, minutes: range, ads: Sequence[str]) -> Iterator[Sum]:
    for ad, counts in read_series(view, minutes[-1], ads):
        yield join_key(hour, ad), "", sum(counts[-len(minutes) :]), 0, "0"
    for key, clicks in rows_under(view, tables.INVALID_HOURS, [day, hour], ads):
        yield join_key(*split_key(key)[1:]), _ANY_REASON, clicks, 0, "0"
