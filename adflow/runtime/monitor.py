"""Beside the rounds: measures the lag, tells the calendar how far the input is read, trims the shuffle."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.admin import RecordsToDelete

from adflow.runtime.inputs import Inputs
from adflow.runtime.kafka.reader import Reader
from adflow.runtime.membership import Membership
from adflow.runtime.poll_loop import PollLoop
from adflow.runtime.status import WorkerStatus

log = logging.getLogger(__name__)

_TICK_S = 1.5
_TRIM_S = 30


class Monitor:
    def __init__(
        self, poll_loop: PollLoop, membership: Membership, admin: Any, reader: Reader, progress: WorkerStatus
    ) -> None:
        self._poll_loop = poll_loop
        self._membership = membership
        self._admin = admin
        # Fetches nothing, so that its questions never queue behind a long poll.
        self._reader = reader
        self._progress = progress
        # By source stage: a time, and the ends of its partitions as asked after that time.
        self._goals: dict[str, tuple[int, dict[TopicPartition, int]]] = {}
        self._published: dict[TopicPartition, int] = {}
        self._trimmed: dict[TopicPartition, int] = {}
        self._may_trim = True

    async def run(self) -> None:
        """Raises when Kafka does not answer in time."""
        trim_at = time.monotonic() + _TRIM_S
        while True:
            await asyncio.sleep(_TICK_S if self._poll_loop.committed else 0.05)
            if self._poll_loop.committed:
                await self._measure()
                await self.publish_positions()
            if self._may_trim and time.monotonic() > trim_at:
                await self._trim()
                trim_at = time.monotonic() + _TRIM_S

    async def publish_positions(self) -> None:
        positions = self._positions()
        if positions != self._published:
            with suppress(errors.KafkaError):  # as in a rebalance; the next tick tries again
                await self._membership.publish_positions(positions)
                self._published = positions

    def _positions(self) -> dict[TopicPartition, int]:
        """Where two stages read a partition, the one that is further behind."""
        pairs = sorted(pair for positions in self._poll_loop.committed.values() for pair in positions.items())
        return dict(reversed(pairs))

    async def _measure(self) -> None:
        asked_ms = int(time.time() * 1000)
        committed = self._poll_loop.committed
        ends = await self._reader.offsets(self._positions(), "end")
        self._progress.saw_kafka()
        lag: Counter[str] = Counter()
        for partition, offset in self._positions().items():
            lag[partition.topic] += max(0, ends.get(partition, 0) - offset)
        self._progress.lag = dict(lag)
        for lane in self._poll_loop.inputs:
            self._note_caught_up(lane, asked_ms, {p: ends[p] for p in committed[lane.reader]})
        shard = next(iter(self._poll_loop.shards.values()))
        reading = [
            shard.caught_up_ms[lane.stage_of[t]] for lane in self._poll_loop.inputs for t in lane.topics
        ]
        self._progress.caught_up_ms = min(reading, default=asked_ms) or None

    def _note_caught_up(self, lane: Inputs, asked_ms: int, ends: dict[TopicPartition, int]) -> None:
        if ends.keys() != lane.partitions:
            return  # the lane has just taken on other partitions
        positions = self._poll_loop.committed[lane.reader]
        for topic in lane.topics:
            stage = lane.stage_of[topic]
            newest = (
                asked_ms,
                {partition: end for partition, end in ends.items() if partition.topic == topic},
            )
            # Under steady traffic the newest ends are always ahead, so an earlier goal is kept until reached.
            for goal_ms, goal in (self._goals.setdefault(stage, newest), newest):
                if all(positions.get(partition, -1) >= end for partition, end in goal.items()):
                    self._goals[stage] = newest
                    for shard in self._poll_loop.shards.values():
                        shard.caught_up_ms[stage] = goal_ms

    async def _trim(self) -> None:
        positions = self._poll_loop.committed.get(self._poll_loop.inbox.reader, {})
        if positions == self._trimmed:
            return
        try:
            await self._admin.delete_records({p: RecordsToDelete(offset) for p, offset in positions.items()})
            self._trimmed = positions
        except errors.TopicAuthorizationFailedError:
            self._may_trim = False
            log.warning("The shuffle topic will grow for ever: grant this user Delete on it")
        except errors.KafkaError as error:
            log.debug("Will trim the shuffle topic later: %r", error)
