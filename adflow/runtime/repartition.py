"""The topic that carries letters between shards. A record's key is the stage, and its value the message."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import orjson
from aiokafka import TopicPartition

from adflow.engine.channel import Message, RepartitionRecord
from adflow.engine.state.shard import Shard
from adflow.engine.topology import POSITIONS
from adflow.errors import UnknownMessageError
from adflow.runtime.kafka.reader import Reader, wait_for_records
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.manifest import FORMAT_VERSION
from adflow.settings import Settings

_MAX_RECORD_BYTES = 900_000
# About 150,000 clicks, which bounds a round's memory however much piled up while a worker was away.
_ROUND_BYTES = 6 << 20
_RECORDS_AT_ONCE = 4
_CATCH_UP_WAIT_S = 0.5
_POSITION_KEY = "shuffle\tshuffle"


def encode_record(letter: RepartitionRecord) -> Iterator[tuple[bytes, bytes]]:
    kind, day, items = letter.message
    value = orjson.dumps([FORMAT_VERSION, kind, day, items])
    if len(value) <= _MAX_RECORD_BYTES or len(items) == 1:
        yield letter.stage.encode(), value
        return
    size = max(1, len(items) // (len(value) // _MAX_RECORD_BYTES + 2))
    for first in range(0, len(items), size):
        yield from encode_record(letter._replace(message=Message(kind, day, items[first : first + size])))


def _decode_letter(shard: int, record: Any) -> RepartitionRecord:
    where = f"offset {record.offset} of shuffle partition {shard}"
    try:
        version, *message = orjson.loads(record.value or b"")
        stage = record.key.decode()
    except (ValueError, TypeError, AttributeError):
        raise UnknownMessageError(f"an unreadable message at {where}") from None
    if version not in range(1, FORMAT_VERSION + 1) or len(message) != len(Message._fields):
        raise UnknownMessageError(f"a message of format {version!r:.20} at {where}")
    return RepartitionRecord(stage, shard, Message(*message))


class RepartitionConsumer:
    """The letters for this worker's shards."""

    def __init__(self, settings: Settings, reader: Reader, shards: Mapping[int, Shard]) -> None:
        self.reader = reader
        self._shards = shards
        self.partitions = [TopicPartition(topic_name(settings, "shuffle"), index) for index in shards]
        # A letter may skip Kafka only if it cannot overtake one that took that way. So for each shard that
        # still has such letters to read, this holds the offset where they end.
        self._ends: dict[TopicPartition, int] = {}

    def open(self, ends: Mapping[TopicPartition, int]) -> None:
        self._ends = {partition: ends[partition] for partition in self.partitions}
        rows = {p: self._shards[p.partition].rows(POSITIONS).get(_POSITION_KEY, {}) for p in self.partitions}
        self.reader.assign({p: row.get(str(p.partition), 0) for p, row in rows.items()})

    @property
    def direct(self) -> set[int]:
        """The shards whose letters need not cross Kafka."""
        return set(self._shards) - {partition.partition for partition in self._ends}

    async def take(self) -> list[RepartitionRecord]:
        """A round's worth at most. It waits a little only for letters that keep a shard from being direct."""
        letters = []
        size = 0
        deadline = time.monotonic() + _CATCH_UP_WAIT_S
        while size < _ROUND_BYTES:
            taken = await self.reader.take(_RECORDS_AT_ONCE)
            for partition, records in taken.items():
                position = {str(partition.partition): self.reader.positions[partition]}
                self._shards[partition.partition].rows(POSITIONS).put(_POSITION_KEY, position)
                letters += [_decode_letter(partition.partition, record) for record in records]
                size += sum(len(record.value) for record in records)
            self._ends = {p: end for p, end in self._ends.items() if self.reader.positions[p] < end}
            if not taken:
                if not self._ends or time.monotonic() > deadline:
                    break
                await wait_for_records([self.reader], deadline - time.monotonic())
        return letters

    def note_sent(self, ends: Mapping[TopicPartition, int]) -> None:
        self._ends = {partition: ends.get(partition, end) for partition, end in self._ends.items()}
