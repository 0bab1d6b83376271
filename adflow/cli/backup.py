"""`adflow backup`: copy an app's state to a file."""

import asyncio
from pathlib import Path

import click

from adflow.admin.moving.commands import back_up
from adflow.cli.render import show, warn
from adflow.settings import load_settings


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup(file: Path) -> None:
    """Write one consistent copy of every job's state to FILE. The workers may run."""
    show(asyncio.run(back_up(load_settings(), file, warn)))
