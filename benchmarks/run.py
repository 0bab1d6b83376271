"""Runs scenarios one after another. One that fails is recorded as such, and the rest go on."""

import gc
import os
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks.harness.rig import Figures, Rig
from benchmarks.inputs import Cache
from benchmarks.results import is_disturbed, merge_result, rounded
from benchmarks.scenarios import SCENARIOS, Scenario
from tests.support import Servers


class TimeLimitError(Exception):
    pass


def run_scenarios(names: Sequence[str], cache: Cache, results: Path, slack: float) -> list[str]:
    """Gives the names of those that failed. Their logs are kept."""
    # Servers that tests share would bring other work with them.
    for server in ("KAFKA", "REDIS", "MYSQL"):
        os.environ.pop(f"ADFLOW_TEST_{server}", None)
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=cache.folder))
    failed = []
    try:
        with Servers(folder / "servers") as servers:
            for name in names:
                began_s = time.monotonic()
                click.echo(f"{name}: about {SCENARIOS[name].seconds} s at full size")
                (folder / name).mkdir()
                rig = Rig(servers, folder / name, Rig.patience_s * slack)
                figures = _attempt(SCENARIOS[name], cache, rig, slack)
                # Closes the Kafka clients that a traceback holds on to.
                gc.collect()
                merge_result(results, name, figures, cache.scale)
                _tell(figures, time.monotonic() - began_s)
                if "failed" in figures:
                    failed.append(name)
                    click.echo(f"  its logs are in {rig.folder}")
                else:
                    shutil.rmtree(rig.folder)
    finally:
        shutil.rmtree(folder / "servers" if failed else folder, ignore_errors=True)
    return failed


def _attempt(scenario: Scenario, cache: Cache, rig: Rig, slack: float) -> Figures:
    try:
        prepared = scenario.prepare(cache)
        with _time_limit((2 * scenario.seconds * max(1, cache.scale) + 60) * slack):
            return scenario.run(rig, prepared)
    except Exception as error:
        traceback.print_exc(limit=-3)
        causes = {TimeLimitError: "out of time", AssertionError: "check failed"}
        return {"failed": causes.get(type(error), "error")}


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise TimeLimitError(f"not done in {seconds:.0f} s; on a slow machine, raise --slack")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _tell(figures: Figures, seconds: float) -> None:
    click.echo(f"  took {seconds:.0f} s: " + ", ".join(f"{k} {v}" for k, v in rounded(figures).items()))
    if is_disturbed(figures):
        click.secho("  other programs were using the CPU: stop them, and run this one again", fg="yellow")
