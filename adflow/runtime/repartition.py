"""The topic that carries messages between shards. A record's key is the stage, and its value the message."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import orjson
from aiokafka import TopicPartition

from adflow.engine.channel import Message, RepartitionRecord
from adflow.engine.frames import cut, pack_to_fit, unpack
from adflow.engine.state.shard import Shard
from adflow.engine.topology import POSITIONS
from adflow.errors import UnknownMessageError, UserError
from adflow.lazy import pl
from adflow.runtime.kafka.reader import Reader, wait_for_records
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.manifest import FORMAT_VERSION
from adflow.settings import Settings

_MAX_RECORD_BYTES = 900_000
# Most frames of so many rows fit into a record at the first try.
_FRAME_ROWS = 40_000
# These bound a round's memory, however much piled up while a worker was away.
_ROUND_BYTES = 6 << 20
_ROUND_ITEMS = 400_000
_RECORDS_AT_ONCE = 4
_CATCH_UP_WAIT_S = 0.5
SHUFFLE_KEY = "shuffle\tshuffle"


def encode_record(record: RepartitionRecord) -> Iterator[tuple[bytes, bytes]]:
    """A value is [the format, the kind, the day, the items] as JSON. A line feed and a frame may follow."""
    kind, day, items, frame = record.message
    key, value = record.stage.encode(), orjson.dumps([FORMAT_VERSION, kind, day, items])
    if frame is not None:
        for part in cut(frame, _FRAME_ROWS):
            yield from ((key, b"%b\n%b" % (value, packed)) for _, packed in pack_to_fit(part))
    elif len(value) <= _MAX_RECORD_BYTES or len(items) == 1:
        yield key, value
    else:
        size = max(1, len(items) // (len(value) // _MAX_RECORD_BYTES + 2))
        for first in range(0, len(items), size):
            yield from encode_record(record._replace(message=Message(kind, day, items[first : first + size])))


def decode_record(shard: int, key: Any, value: bytes | None, offset: int | None = None) -> RepartitionRecord:
    where = ("" if offset is None else f"offset {offset} of ") + f"shuffle partition {shard}"
    head, _, packed = (value or b"").partition(b"\n")
    try:
        version, *parts = orjson.loads(head)
        stage, frame = key.decode(), unpack(packed) if packed else None
    except (ValueError, TypeError, AttributeError, pl.exceptions.PolarsError):
        raise UnknownMessageError(f"an unreadable message at {where}") from None
    if version not in range(1, FORMAT_VERSION + 1) or len(parts) < 3:
        raise UnknownMessageError(f"a message of format {version!r:.20} at {where}")
    kind, day, items = parts[:3]
    return RepartitionRecord(stage, shard, Message(kind, day, items, frame))


class RepartitionConsumer:
    """The messages for this worker's shards."""

    def __init__(self, settings: Settings, reader: Reader, shards: Mapping[int, Shard]) -> None:
        self.reader = reader
        self._shards = shards
        self.partitions = [TopicPartition(topic_name(settings, "shuffle"), index) for index in shards]
        # A message may bypass Kafka only if it cannot overtake an earlier one that went through Kafka.
        # For each partition that still has such earlier messages to read, this is the offset where they end.
        self._ends: dict[TopicPartition, int] = {}

    async def open(self, ends: Mapping[TopicPartition, int]) -> None:
        self._ends = {partition: ends[partition] for partition in self.partitions}
        rows = {p: self._shards[p.partition].rows(POSITIONS).get(SHUFFLE_KEY, {}) for p in self.partitions}
        positions = {p: row.get(str(p.partition), 0) for p, row in rows.items()}
        for partition, start in (await self.reader.offsets(self.partitions, "start")).items():
            if positions[partition] < start:
                raise UserError(
                    f"Kafka has deleted messages of the topic {partition.topic} that were not yet read, so "
                    "counts would be wrong; set retention.ms=-1 and retention.bytes=-1 on it, then rebuild "
                    "with `adflow reset`"
                )
        self.reader.assign(positions)

    @property
    def direct(self) -> set[int]:
        """The shards whose messages need not cross Kafka."""
        return set(self._shards) - {partition.partition for partition in self._ends}

    async def take(self, share: float) -> list[RepartitionRecord]:
        """The messages for `share` of a full round. It waits briefly for those that bar the direct way."""
        messages = []
        size = items = 0
        deadline = time.monotonic() + _CATCH_UP_WAIT_S
        max_bytes = max(1, int(_ROUND_BYTES * share))
        while size < max_bytes and items <= _ROUND_ITEMS * share:
            taken = await self.reader.take(_RECORDS_AT_ONCE, max_bytes - size)
            for partition, records in taken.items():
                position = {str(partition.partition): self.reader.positions[partition]}
                self._shards[partition.partition].rows(POSITIONS).put(SHUFFLE_KEY, position)
                decoded = [decode_record(partition.partition, r.key, r.value, r.offset) for r in records]
                messages += decoded
                items += sum(record.message.size for record in decoded)
                size += sum(len(record.value) for record in records)
            self._ends = {p: end for p, end in self._ends.items() if self.reader.positions[p] < end}
            if not taken:
                if not self._ends or time.monotonic() > deadline:
                    break
                await wait_for_records([self.reader], deadline - time.monotonic())
        return messages

    def note_sent(self, ends: Mapping[TopicPartition, int]) -> None:
        self._ends = {partition: ends.get(partition, end) for partition, end in self._ends.items()}

    def hold_back(self, ends: Mapping[TopicPartition, int]) -> None:
        """For messages that were sent outside a round: no later one may take the direct way ahead of them."""
        self._ends |= {partition: end for partition, end in ends.items() if partition in self.partitions}
