"""The commands that show clicks: the ledger, top ads, counts, conversions, the trend and single clicks."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import chain
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import click

from adflow.cli.client import Client, connect, page_size
from adflow.cli.listing import (
    Form,
    day_filter,
    filter_option,
    form_options,
    print_footer,
    print_listing,
    print_rows,
    sparkline,
    why_empty,
    with_amounts,
)
from adflow.cli.render import Row, print_csv, print_json, print_table, show, warn
from adflow.engine.queries.parameters import Answer
from adflow.engine.ranking import id_order
from adflow.jobs.clicks.commands.shared import ad_option, days_or_range, filter_options, month_or_range
from adflow.jobs.clicks.wording import (
    CLICKS,
    COUNTED_BY,
    EVENTS,
    MAX_TOP,
    MONEY,
    OF_BILLS,
    columns_of,
    split_commas,
)
from adflow.registry import OWN_INPUTS


@click.command("ledger")
@connect
@form_options
def ledger_command(client: Client, form: Form) -> None:
    """Show that read = valid + invalid + rejected + skipped + duplicate + removed + in flight."""
    answer = client.get("/api/ledger")
    if form == "json":
        print_json(answer)
    else:
        print_rows(form, ledger_rows(answer["ledger"]), list(answer["ledger"]))
        if form == "table" and (
            inputs := [{"input": name} | answer[name] for name in OWN_INPUTS if name in answer]
        ):
            show()
            print_rows(form, inputs, list(inputs[0]))
            if "conversions" in answer:
                show("`adflow conversions` shows how many of the conversions have no click.")
        print_footer(form, answer)


@click.command("top-ads")
@connect
@day_filter
@filter_option("--area", "Only this area.")
@filter_option("--province", "Only this province.")
@filter_option("--ad", "Only the rankings that hold this ad.")
@click.option("--by", type=click.Choice(["area", "province"]), help="[default: area, unless --province]")
@form_options
def top_ads_command(client: Client, form: Form, **query: Any) -> None:
    """Show each day's top ads by area or province."""
    regions = ["area", "province"] if query["province"] or query["by"] == "province" else ["area"]
    columns = ["day", *regions, "position", "ad", "clicks", "final"]
    pages = client.pages("/api/top-ads", **query)
    print_footer(form, print_listing(form, pages, "top", columns, flatten=top_rows, empty="No ad ranks."))


@click.command("counts")
@connect
@click.option(
    "--by",
    metavar="NAMES",
    multiple=True,
    help=f"Sum by a comma list of any of {', '.join(COUNTED_BY)} and x_….",
)
@click.option("--top", metavar="N", type=click.IntRange(1, MAX_TOP), help="Only the N rows with most clicks.")
@day_filter
@month_or_range
@filter_options()
@click.option("--brief", is_flag=True, help="Only the numbers of clicks, which is often far quicker.")
@form_options
def counts_command(client: Client, form: Form, **query: Any) -> None:
    """Show clicks, money, impressions and conversions, summed by any fields.

    \b
    A month's clicks for each ad:
      adflow counts --month 2020-08 --by ad --csv
    Where do a publisher's clicks come from?
      adflow counts --month 2020-08 --publisher p7 --by subnet,agent --top 20
    """
    keys = columns_of(split_commas(query["by"]))
    pages = client.pages("/api/counts", **query)
    first = next(pages)
    further = ["name"] * ("ad" in keys) + ([] if query["brief"] else [*MONEY, *EVENTS])
    columns = [*keys, *CLICKS, "final", *further]
    if form == "table":
        # A table leaves out what its first page cannot give at all.
        known = [name for name in further if any(row[name] is not None for row in first["counts"])]
        columns = list(dict.fromkeys([*keys, *{"name"}.intersection(known), *CLICKS, *known, "final"]))
    pages = chain([first], pages)
    print_footer(
        form, print_listing(form, pages, "counts", columns, flatten=with_amounts, empty="No clicks.")
    )


@click.command("conversions")
@connect
@days_or_range
@form_options
def conversions_command(client: Client, form: Form, **query: Any) -> None:
    """Show each day's conversions, and how many of them have no click.

    A day here is that of the conversion. `adflow counts` has the converted clicks, on the click's day.
    """
    answer = client.get("/api/conversions", **query)
    columns = ["day", "conversions", "with_click", "no_click"]
    print_footer(form, print_listing(form, [answer], "conversions", columns))


@click.command("trend")
@connect
@click.option(
    "--end", metavar="TIME", help="The hour's last minute, such as 2020-08-15T09:30.  [default: now]"
)
@click.option("--day", metavar="DAY", help="The hour that ends at this day's last valid click.")
@ad_option
@click.option("--busiest", metavar="N", type=click.IntRange(min=1), help="Only the N ads with most clicks.")
@form_options
def trend_command(client: Client, form: Form, **query: Any) -> None:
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


@click.command("clicks")
@connect
@day_filter
@month_or_range
@filter_options()
@click.option("--limit", metavar="N", type=click.IntRange(min=1), help="Stop after N clicks.")
@click.option(
    "--parquet",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the clicks to this file, as typed columns for a notebook or a warehouse.",
)
@form_options
def clicks_command(client: Client, form: Form, limit: int | None, parquet: Path | None, **query: Any) -> None:
    """List single clicks, each with its verdict, reason and price.

    \b
    Why were these not billed?
      adflow clicks --day 2020-08-15 --ad 101 --invalid --csv
    A month for a notebook:
      adflow clicks --month 2020-08 --parquet august.parquet
    """
    if parquet:
        if form != "table":
            raise click.UsageError(f"give either --{form} or --parquet")
        left_out = client.download(parquet, "/api/clicks", **query, first=limit, parquet="clicks")
        show(f"Wrote {parquet}: {parquet.stat().st_size:,} bytes.")
        if left_out:
            warn(f"Left out, since their single clicks are no longer kept: {left_out}.")
        return
    pages = client.pages("/api/clicks", **query, limit=page_size(limit))
    first = next(pages)
    # People read the time, and a spreadsheet keeps its milliseconds too.
    times, of_bills = (["time", "time_ms"], OF_BILLS) if form == "csv" else (["time"], OF_BILLS[:2])
    columns = [*times, "day", "user", "ad", "province", "city", *first["fields"]]
    columns += ["valid", "reason", "marked_by", *of_bills]
    empty = "No clicks on the days that are left." if first["note"] else "No such clicks."
    pages = chain([first], pages)
    print_footer(
        form, print_listing(form, pages, "clicks", columns, flatten=with_amounts, empty=empty, limit=limit)
    )
    if first["note"]:
        warn(first["note"])


def ledger_rows(ledger: Row) -> list[Row]:
    names = ("read", "valid", "invalid", "rejected", "skipped", "duplicate", "removed", "in_flight")
    return [{name: ledger[name] for name in names}]


def top_rows(top: Iterable[Row]) -> Iterator[Row]:
    for ranking in top:
        where = {name: value for name, value in ranking.items() if name not in ("ads", "final")}
        final = {"final": ranking["final"]} if "final" in ranking else {}
        for position, entry in enumerate(ranking["ads"], 1):
            yield {**where, "position": position, **entry, **final}


def trend_rows(trend: Row) -> list[Row]:
    """The busiest ad first."""
    ads = sorted(trend["ads"].items(), key=lambda item: (-sum(item[1]), id_order(item[0])))
    return [
        {"ad": ad, "clicks": sum(counts), "peak": max(counts), "per_minute": sparkline(counts)}
        for ad, counts in ads
    ]
