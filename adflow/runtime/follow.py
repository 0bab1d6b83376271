"""Follows the changes to a worker's tables, for the outputs."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack
from typing import Any, Literal, NamedTuple, Self

import orjson
from aiokafka import TopicPartition

from adflow.engine.table import Table
from adflow.runtime.lease import Lease
from adflow.runtime.reader import reading, wait_for_records
from adflow.runtime.topics import topic_name


class Update(NamedTuple):
    shard: int
    next_offset: int
    # The last value of each changed row; None if it was deleted.
    rows: dict[Table, dict[str, Any]]


class Follower:
    """Reads a log from the given offsets, or from its start if that is later.

    It gives only the rows of `tables`, if named. Without `tombstones` it gives a deleted row's last value.
    """

    def __init__(
        self,
        lease: Lease,
        log: Literal["results", "changelog"],
        offsets: Mapping[int, int],
        tables: Collection[Table] | None = None,
        tombstones: bool = True,
    ) -> None:
        self._tombstones = tombstones
        self._lease = lease
        self._log = log
        topic = topic_name(lease.settings, log)
        self._offsets = {TopicPartition(topic, shard): offset for shard, offset in offsets.items()}
        self._tables = {
            ord(t.code): t for t in (lease.topology.tables.values() if tables is None else tables)
        }
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            self._reader = await stack.enter_async_context(reading(self._lease.settings, fetch_mb=4))
            starts = await self._reader.offsets(self._offsets, "start")
            self._reader.assign({p: max(offset, starts[p]) for p, offset in self._offsets.items()})
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._stack.aclose()

    @property
    def behind(self) -> int:
        """The offsets that are committed and not yet read."""
        return sum(max(0, self._stored(p) - offset) for p, offset in self._reader.positions.items())

    async def read(self, max_rows: int, timeout_s: float) -> list[Update]:
        """Wait for changes, and give up to `max_rows`. The lease's views are at least as new by then."""
        await wait_for_records([self._reader], timeout_s)
        updates = []
        for partition, records in (await self._reader.take(max_rows)).items():
            # Kafka may serve a commit a moment before it answers the committer, which then writes RocksDB.
            while records and self._stored(partition) <= records[-1].offset:
                await asyncio.sleep(0.002)
            rows: dict[Table, dict[str, Any]] = {}
            kept = records if self._tombstones else [record for record in records if record.value is not None]
            for key, value in {record.key: record.value for record in kept}.items():
                if table := self._tables.get(key[0]):
                    rows.setdefault(table, {})[key[1:].decode()] = value and orjson.loads(value)
            updates.append(Update(partition.partition, self._reader.positions[partition], rows))
        return updates

    def _stored(self, partition: TopicPartition) -> int:
        return self._lease.checkpoints[partition.partition].offsets[self._log]
