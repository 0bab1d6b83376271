"""The order of a commit: everything that a round made goes to Kafka in one transaction, then to RocksDB.

Archived values stay in their topic, which no worker restores, and are read back from there one at a time.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.memory_records import MemoryRecords

from adflow.engine.state.shard import Changes, Shard, joined
from adflow.engine.topology import Round
from adflow.errors import UnavailableError
from adflow.runtime.fencing import Writer
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S
from adflow.runtime.kafka.patches import Records, build_batches
from adflow.runtime.kafka.topics import BatchLimits, topic_name
from adflow.runtime.kafka.transactions import retrying
from adflow.runtime.repartition import encode_record
from adflow.runtime.state_directory import Checkpoint
from adflow.runtime.tasks import explain
from adflow.settings import Settings

_COMMIT_TIMEOUT_S = 30
# Kafka also forgets a transactional id after a week without a transaction, by default.
_KEEP_ALIVE_S = 3600

CommitListener = Callable[[int, list[Changes]], None]

# An offset is stored only once its record is committed, so no transaction needs to be waited for.
_READ_UNCOMMITTED = 0
# A new leader serves the last committed records only after its followers have caught up.
_NEW_LEADER_WAIT_MS = 2000


async def send_records(
    writer: Writer,
    limits: BatchLimits,
    admin: Any,
    partition: TopicPartition,
    records: Records,
    compress: bool,
) -> range:
    """Returns the offsets from the first record to the last, once Kafka has taken them all.

    aiokafka would commit even if the broker refused a record, so await this before the commit.
    """
    batches = build_batches(records, await limits.limit(admin, partition.topic), compress)
    sent = [
        await writer.client.send_batch(batch, partition.topic, partition=partition.partition)
        for batch in batches
    ]
    answers = await asyncio.gather(*sent, return_exceptions=True)
    for batch, answer in zip(batches, answers, strict=True):
        if isinstance(answer, errors.MessageSizeTooLargeError):
            raise limits.refused(partition.topic, batch.size(), batch.record_count())
        if isinstance(answer, BaseException):
            raise answer
    first, last = sent[0].result().offset, sent[-1].result().offset
    if min(first, last) < 0:
        raise errors.KafkaError(f"Kafka gave no offset for a repeated write to {partition.topic}")
    return range(first, last + batches[-1].record_count())


def _with_offsets(tables: list[Changes], span: range) -> tuple[list[Changes], list[Records]]:
    """A shard's changes as it stores them, now that the archive has taken its values at these offsets.

    Also gives the records that this adds to the changelog.
    """
    located, first = [], span.start
    for change in (change for change in tables if change.table.is_archived):
        located.append(change.offsets(first))
        first += len(change.keys)
    if first != span.stop:
        raise errors.KafkaError("another producer has written to the archive topic")
    stored = [change for change in tables if not change.table.is_archived]
    return stored + located, [zip(change.keys, change.values, strict=True) for change in located]


class Committer:
    """After a failure the outcome is unknown. Drop the shards' memory and restore from Kafka, which knows."""

    def __init__(
        self,
        settings: Settings,
        writer: Writer,
        admin: Any,
        limits: BatchLimits,
        shards: Mapping[int, Shard],
        checkpoints: Mapping[int, Checkpoint],
    ) -> None:
        self._settings = settings
        self._writer = writer
        self._admin = admin
        self._limits = limits
        self._shards = shards
        self._checkpoints = checkpoints
        self._hour = time.time() // _KEEP_ALIVE_S

    async def commit(self, round_: Round, listeners: Iterable[CommitListener]) -> dict[TopicPartition, int]:
        """Returns the offset after the last record written, for each partition."""
        changes = {index: shard.take_changes() for index, shard in self._shards.items()}
        records: defaultdict[TopicPartition, list[Records]] = defaultdict(list)
        for index, tables in changes.items():
            for table, keys, values in tables:
                records[self._partition(table.log, index)].append(zip(keys, values, strict=True))
        for record in round_.outbox:
            records[self._partition("shuffle", record.shard)].append(encode_record(record))
        # Only adflow's own logs are compressed, since a user's consumer may lack the codec.
        compressed = {*records, *(self._partition("changelog", index) for index in changes)}
        async with asyncio.timeout(_COMMIT_TIMEOUT_S):
            for topic, index, output in round_.outputs:
                partitions = await self._writer.client.partitions_for(topic)
                records[TopicPartition(topic, index % len(partitions))].append(output)
            await self._keep_alive()
            if not records:
                await self._writer.confirm()
                return {}
            # Each limit is read once, and not by every partition's send at the same time.
            for topic in {partition.topic for partition in records}:
                await self._limits.limit(self._admin, topic)
            # There is no abort on failure, because the fencing at the next rebalance does that.
            await self._writer.begin()
            # The archive goes first, since the changelog is told at which offsets its values lie.
            archive = topic_name(self._settings, "archive")
            written = await self._send(
                {p: records.pop(p) for p in list(records) if p.topic == archive}, compressed
            )
            for (_, index), span in written.items():
                changes[index], located = _with_offsets(changes[index], span)
                records[self._partition("changelog", index)] += located
            written |= await self._send(records, compressed)
            await self._writer.commit(written)
        ends = {partition: span.stop for partition, span in written.items()}
        for index, tables in changes.items():
            if tables:
                self._store(index, tables, ends, round_.now_ms)
                for listener in listeners:
                    listener(index, tables)
        return ends

    async def _keep_alive(self) -> None:
        """Kafka never compacts a log's newest segment, and begins another only when it is written to.

        So each hour an empty transaction leaves a marker in the archive, whose old values must go.
        """
        if (hour := time.time() // _KEEP_ALIVE_S) != self._hour:
            await self._writer.keep_alive(*(self._partition("archive", index) for index in self._shards))
            self._hour = hour

    async def _send(
        self, records: Mapping[TopicPartition, list[Records]], compressed: set[TopicPartition]
    ) -> dict[TopicPartition, range]:
        send = partial(send_records, self._writer, self._limits, self._admin)
        spans = await asyncio.gather(
            *(send(p, chain(*parts), p in compressed) for p, parts in records.items())
        )
        return dict(zip(records, spans, strict=True))

    def _store(
        self, index: int, tables: list[Changes], ends: Mapping[TopicPartition, int], now_ms: int
    ) -> None:
        checkpoint = self._checkpoints[index]
        checkpoint.time_ms = now_ms
        for kind, offset in checkpoint.offsets.items():
            checkpoint.offsets[kind] = ends.get(self._partition(kind, index), offset)
        checkpoint.write(self._shards[index].store, *joined(tables))

    def _partition(self, kind: str, shard: int) -> TopicPartition:
        return TopicPartition(topic_name(self._settings, kind), shard)


async def fetch_archived(settings: Settings, admin: Any, shard: int, key: bytes, offset: int) -> bytes | None:
    """None if Kafka has no value of that key at the offset. Raises UnavailableError if it cannot tell."""
    topic = topic_name(settings, "archive")
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_S):
            batches = MemoryRecords(await retrying(lambda: _fetch(admin, topic, shard, offset)))
    except (errors.KafkaError, TimeoutError) as error:
        raise UnavailableError(f"cannot read partition {shard} of {topic}: {explain(error)}") from None
    if batches.has_next():
        batch = batches.next_batch()
        if not batch.validate_crc():
            raise UnavailableError(f"offset {offset} of partition {shard} of {topic} arrived damaged")
        for record in batch:
            if (record.offset, record.key) == (offset, key):
                value: bytes | None = record.value
                return value
    return None


async def _fetch(admin: Any, topic: str, shard: int, offset: int) -> bytes:
    """The batch that holds the offset, or the next one. Kafka sends one whole batch however few bytes fit."""
    [described] = await patches.topic_metadata(admin, [topic])
    if (error := errors.for_code(described["error_code"])) is errors.UnknownTopicOrPartitionError:
        raise UnavailableError(f"the topic {topic}, which holds the clicks of final days, is missing")
    if error is not errors.NoError:
        raise error(topic)
    leader = next((each["leader"] for each in described["partitions"] if each["partition"] == shard), -1)
    if leader == -1:
        raise errors.LeaderNotAvailableError
    request = FetchRequest(_NEW_LEADER_WAIT_MS, 1, 1, _READ_UNCOMMITTED, [(topic, [(shard, offset, 1)])])
    [(_, [(_, code, *_, batches)])] = (await patches.send_request(admin, request, leader)).topics
    if (error := errors.for_code(code)) not in (errors.NoError, errors.OffsetOutOfRangeError):
        raise error(topic)
    return bytes(batches or b"")
