"""How agents send items to each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from adflow.lazy import pl

Item = TypeVar("Item")


@dataclass(frozen=True)
class Channel(Generic[Item]):
    """Carries one kind of item to one agent. Both names are stored in Kafka, so neither may change.

    An item is a JSON value under 900 kB. It may cross Kafka, which turns its tuples into lists, or be handed
    over as it is, so neither side may change it. Items from one shard to one agent keep their order.
    """

    stage: str
    kind: str

    def record(self, shard: int, items: Sequence[Item], day: str = "") -> RepartitionRecord:
        return RepartitionRecord(self.stage, shard, Message(self.kind, day, items))


class Message(NamedTuple):
    """Some items of one channel. Kafka may deliver a large message as several smaller ones."""

    kind: str
    day: str
    items: Sequence[Any]
    # A message with a frame has one item, which says what all of the frame's rows are about.
    frame: pl.DataFrame | None = None

    @property
    def size(self) -> int:
        return len(self.items if self.frame is None else self.frame)


class RepartitionRecord(NamedTuple):
    """A message, with the agent and the shard that it is for."""

    stage: str
    shard: int
    message: Message


# To the agent that closes days. An item is the name of the job that has seen a day, or has done a step of it.
DAY_SEEN: Channel[str] = Channel("calendar", "seen")
STEP_DONE: Channel[str] = Channel("calendar", "done")
# From an operator. An item is the name of a job that is to close every day through the message's day, alone
# or with the command's origin, for the audit.
CLOSE_THROUGH: Channel[str | tuple[str, Any]] = Channel("calendar", "close_through")


def close_commands(stage: str) -> Channel[tuple[str, int]]:
    """Every agent has this channel. An item is a step of closing a day, and the day's deadline."""
    return Channel(stage, "order")


def replays(stage: str) -> Channel[Sequence[Any]]:
    """Every agent that reads a topic has this channel, for the rejects that an operator sends again."""
    return Channel(stage, "replay")
