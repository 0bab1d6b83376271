"""The loop of rounds: take what Kafka has, hand each batch to its agent, commit."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.engine.batch import Batch
from adflow.engine.round import Round
from adflow.engine.state.shard import Shard
from adflow.errors import UserError
from adflow.runtime.availability import Availability
from adflow.runtime.commit import Committer
from adflow.runtime.inputs import ROUND_BYTES, Inputs
from adflow.runtime.kafka.batch_limits import BatchLimits, RecordTooLargeError
from adflow.runtime.kafka.reader import Reader, wait_for_records
from adflow.runtime.repartition import RepartitionConsumer
from adflow.runtime.round_size import RoundSize
from adflow.runtime.status import WorkerStatus
from adflow.runtime.task_context import TaskContext
from adflow.runtime.tasks import uninterrupted

# A round costs some milliseconds however small it is, so under light load they start this far apart.
_PACE_S = 0.06
_IDLE_WAIT_S = 1
_CHECK_TOPICS_S = 10
_BACKLOG_RECORDS = 20_000
# Another worker's backlog comes in bursts, so one counts as over only after so long without such a round.
_BACKLOG_S = 0.4


class PollLoop:
    def __init__(
        self,
        context: TaskContext,
        shards: Mapping[int, Shard],
        repartition: RepartitionConsumer,
        inputs: Sequence[Inputs],
        committer: Committer,
        run_batch: Callable[[Batch], Awaitable[None]],
        status: WorkerStatus,
        size: RoundSize,
    ) -> None:
        self.shards = shards
        self.repartition = repartition
        self.inputs = inputs
        # Each reader's positions as of the last commit.
        self.committed: dict[Reader, dict[TopicPartition, int]] = {}
        self._context = context
        self._committer = committer
        self._run_batch = run_batch
        self._status = status
        self._size = size
        self._backlog_until = 0.0
        self._readers = [repartition.reader, *(each.reader for each in inputs)]

    async def run(
        self, admin: Any, availability: Availability, limits: BatchLimits, stop: asyncio.Event
    ) -> None:
        """Returns between two rounds, once `stop` is set."""
        check_at = 0.0
        while not stop.is_set():
            if time.monotonic() >= check_at:
                for error in await limits.still_too_large(admin):
                    availability.refuse(error.topic, str(error))
                await self._follow(await availability.check(admin))
                check_at = time.monotonic() + _CHECK_TOPICS_S
            began = time.monotonic()
            try:
                refused = await self._round()
            except RecordTooLargeError as error:
                if not availability.covers(error.topic):
                    raise UserError(str(error)) from None
                # The shards' memory holds the failed round, so the worker restarts with this job paused.
                availability.refuse(error.topic, str(error))
                raise
            if self._status.phase == "restoring":
                self._status.begin_running(sorted(self.shards))
            for topic in refused:
                availability.refuse(topic)
                check_at = 0
            await asyncio.sleep(began + _PACE_S - time.monotonic())
            wake_ms = self._next_wake_ms()
            await wait_for_records(self._readers, min(_IDLE_WAIT_S, wake_ms / 1000 - time.time()), stop)

    async def _follow(self, readable: Mapping[str, int]) -> None:
        topology = self._context.topology
        sources = (name for name, stage in topology.stages.items() if stage.source)
        paused = {topology.job_of[name] for name in sources if name not in readable}
        for shard in self.shards.values():
            shard.paused_jobs = paused
        for inputs in self.inputs:
            await inputs.follow(readable)

    async def _round(self) -> list[str]:
        """Returns the topics that Kafka refused to serve."""
        began, size = time.monotonic(), self._size
        messages = await self.repartition.take(size.share)
        round_ = Round(self._context.topology, self.shards, self.repartition.direct, int(time.time() * 1000))
        for record in messages:
            round_.deliver(record)
        items = sum(record.message.size for record in messages)
        del messages
        refused, offsets_read = [], 0
        # Work in progress comes first, so that the shuffle topic never piles up.
        shuffle_waiting = self.repartition.reader.behind()
        for inputs in () if shuffle_waiting else self.inputs:
            before = sum(inputs.reader.positions.values())
            try:
                await inputs.feed(round_, size.records, max(1, int(ROUND_BYTES * size.share)))
            except errors.TopicAuthorizationFailedError as error:
                refused.append(error.args[0])
            offsets_read += max(0, sum(inputs.reader.positions.values()) - before)
        waiting = sum(inputs.reader.behind() for inputs in self.inputs)
        if max(waiting, items) > _BACKLOG_RECORDS:
            self._backlog_until = math.inf
        elif self._backlog_until == math.inf:
            self._backlog_until = began + _BACKLOG_S
        self._context.backlogged = began < self._backlog_until
        records = items + offsets_read
        try:
            ends = await self._run_and_commit(round_, self._context.backlogged)
        except BaseException:
            size.failed(records, time.monotonic() - began)
            raise
        if ends:
            seconds = time.monotonic() - began
            pages_waiting = self._next_wake_ms() <= round_.now_ms
            size.committed(records, seconds, bool(waiting or shuffle_waiting or pages_waiting))
            self.repartition.note_sent(ends)
            self._status.saw_kafka()
            self._status.last_commit_ms = int(time.time() * 1000)
            self._status.rounds += 1
            self._status.last_round_seconds = seconds
            self._status.round_seconds += seconds
        self.committed = {reader: dict(reader.positions) for reader in self._readers}
        return refused

    async def _run_and_commit(self, round_: Round, is_backlogged: bool) -> dict[TopicPartition, int]:
        share = self._size.share
        for shard in self.shards.values():
            shard.page_share, shard.is_backlogged, shard.has_clock = share, is_backlogged, True
        for batch in round_.batches():
            self._status.busy = (batch.stage, time.monotonic())
            # The agent runs in a thread, and a rebalance must not close the stores while it does.
            await uninterrupted(self._run_batch(batch))
            self._status.busy = None
        return await self._committer.commit(round_, self._context.commit_listeners)

    def _next_wake_ms(self) -> float:
        return min(min(shard.wake_ms.values()) for shard in self.shards.values())
