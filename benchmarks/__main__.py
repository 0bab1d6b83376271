"""`python -m benchmarks`."""

import signal
import sys
from pathlib import Path

import click

from adflow.errors import UserError
from benchmarks.harness.profile import find_py_spy
from benchmarks.harness.rig import ROOT
from benchmarks.inputs import Cache
from benchmarks.peers.release_2 import unpack_release_2
from benchmarks.results import read_results, rewrite_page, write_results
from benchmarks.run import run_scenarios
from benchmarks.scenarios import RELEASE_2, SCENARIOS, Scenario

_RESULTS = ROOT / "benchmarks" / "results.json"
_PAGE = ROOT / "docs" / "reference" / "performance.md"
_POSITIVE = click.FloatRange(0, min_open=True)
_SIDES = click.Choice(sorted({side for scenario in SCENARIOS.values() for side in scenario.sides}))


@click.command()
@click.argument("names", metavar="[SCENARIO]...", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option(
    "--list", "only_list", is_flag=True, help="Only name the scenarios, their sides and their times."
)
@click.option("--prepare", is_flag=True, help="Only make their inputs and build their peers.")
@click.option("--publish", is_flag=True, help="Only copy their last figures to results.json and docs/.")
@click.option("--only", multiple=True, type=_SIDES, help="Run only this side. May be repeated.")
@click.option("--with", "also", multiple=True, type=_SIDES, help="Run this side too, where it is optional.")
@click.option("--turns", type=click.IntRange(1), help="Runs of each side.  [default: the scenario's own]")
@click.option("--scale", type=_POSITIVE, default=1.0, help="Multiplies every input's size.")
@click.option(
    "--peer-share",
    type=_POSITIVE,
    default=Cache.peer_share,
    show_default=True,
    help="The part of adflow's input that release 2 gets, where it may have less.",
)
@click.option("--profile", is_flag=True, help="Profile the click workers with py-spy, and store no figure.")
@click.option("--slack", type=_POSITIVE, default=1.0, help="Multiplies every time limit, for a slow machine.")
@click.option(
    "--cache",
    "folder",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=Path.home() / ".cache" / "adflow-benchmarks",
    help="Holds inputs, recounts, peers and the last figures.  [default: ~/.cache/adflow-benchmarks]",
)
def main(
    names: tuple[str, ...],
    only_list: bool,
    prepare: bool,
    publish: bool,
    only: tuple[str, ...],
    also: tuple[str, ...],
    turns: int | None,
    scale: float,
    peer_share: float,
    profile: bool,
    slack: float,
    folder: Path,
) -> None:
    """Run all scenarios or the named ones."""
    chosen = {}
    for name in names or SCENARIOS:
        scenario = SCENARIOS[name]
        wanted = {*also, *(only or (key for key, side in scenario.sides.items() if not side.optional))}
        if sides := {key: side for key, side in scenario.sides.items() if key in wanted}:
            chosen[name] = scenario._replace(sides=sides, turns=turns or (1 if profile else scenario.turns))
    if not chosen:
        raise UserError("none of these scenarios has such a side; --list names them")
    cache = Cache(folder, scale, peer_share)
    if only_list:
        _list(chosen)
    elif publish:
        _publish(chosen, cache)
    elif prepare:
        _prepare(chosen, cache)
    else:
        _run(chosen, cache, slack, profile)


def _list(scenarios: dict[str, Scenario]) -> None:
    for name, scenario in scenarios.items():
        minutes = scenario.turns * sum(side.seconds for side in scenario.sides.values()) / 60
        click.echo(f"{name:15}{minutes:5.1f} min  {scenario.turns} × {', '.join(scenario.sides)}")


def _publish(scenarios: dict[str, Scenario], cache: Cache) -> None:
    results, last = read_results(_RESULTS), read_results(cache.folder / "results.json")
    results |= {name: last[name] for name in scenarios if name in last}
    write_results(_RESULTS, results)
    rewrite_page(_PAGE, results)


def _prepare(scenarios: dict[str, Scenario], cache: Cache) -> None:
    for name, scenario in scenarios.items():
        click.echo(name)
        for side in scenario.sides.values():
            side.prepare(cache)
        if RELEASE_2 in scenario.sides:
            unpack_release_2(cache)


def _run(scenarios: dict[str, Scenario], cache: Cache, slack: float, profile: bool) -> None:
    if sys.platform != "linux":
        raise UserError("the benchmark reads /proc, and so needs Linux")
    if profile:
        find_py_spy()
    # As for Ctrl-C, so that no worker is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cache.folder.mkdir(parents=True, exist_ok=True)
    if failed := run_scenarios(scenarios, cache, slack, profile):
        raise UserError(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    try:
        main(prog_name="python -m benchmarks")
    except UserError as error:
        sys.exit(f"Error: {error}")
