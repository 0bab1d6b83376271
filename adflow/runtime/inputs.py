"""Reads the jobs' input topics. Partition p of a topic belongs to shard p modulo the number of shards."""

import logging
from collections.abc import Mapping
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.engine.job import Source
from adflow.engine.rejects import add_lost
from adflow.engine.round import Round
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import join_key
from adflow.engine.topology import FIRST_OFFSETS, POSITIONS, Topology
from adflow.formats.records import Layout
from adflow.formats.times import parse_time
from adflow.runtime.kafka.reader import MAX_TAKE_BYTES, Reader
from adflow.runtime.status import WorkerStatus
from adflow.runtime.warnings import RejectWatch

log = logging.getLogger(__name__)

# Large rounds spread the cost of a hot row over many clicks; this bounds their memory and their pauses.
ROUND_RECORDS = 100_000
ROUND_BYTES = MAX_TAKE_BYTES


class Inputs:
    """One reader's source stages, which all have different topics."""

    def __init__(
        self,
        topology: Topology,
        sources: Mapping[str, Source],
        reader: Reader,
        shards: Mapping[int, Shard],
        progress: WorkerStatus,
        admin: Any = None,
    ) -> None:
        self.reader = reader
        self.stage_of = {source.topic: stage for stage, source in sources.items()}
        # The partition count of each topic that is being read.
        self.topics: dict[str, int] = {}
        self._settings = topology.settings
        self._shards = shards
        self._layouts = {source.topic: Layout(source.schema, self._settings) for source in sources.values()}
        self._watches = {source.topic: RejectWatch(source, progress) for source in sources.values()}
        self._needs_time = {
            source.topic
            for source in sources.values()
            if any(field.kind == "time" and not field.required for field in source.schema.fields)
        }

    @property
    def partitions(self) -> set[TopicPartition]:
        return {
            TopicPartition(topic, number)
            for topic, count in self.topics.items()
            for number in range(count)
            if number % self._settings.partitions in self._shards
        }

    async def follow(self, readable: Mapping[str, int]) -> None:
        """`readable` gives the partition count for each source stage that is to read."""
        topics = {topic: readable[stage] for topic, stage in self.stage_of.items() if stage in readable}
        if topics != self.topics:
            self.topics = topics
            await self._open()

    async def _open(self) -> None:
        """Go to the stored positions. What this changes in the shards commits with the round."""
        self.reader.assign({})
        ours = sorted(self.partitions)
        starts, ends = await self.reader.offsets(ours, "start"), await self.reader.offsets(ours, "end")
        firsts = await self._start_from(ours, starts, ends)
        positions = {}
        for topic in self.topics:
            for index, shard in self._shards.items():
                stored = shard.rows(POSITIONS).get(self._key(topic))
                row = dict(stored or {})
                for partition in (p for p in ours if p.topic == topic and self._shard_of(p).index == index):
                    # A partition that was added later is read whole.
                    offset = firsts[partition] if stored is None else row.get(str(partition.partition))
                    positions[partition] = self._check(partition, offset, starts[partition], ends[partition])
                    row[str(partition.partition)] = positions[partition]
                if stored is None:
                    shard.rows(FIRST_OFFSETS).put(self._key(topic), row)
                if row != stored:
                    shard.rows(POSITIONS).put(self._key(topic), row)
        self.reader.assign(positions)

    async def feed(
        self, round_: Round, max_records: int = ROUND_RECORDS, max_bytes: int = ROUND_BYTES
    ) -> None:
        """Add what has been fetched to the round."""
        try:
            taken = await self.reader.take(max_records, max_bytes)
        except errors.OffsetOutOfRangeError:
            await self._open()
            return
        for partition, records in taken.items():
            rows = self._shard_of(partition).rows(POSITIONS)
            key = self._key(partition.topic)
            rows.put(key, rows.get(key) | {str(partition.partition): self.reader.positions[partition]})
            if records:
                self._parse(round_, partition, records)

    def _parse(self, round_: Round, partition: TopicPartition, records: list[Any]) -> None:
        topic = partition.topic
        span = range(records[0].offset, records[-1].offset + 1)
        chunk = self._layouts[topic].parse(
            topic,
            partition.partition,
            span if len(span) == len(records) else [record.offset for record in records],
            [record.value for record in records],
            round_.now_ms,
            [record.timestamp for record in records] if topic in self._needs_time else None,
        )
        self._watches[topic].see(chunk)
        round_.feed(self.stage_of[topic], self._shard_of(partition).index, chunk)

    async def _start_from(
        self, ours: list[TopicPartition], starts: dict[TopicPartition, int], ends: dict[TopicPartition, int]
    ) -> dict[TopicPartition, int]:
        start_from = self._settings.start_from
        if start_from in ("earliest", "latest"):
            return starts if start_from == "earliest" else ends
        return await self.reader.offsets(ours, max(0, parse_time(start_from, self._settings.zone)))

    def _check(self, partition: TopicPartition, offset: int | None, start: int, end: int) -> int:
        """Where to go on from, given the offsets that Kafka still has."""
        where = f"{partition.topic} partition {partition.partition}"
        if offset is None:
            return start
        if offset < start:
            log.warning("%d records of %s were deleted by Kafka before they were read", start - offset, where)
            add_lost(self._shard_of(partition), self.stage_of[partition.topic], start - offset)
            return start
        if offset > end:
            log.warning(
                "%s ends before offset %d, so it was made anew: reading it from its start", where, offset
            )
            # `verify` tells by this how many of the counted records Kafka no longer has.
            rows, key = self._shard_of(partition).rows(FIRST_OFFSETS), self._key(partition.topic)
            firsts, number = rows.get(key), str(partition.partition)
            rows.put(key, firsts | {number: firsts.get(number, 0) - offset})
            return start
        return offset

    def _key(self, topic: str) -> str:
        return join_key(self.stage_of[topic], topic)

    def _shard_of(self, partition: TopicPartition) -> Shard:
        return self._shards[partition.partition % self._settings.partitions]
