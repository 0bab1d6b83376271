"""`adflow worker`, `up` and `demo`: the commands that run workers until they are told to stop."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import click

from adflow.admin.check_inputs import checked_topology
from adflow.cli.client import Client
from adflow.cli.file_options import with_options
from adflow.cli.render import print_table, show
from adflow.errors import UnavailableError
from adflow.local.stack import Ports, run_stack
from adflow.local.traffic import demo_settings, feeding
from adflow.registry import declared
from adflow.settings import Settings, load_settings
from adflow.supervisor import Workers, require_free

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_TOP_ADS_EVERY_S = 10


def _say(text: str) -> None:
    click.echo(text, err=True)


def _port_option(flag: str, default: int, text: str) -> _Decorator:
    return click.option(flag, type=click.IntRange(1, 65535), default=default, show_default=True, help=text)


def _parse_count(_context: click.Context, _parameter: click.Parameter, text: str) -> int | None:
    if text != "auto" and not (text.isdecimal() and int(text) > 0):
        raise click.BadParameter("expected a number from 1 up, or auto")
    return None if text == "auto" else int(text)


def _worker_options(default: str) -> _Decorator:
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


def _stack_options(folder: str) -> _Decorator:
    # Not the usual ports of Redis and MySQL: installing either often starts a system service on those.
    options: list[Any] = [
        click.option(
            "--datadir",
            type=click.Path(file_okay=False, path_type=Path),
            default=folder,
            show_default=True,
            help="The folder for all data. Delete it to start over.",
        ),
        _worker_options(default="1"),
        _port_option("--kafka-port", 9092, "Kafka's port; it also takes the next one."),
        _port_option("--redis-port", 16379, "Redis's port."),
        _port_option("--mysql-port", 13306, "MySQL's port."),
    ]
    return lambda command: with_options(command, options)


def _count_workers(asked: int | None, settings: Settings) -> int:
    if asked is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, settings.partitions)
    if asked > settings.partitions:
        _say(
            f"Only {settings.partitions} of {asked} workers will get work: one for each of ADFLOW_PARTITIONS."
        )
    return asked


@contextmanager
def _until_stopped() -> Iterator[None]:
    """Ctrl-C, SIGTERM and a closed terminal all unwind the block, and are no failure."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A signal that is ignored already, as under nohup, stays ignored.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield


def _watch(*steps: Callable[[], None]) -> NoReturn:
    while True:
        for step in steps:
            step()
        time.sleep(0.5)


@click.command()
@_worker_options(default="auto")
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
    ports = range(web_port, web_port + _count_workers(workers, settings))
    require_free("--web-port", ports)
    flags = {"--web-bind": web_bind, "--web-host": web_host}
    arguments = [f"{flag}={value}" for flag, value in flags.items() if value]
    with _until_stopped(), Workers(datadir or Path(f"{settings.app_id}-data"), ports, arguments) as running:
        _say(f"Starting a worker on port {', '.join(map(str, ports))}. Ctrl-C stops all.")
        _watch(running.check)


@click.command()
@_stack_options(".adflow/up")
def up(datadir: Path, workers: int | None, **ports: int) -> None:
    """Run Kafka, Redis, MySQL and workers on this machine.

    They listen on loopback only, and keep their data between runs. Your settings apply, except that these
    servers are used instead of the ones you named.
    """
    settings = checked_topology(load_settings()).settings
    count = _count_workers(workers, settings)
    with _until_stopped(), run_stack(settings, datadir, Ports(**ports), count, _say) as stack:
        _watch(stack.check)


class _Ticker:
    """Prints each ban once, and each rule's clicks, the suspects and the top ads every few seconds."""

    def __init__(self, settings: Settings) -> None:
        self._client = Client(settings)
        self._zone = settings.zone
        self._banned: set[str] | None = None
        self._top_ads_at = time.monotonic() + 3

    def tick(self) -> None:
        with suppress(UnavailableError):  # The workers cannot answer while partitions move between them.
            self._show_bans()
            if time.monotonic() >= self._top_ads_at:
                self._show_top_ads()
                self._top_ads_at = time.monotonic() + _TOP_ADS_EVERY_S

    def _show_bans(self) -> None:
        banned = {row["user"] for page in self._client.pages("/api/blacklist") for row in page["blacklist"]}
        for user in sorted(banned - self._banned if self._banned is not None else ()):
            show(f"{self._clock()}  Banned user {user}. The evidence: adflow blacklist why {user}", bold=True)
        self._banned = banned

    def _show_top_ads(self) -> None:
        ledger = self._client.get("/api/ledger")["ledger"]
        top = self._client.get("/api/top-ads", day=datetime.now(self._zone).date())["top"]
        totals = "{read:,} clicks read: {valid:,} valid, {invalid:,} invalid, {rejected:,} rejected"
        totals += ", {duplicate:,} duplicate" if ledger["duplicate"] else ""
        totals += ", {in_flight:,} in flight" if ledger["in_flight"] else ""
        show(f"{self._clock()}  {totals.format(**ledger)}")
        self._show_rules()
        self._show_suspects()
        ranked = (
            {
                "area": row["area"],
                "top ads today": "  ".join(map("ad {ad} ({clicks:,})".format_map, row["ads"])),
            }
            for row in top
        )
        print_table(ranked, empty="No clicks today yet.")
        show()

    def _show_rules(self) -> None:
        rules = self._client.get("/api/rules")["rules"]
        for mode, title, figure in (("enforce", "Invalid", "invalid"), ("shadow", "In shadow", "marked")):
            if parts := [f"{row['rule']} {row[figure]:,}" for row in rules if row["mode"] == mode]:
                show(f"{title}: {', '.join(parts)}")

    def _show_suspects(self) -> None:
        if findings := sorted(
            {row["finding"] for row in self._client.get("/api/suspects/latest")["suspects"]}
        ):
            show(f"Suspects: {', '.join(findings)}. The evidence: adflow suspects")

    def _clock(self) -> str:
        return f"{datetime.now(self._zone):%H:%M:%S}"


def _prepare_jobs(settings: Settings, check_stack: Callable[[], None]) -> None:
    """Try until the workers can answer, which they cannot while partitions move between them."""
    while True:
        with suppress(UnavailableError):
            for prepare in declared("demo", "prepare").values():
                prepare(Client(settings))
            return
        check_stack()
        time.sleep(0.5)


@click.command()
@_stack_options(".adflow/demo")
@click.option("--seed", type=int, default=0, show_default=True, help="Chooses the traffic.")
def demo(datadir: Path, workers: int | None, seed: int, **ports: int) -> None:
    """Run the local stack with live traffic for every job, the starting rules, and clicks that break them."""
    settings = demo_settings(load_settings(), datadir.absolute())
    count = _count_workers(workers, settings)
    with _until_stopped(), run_stack(settings, datadir, Ports(**ports), count, _say) as stack:
        _prepare_jobs(stack.settings, stack.check)
        ticker = _Ticker(stack.settings)
        ticker.tick()
        with feeding(stack.settings, seed) as check_feeder:
            _watch(stack.check, check_feeder, ticker.tick)
