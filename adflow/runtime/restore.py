"""Brings the shards' stores up to the end of their logs."""

import logging
import time
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.errors import UnavailableError, UserError
from adflow.runtime.fencing import abort_commands
from adflow.runtime.follow import read_on
from adflow.runtime.kafka.reader import Reader, reading
from adflow.runtime.kafka.topics import TOMBSTONE_RETENTION_MS, topic_name
from adflow.runtime.kafka.transactions import Transactions
from adflow.runtime.state_directory import Checkpoint, StateDirectory
from adflow.runtime.status import WorkerStatus
from adflow.settings import Settings

log = logging.getLogger(__name__)

_LOGS = ("changelog", "results")
_RECORDS_AT_ONCE = 50_000


async def restore(
    settings: Settings,
    admin: Any,
    directory: StateDirectory,
    epoch: str,
    shards: Collection[int],
    status: WorkerStatus,
) -> tuple[dict[int, Checkpoint], dict[TopicPartition, int]]:
    """Call this after fencing. Returns the checkpoints, and the ends of the logs and the shuffle topic."""
    kinds = {topic_name(settings, kind): kind for kind in _LOGS}
    logs = [TopicPartition(topic, shard) for topic in kinds for shard in shards]
    shuffles = [TopicPartition(topic_name(settings, "shuffle"), shard) for shard in shards]
    # A reader of committed records would be told earlier ends until the last commit's markers arrive.
    async with reading(settings, isolation_level="read_uncommitted") as reader:
        ends = await reader.offsets(logs + shuffles, "end")
    checkpoints = {}
    for shard in shards:
        shard_ends = {kinds[p.topic]: ends[p] for p in logs if p.partition == shard}
        checkpoints[shard] = _starting_point(directory, epoch, shard, shard_ends)
    positions = {p: checkpoints[p.partition].offsets[kinds[p.topic]] for p in logs}

    async with reading(settings) as reader:
        reader.assign(positions)
        log_ends = {partition: ends[partition] for partition in logs}
        status.to_restore = _remaining(reader, log_ends)
        try:
            async for partition, records in read_on(reader, log_ends, _RECORDS_AT_ONCE):
                checkpoint = checkpoints[partition.partition]
                checkpoint.offsets[kinds[partition.topic]] = reader.positions[partition]
                store = directory.open(partition.partition)
                checkpoint.write(store, [r.key for r in records], [r.value for r in records])
                status.to_restore = _remaining(reader, log_ends)
        except errors.KafkaTimeoutError:
            # Fencing has finished adflow's own transactions, except those of an id that Kafka has forgotten.
            if hanging := await Transactions(admin).find_open(kinds, only=logs):
                raise UnavailableError(
                    "the restore waits behind an open transaction that belongs to no worker. If its producer "
                    "is gone, abort it and then run `adflow verify`: " + abort_commands(settings, hanging)
                ) from None
            raise
    status.to_restore = 0
    return checkpoints, ends


def _remaining(reader: Reader, ends: Mapping[TopicPartition, int]) -> int:
    return sum(max(0, end - reader.positions[partition]) for partition, end in ends.items())


def _starting_point(directory: StateDirectory, epoch: str, shard: int, ends: dict[str, int]) -> Checkpoint:
    now_ms = int(time.time() * 1000)
    fresh = Checkpoint(epoch, dict.fromkeys(ends, 0), now_ms)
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
    if behind and now_ms - stored.time_ms > TOMBSTONE_RETENTION_MS // 2:
        log.info("Rebuilding partition %d: Kafka may no longer have the deletions that it missed", shard)
        directory.wipe(shard)
        return fresh
    return stored
