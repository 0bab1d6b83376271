"""Faults of the input topics. No record may be counted twice or skipped, and the cause must be named."""

import asyncio
import time

from aiokafka import AIOKafkaConsumer, TopicPartition

from tests.chaos.traffic import CLICK_PARTITIONS, click_record
from tests.support.log_faults import create_again, cut_tail, open_transaction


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
        _wait_until_read(rig)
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
        _wait_until_read(rig)
        rig.kafka.kill()
        for node in rig.kafka.nodes:
            cut_tail(node, topic, partition, end)
        rig.kafka.start()
        _wait_for_warning(rig, f"lost the tail of {topic} partition {partition}, from offset {end} on")


def _end_offset(rig, topic, partition):
    async def ask():
        async with AIOKafkaConsumer(bootstrap_servers=rig.kafka.address) as consumer:
            [end] = (await consumer.end_offsets([TopicPartition(topic, partition)])).values()
            return end

    return asyncio.run(ask())


def _wait_until_read(rig):
    now_ms = time.time() * 1000
    rig.wait(lambda: all((rig.status(w)["caught_up_ms"] or 0) > now_ms for w in rig.workers), "the input")


def _wait_for_warning(rig, words):
    def is_shown():
        return any(
            words in text for worker in rig.workers for text in rig.status(worker)["warnings"].values()
        )

    rig.wait(is_shown, f"the warning {words!r}")


FAULTS = {
    "foreign-transaction": (foreign_transaction, 1),
    "topic-created-again": (topic_created_again, 1),
    "lost-tail": (lost_tail, 1),
}
