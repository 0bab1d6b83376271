"""Every scenario with its rows of the results table, in the order in which they run and are shown."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from benchmarks.harness.rig import Figures, Rig
from benchmarks.inputs import Cache, Workload
from benchmarks.peers.flink import build_flink
from benchmarks.scenarios import events, month, other_jobs, steady
from benchmarks.scenarios.answers import answer_times, prepare_answers
from benchmarks.scenarios.backup import backup_and_restore
from benchmarks.scenarios.bill import bill_time, prepare_bill
from benchmarks.scenarios.clicks import big_day, click_rate, flink_rate, prepare_what_if, what_if
from benchmarks.scenarios.report import adflow_report, duckdb_report, prepare_file
from benchmarks.spellings import AVRO, BAD_JSON, FULL_LINES, JSON, NESTED_JSON, PROTOBUF, Spelling
from benchmarks.workloads import FIFTY_RULES, FIVE_RULES, TWO_RULES, lone_bot, lone_ip, mixed, strangers

# A side of this name runs on release 2's code.
RELEASE_2 = "release-2"
PEERS = ("flink", "duckdb", RELEASE_2)

_Prepare = Callable[[Cache], Any]
_CPU = "cpu_s_per_million"
_MILLION = 1_000_000


class Side(NamedTuple):
    # A guess at one run's time on two idle cores, from which its time limit follows.
    seconds: int
    # Makes what `run` is given, or finds it in the cache.
    prepare: _Prepare
    # Gives figures as it gets them, and only those whose results it has checked.
    run: Callable[[Rig, Any], Iterator[Figures]]
    # Whether it runs only when the command line names it.
    optional: bool = False


class Row(NamedTuple):
    """A side's figure or, with `over`, that figure divided by another side's in the same turn."""

    label: str
    figure: str
    unit: str = "×"
    side: str = "adflow"
    over: str | None = None


class Scenario(NamedTuple):
    """Its sides run in turns."""

    sides: Mapping[str, Side]
    rows: list[Row]
    # The headline figures and the shortest scenarios take three, so that all fit into an hour.
    turns: int = 1


def _clicks(workload: Workload, millions: float, *more: Any, **options: bool) -> _Prepare:
    return lambda cache: cache.clicks(workload, millions * _MILLION, *more, **options)


def _less(prepare: _Prepare) -> _Prepare:
    """The same input in the size that a slow peer gets."""
    return lambda cache: prepare(Cache(cache.folder, cache.scale * cache.peer_share))


def _against_flink(seconds: int, clicks: _Prepare) -> dict[str, Side]:
    return {
        "flink": Side(seconds, lambda cache: (build_flink(cache), clicks(cache)), flink_rate),
        "adflow": Side(35, clicks, click_rate),
        RELEASE_2: Side(seconds, clicks, click_rate, optional=True),
    }


def _gain(label: str) -> Row:
    return Row(f"{label}: speed by CPU against release 2", _CPU, side=RELEASE_2, over="adflow")


def _five_rules(label: str, spelling: Spelling, *rows: Row, shuffled: bool = False) -> Scenario:
    clicks = _clicks(mixed, 2, FIVE_RULES, spelling, shuffled=shuffled)
    sides = {"adflow": Side(30, clicks, click_rate), RELEASE_2: Side(40, _less(clicks), click_rate)}
    return Scenario(sides, [*rows, _gain(label)])


def _format(label: str, spelling: Spelling) -> Scenario:
    clicks = _clicks(mixed, 1, {}, spelling)
    sides = {"adflow": Side(15, clicks, click_rate), RELEASE_2: Side(28, clicks, click_rate)}
    return Scenario(sides, [_gain(label)])


def _report(label: str, seconds: int, *, with_rules: bool) -> Scenario:
    file = partial(prepare_file, count=5 * _MILLION, with_rules=with_rules)
    sides = {
        "duckdb": Side(seconds, file, duckdb_report),
        "adflow": Side(2 * seconds, file, adflow_report),
        RELEASE_2: Side(15 * seconds, _less(file), adflow_report, optional=True),
    }
    row = Row(f"{label}: speed by CPU against DuckDB", _CPU, side="duckdb", over="adflow")
    return Scenario(sides, [row], turns=3)


def _growth(
    label: str, workload: Workload, millions: int, *rows: Row, run: Any = click_rate, shuffled: bool = False
) -> Scenario:
    sides = {}
    for name, size in {"tenth": millions / 10, "adflow": millions}.items():
        clicks = _clicks(workload, size, FIVE_RULES, FULL_LINES, shuffled=shuffled)
        sides[name] = Side(round(12 + 9 * size), clicks, run)
    return Scenario(sides, [Row(f"CPU for ten times the clicks: {label}", "cpu_s", over="tenth"), *rows])


def _alone(side: Side, *rows: Row) -> Scenario:
    """Release 2 does the same on request."""
    return Scenario({"adflow": side, RELEASE_2: side._replace(optional=True)}, list(rows))


def _beside_release_2(side: Side, seconds: int, *rows: Row) -> Scenario:
    """Release 2 gets the same input, and needs `seconds` for it."""
    return Scenario({"adflow": side, RELEASE_2: side._replace(seconds=seconds)}, list(rows))


def _rate_and_gain(label: str) -> tuple[Row, Row]:
    return Row(label, "per_s", "a second"), Row("The same: speed against release 2", "per_s", over=RELEASE_2)


def _time_and_gain(label: str, figure: str) -> tuple[Row, Row]:
    gain = Row("The same: speed against release 2", figure, side=RELEASE_2, over="adflow")
    return Row(label, figure, "s"), gain


_plain = _clicks(mixed, 10)
_pairs = _clicks(strangers, 20)
_latency = Side(55, steady.prepare_traffic, steady.latency)

SCENARIOS = {
    "daily": _five_rules(
        "The same",
        JSON,
        Row("JSON, every field, five rules", "per_s", "a second"),
        Row("The same: CPU a click", _CPU, "µs"),
    )._replace(turns=3),
    "shuffled": _five_rules("Shuffled", JSON, shuffled=True),
    "bad": _five_rules("1% bad records", BAD_JSON),
    "flink": Scenario(
        _against_flink(95, _plain)
        | {"outputs": Side(50, _plain, partial(click_rate, redis=True, mysql=True))},
        [
            Row("Plain lines, no rules", "per_s", "a second"),
            Row("No rules: speed against Flink", "per_s", over="flink"),
            Row("With Redis and MariaDB: against Flink without", "per_s", side="outputs", over="flink"),
        ],
        turns=3,
    ),
    "flink-rules": Scenario(
        _against_flink(155, _clicks(mixed, 10, TWO_RULES)),
        [Row("Repeat and burst rules: speed against Flink", "per_s", over="flink")],
    ),
    "nested": _format("Nested JSON", NESTED_JSON),
    "avro": _format("Avro", AVRO),
    "protobuf": _format("Protobuf", PROTOBUF),
    "report": _report("`report clicks`", 5, with_rules=False),
    "report-rules": _report("With five rules", 10, with_rules=True),
    "what-if": Scenario(
        {"adflow": Side(16, prepare_what_if, what_if), RELEASE_2: Side(80, prepare_what_if, what_if)},
        [
            Row("`what-if --rules`: speed against release 2", "what_if_s", side=RELEASE_2, over="adflow"),
            _gain("Five rules, equal inputs"),
        ],
    ),
    "big-day": _growth(
        "a big day",
        mixed,
        20,
        Row("That day: a worker's memory", "worker_peak_mib", "MiB"),
        Row("That day: `blacklist why`", "why_s", "s"),
        Row("That day: a ban in Redis", "ban_s", "s"),
        Row("That day: a search for users", "search_s", "s"),
        run=big_day,
    ),
    "big-shuffled": _growth("shuffled", mixed, 20, shuffled=True),
    "one-user": _growth("one user", lone_bot, 5),
    "one-ip": _growth("one IP", lone_ip, 5),
    "fifty-rules": _alone(
        Side(70, _clicks(mixed, 1, FIFTY_RULES, FULL_LINES), click_rate),
        Row("50 rules, a backlog: a worker's memory", "worker_peak_mib", "MiB"),
    ),
    "latency": Scenario(
        {"adflow": _latency, RELEASE_2: _latency},
        [
            Row("Click to Redis at 1,000 a second: median", "latency_p50_ms", "ms"),
            Row("The same: p99", "latency_p99_ms", "ms"),
            Row("The same: p99 over release 2's", "latency_p99_ms", over=RELEASE_2),
            Row("The same: one worker's CPU", "core_percent", "%"),
            Row("The same: pause when another joins", "join_pause_s", "s"),
        ],
    ),
    "impressions": Scenario(
        {
            "clicks": Side(35, _plain, click_rate),
            "adflow": Side(25, events.prepare_impressions, events.impression_rate),
        },
        [Row("Impressions: speed against clicks with no rules", "per_s", over="clicks")],
    ),
    "places": Scenario(
        {
            "clicks": Side(25, events.prepare_placed, click_rate),
            "adflow": Side(30, events.prepare_lookups, events.lookup_rate),
        },
        [Row("Places looked up: speed against places given", "per_s", over="clicks")],
    ),
    "month": Scenario(
        {"adflow": Side(300, month.prepare_month, month.month_end)},
        [
            Row("30 final days: bytes kept for a click", "click_bytes", "bytes"),
            Row("One ad's clicks on one of them", "ad_s", "s"),
            Row("One user's month", "user_s", "s"),
            Row("`counts --by publisher,subnet`", "counts_s", "s"),
            Row("The same in DuckDB", "counts_duckdb_s", "s"),
            Row("`clicks --parquet`", "parquet_s", "s"),
            Row("A copy of that file in DuckDB", "parquet_duckdb_s", "s"),
            Row("`adjust credit` by five rules", "credit_s", "s"),
            Row("Their marks in DuckDB", "credit_duckdb_s", "s"),
            Row("`suspects`", "suspects_s", "s"),
            Row("The worker's memory in all these", "worker_peak_mib", "MiB"),
            Row("A takeover: time against the app without those days", "takeover_ratio"),
        ],
    ),
    "handover": _alone(
        Side(200, _pairs, steady.handover), Row("Pause after a kill, with a standby", "kill_pause_s", "s")
    ),
    "backup": _beside_release_2(
        Side(60, _clicks(strangers, 5), backup_and_restore),
        200,
        *_time_and_gain("Backup", "backup_s"),
        Row("Restore", "restore_s", "s"),
        Row("Memory of backup and restore", "peak_mib", "MiB"),
    ),
    "bill": _alone(Side(100, prepare_bill, bill_time), Row("A month's bill, 100,000 ads", "bill_s", "s")),
    "answers": _alone(
        Side(40, prepare_answers, answer_times),
        Row("Top ads under a backlog: p95", "backlog_top_ads_p95_ms", "ms"),
    ),
    "idle": _alone(
        Side(35, _clicks(mixed, 0.02), steady.idle), Row("An idle worker's CPU", "core_percent", "%")
    ),
    "searches": _beside_release_2(
        Side(15, other_jobs.prepare_searches, other_jobs.search_rate), 20, *_rate_and_gain("Searches")
    ),
    "enrichment": _beside_release_2(
        Side(40, other_jobs.prepare_enrichment, other_jobs.enrichment_rate),
        60,
        *_rate_and_gain("Events to enrich"),
        *_time_and_gain("Loading a resource file", "file_s"),
    ),
    "sessions": _beside_release_2(
        Side(35, other_jobs.prepare_sessions, other_jobs.session_rate),
        60,
        *_rate_and_gain("Session actions"),
        *_time_and_gain("A task over a million sessions", "all_task_s"),
    ),
}
