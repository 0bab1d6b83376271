"""The life of one assignment: fence, restore, then run rounds until it is revoked."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.job import Source
from adflow.engine.round import Round
from adflow.engine.state.migrations import migrate_page
from adflow.engine.state.shard import Shard
from adflow.engine.topology import Topology
from adflow.runtime.availability import Availability
from adflow.runtime.clock import Clock
from adflow.runtime.commit import Committer
from adflow.runtime.copies import Copies
from adflow.runtime.fencing import writing
from adflow.runtime.inputs import Inputs
from adflow.runtime.kafka.batch_limits import BatchLimits
from adflow.runtime.kafka.reader import reading
from adflow.runtime.membership import Assignment, Membership
from adflow.runtime.monitor import Monitor
from adflow.runtime.poll_loop import PollLoop
from adflow.runtime.repartition import RepartitionConsumer
from adflow.runtime.restore import restore
from adflow.runtime.round_size import RoundSize
from adflow.runtime.state_directory import StateDirectory
from adflow.runtime.status import WorkerStatus
from adflow.runtime.task_context import Send, Service, TaskContext
from adflow.runtime.tasks import run_beside

log = logging.getLogger(__name__)

_FENCE_TIMEOUT_S = 30


@dataclass(frozen=True)
class WorkerContext:
    """What a worker keeps from one assignment to the next."""

    topology: Topology
    directory: StateDirectory
    copies: Copies
    status: WorkerStatus
    availability: Availability
    run_batch: Callable[[Batch], Awaitable[None]]
    send: Send
    services: Sequence[Service]
    round_size: RoundSize = field(default_factory=RoundSize)
    batch_limits: BatchLimits = field(default_factory=BatchLimits)


class ActiveAssignment:
    def __init__(self, worker: WorkerContext, assignment: Assignment) -> None:
        self.assignment = assignment
        # Set while the shards are restored and may be read.
        self.context: TaskContext | None = None
        self.stop = asyncio.Event()
        # Whether its copies have yet to catch up, or to be taken over.
        self.warming = bool(assignment.copies)
        self._worker = worker

    async def run(self, membership: Membership, admin: Any, epoch: str) -> None:
        """Returns after `stop` is set and the current round is committed. May be cancelled at any point."""
        worker, indexes = self._worker, sorted(self.assignment.shards)
        settings, directory, status = worker.topology.settings, worker.directory, worker.status
        status.lag, status.caught_up_ms = {}, None
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            if not indexes:
                status.begin_running(indexes)
                await run_beside(self.stop.wait(), _stand_by(admin, status), *self._keep_copies(membership))
                return
            async with asyncio.timeout(_FENCE_TIMEOUT_S):
                writer = await enter(writing(worker.topology, indexes[0]))
                if not await membership.is_current(self.assignment):
                    return
            status.phase = "restoring"
            checkpoints, ends = await restore(settings, admin, directory, epoch, indexes, status)

            stores = {index: directory.open(index) for index in indexes}
            shards = {index: Shard(index, store) for index, store in stores.items()}
            context = TaskContext(worker.topology, epoch, stores, checkpoints, worker.send, status.notes)
            repartition = RepartitionConsumer(settings, await enter(reading(settings)), shards)
            await repartition.open(ends)
            inputs = [
                Inputs(worker.topology, sources, await enter(reading(settings)), shards, status, admin)
                for sources in _reader_groups(worker.topology)
            ]
            committer = Committer(settings, writer, admin, worker.batch_limits, shards, checkpoints)
            while True:
                round_ = Round(worker.topology, shards, (), int(time.time() * 1000))
                if not migrate_page(shards.values(), settings, round_.now_ms, round_.outbox):
                    break
                repartition.hold_back(await committer.commit(round_, ()))
                status.saw_kafka()
            poll_loop = PollLoop(
                context, shards, repartition, inputs, committer, worker.run_batch, status, worker.round_size
            )
            true_ends = await enter(reading(settings, isolation_level="read_uncommitted"))
            clock = Clock(settings, admin, indexes[0], status)
            monitor = Monitor(poll_loop, membership, admin, true_ends, clock, status)
            self.context = context
            try:
                services = (service(context) for service in worker.services)
                await run_beside(
                    poll_loop.run(admin, worker.availability, worker.batch_limits, self.stop),
                    monitor.run(),
                    *services,
                    *self._keep_copies(membership),
                )
            finally:
                self.context = None
            await monitor.publish_positions()

    def _keep_copies(self, membership: Membership) -> list[Awaitable[None]]:
        assignment, copies = self.assignment, self._worker.copies
        followed, inherits = assignment.copies, assignment.inherits

        def on_level(level: set[int]) -> None:
            if inherits and inherits <= level:
                membership.rebalance()
            elif level.issuperset(followed):
                self.warming = False

        if followed:
            log.info("Keeping copies of partitions: %s", ", ".join(map(str, followed)))
        return [copies.follow(followed, on_level), copies.tidy({*assignment.shards, *followed})]


async def _stand_by(admin: Any, status: WorkerStatus) -> None:
    """A worker with no shard only checks that Kafka answers."""
    while True:
        await admin.describe_cluster()
        status.saw_kafka()
        await asyncio.sleep(2)


def _reader_groups(topology: Topology) -> list[dict[str, Source]]:
    """The sources of the jobs that run, grouped so that no reader needs two positions in one topic."""
    groups: list[dict[str, Source]] = []
    for name, stage in topology.stages.items():
        if (source := stage.source) and topology.job_of[name] in topology.settings.jobs:
            free = [group for group in groups if all(other.topic != source.topic for other in group.values())]
            if free:
                free[0][name] = source
            else:
                groups.append({name: source})
    return groups
