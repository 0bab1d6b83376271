"""Reads and decodes the jobs' input topics, and warns when their records look wrong.

Partition p of a topic belongs to shard p modulo the number of shards.
"""

import asyncio
import logging
import math
import time
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain
from typing import Any
from zoneinfo import ZoneInfo

from aiokafka import TopicPartition, errors

from adflow.engine.days.dates import DAY_MS
from adflow.engine.intake import TopicChunk, needs_timestamp, next_replays, take_replays
from adflow.engine.job import Source
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import join_key
from adflow.engine.topology import POSITIONS, Round, Topology
from adflow.errors import UnavailableError, UserError
from adflow.formats.decoder import Tombstones, decoder_for
from adflow.formats.rejects import mostly_rejected
from adflow.formats.schema import Chunk
from adflow.formats.times import parse_time
from adflow.formats.values import framing_of
from adflow.runtime.context import WorkerStatus
from adflow.runtime.kafka.reader import MAX_TAKE_BYTES, Reader
from adflow.runtime.kafka.topics import describe
from adflow.runtime.positions import LogComparison, StoredPosition, compare_logs
from adflow.settings import Settings

log = logging.getLogger(__name__)

# A round waits this long for a schema. After that the other jobs go on while it is fetched.
_SCHEMA_WAIT_S = 0.1
_RETRY_S = 1
_WINDOW_RECORDS = 20
_REPEAT_S = 600

# Values, and the keys of tombstones.
_Wanted = tuple[Sequence[bytes | None], Sequence[bytes]]

# Large rounds spread the cost of a hot row over many clicks. These limits bound their memory and duration.
ROUND_RECORDS = 100_000
ROUND_BYTES = MAX_TAKE_BYTES
# Fetched records are read in columns, so a round takes more of them than of replayed ones.
_FETCH_FACTOR = 2.5
_LEADER_WAIT_S = 15
# For this long, `status` says that a partition lost its tail or that its topic was created again.
_NOTICE_MS = 7 * DAY_MS


def framed_values(records: Iterable[Any]) -> list[bytes | None]:
    """The values of Kafka records. A schema id that is in a header moves to the front of its value.

    So a reject keeps the id, and can be replayed.
    """
    return [
        _framed(record.value, record.headers, "__value_schema_id")
        if record.headers and record.value is not None
        else record.value
        for record in records
    ]


def _framed(body: bytes, headers: Sequence[tuple[str, bytes | None]], name: str) -> bytes:
    frame = dict(headers).get(name)
    return frame + body if frame and framing_of(frame) else body


class Fetched:
    """One partition's records for a round, with only what its source needs of them."""

    def __init__(self, source: Source) -> None:
        # A range, until an offset is left out.
        self.offsets: range | array[int] = range(0)
        self.values: list[bytes | None] = []
        self.timestamps: list[int] = []
        # The keys of the tombstones, by offset.
        self.keys: dict[int, bytes] = {}
        self._needs_timestamp = needs_timestamp(source)
        self._takes_tombstones = source.takes_tombstones

    def extend(self, records: Sequence[Any], /) -> None:
        start, end = (self.offsets[0] if self.values else records[0].offset), records[-1].offset + 1
        if end - start == len(self.values) + len(records):
            self.offsets = range(start, end)
        else:
            if isinstance(self.offsets, range):
                self.offsets = array("q", self.offsets)
            self.offsets.fromlist([record.offset for record in records])
        self.values += framed_values(records)
        if self._needs_timestamp:
            self.timestamps += [record.timestamp for record in records]
        if self._takes_tombstones:
            for record in records:
                if record.value is None and record.key:
                    self.keys[record.offset] = _framed(record.key, record.headers, "__key_schema_id")


class SourceDecoder:
    def __init__(self, job: str, source: Source, settings: Settings, status: WorkerStatus) -> None:
        self.decoder = decoder_for(source.schema, settings)
        self._tombstones = Tombstones(self.decoder.layout, settings) if source.takes_tombstones else None
        self.source = source
        self._job = job
        self._topic = source.topic
        self._status = status
        self._rejects = _RejectWatch(source, status, settings.zone)
        # While the source waits: the fetch of schemas, which gives the cause if it fails, and what it is for.
        self._fetch: asyncio.Task[str | None] | None = None
        self._wanted: _Wanted = ((), ())
        self._cause: str | None = None
        status.forget(job, source.topic)

    @property
    def is_waiting(self) -> bool:
        return self._fetch is not None

    async def prepare(self, values: Sequence[bytes | None], keys: Sequence[bytes] = ()) -> bool:
        """Whether the values can be decoded now. If not, offer them again once `has_recovered` says so."""
        if self._fetch:
            return False
        fetch = asyncio.create_task(self._fetch_schemas(values, keys))
        await asyncio.wait([fetch], timeout=_SCHEMA_WAIT_S)
        if fetch.done() and not fetch.result():
            return True
        self._fetch, self._wanted = fetch, (values, keys)
        return False

    async def prepare_all(self, fetched: Collection[Fetched]) -> bool:
        """As `prepare`, for all of a round's records. A later call could push their schemas out."""
        if not self.decoder.needs_schemas:
            return True
        values = list(chain.from_iterable(each.values for each in fetched))
        return await self.prepare(values, [key for each in fetched for key in each.keys.values()])

    def has_recovered(self) -> bool:
        """Whether a wait for schemas has just ended. Call it in every round, as it retries a failed fetch."""
        if not (self._fetch and self._fetch.done()):
            return False
        if cause := self._fetch.result():
            if cause != self._cause:
                log.warning("The %s job is paused and waits: %s", self._job, cause)
            self._status.paused[self._job] = self._cause = cause
            self._fetch = asyncio.create_task(self._fetch_schemas(*self._wanted, _RETRY_S))
            return False
        if self._cause and self._status.paused.get(self._job) == self._cause:
            del self._status.paused[self._job]
            log.info("The %s job goes on", self._job)
        self._fetch, self._wanted, self._cause = None, ((), ()), None
        return True

    async def _fetch_schemas(
        self, values: Sequence[bytes | None], keys: Sequence[bytes], delay_s: float = 0
    ) -> str | None:
        if delay_s:
            await asyncio.sleep(delay_s)
        try:
            await self.decoder.prepare(values)
            if self._tombstones:
                await self._tombstones.prepare(keys)
        except UserError as error:
            return str(error)
        return None

    def decode(self, partition: int, generation: int, fetched: Fetched, now_ms: int) -> Iterator[Chunk]:
        """Lazy, so that it runs in the agent's thread, and only one partition's frame exists at a time."""
        offsets, timestamps = fetched.offsets, fetched.timestamps
        # The values are taken out, so that they are freed with the chunk.
        values, fetched.values = fetched.values, []
        chunk = self.decoder.decode(self._topic, partition, offsets, values, now_ms, timestamps)
        if self._tombstones and fetched.keys:
            self._tombstones.add_to(chunk, fetched.keys)
        self._rejects.see(chunk)
        by_offset = dict(zip(offsets, timestamps, strict=True)) if timestamps else {}
        yield TopicChunk(**vars(chunk), generation=generation, timestamps=by_offset)

    def show_warnings(self) -> None:
        sentences = " ".join(self.decoder.layout.warnings())
        self._status.warn(f"{self._topic}: layout", sentences and f"{self._topic}: {sentences}")


class _RejectWatch:
    """Warns while most of the latest records are rejected. Its count covers the whole of that time."""

    def __init__(self, source: Source, status: WorkerStatus, zone: ZoneInfo) -> None:
        self._source = source
        self._status = status
        self._zone = zone
        self._logged_at = -math.inf
        self._start_over()

    def _start_over(self) -> None:
        self._read = self._rejected = 0
        # The same two figures when they were last judged. What came after decides whether the warning stays.
        self._judged = (0, 0)
        self._since_s = 0.0
        self._first: tuple[bytes | None, str, str] | None = None

    def see(self, chunk: Chunk) -> None:
        self._since_s = self._since_s or time.time()
        self._read += len(chunk.values) - chunk.skipped
        self._rejected += len(chunk.rejects)
        if chunk.rejects and not self._first:
            index, reason, _ = chunk.rejects[0]
            # The log and the status must hold nothing of the record itself.
            place = f"partition {chunk.partition}, offset {chunk.offsets[index]}"
            self._first = (None, reason, f"{reason} at {place}, which `adflow rejects` shows")
        read, rejected = self._read - self._judged[0], self._rejected - self._judged[1]
        if read >= _WINDOW_RECORDS:
            self._judged = (self._read, self._rejected)
            if rejected * 2 <= read:
                self._start_over()
                self._status.warnings.pop(self._source.topic, None)
        if self._first and self._judged[0]:
            self._warn(self._first)

    def _warn(self, first: tuple[bytes | None, str, str]) -> None:
        since = datetime.fromtimestamp(self._since_s, self._zone)
        window = f"WHAT A WORKER READ FROM {self._source.topic} SINCE {since:%Y-%m-%d %H:%M:%S}"
        warning = mostly_rejected(self._source.schema, window, self._read, self._rejected, first)
        if not warning:
            self._status.warnings.pop(self._source.topic, None)
            return
        self._status.warnings[self._source.topic] = warning
        if time.monotonic() - self._logged_at > _REPEAT_S:
            self._logged_at = time.monotonic()
            log.warning("%s", warning)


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
