"""`adflow resync`: repair the outputs from the tables."""

import asyncio

import click

from adflow.admin import verify as upkeep
from adflow.cli.client import Client, connect
from adflow.cli.render import warn
from adflow.cli.verify import json_option, report, require_workers_outputs


@click.command()
@connect
@json_option
def resync(client: Client, as_json: bool) -> None:
    """Have the workers fill Redis and MySQL again, and check the result. Needs their settings."""
    require_workers_outputs(client)
    report(asyncio.run(upkeep.resync(client.settings, warn)), as_json)
