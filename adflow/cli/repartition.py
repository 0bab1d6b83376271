"""`adflow repartition`: change the number of partitions in place."""

import asyncio

import click

from adflow.admin.moving import commands
from adflow.cli.render import show, warn
from adflow.settings import MAX_PARTITIONS, load_settings


@click.command()
@click.argument("count", metavar="N", type=click.IntRange(1, MAX_PARTITIONS))
def repartition(count: int) -> None:
    """Change the app's number of partitions to N. Stop the workers first."""
    show(asyncio.run(commands.repartition(load_settings(), count, warn)))
