"""A snapshot holds exactly the transactions that had committed at one moment."""

import asyncio
import threading
from contextlib import AsyncExitStack
from random import Random

import pytest
from aiokafka import AIOKafkaProducer

from adflow.admin.app import open_app
from adflow.admin.moving import capture as capturing
from adflow.admin.moving.snapshot import new_snapshot, respread
from adflow.engine.driver import Driver
from adflow.engine.topology import POSITIONS, build_topology
from adflow.jobs.clicks.api.counts import counts
from adflow.jobs.clicks.api.days import ledger
from adflow.runtime.kafka.topics import ensure_internal_topics
from adflow.runtime.manifest import check_pinned
from tests.jobs.clicks.world import HOUR, every_row, random_clicks
from tests.moving.story import start
from tests.outputs.contents import now_ms
from tests.recount.clicks import Recount


@pytest.fixture
async def stored(make_app):
    """An app of two partitions with no worker, and a transactional producer for each of its ids."""
    settings = make_app(partitions=2, redis_url=None, mysql_url=None).settings()
    async with AsyncExitStack() as stack:
        app = await stack.enter_async_context(open_app(settings))
        await check_pinned(settings, await ensure_internal_topics(app.admin, settings))
        producers = [
            AIOKafkaProducer(bootstrap_servers=settings.kafka, transactional_id=f"{settings.app_id}-{shard}")
            for shard in range(2)
        ]
        yield app, *[await stack.enter_async_context(producer) for producer in producers]


async def write(app, producer, shard, text):
    """Begin a transaction with a row on the shard and a message for shard 0."""
    await producer.begin_transaction()
    for kind, partition in (("changelog", shard), ("shuffle", 0)):
        await producer.send_and_wait(f"{app.settings.app_id}-{kind}", text, b"U" + text, partition)


async def captured(app):
    with new_snapshot(2) as snapshot:
        await capturing.capture(app, snapshot, print)
        pages = list(snapshot.pages())
    return [[value for p in pages if p.is_messages == kind for value in p.values] for kind in (False, True)]


async def test_a_message_behind_an_open_transaction_is_in_and_that_transaction_is_out(stored, monkeypatch):
    app, first, second = stored
    await write(app, first, 0, b"1")
    await first.commit_transaction()
    await write(app, first, 0, b"2")
    await write(app, second, 1, b"3")
    await second.commit_transaction()
    find_cut = capturing.find_cut

    async def cut_and_go_on(app):
        cut = await find_cut(app)
        await first.commit_transaction()
        await write(app, second, 1, b"4")
        await second.commit_transaction()
        return cut

    monkeypatch.setattr(capturing, "find_cut", cut_and_go_on)
    assert await captured(app) == [[b"1", b"3"], [b"1", b"3"]]


async def test_a_gap_just_before_the_cut_leads_to_a_later_cut(stored, monkeypatch):
    app, first, _ = stored
    find_cut, ends = capturing.find_cut, [first.abort_transaction, first.commit_transaction]

    async def write_and_cut(app):
        await write(app, first, 0, b"%d" % len(ends))
        await ends.pop(0)()
        return await find_cut(app)

    monkeypatch.setattr(capturing, "find_cut", write_and_cut)
    assert await captured(app) == [[b"1"], [b"1"]]


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_each_snapshot_of_three_busy_workers_settles_to_the_recount_of_its_positions(make_app):
    app = make_app(jobs="clicks", ban_threshold=8, redis_url=None, mysql_url=None)
    app.topics.create(topic := app.topic("click"), 6)
    sent, random, done = [[] for _ in range(6)], Random(0), threading.Event()

    def flow():
        while not done.wait(0.01):
            clicks = random_clicks(random, 8, now_ms() - HOUR, now_ms(), users=400)
            lines = [",".join(map(str, click)) for click in clicks]
            partition = random.randrange(6)
            sent[partition] += lines
            app.topics._kcat("-P", "-t", topic, "-p", str(partition), data="\n".join(lines).encode())

    await asyncio.to_thread(start, app, 6, 3)
    (thread := threading.Thread(target=flow)).start()
    with_messages = 0
    try:
        for _ in range(25):
            with new_snapshot(6) as snapshot:
                async with open_app(app.settings()) as stored:
                    await capturing.capture(stored, snapshot, print)
                with_messages += any(snapshot.messages())
                await assert_equals_a_recount(app, snapshot, sent)
    finally:
        done.set()
        thread.join()
    assert with_messages >= 5


async def assert_equals_a_recount(app, snapshot, sent):
    recount, settings = Recount(8), app.settings(partitions=1)
    for shard in snapshot.shards:
        for partition, offset in shard.rows(POSITIONS).get(f"route\t{app.topic('click')}").items():
            recount.add(sent[int(partition)][:offset])
    with respread(snapshot, settings) as pages, Driver(build_topology(settings), snapshot.time_ms) as driver:
        for page in pages():
            if not page.is_messages:
                driver.shards[0].store.write(page.keys, page.values)
        # A repartition leaves some work to the new workers.
        driver.settle()
        assert await ledger(driver) == recount.ledger()
        rows = await every_row("counts", counts, driver)
    found = {(r["day"], r["province"], r["city"], r["ad"]): (r["gross"], r["valid"]) for r in rows}
    assert found == recount.counts()
