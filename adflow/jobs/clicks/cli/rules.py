"""`adflow rules`: start a rules file, apply it, and see what it marks."""

from collections.abc import Iterable, Iterator

import click

from adflow.cli.client import Client, connect
from adflow.cli.file_options import json_option
from adflow.cli.listing import (
    Form,
    day_filter,
    form_options,
    from_option,
    print_footer,
    print_listing,
    print_rows,
    to_option,
)
from adflow.cli.render import Row, print_json, print_table, show, warn
from adflow.cli.rows import local_time
from adflow.engine.queries.parameters import Answer
from adflow.errors import UserError
from adflow.jobs.clicks.rules.disk import read_rules, starting_rules

RULES_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True)
FIGURES = ("rule", "mode", "marked", "invalid")


@click.group()
def rules() -> None:
    """Judge each click by the rules in a file."""


@rules.command()
def init() -> None:
    """Print a commented file to start from."""
    click.echo(starting_rules(), nl=False)


@rules.command()
@connect
@click.argument("file", type=RULES_FILE)
@click.option("--reason", metavar="TEXT", required=True, help="Why. It is kept with the version.")
@json_option
def apply(client: Client, file: str, reason: str, as_json: bool) -> None:
    """Put FILE and its lists in force, and judge the open days again."""
    answer = post_rules(client, "/api/rules", file, reason=reason)
    if as_json:
        print_json(answer)
    else:
        for line in answer["summary"]:
            show(line)


def post_rules(client: Client, path: str, file: str, **more: object) -> Answer:
    """The file is checked here first, so that a refusal names it. Warnings go to standard error."""
    checked, lists = read_rules(file)
    answer = client.post(path, {"text": checked.text, "lists": lists, **more})
    for warning in answer["warnings"]:
        warn(warning)
    return answer


@rules.command("show")
@connect
@day_filter
@from_option
@to_option
@click.option("--toml", is_flag=True, help="Print the file that is in force instead.")
@form_options
def show_rules(client: Client, form: Form, toml: bool, **days: object) -> None:
    """Show the rules in force, and the clicks of each: by default, on the open days."""
    if toml:
        if form != "table" or any(days.values()):
            raise click.UsageError("--toml takes no days, and is neither --json nor --csv")
        _print_file(client.get("/api/rules/file"))
        return
    answer = client.get("/api/rules", **days)
    if form == "json":
        print_json(answer)
        return
    say = show if form == "table" else warn
    say(_describe_version(answer))
    if not answer["judged"]:
        say("The open days are still being judged, so these figures are partial.")
    if not answer["days"]:
        say(
            "These days have no clicks." if any(days.values()) else "No day is open; --day shows a final one."
        )
    print_rows(form, answer["rules"], FIGURES)
    if form == "table" and answer["days"]:
        show()
        print_table(answer["days"], ("day", "gross", "valid", "invalid", "final", "rules_version"))
    print_footer(form, answer)


def _print_file(answer: Answer) -> None:
    if not answer["version"]:
        raise UserError("no rules have been applied; `adflow rules init` prints a file to start from")
    click.echo(answer["text"].encode(), nl=False)


def _describe_version(answer: Answer) -> str:
    if not answer["version"]:
        return "No rules have been applied; `adflow rules init` prints a file to start from."
    by = f" by {answer['actor']}" if answer["actor"] else ""
    time = local_time(answer["time_ms"], answer["timezone"])
    return f"Version {answer['version']} is in force, applied {time}{by}: {answer['reason']}"


@rules.command()
@connect
@form_options
def history(client: Client, form: Form) -> None:
    """List the versions of the rules, the oldest first."""
    columns = ("version", "time", "actor", "changes", "taken_back", "restored", "reason")
    pages = client.pages("/api/rules/history")
    empty = "No rules have been applied."
    print_footer(form, print_listing(form, pages, "versions", columns, flatten=_with_changes, empty=empty))


def _with_changes(versions: Iterable[Row]) -> Iterator[Row]:
    for row in versions:
        changes = [f"{verb} {', '.join(row[verb])}" for verb in ("added", "changed", "removed") if row[verb]]
        yield {**row, "changes": "; ".join(changes) or "reordered"}
