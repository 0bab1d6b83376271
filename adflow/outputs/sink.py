"""A sink is the part of an output that runs in a worker, and writes the tables' changes."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from adflow.engine.state.table import Table
from adflow.runtime.task_context import TaskContext

# The longest that a server may take over one request.
TIMEOUT_S = 15

# By table, the newest value of each changed key. None stands for a deleted row.
Updates = dict[Table, dict[str, Any]]
Log = Literal["results", "changelog"]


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
