"""Copies of other workers' shards. A copy is only a folder, which the restore completes after the fence."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping

from aiokafka import TopicPartition

from adflow.runtime.kafka.reader import Reader, reading, wait_for_records
from adflow.runtime.plan import Held
from adflow.runtime.restore import Replay, is_expired, log_ends
from adflow.runtime.state_directory import Checkpoint, StateDirectory
from adflow.runtime.status import WorkerStatus
from adflow.settings import Settings

log = logging.getLogger(__name__)

# The worker's own rounds wait while these are written.
_RECORDS_AT_ONCE = 10_000
_MEASURE_S = 0.5
# A copy that has read all that was committed this long ago is level with its logs.
_LEVEL_S = 2
# It still counts as level for this long, which covers the end of a round and the joining of the group.
_STILL_LEVEL_S = 8
# A shard that is no longer wanted stays on disk for this long, since a rolling restart may bring it back.
_KEEP_UNWANTED_S = 600
_TIDY_S = 2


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
        taken = await reader.take(_RECORDS_AT_ONCE)
        for partition, records in taken.items():
            replay.write(partition, records, reader.positions[partition])
        await (asyncio.sleep(0) if taken else wait_for_records([reader], left_s))
