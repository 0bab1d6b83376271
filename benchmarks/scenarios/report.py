"""`adflow report clicks` on a file, with no server."""

import subprocess
import sys
from pathlib import Path

import orjson

from benchmarks.harness.drain import rates
from benchmarks.harness.engine import require_equal
from benchmarks.harness.rig import Figures, Rig
from benchmarks.harness.watch import Watch, usage
from benchmarks.inputs import WARM_UP_LINES, Clicks, warm_up_lines
from benchmarks.recount import Recount
from benchmarks.scenarios.compare import compare_lists
from tests.support.app import clean_environment


def report_rate(rig: Rig, clicks: Clicks) -> Figures:
    """Start-up is what the same command takes on the warm-up lines alone."""
    warm_up = rig.folder / "warm-up.txt"
    warm_up.write_text("".join(f"{line}\n" for line in warm_up_lines(clicks.file)), encoding="utf-8")
    start_up = _run(rig, warm_up, clicks.threshold, clicks.warm)
    whole = _run(rig, clicks.file, clicks.threshold, clicks.expected)
    net = {name: whole[name] - start_up[name] for name in ("seconds", "cpu_s")}
    return rates(clicks.records - WARM_UP_LINES, whole | net)


def _run(rig: Rig, file: Path, threshold: int, expected: Recount) -> Figures:
    command = [Path(sys.executable).parent / "adflow", "report", "clicks", file, "--json"]
    output = rig.folder / "report.json"
    with output.open("wb") as stdout, (rig.folder / "report.log").open("ab") as log:
        env = clean_environment() | {"ADFLOW_BAN_THRESHOLD": str(threshold)}
        process = subprocess.Popen(command, cwd=rig.folder, env=env, stdout=stdout, stderr=log)
    try:
        with Watch([process.pid]) as watch:
            if process.wait():
                raise RuntimeError(f"adflow report exited with {process.returncode}")
    finally:
        process.kill()
    answer = orjson.loads(output.read_bytes())
    require_equal("ledger", answer["ledger"], expected.ledger())
    compare_lists(answer, expected)
    require_equal("trend", answer["trend"]["ads"], expected.hour(expected.last_minute))
    return usage(watch.samples[0], watch.samples[-1])
