"""The commands that show a live app's numbers."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import chain
from typing import Any
from zoneinfo import ZoneInfo

import click

from adflow.cli.client import Client, connect
from adflow.cli.listing import (
    Form,
    day_filter,
    filter_option,
    form_options,
    from_option,
    print_footer,
    print_listing,
    print_rows,
    to_option,
    why_empty,
)
from adflow.cli.render import Row, print_csv, print_json, print_table, show, warn
from adflow.cli.rows import ledger_rows, top_rows, trend_rows, with_amounts
from adflow.engine.queries.parameters import MAX_LIMIT, Answer
from adflow.jobs.clicks.listing import FIRST_COLUMNS, LAST_COLUMNS
from adflow.jobs.clicks.queries.bill import COLUMNS
from adflow.jobs.clicks.queries.counts import columns_of, split_commas

_area = filter_option("--area", "Only this area.")
_province = filter_option("--province", "Only this province.")
_ad = filter_option("--ad", "Only this ad.")
_publisher = filter_option("--publisher", "Only this publisher.")
_reason = filter_option("--reason", "Only the clicks that are invalid for this rule, or blacklist.")

_TALLY = ("gross", "valid", "invalid", "final")


@click.command()
@connect
@form_options
def ledger(client: Client, form: Form) -> None:
    """Show that read = valid + invalid + rejected + skipped + duplicate + in flight."""
    answer = client.get("/api/ledger")
    if form == "json":
        print_json(answer)
    else:
        print_rows(form, ledger_rows(answer["ledger"]), list(answer["ledger"]))
        print_footer(form, answer)


@click.command()
@connect
@day_filter
@_area
@_province
@filter_option("--ad", "Only the rankings that hold this ad.")
@click.option("--by", type=click.Choice(["area", "province"]), help="[default: area, unless --province]")
@form_options
def top_ads(client: Client, form: Form, **query: Any) -> None:
    """Show each day's top ads by area or province."""
    regions = ["area", "province"] if query["province"] or query["by"] == "province" else ["area"]
    columns = ["day", *regions, "position", "ad", "clicks", "final"]
    pages = client.pages("/api/top-ads", **query)
    print_footer(form, print_listing(form, pages, "top", columns, flatten=top_rows, empty="No ad ranks."))


@click.command()
@connect
@day_filter
@from_option
@to_option
@_area
@_province
@_ad
@_publisher
@_reason
@click.option(
    "--by",
    metavar="NAMES",
    multiple=True,
    help="Sum by day, hour, ad, publisher, reason, province or city, or a comma list.",
)
@form_options
def counts(client: Client, form: Form, **query: Any) -> None:
    """Show gross, valid and invalid clicks, by city or summed.

    \b
    A month's clicks for each ad:
      adflow counts --from 2020-08-01 --to 2020-08-31 --by ad --csv
    """
    columns = [*columns_of(split_commas(query["by"])), *_TALLY]
    pages = client.pages("/api/counts", **query)
    print_footer(form, print_listing(form, pages, "counts", columns, empty="No clicks."))


@click.command()
@connect
@click.option(
    "--end", metavar="TIME", help="The hour's last minute, such as 2020-08-15T09:30.  [default: now]"
)
@click.option("--day", metavar="DAY", help="The hour that ends at this day's last valid click.")
@_ad
@click.option("--busiest", metavar="N", type=click.IntRange(min=1), help="Only the N ads with most clicks.")
@form_options
def trend(client: Client, form: Form, **query: Any) -> None:
    """Show valid clicks per ad and minute over an hour."""
    pages = client.pages("/api/trend", **query)
    answer = next(pages)
    hour = answer["trend"]
    hour["ads"] = dict(chain(hour["ads"].items(), *(page["trend"]["ads"].items() for page in pages)))
    if form == "json":
        print_json({name: value for name, value in answer.items() if name != "next"})
    elif form == "csv":
        print_csv(_minute_rows(answer), ["ad", "minute", "clicks"])
    else:
        title = f"Valid clicks from {hour['start']} to {hour['end']}"
        print_table(trend_rows(hour), title=title, empty=why_empty(answer, "No valid clicks in this hour."))
    print_footer(form, answer)


def _minute_rows(answer: Answer) -> Iterator[Row]:
    start, zone = datetime.fromisoformat(answer["trend"]["start"]), ZoneInfo(answer["timezone"])
    minutes = [(start + timedelta(minutes=n)).astimezone(zone).isoformat() for n in range(60)]
    for ad, per_minute in answer["trend"]["ads"].items():
        for minute, clicks in zip(minutes, per_minute, strict=True):
            yield {"ad": ad, "minute": minute, "clicks": clicks}


@click.command()
@connect
@day_filter
@from_option
@to_option
@_ad
@filter_option("--user", "Only this user.")
@_publisher
@filter_option("--ip", "Only this IP address.")
@_reason
@filter_option("--rule", "Only the clicks that this rule marks, in shadow too.")
@click.option("--invalid", is_flag=True, help="Only the invalid clicks.")
@click.option("--limit", metavar="N", type=click.IntRange(min=1), help="Stop after N clicks.")
@form_options
def clicks(client: Client, form: Form, limit: int | None, **query: Any) -> None:
    """List single clicks, each with its verdict and reason.

    \b
    Why were these not billed?
      adflow clicks --day 2020-08-15 --ad 101 --invalid --csv
    """
    pages = client.pages("/api/clicks", **query, limit=min(MAX_LIMIT, limit or MAX_LIMIT))
    first = next(pages)
    # People read the time, and a spreadsheet keeps its milliseconds too.
    times = ["time", "time_ms"] if form == "csv" else ["time"]
    columns = [*times, *FIRST_COLUMNS[1:], *first["fields"], *LAST_COLUMNS]
    empty = "No clicks on the days that are left." if first["note"] else "No such clicks."
    pages = chain([first], pages)
    print_footer(
        form, print_listing(form, pages, "clicks", columns, flatten=with_amounts, empty=empty, limit=limit)
    )
    if first["note"]:
        warn(first["note"])


@click.command()
@connect
@click.option("--month", metavar="MONTH", help="Such as 2020-08.")
@from_option
@to_option
@filter_option("--advertiser", "Only this advertiser.")
@filter_option("--campaign", "Only this campaign.")
@_ad
@click.option(
    "--by", type=click.Choice(list(COLUMNS)), default="ad", show_default=True, help="What a line is for."
)
@form_options
def bill(client: Client, form: Form, **query: Any) -> None:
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
        (show if form == "table" else warn)(line)
