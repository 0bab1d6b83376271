"""Runs each scenario's sides in turns. A side that fails is recorded as such, and the rest go on."""

import gc
import os
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from benchmarks.figures.tables import table
from benchmarks.harness.rig import Figures, Rig
from benchmarks.inputs import Cache
from benchmarks.results import Runs, is_disturbed, rounded, store_result
from benchmarks.scenarios import Scenario, Side
from tests.support import Servers


class TimeLimitError(Exception):
    pass


def run_scenarios(scenarios: Mapping[str, Scenario], cache: Cache, results: Path, slack: float) -> list[str]:
    """Gives the names of those that failed. Their logs are kept."""
    # Servers that tests share would bring other work with them.
    for server in ("KAFKA", "REDIS", "MYSQL"):
        os.environ.pop(f"ADFLOW_TEST_{server}", None)
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=cache.folder))
    failed = []
    try:
        with Servers(folder / "servers") as servers:
            for name, scenario in scenarios.items():
                click.echo(f"{name}: {scenario.title}")
                rig = Rig(servers, folder / name, folder / "servers", Rig.patience_s * slack)
                for runs in take_turns(scenario, cache, rig, slack):
                    store_result(results, name, runs, cache.scale)
                click.echo(table(scenario, runs))
                if any("failed" in each[-1] for each in runs.values()):
                    failed.append(name)
    finally:
        shutil.rmtree(folder / "servers" if failed else folder, ignore_errors=True)
    return failed


def take_turns(scenario: Scenario, cache: Cache, rig: Rig, slack: float) -> Iterator[Runs]:
    """Gives the runs so far after each whole turn."""
    prepared = {name: side.prepare(cache) for name, side in scenario.sides.items()}
    runs: Runs = {name: [] for name in scenario.sides}
    for turn in range(scenario.runs):
        for number, (name, side) in enumerate(scenario.sides.items()):
            if runs[name] and "failed" in runs[name][-1]:
                continue
            own, began_s = replace(rig, folder=rig.folder / f"side-{number}-run-{turn}"), time.monotonic()
            own.folder.mkdir(parents=True)
            figures = _attempt(side, prepared[name], own, slack * max(1, cache.scale))
            # Closes the Kafka clients that a traceback holds on to.
            gc.collect()
            runs[name].append(rounded(figures))
            _tell(name, figures, time.monotonic() - began_s)
            if "failed" in figures:
                click.echo(f"  its logs are in {own.folder}")
            else:
                shutil.rmtree(own.folder)
        yield runs


def _attempt(side: Side, prepared: Any, rig: Rig, slack: float) -> Figures:
    try:
        with _time_limit((3 * side.seconds + 60) * slack):
            return side.run(rig, prepared)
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


def _tell(side: str, figures: Figures, seconds: float) -> None:
    click.echo(
        f"  {side} took {seconds:.0f} s: " + ", ".join(f"{k} {v}" for k, v in rounded(figures).items())
    )
    if is_disturbed(figures):
        click.secho("  other programs were using the CPU: stop them, and run this one again", fg="yellow")
