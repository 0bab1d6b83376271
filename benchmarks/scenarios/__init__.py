"""Every scenario, in the order in which they run and are shown."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from benchmarks.harness.rig import Figures, Rig
from benchmarks.inputs import Cache, Clicks
from benchmarks.peers.catalog import FLINK, PEERS, Peer
from benchmarks.scenarios import other_jobs
from benchmarks.scenarios.answers import answer_times, prepare_answers
from benchmarks.scenarios.backup import backup_and_restore
from benchmarks.scenarios.bill import bill_time, prepare_bill
from benchmarks.scenarios.handover import handover_pauses
from benchmarks.scenarios.rates import adflow_rate, framed_rate, peer_rate, release_1_rate, unpack_release_1
from benchmarks.scenarios.report import ADFLOW, DUCKDB, report_rate
from benchmarks.scenarios.steady import idle, prepare_traffic, redis_latency
from benchmarks.spellings import in_avro, in_json, in_nested_json, in_protobuf
from benchmarks.workloads import RULES, lone_bot, lone_ip, mixed, strangers

_Input = Callable[[Cache], Clicks]


class Side(NamedTuple):
    # About how long one run takes on two idle cores.
    seconds: int
    # Makes what `run` is given, or finds it in the cache.
    prepare: Callable[[Cache], Any]
    run: Callable[[Rig, Any], Figures]


class Scenario(NamedTuple):
    """Its sides run in turns. Each of the `ratios` is a figure of a side, over that of an earlier one."""

    title: str
    sides: Mapping[str, Side]
    runs: int = 3
    ratios: tuple[str, ...] = ("per_s",)
    # How many of the sides, from the first, the later ones are compared with.
    bases: int = 1


def _clicks(workload: Callable[[int], str], millions: float, *rules: str, further: bool = False) -> _Input:
    return lambda cache: cache.clicks(workload, round(millions * 1_000_000), rules, further=further)


def _spelled(spell: Callable[[Cache, Clicks], Clicks], clicks: _Input) -> _Input:
    return lambda cache: spell(cache, clicks(cache))


def _peer(peer: Peer, clicks: _Input) -> Callable[[Cache], Any]:
    return lambda cache: (peer, peer.build(cache.folder), clicks(cache))


def _release_1(clicks: _Input) -> Callable[[Cache], Any]:
    return lambda cache: (unpack_release_1(cache), clicks(cache))


def _against_flink(seconds: int, clicks: _Input) -> dict[str, Side]:
    flink = Side(seconds * 3 // 2, _peer(FLINK, clicks), peer_rate)
    return {FLINK.title: flink, "adflow, 2 workers": Side(seconds, clicks, _on_two)}


def _with_rules(seconds: int, *rules: str) -> Side:
    return Side(seconds, _spelled(in_json, _clicks(mixed, 1, *rules, further=True)), _on_two)


def _growth(title: str, seconds: int, workload: Callable[[int], str], millions: int, *rules: str) -> Scenario:
    tenth, whole = (_clicks(workload, n, *rules, further=bool(rules)) for n in (millions / 10, millions))
    sides = {"A tenth": Side(seconds // 9, tenth, adflow_rate), "Whole": Side(seconds, whole, adflow_rate)}
    return Scenario(f"One worker: {title}", sides, 1, ("cpu_s", "peak_mib"))


def _alone(title: str, *side: Any) -> Scenario:
    return Scenario(title, {"adflow": Side(*side)}, 1)


_on_two = partial(adflow_rate, workers=2)
_with_outputs = partial(_on_two, sinks=True)
_small, _usual, _large, _long = (_clicks(mixed, millions) for millions in (1, 2, 5, 10))
_pairs = _clicks(strangers, 20)
_BY_USER = ("crawlers", "repeat", "burst")

SCENARIOS = {
    "flink": Scenario(
        "Against Flink",
        _against_flink(110, _long) | {"With Redis and MariaDB": Side(140, _long, _with_outputs)},
        bases=2,
    ),
    "flink-rules": Scenario(
        "Against Flink, with a repeat rule and a burst rule",
        _against_flink(160, _clicks(mixed, 10, "repeat", "burst")),
    ),
    "daily": Scenario(
        "Two workers: against release 1, and with outputs",
        {
            "No outputs": Side(30, _usual, _on_two),
            "Release 1, no outputs": Side(32, _release_1(_usual), partial(release_1_rate, workers=2)),
            "Redis and MariaDB": Side(42, _usual, _with_outputs),
        },
    ),
    "report": Scenario(
        "A file, against DuckDB",
        {
            "DuckDB": Side(5, _large, partial(report_rate, command=DUCKDB)),
            "`adflow report clicks`": Side(35, _large, partial(report_rate, command=ADFLOW)),
        },
        ratios=("per_cpu_s",),
    ),
    "formats": Scenario(
        "One worker: formats",
        {
            "Plain lines": Side(22, _small, adflow_rate),
            "Release 1, plain lines": Side(24, _release_1(_small), release_1_rate),
            "Nested JSON": Side(30, _spelled(in_nested_json, _small), adflow_rate),
            "Avro": Side(30, _spelled(in_avro, _small), framed_rate),
            "Protobuf": Side(30, _spelled(in_protobuf, _small), framed_rate),
        },
    ),
    "rules": Scenario(
        "Two workers: rules, on JSON with every field",
        {
            "No rules": _with_rules(28),
            "Rules by user": _with_rules(35, *_BY_USER),
            "With an IP rule too": _with_rules(45, *_BY_USER, "crowded_ip"),
        },
    ),
    "latency": _alone("From a click to Redis, with rules", 315, prepare_traffic, redis_latency),
    "bill": _alone("A month's bill", 150, prepare_bill, bill_time),
    "pairs": _growth("a new user with each click", 420, strangers, 20),
    "one-user": _growth("one user's clicks, with rules", 400, lone_bot, 5, *RULES),
    "one-ip": _growth("one IP's clicks, with rules", 400, lone_ip, 5, *RULES),
    "big-day": _growth("a day with rules, half of it from one publisher", 2400, mixed, 20, *RULES),
    "backup": _alone("Backup and restore", 800, _pairs, backup_and_restore),
    "handover": _alone("Pauses when workers change", 800, _pairs, handover_pauses),
    "standby": Scenario(
        "Two workers: what a standby costs",
        {"None": Side(30, _usual, _on_two), "One": Side(35, _usual, partial(_on_two, standbys=1))},
    ),
    "idle": _alone("An idle worker", 35, _clicks(mixed, 0.02), idle),
    "answers": _alone("Answer times", 70, prepare_answers, answer_times),
    "searches": _alone("Searches", 20, other_jobs.prepare_searches, other_jobs.search_rate),
    "enrichment": _alone("Events to enrich", 60, other_jobs.prepare_enrichment, other_jobs.enrichment_rate),
    "sessions": _alone("Session actions", 75, other_jobs.prepare_sessions, other_jobs.session_rate),
    # The slow peers get fewer clicks, so there is no ratio.
    "peers": Scenario(
        "Beside other stream processors",
        {
            "adflow, 1 worker": Side(45, _usual, partial(adflow_rate, latency=True)),
            "adflow, 2 workers": Side(35, _usual, partial(_on_two, latency=True)),
            **{
                p.title: Side(
                    p.seconds, _peer(p, _clicks(mixed, p.millions)), partial(peer_rate, latency=True)
                )
                for p in PEERS
            },
        },
        ratios=(),
    ),
}
