"""What a background service, such as a sink, may use while the worker holds its shards."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from adflow.engine.channel import Channel, Item
from adflow.engine.state.shard import Changes, Shard, View
from adflow.engine.state.store import Store
from adflow.engine.topology import Topology
from adflow.runtime.state_directory import Checkpoint
from adflow.settings import Settings


class Send(Protocol):
    async def __call__(self, channel: Channel[Item], shard: int, items: Sequence[Item]) -> None:
        """Send a message to a stage through Kafka, at least once. Raises UnavailableError."""


@dataclass
class TaskContext:
    topology: Topology
    epoch: str
    stores: Mapping[int, Store]
    checkpoints: Mapping[int, Checkpoint]
    send: Send
    notes: dict[str, Any]
    # Whether more input is waiting than one round takes.
    backlogged: bool = False
    # Each is called with a shard's changes as soon as they are committed and stored.
    commit_listeners: list[Callable[[int, list[Changes]], None]] = field(default_factory=list)

    @property
    def settings(self) -> Settings:
        return self.topology.settings

    @property
    def shards(self) -> list[int]:
        return sorted(self.stores)

    def view(self, shard: int) -> View:
        """The shard's committed rows."""
        return View(Shard(shard, self.stores[shard]), self.settings, int(time.time() * 1000))


# A service runs on the main loop until the next rebalance cancels it. If it raises, the worker reconnects.
Service = Callable[[TaskContext], Awaitable[None]]
