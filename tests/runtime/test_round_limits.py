"""Rounds under a slow rule, a slow Kafka, and topics that accept only small batches."""

import asyncio
import threading
from functools import partial

import pytest
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.types import Array, Boolean, Float64, Int16, Int32, Schema, String

from adflow.engine.state.shard import Shard
from adflow.engine.topology import Round, build_topology
from adflow.errors import UnavailableError
from adflow.runtime import commit
from adflow.runtime.fencing import writing
from adflow.runtime.inputs import ROUND_RECORDS
from adflow.runtime.kafka import patches, topics
from adflow.runtime.kafka.clients import connected, new_admin
from adflow.runtime.kafka.transactions import Transactions
from adflow.runtime.poll_loop import RoundSize
from adflow.runtime.tasks import run_in_thread
from tests.chaos.traps import rig_workers
from tests.runtime.clicks import NOW_MS, clicks, expect, status
from tests.support import own_kafka, until, until_equal


@pytest.mark.parametrize("per_second", [1, 30, 1200, 20_000])
def test_rounds_shrink_until_they_commit_and_grow_back(per_second):
    size, failures = RoundSize(), 0
    for _ in range(20):
        seconds = size.records / per_second
        if seconds > 30:
            size.failed(size.records, 30)
            failures += 1
        else:
            size.committed(size.records, seconds, more_waiting=True)
    assert failures <= 5
    assert per_second <= size.records <= per_second * 30
    small = size.records
    size.committed(0, 0.01, more_waiting=False)
    size.failed(size.records, 0.01)
    assert size.records == small
    for _ in range(17):
        size.committed(size.records, 0.1, more_waiting=True)
    assert size.records == ROUND_RECORDS


def test_rounds_that_are_slow_at_any_size_do_not_stay_tiny():
    size = RoundSize()
    for _ in range(10):
        size.failed(0, 30)
    assert size.records == 1
    for _ in range(20):
        size.committed(size.records, 6, more_waiting=True)
    assert size.records == 1000


async def test_a_rule_in_a_thread_ends_before_its_cancellation_does():
    may_end = threading.Event()
    task = asyncio.create_task(run_in_thread(may_end.wait))
    for _ in range(3):
        await asyncio.sleep(0.01)
        task.cancel()
    ended_early = task.done()
    may_end.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not ended_early


def set_limit(app, topic, max_bytes):
    resource = ConfigResource(ConfigResourceType.TOPIC, topic, {"max.message.bytes": str(max_bytes)})
    app.topics.admin(lambda admin: admin.alter_configs([resource]))
    until_equal(lambda: app.topics.admin(partial(topics._read_limit, topic=topic)), max_bytes)


async def commit_outputs(app, limits, values):
    """Commit one round that only emits, with a producer of its own as after a restart."""
    settings = app.settings()
    topology = build_topology(settings)
    round_ = Round(topology, {}, (), NOW_MS)
    round_.outputs = [(app.topic("enriched"), 0, [(None, value) for value in values])] if values else []
    async with connected(settings, new_admin(settings)) as admin, writing(topology, 0) as writer:
        await commit.Committer(settings, writer, admin, limits, {0: Shard(0, None)}, {}).commit(round_, ())
        return await Transactions(admin).describe(f"{app.id}-0")


async def test_a_limit_that_this_user_may_not_read_is_learned_from_refusals(click_app, monkeypatch):
    async def forbidden(admin, topic):
        return None

    app, limits, values = click_app(), topics.BatchLimits(), [b"%0100d" % n for n in range(1000)]
    app.topics.create(app.topic("enriched"), configs={"max.message.bytes": "40000"})
    monkeypatch.setattr(topics, "_read_limit", forbidden)
    for _ in range(2):
        with pytest.raises(UnavailableError, match=f"{app.topic('enriched')} refused a batch"):
            await commit_outputs(app, limits, values)
    await commit_outputs(app, limits, values)
    until_equal(lambda: app.topics.read(app.topic("enriched")), values)


async def test_an_idle_worker_keeps_its_transactional_id_in_use(click_app, monkeypatch):
    app = click_app()
    app.topics.create(f"{app.id}-archive")
    assert (await commit_outputs(app, None, [])).state == "Empty"
    monkeypatch.setattr(commit, "_KEEP_ALIVE_S", 1e-6)
    assert (await commit_outputs(app, None, [])).state == "CompleteCommit"


@pytest.mark.parametrize("resume", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_batches_respect_a_small_limit_and_a_record_over_it_pauses_only_its_job(click_app, resume):
    app = click_app(jobs="clicks,enrichment", partitions=1, join_wait=0)
    enriched = app.topic("enriched")
    app.topics.create(enriched, configs={"max.message.bytes": "8000"})
    app.send("measurement", [f"{number},-85,{NOW_MS}" for number in range(2000)])
    worker = app.worker()
    until_equal(lambda: len(app.topics.read(enriched)), 2000)
    assert status(worker)["restarts"] == 0

    set_limit(app, enriched, 100)
    app.send("measurement", [f"last,-85,{NOW_MS}"])
    until(lambda: f"too large for the topic {enriched}" in status(worker)["paused"].get("enrichment", ""))
    app.send("click", clicks(5))
    expect(worker, 5)
    assert (list(status(worker)["paused"]), status(worker)["restarts"]) == (["enrichment"], 1)
    if resume:
        set_limit(app, enriched, 8000)
        until_equal(lambda: len(app.topics.read(enriched)), 2001)


@pytest.mark.slow
def test_a_batch_that_outlasts_the_groups_timeout_commits(click_app):
    app = click_app(partitions=1)
    env = rig_workers(app)
    app.faust[-1] = "tests.runtime.slow_rule"
    worker = app.worker(env=env)
    member = (worker.datadir / "member").read_text()
    app.send("click", clicks(5))
    expect(worker, 5)
    [groups] = app.topics.admin(lambda admin: admin.describe_consumer_groups([app.id]))
    assert [each["member_id"] for each in groups.to_object()["groups"][0]["members"]] == [member]
    assert status(worker)["restarts"] == 0


def set_quota(app, bytes_per_second):
    text = String("utf-8")
    entity = ("entity", Array(("type", text), ("name", text)))
    changes = ("changes", Array(("key", text), ("value", Float64), ("remove", Boolean)))
    alter_client_quotas = patches.request_class(
        49,
        0,
        Schema(("entries", Array(entity, changes)), ("validate_only", Boolean)),
        Schema(("throttle_ms", Int32), ("entries", Array(("error", Int16), ("message", text), entity))),
    )
    entry = ([("client-id", app.id)], [("producer_byte_rate", bytes_per_second, False)])
    answer = app.topics.admin(lambda admin: patches.send_request(admin, alter_client_quotas([entry], False)))
    assert answer.entries[0][0] == 0


@pytest.mark.slow
def test_a_backlog_is_counted_under_a_quota(click_app, tmp_path):
    count = 200_000
    with own_kafka(tmp_path) as kafka:
        app = click_app(kafka=kafka.address, tidy=False)
        set_quota(app, 128 << 10)
        app.send_lines("click", [clicks(1, user=f"user{n}", ad=str(n % 50))[0] for n in range(count)])
        worker = app.worker()
        until_equal(lambda: worker.get("/api/ledger")["ledger"]["valid"], count, 600)
        expect(worker, count)
        worker.kill()
