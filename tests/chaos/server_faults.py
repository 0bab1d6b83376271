"""Faults of Kafka, its input topics, Redis and MySQL. The workers must ride them out by themselves."""

import asyncio
import signal
import time
from functools import partial

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.admin import AlterPartitionReassignmentsRequest

from adflow.runtime.kafka.patches import send_request
from adflow.runtime.kafka.transactions import Transactions
from tests.chaos.traffic import CLICK_PARTITIONS, click_record
from tests.chaos.traps import spring_trap
from tests.support.log_faults import create_again, cut_tail, open_transaction

_OUTAGE_S = 30
_OTHER = {"redis": "mysql", "mysql": "redis"}


def broker_outage(rig, kind):
    """Every broker is killed, and stays down for half a minute."""
    with rig.blow(kind):
        rig.kafka.kill()
        back_at = time.monotonic() + _OUTAGE_S
        for worker in rig.workers:
            rig.wait(lambda: worker.request("GET", "/readyz").status == 503, "/readyz to fail")  # noqa: B023
        time.sleep(max(0, back_at - time.monotonic()))
        for worker in rig.workers:
            assert [worker.request("GET", path).status for path in ("/healthz", "/readyz")] == [200, 503]
        rig.kafka.start()
    _wait_for_replicas(rig)


def broker_frozen(rig, kind):
    """No broker answers, and one worker is told to stop meanwhile."""
    worker = rig.victim()
    with rig.blow(kind):
        for node in rig.kafka.nodes:
            node.send_signal(signal.SIGSTOP)
        rig.stop(worker)
        for node in rig.kafka.nodes:
            node.send_signal(signal.SIGCONT)
        rig.launch(worker)
    _wait_for_replicas(rig)


def broker_restart(rig, kind):
    """The leader of a changelog partition gets SIGTERM, and starts again."""
    leader = _leader(rig)
    with rig.blow(kind):
        leader.restart()
    _wait_for_replicas(rig)


def leader_lost(rig, kind):
    """The leader of a changelog partition is killed. The results must flow again without it."""
    leader = _leader(rig)
    assert all(len(partition["isr"]) == 3 for partition in _partitions(rig, "-changelog"))
    with rig.blow(kind):
        leader.kill()
    leader.start()
    _wait_for_replicas(rig)


def dropped_marker(topic_kind, rig, kind):
    """A transaction ends while the only replica of one of its topics is down. Kafka 4.4 drops the marker.

    A lone broker is also the coordinator, so there it is killed while the worker commits.
    """
    worker = rig.victim()
    if len(rig.kafka.nodes) == 1:
        with rig.blow(kind):
            spring_trap(worker, "before-commit freeze")
            worker.signal(signal.SIGCONT)
            time.sleep(rig.random.random() / 100)
            rig.kafka.kill()
            rig.kafka.start()
        return
    topic, number = f"{rig.app.id}-{topic_kind}", rig.random.randint(1, 3)
    transactional_id = f"{rig.app.id}-{min(rig.status(worker)['shards'])}"

    def has_ended():
        return (
            rig.app.topics.admin(lambda admin: Transactions(admin).describe(transactional_id)).state
            != "Ongoing"
        )

    _set_min_in_sync(rig, topic, 1)
    _reassign(rig, topic, lambda _: [number])
    with rig.blow(kind):
        spring_trap(worker, "before-commit freeze")
        rig.kafka.nodes[number - 1].stop()
        worker.signal(signal.SIGCONT)
        rig.wait(has_ended, "the transaction to end")
        rig.kafka.start()
    _reassign(rig, topic, lambda partition: [(partition + step) % 3 + 1 for step in range(3)])
    _set_min_in_sync(rig, topic, 2)
    _wait_for_replicas(rig)


def foreign_transaction(rig, kind):
    """Another producer holds a click partition back, and then aborts clicks that must never be counted."""
    topic, partition = rig.app.topic("click"), rig.random.randrange(CLICK_PARTITIONS)
    aborted = [click_record(int(time.time() * 1000), "p,c", "aborted", 1)] * 5
    with rig.blow(kind), open_transaction(rig.app.topics, topic, aborted, partition):
        _wait_for_warning(rig, f"holds back {topic}")


def topic_created_again(rig, kind):
    """The search topic is deleted once it is read, and comes back with another number of partitions."""
    topic = rig.app.topic("search")
    with rig.blow(kind), rig.traffic.paused():
        rig.wait_until_read()
        create_again(rig.app.topics, topic, rig.random.choice([2, 4]))
        _wait_for_warning(rig, f"{topic} partition 0 was deleted and created again")


def lost_tail(rig, kind):
    """Every broker loses power, and with it a click partition's last records, which were already counted."""
    topic, partition = rig.app.topic("click"), rig.random.randrange(CLICK_PARTITIONS)
    # They come from a producer of their own, since the steady one could not go on after losing its records.
    lines = [click_record(int(time.time() * 1000), "p,c", f"tail-{len(rig.blows)}", 1)] * 60
    with rig.blow(kind), rig.traffic.paused():
        end = _end_offset(rig, topic, partition)
        rig.app.topics.send(topic, lines, partition)
        rig.traffic.sent["click"] += lines
        rig.wait_until_read()
        rig.kafka.kill()
        for node in rig.kafka.nodes:
            cut_tail(node, topic, partition, end)
        rig.kafka.start()
        _wait_for_warning(rig, f"lost the tail of {topic} partition {partition}, from offset {end} on")
    _wait_for_replicas(rig)


def output_down(name, rig, kind):
    """It is killed, and the other output must go on meanwhile."""
    server = getattr(rig, name)
    with rig.blow(kind):
        server.kill()
        rig.catch_up(_OTHER[name])
        server.start()


def output_frozen(name, rig, kind):
    """It keeps its connections, and answers none."""
    server = getattr(rig, name)
    with rig.blow(kind):
        server.send_signal(signal.SIGSTOP)
        for _ in range(2):
            rig.catch_up(_OTHER[name])
        server.send_signal(signal.SIGCONT)


def output_restarted(name, rig, kind):
    with rig.blow(kind):
        getattr(rig, name).restart()


def redis_emptied(rig, kind):
    with rig.blow(kind):
        assert rig.app.redis.pipeline().dbsize().flushall().execute()[0]


def redis_evicted(rig, kind):
    """Under an allkeys policy, the offsets outlive every other key, as they are read each second."""
    with rig.blow(kind):
        results = [key for key in rig.app.redis.scan_iter() if not key.endswith("adflow:places")]
        assert rig.app.redis.delete(*results)


def mysql_emptied(rig, kind):
    """The whole database is dropped."""
    with rig.blow(kind):
        rig.app.sql(f"DROP DATABASE {rig.app.id}")


def keep_one_replica(rig):
    """Leave every partition to the first broker alone. Replication takes most of a small round's CPU time."""
    for topic in rig.app.topics.names():
        _set_min_in_sync(rig, topic, 1)
        _reassign(rig, topic, lambda _: [1])
    rig.holders = rig.kafka.nodes[:1]
    rig.catch_up()


def _partitions(rig, suffix=""):
    """Of the topics whose name ends so."""
    topics = rig.app.topics.admin(lambda client: client.describe_topics())
    return [part for topic in topics if topic["topic"].endswith(suffix) for part in topic["partitions"]]


def _set_min_in_sync(rig, topic, count):
    async def alter(admin):
        [answer] = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
        entries = answer.to_object()["resources"][0]["config_entries"]
        # This request replaces all of the topic's own settings, which have the source 1.
        own = {
            entry["config_names"]: entry["config_value"] for entry in entries if entry["config_source"] == 1
        }
        own["min.insync.replicas"] = str(count)
        return await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, topic, own)])

    rig.wait(lambda: rig.app.topics.admin(alter), f"{topic} to be reconfigured")


def _reassign(rig, topic, replicas_of):
    def wanted():
        return {part["partition"]: replicas_of(part["partition"]) for part in _partitions(rig, topic)}

    def moved():
        parts = [(number, replicas, {}) for number, replicas in wanted().items()]
        request = AlterPartitionReassignmentsRequest(10_000, [(topic, parts, {})], {})
        rig.app.topics.admin(lambda admin: send_request(admin, request))
        return {part["partition"]: part["replicas"] for part in _partitions(rig, topic)} == wanted() and all(
            len(part["isr"]) == len(part["replicas"]) for part in _partitions(rig, topic)
        )

    rig.wait(moved, f"the replicas of {topic} to move")


def _leader(rig):
    leaders = sorted(partition["leader"] for partition in _partitions(rig, "-changelog"))
    return rig.kafka.nodes[rig.random.choice(leaders) - 1]


def _wait_for_replicas(rig):
    def in_sync():
        return all(len(partition["isr"]) == len(partition["replicas"]) for partition in _partitions(rig))

    rig.wait(in_sync, "the replicas to catch up")


def _end_offset(rig, topic, partition):
    async def ask():
        async with AIOKafkaConsumer(bootstrap_servers=rig.kafka.address) as consumer:
            [end] = (await consumer.end_offsets([TopicPartition(topic, partition)])).values()
            return end

    return asyncio.run(ask())


def _wait_for_warning(rig, words):
    def is_shown():
        return any(
            words in text for worker in rig.workers for text in rig.status(worker)["warnings"].values()
        )

    rig.wait(is_shown, f"the warning {words!r}")


FAULTS = {
    "broker-outage": broker_outage,
    "broker-frozen": broker_frozen,
    "broker-restart": broker_restart,
    "leader-lost": leader_lost,
    "dropped-marker": partial(dropped_marker, "changelog"),
    "dropped-shuffle-marker": partial(dropped_marker, "shuffle"),
    "foreign-transaction": foreign_transaction,
    "topic-created-again": topic_created_again,
    "lost-tail": lost_tail,
    "redis-down": partial(output_down, "redis"),
    "redis-frozen": partial(output_frozen, "redis"),
    "redis-restarted": partial(output_restarted, "redis"),
    "redis-emptied": redis_emptied,
    "redis-evicted": redis_evicted,
    "mysql-down": partial(output_down, "mysql"),
    "mysql-frozen": partial(output_frozen, "mysql"),
    "mysql-restarted": partial(output_restarted, "mysql"),
    "mysql-emptied": mysql_emptied,
}
