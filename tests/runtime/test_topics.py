"""Internal topics that would lose state, and clusters that refuse some settings."""

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from adflow.errors import UserError
from adflow.runtime.kafka.clients import connected, new_admin
from adflow.runtime.kafka.topics import (
    check_log_starts,
    create_topic,
    ensure_internal_topics,
    ensure_topic,
    needed_fix,
    topic_configs,
)
from adflow.settings import Settings
from tests.runtime.clicks import clicks, expect
from tests.support.servers import own_kafka


@pytest.fixture
def app(click_app):
    return click_app(partitions=1)


async def test_topics_with_kafkas_defaults_are_refused_with_the_settings_to_use(app):
    for kind in ("settings", "shuffle", "changelog", "rejects"):
        app.topics.create(f"{app.id}-{kind}")
    async with connected(app.settings(), new_admin(app.settings())) as admin:
        with pytest.raises(UserError) as refusal:
            await ensure_internal_topics(admin, app.settings())
    assert set(str(refusal.value).split("; ")[1:]) == {
        f"on {app.id}-settings set retention.ms=-1",
        f"on {app.id}-shuffle set retention.ms=-1",
        f"on {app.id}-changelog set cleanup.policy=compact",
    }


@pytest.mark.parametrize(
    ("kind", "config", "fix"),
    [
        ("results", {"delete.retention.ms": "1000"}, "delete.retention.ms=86400000"),
        ("results", {"cleanup.policy": "compact,delete", "retention.ms": "9"}, "cleanup.policy=compact"),
        ("results", {"cleanup.policy": "compact,delete", "retention.ms": "-1", "retention.bytes": "-1"}, ""),
        ("shuffle", {"cleanup.policy": "compact"}, "cleanup.policy=delete"),
        ("shuffle", {"retention.bytes": "1000000"}, "retention.bytes=-1"),
        ("rejects", {"max.message.bytes": "262144"}, "max.message.bytes=1048576"),
    ],
)
def test_each_unsafe_setting_is_named(kind, config, fix):
    assert needed_fix(Settings(_env_file=None), f"adflow-{kind}", config) == fix


async def test_a_topic_whose_settings_are_refused_lacks_only_those(app):
    settings, name = app.settings(), f"{app.id}-changelog"
    async with connected(settings, new_admin(settings)) as admin:
        with pytest.raises(UserError, match=r"by hand with 3 partition\(s\) and cleanup.policy=unknown"):
            await create_topic(admin, settings, name, 3, {"cleanup.policy": "unknown"}, validate_only=True)
        taken = {"cleanup.policy": "compact", "max.compaction.lag.ms": "86400000"}
        assert (
            await ensure_topic(admin, settings, name, 3, {"segment.ms": 0, **taken, "segment.bytes": 1}) == 3
        )
        assert (await topic_configs(admin, [name]))[name].items() >= taken.items()


@pytest.mark.slow
def test_a_broker_that_is_down_costs_no_replica(click_app, tmp_path):
    def replicas():
        topics = [topic for topic in app.topics.names() if topic.startswith(app.id)]
        described = app.topics.admin(lambda admin: admin.describe_topics(topics))
        return {len(partition["replicas"]) for topic in described for partition in topic["partitions"]}

    with own_kafka(tmp_path, nodes=3) as kafka:
        # Kafka makes its own topics only while all three are up.
        assert click_app(kafka=kafka.address, partitions=1, tidy=False).worker().stop() == 0
        kafka.nodes[2].stop()
        app = click_app(kafka=kafka.address, partitions=1, tidy=False)
        assert app.worker().stop() == 0
        assert replicas() == {3}
        app.run("repartition", 2, replication=1)
        assert replicas() == {3}


async def test_a_log_without_its_head_is_refused(app):
    log = f"{app.id}-changelog"
    for topic in (log, f"{app.id}-results"):
        app.topics.create(topic)
    app.topics.send(log, ["a", "b", "c"])
    await check_log_starts(app.settings(), [0])
    app.topics.admin(lambda admin: admin.delete_records({TopicPartition(log, 0): RecordsToDelete(2)}))
    with pytest.raises(UserError, match=f"first 2 offsets of partition 0 of {log}"):
        await check_log_starts(app.settings(), [0])


@pytest.mark.slow
def test_a_log_without_its_head_is_refused_by_the_worker_and_by_check(app):
    # Kafka refuses to trim a topic that is only compacted.
    never_expires = {"cleanup.policy": "compact,delete", "retention.ms": "-1"}
    app.topics.create(f"{app.id}-results", 1, never_expires)
    app.send("click", clicks(101))
    worker = app.worker()
    expect(worker, 0, invalid=101)
    assert worker.stop() == 0
    app.topics.admin(
        lambda admin: admin.delete_records({TopicPartition(f"{app.id}-results", 0): RecordsToDelete(1)})
    )

    worker.start(wait=False)
    assert "deleted the first 1 offsets" in app.run("check", "--json", check=False).stdout
    assert worker.wait() == 1
    assert f"first 1 offsets of partition 0 of {app.id}-results" in worker.log.splitlines()[-1]
    app.run("reset", "--yes", "--datadir", worker.datadir)
    expect(worker.start(), 0, invalid=101)
