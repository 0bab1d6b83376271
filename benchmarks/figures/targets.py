"""What adflow aims for, and whether the results reach it."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.results import Results

_GIB = 1024


class Target(NamedTuple):
    measure: str
    # Raises KeyError if a scenario has no figures.
    read: Callable[[Results], float]
    pattern: str
    least: float | None = None
    most: float | None = None

    def row(self, results: Results) -> list[str]:
        bound = self.most if self.least is None else self.least
        goal = f"at {'most' if self.least is None else 'least'} {self.pattern.format(bound)}"
        try:
            value = self.read(results)
        except KeyError:
            return [self.measure, goal, "", "not measured"]
        met = value <= bound if self.least is None else value >= bound
        return [self.measure, goal, self.pattern.format(value), "met" if met else "**missed**"]


def _highest(scenario: str, *figures: str) -> Callable[[Results], float]:
    return lambda results: max(results[scenario][figure] for figure in figures)


def _ratio(scenario: str, other: str) -> Callable[[Results], float]:
    return lambda results: results[scenario]["per_s"] / results[other]["per_s"]


def _faster(measure: str, scenario: str, other: str, least: float) -> Target:
    return Target(measure, _ratio(scenario, other), "{:.2f} ×", least=least)


def _rate(measure: str, scenario: str, least: float) -> Target:
    return Target(measure, _highest(scenario, "per_s"), "{:,.0f} a second", least=least)


def _memory(measure: str, *scenarios: str) -> Target:
    def peak(results: Results) -> float:
        return max(results[scenario]["peak_mib"] for scenario in scenarios)

    return Target(f"Memory: {measure}", peak, "{:,.0f} MiB", most=_GIB)


def _answers(measure: str, load: str, most: float) -> Target:
    figures = (f"{load}_{question}_p95_ms" for question in ("top_ads", "trend", "evidence"))
    return Target(
        f"The slowest answer {measure}, p95", _highest("answers", *figures), "{:,.0f} ms", most=most
    )


TARGETS = (
    _faster("Two workers against Flink with 1 s checkpoints", "adflow-2", "flink-1s", 1),
    _faster("Two workers against Flink with 5 s checkpoints (a further aim)", "adflow-2", "flink-5s", 1),
    _faster("One worker against Bytewax", "adflow-1", "bytewax", 4),
    _faster("One worker against Kafka Streams", "adflow-1", "kafka-streams", 1.5),
    _faster("With Redis and MariaDB against without, one worker", "sinks-1", "adflow-1", 0.7),
    _faster("With Redis and MariaDB against without, two workers", "sinks-2", "adflow-2", 0.7),
    _faster("JSON clicks against plain lines", "json", "adflow-1", 0.7),
    _faster("Calendar times against epoch times", "calendar", "adflow-1", 0.7),
    Target("From a click to Redis, median", _highest("latency", "latency_p50_ms"), "{:,.0f} ms", most=250),
    Target("From a click to Redis, p99", _highest("latency", "latency_p99_ms"), "{:,.0f} ms", most=1000),
    Target("CPU at 1,000 clicks a second", _highest("latency", "core_percent"), "{:.1f}% of a core", most=50),
    Target("CPU of an idle worker", _highest("idle", "core_percent"), "{:.1f}% of a core", most=3),
    _answers("of an idle worker", "idle", 200),
    _answers("under a backlog", "backlog", 1000),
    _memory("a backlog of 20 million distinct user-ad pairs", "pairs-20m"),
    Target(
        "Time per click at 20 million pairs against 2", _ratio("pairs-2m", "pairs-20m"), "{:.2f} ×", most=1.5
    ),
    Target("`adflow backup`, 20 million pairs", _highest("backup-20m", "backup_s"), "{:.0f} s", most=180),
    Target("`adflow restore`, 20 million pairs", _highest("backup-20m", "restore_s"), "{:.0f} s", most=180),
    _memory("the higher of those two", "backup-20m"),
    _memory("one bot of 5 million clicks", "bot"),
    _rate("`adflow report clicks`, 2 million", "report-2m", 150_000),
    _rate("`adflow report clicks`, 20 million", "report-20m", 150_000),
    _memory("`adflow report clicks`, 20 million", "report-20m"),
    _rate("Searches", "searches", 30_000),
    _rate("Events to enrich", "enrichment", 30_000),
    _rate("Session actions", "sessions", 30_000),
    Target(
        "Loading a resource file of 1 million rows", _highest("enrichment", "file_s"), "{:.1f} s", most=30
    ),
    Target(
        "The slower of two tasks over 1 million sessions",
        _highest("sessions", "all_task_s", "filtered_task_s"),
        "{:.1f} s",
        most=20,
    ),
    _memory("the highest of those three jobs", "searches", "enrichment", "sessions"),
)
