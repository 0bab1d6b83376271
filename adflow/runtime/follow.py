"""The one loop that reads partitions up to given end offsets."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.runtime.kafka.reader import Reader, wait_for_records

# This is longer than a dead worker's transaction stays open.
_STALL_S = 90


async def read_on(
    reader: Reader, ends: Mapping[TopicPartition, int], max_records: int = 20_000, stall_s: float = _STALL_S
) -> AsyncIterator[tuple[TopicPartition, list[Any]]]:
    """Yield runs of records until the reader is at or past every end. A run may be empty, or pass its end.

    Raises KafkaTimeoutError if no partition that is short of its end has moved for `stall_s`.
    """
    moved_at = time.monotonic()
    while unfinished := {partition for partition, end in ends.items() if reader.positions[partition] < end}:
        if time.monotonic() - moved_at > stall_s:
            raise errors.KafkaTimeoutError
        await wait_for_records([reader], 1)
        taken = await reader.take(max_records)
        for partition, records in taken.items():
            yield partition, records
        if unfinished & taken.keys():
            moved_at = time.monotonic()


async def read_range(
    reader: Reader,
    starts: Mapping[TopicPartition, int],
    ends: Mapping[TopicPartition, int],
    max_records: int = 20_000,
    stall_s: float = _STALL_S,
) -> AsyncGenerator[tuple[TopicPartition, list[Any]]]:
    """Assign the reader, and yield exactly the committed records from each start up to its end."""
    reader.assign({partition: start for partition, start in starts.items() if start < ends[partition]})
    wanted = {partition: ends[partition] for partition in reader.positions}
    async for partition, records in read_on(reader, wanted, max_records, stall_s):
        yield partition, [record for record in records if record.offset < ends[partition]]
