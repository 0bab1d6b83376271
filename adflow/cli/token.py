"""`adflow token`: named tokens and their roles."""

import click

from adflow.cli.client import Client, connect, segment
from adflow.cli.listing import Form, form_options, json_flag, print_listing
from adflow.cli.render import print_json, show, warn
from adflow.web.roles import ROLES

_reason_option = click.option("--reason", metavar="TEXT", help="Why. It is kept in the audit.")


@click.group()
def token() -> None:
    """Make, list and revoke named tokens."""


@token.command()
@connect
@click.argument("name")
@click.option("--role", required=True, type=click.Choice(ROLES), help="What the token may do.")
@_reason_option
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
@_reason_option
@json_flag
def revoke(client: Client, name: str, reason: str | None, as_json: bool) -> None:
    """Revoke the token of NAME."""
    answer = client.post(f"/api/tokens/{segment(name)}/revoke", {"reason": reason})
    if as_json:
        print_json(answer)
    else:
        show(f"The token of {name} is revoked. Every worker refuses it within seconds.")
