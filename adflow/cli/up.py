"""`adflow up`: the local stack, for the user's own data."""

from pathlib import Path

import click

from adflow.admin.checks.local import checked_topology
from adflow.cli.foreground import count_workers, say, stack_options, until_stopped, watch
from adflow.local.stack import Ports, run_stack
from adflow.settings import load_settings


@click.command()
@stack_options(".adflow/up")
def up(datadir: Path, workers: int | None, **ports: int) -> None:
    """Run Kafka, Redis, MySQL and workers on this machine.

    They listen on loopback only, and keep their data between runs. Your settings apply, except that these
    servers are used instead of the ones you named.
    """
    settings = checked_topology(load_settings()).settings
    count = count_workers(workers, settings)
    with until_stopped(), run_stack(settings, datadir, Ports(**ports), count, say) as stack:
        watch(stack.check)
