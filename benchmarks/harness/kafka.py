"""Kafka through librdkafka, which takes little CPU from the engine that is measured."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from confluent_kafka import Consumer, IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from tests.support.topics import Topics

PARTITIONS = 4
TIMEOUT_S = 60

# By topic and partition.
Offsets = dict[tuple[str, int], int]


def client_options(address: str) -> dict[str, object]:
    """Errors only: a new broker and a deleted topic both cause warnings that mean nothing here."""
    return {"bootstrap.servers": address, "log_level": 3}


class Admin:
    def __init__(self, address: str) -> None:
        self._client = AdminClient(client_options(address))

    def committed_ends(self, topics: Iterable[str]) -> Offsets:
        """How far a `read_committed` consumer can read."""
        asked = {TopicPartition(t, p): OffsetSpec.latest() for t in topics for p in range(PARTITIONS)}
        answers = self._client.list_offsets(asked, isolation_level=IsolationLevel.READ_COMMITTED)
        return {(at.topic, at.partition): answer.result(TIMEOUT_S).offset for at, answer in answers.items()}


def create_topics(address: str, topics: list[str]) -> None:
    """Create those that are missing, and wait until all can be used."""
    for topic in topics:
        # A cached batch bears the time of its making, by which Kafka would soon delete it.
        Topics(address).create(topic, PARTITIONS, {"message.timestamp.type": "LogAppendTime"})
    deadline_s = time.monotonic() + TIMEOUT_S
    while True:
        try:
            # A new client each time, since one that has found a topic missing does not look again soon.
            Admin(address).committed_ends(topics)
        except KafkaException:
            if time.monotonic() > deadline_s:
                raise
            time.sleep(0.05)
        else:
            return


class Tail:
    """Reads committed records from the given offsets on. Close it."""

    def __init__(self, address: str, offsets: Offsets) -> None:
        self._consumer = Consumer(
            client_options(address)
            | {
                "group.id": "benchmark",
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "isolation.level": "read_committed",
                "fetch.wait.max.ms": 100,
                "fetch.queue.backoff.ms": 10,
            }
        )
        self._unfinished = set(offsets)
        self._consumer.assign([TopicPartition(*partition, offset) for partition, offset in offsets.items()])

    def poll(self, wait_s: float = 0) -> Iterator[Any]:
        for record in self._consumer.consume(10_000, wait_s):
            if not record.error():
                yield record
            elif record.error().code() == KafkaError._PARTITION_EOF:
                self._unfinished.discard((record.topic(), record.partition()))
            else:
                raise KafkaException(record.error())

    def to_end(self) -> Iterator[Any]:
        """Until every partition's end has been reached once."""
        while self._unfinished:
            yield from self.poll(0.02)

    def close(self) -> None:
        self._consumer.close()
