"""`python -m benchmarks`."""

import signal
import sys
from pathlib import Path

import click

from adflow.errors import UserError
from benchmarks.figures.page import rewrite_page
from benchmarks.inputs import Cache
from benchmarks.results import read_results
from benchmarks.run import run_scenarios
from benchmarks.scenarios import SCENARIOS, Scenario

_RESULTS = Path(__file__).parent / "results.json"
_PAGE = Path(__file__).parents[1] / "docs" / "reference" / "performance.md"
_POSITIVE = click.FloatRange(0, min_open=True)


@click.command()
@click.argument("names", metavar="[SCENARIO]...", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--list", "only_list", is_flag=True, help="Only name the scenarios, with their times.")
@click.option("--prepare", is_flag=True, help="Only make their inputs and build their peers.")
@click.option("--publish", is_flag=True, help="Only rewrite the tables in docs/.")
@click.option("--runs", type=click.IntRange(1), help="Runs of each side.  [default: the scenario's own]")
@click.option("--scale", type=_POSITIVE, default=1.0, help="Multiplies every input's size, for a trial run.")
@click.option("--slack", type=_POSITIVE, default=1.0, help="Multiplies every time limit, for a slow machine.")
@click.option(
    "--cache",
    "folder",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=Path.home() / ".cache" / "adflow-benchmarks",
    help="Holds inputs, recounts, peers and trial results.  [default: ~/.cache/adflow-benchmarks]",
)
def main(
    names: tuple[str, ...],
    only_list: bool,
    prepare: bool,
    publish: bool,
    runs: int | None,
    scale: float,
    slack: float,
    folder: Path,
) -> None:
    """Run all scenarios or the named ones, and merge their figures into benchmarks/results.json."""
    chosen = {
        name: SCENARIOS[name]._replace(runs=runs or SCENARIOS[name].runs) for name in names or SCENARIOS
    }
    cache = Cache(folder, scale)
    if only_list:
        _list(chosen)
    elif publish:
        rewrite_page(_PAGE, read_results(_RESULTS))
    elif prepare:
        for name, scenario in chosen.items():
            click.echo(name)
            for side in scenario.sides.values():
                side.prepare(cache)
    else:
        _run(chosen, cache, slack)


def _list(scenarios: dict[str, Scenario]) -> None:
    for name, scenario in scenarios.items():
        minutes = scenario.runs * sum(side.seconds for side in scenario.sides.values()) / 60
        click.echo(f"{name:15}{minutes:5.1f} min  {scenario.title}")


def _run(scenarios: dict[str, Scenario], cache: Cache, slack: float) -> None:
    if sys.platform != "linux":
        raise UserError("the benchmark reads /proc, and so needs Linux")
    # As for Ctrl-C, so that no worker is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    cache.folder.mkdir(parents=True, exist_ok=True)
    results = _RESULTS if cache.scale == 1 else cache.folder / "trial.json"
    failed = run_scenarios(scenarios, cache, results, slack)
    click.echo(f"The figures are in {results}")
    if failed:
        raise UserError(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    try:
        main(prog_name="python -m benchmarks")
    except UserError as error:
        sys.exit(f"Error: {error}")
