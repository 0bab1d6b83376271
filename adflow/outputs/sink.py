"""What an output must offer to be kept up to date."""

import secrets
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from adflow.engine.state.table import Table
from adflow.runtime.task_context import TaskContext

# The longest that a server may take over one request.
TIMEOUT_S = 15

# The newest value of each changed key. None stands for a deleted row.
Changes = dict[Table, dict[str, Any]]
Topic = Literal["results", "changelog"]


class Place(NamedTuple):
    """How far an output holds one shard. It is kept there, so it is lost or restored with the rows."""

    offset: int = 0
    # Random and new at every write, so a writer learns of any write but its own.
    stamp: str = ""


Places = dict[int, Place]


def new_stamp() -> str:
    return secrets.token_hex(8)


class PlaceMovedError(Exception):
    """The stored places are not the expected ones: the output was emptied, restored or written by another."""


class Sink(Protocol):
    """One connection to an output, for the shards of one context. It is not used again after any error."""

    async def places(self) -> Places:
        """The stored place of each of the context's shards."""

    async def tend(self) -> list[Changes]:
        """Do what is needed every second even with no traffic, and give any steps to write."""

    async def write(self, changes: Changes, old: Places, new: Places) -> None:
        """Write the rows and move the places in one atomic step, or raise PlaceMovedError."""


@dataclass(frozen=True)
class Outlet:
    """An output, and the pace that suits it."""

    name: str
    # Turns the errors of its block into a UserError that names the cause and the fix.
    open: Callable[[TaskContext], AbstractAsyncContextManager[Sink]]
    topic: Topic
    tables: Collection[Table]
    # Whether it deletes the rows that the tables delete.
    tombstones: bool
    # How long changes are gathered between writes, usually and under a backlog.
    pause_s: float
    backlog_pause_s: float
    # Where one key is more work or memory than one plain row, how many times more.
    weights: Mapping[Table, int] = field(default_factory=dict)
