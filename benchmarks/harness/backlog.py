"""Puts an input in a topic so that all of it but the warm-up becomes readable at one moment.

An input is encoded once, as Kafka's own record batches. Each run copies those to the broker as they are,
which takes a fraction of the time that a producer needs for the same records.
"""

import pickle
import socket
import struct
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from aiokafka.record.default_records import DefaultRecordBatchBuilder
from confluent_kafka import Producer

from benchmarks.harness.kafka import PARTITIONS, TIMEOUT_S, client_options

# The first records of an input, which an engine works through before the clock starts.
WARM_UP_LINES = 400

_BATCH_BYTES = 200_000
_PRODUCE_API, _PRODUCE_VERSION = 0, 3


def write_batches(file: Path, values: Iterable[bytes]) -> None:
    """The file holds the first values as a pickled list, and then a batch for each partition in turn."""
    rest, now_ms = iter(values), int(time.time() * 1000)
    head = list(islice(rest, WARM_UP_LINES + PARTITIONS))
    per_batch = _BATCH_BYTES * len(head) // sum(map(len, head))
    with file.open("wb") as output:
        pickle.dump(head, output)
        while some := list(islice(rest, per_batch * PARTITIONS)):
            for partition in range(min(PARTITIONS, len(some))):
                # Version 2, uncompressed, with no transaction and no producer's id.
                batch = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 5 * _BATCH_BYTES)
                for offset, value in enumerate(some[partition::PARTITIONS]):
                    batch.append(offset, now_ms, None, value, [])
                output.write(batch.build())


class Backlog:
    """An open transaction holds back all that follows it from consumers of committed records."""

    def __init__(self, address: str, topic: str, file: Path, warm_up_lines: int = WARM_UP_LINES) -> None:
        self._address = address
        self._topic = topic
        self._file = file
        self._warm_up_lines = warm_up_lines
        self._producer = Producer(
            client_options(address) | {"transactional.id": topic, "transaction.timeout.ms": 900_000}
        )

    def load(self) -> None:
        with self._file.open("rb") as file:
            head = pickle.load(file)
            self._producer.init_transactions(TIMEOUT_S)
            self._send(head[: self._warm_up_lines])
            self.release()
            self._send(head[self._warm_up_lines :])
            self._copy_batches(file)

    def release(self) -> None:
        self._producer.commit_transaction(TIMEOUT_S)

    def _send(self, values: list[bytes]) -> None:
        self._producer.begin_transaction()
        for number, value in enumerate(values):
            self._producer.produce(self._topic, value, partition=number % PARTITIONS)
        if self._producer.flush(TIMEOUT_S):
            raise RuntimeError("Kafka did not take the input")

    def _copy_batches(self, file: BinaryIO) -> None:
        """The benchmark's Kafka is one broker, which so leads every partition."""
        host, port = self._address.rsplit(":", 1)
        with socket.create_connection((host, int(port)), TIMEOUT_S) as link, link.makefile("rb") as answers:
            partition = 0
            # A batch starts with its offset and the length of the rest.
            while start := file.read(12):
                batch = start + file.read(int.from_bytes(start[8:]))
                link.sendall(self._produce_request(partition, batch))
                answer = answers.read(int.from_bytes(answers.read(4)))
                # The error code is followed by an offset, a time and a throttle.
                error, *_ = struct.unpack(">hqqi", answer[-22:])
                if error:
                    raise RuntimeError(f"Kafka refused a batch of the input, with error code {error}")
                partition = (partition + 1) % PARTITIONS

    def _produce_request(self, partition: int, batch: bytes) -> bytes:
        topic = self._topic.encode()
        # No client's id, no transaction's id, the leader's acknowledgement, one topic and one partition.
        head = struct.pack(">hhih", _PRODUCE_API, _PRODUCE_VERSION, 0, -1)
        head += struct.pack(">hhiih", -1, 1, TIMEOUT_S * 1000, 1, len(topic)) + topic
        head += struct.pack(">iii", 1, partition, len(batch))
        return (len(head) + len(batch)).to_bytes(4) + head + batch
