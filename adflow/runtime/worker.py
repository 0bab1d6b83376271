"""A worker as the edges see it, and the loop that starts it afresh after a failure."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from aiokafka import errors

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel, Item
from adflow.engine.state.shard import View
from adflow.engine.topology import Topology
from adflow.errors import UnavailableError, UserError
from adflow.runtime import failures
from adflow.runtime.assignment import ActiveAssignment, WorkerContext
from adflow.runtime.availability import Availability
from adflow.runtime.session import GroupSession
from adflow.runtime.state_directory import StateDirectory
from adflow.runtime.status import WorkerStatus
from adflow.runtime.task_context import Service

log = logging.getLogger(__name__)

_MAX_BACKOFF_S = 5
# This many failures that are not passing ones, each within the calm time of the last, end the worker.
_MAX_FAILURES = 4
_CALM_S = 120
_STUCK_S = 60
_KAFKA_SILENT_S = 8


class Worker:
    """`run` belongs to the main loop. Everything else may be called from any thread."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.settings = topology.settings
        self.services: list[Service] = []
        self._progress = WorkerStatus()
        self.notes = self._progress.notes
        self._folder: StateDirectory | None = None
        self._session: GroupSession | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_seen_at = time.monotonic()

    def claim_folder(self, path: Path) -> None:
        self._folder = StateDirectory(self.settings, path)

    async def run(
        self, assignor: Any, run_batch: Callable[[Batch], Awaitable[None]], stop: asyncio.Event
    ) -> None:
        """Work until `stop` is set. Raises UserError when starting afresh cannot help."""
        assert self._folder, "claim a folder first"
        self._loop = asyncio.get_running_loop()
        self._beat()
        progress = self._progress
        availability = Availability(self.topology, progress)
        workshop = WorkerContext(
            self.topology, self._folder, progress, availability, run_batch, self.send, self.services
        )
        failed_at, lasting, backoff_s = -math.inf, 0, 0.0
        while not stop.is_set():
            try:
                self._session = GroupSession(workshop, assignor)
                await self._session.run(stop)
                return
            except Exception as raised:
                error = failures.root_cause(raised)
            finally:
                self._session, progress.busy = None, None
                self._close_stores(self._folder)
            cause = failures.explain(error)
            if time.monotonic() - failed_at > _CALM_S:
                lasting = 0
            if progress.failure is None:
                backoff_s = 0
            if refused := [topic for topic in failures.refused_topics(error) if availability.covers(topic)]:
                for topic in refused:
                    availability.refuse(topic)
            elif not failures.is_passing(error):
                failed_at, lasting = time.monotonic(), lasting + 1
                # A worker that has run had the right settings, so it tries again even after a refusal.
                if isinstance(error, UserError) and not progress.rounds:
                    raise error
                if lasting == _MAX_FAILURES:
                    log.debug("The last failure", exc_info=error)
                    raise UserError(f"giving up after {lasting} failures in a row: {cause}") from error
            if cause != progress.failure:
                log.warning("Starting afresh: %s", cause, exc_info=error if failures.is_bug(error) else None)
            if failures.is_corruption(error):
                log.warning("Rebuilding the tables in %s from Kafka", self._folder.path)
                for shard in range(self.settings.partitions):
                    self._folder.wipe(shard)
            progress.phase, progress.failure = "connecting", cause
            progress.restarts += 1
            backoff_s = min(_MAX_BACKOFF_S, backoff_s * 2 + 0.25)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), backoff_s)

    def view(self, shard: int) -> View:
        """The committed rows of one of this worker's shards."""
        context = self._tenure().context
        if context is None or shard not in context.stores:
            raise UnavailableError(f"partition {shard} is not ready on this worker; try again shortly")
        return context.view(shard)

    def owners(self) -> dict[int, str | None]:
        """The address of each shard's worker, or None for this one."""
        assignment = self._tenure().assignment
        owners = {**assignment.urls, **dict.fromkeys(assignment.shards)}
        if len(owners) < self.settings.partitions:
            raise UnavailableError(
                "two workers give the same address; start each with its own --web-host or port"
            )
        return dict(sorted(owners.items()))

    async def send(self, channel: Channel[Item], shard: int, items: Sequence[Item]) -> None:
        """Send a message to a stage through Kafka. After an UnavailableError it may still arrive."""
        session, loop = self._session, self._loop
        if session is None or session.tenure is None or loop is None:
            raise UnavailableError(self._why_not_running())
        try:
            await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(session.send(channel.record(shard, items)), loop)
            )
        except (errors.KafkaError, TimeoutError) as error:
            raise UnavailableError(failures.explain(error)) from None

    def status(self) -> dict[str, Any]:
        progress = dict(vars(self._progress))
        del progress["kafka_seen_at"], progress["busy"]
        tenure = self._session and self._session.tenure
        stores = list(self._folder.stores.values()) if self._folder else []
        return {
            name: dict(value) if isinstance(value, dict) else value for name, value in progress.items()
        } | {
            "shards": sorted(tenure.assignment.shards) if tenure else [],
            "state_bytes": sum(store.size_bytes() for store in stores),
        }

    def problem(self, probe: Literal["health", "ready"]) -> str | None:
        """Why the probe fails. A worker that waits for Kafka is healthy, but not ready."""
        progress, now = self._progress, time.monotonic()
        if (busy := progress.busy) and now - busy[1] > _STUCK_S:
            return f"the agent {busy[0]} has been stuck for {now - busy[1]:.0f} s"
        if now - self._loop_seen_at > _STUCK_S:
            return f"the worker has been stuck for {now - self._loop_seen_at:.0f} s"
        if probe == "health":
            return None
        if progress.phase != "running":
            return self._why_not_running()
        if now - progress.kafka_seen_at > _KAFKA_SILENT_S:
            return f"Kafka has not answered for {now - progress.kafka_seen_at:.0f} s"
        return None

    def _tenure(self) -> ActiveAssignment:
        if tenure := self._session and self._session.tenure:
            return tenure
        raise UnavailableError(self._why_not_running())

    def _why_not_running(self) -> str:
        progress = self._progress
        return f"the worker is {progress.phase}" + (f": {progress.failure}" if progress.failure else "")

    def _beat(self) -> None:
        self._loop_seen_at = time.monotonic()
        asyncio.get_running_loop().call_later(5, self._beat)

    @staticmethod
    def _close_stores(folder: StateDirectory) -> None:
        while folder.stores:
            try:
                folder.close()
            except Exception as error:  # rocksdict has no narrower class
                log.warning("Could not save a partition's tables, which Kafka will restore: %s", error)
