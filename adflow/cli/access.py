"""`adflow token`, `audit` and `forget`: who may do what, who changed what, and deleting a user's data."""

from typing import Any, get_args

import click

from adflow.cli.client import Client, connect, segment
from adflow.cli.listing import (
    Form,
    filter_option,
    form_options,
    json_flag,
    print_listing,
    print_summary,
    reason_option,
    with_amounts,
)
from adflow.cli.render import print_json, show, warn
from adflow.engine.access.audit import Action
from adflow.engine.access.tokens import ROLES
from adflow.engine.queries.parameters import MAX_LIMIT
from adflow.errors import UserError

_COLUMNS = (
    *("time", "actor", "action", "target", "taken_back", "restored"),
    *("settled", "reason", "detail", "clicks", "amount"),
)


@click.group()
def token() -> None:
    """Make, list and revoke named tokens."""


@token.command()
@connect
@click.argument("name")
@click.option("--role", required=True, type=click.Choice(ROLES), help="What the token may do.")
@reason_option
@json_flag
def create(client: Client, name: str, role: str, reason: str | None, as_json: bool) -> None:
    """Make a token for NAME, and print it. Only its hash is stored, so it cannot be shown again.

    `metrics` may only scrape /metrics. `read` may also see every result. `operate` may do everything.
    """
    answer = client.post("/api/tokens", {"name": name, "role": role, "reason": reason})
    if as_json:
        print_json(answer)
    else:
        show(answer["token"]["secret"])
        warn(f"This is the token of {name}, with the role {role}. It cannot be shown again.")


@token.command("list")
@connect
@form_options
def list_(client: Client, form: Form) -> None:
    """List the named tokens that are in force."""
    answer = client.get("/api/tokens")
    print_listing(form, [answer], "tokens", ("name", "role", "made", "made_by", "reason"))
    if not answer["enforced"]:
        warn("This worker has no ADFLOW_API_TOKEN, so it asks for no token.")


@token.command()
@connect
@click.argument("name")
@reason_option
@json_flag
def revoke(client: Client, name: str, reason: str | None, as_json: bool) -> None:
    """Revoke the token of NAME."""
    answer = client.post(f"/api/tokens/{segment(name)}/revoke", {"reason": reason})
    print_summary(
        answer, as_json, [f"The token of {name} is revoked. Every worker refuses it within seconds."]
    )


@click.command()
@connect
@click.option("--action", multiple=True, type=click.Choice(get_args(Action)), help="Only this action.")
@filter_option("--actor", "Only what was done with the token of this name.", "NAME")
@filter_option("--target", "Only this user, day, version, adjustment or token's name.", "TEXT")
@click.option("--limit", type=click.IntRange(1, MAX_LIMIT), help="Only the newest entries.  [default: all]")
@form_options
def audit(client: Client, form: Form, limit: int | None, **filters: Any) -> None:
    """List who changed what, when and why, newest first.

    It has every ban, unban and allow, closed or cleared day, version of the rules or the ads, adjustment,
    forgotten user, and token that was made or revoked, with the clicks and the money that it moved.
    """
    if limit:
        pages = iter([client.get("/api/audit", **filters, limit=limit)])
    else:
        pages = client.pages("/api/audit", **filters)
    first = print_listing(form, pages, "audit", _COLUMNS, flatten=with_amounts)
    if limit and first["next"]:
        warn(f"These are the newest {limit:,} entries; there are more.")


@click.command()
@connect
@click.argument("user")
@click.option("--reason", metavar="TEXT", help="Why. It is kept in the audit, so name no person in it.")
@json_flag
def forget(client: Client, user: str, reason: str | None, as_json: bool) -> None:
    """Delete a user's profile, sessions, evidence and rejects, for good, and say what remains.

    Their kept clicks lose the user, id, IP, agent and x_ fields, those of open days when the days close.
    No count of clicks or searches changes, and a ban stays in force.
    """
    answer = client.post(f"/api/users/{segment(user)}/forget", {"reason": reason})
    forgotten = answer["forgotten"]
    if as_json:
        print_json(answer)
    else:
        deleted = ", ".join(f"{what} {count:,}" for what, count in forgotten["deleted"].items())
        show(f"Deleted{'' if forgotten['done'] else ' so far'} of {forgotten['user']}: {deleted}.")
        show(f"Blanked in final days: {forgotten['blanked']:,} click(s).")
        show("What remains:", bold=True)
        for each in forgotten["remains"]:
            show(f"- {each['what']}: {each['until']}.")
    if not forgotten["done"]:
        raise UserError("still deleting. It goes on by itself; run the command again later to see it end")
