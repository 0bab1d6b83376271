"""Reads partitions up to given offsets."""

import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.runtime.kafka.reader import Reader, wait_for_records

_RECORDS_AT_ONCE = 20_000
# Longer than a dead worker's transaction stays open.
_STALL_S = 90


async def read_on(
    reader: Reader, ends: Mapping[TopicPartition, int]
) -> AsyncIterator[tuple[TopicPartition, list[Any]]]:
    """Runs of records, until the reader is at or past every end."""
    moved_at = time.monotonic()
    while any(reader.positions[partition] < end for partition, end in ends.items()):
        if time.monotonic() - moved_at > _STALL_S:
            raise errors.KafkaTimeoutError
        await wait_for_records([reader], 1)
        for partition, records in (await reader.take(_RECORDS_AT_ONCE)).items():
            yield partition, records
            moved_at = time.monotonic()
