"""A worker's status. The HTTP thread reads it. The main loop writes it, and a source's agent its warnings.

The names of the fields are keys of `/api/status`, so they may not change.
"""

import logging
import time
from dataclasses import dataclass, field
from typing import Any, Literal

log = logging.getLogger(__name__)


@dataclass
class WorkerStatus:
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
