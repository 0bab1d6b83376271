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
@click.option(
    "--start-from",
    metavar="TIME",
    help="Where to read a topic that is not the backup's: a time, earliest or latest.",
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def restore(file: Path, start_from: str | None, yes: bool) -> None:
    """Load the backup FILE into an empty app, in ADFLOW_PARTITIONS partitions."""

    def confirm(plan: list[str]) -> None:
        for line in plan:
            show(line)
        if not (yes or click.confirm("Restore it?", err=True)):
            raise UserError("nothing was changed")

    # With asyncio.run, Ctrl-C would not interrupt the question.
    with closing(asyncio.new_event_loop()) as loop:
        restoring = commands.restore(
            load_settings(start_from=start_from), file, warn, confirm, bool(start_from)
        )
        show(loop.run_until_complete(restoring))
