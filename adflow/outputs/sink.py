"""A sink is the part of an output that runs in a worker, and writes the tables' changes.

Sinks write absolute values. An app that has lost its state would replace a count of 900 with 1, and the
output may be the last copy. So a sink writes only to an output that is empty or that already holds offsets of
its own app instance. `adflow resync` hands any other output over, after asking.
One that holds this app's results from before a restore or a repartition is taken over unasked.
"""

import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from adflow.engine.state.table import Table
from adflow.errors import UserError
from adflow.runtime.context import TaskContext
from adflow.runtime.manifest import succeeds

# The longest that a server may take over one request.
TIMEOUT_S = 15

# By table, the newest value of each changed key. None stands for a deleted row.
Updates = dict[Table, dict[str, Any]]
Log = Literal["results", "changelog"]

log = logging.getLogger("adflow.outputs")

# Stored for an output that was found ahead of Kafka's log. New traffic would soon take the log past the
# output's true offsets and hide the loss, but no log reaches this one.
AHEAD_FOR_GOOD = 1 << 62

AHEAD = "it holds newer results than Kafka does, as when Kafka was restored from a backup or lost records"


class SinkOffset(NamedTuple):
    """How far an output holds one shard's log. The output stores it, so a backup has it with the rows."""

    offset: int = 0
    # Random and new at every write, so a writer notices any write but its own.
    stamp: str = ""


SinkOffsets = dict[int, SinkOffset]


def new_stamp() -> str:
    return secrets.token_hex(8)


class OffsetsMovedError(Exception):
    """The stored offsets are not the expected ones: the output was emptied, restored or written to."""


class OffsetKey(NamedTuple):
    app_id: str
    # Random, and new whenever an app of that name starts with nothing in Kafka.
    instance_id: str
    log: Log
    shard: int


class OffsetStore(Protocol):
    """The sink offsets of every app that has written to an output. They tell whose results it holds."""

    async def all(self) -> dict[OffsetKey, int]: ...

    async def put(self, keys: Collection[OffsetKey], offset: int) -> None:
        """Store the offset with a new stamp, so that the sinks of these shards connect again."""

    async def delete(self, keys: Collection[OffsetKey]) -> None: ...


class Sink(Protocol):
    """One connection to an output, for the shards of one task context. It is not used after an error."""

    @property
    def offset_store(self) -> OffsetStore: ...

    async def offsets(self) -> SinkOffsets:
        """The stored offset of each of the context's shards."""

    async def tick(self) -> Sequence[Updates]:
        """Runs every second, with or without traffic. The runner writes the updates that it returns."""

    async def write(self, updates: Updates, old: SinkOffsets, new: SinkOffsets) -> None:
        """Write the rows and move the offsets in one atomic step, or raise OffsetsMovedError."""


@dataclass(frozen=True)
class SinkSpec:
    """What a sink reads, and how often it writes."""

    # As in `adflow status` and the metrics.
    name: str
    # Turns the errors of its block into a UserError that names the cause and the fix.
    open: Callable[[TaskContext], AbstractAsyncContextManager[Sink]]
    log: Log
    # The tables that it copies, each with the work of writing one key, counted in plain rows.
    tables: Mapping[Table, int]
    # The tables whose deleted rows it deletes too.
    tombstones: Collection[Table]
    # How long changes are buffered between writes, usually and under a backlog.
    pause_s: float
    backlog_pause_s: float


class SinkStatus:
    def __init__(self, spec: SinkSpec, context: TaskContext) -> None:
        self._name = spec.name
        self._notes = context.notes
        self._log = spec.log
        self._checkpoints = context.checkpoints
        before = context.notes.get("sinks", {}).get(spec.name, {})
        self._error: str | None = before.get("error")
        self._logged = self._error
        self._rows: int = before.get("rows", 0)
        # By shard, how far the output holds the log. Until it has answered, only new changes count as behind.
        self._offsets = {shard: at.offsets[spec.log] for shard, at in context.checkpoints.items()}
        # Every change that was committed by this moment is in the output.
        self.current_at = time.monotonic() - before.get("delay_s", 0)
        self._publish("failing" if self._error else "starting")

    def wrote(self, keys: int) -> None:
        self._rows += keys

    def current(self, moment: float) -> None:
        self.current_at = moment
        if self._logged:
            log.info("The %s output works again", self._name)
        self._error = self._logged = None

    def working(self, offsets: dict[int, int], catching_up: bool) -> None:
        self._offsets = offsets
        self._publish("catching up" if catching_up or self._error else "ok")

    def failing(self, error: Exception, quietly: bool) -> None:
        """Log a cause once, however often it repeats."""
        expected = isinstance(error, UserError)
        message = str(error) if expected else f"unexpected {type(error).__name__}; see the worker's log"
        if message != self._logged and not quietly:
            self._logged = message
            trace = None if expected else error
            log.warning("The %s output waits, and will catch up: %s", self._name, message, exc_info=trace)
        self._error = message
        self._publish("failing")

    def _publish(self, state: str) -> None:
        behind = sum(at.offsets[self._log] - self._offsets[shard] for shard, at in self._checkpoints.items())
        delay_s = 0 if state == "ok" and not behind else round(time.monotonic() - self.current_at, 3)
        note = {
            "state": state,
            "error": self._error,
            "behind": behind,
            "delay_s": delay_s,
            "rows": self._rows,
        }
        # Replaced whole, since the web server's thread reads it.
        self._notes["sinks"] = self._notes.get("sinks", {}) | {self._name: note}


def refusal(cause: str) -> str:
    return (
        f"{cause}. adflow leaves it untouched; check ADFLOW_KAFKA, ADFLOW_APP_ID and the output's address, "
        "or back it up and run `adflow resync` to write this app's results there"
    )


@dataclass
class Ownership:
    """An output's sink offsets, as one app instance sees them. The id is None before its first start."""

    store: OffsetStore
    app_id: str
    instance_id: str | None
    offsets: dict[OffsetKey, int]

    @classmethod
    async def read(cls, store: OffsetStore, app_id: str, instance_id: str | None) -> "Ownership":
        return cls(store, app_id, instance_id, await store.all())

    @property
    def ours(self) -> dict[OffsetKey, int]:
        us = (self.app_id, self.instance_id)
        return {key: offset for key, offset in self.offsets.items() if (key.app_id, key.instance_id) == us}

    @property
    def other_instances(self) -> list[OffsetKey]:
        """The offsets of other states under this app's name."""
        return sorted(
            k for k in self.offsets if k.app_id == self.app_id and k.instance_id != self.instance_id
        )

    @property
    def is_inherited(self) -> bool:
        """Whether it has yet to be taken over from an earlier state, and holds no unrelated one."""
        earlier = [succeeds(self.instance_id or "", key.instance_id) for key in self.other_instances]
        return not self.ours and bool(earlier) and all(earlier)

    @property
    def other_apps(self) -> str:
        return ", ".join(sorted({key.app_id for key in self.offsets} - {self.app_id}))

    def foreign(self, *, sharing: bool = False) -> str | None:
        """Whose results these are, if this instance has never written here. `sharing` excuses other apps."""
        if self.ours:
            return None
        if self.other_instances:
            return (
                f"it holds the results of another state of the app {self.app_id}, "
                "as when Kafka's data was lost or this is another cluster"
            )
        return f"it holds the results of the app {self.other_apps}" if self.offsets and not sharing else None

    def is_ahead(self, ends: Mapping[tuple[Log, int], int]) -> bool:
        """`ends` are by log and shard, and must have been read after the offsets."""
        return any(
            offset > ends.get((key.log, key.shard), AHEAD_FOR_GOOD - 1) for key, offset in self.ours.items()
        )

    async def rewind(self, shards: Iterable[tuple[Log, int]] = ()) -> None:
        """Have the workers write everything again. Naming `shards` makes the output this instance's."""
        assert self.instance_id
        claimed = {OffsetKey(self.app_id, self.instance_id, log, shard) for log, shard in shards}
        ours = {key for key, offset in self.ours.items() if claimed or offset < AHEAD_FOR_GOOD}
        await self.store.put(ours | claimed, 0)
