"""`adflow restore`: load a backup into an empty app."""

import asyncio
from contextlib import closing
from pathlib import Path

import click

from adflow.admin.moving import commands
from adflow.cli.render import show, warn
from adflow.errors import UserError
from adflow.settings import load_settings


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def restore(file: Path, yes: bool) -> None:
    """Load the backup FILE into an empty app, in ADFLOW_PARTITIONS partitions."""

    def confirm(plan: list[str]) -> None:
        for line in plan:
            show(line)
        if not (yes or click.confirm("Restore it?", err=True)):
            raise UserError("nothing was changed")

    # With asyncio.run, Ctrl-C would not interrupt the question.
    with closing(asyncio.new_event_loop()) as loop:
        show(loop.run_until_complete(commands.restore(load_settings(), file, warn, confirm)))
