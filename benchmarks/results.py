"""The file of results: for each scenario, every run of each side from the last time that it ran."""

import json
import platform
import re
import subprocess
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from adflow.local.kafka import KAFKA_VERSION, find_java
from benchmarks.harness.rig import Figures

# By side, in the order of the turns.
Runs = dict[str, list[Figures]]
Results = dict[str, dict[str, Any]]

# With more of the machine than this used by other programs, a figure is marked as disturbed.
_FOREIGN_CORES = 0.15


def read_results(file: Path) -> Results:
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


def store_result(file: Path, scenario: str, runs: Runs, scale: float) -> None:
    """Replaces all of the scenario's runs, so that sides from different times never stand together."""
    circumstances = {"date": f"{datetime.now(UTC):%Y-%m-%d}", "machine": _machine(), "commit": _commit()}
    results = read_results(file) | {scenario: circumstances | {"scale": scale, "runs": runs}}
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    draft.replace(file)


def rounded(figures: Figures) -> Figures:
    return {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}


def is_disturbed(figures: Figures) -> bool:
    return figures.get("foreign_cores", 0) > _FOREIGN_CORES


@cache
def _commit() -> str:
    command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or "unknown"


@cache
def _machine() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    java = subprocess.run([find_java(), "--version"], capture_output=True, text=True, check=True).stdout
    return (
        f"{psutil.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        f"Java {java.split()[1]}, Kafka {KAFKA_VERSION}"
    )
