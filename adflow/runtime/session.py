"""One connection to Kafka, from joining the group to leaving it. Any failure ends it."""

import asyncio
import logging
from typing import Any

from aiokafka import errors

from adflow.engine.channel import RepartitionRecord
from adflow.errors import UnavailableError
from adflow.runtime.assignment import ActiveAssignment, WorkerContext
from adflow.runtime.assignor import Assignor
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_admin, new_producer
from adflow.runtime.kafka.topics import check_log_starts, ensure_internal_topics, topic_name
from adflow.runtime.manifest import check_pinned, claim_format, claim_retention, find_manifest, require_whole
from adflow.runtime.membership import Assignment, Membership
from adflow.runtime.plan import Plan
from adflow.runtime.repartition import encode_record
from adflow.runtime.tasks import cancel, run_beside

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 60
# The time that a round gets to commit, at a rebalance or a stop. After that the next owner does it again.
_FINISH_ROUND_S = 3
_REBALANCE_TIMEOUT_S = 45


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
