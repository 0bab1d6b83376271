"""The order of a commit: everything that a round made goes to Kafka in one transaction, then to RocksDB."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.engine.round import Round
from adflow.engine.state.shard import Changes, Shard
from adflow.runtime.kafka.clients import new_producer
from adflow.runtime.kafka.patches import Records, build_batches
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.repartition import encode_record
from adflow.runtime.state_directory import Checkpoint
from adflow.settings import Settings

_COMMIT_TIMEOUT_S = 30


def new_transactional_producer(settings: Settings, shard: int) -> Any:
    """Starting it fences the last producer with this shard's id."""
    # Kafka refuses a transaction for the few milliseconds in which it completes the one before.
    return new_producer(settings, transactional_id=f"{settings.app_id}-{shard}", retry_backoff_ms=20)


class Committer:
    """After a failure the outcome is unknown. Drop the shards' memory and restore from Kafka, which knows."""

    def __init__(
        self,
        settings: Settings,
        producer: Any,
        shards: Mapping[int, Shard],
        checkpoints: Mapping[int, Checkpoint],
    ) -> None:
        self._settings = settings
        self._producer = producer
        self._shards = shards
        self._checkpoints = checkpoints

    async def commit(
        self, round_: Round, listeners: Iterable[Callable[[int, list[Changes]], None]]
    ) -> dict[TopicPartition, int]:
        """Gives the offset after the last record written, for each partition."""
        changes = {index: shard.take_changes() for index, shard in self._shards.items()}
        records: defaultdict[TopicPartition, list[Records]] = defaultdict(list)
        for index, tables in changes.items():
            for table, keys, values in tables:
                log = topic_name(self._settings, "results" if table.result else "changelog")
                records[TopicPartition(log, index)].append(zip(keys, values, strict=True))
        for record in round_.outbox:
            records[TopicPartition(topic_name(self._settings, "shuffle"), record.shard)].append(
                encode_record(record)
            )
        async with asyncio.timeout(_COMMIT_TIMEOUT_S):
            for topic, index, output in round_.outputs:
                partitions = await self._producer.partitions_for(topic)
                records[TopicPartition(topic, index % len(partitions))].append(output)
            if not records:
                return {}
            ends = await self.send(records)
            await self.end_transaction()
        for index, tables in changes.items():
            if tables:
                checkpoint = self._checkpoints[index]
                checkpoint.time_ms = round_.now_ms
                for kind in checkpoint.offsets:
                    partition = TopicPartition(topic_name(self._settings, kind), index)
                    checkpoint.offsets[kind] = ends.get(partition, checkpoint.offsets[kind])
                checkpoint.write(
                    self._shards[index].store,
                    list(chain.from_iterable(change.keys for change in tables)),
                    list(chain.from_iterable(change.values for change in tables)),
                )
                for listener in listeners:
                    listener(index, tables)
        return ends

    async def send(self, records: Mapping[TopicPartition, list[Records]]) -> dict[TopicPartition, int]:
        # No abort on failure: the fencing at the next rebalance does that.
        await self._producer.begin_transaction()
        # aiokafka would commit even if the broker refused a record, so every send is awaited first.
        ends = await asyncio.gather(
            *(self._send(partition, chain(*parts)) for partition, parts in records.items())
        )
        return dict(zip(records, ends, strict=True))

    async def end_transaction(self) -> None:
        await self._producer.commit_transaction()

    async def _send(self, partition: TopicPartition, records: Records) -> int:
        batches = build_batches(self._producer, records)
        sent = [
            await self._producer.send_batch(batch, partition.topic, partition=partition.partition)
            for batch in batches
        ]
        first_offset: int = (await asyncio.gather(*sent))[-1].offset
        if first_offset < 0:
            raise errors.KafkaError(f"Kafka gave no offset for a repeated write to {partition.topic}")
        return first_offset + int(batches[-1].record_count())
