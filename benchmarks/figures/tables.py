"""The Markdown of each table."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.figures.targets import TARGETS
from benchmarks.peers.catalog import PEERS
from benchmarks.results import Results, is_disturbed
from benchmarks.scenarios import SCENARIOS

COMPARED = ("adflow-2", "adflow-1", *(peer.name for peer in PEERS))

_FIGURE_COLUMNS = {
    "CPU s per million": "{cpu_s_per_million:.1f}",
    "Servers' CPU s per million": "{server_cpu_s_per_million:.1f}",
    "Peak MiB": "{peak_mib:,.0f}",
}
_QUESTIONS = {"top_ads": "Top ads", "trend": "The trend of every ad", "evidence": "A ban's evidence"}


def targets(results: Results) -> str:
    return _table(["Measure", "Target", "Measured", "Verdict"], (target.row(results) for target in TARGETS))


def peers(results: Results) -> str:
    latency = {"Latency ms, median / p99": "{latency_p50_ms:,.0f} / {latency_p99_ms:,.0f}"}
    columns = {"Clicks timed": "{records:,}", "Clicks a second": "{per_s:,.0f}"} | _FIGURE_COLUMNS | latency
    return _by_scenario(results, COMPARED, columns)


def workloads(results: Results) -> str:
    names = [
        name for name in SCENARIOS if name not in (*COMPARED, "latency", "idle", "answers", "backup-20m")
    ]
    return _by_scenario(
        results, names, {"Records timed": "{records:,}", "A second": "{per_s:,.0f}"} | _FIGURE_COLUMNS
    )


def state(results: Results) -> str:
    figures = results.get("pairs-20m", {})
    if "state_mib" not in figures:
        return ""
    size = figures["state_mib"] * 2**20 / figures["pairs"]
    return (
        f"After `pairs-20m`, RocksDB holds {size:.0f} bytes for each of {figures['pairs']:,} user-ad pairs."
    )


def answers(results: Results) -> str:
    figures = results.get("answers", {})
    if "records" not in figures:
        return f"`answers`: {figures.get('failed', 'not measured')}."

    def times(load: str, question: str) -> str:
        return " / ".join(f"{figures[f'{load}_{question}_p{percent}_ms']:,.0f}" for percent in (50, 95))

    rows = ([title, times("idle", name), times("backlog", name)] for name, title in _QUESTIONS.items())
    return _table(["Answer", "Idle: ms, median / p95", "Under a backlog: ms, median / p95"], rows)


def machines(results: Results) -> str:
    """Where and when the figures were taken, and which not to trust."""
    runs = defaultdict(list)
    for name in filter(results.__contains__, SCENARIOS):
        runs[f"{results[name]['date']}, on {results[name]['machine']}"].append(name)
    lines = [
        f"Measured on {run}{f': {_code(names)}' if len(runs) > 1 else ''}." for run, names in runs.items()
    ]
    if disturbed := [name for name, figures in results.items() if is_disturbed(figures)]:
        lines.append(f"Other programs were using the CPU during {_code(disturbed)}.")
    return "\n\n".join(lines) or "Not measured."


def _by_scenario(results: Results, names: Iterable[str], columns: Mapping[str, str]) -> str:
    def row(name: str) -> list[str]:
        figures = results.get(name, {"failed": "not measured"})
        if "failed" in figures:
            cells = [figures["failed"], *[""] * (len(columns) - 1)]
        else:
            cells = [pattern.format_map(figures) for pattern in columns.values()]
        return [f"`{name}`", SCENARIOS[name].title, *cells]

    return _table(["Scenario", "What", *columns], map(row, names))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
