"""What one output tells the log and the worker's status."""

import logging
import time
from typing import Any

from adflow.errors import UserError

log = logging.getLogger("adflow.sinks")


class Status:
    def __init__(self, name: str, notes: dict[str, Any]) -> None:
        self._name = name
        self._notes = notes
        before = notes.get("sinks", {}).get(name, {})
        self._error: str | None = before.get("error")
        self._logged = self._error
        self._rows: int = before.get("rows", 0)
        self._behind = 0
        # Every change that was committed by this moment is in the output.
        self.level_at = time.monotonic() - before.get("delay_s", 0)
        self._publish("failing" if self._error else "starting")

    def wrote(self, keys: int) -> None:
        self._rows += keys

    def level(self, moment: float) -> None:
        self.level_at = moment
        if self._logged:
            log.info("The %s output works again", self._name)
        self._error = self._logged = None

    def working(self, behind: int, catching_up: bool) -> None:
        self._behind = behind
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
        delay_s = 0 if state == "ok" and not self._behind else round(time.monotonic() - self.level_at, 3)
        note = {
            "state": state,
            "error": self._error,
            "behind": self._behind,
            "delay_s": delay_s,
            "rows": self._rows,
        }
        # Replaced whole, since the web server's thread reads it.
        self._notes["sinks"] = self._notes.get("sinks", {}) | {self._name: note}
