"""`adflow rules`, `what-if` and `suspects`: finding fraud, trying a rule on it, and applying that rule."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from adflow.cli.client import Client, connect
from adflow.cli.file_options import json_option
from adflow.cli.listing import (
    Form,
    filter_option,
    form_options,
    print_footer,
    print_listing,
    print_rows,
    print_summary,
    remark,
    with_amounts,
)
from adflow.cli.render import Row, print_csv, print_json, print_table, show, warn
from adflow.engine.queries.parameters import MAX_LIMIT, Answer
from adflow.errors import UserError
from adflow.formats.rejects import quote
from adflow.jobs.clicks.commands.bans import ban_day
from adflow.jobs.clicks.commands.shared import (
    RULES_FILE,
    days_or_range,
    describe_version,
    from_version_option,
    month_or_range,
    post,
    print_file,
    rules_and_lists,
    version_option,
    version_reason_option,
)
from adflow.jobs.clicks.wording import figure_in_words

_FIGURES = ("rule", "mode", "marked", "invalid")
_USER_COLUMNS = ("user", "change", "clicks", "day", "day_after", "valid_change")
_TABLE_ROWS = 50
_SUSPECT_COLUMNS = ["finding", "field", "value", "clicks", "amount", "seen", "usual", "cvr"]


@click.group("rules")
def rules_command() -> None:
    """Judge each click by the rules in a file."""


@rules_command.command()
def init() -> None:
    """Print a commented file to start from."""
    from adflow.jobs.clicks.rules.file import starting_rules

    click.echo(starting_rules(), nl=False)


@rules_command.command()
@connect
@click.argument("file", type=RULES_FILE)
@version_reason_option
@from_version_option
@json_option
def apply(client: Client, file: str, as_json: bool, **options: Any) -> None:
    """Put FILE and its lists in force, and judge the open days again."""
    print_summary(_post_rules(client, "/api/rules", file, **options), as_json)


def _post_rules(client: Client, path: str, file: str, **more: object) -> Answer:
    text, lists = rules_and_lists(file)
    return post(client, path, {"text": text, "lists": lists, **more})


@rules_command.command("show")
@connect
@days_or_range
@click.option("--toml", is_flag=True, help="Print the file that is in force instead.")
@version_option
@click.option(
    "--lists",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Print the file, and write its lists into this folder.",
)
@form_options
def show_rules(
    client: Client, form: Form, toml: bool, version: int | None, folder: Path | None, **days: object
) -> None:
    """Show the rules in force, and the clicks of each: by default, on the open days.

    \b
    Go back to version 3:
      mkdir old; adflow rules show --toml --version 3 --lists old > old/rules.toml
      adflow rules apply old/rules.toml --reason "Back to 3"
    """
    if toml or version or folder:
        if form == "csv" or any(days.values()):
            raise click.UsageError("--toml takes no days, and is not --csv")
        lists = "true" if folder or form == "json" else None
        _print_file(client.get("/api/rules/file", version=version, lists=lists), form, folder)
        return
    answer = client.get("/api/rules", **days)
    if form == "json":
        print_json(answer)
        return
    remark(form, describe_version(answer, "rules"))
    if not answer["judged"]:
        remark(form, "The open days are still being judged, so these figures are partial.")
    if not answer["days"]:
        remark(
            form,
            "These days have no clicks."
            if any(days.values())
            else "No day is open; --day shows a final one.",
        )
    print_rows(form, answer["rules"], _FIGURES)
    if form == "table" and answer["days"]:
        show()
        print_table(answer["days"], ("day", "gross", "valid", "invalid", "final", "rules_version"))
    print_footer(form, answer)


def _print_file(answer: Answer, form: Form, folder: Path | None) -> None:
    if folder:
        _write_lists(folder, answer["lists"])
    print_file(answer, form, "rules")
    names = ", ".join(dict.fromkeys(row["name"] for row in answer["lists"]))
    if names and not folder and form != "json":
        warn(f"Version {answer['version']} also has lists, which --lists FOLDER writes: {names}.")


def _write_lists(folder: Path, lists: list[Row]) -> None:
    """Whoever applied the rules chose the names, so none may lead out of the folder or replace a file."""
    for row in lists:
        path, name = folder / row["name"], quote(row["name"])
        if row["text"] is None:
            raise UserError(f"an earlier release kept no text of the list {name}")
        try:
            if not path.resolve().is_relative_to(folder.resolve()):
                raise UserError(f"the list {name} lies outside {folder}; --json gives its text")
            if path.exists() and path.read_bytes() != row["text"].encode():
                raise UserError(f"{path} exists and differs; name an empty folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(row["text"].encode())
        except (OSError, ValueError) as error:
            raise UserError(f"cannot write the list {name} into {folder}: {error}") from None


@rules_command.command("history")
@connect
@form_options
def history_command(client: Client, form: Form) -> None:
    """List the versions of the rules, the oldest first."""
    columns = ("version", "time", "actor", "changes", "taken_back", "restored", "amount", "reason")
    pages = client.pages("/api/rules/history")
    empty = "No rules have been applied."
    print_footer(form, print_listing(form, pages, "versions", columns, flatten=_with_changes, empty=empty))


def _with_changes(versions: Iterable[Row]) -> Iterator[Row]:
    for row in with_amounts(versions):
        changes = [f"{verb} {', '.join(row[verb])}" for verb in ("added", "changed", "removed") if row[verb]]
        yield {**row, "changes": "; ".join(changes + ["reordered"] * row["reordered"]) or "only its text"}


@click.command("what-if")
@connect
@click.option("--threshold", metavar="N", type=click.IntRange(min=0), help="The threshold to try.")
@click.option("--rules", metavar="FILE", type=RULES_FILE, help="The rules file to try.")
@filter_option("--day", "With --rules: this day, open or final. By default, the open days.", "DAY")
@month_or_range
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1, MAX_LIMIT),
    help=f"With --threshold: the most users to list.  [default: {_TABLE_ROWS} in a table, else {MAX_LIMIT}]",
)
@click.option("--by", type=click.Choice(["area", "province"]), default="area", help="The table's top ads.")
@form_options
def what_if_command(
    client: Client,
    form: Form,
    threshold: int | None,
    rules: str | None,
    limit: int | None,
    by: str,
    **days: Any,
) -> None:
    """Show what another threshold or other rules would change. Changes nothing.

    \b
    What would these rules have marked last month?
      adflow what-if --rules rules.toml --month 2020-08
    """
    named = {name.rstrip("_"): value for name, value in days.items() if value}
    if rules and threshold is None and limit is None:
        _try_rules(client, form, rules, named)
    elif threshold is not None and not rules and not named:
        _try_threshold(client, form, threshold, limit, by)
    else:
        raise click.UsageError("give either --threshold, which takes --limit, or --rules, which takes days")


def _try_rules(client: Client, form: Form, file: str, days: dict[str, Any]) -> None:
    # A trial judges every click again, which has no bound in time. Ctrl-C stops it on the worker too.
    client.answer_timeout_s = None
    answer = _post_rules(client, "/api/what-if", file, **days)
    if form == "json":
        print_json(answer)
        return
    if answer["note"]:
        remark(form, answer["note"])
    if not answer["days"]:
        remark(
            form, "Those days have no clicks to try." if days else "No day is open; name final days to try."
        )
    print_rows(form, _beside_now(answer), (*_FIGURES, "marked_now", "invalid_now"))
    if form == "table" and answer["days"]:
        show()
        print_table(day | {"change": day["valid_after"] - day["valid"]} for day in answer["days"])
    for row in answer["bans"]:
        remark(form, f"Users whom {row['rule']} would ban: {row['users']:,}.")
    if answer["bans"]:
        remark(form, f"Of all those, not banned now: {answer['banned']:,}.")
    if any(row["final"] for row in answer["days"]):
        remark(
            form, "Applying rules changes no final day; `adflow adjust credit --rules` credits its clicks."
        )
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


@click.command("suspects")
@connect
@month_or_range
@form_options
def suspects_command(client: Client, form: Form, **query: Any) -> None:
    """List the publishers, addresses and users that stand out among the valid clicks.

    It covers the last 30 days that have clicks, unless days are named, and changes nothing.
    """
    answer = client.get("/api/suspects", **query)
    if form == "json":
        print_json(answer)
    elif form == "csv":
        print_rows(form, with_amounts(answer["suspects"]), [*_SUSPECT_COLUMNS, "text"])
        for line in _remarks(answer):
            warn(line)
    else:
        print_suspects(answer)
    print_footer(form, answer)


def print_suspects(answer: Answer) -> None:
    """A table, and under it each suspect in words, with what would act on it."""
    show("Suspects", bold=True)
    rows = [
        row
        | {name: figure_in_words(row[name], row["unit"]) for name in ("seen", "usual")}
        | {"cvr": None if row["cvr"] is None else figure_in_words(row["cvr"], "share")}
        for row in answer["suspects"]
    ]
    print_rows("table", with_amounts(rows), _SUSPECT_COLUMNS, "Nothing stands out.")
    if more := answer.get("more") or answer.get("more_suspects"):
        show(f"... and {more:,} more, with less money.")
    for row in answer["suspects"]:
        show()
        show(f"{row['finding']}: {row['text']}", bold=True)
        if row["credited"]:
            show(f"{row['credited']:,} of these clicks are credited already.")
        if row["rule"]:
            show("For days that are not final, add this to the rules:")
            for line in row["rule"].splitlines():
                show(f"  {line}")
        if row["credit"]:
            show("For final days:")
            show(f"  {row['credit']['command']}")
    if answer["not_checked"]:
        show()
    for line in _remarks(answer):
        show(line)


def _remarks(answer: Answer) -> list[str]:
    lines = [f"Not checked: {row['finding']}, as {row['why']}." for row in answer["not_checked"]]
    return [*lines, answer["note"]] if answer.get("note") else lines


def prepare(client: Client) -> None:
    """For `adflow demo`: apply the starting rules, unless some rules are in force."""
    from adflow.jobs.clicks.rules.file import starting_rules

    if not client.get("/api/rules")["version"]:
        client.post("/api/rules", {"text": starting_rules(), "reason": "the demo's starting rules"})
        show("Applied the starting rules. To read them: adflow rules init")
