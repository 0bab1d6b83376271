"""Brings the shards' stores up to the end of their logs."""

import logging
import time
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.errors import UnavailableError, UserError
from adflow.runtime.fencing import abort_commands
from adflow.runtime.follow import read_on
from adflow.runtime.kafka.reader import reading
from adflow.runtime.kafka.topics import TOMBSTONE_RETENTION_MS, topic_name
from adflow.runtime.kafka.transactions import Transactions
from adflow.runtime.state_directory import Checkpoint, StateDirectory
from adflow.runtime.status import WorkerStatus
from adflow.settings import Settings

log = logging.getLogger(__name__)

_LOGS = ("changelog", "results")
_RECORDS_AT_ONCE = 50_000


class Replay:
    """Writes the logs' records to the stores, from each store's checkpoint on."""

    def __init__(
        self, settings: Settings, directory: StateDirectory, epoch: str, ends: Mapping[TopicPartition, int]
    ) -> None:
        self._directory = directory
        self._kinds = kinds = {topic_name(settings, kind): kind for kind in _LOGS}
        self.checkpoints = {}
        for shard in sorted({partition.partition for partition in ends}):
            shard_ends = {kind: ends[TopicPartition(topic, shard)] for topic, kind in kinds.items()}
            self.checkpoints[shard] = _starting_point(directory, epoch, shard, shard_ends)
        # Where to begin reading.
        self.positions = {p: self.checkpoints[p.partition].offsets[kinds[p.topic]] for p in ends}

    def write(self, partition: TopicPartition, records: list[Any], next_offset: int) -> None:
        checkpoint = self.checkpoints[partition.partition]
        checkpoint.offsets[self._kinds[partition.topic]] = next_offset
        store = self._directory.open(partition.partition)
        checkpoint.write(store, [r.key for r in records], [r.value for r in records])

    def note_complete(self, shard: int, time_ms: int) -> None:
        """The store has every record that was committed at this time, and so every deletion."""
        self.checkpoints[shard].time_ms = time_ms
        self.checkpoints[shard].write(self._directory.open(shard), [], [])


async def log_ends(
    settings: Settings, shards: Collection[int], kinds: Collection[str] = _LOGS
) -> dict[TopicPartition, int]:
    partitions = [TopicPartition(topic_name(settings, kind), shard) for kind in kinds for shard in shards]
    # A reader of committed records would be told earlier ends until the last commit's markers arrive.
    async with reading(settings, isolation_level="read_uncommitted") as reader:
        return await reader.offsets(partitions, "end")


async def restore(
    settings: Settings,
    admin: Any,
    directory: StateDirectory,
    epoch: str,
    shards: Collection[int],
    status: WorkerStatus,
) -> tuple[dict[int, Checkpoint], dict[TopicPartition, int]]:
    """Call this after fencing. Returns the checkpoints, and the ends of the logs and the shuffle topic."""
    ends = await log_ends(settings, shards, (*_LOGS, "shuffle"))
    topics = {topic_name(settings, kind) for kind in _LOGS}
    logs = {partition: end for partition, end in ends.items() if partition.topic in topics}
    replay = Replay(settings, directory, epoch, logs)
    async with reading(settings) as reader:
        reader.assign(replay.positions)
        status.to_restore = reader.short_of(logs)
        try:
            async for partition, records in read_on(reader, logs, _RECORDS_AT_ONCE):
                replay.write(partition, records, reader.positions[partition])
                status.to_restore = reader.short_of(logs)
        except errors.KafkaTimeoutError:
            # Fencing has finished adflow's own transactions, except those of an id that Kafka has forgotten.
            if hanging := await Transactions(admin).find_open(topics, only=logs):
                raise UnavailableError(
                    "the restore waits behind an open transaction that belongs to no worker. If its producer "
                    "is gone, abort it and then run `adflow verify`: " + abort_commands(settings, hanging)
                ) from None
            raise
    status.to_restore = 0
    return replay.checkpoints, ends


def is_expired(checkpoint: Checkpoint) -> bool:
    """Whether Kafka may no longer have the deletions that came after the checkpoint."""
    return time.time() * 1000 - checkpoint.time_ms > TOMBSTONE_RETENTION_MS // 2


def _starting_point(directory: StateDirectory, epoch: str, shard: int, ends: dict[str, int]) -> Checkpoint:
    fresh = Checkpoint(epoch, dict.fromkeys(ends, 0), int(time.time() * 1000))
    stored = Checkpoint.read(directory.open(shard))
    if stored is None:
        return fresh
    if stored.epoch != epoch or any(stored.offsets[kind] > end for kind, end in ends.items()):
        raise UserError(
            f"the data folder {directory.path} holds state that Kafka does not, as when the broker or the "
            "app's topics were recreated; check ADFLOW_KAFKA, or delete that folder to go on from what Kafka "
            "has"
        )
    # A store that is up to date stops one offset short, at the marker of its last transaction.
    behind = any(stored.offsets[kind] + 1 < end for kind, end in ends.items())
    if behind and is_expired(stored):
        log.info("Rebuilding partition %d: Kafka may no longer have the deletions that it missed", shard)
        directory.wipe(shard)
        return fresh
    return stored
