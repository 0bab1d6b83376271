"""Ways in which an input topic's log goes wrong."""

import asyncio
import struct
from contextlib import contextmanager

from aiokafka import AIOKafkaProducer

from tests.support.waiting import until


@contextmanager
def open_transaction(topics, topic, values, partition=0):
    """Another producer writes the values in a transaction, which is aborted when the block ends."""

    async def begin():
        producer = AIOKafkaProducer(
            bootstrap_servers=topics.address,
            transactional_id=f"foreign-{topic}",
            transaction_timeout_ms=600_000,
        )
        await producer.start()
        await producer.begin_transaction()
        for value in values:
            await producer.send_and_wait(topic, value.encode(), partition=partition)
        return producer

    with asyncio.Runner() as runner:
        producer = runner.run(begin())
        try:
            yield
        finally:
            runner.run(producer.abort_transaction())
            runner.run(producer.stop())


def create_again(topics, topic, partitions):
    topics.delete([topic])
    until(lambda: topics.create(topic, partitions) or topic in topics.names())


def cut_tail(node, topic, partition, offset):
    """On a stopped broker, drop a partition's batches from this offset on, as a power cut may."""
    folder = node.folder / "log" / f"{topic}-{partition}"
    segment = max(folder.glob("*.log"))
    data, at = segment.read_bytes(), 0
    while at < len(data):
        base_offset, length = struct.unpack_from(">qi", data, at)
        if base_offset >= offset:
            break
        at += 12 + length
    assert at < len(data), "there is nothing to cut"
    segment.write_bytes(data[:at])
