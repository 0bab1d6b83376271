"""One connection to Kafka, from joining the group to leaving it. Any failure ends it."""

import asyncio
from typing import Any

from aiokafka import errors

from adflow.engine.channel import RepartitionRecord
from adflow.errors import UnavailableError
from adflow.runtime.assignment import ActiveAssignment, WorkerContext
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_admin, new_producer
from adflow.runtime.kafka.topics import ensure_internal_topics, topic_name
from adflow.runtime.manifest import check_pinned
from adflow.runtime.membership import Assignment, Membership
from adflow.runtime.repartition import encode_record
from adflow.runtime.tasks import cancel, run_beside

_CONNECT_TIMEOUT_S = 60
# The time that a round gets to commit, at a rebalance or a stop. After that the next owner does it again.
_FINISH_ROUND_S = 3
_REBALANCE_TIMEOUT_S = 45


class GroupSession:
    def __init__(self, workshop: WorkerContext, assignor: Any) -> None:
        self.tenure: ActiveAssignment | None = None
        self._workshop = workshop
        self._settings = workshop.topology.settings
        self._membership = Membership(self._settings, assignor, self._begin_tenure, self._end_tenure)
        # Each client is made just before it starts: aiokafka logs an error for one that it never closed.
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
                self._epoch = await check_pinned(
                    settings, await ensure_internal_topics(self._admin, settings)
                )
            self._workshop.progress.phase = "rebalancing"
            async with self._membership.open():
                try:
                    taking_part = self._membership.take_part(self._workshop.folder.last_member)
                    await run_beside(stop.wait(), taking_part, self._limit_rebalances(), self._failure)
                finally:
                    self._ending = True
                    await self._end_tenure()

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
            waited_s = waited_s + 1 if self._workshop.progress.phase == "rebalancing" else 0
        raise UnavailableError(f"Kafka has not let it join the group for {_REBALANCE_TIMEOUT_S} s")

    def _begin_tenure(self, assignment: Assignment) -> None:
        self._workshop.folder.note_member(assignment.member_id)
        if not self._ending:
            self.tenure = ActiveAssignment(self._workshop, assignment)
            self._running = asyncio.create_task(self.tenure.run(self._membership, self._admin, self._epoch))
            self._running.add_done_callback(self._note_failure)

    async def _end_tenure(self) -> None:
        tenure, running = self.tenure, self._running
        self._workshop.progress.phase = "stopping" if self._ending else "rebalancing"
        if tenure and running:
            tenure.stop.set()
            try:
                if tenure.context:
                    await asyncio.wait([running], timeout=_FINISH_ROUND_S)
            finally:
                await cancel([running])
                self.tenure = None

    def _note_failure(self, running: asyncio.Task[None]) -> None:
        if not running.cancelled() and (error := running.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)
