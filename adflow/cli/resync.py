"""`adflow resync`: repair the outputs from the tables."""

import asyncio
import sys
from contextlib import closing

import click

from adflow.admin import verify as admin
from adflow.cli.client import Client, connect
from adflow.cli.listing import json_flag
from adflow.cli.render import warn
from adflow.cli.verify import report, require_workers_outputs
from adflow.errors import UserError


@click.command()
@connect
@click.option("--yes", "-y", is_flag=True, help="Replace results that are not this app's without asking.")
@json_flag
def resync(client: Client, yes: bool, as_json: bool) -> None:
    """Have the workers fill Redis and MySQL again, and check the result. Needs their settings."""
    require_workers_outputs(client)
    confirm = warn if yes else _ask if sys.stdin.isatty() else admin.refuse
    # Under asyncio.run, Ctrl-C would leave the question waiting for its answer.
    with closing(asyncio.new_event_loop()) as loop:
        checks = loop.run_until_complete(admin.resync(client.settings, warn, confirm))
    report(checks, as_json)


def _ask(question: str) -> None:
    warn(question)
    if not click.confirm("Go on?", err=True):
        raise UserError("nothing was changed")
