"""Brings the shards' stores up to the end of their logs, and keeps copies of other workers' shards.

A copy is only a folder, which the restore completes after the fence.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.errors import UnavailableError, UserError
from adflow.runtime.context import WorkerStatus
from adflow.runtime.fencing import abort_commands
from adflow.runtime.kafka.reader import Reader, read_on, reading, wait_for_records
from adflow.runtime.kafka.topics import TOMBSTONE_RETENTION_MS, topic_name
from adflow.runtime.kafka.transactions import Transactions
from adflow.runtime.plan import Held
from adflow.runtime.state_directory import Checkpoint, StateDirectory
from adflow.settings import Settings

log = logging.getLogger(__name__)

_LOGS = ("changelog", "results")
_RECORDS_AT_ONCE = 50_000

# The worker's own rounds wait while these are written.
_FOLLOWED_AT_ONCE = 10_000
_MEASURE_S = 0.5
# A copy that has read all that was committed this long ago is level with its logs.
_LEVEL_S = 2
# It still counts as level for this long, which covers the end of a round and the joining of the group.
_STILL_LEVEL_S = 8
# A shard that is no longer wanted stays on disk for this long, since a rolling restart may bring it back.
_KEEP_UNWANTED_S = 600
_TIDY_S = 2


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


class Copies:
    """What a worker knows of the shards in its folder, from one assignment to the next."""

    def __init__(self, settings: Settings, directory: StateDirectory, status: WorkerStatus) -> None:
        self._settings = settings
        self._directory = directory
        self._status = status
        self._epoch = ""
        # As last read, so that a closed store need not be opened for each rebalance.
        self._checkpoints: dict[int, Checkpoint] = {}
        # By shard, on the monotonic clock.
        self._level_at: dict[int, float] = {}
        self._unwanted_since: dict[int, float] = {}

    def survey(self, epoch: str) -> None:
        """Read how far every shard in the folder has come."""
        self._epoch, self._checkpoints, self._level_at = epoch, {}, {}
        for shard in range(self._settings.partitions):
            if self._directory.has(shard):
                self._directory.open(shard)
        self.note_progress()

    def note_progress(self) -> None:
        """The state of another epoch is left out, so it is neither offered nor deleted."""
        for shard, store in self._directory.stores.items():
            if (checkpoint := Checkpoint.read(store)) and checkpoint.epoch == self._epoch:
                self._checkpoints[shard] = checkpoint
            else:
                self._checkpoints.pop(shard, None)

    def held(self) -> dict[int, Held]:
        return {
            shard: Held(
                offset=sum(checkpoint.offsets.values()),
                expired=is_expired(checkpoint),
                level=self._was_level(shard, time.monotonic() - _STILL_LEVEL_S),
            )
            for shard, checkpoint in self._checkpoints.items()
        }

    async def follow(self, shards: Collection[int], on_level: Callable[[set[int]], None]) -> None:
        """Write these shards' committed records for ever, and keep telling which of them are level."""
        if not shards:
            return
        settings = self._settings
        replay = Replay(settings, self._directory, self._epoch, await log_ends(settings, shards))
        # The second reader fetches nothing, so its questions never queue behind a long poll.
        async with reading(settings, fetch_mb=4) as reader, reading(settings) as asker:
            reader.assign(replay.positions)
            began = time.monotonic()
            # By shard: a time, and the ends of its committed records as asked after it.
            goals: dict[int, tuple[float, Mapping[TopicPartition, int]]] = {}
            while True:
                asked_s, ends = time.time(), await asker.offsets(reader.positions, "end")
                self._status.saw_kafka()
                await _read_for(_MEASURE_S, reader, replay)
                lags = {}
                for shard in shards:
                    own = {partition: end for partition, end in ends.items() if partition.partition == shard}
                    lags[str(shard)] = reader.short_of(own)
                    # Under steady traffic the newest ends may always be ahead, so a goal stays until reached.
                    goal_s, goal = goals.setdefault(shard, (asked_s, own))
                    if not reader.short_of(goal):
                        del goals[shard]
                        replay.note_complete(shard, int(goal_s * 1000))
                        if time.time() - goal_s < _LEVEL_S:
                            self._level_at[shard] = time.monotonic()
                self._status.copies = lags
                since = max(began, time.monotonic() - _LEVEL_S)
                on_level({shard for shard in shards if self._was_level(shard, since)})

    async def tidy(self, wanted: Collection[int]) -> None:
        """Close the other shards, one at a time since each is flushed, and delete them in the end."""
        directory, now = self._directory, time.monotonic()
        self._unwanted_since = {
            shard: self._unwanted_since.get(shard, now) for shard in self._checkpoints if shard not in wanted
        }
        for shard in directory.stores.keys() - wanted:
            await asyncio.sleep(_TIDY_S)
            directory.close(keep=directory.stores.keys() - {shard})
        for shard, since in sorted(self._unwanted_since.items(), key=lambda item: item[1]):
            await asyncio.sleep(max(_TIDY_S, since + _KEEP_UNWANTED_S - time.monotonic()))
            log.info("Deleting the copy of partition %d, which this worker no longer needs", shard)
            del self._checkpoints[shard]
            directory.wipe(shard)

    def _was_level(self, shard: int, since: float) -> bool:
        return shard in self._level_at and self._level_at[shard] > since


async def _read_for(seconds: float, reader: Reader, replay: Replay) -> None:
    deadline = time.monotonic() + seconds
    while (left_s := deadline - time.monotonic()) > 0:
        taken = await reader.take(_FOLLOWED_AT_ONCE)
        for partition, records in taken.items():
            replay.write(partition, records, reader.positions[partition])
        await (asyncio.sleep(0) if taken else wait_for_records([reader], left_s))
