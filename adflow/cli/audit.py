"""`adflow audit`: who changed what."""

from typing import Any, get_args

import click

from adflow.cli.client import Client, connect
from adflow.cli.listing import Form, filter_option, form_options, print_listing
from adflow.cli.render import warn
from adflow.engine.access.audit import Action
from adflow.engine.queries.parameters import MAX_LIMIT

_COLUMNS = ("time", "actor", "action", "target", "taken_back", "restored", "settled", "reason", "detail")


@click.command()
@connect
@click.option("--action", multiple=True, type=click.Choice(get_args(Action)), help="Only this action.")
@filter_option("--actor", "Only what was done with the token of this name.", "NAME")
@filter_option("--target", "Only this user, day, version of the rules or token's name.", "TEXT")
@click.option("--limit", type=click.IntRange(1, MAX_LIMIT), help="Only the newest entries.  [default: all]")
@form_options
def audit(client: Client, form: Form, limit: int | None, **filters: Any) -> None:
    """List who changed what, when and why, newest first.

    It has every ban, unban and allow, closed day, version of the rules, forgotten user, and token that was
    made or revoked, with the clicks that it took back or restored.
    """
    if limit:
        pages = iter([client.get("/api/audit", **filters, limit=limit)])
    else:
        pages = client.pages("/api/audit", **filters)
    first = print_listing(form, pages, "audit", _COLUMNS)
    if limit and first["next"]:
        warn(f"These are the newest {limit:,} entries; there are more.")
