"""The loop of rounds: take what Kafka has, hand each batch to its agent, commit."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.engine.batch import Batch
from adflow.engine.round import Round
from adflow.engine.state.shard import Shard
from adflow.runtime.availability import Availability
from adflow.runtime.commit import Committer
from adflow.runtime.inputs import Inputs
from adflow.runtime.kafka.reader import Reader, wait_for_records
from adflow.runtime.repartition import RepartitionConsumer
from adflow.runtime.status import WorkerStatus
from adflow.runtime.task_context import TaskContext

# A round costs some milliseconds however small it is, so under light load they start this far apart.
_PACE_S = 0.06
_IDLE_WAIT_S = 1
_CHECK_TOPICS_S = 10
_BACKLOG_RECORDS = 20_000


class PollLoop:
    def __init__(
        self,
        context: TaskContext,
        shards: Mapping[int, Shard],
        repartition: RepartitionConsumer,
        inputs: Sequence[Inputs],
        committer: Committer,
        run_batch: Callable[[Batch], Awaitable[None]],
        progress: WorkerStatus,
    ) -> None:
        self.shards = shards
        self.repartition = self.inbox = repartition
        self.inputs = inputs
        # Each reader's positions as of the last commit.
        self.committed: dict[Reader, dict[TopicPartition, int]] = {}
        self._context = context
        self._committer = committer
        self._run_batch = run_batch
        self._progress = progress
        self._readers = [repartition.reader, *(each.reader for each in inputs)]

    async def run(self, admin: Any, availability: Availability, stop: asyncio.Event) -> None:
        """Ends between two rounds, once `stop` is set."""
        check_at = 0.0
        while not stop.is_set():
            if time.monotonic() >= check_at:
                await self._follow(await availability.check(admin))
                check_at = time.monotonic() + _CHECK_TOPICS_S
            began = time.monotonic()
            refused = await self._round()
            if self._progress.phase == "restoring":
                self._progress.begin_running(sorted(self.shards))
            for topic in refused:
                availability.refuse(topic)
                check_at = 0
            await asyncio.sleep(began + _PACE_S - time.monotonic())
            wake_ms = min(min(shard.wake_ms.values()) for shard in self.shards.values())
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
        """Gives the topics that Kafka refused to serve."""
        began = time.monotonic()
        messages = await self.repartition.take()
        round_ = Round(self._context.topology, self.shards, self.repartition.direct, int(time.time() * 1000))
        for record in messages:
            round_.deliver(record)
        refused = []
        # Work in progress comes first, so that the shuffle topic never piles up.
        if not self.repartition.reader.behind():
            for inputs in self.inputs:
                try:
                    await inputs.feed(round_)
                except errors.TopicAuthorizationFailedError as error:
                    refused.append(error.args[0])
        waiting = sum(inputs.reader.behind() for inputs in self.inputs)
        size = sum(len(record.message.items) for record in messages)
        self._context.backlogged = max(waiting, size) > _BACKLOG_RECORDS
        del messages
        for batch in round_.batches():
            self._progress.busy = (batch.stage, time.monotonic())
            await self._run_batch(batch)
            self._progress.busy = None
        if ends := await self._committer.commit(round_, self._context.commit_listeners):
            self.repartition.note_sent(ends)
            self._progress.saw_kafka()
            self._progress.last_commit_ms = int(time.time() * 1000)
            self._progress.rounds += 1
            self._progress.last_round_seconds = time.monotonic() - began
            self._progress.round_seconds += self._progress.last_round_seconds
        self.committed = {reader: dict(reader.positions) for reader in self._readers}
        return refused
