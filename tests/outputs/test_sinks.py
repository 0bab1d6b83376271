"""The sinks on real servers, over tables whose clock the test moves."""

import asyncio
from dataclasses import replace

import pytest

from adflow.engine.driver import Driver
from adflow.engine.state.shard import Changes
from adflow.engine.topology import build_topology
from adflow.formats.records import Layout
from adflow.jobs.clicks.click import CLICK
from adflow.jobs.clicks.tables import COUNTS, TOP_ADS, TREND, USERS
from adflow.jobs.sessions.tables import TASK_RESULTS
from adflow.outputs.mysql.sink import mysql_sinks
from adflow.outputs.redis import sink as redis_sink
from adflow.outputs.runner import SinkRunner
from adflow.outputs.sink import OffsetsMovedError, SinkOffset, SinkStatus, new_stamp
from adflow.runtime.context import TaskContext
from adflow.runtime.state_directory import Checkpoint
from tests.outputs.contents import in_redis

MINUTE_MS = 60_000
# 01:30 in New York, half an hour before the clocks go back to 01:00.
START_MS = 1_604_208_600_000


@pytest.fixture
def app(make_app):
    return make_app(timezone="America/New_York")


@pytest.fixture
def driver(app, monkeypatch):
    with Driver(build_topology(app.settings()), START_MS) as driver:
        monkeypatch.setattr(redis_sink, "time", lambda: driver.now_ms() / 1000)
        yield driver


@pytest.fixture
def context(driver):
    stores = {index: shard.store for index, shard in driver.shards.items()}
    checkpoints = {index: Checkpoint("epoch", {"results": 0}, START_MS) for index in stores}
    return TaskContext(driver.topology, "epoch", stores, checkpoints, None, {})


def click(driver, count, ads=1):
    lines = [f"{driver.now_ms()},p,c,u{n},{n % ads + 1}".encode() for n in range(count)]
    driver.feed(
        "route", Layout(CLICK, driver.settings).parse("clicks", 0, range(count), lines, driver.now_ms())
    )
    driver.settle()


def rows(driver, *tables):
    return {t: {key: row for s in driver.shards.values() for key, row in s.rows(t).scan()} for t in tables}


async def write(sink, changes, old=None):
    old = old or await sink.offsets()
    await sink.write(changes, old, dict.fromkeys(old, SinkOffset(0, new_stamp())))


async def test_the_last_hour_slides_and_drains_with_no_traffic(app, driver, context):
    async with redis_sink.redis_sinks(context.settings)[0].open(context) as sink:

        async def after(minutes):
            driver.advance(minutes * MINUTE_MS)
            for step in await sink.tick():
                await write(sink, step)
            return in_redis(app).get("last:ads:hour:count")

        click(driver, 3)
        assert await after(0) == {"1": '[{"01:30":3}]'}
        driver.advance(40 * MINUTE_MS)
        click(driver, 2)
        assert await after(19) == {"1": '[{"01:30":3},{"01:10":2}]'}
        assert await after(1) == {"1": '[{"01:10":2}]'}
        assert await after(39) == {"1": '[{"01:10":2}]'}
        assert await after(1) is None


async def test_a_commit_does_not_wait_for_the_whole_slide(app, driver, context, monkeypatch):
    click(driver, 1000, ads=1000)
    spec = replace(redis_sink.redis_sinks(context.settings)[0], pause_s=0)
    ban = Changes(USERS, [f"{USERS.code}bot".encode()], [b'{"banned_from":"2020-11-01"}'])
    # After each write: the ads in the hash, and whether the ban is there.
    states = asyncio.Queue()
    async with spec.open(context) as sink:
        plain_write = sink.write

        async def write_and_commit(*args):
            await plain_write(*args)
            found = in_redis(app)
            if "ads:blacklist" not in found:
                context.commit_listeners[0](0, [ban])
            states.put_nowait((len(found["last:ads:hour:count"]), "ads:blacklist" in found))

        monkeypatch.setattr(sink, "write", write_and_commit)
        runner = SinkRunner(spec, context, sink, SinkStatus(spec, context), await sink.offsets())
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            running = tasks.create_task(runner.run())
            seen = [await states.get() for _ in range(5)]
            running.cancel()
    assert seen == [(250, False), (250, True), (500, True), (750, True), (1000, True)]


async def test_a_local_minute_that_occurs_twice_is_two_rows(app, driver, context):
    click(driver, 3)
    driver.advance(60 * MINUTE_MS)
    click(driver, 2)
    async with mysql_sinks(context.settings)[0].open(context) as sink:
        await write(sink, rows(driver, TREND))
    trend = app.sql(
        "SELECT hour, minute, HOUR(utc_minute), click_count FROM ad_click_trend ORDER BY utc_minute"
    )
    assert trend == [(1, 30, 5, 3), (1, 30, 6, 2)]


@pytest.mark.parametrize("name", ["redis", "mysql"])
async def test_a_worker_that_has_lost_its_shards_cannot_write_its_stale_rows(app, driver, context, name):
    spec = (
        redis_sink.redis_sinks(context.settings)[0] if name == "redis" else mysql_sinks(context.settings)[0]
    )
    click(driver, 1)
    stale = rows(driver, COUNTS, TOP_ADS)
    click(driver, 1)
    async with spec.open(context) as frozen, spec.open(context) as successor:
        offsets = await frozen.offsets()
        await write(successor, rows(driver, COUNTS, TOP_ADS))
        with pytest.raises(OffsetsMovedError):
            await write(frozen, stale, offsets)
    if name == "redis":
        assert in_redis(app)["area:ads:count2020-11-01"] == {"p": '[{"1":2}]'}
    else:
        assert app.sql("SELECT click_count FROM ad_stat") == [(2,)]


async def test_the_key_of_a_tasks_answer_is_not_taken_for_a_key_in_mysql(app, context):
    """Both keys have three parts. MySQL refuses to compare `summary` with a position, and MariaDB reads 0."""
    async with mysql_sinks(context.settings)[0].open(context) as sink:
        app.sql("INSERT INTO top10_session VALUES ('2020-08-15', 'task', 's', 1, 'u', 0)")
        await write(sink, {TASK_RESULTS: {"2020-08-15\ttask\tsummary": None}})
    assert app.sql("SELECT session_id FROM top10_session") == [("s",)]
