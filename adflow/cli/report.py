"""`adflow report`: each job's rules over files, with no server."""

import click

from adflow.cli.file_options import FORMATS_HELP
from adflow.registry import declared


@click.group(commands=list(declared("report", "REPORT").values()), epilog=FORMATS_HELP)
def report() -> None:
    """Run a job's rules over files, with no server.

    A flag overrides the setting of the same name.
    """
