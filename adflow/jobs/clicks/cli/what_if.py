"""`adflow what-if`: try another threshold on the open days."""

import click

from adflow.cli.client import Client, connect
from adflow.cli.listing import Form, form_options, print_footer
from adflow.cli.render import Row, print_csv, print_json, print_table, show, warn
from adflow.engine.queries.parameters import MAX_LIMIT
from adflow.jobs.clicks.wording import ban_day

_USER_COLUMNS = ("user", "change", "clicks", "day", "day_after", "valid_change")
_TABLE_ROWS = 50


@click.command()
@connect
@click.option("--threshold", metavar="N", required=True, type=click.IntRange(min=0), help="The one to try.")
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1, MAX_LIMIT),
    help=f"The most users to list.  [default: {_TABLE_ROWS} in a table, else {MAX_LIMIT}]",
)
@click.option("--by", type=click.Choice(["area", "province"]), default="area", help="The table's top ads.")
@form_options
def what_if(client: Client, form: Form, threshold: int, limit: int | None, by: str) -> None:
    """Show whom another threshold would ban or free. Changes nothing."""
    limit = limit or (_TABLE_ROWS if form == "table" else MAX_LIMIT)
    answer = client.get("/api/what-if", threshold=threshold, limit=limit)
    result = answer["what_if"]
    if form == "json":
        print_json(answer)
    elif form == "csv":
        print_csv(_users(result), _USER_COLUMNS)
    else:
        _explain(result, by)
    print_footer(form, answer)
    if result["note"] and form == "csv":
        warn(result["note"])
    if result["more_users"]:
        warn(f"Listed the {limit:,} users with most clicks, of {limit + result['more_users']:,}.")


def _users(result: Row) -> list[Row]:
    return [row | {name: ban_day(row[name]) for name in ("day", "day_after")} for row in result["users"]]


def _explain(result: Row, by: str) -> None:
    changes = result["changes"]
    if result["note"]:
        show(result["note"])
    if not result["days"]:
        show("No day is open, so there is nothing to try a threshold on.")
        return
    show(
        f"With {result['threshold']:,} instead of {result['current_threshold']:,}: "
        f"{changes['banned']:,} banned, {changes['freed']:,} freed, "
        f"{changes['earlier']:,} banned from an earlier day and {changes['later']:,} from a later one.",
        bold=True,
    )
    if not result["users"]:
        return
    show()
    print_table(_users(result), _USER_COLUMNS, title="Users, with their most clicks on one ad in a day")
    show()
    days = (day | {"change": day["valid_after"] - day["valid"]} for day in result["days"])
    print_table(days, title="Valid clicks on the open days")
    show()
    moves = (
        {"day": row["day"], by: row["place"], "now": _spell(row["ads"]), "after": _spell(row["ads_after"])}
        | {"reordered": row["reordered"]}
        for row in result["top"]
        if row["by"] == by
    )
    print_table(moves, title="Top ads that would move, as ad:clicks")


def _spell(ads: list[Row]) -> str:
    return "  ".join(f"{entry['ad']}:{entry['clicks']}" for entry in ads)
