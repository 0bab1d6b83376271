"""A bill: what the valid clicks of some days come to, what was waived, and what was corrected since."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, TypedDict

from pydantic import Field

from adflow.engine.days.dates import name_days
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.parameters import Answer, AnyOf, Id, about
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.errors import UserError
from adflow.jobs.clicks import bills
from adflow.jobs.clicks.adjustments import Corrections
from adflow.jobs.clicks.ads import NO_TERMS
from adflow.jobs.clicks.api.ads import file_notes, priced_version, read_sums, require_version
from adflow.jobs.clicks.api.days import read_range, rejects_by_day
from adflow.jobs.clicks.api.filters import checked
from adflow.jobs.clicks.api.shared import (
    ROUTES,
    AdFilter,
    Days,
    EmptyDays,
    FirstDay,
    LastDay,
    Month,
    Paged,
    Tally,
    local_query,
    pages,
    whole_range,
)
from adflow.jobs.clicks.bills import read_publishers
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.tables import UNBILLED_DAYS
from adflow.jobs.clicks.wording import BILL_COLUMNS, Level
from adflow.lazy import pl
from adflow.web.route import Shape

MAX_LINES = 500_000
# One call to a shard reads this many rows, so that it ends within the timeout between workers.
_STEP_ROWS = 100_000


class Only(TypedDict):
    advertiser: Sequence[str]
    campaign: Sequence[str]
    ad: Sequence[str]


EVERYONE = Only(advertiser=(), campaign=(), ad=())

# By the values of a level's columns.
Lines = defaultdict[Any, bills.Amounts]


class Amounts(Tally):
    amount: Decimal
    """The price of the valid clicks."""
    waived: Decimal
    """The price of the invalid clicks."""
    unpriced: int
    """The valid clicks that have no price."""
    adjusted: Decimal
    """What adjustments have changed since the days closed."""
    net: Decimal
    """`amount` plus `adjusted`."""


class BillLine(Amounts):
    advertiser: str | None = None
    campaign: str | None = None
    ad: str | None = None
    name: str | None = None
    day: date | None = None
    publisher: str | None = None
    prices: list[Decimal]
    """The ads' prices that `amount` and `waived` come from, the lowest first."""
    own_cost: int
    """The clicks that had a cost of their own instead."""


class Waived(Shape):
    reason: str
    invalid: int
    waived: Decimal


class Bill(Days):
    bill: list[BillLine]
    more: int
    """The lines that `largest` has left out. `total` and `waived` cover them too."""
    total: Amounts
    waived: list[Waived]
    from_: date = Field(alias="from")
    to: date
    empty_days: list[EmptyDays]
    final: bool
    adjustments: list[int]
    """The numbers of those that changed these days, for any advertiser."""
    late: int
    """The clicks of these days, of any advertiser, that came after the closing."""
    rejected: int
    """Those that wait as rejects for another reason."""
    undated: int
    """The waiting rejects whose time cannot be read."""
    notes: list[str]
    """What keeps the bill open, and what it lacks."""


@ROUTES.get("/api/bill", "What the valid clicks of a month or of some days come to", Bill)
async def bill(
    cluster: Cluster,
    *,
    month: Month = None,
    from_: FirstDay = None,
    to: LastDay = None,
    advertiser: Annotated[AnyOf[Id], about("Only these advertisers.")] = (),
    campaign: Annotated[AnyOf[Id], about("Only these campaigns.")] = (),
    ad: AdFilter = (),
    by: Annotated[Level, about("What a line is for. A day's line is for one ad.")] = "ad",
    largest: Annotated[int | None, Field(ge=1, description="Only so many lines, by amount.")] = None,
) -> Answer:
    """A bill comes in one piece, so that its lines add up to its total."""
    from_, to = whole_range(month, from_, to)
    covered, whole = await read_range(cluster, (), from_, to)
    unbilled = await unbilled_days(cluster)
    lost = sorted(unbilled.intersection(covered["expired"]))
    wanted = sorted({row["day"] for row in covered["days"]}.union(covered["expired"]) - unbilled)
    only = await checked(cluster, Only(advertiser=advertiser, campaign=campaign, ad=ad))
    periods = wanted if by in ("day", "publisher") else _in_months(wanted, from_, to, lost)
    lines = await read_lines(cluster, periods, only, by, await priced_version(cluster, wanted))
    adjustments = await _add_adjusted(cluster, lines, wanted, only, by)
    answer = describe_lines(lines, by, largest) | await _not_counted(cluster, from_, to)
    final = not lost and all(row["final"] for row in covered["days"] + whole["empty_days"])
    answer |= {"from": from_, "to": to, **covered, **whole, "expired": lost, "final": final}
    answer["adjustments"] = adjustments
    return answer | {"notes": [*_notes(answer), *([] if final else file_notes(cluster))]}


async def unbilled_days(cluster: Cluster) -> set[str]:
    return set[str]().union(*await cluster.gather(unbilled_days_part))


@local_query
def unbilled_days_part(view: View) -> list[str]:
    return [day for day, _ in view.rows(UNBILLED_DAYS).scan()]


async def read_lines(
    cluster: Cluster, periods: Sequence[str], only: Only, by: Level, version: int | None = None
) -> Lines:
    """The amounts of these days and months as they were counted. `version` is from `priced_version`."""
    lines: Lines = defaultdict(bills.Amounts)
    async for part in pages(cluster, bill_lines_part, periods, only, by, version):
        for key, packed in part:
            lines[tuple(key)].add_packed(packed)
        if len(lines) > MAX_LINES:
            raise UserError(f"the bill has over {MAX_LINES:,} lines; narrow it to an advertiser")
    return lines


async def _add_adjusted(cluster: Cluster, lines: Lines, days: list[str], only: Only, by: Level) -> list[int]:
    """Gives the adjustments of these days. A reprice may make a line for an advertiser who had no clicks."""
    corrections = await Corrections.read(cluster, days)
    changed = {day for adjustment in corrections.adjustments for day in adjustment["days"]}
    for day in sorted(changed.intersection(days)):
        changes = (await corrections.adjusted(day, by_publisher=by == "publisher")).lazy()
        for name in ("advertiser", "campaign", "ad"):
            if only[name]:
                changes = changes.filter(pl.col(name).is_in(only[name]))
        sums = changes.with_columns(day=pl.lit(day)).group_by(BILL_COLUMNS[by]).agg(pl.col("micros").sum())
        for *key, micros in (await off_loop(pl.collect_all, [sums]))[0].iter_rows():
            lines[tuple(key)].adjusted += micros
    return [adjustment["number"] for adjustment in corrections.adjustments]


async def _not_counted(cluster: Cluster, first: str, last: str) -> Answer:
    rejects = await rejects_by_day(cluster)
    rows = [row for day, row in rejects["days"].items() if first <= day <= last]
    late, waiting = (sum(row[name] for row in rows) for name in ("late", "waiting"))
    return {"late": late, "rejected": waiting, "undated": rejects["undated"]}


async def unpriced_ads(cluster: Cluster, days: Sequence[str]) -> dict[str, int]:
    """The valid clicks of these days that have no price, by ad."""
    found: Counter[str] = Counter()
    lines = await read_lines(cluster, sorted(days), EVERYONE, "ad", await priced_version(cluster, days))
    for (_, _, ad, _), amounts in lines.items():
        found[ad] += amounts.unpriced
    return +found


def describe_lines(lines: Lines, by: Level, largest: int | None = None) -> Answer:
    total = bills.Amounts()
    for amounts in lines.values():
        total.add_packed(amounts.pack())
    # A line that only adjustments made has gone again once they are undone.
    keys = [key for key, line in lines.items() if line.valid or line.waived or line.adjusted]
    keys.sort(key=lambda key: [id_order(value or "") for value in key])
    count = len(keys)
    if largest:
        keys = sorted(keys, key=lambda key: -lines[key].amount)[:largest]
    return {
        "bill": [
            dict(zip(BILL_COLUMNS[by], key, strict=True))
            | lines[key].describe()
            | lines[key].describe_prices()
            for key in keys
        ],
        "more": count - len(keys),
        "total": total.describe(),
        "waived": total.describe_reasons(),
    }


@local_query
def bill_lines_part(
    view: View, periods: list[str], only: Only, by: Level, version: int | None, after: str
) -> Paged:
    """The sums of the next rows beyond `after`."""
    advertisers, campaigns, width = set(only["advertiser"]), set(only["campaign"]), len(BILL_COLUMNS[by])
    lines: Lines = defaultdict(bills.Amounts)
    rows_left, last = _STEP_ROWS, None
    for key, (reasons, terms) in read_sums(view, periods, only["ad"], after):
        # A month's row has a pair for each of its terms, and a page must hold them all.
        if rows_left <= 0 and key != last:
            break
        rows_left, last = rows_left - 1, key
        advertiser, campaign, name, cpc = terms or NO_TERMS
        advertiser = advertiser or UNKNOWN
        if (advertisers and advertiser not in advertisers) or (campaigns and campaign not in campaigns):
            continue
        if by == "publisher":
            for publisher, sums in read_publishers(view, key, reasons).items():
                lines[publisher,].add_clicks(sums, cpc)
                rows_left -= 1
        else:
            period, ad = split_key(key)
            lines[(advertiser, campaign, ad, name, period)[:width]].add_clicks(reasons, cpc)
    require_version(view, version)
    packed = [(columns, amounts.pack()) for columns, amounts in lines.items()]
    return packed, last if rows_left <= 0 else None


def _in_months(wanted: list[str], from_: str, to: str, lost: list[str]) -> list[str]:
    """The days, with a month in place of its days if all of it is in the range and none of it is lost.

    No other month will do, since its sums take in a new day's clicks before that day is listed anywhere.
    """
    cut_months, periods = {day[:7] for day in lost}, set()
    for day in wanted:
        first, last = whole_range(day[:7], None, None)
        is_whole = from_ <= first and last <= to and day[:7] not in cut_months
        periods.add(day[:7] if is_whole else day)
    return sorted(periods)


def _notes(bill: Answer) -> Iterator[str]:
    """What keeps the bill from being final or complete."""
    if still_open := [row["day"] for row in bill["days"] if not row["final"]]:
        yield f"Still open, so clicks, bans, rules and prices may change the bill: {name_days(still_open)}."
    for run in (run for run in bill["empty_days"] if not run["final"]):
        span = " to ".join(dict.fromkeys([run["first"], run["last"]]))
        yield f"No clicks so far, and late ones would be billed until `adflow days close` is run: {span}."
    if bill["expired"]:
        yield f"Left out, since an earlier release deleted their sums: {name_days(bill['expired'])}."
    if unpriced := bill["total"]["unpriced"]:
        yield (
            f"{unpriced:,} valid click{'s' * (unpriced > 1)} had no cost and no price, and added nothing "
            "to the amount. `adflow ads apply` prices open days, and `adflow adjust reprice` "
            "brings final ones into the net."
        )
    if bill["adjustments"]:
        numbers = ", ".join(map(str, bill["adjustments"]))
        yield f"Adjustments of these days, which `adflow adjust list` shows: {numbers}."
    if bill["late"]:
        yield f"Clicks of these days that came after the closing, and are in no bill: {bill['late']:,}."
    if bill["rejected"]:
        yield f"Clicks of these days that wait as rejects (see `adflow rejects`): {bill['rejected']:,}."
    if bill["undated"]:
        yield f"Rejects whose time cannot be read, which may be of these days: {bill['undated']:,}."
