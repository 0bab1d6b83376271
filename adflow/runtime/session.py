"""One connection to Kafka, from joining the group to leaving it. Any failure ends it.

For each assignment it fences, restores, and then runs rounds until the assignment is revoked.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiokafka import errors

from adflow.engine.batch import Batch
from adflow.engine.channel import RepartitionRecord
from adflow.engine.job import Source
from adflow.engine.state.migrations import migrate_page
from adflow.engine.state.shard import Shard
from adflow.engine.topology import Round, Topology
from adflow.errors import UnavailableError
from adflow.runtime.commit import Committer, fetch_archived
from adflow.runtime.context import Send, Service, TaskContext, WorkerStatus
from adflow.runtime.fencing import writing
from adflow.runtime.inputs import Inputs
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_admin, new_producer
from adflow.runtime.kafka.reader import reading
from adflow.runtime.kafka.topics import BatchLimits, check_log_starts, ensure_internal_topics, topic_name
from adflow.runtime.manifest import check_pinned, claim_format, claim_retention, find_manifest, require_whole
from adflow.runtime.membership import Assignment, Assignor, Membership
from adflow.runtime.monitor import Clock, Monitor
from adflow.runtime.plan import Plan
from adflow.runtime.poll_loop import Availability, PollLoop, RoundSize
from adflow.runtime.repartition import RepartitionConsumer, encode_record
from adflow.runtime.restore import Copies, restore
from adflow.runtime.state_directory import StateDirectory
from adflow.runtime.tasks import cancel, run_beside
from adflow.settings import Settings

log = logging.getLogger(__name__)

_FENCE_TIMEOUT_S = 30

_CONNECT_TIMEOUT_S = 60
# The time that a round gets to commit, at a rebalance or a stop. After that the next owner does it again.
_FINISH_ROUND_S = 3
_REBALANCE_TIMEOUT_S = 45
# Less input than this is not worth a round before its time.
_GATHER_BYTES = 256 << 10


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
            for index, shard in shards.items():
                shard.read_archive = partial(
                    _read_archive, asyncio.get_running_loop(), settings, admin, index
                )
            context = TaskContext(worker.topology, epoch, stores, checkpoints, worker.send, status.notes)
            repartition = RepartitionConsumer(settings, await enter(reading(settings)), shards)
            await repartition.open(ends)
            input_reader = partial(reading, settings, fetch_mb=16, gather_bytes=_GATHER_BYTES)
            inputs = [
                Inputs(worker.topology, sources, await enter(input_reader()), shards, status, admin)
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


def _read_archive(
    loop: asyncio.AbstractEventLoop, settings: Settings, admin: Any, shard: int, key: bytes, offset: int
) -> bytes | None:
    """It blocks the agents' thread, as a read from RocksDB does."""
    return asyncio.run_coroutine_threadsafe(
        fetch_archived(settings, admin, shard, key, offset), loop
    ).result()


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


class GroupSession:
    def __init__(self, worker: WorkerContext, assignor: Assignor) -> None:
        self.active: ActiveAssignment | None = None
        self._worker = worker
        self._settings = worker.topology.settings
        self._assignor = assignor
        self._membership = Membership(worker.topology, assignor, self._begin_assignment, self._end_assignment)
        # aiokafka logs an error for a client that was never closed, so each is made just before it starts.
        self._admin: Any = None
        self._producer: Any = None
        self._epoch = ""
        self._running: asyncio.Task[None] | None = None
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._ending = False

    async def run(self, stop: asyncio.Event) -> None:
        settings = self._settings
        async with (
            connected(settings, new_admin(settings)) as self._admin,
            connected(settings, new_producer(settings)) as self._producer,
        ):
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                require_whole(settings, manifest := await find_manifest(self._admin, settings))
                counts = await ensure_internal_topics(self._admin, settings)
                self._epoch = await check_pinned(settings, counts)
            self._worker.availability.borrowed = (manifest or {}).get("borrowed", {})
            self._worker.directory.wipe_replaced(self._epoch)
            self._worker.copies.survey(self._epoch)
            self._worker.status.phase = "rebalancing"
            async with self._membership.open():
                try:
                    taking_part = self._membership.take_part(self._worker.directory.last_member)
                    await run_beside(stop.wait(), taking_part, self._limit_rebalances(), self._failure)
                finally:
                    self._ending = True
                    await self._end_assignment()

    async def send(self, record: RepartitionRecord) -> None:
        topic = topic_name(self._settings, "shuffle")
        async with asyncio.timeout(REQUEST_TIMEOUT_S):
            for key, value in encode_record(record):
                try:
                    await self._producer.send_and_wait(topic, value, key, record.shard)
                except errors.OutOfOrderSequenceNumber as error:
                    # An earlier record expired unsent, and Kafka will take no later one from this producer.
                    self._fail(error)
                    raise

    async def fetch(self, shard: int, key: bytes, offset: int) -> bytes | None:
        return await fetch_archived(self._settings, self._admin, shard, key, offset)

    async def _limit_rebalances(self) -> None:
        """aiokafka would try to join for ever, in silence, at the brokers that it last heard of."""
        waited_s = 0
        while waited_s < _REBALANCE_TIMEOUT_S:
            await asyncio.sleep(1)
            waited_s = waited_s + 1 if self._worker.status.phase == "rebalancing" else 0
        raise UnavailableError(f"Kafka has not let it join the group for {_REBALANCE_TIMEOUT_S} s")

    def _begin_assignment(self, assignment: Assignment) -> None:
        self._worker.directory.note_member(assignment.member_id)
        for disagreement in self._assignor.disagreements:
            log.warning("The workers' settings differ: %s", disagreement)
        if waiting := self._assignor.plan.why_waiting():
            log.warning("%s", waiting[0].upper() + waiting[1:])
        if not self._ending:
            self.active = ActiveAssignment(self._worker, assignment)
            self._running = asyncio.create_task(self._run_assignment(self.active))
            self._running.add_done_callback(self._note_failure)

    async def _run_assignment(self, active: ActiveAssignment) -> None:
        if shards := {*active.assignment.shards, *active.assignment.copies}:
            # These are checked at every assignment, because they can change while a worker runs.
            await check_log_starts(self._settings, shards)
            await claim_format(self._settings, self._admin, self._epoch)
        if 0 in active.assignment.shards:
            await claim_retention(self._settings)
        await run_beside(
            active.run(self._membership, self._admin, self._epoch), self._limit_waits(active.assignment.plan)
        )

    async def _limit_waits(self, plan: Plan) -> None:
        if plan.waits:
            await asyncio.sleep(min(until_s for _, until_s in plan.waits.values()) - plan.made_s)
            self._membership.rebalance()

    async def _end_assignment(self) -> None:
        active, running = self.active, self._running
        self._worker.status.phase = "stopping" if self._ending else "rebalancing"
        if active and running:
            active.stop.set()
            try:
                if active.context:
                    await asyncio.wait([running], timeout=_FINISH_ROUND_S)
            finally:
                await cancel([running])
                self.active, self._worker.status.copies = None, {}
            if not self._ending:
                self._worker.copies.note_progress()

    def _note_failure(self, running: asyncio.Task[None]) -> None:
        if not running.cancelled() and (error := running.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)
