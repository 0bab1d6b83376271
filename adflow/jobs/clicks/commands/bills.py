"""The commands about money: `adflow ads` sets prices, `bill` adds them up, and `adjust` corrects a bill."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from decimal import Decimal
from typing import Any

import click

from adflow.cli.client import Client, connect
from adflow.cli.file_options import FILE, json_option
from adflow.cli.listing import (
    Form,
    confirm,
    filter_option,
    form_options,
    json_flag,
    print_footer,
    print_listing,
    print_rows,
    print_summary,
    remark,
    why_empty,
    with_amounts,
    yes_flag,
)
from adflow.cli.render import Row, print_json, print_table, show
from adflow.engine.queries.parameters import Answer, money_text
from adflow.errors import UserError
from adflow.jobs.clicks.commands.shared import (
    RULES_FILE,
    ad_option,
    describe_version,
    filter_options,
    from_version_option,
    month_or_range,
    post,
    print_file,
    rules_and_lists,
    together,
    version_option,
    version_reason_option,
)
from adflow.jobs.clicks.wording import BILL_COLUMNS

# A table names a line's prices if they are this few, and otherwise their range.
_SHOWN_PRICES = 4
_AD_COLUMNS = ("ad", "name", "campaign", "advertiser", "cpc", "from", "to")


@click.command("bill")
@connect
@month_or_range
@filter_option("--advertiser", "Only this advertiser.")
@filter_option("--campaign", "Only this campaign.")
@ad_option
@click.option(
    "--by", type=click.Choice(list(BILL_COLUMNS)), default="ad", show_default=True, help="What a line is for."
)
@form_options
def bill_command(client: Client, form: Form, **query: Any) -> None:
    """Show what the valid clicks come to, and what was waived or adjusted.

    \b
    One advertiser's month, for a spreadsheet:
      adflow bill --month 2020-08 --advertiser Acme --csv
    """
    _refuse_empty_filters(query)
    answer = client.get("/api/bill", **query)
    if form == "json":
        print_json(answer)
        return
    columns = [*BILL_COLUMNS[query["by"]], *answer["total"], "prices"]
    print_rows(
        form, bill_rows(answer["bill"], is_cut=form == "table"), columns, why_empty(answer, "No clicks.")
    )
    if form == "table" and answer["bill"]:
        for title, rows in (("Total", [answer["total"]]), ("Waived", answer["waived"])):
            show()
            print_table(list(with_amounts(rows)), title=title, empty="Nothing.")
        show()
    state = "final" if answer["final"] else "not final"
    for line in (f"The bill from {answer['from']} to {answer['to']} is {state}.", *answer["notes"]):
        remark(form, line)


def _refuse_empty_filters(options: Row) -> None:
    """The route drops an empty value, so a script's unset variable would bill everyone's clicks."""
    for name, values in options.items():
        if isinstance(values, tuple) and "" in values:
            raise click.UsageError(f"--{name} is empty; give it a value, or leave it out to take all")


def bill_rows(lines: Iterable[Row], *, is_cut: bool = True) -> Iterator[Row]:
    """For a table or a spreadsheet, with a line's prices in one cell."""
    for line in with_amounts(lines):
        prices = line["prices"]
        if is_cut and len(prices) > _SHOWN_PRICES:
            prices = [f"{len(prices):,} from {prices[0]} to {prices[-1]}"]
        cell = "; ".join(prices + ["own cost"] * bool(line["own_cost"]))
        # A spreadsheet should have a single price as a number.
        row = {**line, "prices": Decimal(cell) if [cell] == line["prices"] else cell}
        del row["own_cost"]
        yield row


@click.group("ads")
def ads_command() -> None:
    """Set each ad's advertiser and price."""


@ads_command.command("apply")
@connect
@click.argument("file", type=FILE)
@version_reason_option
@from_version_option
@click.option("--encoding", metavar="NAME", default="utf-8", help="Such as gbk. Default: utf-8.")
@click.option("--time-format", metavar="PATTERN", help="A strptime pattern for dates such as 01/03/2026.")
@json_option
def apply_command(client: Client, file: str, encoding: str, as_json: bool, **options: Any) -> None:
    """Put FILE in force, and price the open days again.

    Its columns are ad, and any of name, campaign, advertiser, cpc, from and to.
    """
    from adflow.formats.files import name_of
    from adflow.jobs.clicks.ads import read_ads_text

    time_format = options["time_format"] or client.settings.time_format
    text = read_ads_text(file, encoding=encoding, time_format=time_format)
    print_summary(post(client, "/api/ads", {"text": text, "name": name_of(file)[-1000:], **options}), as_json)


@ads_command.command("show")
@connect
@filter_option("--ad", "Only this ad.")
@click.option("--file", "as_file", is_flag=True, help="Print the file that is in force instead.")
@version_option
@form_options
def show_command(client: Client, form: Form, ad: Sequence[str], as_file: bool, version: int | None) -> None:
    """Show the ads in force, or print any version's file.

    \b
    Go back to version 3:
      adflow ads show --version 3 | adflow ads apply - --reason "Back to 3"
    """
    if as_file or version:
        if ad:
            raise click.UsageError("a file is printed whole, so it takes no --ad")
        print_file(client.get("/api/ads/file", version=version), form, "ads")
        return
    answer = print_listing(
        form, _of_one_version(client.pages("/api/ads", ad=ad)), "rows", _AD_COLUMNS, flatten=_with_prices
    )
    if form != "json":
        remark(form, describe_version(answer, "ads"))
        for line in answer["notes"] + ["The open days are still being priced."] * (not answer["priced"]):
            remark(form, line)


def _of_one_version(pages: Iterable[Answer]) -> Iterator[Answer]:
    versions = set()
    for page in pages:
        versions.add(page["version"])
        if len(versions) > 1:
            raise UserError("the listing is incomplete, since another version has come; run it again")
        yield page


def _with_prices(rows: Iterable[Row]) -> Iterator[Row]:
    return ({**row, "cpc": row["cpc"] and Decimal(money_text(Decimal(row["cpc"])))} for row in rows)


@ads_command.command("history")
@connect
@form_options
def history_command(client: Client, form: Form) -> None:
    """List the versions of the ads, the oldest first."""
    columns = ("version", "time", "actor", "ads", "added", "changed", "removed", "clicks", "amount", "reason")
    pages, empty = client.pages("/api/ads/history"), "No ads have been applied."
    print_footer(form, print_listing(form, pages, "versions", columns, flatten=with_amounts, empty=empty))


@click.group("adjust")
def adjust_command() -> None:
    """Correct the bill of final days in the open: credit, reprice, undo."""


_asking = together(
    click.option("--reason", metavar="TEXT", help="Why. It is kept for good.  [required, unless --dry-run]"),
    click.option("--dry-run", is_flag=True, help="Only show what would change."),
    yes_flag,
    json_flag,
)


@adjust_command.command("credit")
@connect
@month_or_range
@filter_options(without=("reason", "invalid", "valid"))
@click.option("--rules", type=RULES_FILE, help="Only the clicks that an enforced rule of this file marks.")
@_asking
def credit_command(client: Client, rules: str | None, **options: Any) -> None:
    """Credit the valid clicks that pass the filters.

    \b
    A publisher's month:
      adflow adjust credit --month 2020-08 --publisher p7 --reason 'Click farm'
    """
    options["click_id"] = options.pop("id")
    if rules:
        options["rules"], options["lists"] = rules_and_lists(rules)
    _ask_and_send(client, "credit", **options)


@adjust_command.command("reprice")
@connect
@month_or_range
@ad_option
@filter_option("--advertiser", "Only the ads that have this advertiser, or get it.")
@_asking
def reprice_command(client: Client, **options: Any) -> None:
    """Price final days by the ads file that is now in force."""
    _ask_and_send(client, "reprice", **options)


@adjust_command.command("undo")
@connect
@click.argument("number", metavar="N", type=click.IntRange(min=1))
@_asking
def undo_command(client: Client, number: int, **options: Any) -> None:
    """Take adjustment N back, by a further one."""
    _ask_and_send(client, f"{number}/undo", **options)


def _ask_and_send(
    client: Client, action: str, *, dry_run: bool, yes: bool, as_json: bool, **options: Any
) -> None:
    if not (options["reason"] or dry_run):
        raise click.UsageError("Missing option '--reason'.")
    path = f"/api/adjustments/{action}"
    request = {name.rstrip("_"): value for name, value in options.items() if value != ()}
    asks = not (dry_run or yes)
    answer = post(client, path, request | {"dry_run": dry_run or asks})
    if asks and answer["adjustment"]["days"]:
        # Standard output is left to the JSON.
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            _print(answer)
        confirm("Make this adjustment?", yes=False)
        answer = client.post(path, request | {"expect": answer["digest"]})
    if as_json or asks:
        print_summary(answer, as_json)
    else:
        _print(answer)


def _print(answer: Answer) -> None:
    if rows := answer["adjustment"]["advertisers"]:
        print_table(with_amounts(rows))
        show()
    print_summary(answer, as_json=False)


@adjust_command.command("list")
@connect
@click.option("--month", metavar="MONTH", help="Only those made in this month, for its invoices.")
@form_options
def list_command(client: Client, form: Form, month: str | None) -> None:
    """List the adjustments, each with its clicks and amount, in all and by advertiser."""
    columns = ["number", "kind", "time", "actor", "from", "to", "advertiser", "clicks", "amount"]
    pages = client.pages("/api/adjustments", month=month, limit=100)
    flatten = _by_advertiser if form == "csv" else _with_totals
    print_listing(
        form, pages, "adjustments", [*columns, "scope", "reason"], flatten=flatten, empty="No adjustments."
    )


def _by_advertiser(adjustments: Iterable[Row]) -> Iterator[Row]:
    """For a spreadsheet there are no totals, so that its column of amounts adds up."""
    for adjustment in adjustments:
        yield from with_amounts({**adjustment, **row} for row in adjustment["advertisers"] or [{}])


def _with_totals(adjustments: Iterable[Row]) -> Iterator[Row]:
    for adjustment in adjustments:
        yield from with_amounts([{**adjustment, "advertiser": "(all)"}, *adjustment["advertisers"]])
