"""Runs each scenario's sides in turns. A side that fails is recorded as such, and the rest go on."""

import gc
import json
import os
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from benchmarks.harness.rig import Figures, Rig
from benchmarks.inputs import Cache
from benchmarks.peers.release_2 import unpack_release_2
from benchmarks.results import Runs, commit, is_disturbed, measure, result_text, store_runs
from benchmarks.scenarios import PEERS, RELEASE_2, Scenario, Side
from tests.support import Servers


class TimeLimitError(Exception):
    pass


def run_scenarios(scenarios: Mapping[str, Scenario], cache: Cache, slack: float, profile: bool) -> list[str]:
    """Gives the names of those that failed. Their logs are kept."""
    # Servers that tests share would bring other work with them.
    for server in ("KAFKA", "REDIS", "MYSQL"):
        os.environ.pop(f"ADFLOW_TEST_{server}", None)
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=cache.folder))
    failed = []
    try:
        with Servers(folder / "servers") as servers:
            for name, scenario in scenarios.items():
                click.secho(f"{name}, at {commit()}", bold=True)
                profiles = cache.folder / "profiles" / name if profile else None
                rig = Rig(servers, folder / name, profiles=profiles, patience_s=Rig.patience_s * slack)
                for runs in take_turns(scenario, cache, rig, slack):
                    # A profiler slows the workers down.
                    if not profile:
                        store_runs(cache.folder / "results.json", name, scenario.rows, runs)
                with (cache.folder / "runs.jsonl").open("a") as log:
                    log.write(json.dumps({"scenario": name, "commit": commit(), "runs": runs}) + "\n")
                if any("failed" in each[-1] for each in runs.values()):
                    failed.append(name)
    finally:
        shutil.rmtree(folder / "servers" if failed else folder, ignore_errors=True)
    return failed


def take_turns(scenario: Scenario, cache: Cache, rig: Rig, slack: float) -> Iterator[Runs]:
    """Gives the runs so far after each whole turn."""
    prepared = {name: side.prepare(cache) for name, side in scenario.sides.items()}
    sources = {RELEASE_2: unpack_release_2(cache)} if RELEASE_2 in scenario.sides else {}
    runs: Runs = {name: [] for name in scenario.sides}
    for turn in range(1, scenario.turns + 1):
        for name, side in scenario.sides.items():
            if runs[name] and "failed" in runs[name][-1]:
                continue
            own = replace(
                rig,
                folder=rig.folder / f"{name}-{turn}",
                source=sources.get(name, rig.source),
                profiles=rig.profiles / name if rig.profiles and name not in PEERS else None,
            )
            own.folder.mkdir(parents=True)
            runs[name].append(_attempt(name, side, prepared[name], own, slack * max(1, cache.scale)))
            # Closes the Kafka clients that a traceback holds on to.
            gc.collect()
            _tell_rows(scenario, runs, name)
        yield runs


def _attempt(name: str, side: Side, prepared: Any, rig: Rig, slack: float) -> Figures:
    """A run that fails keeps the figures that it had checked by then."""
    figures: Figures = {}
    began_s = time.monotonic()
    try:
        with _time_limit((5 * side.seconds + 120) * slack), closing(side.run(rig, prepared)) as run:
            for more in run:
                rounded = {key: round(value, 3) for key, value in more.items()}
                figures |= rounded
                shown = ", ".join(f"{key} {value}" for key, value in rounded.items())
                click.echo(f"  {name}, {time.monotonic() - began_s:.0f} s after launch: {shown}")
    except Exception as error:
        traceback.print_exc(limit=-3)
        causes = {TimeLimitError: "out of time", AssertionError: "check failed"}
        figures["failed"] = causes.get(type(error), "error")
        click.secho(f"  {name}: {figures['failed']}; its logs are in {rig.folder}", fg="red")
    else:
        shutil.rmtree(rig.folder)
    if is_disturbed(figures):
        click.secho("  other programs were using the CPU: stop them, and run this one again", fg="yellow")
    return figures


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


def _tell_rows(scenario: Scenario, runs: Runs, side: str) -> None:
    """Those to which this side's run has added a turn."""
    for row in scenario.rows:
        measured = measure(row, runs) if side in (row.side, row.over) else None
        if measured and (turns := len(measured["turns"])) == len(runs[side]):
            click.secho(f"= {row.label}: {result_text(row, measured)}, after turn {turns}", bold=True)
