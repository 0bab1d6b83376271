"""A month of final days on one worker: what it costs to keep, and how long its questions take."""

import shutil
import time
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from benchmarks.harness.backlog import Backlog
from benchmarks.harness.engine import require_equal
from benchmarks.harness.kafka import create_topics
from benchmarks.harness.rig import ADFLOW, Figures, Rig
from benchmarks.harness.watch import Watch, usage
from benchmarks.inputs import Cache, threshold_for
from benchmarks.recount import judge
from benchmarks.scenarios.workers import Workers
from benchmarks.spellings import FULL_LINES, Spelling
from benchmarks.workloads import BILL_MONTH, FIVE_RULES, last_day, rules_file, thirty_days
from tests.support import until

_DAYS = ("--from", f"{BILL_MONTH}-01", "--to", f"{BILL_MONTH}-30")
_AD, _DAY, _USER = "20", f"{BILL_MONTH}-15", "1"
# One click in 25 converts a few minutes later, but none of this publisher's.
_BARREN = "pub7"
_CONVERSIONS = Spelling("conversions", "concat_ws(',', time, id)", {})
_PATIENCE_S = 600
_SUBNET = "regexp_replace(ip, '[0-9]+$', '0/24')"


class Month(NamedTuple):
    clicks: int
    threshold: int
    # Files of batches, each with its number of records.
    final_days: tuple[Path, int]
    open_day: tuple[Path, int]
    conversions: tuple[Path, int]
    expected: dict[str, Any]


def prepare_month(cache: Cache) -> Month:
    count = cache.scaled(10_000_000)
    table, threshold = cache.table(thirty_days, count), threshold_for(count)

    def converted(_: int) -> str:
        clicks = f"FROM '{table}' WHERE draw(n, 7) < 0.04 AND publisher <> '{_BARREN}'"
        return f"SELECT n, time + 60000 + n % 600000 AS time, id {clicks}"

    def batches(file: Path, spelling: Spelling) -> tuple[Path, int]:
        return cache.batches(file, spelling), duckdb.sql(f"SELECT count(*) FROM '{file}'").fetchall()[0][0]

    return Month(
        count,
        threshold,
        batches(table, FULL_LINES),
        batches(cache.table(last_day, cache.scaled(10_000_000 / 30)), FULL_LINES),
        batches(cache.table(converted, count), _CONVERSIONS),
        cache.value(f"{table.stem}-answers", lambda: _recount(table, threshold)),
    )


def _recount(table: Path, threshold: int) -> dict[str, Any]:
    """The month closes with no rules. The five are those by which it is credited afterwards."""
    with duckdb.connect() as database:
        judge(database, f"FROM '{table}'", threshold, FIVE_RULES)
        database.execute("""CREATE VIEW billed AS SELECT *, cost::DECIMAL(18, 6) AS price,
            NOT coalesce(day >= since, false) AS valid FROM clicks LEFT JOIN bans USING (user)""")
        on_day = f"epoch_ms(time)::DATE = '{_DAY}'"
        queries = {
            "ad": f"SELECT id FROM billed WHERE ad = '{_AD}' AND {on_day} ORDER BY id",
            "user": f"SELECT id FROM billed WHERE user = '{_USER}' ORDER BY id",
            "groups": _digest_of(f"""(SELECT publisher, {_SUBNET} AS subnet, count(*) AS gross,
                coalesce(sum(price) FILTER (valid), 0) AS amount FROM billed GROUP BY ALL)"""),
            "export": "SELECT count(*), count_if(valid), sum(price), bit_xor(hash(id, user, ip)) FROM billed",
            "credit": "SELECT count(*), -sum(price) FROM billed SEMI JOIN reasons USING (n) WHERE valid",
        }
        return {name: database.execute(query).fetchall() for name, query in queries.items()}


def _digest_of(groups: str) -> str:
    cells = "publisher, subnet, gross::BIGINT, amount::DECIMAL(18, 6)"
    return f"SELECT count(*), bit_xor(hash({cells})) FROM {groups}"


def month_end(rig: Rig, month: Month) -> Iterator[Figures]:
    settings = FULL_LINES.settings | {"ban_threshold": month.threshold}
    with rig.app(**settings) as app:
        app.values["conversion_topic"] = f"in.{app.id}.conversion"
        engine = Workers(rig, app, "click")
        create_topics(rig.servers.kafka, [engine.input_topic, app.topic("conversion")])
        engine.launch()
        _feed(rig, engine, "click", *month.open_day)
        bare_s = _takeover(engine)
        yield {"records": month.clicks, "count_s": _feed(rig, engine, "click", *month.final_days)}

        began_s = time.monotonic()
        request = {"through": _DAYS[-1], "job": ["clicks"], "reason": "benchmark"}
        until(
            lambda: engine.first.post("/api/days/close", request)["closed"]["jobs"][0]["final"], _PATIENCE_S
        )
        kept_bytes = _bytes_of(rig, f"{app.id}-archive")
        yield {"close_s": time.monotonic() - began_s, "click_bytes": kept_bytes / month.clicks}

        _compact_changelog(rig, engine)
        takeover_s = _takeover(engine)
        yield {"bare_takeover_s": bare_s, "takeover_s": takeover_s, "takeover_ratio": takeover_s / bare_s}

        # The worker is new, so its peak is that of the restore and the questions.
        watch = Watch(engine.pids())
        yield from _questions(rig, engine, month.expected)
        _feed(rig, engine, "conversion", *month.conversions)
        seconds, answer = engine.ask("suspects", *_DAYS)
        barren = [each["value"] for each in answer["suspects"] if each["finding"] == "never_converts"]
        require_equal("publishers that never convert", barren, [_BARREN])
        used = usage(watch.samples[0], watch.sample())
        yield {"suspects_s": seconds, "worker_peak_mib": used["worker_peak_mib"]}


def _feed(rig: Rig, engine: Workers, kind: str, batches: Path, records: int) -> float:
    """Gives the seconds until all of it is counted."""

    def ledger() -> dict[str, int]:
        return engine.first.get("/api/ledger")["ledger" if kind == "click" else f"{kind}s"]

    def is_counted() -> bool:
        time.sleep(0.5)
        return (now := ledger())["read"] == due and not now["in_flight"]

    engine.wait_ready()
    backlog, due = Backlog(rig.servers.kafka, engine.app.topic(kind), batches, 0), ledger()["read"] + records
    backlog.load()
    backlog.release()
    began_s = time.monotonic()
    until(is_counted, _PATIENCE_S, f"the {kind}s to be counted")
    return time.monotonic() - began_s


def _takeover(engine: Workers) -> float:
    """From the launch of a worker with an empty folder until it is ready."""
    engine.first.stop()
    shutil.rmtree(engine.first.datadir)
    began_s = time.monotonic()
    engine.first.start(wait=False).wait_ready(_PATIENCE_S)
    return time.monotonic() - began_s


def _bytes_of(rig: Rig, topic: str) -> int:
    return sum(file.stat().st_size for file in rig.servers.folder.glob(f"*/*/log/{topic}-*/*.log"))


def _compact_changelog(rig: Rig, engine: Workers) -> None:
    """Have Kafka do now what it does daily. The changelog still holds the month's open blocks."""
    app, topic = engine.app, f"{engine.app.id}-changelog"
    eager = {"cleanup.policy": "compact", "segment.ms": "1000", "min.cleanable.dirty.ratio": "0.001"}
    resource = ConfigResource(ConfigResourceType.TOPIC, topic, eager)
    app.topics.admin(lambda client: client.alter_configs([resource]))
    sizes = [_bytes_of(rig, topic)]
    while len(sizes) < 5 or sizes[-1] < 0.98 * sizes[-5]:
        # A segment is closed by the next write, and a reject makes one.
        app.send("click", ["no click"] * 40)
        time.sleep(5)
        sizes.append(_bytes_of(rig, topic))


def _questions(rig: Rig, engine: Workers, expected: dict[str, Any]) -> Iterator[Figures]:
    for name, flags in {"ad": ("--ad", _AD, "--day", _DAY), "user": ("--user", _USER, *_DAYS)}.items():
        seconds, answer = engine.ask("clicks", *flags)
        require_equal(f"the {name}'s clicks", sorted((c["id"],) for c in answer["clicks"]), expected[name])
        yield {f"{name}_s": seconds}

    env, export = engine.app.env(url=engine.first.url), rig.folder / "month.parquet"
    used, _ = rig.run([*ADFLOW, "clicks", *_DAYS, "--parquet", export], env)
    found = f"SELECT count(*), count_if(valid), sum(price), bit_xor(hash(id, user, ip)) FROM '{export}'"
    require_equal("the export", duckdb.sql(found).fetchall(), expected["export"])
    copy = f"COPY (FROM '{export}') TO '{rig.folder}/copy.parquet' (COMPRESSION zstd)"
    yield {"parquet_s": used["seconds"], "parquet_duckdb_s": _seconds(duckdb.execute, copy)}

    used, _ = rig.run([*ADFLOW, "counts", *_DAYS, "--by", "publisher,subnet", "--csv"], env)
    listed = f"read_csv('{rig.folder}/command.out', all_varchar = true)"
    require_equal("the groups", duckdb.sql(_digest_of(listed)).fetchall(), expected["groups"])
    groups = f"""COPY (SELECT publisher, {_SUBNET}, count(*), count_if(valid), sum(price) FILTER (valid),
        sum(price) FILTER (NOT valid) FROM '{export}' GROUP BY ALL ORDER BY ALL)
        TO '{rig.folder}/groups.csv'"""
    yield {"counts_s": used["seconds"], "counts_duckdb_s": _seconds(duckdb.execute, groups)}

    (rules := rig.folder / "rules.toml").write_text(rules_file(FIVE_RULES))
    seconds, answer = engine.ask(
        "adjust", "credit", *_DAYS, "--rules", rules, "--reason", "benchmark", "--yes"
    )
    credit = answer["adjustment"]
    require_equal("the credit", [(credit["clicks"], Decimal(credit["amount"]))], expected["credit"])
    clicks = f"SELECT * EXCLUDE (time, day), time_ms AS time, id[2:]::BIGINT AS n FROM '{export}'"
    with duckdb.connect() as database:
        yield {"credit_s": seconds, "credit_duckdb_s": _seconds(judge, database, clicks, 10**9, FIVE_RULES)}


def _seconds(function: Any, *arguments: Any) -> float:
    began_s = time.monotonic()
    function(*arguments)
    return time.monotonic() - began_s
