"""What a worker tells of itself. The main loop writes it, and the HTTP thread reads it."""

import logging
import time
from dataclasses import dataclass, field
from typing import Any, Literal

log = logging.getLogger(__name__)


@dataclass
class WorkerStatus:
    phase: Literal["connecting", "rebalancing", "restoring", "running", "stopping"] = "connecting"
    # Why the worker last started afresh; None once it runs again.
    failure: str | None = None
    restarts: int = 0
    # Log offsets left to restore.
    to_restore: int = 0
    # Offsets not yet committed in this worker's partitions, by topic.
    lag: dict[str, int] = field(default_factory=dict)
    # Why a job reads nothing, by job.
    paused: dict[str, str] = field(default_factory=dict)
    # By topic, when most of it is being rejected.
    warnings: dict[str, str] = field(default_factory=dict)
    # All that was in Kafka at this time has been read by this worker and committed.
    caught_up_ms: int | None = None
    last_commit_ms: int | None = None
    rounds: int = 0
    round_seconds: float = 0
    last_round_seconds: float = 0
    # The edges' own entries, such as an output's delay.
    notes: dict[str, Any] = field(default_factory=dict)
    # By the monotonic clock: when Kafka last answered, and when the running agent began.
    kafka_seen_at: float = field(default_factory=time.monotonic)
    busy: tuple[str, float] | None = None

    def begin_running(self, shards: list[int]) -> None:
        self.phase, self.failure = "running", None
        self.saw_kafka()
        log.info("Ready, with partitions: %s", ", ".join(map(str, shards)) or "none")

    def saw_kafka(self) -> None:
        self.kafka_seen_at = time.monotonic()
