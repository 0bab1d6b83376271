"""The order of a commit: everything that a round made goes to Kafka in one transaction, then to RocksDB."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.engine.round import Round
from adflow.engine.state.shard import Changes, Shard
from adflow.runtime.fencing import Writer
from adflow.runtime.kafka.batch_limits import BatchLimits
from adflow.runtime.kafka.patches import Records, build_batches
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.repartition import encode_record
from adflow.runtime.state_directory import Checkpoint
from adflow.settings import Settings

_COMMIT_TIMEOUT_S = 30
# Kafka forgets a transactional id after a week without a transaction, by default.
_KEEP_ALIVE_S = 3600

CommitListener = Callable[[int, list[Changes]], None]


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
        self._committed_at = time.monotonic()

    async def commit(self, round_: Round, listeners: Iterable[CommitListener]) -> dict[TopicPartition, int]:
        """Returns the offset after the last record written, for each partition."""
        changes = {index: shard.take_changes() for index, shard in self._shards.items()}
        records: defaultdict[TopicPartition, list[Records]] = defaultdict(list)
        for index, tables in changes.items():
            for table, keys, values in tables:
                log = self._partition("results" if table.result else "changelog", index)
                records[log].append(zip(keys, values, strict=True))
        for record in round_.outbox:
            records[self._partition("shuffle", record.shard)].append(encode_record(record))
        # Only adflow's own logs are compressed, since a user's consumer may lack the codec.
        compressed = set(records)
        async with asyncio.timeout(_COMMIT_TIMEOUT_S):
            for topic, index, output in round_.outputs:
                partitions = await self._writer.client.partitions_for(topic)
                records[TopicPartition(topic, index % len(partitions))].append(output)
            if not records:
                await self._idle()
                return {}
            limits = {topic: await self._limits.limit(self._admin, topic) for topic, _ in records}
            # There is no abort on failure, because the fencing at the next rebalance does that.
            await self._writer.begin()
            # aiokafka would commit even if the broker refused a record, so every send is awaited first.
            offsets = await asyncio.gather(
                *(
                    self._send(p, chain(*parts), limits[p.topic], p in compressed)
                    for p, parts in records.items()
                )
            )
            written = dict(zip(records, offsets, strict=True))
            await self._writer.commit(written)
        self._committed_at = time.monotonic()
        ends = {partition: span.stop for partition, span in written.items()}
        for index, tables in changes.items():
            if tables:
                self._store(index, tables, ends, round_.now_ms)
                for listener in listeners:
                    listener(index, tables)
        return ends

    async def _idle(self) -> None:
        await self._writer.confirm()
        if time.monotonic() - self._committed_at > _KEEP_ALIVE_S:
            await self._writer.keep_alive(self._partition("shuffle", min(self._shards)))
            self._committed_at = time.monotonic()

    async def _send(self, partition: TopicPartition, records: Records, limit: int, compress: bool) -> range:
        """Returns the offsets from the first record to the last."""
        batches = build_batches(records, limit, compress)
        sent = [
            await self._writer.client.send_batch(batch, partition.topic, partition=partition.partition)
            for batch in batches
        ]
        answers = await asyncio.gather(*sent, return_exceptions=True)
        for batch, answer in zip(batches, answers, strict=True):
            if isinstance(answer, errors.MessageSizeTooLargeError):
                raise self._limits.refused(partition.topic, batch.size(), batch.record_count())
            if isinstance(answer, BaseException):
                raise answer
        first, last = sent[0].result().offset, sent[-1].result().offset
        if min(first, last) < 0:
            raise errors.KafkaError(f"Kafka gave no offset for a repeated write to {partition.topic}")
        return range(first, last + batches[-1].record_count())

    def _store(
        self, index: int, tables: list[Changes], ends: Mapping[TopicPartition, int], now_ms: int
    ) -> None:
        checkpoint = self._checkpoints[index]
        checkpoint.time_ms = now_ms
        for kind, offset in checkpoint.offsets.items():
            checkpoint.offsets[kind] = ends.get(self._partition(kind, index), offset)
        checkpoint.write(
            self._shards[index].store,
            list(chain.from_iterable(change.keys for change in tables)),
            list(chain.from_iterable(change.values for change in tables)),
        )

    def _partition(self, kind: str, shard: int) -> TopicPartition:
        return TopicPartition(topic_name(self._settings, kind), shard)
