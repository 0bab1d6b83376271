"""`adflow report clicks` on a file, and the same job on DuckDB. Neither needs a server."""

import resource
import subprocess
import sys
from pathlib import Path

import orjson

from benchmarks.harness.drain import rates
from benchmarks.harness.engine import require_equal
from benchmarks.harness.rig import Figures, Rig
from benchmarks.harness.watch import Watch, usage
from benchmarks.inputs import Clicks
from benchmarks.scenarios.compare import compare_ledger, compare_lists
from tests.support.app import clean_environment

ADFLOW = (Path(sys.executable).parent / "adflow", "report", "clicks", "--json")
DUCKDB = (sys.executable, Path(__file__).parents[1] / "peers" / "python" / "on_duckdb.py")


def report_rate(rig: Rig, clicks: Clicks, command: tuple[str | Path, ...]) -> Figures:
    """From launch to exit."""
    output, before_s = rig.folder / "report.json", _ended_children_cpu_s()
    with output.open("wb") as stdout, (rig.folder / "report.log").open("ab") as log:
        env = clean_environment() | {"ADFLOW_BAN_THRESHOLD": str(clicks.threshold)}
        process = subprocess.Popen(
            [*command, clicks.file], cwd=rig.folder, env=env, stdout=stdout, stderr=log
        )
    try:
        with Watch([process.pid]) as watch:
            if process.wait():
                raise RuntimeError(f"the report exited with {process.returncode}")
    finally:
        process.kill()
    used = usage(watch.samples[0], watch.samples[-1]) | {"cpu_s": _ended_children_cpu_s() - before_s}
    answer, expected = orjson.loads(output.read_bytes()), clicks.expected
    compare_ledger(answer["ledger"], expected)
    compare_lists(answer, expected)
    require_equal("trend", answer["trend"]["ads"], expected.hour(expected.last_minute))
    return rates(clicks.records, used)


def _ended_children_cpu_s() -> float:
    """Exact, where samples would miss the end of a short run."""
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime
