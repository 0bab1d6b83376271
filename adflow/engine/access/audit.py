"""What the audit is made of. An entry is read from the row that holds its effect, so both commit together.

A job lists its sources in `audit.SOURCES`. One with few rows reads them all. One with many also writes each
to `audit_index`, in the same batch, so that a page costs the same however long the history is.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypedDict

from adflow.engine.state.shard import Shard, View
from adflow.engine.state.table import Table, join_key, split_key

AUDIT_INDEX = Table(
    "audit_index",
    "k",
    ("source", "age", "user", "id"),
    "What operators did to each user, newest first.",
    sharded_by="user",
)

Action = Literal[
    "ban",
    "unban",
    "allow",
    "close_days",
    "clear_day",
    "apply_rules",
    "apply_ads",
    "credit",
    "reprice",
    "undo",
    "forget",
    "create_token",
    "revoke_token",
]

_END_OF_TIME_MS = 10**14 - 1


class Origin(TypedDict):
    """When a change was asked for, with which token, and why."""

    time_ms: int
    actor: str | None
    reason: str | None


class Entry(NamedTuple):
    time_ms: int
    actor: str | None
    reason: str | None
    action: Action
    # A user, a day, a version of a file, an adjustment's number or a token's name.
    target: str
    # Tells apart the entries of one time and target.
    id: str
    detail: str = ""
    # The clicks that it made invalid and valid, or None for an action that moves none.
    taken_back: int | None = None
    restored: int | None = None
    # False while its work goes on, and the figures may grow.
    settled: bool = True
    # All the clicks that it moved, and the change in what is owed, as exact text. None where not counted.
    clicks: int | None = None
    amount: str | None = None

    @property
    def position(self) -> str:
        return _position(self.time_ms, self.target, self.id)


# Gives one shard's entries beyond a position, in the order of their positions.
Source = Callable[[View, str], Iterable[Entry]]


def in_order(entries: Iterable[Entry], after: str) -> list[Entry]:
    return sorted((entry for entry in entries if entry.position > after), key=lambda entry: entry.position)


def add_to_index(shard: Shard, source: str, time_ms: int, user: str, id_: str, value: Any = True) -> None:
    shard.rows(AUDIT_INDEX).put(join_key(source, _position(time_ms, user, id_)), value)


def is_in_index(view: View, source: str, time_ms: int, user: str, id_: str) -> bool:
    return view.rows(AUDIT_INDEX).get(join_key(source, _position(time_ms, user, id_))) is not None


def read_index(view: View, source: str, after: str) -> Iterator[tuple[str, str, Any]]:
    """The user, id and value of the source's rows beyond a position."""
    for key, value in view.rows(AUDIT_INDEX).scan(source, after=join_key(source, after)):
        _, _, user, id_ = split_key(key)
        yield user, id_, value


def _position(time_ms: int, target: str, id_: str) -> str:
    """Text that sorts the newest entry first."""
    return join_key(f"{_END_OF_TIME_MS - time_ms:014}", target, id_)
