"""Puts a file in a topic so that all of it but the warm-up becomes readable at one moment."""

import subprocess
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

from confluent_kafka import Producer

from benchmarks.harness.kafka import PARTITIONS, TIMEOUT_S, client_options
from benchmarks.inputs import WARM_UP_LINES

_DEAL_BYTES = 4096
_QUEUED_RECORDS = 50_000


class Backlog:
    """An open transaction holds back all that follows it from consumers of committed records.

    A file's lines always go to the same partitions, in the same order.
    """

    def __init__(self, address: str, topic: str, file: Path, warm_up_lines: int = WARM_UP_LINES) -> None:
        self._address = address
        self._topic = topic
        self._file = file
        self._is_hex = file.suffix == ".hex"
        self._warm_up_lines = warm_up_lines
        self._producer = Producer(
            client_options(address) | {"transactional.id": topic, "transaction.timeout.ms": 900_000}
        )

    def load(self) -> None:
        with self._file.open("rb") as lines, ExitStack() as stack:
            self._producer.init_transactions(TIMEOUT_S)
            self._send(list(islice(lines, self._warm_up_lines)))
            self.release()
            if self._is_hex:
                self._send(lines)
                return
            self._send(list(islice(lines, PARTITIONS)))
            senders = [stack.enter_context(self._kcat(partition)) for partition in range(PARTITIONS)]
            stack.callback(lambda: [sender.stdin.close() for sender in senders])
            for sender in cycle(senders):
                if not sender.stdin.write(lines.read(_DEAL_BYTES) + lines.readline()):
                    break
        if any(sender.returncode for sender in senders):
            raise RuntimeError("kcat could not send the input")

    def release(self) -> None:
        self._producer.commit_transaction(TIMEOUT_S)

    def _send(self, lines: Iterable[bytes]) -> None:
        self._producer.begin_transaction()
        for number, line in enumerate(lines):
            value = bytes.fromhex(line.decode()) if self._is_hex else line.rstrip(b"\n")
            self._producer.produce(self._topic, value, partition=number % PARTITIONS)
            if len(self._producer) >= _QUEUED_RECORDS:
                self._producer.flush(TIMEOUT_S)
        if self._producer.flush(TIMEOUT_S):
            raise RuntimeError("Kafka did not take the input")

    def _kcat(self, partition: int) -> subprocess.Popen[bytes]:
        options = ("enable.idempotence=true", "linger.ms=200", "batch.size=200000")
        command = ["kcat", "-P", "-b", self._address, "-t", self._topic, "-p", str(partition)]
        return subprocess.Popen([*command, *(f"-X{option}" for option in options)], stdin=subprocess.PIPE)
