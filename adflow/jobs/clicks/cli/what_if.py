"""`adflow what-if`: try another threshold, or other rules, on the open days."""

import click

from adflow.cli.client import Client, connect
from adflow.cli.listing import Form, filter_option, form_options, print_footer, print_rows
from adflow.cli.render import Row, print_csv, print_json, print_table, show, warn
from adflow.engine.queries.parameters import MAX_LIMIT
from adflow.jobs.clicks.cli.rules import FIGURES, RULES_FILE, post_rules
from adflow.jobs.clicks.wording import ban_day

_USER_COLUMNS = ("user", "change", "clicks", "day", "day_after", "valid_change")
_TABLE_ROWS = 50


@click.command()
@connect
@click.option("--threshold", metavar="N", type=click.IntRange(min=0), help="The threshold to try.")
@click.option("--rules", metavar="FILE", type=RULES_FILE, help="The rules file to try.")
@filter_option("--day", "With --rules: only this day.", "DAY")
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1, MAX_LIMIT),
    help=f"With --threshold: the most users to list.  [default: {_TABLE_ROWS} in a table, else {MAX_LIMIT}]",
)
@click.option("--by", type=click.Choice(["area", "province"]), default="area", help="The table's top ads.")
@form_options
def what_if(
    client: Client,
    form: Form,
    threshold: int | None,
    rules: str | None,
    day: tuple[str, ...],
    limit: int | None,
    by: str,
) -> None:
    """Show what another threshold or other rules would change. Changes nothing."""
    if rules and threshold is None and limit is None:
        _try_rules(client, form, rules, day)
    elif threshold is not None and not rules and not day:
        _try_threshold(client, form, threshold, limit, by)
    else:
        raise click.UsageError("give either --threshold, which takes --limit, or --rules, which takes --day")


def _try_rules(client: Client, form: Form, file: str, days: tuple[str, ...]) -> None:
    # A trial judges every open click again, which has no bound in time. Ctrl-C stops it on the worker too.
    client.answer_timeout_s = None
    answer = post_rules(client, "/api/what-if", file, day=days)
    if form == "json":
        print_json(answer)
        return
    say = show if form == "table" else warn
    if answer["note"]:
        say(answer["note"])
    if not answer["days"]:
        say("No such day is open, so there is nothing to try the rules on.")
    print_rows(form, _beside_now(answer), (*FIGURES, "marked_now", "invalid_now"))
    if form == "table" and answer["days"]:
        show()
        print_table(day | {"change": day["valid_after"] - day["valid"]} for day in answer["days"])
    print_footer(form, answer)


def _beside_now(answer: Row) -> list[Row]:
    """The file's rules, each with its figures now, and the rules in force that the file would remove."""
    *tried, blacklist = answer["rules"]
    now = {
        row["rule"]: {"marked_now": row["marked"], "invalid_now": row["invalid"]}
        for row in answer["rules_now"]
    }
    kept = {row["rule"] for row in answer["rules"]}
    removed = [{"rule": name, "mode": "removed"} for name in now if name not in kept]
    return [row | now.get(row["rule"], {}) for row in (*tried, *removed, blacklist)]


def _try_threshold(client: Client, form: Form, threshold: int, limit: int | None, by: str) -> None:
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
