"""Reads the jobs' input topics from their stored positions, and feeds their records to a round.

Partition p of a topic belongs to shard p modulo the number of shards.
"""

import asyncio
import time
from collections.abc import Mapping
from typing import Any
from zoneinfo import ZoneInfo

from aiokafka import TopicPartition, errors

from adflow.engine.days.dates import DAY_MS
from adflow.engine.intake import next_replays, take_replays
from adflow.engine.job import Source
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import join_key
from adflow.engine.topology import POSITIONS, Round, Topology
from adflow.errors import UnavailableError
from adflow.formats.times import parse_time
from adflow.runtime.context import WorkerStatus
from adflow.runtime.decoding import Fetched, SourceDecoder
from adflow.runtime.kafka.reader import MAX_TAKE_BYTES, Reader
from adflow.runtime.kafka.topics import describe
from adflow.runtime.positions import LogComparison, StoredPosition, compare_logs

# Large rounds spread the cost of a hot row over many clicks. These limits bound their memory and duration.
ROUND_RECORDS = 100_000
ROUND_BYTES = MAX_TAKE_BYTES
# Fetched records are read in columns, so a round takes more of them than of replayed ones.
_FETCH_FACTOR = 2.5
_LEADER_WAIT_S = 15
# For this long, `status` says that a partition lost its tail or that its topic was created again.
_NOTICE_MS = 7 * DAY_MS


async def first_offsets(
    reader: Reader, partitions: list[TopicPartition], start: str, zone: ZoneInfo
) -> dict[TopicPartition, int]:
    """Where reading begins, for a value of ADFLOW_START_FROM."""
    if start in ("earliest", "latest"):
        return await reader.offsets(partitions, "start" if start == "earliest" else "end")
    return await reader.offsets(partitions, max(0, parse_time(start, zone)))


class Inputs:
    """The source stages that share one consumer. Each reads a different topic."""

    def __init__(
        self,
        topology: Topology,
        sources: Mapping[str, Source],
        reader: Reader,
        shards: Mapping[int, Shard],
        status: WorkerStatus,
        admin: Any,
    ) -> None:
        self.reader = reader
        self.stage_of = {source.topic: stage for stage, source in sources.items()}
        # The partition count of each topic that is being read.
        self.topics: dict[str, int] = {}
        self.settings = topology.settings
        self._shards = shards
        self._status = status
        self._admin = admin
        self._decoders = {
            source.topic: SourceDecoder(topology.job_of[stage], source, self.settings, status)
            for stage, source in sources.items()
        }
        self._stored: dict[TopicPartition, StoredPosition] = {}
        self._must_reopen = False

    @property
    def partitions(self) -> set[TopicPartition]:
        return {
            TopicPartition(topic, number)
            for topic, count in self.topics.items()
            for number in range(count)
            if number % self.settings.partitions in self._shards
        }

    async def follow(self, readable: Mapping[str, int]) -> None:
        """Read the topics of these source stages, which are given with their partition counts."""
        topics = {topic: readable[stage] for topic, stage in self.stage_of.items() if stage in readable}
        if topics != self.topics:
            self.topics = topics
            await self._open()
        self._show_notices()
        for decoder in self._decoders.values():
            decoder.show_warnings()

    async def feed(
        self, round_: Round, max_records: int = ROUND_RECORDS, max_bytes: int = ROUND_BYTES
    ) -> None:
        """Add what has been fetched to the round, up to about this many records and decompressed bytes."""
        if self._must_reopen:
            await self._reopen()
        for topic, decoder in self._decoders.items():
            if decoder.has_recovered():
                self.reader.resume([partition for partition in self._stored if partition.topic == topic])
            await self._feed_replays(round_, topic, max_records, max_bytes)
        before = dict(self.reader.positions)
        try:
            taken = await self.reader.take_into(
                self._new_fetched, int(max_records * _FETCH_FACTOR), max_bytes
            )
        except errors.OffsetOutOfRangeError:
            await self._reopen()
            return
        # The check comes after the fetch, so that no record is taken from a log that was replaced before it.
        intact = await self._check_logs({partition: self.reader.positions[partition] for partition in taken})
        self.reader.seek({partition: before[partition] for partition in taken.keys() - intact})
        for topic, decoder in self._decoders.items():
            fetched = {p: records for p, records in taken.items() if p.topic == topic and p in intact}
            if fetched and not await decoder.prepare_all(fetched.values()):
                self.reader.pause({partition: before[partition] for partition in fetched})
                continue
            for partition, records in fetched.items():
                stored = self._stored[partition]
                stored.move_to(self.reader.positions[partition])
                if records.values:
                    chunks = decoder.decode(
                        partition.partition, stored.log.generation, records, round_.now_ms
                    )
                    round_.feed(self.stage_of[topic], stored.shard.index, chunks)

    async def trusted_positions(self) -> dict[TopicPartition, int]:
        """How far each partition is read, but for those that wait for a schema or may have a new log."""
        positions = {p: stored.offset or 0 for p, stored in self._stored.items()}
        intact = await self._check_logs(positions)
        return {p: positions[p] for p in intact if not self._decoders[p.topic].is_waiting}

    async def whole_topics(self) -> list[str]:
        """The topics of which it knows every partition. One that has grown is opened again."""
        counts = await describe(self._admin, self.topics) if self.topics else {}
        whole = [topic for topic, count in self.topics.items() if counts.get(topic) == count]
        self._must_reopen |= len(whole) < len(self.topics)
        return whole

    def _new_fetched(self, partition: TopicPartition) -> Fetched:
        return Fetched(self._decoders[partition.topic].source)

    async def _check_logs(self, positions: Mapping[TopicPartition, int]) -> set[TopicPartition]:
        """The partitions whose logs are known to hold what was read before these positions."""
        found = await compare_logs(self._admin, {p: self._stored[p].identity for p in positions})
        intact = {partition for partition, log in found.items() if log.holds(positions[partition])}
        self._must_reopen |= intact != found.keys()
        return intact

    async def _feed_replays(self, round_: Round, topic: str, max_records: int, max_bytes: int) -> None:
        stage, decoder = self.stage_of[topic], self._decoders[topic]
        for index, shard in self._shards.items():
            replays = next_replays(shard, stage, max_records, max_bytes // len(self._shards))
            if replays and await decoder.prepare([replay.value for replay in replays]):
                round_.feed(stage, index, take_replays(shard, stage, replays, decoder.decoder, round_.now_ms))

    async def _reopen(self) -> None:
        # A topic that was created again may have another number of partitions.
        counts = await describe(self._admin, self.topics) if self.topics else {}
        self.topics = {topic: count for topic, count in counts.items() if isinstance(count, int)}
        await self._open()

    async def _open(self) -> None:
        """Go to the stored positions. What this changes in the shards commits with the round."""
        self.reader.assign({})
        self._stored, self._must_reopen = {}, False
        stored = {
            p: StoredPosition(self._shards[p.partition % self.settings.partitions], self.stage_of[p.topic], p)
            for p in sorted(self.partitions)
        }
        logs = await self._await_leaders(stored)
        starts = await self.reader.offsets(stored, "start")
        for topic in self.topics:
            key = join_key(self.stage_of[topic], topic)
            for shard in self._shards.values():
                if shard.rows(POSITIONS).get(key) is None:
                    shard.rows(POSITIONS).put(key, {})
                    new = [p for p in stored if p.topic == topic and stored[p].shard is shard]
                    firsts = await first_offsets(
                        self.reader, new, self.settings.start_from, self.settings.zone
                    )
                    for partition, offset in firsts.items():
                        stored[partition].begin_at(offset)
                        # The log may have grown to this offset since it was compared.
                        logs[partition] = LogComparison(logs[partition].current, shared_end=offset)
        ends = await self.reader.offsets(stored, "end")
        self.reader.assign({p: each.resume(logs[p], starts[p], ends[p]) for p, each in stored.items()})
        self._stored = stored
        self._show_notices()

    async def _await_leaders(
        self, stored: Mapping[TopicPartition, StoredPosition]
    ) -> dict[TopicPartition, LogComparison]:
        deadline = time.monotonic() + _LEADER_WAIT_S
        while True:
            logs = await compare_logs(self._admin, {p: each.identity for p, each in stored.items()})
            if len(logs) == len(stored):
                return logs
            if time.monotonic() > deadline:
                topic, number = min(stored.keys() - logs.keys())
                raise UnavailableError(f"{topic} partition {number} has no leader")
            await asyncio.sleep(0.1)

    def _show_notices(self) -> None:
        for (topic, number), stored in self._stored.items():
            is_recent = time.time() * 1000 - stored.log.notice_ms < _NOTICE_MS
            self._status.warn(
                f"{topic}: partition {number} replaced", stored.log.notice if is_recent else None
            )
