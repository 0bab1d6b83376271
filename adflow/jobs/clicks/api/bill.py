"""A bill: what the valid clicks of some days come to, and what was waived. Also the ads' names."""

import re
from calendar import monthrange
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Annotated, Any, Literal, TypedDict

import click
from pydantic import AfterValidator, Field

from adflow.cli.client import Client, connect
from adflow.cli.listing import (
    Form,
    filter_option,
    form_options,
    from_option,
    print_rows,
    to_option,
    why_empty,
)
from adflow.cli.render import print_json, print_table, show
from adflow.cli.rows import with_amounts
from adflow.engine.days.dates import name_days
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, AnyOf, Days, Id, about, read_day
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.errors import UnavailableError, UserError
from adflow.formats.rejects import quote
from adflow.jobs.clicks.api.days import days, read_range, require_unexpired
from adflow.jobs.clicks.api.shared import AdFilter, FirstDay, LastDay, ad_option, local_query, pages, remark
from adflow.jobs.clicks.bills import NO_TERMS, TERMS, Amounts, has_changed, is_priced
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.tables import AD_DAYS, AD_MONTHS

MAX_LINES = 500_000
# One call to a shard reads this many rows, so that it ends within the timeout between workers.
_STEP_ROWS = 100_000

Level = Literal["advertiser", "campaign", "ad", "day"]
# What a line is the sum of, at each level.
COLUMNS = {
    "advertiser": ("advertiser",),
    "campaign": ("advertiser", "campaign"),
    "ad": ("advertiser", "campaign", "ad", "name"),
    "day": ("advertiser", "campaign", "ad", "name", "day"),
}

MAX_ADS = 100


class Only(TypedDict):
    advertisers: Sequence[str]
    campaigns: Sequence[str]
    ads: Sequence[str]


EVERYONE = Only(advertisers=(), campaigns=(), ads=())


def _read_month(text: str) -> str:
    if not re.fullmatch(r"\d{4}[-/](0?[1-9]|1[0-2])", text.strip(), re.ASCII):
        raise ValueError(f"{quote(text)} is not a month; write one such as 2020-08")
    return read_day(f"{text.strip()}-01")[:7]


async def bill(
    cluster: Cluster,
    *,
    month: Annotated[Annotated[str, AfterValidator(_read_month)] | None, about("Such as 2020-08.")] = None,
    from_: FirstDay = None,
    to: LastDay = None,
    advertiser: Annotated[AnyOf[Id], about("Only these advertisers.")] = (),
    campaign: Annotated[AnyOf[Id], about("Only these campaigns.")] = (),
    ad: AdFilter = (),
    by: Annotated[Level, about("What a line is for. A day's line is for one ad.")] = "ad",
    largest: Annotated[int | None, Field(ge=1, description="Only so many lines, by amount.")] = None,
) -> Answer:
    """A bill comes in one piece, so that its lines add up to its total."""
    from_, to = _range(month, from_, to)
    covered, whole = await read_range(cluster, (), from_, to)
    wanted = [row["day"] for row in covered["days"]]
    periods = wanted if by == "day" else _in_months(wanted, from_, to, covered["expired"])
    lines = await read_lines(cluster, periods, Only(advertisers=advertiser, campaigns=campaign, ads=ad), by)
    await require_unexpired(cluster, wanted)
    answer = describe_lines(lines, by, largest)
    notes = list(_notes(covered, whole, answer["total"]["unpriced"]))
    if cluster.settings.ads and has_changed(cluster.settings.ads) and not whole["final"]:
        notes.append("The ads file has changed since it was read. Restart the workers to price by it.")
    final = whole["final"] and not covered["expired"]
    return {**answer, "from": from_, "to": to, **covered, **whole, "final": final, "notes": notes}


async def read_lines(cluster: Cluster, periods: list[str], only: Only, by: Level) -> dict[Any, Amounts]:
    """The amounts of these days and months, by the values of the level's columns."""
    lines: defaultdict[Any, Amounts] = defaultdict(Amounts)
    async for part in pages(cluster, bill_part, periods, only, by, start=""):
        for key, packed in part["lines"]:
            lines[tuple(key)].add_packed(packed)
        if len(lines) > MAX_LINES:
            raise UserError(f"the bill has over {MAX_LINES:,} lines; narrow it to an advertiser")
    return lines


def describe_lines(lines: dict[Any, Amounts], by: Level, largest: int | None = None) -> Answer:
    total = Amounts()
    for amounts in lines.values():
        total.add_packed(amounts.pack())
    keys = sorted(lines, key=lambda key: [id_order(value or "") for value in key])
    if largest:
        keys = sorted(keys, key=lambda key: -lines[key].amount)[:largest]
    return {
        "bill": [dict(zip(COLUMNS[by], key, strict=True)) | lines[key].describe() for key in keys],
        "more": len(lines) - len(keys),
        "total": total.describe(),
        "waived": total.describe_reasons(),
    }


@local_query
def bill_part(view: View, periods: list[str], only: Only, by: Level, after: str) -> dict[str, Any]:
    """The sums of the next rows beyond `after`."""
    if not is_priced(view):
        raise UnavailableError("the open days are being priced by the ads file; ask again soon")
    advertisers, campaigns, width = set(only["advertisers"]), set(only["campaigns"]), len(COLUMNS[by])
    lines: defaultdict[Any, Amounts] = defaultdict(Amounts)
    count, key = 0, ""
    for count, (key, pairs) in enumerate(islice(_rows(view, periods, only["ads"], after), _STEP_ROWS), 1):  # noqa: B007
        period, ad = split_key(key)
        for reasons, terms in pairs:
            advertiser, campaign, name, cpc = terms or NO_TERMS
            advertiser = advertiser or UNKNOWN
            if (not advertisers or advertiser in advertisers) and (not campaigns or campaign in campaigns):
                lines[(advertiser, campaign, ad, name, period)[:width]].add_clicks(reasons, cpc)
    packed = [(columns, amounts.pack()) for columns, amounts in lines.items()]
    return {"lines": packed, "after": key if count == _STEP_ROWS else None}


def _rows(view: View, periods: list[str], ads: Sequence[str], after: str) -> Iterator[tuple[str, Any]]:
    """Each row's key, and its pairs of clicks and terms. A period is a day or a month."""
    for period in periods:
        is_month = len(period) == len("2020-08")
        table = view.rows(AD_MONTHS if is_month else AD_DAYS)
        keys = [key for ad in ads if (key := join_key(period, ad)) > after]
        for key, row in table.load(keys).items() if ads else table.scan(period, after=after):
            yield key, row if is_month else [row]


def _in_months(wanted: list[str], from_: str, to: str, expired: list[str]) -> list[str]:
    """The days, with a month in place of its days if all of it is in the range and none of it has expired.

    No other month will do, since its sums take in a new day's clicks before that day is listed anywhere.
    """
    cut_months, periods = {day[:7] for day in expired}, set()
    for day in wanted:
        first, last = _range(day[:7], None, None)
        is_whole = from_ <= first and last <= to and day[:7] not in cut_months
        periods.add(day[:7] if is_whole else day)
    return sorted(periods)


def _range(month: str | None, from_: str | None, to: str | None) -> tuple[str, str]:
    if month and not (from_ or to):
        return f"{month}-01", f"{month}-{monthrange(*map(int, month.split('-')))[1]}"
    if from_ and to and not month:
        return from_, to
    raise UserError("month: give either a month, or from and to")


def _notes(covered: Answer, whole: Answer, unpriced: int) -> Iterator[str]:
    """What keeps the bill from being final or complete."""
    if still_open := [row["day"] for row in covered["days"] if not row["final"]]:
        yield f"Still open, so clicks, bans, rules and prices may change the bill: {name_days(still_open)}."
    for run in (run for run in whole["empty_days"] if not run["final"]):
        span = " to ".join(dict.fromkeys([run["first"], run["last"]]))
        yield f"No clicks so far, and late ones would be billed until `adflow days close` is run: {span}."
    if covered["expired"]:
        yield f"Left out, since ADFLOW_HISTORY_DAYS has passed: {name_days(covered['expired'])}."
    if unpriced:
        yield f"{unpriced:,} valid clicks have no cost and their ads no price, so they are not in the amount."


@click.command("bill")
@connect
@click.option("--month", metavar="MONTH", help="Such as 2020-08.")
@from_option
@to_option
@filter_option("--advertiser", "Only this advertiser.")
@filter_option("--campaign", "Only this campaign.")
@ad_option
@click.option(
    "--by", type=click.Choice(list(COLUMNS)), default="ad", show_default=True, help="What a line is for."
)
@form_options
def bill_command(client: Client, form: Form, **query: Any) -> None:
    """Show what the valid clicks come to, and what was waived.

    \b
    One advertiser's month, for a spreadsheet:
      adflow bill --month 2020-08 --advertiser Acme --csv
    """
    answer = client.get("/api/bill", **query)
    if form == "json":
        print_json(answer)
        return
    columns = [*COLUMNS[query["by"]], *answer["total"]]
    print_rows(form, with_amounts(answer["bill"]), columns, why_empty(answer, "No clicks."))
    if form == "table" and answer["bill"]:
        for title, rows in (("Total", [answer["total"]]), ("Waived", answer["waived"])):
            show()
            print_table(list(with_amounts(rows)), title=title, empty="Nothing.")
        show()
    state = "final" if answer["final"] else "not final"
    for line in (f"The bill from {answer['from']} to {answer['to']} is {state}.", *answer["notes"]):
        remark(form, line)


async def ad_names(
    cluster: Cluster,
    *,
    ad: Annotated[AnyOf[Id], about(f"The ads, up to {MAX_ADS}.")] = (),
    day: Days = (),
    from_: FirstDay = None,
    to: LastDay = None,
) -> Answer:
    """Each ad has the name of the last of the days on which it was clicked. One with no click is left out."""
    if not 1 <= len(ad) <= MAX_ADS:
        raise UserError(f"ad: name from 1 to {MAX_ADS} ads")
    covered = await days(cluster, day=day, from_=from_, to=to)
    parts = await cluster.gather(ad_names_part, [row["day"] for row in covered["days"]], ad)
    return {"ads": sorted((row for part in parts for row in part), key=lambda row: id_order(row["ad"]))}


@local_query
def ad_names_part(view: View, wanted: list[str], ads: Sequence[str]) -> list[Answer]:
    found: dict[str, Answer] = {}
    for day in reversed(wanted):
        for key, row in view.rows(AD_DAYS).load([join_key(day, ad) for ad in ads if ad not in found]).items():
            ad, (_, _, name, _) = split_key(key)[1], row[TERMS] or NO_TERMS
            found[ad] = {"ad": ad, "name": name, "day": day}
    return list(found.values())
