"""What the parts of a worker share: its status, and what a background service such as a sink may use."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from adflow.engine.channel import Channel, Item
from adflow.engine.state.shard import Changes, Shard, View
from adflow.engine.state.store import Store
from adflow.engine.topology import Topology
from adflow.runtime.state_directory import Checkpoint
from adflow.settings import Settings

log = logging.getLogger(__name__)


@dataclass
class WorkerStatus:
    """The HTTP thread reads it. The main loop writes it, and a source's agent its warnings.

    The names of the fields are keys of `/api/status`, so they may not change.
    """

    phase: Literal["connecting", "rebalancing", "restoring", "running", "stopping"] = "connecting"
    # Why the worker last reconnected. It is None once the worker runs again.
    failure: str | None = None
    restarts: int = 0
    # Log offsets left to restore.
    to_restore: int = 0
    # By shard that it follows for another worker: the log offsets that its copy lacks.
    copies: dict[str, int] = field(default_factory=dict)
    # Offsets not yet committed in this worker's partitions, by topic.
    lag: dict[str, int] = field(default_factory=dict)
    # Why a job reads nothing, by job.
    paused: dict[str, str] = field(default_factory=dict)
    # Under a topic's name when most of it is being rejected, and otherwise under "TOPIC: what".
    warnings: dict[str, str] = field(default_factory=dict)
    # All that was in Kafka at this time has been read by this worker and committed.
    caught_up_ms: int | None = None
    last_commit_ms: int | None = None
    rounds: int = 0
    round_seconds: float = 0
    last_round_seconds: float = 0
    # What the outputs and services report, such as an output's delay.
    notes: dict[str, Any] = field(default_factory=dict)
    # By the monotonic clock: when Kafka last answered, and when the running agent began.
    kafka_seen_at: float = field(default_factory=time.monotonic)
    busy: tuple[str, float] | None = None

    def begin_running(self, shards: list[int]) -> None:
        self.phase, self.failure = "running", None
        self.saw_kafka()
        if not shards:
            self.paused = {}
        log.info("Ready, with partitions: %s", ", ".join(map(str, shards)) or "none")

    def warn(self, key: str, warning: str | None) -> None:
        """Show a warning, and log it if it is new. An empty one removes the key's warning."""
        if not warning:
            self.warnings.pop(key, None)
        elif self.warnings.get(key) != warning:
            self.warnings[key] = warning
            log.warning("%s", warning)

    def forget(self, job: str, topic: str) -> None:
        """Drop what an earlier assignment said of a job's input topic."""
        self.paused.pop(job, None)
        self.warnings = {key: text for key, text in self.warnings.items() if not key.startswith(f"{topic}:")}

    def saw_kafka(self) -> None:
        self.kafka_seen_at = time.monotonic()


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
