"""`adflow worker` and `up`, and what `demo` shares with them: flags, and running until told to stop."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import click

from adflow.admin.check_inputs import checked_topology
from adflow.cli.file_options import with_options
from adflow.local.stack import Ports, run_stack
from adflow.settings import Settings, load_settings
from adflow.supervisor import Workers, require_free

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def say(text: str) -> None:
    click.echo(text, err=True)


def _port_option(flag: str, default: int, text: str) -> _Decorator:
    return click.option(flag, type=click.IntRange(1, 65535), default=default, show_default=True, help=text)


def _parse_count(_context: click.Context, _parameter: click.Parameter, text: str) -> int | None:
    if text != "auto" and not (text.isdecimal() and int(text) > 0):
        raise click.BadParameter("expected a number from 1 up, or auto")
    return None if text == "auto" else int(text)


def worker_options(default: str) -> _Decorator:
    count = click.option(
        "--workers",
        metavar="N",
        default=default,
        show_default=True,
        callback=_parse_count,
        help="Worker processes; auto is one for each core, up to ADFLOW_PARTITIONS.",
    )
    port = _port_option("--web-port", 6066, "The first worker's port; the others take the next ones.")
    return lambda command: count(port(command))


def stack_options(folder: str) -> _Decorator:
    # Not the usual ports of Redis and MySQL: installing either often starts a system service on those.
    options: list[Any] = [
        click.option(
            "--datadir",
            type=click.Path(file_okay=False, path_type=Path),
            default=folder,
            show_default=True,
            help="The folder for all data. Delete it to start over.",
        ),
        worker_options(default="1"),
        _port_option("--kafka-port", 9092, "Kafka's port; it also takes the next one."),
        _port_option("--redis-port", 16379, "Redis's port."),
        _port_option("--mysql-port", 13306, "MySQL's port."),
    ]
    return lambda command: with_options(command, options)


def count_workers(asked: int | None, settings: Settings) -> int:
    if asked is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, settings.partitions)
    if asked > settings.partitions:
        say(
            f"Only {settings.partitions} of {asked} workers will get work: one for each of ADFLOW_PARTITIONS."
        )
    return asked


@contextmanager
def until_stopped() -> Iterator[None]:
    """Ctrl-C, SIGTERM and a closed terminal all unwind the block, and are no failure."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A signal that is ignored already, as under nohup, stays ignored.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield


def watch(*steps: Callable[[], None]) -> NoReturn:
    while True:
        for step in steps:
            step()
        time.sleep(0.5)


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
