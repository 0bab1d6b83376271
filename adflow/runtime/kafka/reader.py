"""Reads chosen partitions from chosen offsets, with no consumer group."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, Protocol, TypeVar

from aiokafka import TopicPartition, errors

from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import connected, new_consumer
from adflow.settings import Settings

_MIB = 1 << 20
MAX_TAKE_BYTES = 32 * _MIB
# A fetch stays compressed until its records are taken, so `take` adds up their size after this many at most.
_STEP_RECORDS = 256
# This is a little less than the time between two rounds under light load.
_BUSY_FETCH_MS = 65
_value = attrgetter("value")

# This is longer than a dead worker's transaction stays open.
_STALL_S = 90


class _Extendable(Protocol):
    def extend(self, records: Sequence[Any], /) -> None: ...


_Holder = TypeVar("_Holder", bound=_Extendable)


class Reader:
    """Sees committed records only. An offset that Kafka no longer has raises OffsetOutOfRangeError."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        # The next offset of each partition, past any transaction markers and aborted records.
        self.positions: dict[TopicPartition, int] = {}

    def assign(self, positions: Mapping[TopicPartition, int]) -> None:
        self.positions = {}
        self._consumer.assign(list(positions))
        self.seek(positions)

    def pause(self, positions: Mapping[TopicPartition, int]) -> None:
        """Go back to these offsets, and fetch nothing from their partitions until `resume`."""
        self.seek(positions)
        self._consumer.pause(*positions)

    def resume(self, partitions: Collection[TopicPartition]) -> None:
        self._consumer.resume(*partitions)

    def seek(self, positions: Mapping[TopicPartition, int]) -> None:
        self.positions |= positions
        for partition, offset in positions.items():
            self._consumer.seek(partition, offset)

    async def take(
        self, max_records: int = sys.maxsize, max_bytes: int = MAX_TAKE_BYTES
    ) -> dict[TopicPartition, list[Any]]:
        """The records that have been fetched, without waiting.

        It stops soon after the decompressed values reach `max_bytes`. Each line of a value counts towards
        `max_records`. A partition that moved only past transaction markers is listed with no records.
        """
        return await self.take_into(lambda partition: list[Any](), max_records, max_bytes)

    async def take_into(
        self, new: Callable[[TopicPartition], _Holder], max_records: int, max_bytes: int
    ) -> dict[TopicPartition, _Holder]:
        """As `take`. Each partition's records go, a few at a time, into what `new` gives for it."""
        if not self.positions:
            return {}
        fetched = {partition: new(partition) for partition in self.positions}
        step, has_records = 1, False
        while max_records > 0 and max_bytes > 0:
            try:
                more = await self._consumer.getmany(max_records=min(step, max_records))
            except (errors.OffsetOutOfRangeError, errors.TopicAuthorizationFailedError):
                if has_records:
                    break  # The records in hand must not be dropped. The next fetch meets the error again.
                raise
            if not more:
                break
            for partition, records in more.items():
                fetched[partition].extend(records)
            has_records = True
            values = b"".join(filter(None, map(_value, chain(*more.values()))))
            count = sum(map(len, more.values()))
            lines = max(count, values.count(b"\n"))
            max_records, max_bytes = max_records - lines, max_bytes - len(values)
            fitting = min(max_records * count // lines, max_bytes * count // (len(values) + 1))
            step = max(1, min(_STEP_RECORDS, fitting))
        taken = {}
        for partition, before in self.positions.items():
            self.positions[partition] = await self._consumer.position(partition)
            if self.positions[partition] != before:
                taken[partition] = fetched[partition]
        return taken

    def arrival(self) -> asyncio.Future[None]:
        """Done when `take` has something. Cancel it when you stop waiting."""
        return patches.fetch_waiter(self._consumer)

    def behind(self) -> int:
        """How many offsets were ready to be taken when Kafka last answered."""
        paused = self._consumer.paused()
        return sum(
            max(0, (self.stable_offset(partition) or 0) - offset)
            for partition, offset in self.positions.items()
            if partition not in paused
        )

    def short_of(self, ends: Mapping[TopicPartition, int]) -> int:
        """How many offsets are left to read before these."""
        return sum(max(0, end - self.positions[partition]) for partition, end in ends.items())

    def stable_offset(self, partition: TopicPartition) -> int | None:
        """Where the oldest open transaction began at the last fetch, or else where the partition ended."""
        offset: int | None = self._consumer.last_stable_offset(partition)
        return offset

    async def offsets(
        self, partitions: Collection[TopicPartition], at: Literal["start", "end"] | int
    ) -> dict[TopicPartition, int]:
        """Ask the brokers for each partition's first offset, its end, or its first offset from a time on."""
        if not partitions:
            return {}
        if at == "start":
            return dict(await self._consumer.beginning_offsets(list(partitions)))
        ends = dict(await self._consumer.end_offsets(list(partitions)))
        if at != "end":
            found = await self._consumer.offsets_for_times(dict.fromkeys(partitions, at))
            ends |= {partition: first.offset for partition, first in found.items() if first}
        return ends


@asynccontextmanager
async def reading(
    settings: Settings, fetch_mb: int = 8, gather_bytes: int = 1, **options: Any
) -> AsyncIterator[Reader]:
    """While records keep coming, a fetch waits briefly for `gather_bytes` of them."""
    consumer = new_consumer(
        settings,
        fetch_max_bytes=fetch_mb * _MIB,
        max_partition_fetch_bytes=fetch_mb * _MIB // 2,
        # Only an idle reader waits this long, since Kafka answers as soon as it has a record.
        fetch_max_wait_ms=1000,
        # aiokafka can miss the end of a fetch, and then sends the next one only after this time.
        consumer_timeout_ms=200,
        **options,
    )
    async with connected(settings, consumer):
        patches.use_raw_records(consumer)
        patches.time_fetches(consumer, _BUSY_FETCH_MS, gather_bytes)
        yield Reader(consumer)


async def wait_for_records(
    readers: Collection[Reader], timeout_s: float, stop: asyncio.Event | None = None
) -> None:
    waiters: list[asyncio.Future[Any]] = [reader.arrival() for reader in readers]
    if stop:
        waiters.append(asyncio.ensure_future(stop.wait()))
    try:
        await asyncio.wait(waiters, timeout=max(0, timeout_s), return_when=asyncio.FIRST_COMPLETED)
    finally:
        for waiter in waiters:
            waiter.cancel()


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
