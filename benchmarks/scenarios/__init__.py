"""Every scenario, in the order in which they run."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from benchmarks.harness.rig import Figures, Rig
from benchmarks.inputs import Cache, Clicks
from benchmarks.peers.catalog import PEERS
from benchmarks.scenarios.answers import answer_times, prepare_answers
from benchmarks.scenarios.backup import backup_and_restore
from benchmarks.scenarios.handover import handover_pauses
from benchmarks.scenarios.other_jobs import (
    enrichment_rate,
    prepare_enrichment,
    prepare_searches,
    prepare_sessions,
    search_rate,
    session_rate,
)
from benchmarks.scenarios.rates import adflow_rate, peer_rate, prepare_peer
from benchmarks.scenarios.report import report_rate
from benchmarks.scenarios.steady import idle, prepare_traffic, redis_latency
from benchmarks.workloads import as_json, lone_bot, mixed, strangers, with_calendar_time


class Scenario(NamedTuple):
    title: str
    # About how long `run` takes on two idle cores.
    seconds: int
    # Makes what `run` is given, or finds it in the cache.
    prepare: Callable[[Cache], Any]
    run: Callable[[Rig, Any], Figures]


def _clicks(workload: Callable[[int, int], Iterable[str]], millions: float) -> Callable[[Cache], Clicks]:
    return lambda cache: cache.clicks(workload, int(millions * 1_000_000))


def _respelled(respell: Callable[[str], str]) -> Callable[[Cache], Clicks]:
    return lambda cache: cache.respelled(_usual(cache), respell)


_usual = _clicks(mixed, 2)
_compared = partial(adflow_rate, latency=True)
_with_sinks = partial(adflow_rate, sinks=True)

SCENARIOS = {
    "adflow-1": Scenario("adflow, 1 worker", 40, _usual, _compared),
    "adflow-2": Scenario("adflow, 2 workers", 35, _usual, partial(_compared, workers=2)),
    **{p.name: Scenario(p.title, p.seconds, partial(prepare_peer, p), peer_rate) for p in PEERS},
    "sinks-1": Scenario("Redis and MariaDB, 1 worker", 50, _usual, _with_sinks),
    "sinks-2": Scenario("Redis and MariaDB, 2 workers", 45, _usual, partial(_with_sinks, workers=2)),
    "json": Scenario("JSON clicks", 40, _respelled(as_json), adflow_rate),
    "calendar": Scenario("Calendar times", 40, _respelled(with_calendar_time), adflow_rate),
    "latency": Scenario("From a click to Redis", 30, prepare_traffic, redis_latency),
    "idle": Scenario("An idle worker", 35, _clicks(mixed, 0.02), idle),
    "answers": Scenario("Answer times", 60, prepare_answers, answer_times),
    "searches": Scenario("Searches", 20, prepare_searches, search_rate),
    "enrichment": Scenario("Events to enrich", 60, prepare_enrichment, enrichment_rate),
    "sessions": Scenario("Session actions", 75, prepare_sessions, session_rate),
    "report-2m": Scenario("`adflow report clicks`", 20, _usual, report_rate),
    "bot": Scenario("One bot", 100, _clicks(lone_bot, 5), adflow_rate),
    "pairs-2m": Scenario("A new user with each click", 35, _clicks(strangers, 2), adflow_rate),
    "pairs-20m": Scenario("A new user with each click", 280, _clicks(strangers, 20), adflow_rate),
    "handover": Scenario("Pauses when workers change", 600, _clicks(strangers, 20), handover_pauses),
    "backup-20m": Scenario("Backup and restore", 800, _clicks(strangers, 20), backup_and_restore),
    "report-20m": Scenario("`adflow report clicks`", 160, _clicks(mixed, 20), report_rate),
}
