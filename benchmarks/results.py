"""The results: for each row of the table, the turns of its last measurement. And that table itself."""

import json
import platform
import re
import subprocess
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from adflow.local.kafka import KAFKA_VERSION, find_java
from benchmarks.harness.rig import ROOT, Figures
from benchmarks.scenarios import SCENARIOS, Row

# By side, in the order of the turns.
Runs = dict[str, list[Figures]]
# By scenario, and then by the row's key.
Results = dict[str, dict[str, dict[str, Any]]]

# With more of the machine than this used by other programs, a figure is marked as disturbed.
_FOREIGN_CORES = 0.15
_BLOCK = re.compile(r"(<!-- figures -->\n).*?(<!-- end -->)", re.DOTALL)


def key_of(row: Row) -> str:
    return f"{row.figure} of {row.side}" + (f" over {row.over}" if row.over else "")


def measure(row: Row, runs: Runs) -> dict[str, Any] | None:
    """The row's figures in each turn so far. None if it lacks a side, or if any turn failed to give one."""
    sides = [row.side, row.over] if row.over else [row.side]
    if not all(runs.get(side) for side in sides):
        return None
    if any(row.figure not in figures for side in sides for figures in runs[side]):
        return None
    turns = []
    for turn in zip(*(runs[side] for side in sides), strict=False):
        turns.append([figures[row.figure] for figures in turn])
    return {
        "turns": turns,
        "records": [runs[side][0]["records"] for side in sides],
        "disturbed": any(is_disturbed(figures) for side in sides for figures in runs[side]),
    }


def result_text(row: Row, measured: dict[str, Any]) -> str:
    """The median of the turns, with their range. A ratio is taken within each turn."""
    values = [turn[0] / turn[1] if row.over else turn[0] for turn in measured["turns"]]
    style = ",.0f" if median(values) >= 100 else ".2f" if median(values) < 1 else ".1f"
    low, high = format(min(values), style), format(max(values), style)
    text = f"{median(values):{style}} {row.unit}" + ("" if low == high else f" ({low}–{high})")
    return f"{text}, disturbed" if measured["disturbed"] else text


def is_disturbed(figures: Figures) -> bool:
    return figures.get("foreign_cores", 0) > _FOREIGN_CORES


def read_results(file: Path) -> Results:
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


def write_results(file: Path, results: Results) -> None:
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    draft.replace(file)


def store_runs(file: Path, scenario: str, rows: list[Row], runs: Runs) -> None:
    """Replaces each row whose sides all ran, so that figures from different times never form a ratio."""
    results = read_results(file)
    stored = results.setdefault(scenario, {})
    circumstances = {"date": f"{datetime.now(UTC):%Y-%m-%d}", "machine": _machine(), "commit": commit()}
    for row in rows:
        if measured := measure(row, runs):
            stored[key_of(row)] = measured | circumstances
        elif row.side in runs and (row.over or row.side) in runs:
            stored.pop(key_of(row), None)
    write_results(file, results)


def rewrite_page(page: Path, results: Results) -> None:
    """Rewrite what stands between `<!-- figures -->` and `<!-- end -->`."""
    lines, machines = ["|Measure|Result|Records, millions|Turns|Commit|", "|---|---|---|---|---|"], set()
    for name, scenario in SCENARIOS.items():
        for row in scenario.rows:
            cells = ["Not measured", "", "", ""]
            if measured := results.get(name, {}).get(key_of(row)):
                sizes = sorted({float(f"{records / 1e6:.2g}") for records in measured["records"]})
                millions = "/".join(f"{size:g}" for size in sizes)
                cells = [result_text(row, measured), millions, len(measured["turns"]), measured["commit"]]
                machines.add(measured["machine"])
            lines.append(f"|{'|'.join(map(str, [row.label, *cells]))}|")
    figures = "\n".join([*lines, "", f"Measured on {'; '.join(sorted(machines))}."])
    text = _BLOCK.sub(lambda found: f"{found[1]}\n{figures}\n\n{found[2]}", page.read_text("utf-8"))
    page.write_text(text, encoding="utf-8")


@cache
def commit() -> str:
    """With a `+` if the product differs from it."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, text=True).stdout.strip()

    changed = "+" if git("status", "--porcelain", "adflow") else ""
    return (git("rev-parse", "--short", "HEAD") or "unknown") + changed


@cache
def _machine() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    java = subprocess.run([find_java(), "--version"], capture_output=True, text=True, check=True).stdout
    return (
        f"{psutil.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        f"Java {java.split()[1]}, Kafka {KAFKA_VERSION}"
    )
