"""What one sink tells the log and the worker's status."""

import logging
import time

from adflow.errors import UserError
from adflow.outputs.sink import SinkSpec
from adflow.runtime.task_context import TaskContext

log = logging.getLogger("adflow.outputs")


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
