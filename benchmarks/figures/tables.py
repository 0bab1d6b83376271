"""A scenario's runs as Markdown: a column for each side, with medians, ranges and ratios."""

from collections.abc import Sequence
from itertools import product
from statistics import median
from typing import Any

from benchmarks.harness.rig import Figures
from benchmarks.results import Runs, is_disturbed
from benchmarks.scenarios import Scenario

_QUESTIONS = {"top_ads": "Top ads", "trend": "The trend of every ad", "evidence": "A ban's evidence"}
_CHANGES = {"join": "a worker joins", "restart": "a worker restarts", "kill": "one with a standby is killed"}
_ROWS = {
    "records": "Records",
    "pairs": "User-ad pairs",
    "per_s": "Records a second",
    "cpu_s_per_million": "CPU seconds per million",
    "server_cpu_s_per_million": "Servers' CPU seconds per million",
    "core_percent": "CPU, % of a core",
    "peak_mib": "Peak memory, MiB",
    "worker_peak_mib": "The worker's peak memory, MiB",
    "state_mib": "State on disk, MiB",
    "topic_bytes_per_click": "Bytes to adflow's own topics per click",
    "latency_p50_ms": "Latency, median, ms",
    "latency_p99_ms": "Latency, p99, ms",
    "bill_lines": "Lines of the bill",
    "bill_s": "The bill, s",
    "backup_s": "Backup, s",
    "restore_s": "Restore, s",
    "file_mib": "The backup's size, MiB",
    "file_s": "Loading the resource file, s",
    "all_task_s": "A task over all sessions, s",
    "filtered_task_s": "A task with filters, s",
    "join_s": "Until a new worker has partitions, s",
    **{f"{name}_pause_s": f"Longest pause when {change}, s" for name, change in _CHANGES.items()},
    **{
        f"{load}_{name}_p95_ms": f"{question}, {when}, p95, ms"
        for name, question in _QUESTIONS.items()
        for load, when in {"idle": "idle", "backlog": "under a backlog"}.items()
    },
}
_ORDINALS = ("first", "second")
_RATIOS = {"per_s": "Speed", "per_cpu_s": "Speed by CPU time", "cpu_s": "CPU time", "peak_mib": "Memory"}


def section(name: str, scenario: Scenario, result: dict[str, Any]) -> str:
    runs = result["runs"]
    turns = max(map(len, runs.values()))
    how = "one run" if turns == 1 else f"{turns} runs"
    if len(runs) > 1:
        how += " of each side, in turns"
    note = f"`{name}`: {how}, on {result['date']} at commit {result['commit']}. {result['machine']}."
    if any(is_disturbed(figures) for each in runs.values() for figures in each):
        note += " Other programs were using the CPU."
    return f"### {scenario.title}\n\n{note}\n\n{table(scenario, runs)}"


def table(scenario: Scenario, runs: Runs) -> str:
    """A side with a failed run has no figures."""
    failures = [each[-1].get("failed", "") for each in runs.values()]
    sides = [[] if failed else each for each, failed in zip(runs.values(), failures, strict=True)]
    rows = [[label, *(_figure(side, key) for side in sides)] for key, label in _ROWS.items()]
    for key, base in product(scenario.ratios, range(scenario.bases)):
        label = f"{_RATIOS[key]}, against the {_ORDINALS[base]} column"
        rows.append(
            [label, *[""] * (base + 1), *(_ratio(side, sides[base], key) for side in sides[base + 1 :])]
        )
    rows = [row for row in (*rows, ["Failed", *failures]) if any(row[1:])]
    return "\n".join(f"| {' | '.join(row)} |" for row in (["", *runs], ["---"] * (len(runs) + 1), *rows))


def _figure(side: Sequence[Figures], key: str) -> str:
    if not (values := [figures[key] for figures in side if key in figures]):
        return ""
    style = ",.0f" if median(values) >= 100 else ".1f"
    return f"{median(values):{style}}{_range(values, style)}"


def _ratio(side: Sequence[Figures], base: Sequence[Figures], key: str) -> str:
    """The median of the ratios within each turn. The sides' own medians may come from different turns."""
    if not side or not base:
        return ""
    over, under = ([figures[key] for figures in each] for each in (side, base))
    by_turn = [one / other for one, other in zip(over, under, strict=True)]
    return f"**{median(by_turn):.2f} ×**{_range(by_turn, '.2f')}"


def _range(values: Sequence[float], style: str) -> str:
    low, high = format(min(values), style), format(max(values), style)
    return "" if low == high else f" ({low} to {high})"
