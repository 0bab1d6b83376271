"""A worker as HTTP and Faust see it, and the loop that restarts its group session after a failure."""

import asyncio
import faulthandler
import logging
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NoReturn

from aiokafka import errors
from rocksdict import DbClosedError

from adflow.engine.access.tokens import WorkerKeys
from adflow.engine.batch import Batch
from adflow.engine.channel import Channel, Item
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table
from adflow.engine.topology import Topology
from adflow.errors import UnavailableError, UnknownMessageError, UserError
from adflow.logs import Redactor
from adflow.runtime.context import Service, WorkerStatus
from adflow.runtime.membership import Assignor
from adflow.runtime.poll_loop import Availability
from adflow.runtime.restore import Copies
from adflow.runtime.session import ActiveAssignment, GroupSession, WorkerContext
from adflow.runtime.state_directory import StateDirectory
from adflow.runtime.tasks import explain, is_bug, is_corruption, is_passing, refused_topics, root_cause

log = logging.getLogger(__name__)

_BEAT_S = 5.0
# The main loop may be blocked for this long, or the process stopped by a signal.
_BLOCKED_S = 120.0
# Every wait for Kafka ends well within this time, and is then begun again.
_IDLE_S = 300.0
_EXIT_S = 4.0

_MAX_BACKOFF_S = 5
# The worker exits after this many failures that are not transient, each within _CALM_S of the last.
_MAX_FAILURES = 4
_CALM_S = 120
_STUCK_S = 60
_KAFKA_SILENT_S = 8
_OTHER_VERSION = (
    "the group has workers of another version of adflow; this one takes over when the last of them stops"
)


def watch(signs_of_life: Callable[[], object], on_beat: Callable[[], None]) -> None:
    """From now on, exit with 1 if the running loop is blocked, or if `signs_of_life` stays the same."""
    loop = asyncio.get_running_loop()

    def beat(last_signs: object, idle_s: float) -> None:
        # This timer runs in a thread of C, so it fires even while a library holds the GIL. It prints
        # "Timeout" and each thread's stack to standard error.
        faulthandler.dump_traceback_later(_BLOCKED_S, exit=True, file=2)
        on_beat()
        signs = signs_of_life()
        # Counting beats leaves out any time for which the process was stopped.
        idle_s = idle_s + _BEAT_S if signs == last_signs else 0
        if idle_s >= _IDLE_S:
            waits = sorted({str(task.get_stack()[-1:]) for task in asyncio.all_tasks()})
            log.critical("Exiting, as the worker has done nothing for %.0f s. It waits at %s", idle_s, waits)
            exit_now(1)
        loop.call_later(_BEAT_S, beat, signs, idle_s)

    beat(None, 0)


def limit_exit(code: int) -> None:
    """End the process soon, even if a library's shutdown waits. Call it once all that matters is closed."""

    def end() -> None:
        log.warning("Exiting, though some thread has not finished")
        exit_now(code)

    timer = threading.Timer(_EXIT_S, end)
    timer.daemon = True
    timer.start()


def exit_now(code: int) -> NoReturn:
    """Flush the log and end the process, with no other clean-up."""
    logging.shutdown()
    os._exit(code)


class Worker:
    """`run` belongs to the main loop. Everything else may be called from any thread."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.settings = topology.settings
        self._redact = Redactor(self.settings).without_values
        self.services: list[Service] = []
        self.keys = WorkerKeys()
        self._status = WorkerStatus()
        self.notes = self._status.notes
        self._directory: StateDirectory | None = None
        self._session: GroupSession | None = None
        self._assignor: Assignor | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_seen_at = time.monotonic()

    def claim_folder(self, path: Path) -> None:
        self._directory = StateDirectory(self.settings, path)

    @property
    def folder(self) -> Path:
        assert self._directory, "call claim_folder first"
        return self._directory.path

    @property
    def stands_by(self) -> bool:
        """Whether it gets no partition, because its settings differ from those in force."""
        return bool(self._assignor and self._assignor.own_disagreement)

    async def run(self, url: str, run_batch: Callable[[Batch], Awaitable[None]], stop: asyncio.Event) -> None:
        """Work until `stop` is set. Raises UserError when a restart cannot help."""
        assert self._directory, "call claim_folder first"
        self._loop = asyncio.get_running_loop()
        copies = Copies(self.settings, self._directory, self._status)
        self._assignor = Assignor(self.topology, url, self.keys, copies)
        watch(self._signs_of_life, self._note_loop_alive)
        status = self._status
        availability = Availability(self.topology, status)
        context = WorkerContext(
            self.topology, self._directory, copies, status, availability, run_batch, self.send, self.services
        )
        failed_at, lasting, backoff_s = -math.inf, 0, 0.0
        while not stop.is_set():
            try:
                self._session = GroupSession(context, self._assignor)
                await self._session.run(stop)
                return
            except Exception as raised:
                error = root_cause(raised)
            finally:
                self._session, status.busy = None, None
                self._close_stores(self._directory)
            cause = explain(error)
            if is_bug(error):
                cause = self._redact(cause)
            if time.monotonic() - failed_at > _CALM_S:
                lasting = 0
            if status.failure is None:
                backoff_s = 0
            if isinstance(error, errors.InconsistentGroupProtocolError):
                cause = _OTHER_VERSION
            elif refused := [topic for topic in refused_topics(error) if availability.covers(topic)]:
                for topic in refused:
                    availability.refuse(topic)
            elif not is_passing(error):
                failed_at, lasting = time.monotonic(), lasting + 1
                # A worker that has run had the right settings, so it tries again even after a refusal.
                if isinstance(error, UnknownMessageError if status.rounds else UserError):
                    raise error
                if lasting == _MAX_FAILURES:
                    log.debug("The last failure", exc_info=error)
                    raise UserError(f"giving up after {lasting} failures in a row: {cause}") from error
            if cause != status.failure:
                log.warning("Restarting: %s", cause, exc_info=error if is_bug(error) else None)
            if is_corruption(error):
                log.warning("Rebuilding the tables in %s from Kafka", self._directory.path)
                for shard in range(self.settings.partitions):
                    self._directory.wipe(shard)
            status.phase, status.failure = "connecting", cause
            status.restarts += 1
            backoff_s = min(_MAX_BACKOFF_S, backoff_s * 2 + 0.25)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), backoff_s)

    def view(self, shard: int) -> View:
        """The committed rows of one of this worker's shards."""
        context = self._active_assignment().context
        if context is None or shard not in context.stores:
            raise UnavailableError(f"partition {shard} is not ready on this worker; try again shortly")
        return context.view(shard)

    def owners(self) -> dict[int, str | None]:
        """The address of each shard's worker, or None for this one."""
        assignment = self._active_assignment().assignment
        plan = assignment.plan
        if plan.waits:
            raise UnavailableError(plan.why_waiting())
        names = set(plan.owners.values())
        if len({plan.urls[name] for name in names}) < len(names):
            raise UnavailableError(
                "two workers give the same address; start each with its own --web-host or port"
            )
        owners = sorted(plan.owners.items())
        return {shard: None if shard in assignment.shards else plan.urls[name] for shard, name in owners}

    def others(self) -> list[str]:
        """The addresses of the other workers that own a shard or keep a copy of one."""
        active = self._session and self._session.active
        if not active:
            return []
        plan = active.assignment.plan
        names = set(plan.owners.values()).union(*plan.copies.values()) - {active.assignment.member_id}
        return sorted({plan.urls[name] for name in names})

    async def send(self, channel: Channel[Item], shard: int, items: Sequence[Item], day: str = "") -> None:
        """Send a message to a stage through Kafka. After an UnavailableError it may still arrive."""
        session, loop = self._session, self._loop
        if session is None or session.active is None or loop is None:
            raise UnavailableError(self._why_not_running())
        if self.stands_by:
            raise UnavailableError("the worker stands by, as its settings differ; try again")
        try:
            await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(session.send(channel.record(shard, items, day)), loop)
            )
        except (errors.KafkaError, TimeoutError) as error:
            raise UnavailableError(explain(error)) from None

    async def fetch(self, table: Table, shard: int, key: str, offset: int | None) -> bytes | None:
        """As `Cluster.fetch`. Any worker can read any shard's archive."""
        session, loop = self._session, self._loop
        if session is None or session.active is None or loop is None:
            raise UnavailableError(self._why_not_running())
        if offset is None:
            return None
        fetching = session.fetch(shard, (table.code + key).encode(), offset)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(fetching, loop))

    def status(self) -> dict[str, Any]:
        fields = {
            name: dict(value) if isinstance(value, dict) else value
            for name, value in dict(vars(self._status)).items()
            if name not in ("kafka_seen_at", "busy")
        }
        fields |= {name: self._redact(fields[name]) for name in ("warnings", "paused", "notes")}
        active = self._session and self._session.active
        if active and self._assignor and self._assignor.disagreements:
            fields["warnings"]["settings"] = f"Settings differ: {'. '.join(self._assignor.disagreements)}"
        state_bytes = 0
        for store in list(self._directory.stores.values()) if self._directory else []:
            with suppress(DbClosedError):  # The main loop may close it meanwhile.
                state_bytes += store.size_bytes()
        return fields | {
            "shards": sorted(active.assignment.shards) if active else [],
            "state_bytes": state_bytes,
        }

    def problem(self, probe: Literal["health", "ready"]) -> str | None:
        """Why the probe fails. A worker that waits for Kafka is healthy, but not ready."""
        status, now = self._status, time.monotonic()
        agent, began_at = status.busy or ("", now)
        if now - began_at > _STUCK_S:
            return f"the agent {agent} has been stuck for {now - began_at:.0f} s"
        if now - self._loop_seen_at > _STUCK_S:
            return f"the worker has been stuck for {now - self._loop_seen_at:.0f} s"
        # A rolling upgrade waits for readiness before it stops the next worker of the old version.
        if probe == "health" or (status.failure == _OTHER_VERSION and status.phase != "restoring"):
            return None
        if status.phase != "running":
            return self._why_not_running()
        if now - status.kafka_seen_at > _KAFKA_SILENT_S:
            return f"Kafka has not answered for {now - status.kafka_seen_at:.0f} s"
        active = self._session and self._session.active
        if active and active.assignment.plan.waits:
            return active.assignment.plan.why_waiting()
        # A rolling restart must not stop the next worker before this one could take over.
        if active and active.warming and not active.assignment.shards:
            return "the worker is warming up, while the others count"
        return None

    def _active_assignment(self) -> ActiveAssignment:
        if active := self._session and self._session.active:
            return active
        raise UnavailableError(self._why_not_running())

    def _why_not_running(self) -> str:
        status = self._status
        return f"the worker is {status.phase}" + (f": {status.failure}" if status.failure else "")

    def _signs_of_life(self) -> object:
        """A value that changes as long as the worker works, or tries to reach Kafka."""
        status = self._status
        return status.busy or (status.phase, status.restarts, status.to_restore, status.kafka_seen_at)

    def _note_loop_alive(self) -> None:
        self._loop_seen_at = time.monotonic()

    @staticmethod
    def _close_stores(directory: StateDirectory) -> None:
        while directory.stores:
            try:
                directory.close()
            except Exception as error:  # rocksdict has no narrower class
                log.warning("Could not save a partition's tables, which Kafka will restore: %s", error)
