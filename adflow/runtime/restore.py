"""Brings the shards' stores up to the end of their logs."""

import logging
import time
from collections.abc import Collection

from aiokafka import TopicPartition

from adflow.errors import UnavailableError, UserError
from adflow.runtime.kafka.reader import reading, wait_for_records
from adflow.runtime.kafka.topics import TOMBSTONE_RETENTION_MS, topic_name
from adflow.runtime.state_directory import Checkpoint, StateDirectory
from adflow.runtime.status import WorkerStatus
from adflow.settings import Settings

log = logging.getLogger(__name__)

_LOGS = ("changelog", "results")
_RECORDS_AT_ONCE = 50_000
# Longer than a transaction may stay open.
_STALL_S = 90


async def restore(
    settings: Settings, folder: StateDirectory, epoch: str, shards: Collection[int], progress: WorkerStatus
) -> tuple[dict[int, Checkpoint], dict[TopicPartition, int]]:
    """Call it after the last owners are fenced. Also gives the ends of the logs and of the shuffle topic."""
    kinds = {topic_name(settings, kind): kind for kind in _LOGS}
    logs = [TopicPartition(topic, shard) for topic in kinds for shard in shards]
    shuffles = [TopicPartition(topic_name(settings, "shuffle"), shard) for shard in shards]
    # The true ends. A reader of committed records is told an earlier one until a commit's markers arrive.
    async with reading(settings, isolation_level="read_uncommitted") as reader:
        starts, ends = await reader.offsets(logs, "start"), await reader.offsets(logs + shuffles, "end")
    checkpoints = {}
    for shard in shards:
        spans = {kinds[p.topic]: (starts[p], ends[p]) for p in logs if p.partition == shard}
        checkpoints[shard] = _starting_point(folder, epoch, shard, spans)
    positions = {p: checkpoints[p.partition].offsets[kinds[p.topic]] for p in logs}

    async with reading(settings) as reader:
        reader.assign(positions)
        moved_at = time.monotonic()
        while remaining := sum(max(0, ends[p] - offset) for p, offset in reader.positions.items()):
            progress.to_restore = remaining
            if time.monotonic() - moved_at > _STALL_S:
                raise UnavailableError(
                    f"Kafka has served nothing of the changelog for {_STALL_S} s; if the brokers are up, "
                    "look for a hanging transaction with `kafka-transactions.sh find-hanging`"
                )
            await wait_for_records([reader], 1)
            for partition, records in (await reader.take(_RECORDS_AT_ONCE)).items():
                checkpoint = checkpoints[partition.partition]
                checkpoint.offsets[kinds[partition.topic]] = reader.positions[partition]
                store = folder.open(partition.partition)
                checkpoint.write(store, [r.key for r in records], [r.value for r in records])
                moved_at = time.monotonic()
    progress.to_restore = 0
    return checkpoints, ends


def _starting_point(
    folder: StateDirectory, epoch: str, shard: int, spans: dict[str, tuple[int, int]]
) -> Checkpoint:
    now_ms = int(time.time() * 1000)
    fresh = Checkpoint(epoch, {kind: start for kind, (start, _) in spans.items()}, now_ms)
    stored = Checkpoint.read(folder.open(shard))
    if stored is None:
        return fresh
    if stored.epoch != epoch or any(stored.offsets[kind] > end for kind, (_, end) in spans.items()):
        raise UserError(
            f"the data folder {folder.path} holds state that Kafka does not, as when the broker or the app's "
            "topics were made anew; check ADFLOW_KAFKA, or delete that folder to go on from what Kafka has"
        )
    trimmed = any(stored.offsets[kind] < start for kind, (start, _) in spans.items())
    # A store that is up to date stops one offset short, at the marker of its last transaction.
    behind = any(stored.offsets[kind] + 1 < end for kind, (_, end) in spans.items())
    if trimmed or (behind and now_ms - stored.time_ms > TOMBSTONE_RETENTION_MS // 2):
        log.info("Rebuilding shard %d: Kafka may no longer have the deletions that it missed", shard)
        folder.wipe(shard)
        return fresh
    return stored
