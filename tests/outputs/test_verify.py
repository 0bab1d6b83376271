"""`verify` beside traffic, and over tables and topics that are not as they should be."""

import asyncio
import itertools
import json
import sys
import threading

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import RecordsToDelete

from adflow.admin.verify import verify
from adflow.engine.state.table import shard_of
from adflow.jobs.clicks.tables import COUNTS, OFFENCES, TOP_ADS, TREND
from tests.outputs.contents import DAY_MS, both_catch_up, clicks, now_ms, send
from tests.recount.clicks import Recount
from tests.support import until

# Its outputs overflow and write in many steps, as under a vast backlog.
CRAMPED = """
from adflow.outputs import runner
runner.MAX_ROWS, runner._FLUSH_ROWS, runner._STEP_ROWS = 100, 200, 400
from faust.cli.faust import cli
cli()
"""


@pytest.fixture
def recount():
    return Recount(threshold=5)


@pytest.fixture
def app(make_app, recount):
    app = make_app(ban_threshold=5, mysql_user_counts=True, jobs="clicks")
    app.topics.create(app.topic("click"), 5)
    app.topics.send(app.topic("click"), [old := f"{now_ms() - 9 * DAY_MS},p,c,early,1"], partition=0)
    recount.add([old])
    app.send("click", ["no click", f"{now_ms() + 2 * 3_600_000},p,c,ahead,1"])
    send(app, recount, [f"{now_ms()},q,c,recent,1"])
    app.worker()
    return app


def stop_the_worker(app, recount):
    both_catch_up(app, recount)
    app.workers[0].stop()


async def forge(app, table, key, owner, value):
    topic = f"{app.id}-{'results' if table.result else 'changelog'}"
    record = value and json.dumps(value).encode(), (table.code + key).encode()
    async with AIOKafkaProducer(bootstrap_servers=app.topics.address) as producer:
        await producer.send_and_wait(topic, *record, partition=shard_of(owner, 4))


async def recounted(app):
    return (await verify(app.settings(redis_url=None, mysql_url=None), print))[-1]


@pytest.mark.slow
async def test_traffic_on_two_workers_neither_alarms_it_nor_hides_a_changed_row(app, recount):
    app.faust = [sys.executable, "-c", CRAMPED, "-A", "adflow"]
    app.worker()
    until(lambda: len(app.workers[0].get("/api/status")["status"]["workers"]) == 2)
    done = threading.Event()

    def traffic():
        for seed in itertools.count():
            send(app, recount, clicks(seed, 150, users=3000))
            if done.wait(0.25):
                return

    sender = threading.Thread(target=traffic)
    sender.start()
    try:
        until(
            lambda: (
                app.sql("SELECT 1 FROM ad_stat WHERE province = 'p'") and app.sql("SELECT 1 FROM black_list")
            )
        )
        checks = await verify(app.settings(), print)
        assert [(check.passed, check.differences) for check in checks] == [(True, [])] * 3
        app.sql("UPDATE ad_stat SET click_count = 2 WHERE province = 'p'")
        redis, mysql = await verify(app.settings(), print, with_recount=False)
    finally:
        done.set()
        sender.join()
    assert redis.passed
    assert [(each.where, each.row["province"]) for each in mysql.differences] == [("ad_stat", "p")]
    app.sql("UPDATE ad_stat SET click_count = 1 WHERE province = 'p'")
    both_catch_up(app, recount)


async def test_the_last_hour_is_compared_minute_by_minute(app, recount):
    stop_the_worker(app, recount)
    key = f"{app.redis_prefix}last:ads:hour:count"
    [(label, count)] = (shown := json.loads(app.redis.hget(key, "1")))[0].items()
    app.redis.hset(key, mapping={"1": json.dumps([{label: count + 1}, *shown[1:]]), "stray": "no JSON"})
    redis, _ = await verify(app.settings(mysql_url=None), print, with_recount=False)
    assert sorted((each.row for each in redis.differences), key=len) == [
        {"field": "stray"},
        {"field": "1", "minute": label},
    ]


async def test_the_recount_finds_wrong_tables_with_no_worker_running(app, recount):
    stop_the_worker(app, recount)
    day, minute = next(key[:2] for key in recount.clicks if key[4] == "early")
    hour = [int(n == minute % 60) for n in range(60)]
    forgeries = [
        (COUNTS, f"{day}\t1\tp\tc", "1", [1, 0], [2, 0]),
        (TREND, f"{day}\t{minute // 60:07}\t1", "1", hour, [0] * 60),
        (TOP_ADS, f"{day}\tprovince\tp", day, [["1", 1]], [["2", 1]]),
        (OFFENCES, f"early\t{day}\t1", "early", None, {"threshold": 5, "time_ms": 0}),
    ]

    for *row, _, forged in forgeries:
        await forge(app, *row, forged)
    redis, _, check = await verify(app.settings(mysql_url=None), print)
    assert "no worker is running" in redis.problem
    assert sorted(
        (each.where, *each.expected.values(), *each.found.values()) for each in check.differences
    ) == [
        ("counts", 1, 2),
        ("counts", 1, 2),
        ("offences", 0, 1),
        ("top_ads", 0, 1),
        ("trend", 1, 0),
        ("users", day, None),
    ]
    for *row, true, _ in forgeries:
        await forge(app, *row, true)
    # The outputs are now behind the logs, but hold all that those say.
    checks = await verify(app.settings(), print)
    assert [(check.passed, check.notes) for check in checks] == [(True, [])] * 3


async def test_a_day_that_has_partly_left_kafka_is_named_and_is_no_difference(app, recount):
    stop_the_worker(app, recount)
    first = {TopicPartition(app.topic("click"), 0): RecordsToDelete(1)}
    await asyncio.to_thread(app.topics.admin, lambda client: client.delete_records(first))
    check = await recounted(app)
    assert check.passed
    day = min(recount.counts("day"))[0]
    assert f"all the clicks of {day}, so" in check.notes[0]

    # The one click that has gone cannot account for two.
    await forge(app, COUNTS, f"{day}\t1\tp\tc", "1", [2, 0])
    assert not (await recounted(app)).passed
