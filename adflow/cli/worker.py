"""`adflow worker`: workers for every core, on the user's own servers."""

from pathlib import Path

import click

from adflow.admin.checks.local import checked_topology
from adflow.cli.foreground import count_workers, say, until_stopped, watch, worker_options
from adflow.settings import load_settings
from adflow.supervisor.process import require_free
from adflow.supervisor.workers import Workers


@click.command()
@worker_options(default="auto")
@click.option(
    "--datadir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Holds a folder for each worker.  [default: <app id>-data]",
)
@click.option("--web-bind", metavar="ADDRESS", help="The address to listen on.  [default: loopback]")
@click.option("--web-host", metavar="HOST", help="The name by which other machines' workers reach this one.")
def worker(
    workers: int | None, web_port: int, datadir: Path | None, web_bind: str | None, web_host: str | None
) -> None:
    """Run several workers on this machine, and stop them together."""
    settings = checked_topology(load_settings()).settings
    ports = range(web_port, web_port + count_workers(workers, settings))
    require_free("--web-port", ports)
    flags = {"--web-bind": web_bind, "--web-host": web_host}
    arguments = [f"{flag}={value}" for flag, value in flags.items() if value]
    with until_stopped(), Workers(datadir or Path(f"{settings.app_id}-data"), ports, arguments) as running:
        say(f"Starting a worker on port {', '.join(map(str, ports))}. Ctrl-C stops all.")
        watch(running.check)
