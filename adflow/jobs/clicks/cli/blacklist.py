"""`adflow blacklist`: who is banned and why, and the operators' commands."""

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

import click

from adflow.cli.client import Client, connect, segment
from adflow.cli.listing import Form, form_options, print_footer, print_listing
from adflow.cli.render import Row, print_csv, print_json, show, warn
from adflow.engine.queries.parameters import check_id
from adflow.errors import UserError
from adflow.formats.files import read_ids
from adflow.jobs.clicks.cli.evidence import CLICK_COLUMNS, explain, since

# Even of the longest ids, so many fit in one request.
_IMPORT_USERS = 900

_reason = click.option("--reason", metavar="TEXT", required=True, help="Why. Kept in the user's history.")
_day = click.option("--day", metavar="DAY", help="The first day whose clicks are invalid.  [default: today]")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group()
def blacklist() -> None:
    """See who is banned and why; ban, unban or allow a user."""


@blacklist.command("list")
@connect
@click.option("--newest", is_flag=True, help="The newest bans first.  [default: by user]")
@click.option("--limit", metavar="N", type=click.IntRange(min=1), help="Only the first N.")
@form_options
def list_(client: Client, form: Form, newest: bool, limit: int | None) -> None:
    """List the banned users."""
    pages = client.pages("/api/blacklist", order="newest" if newest else "user")
    columns = ["user", "day", "cause", "ad", "changed"]
    print_footer(
        form, print_listing(form, pages, "blacklist", columns, empty="No one is banned.", limit=limit)
    )


@blacklist.command("near")
@connect
@click.option("--day", metavar="DAY", help="Only this day.  [default: every open day]")
@click.option("--limit", metavar="N", type=click.IntRange(min=1), help="The most rows.  [default: 100]")
@form_options
def near(client: Client, form: Form, **query: Any) -> None:
    """List the users who are past half the threshold on an ad."""
    answer = client.get("/api/near-limit", **query)
    columns = ["user", "day", "ad", "clicks", "left"]
    print_footer(
        form, print_listing(form, [answer], "near_limit", columns, empty="No one is near the limit.")
    )


@blacklist.command()
@connect
@click.argument("user")
@form_options
def why(client: Client, form: Form, user: str) -> None:
    """Show the evidence and the history of a user, banned or not."""
    answer = client.get(_path_of(user))
    if form == "json":
        print_json(answer)
        return
    if form == "csv":
        print_csv(answer["clicks"], CLICK_COLUMNS)
    else:
        explain(answer)
    print_footer(form, answer)
    if answer["more_clicks"]:
        warn(f"{answer['more_clicks']:,} smaller rows of clicks are left out, but count in the totals.")


@blacklist.command()
@connect
@click.argument("user")
@_reason
@_day
@_json
def ban(client: Client, user: str, as_json: bool, **body: str | None) -> None:
    """Ban a user, and take back their clicks on the open days."""
    _command(client, "ban", user, body, as_json)


@blacklist.command()
@connect
@click.argument("user")
@_reason
@_json
def unban(client: Client, user: str, as_json: bool, **body: str | None) -> None:
    """Lift a ban, and forgive every offence up to and including today."""
    _command(client, "unban", user, body, as_json)


@blacklist.command()
@connect
@click.argument("user")
@_reason
@_json
def allow(client: Client, user: str, as_json: bool, **body: str | None) -> None:
    """Exempt a user until the next ban or unban."""
    _command(client, "allow", user, body, as_json)


@blacklist.command("import")
@connect
@click.argument("file")
@_reason
@_day
@click.option("--action", type=click.Choice(["ban", "unban", "allow"]), default="ban", show_default=True)
@click.option("--encoding", default="utf-8", show_default=True, help="The file's encoding, such as gbk.")
@_json
def import_(client: Client, file: str, encoding: str, as_json: bool, **body: Any) -> None:
    """Ban every user in FILE (- for standard input).

    FILE has one user a line, or a column headed `user`. A user who is already banned keeps their ban day, so
    importing a list again changes nothing.
    """
    users = read_ids(file, encoding=encoding)
    if not users:
        raise UserError(f"{file} lists no user")
    body = _given(body) | {"id": uuid4().hex, "unless_banned": body["action"] == "ban"}
    done: list[Row] = []
    try:
        for start in range(0, len(users), _IMPORT_USERS):
            some = users[start : start + _IMPORT_USERS]
            done += client.post("/api/blacklist", body | {"users": some})["commands"]
            if len(users) > _IMPORT_USERS:
                warn(f"{len(done):,} of {len(users):,} users")
    except UserError as error:
        if not done:
            raise
        raise UserError(f"stopped after {len(done):,} users, so run it again: {error}") from None
    if as_json:
        print_json({"commands": done})
        return
    ignored = sum(row["ignored"] for row in done)
    verb = {"ban": "Banned", "unban": "Unbanned", "allow": "Allowed"}[body["action"]]
    show(f"{verb}: {len(done) - ignored:,}." + (f" Already banned: {ignored:,}." if ignored else ""))
    _name_final_days(done)


def _command(client: Client, action: str, user: str, body: Row, as_json: bool) -> None:
    answer = client.post(f"{_path_of(user)}/{action}", _given(body))
    if as_json:
        print_json(answer)
        return
    command = answer["command"]
    if command["banned_from"]:
        show(f"{command['user']} is banned {since(command['banned_from'])}.")
    else:
        show(f"{command['user']} is {'allowed' if action == 'allow' else 'not banned'}.")
    _name_final_days([command])


def _name_final_days(commands: Sequence[Row]) -> None:
    if days := sorted({day for command in commands for day in command["final_days"]}):
        show(f"These days are final, and did not change: {', '.join(days)}.")


def _path_of(user: str) -> str:
    return f"/api/blacklist/{segment(check_id('user', user))}"


def _given(body: Row) -> dict[str, Any]:
    return {name: value for name, value in body.items() if value is not None}
