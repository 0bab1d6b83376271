"""How much work a round may take on. It shrinks when rounds are slow, and grows back when they are quick."""

import logging

from adflow.runtime.inputs import ROUND_RECORDS

log = logging.getLogger(__name__)

# This is well within the 10 s that the group waits for a worker in a rebalance.
_TARGET_S = 4
# The time of a small round may not depend on its size at all, as when Kafka is far away. So only a failure
# makes a round smaller than this, and it grows back to this size while it takes less than `_SMALL_ROUND_S`.
_SMALL_RECORDS = 1000
_SMALL_ROUND_S = 10


class RoundSize:
    """A worker keeps one for its lifetime, so a round that failed is retried smaller after a restart."""

    def __init__(self) -> None:
        self.records = ROUND_RECORDS

    @property
    def share(self) -> float:
        """The factor for every other limit of a round, such as its bytes and its pages of long work."""
        return self.records / ROUND_RECORDS

    def committed(self, records: int, seconds: float, more_waiting: bool) -> None:
        quick_s = _SMALL_ROUND_S if self.records < _SMALL_RECORDS else _TARGET_S / 2
        if seconds < quick_s:
            # A quick round that had little to do says nothing about a large one.
            if more_waiting:
                self.records = min(ROUND_RECORDS, self.records * 2)
        elif seconds > _TARGET_S:
            self._shrink(records, _TARGET_S / seconds, min(self.records, _SMALL_RECORDS))

    def failed(self, records: int, seconds: float) -> None:
        """The round timed out, was cancelled by a rebalance, or raised."""
        if seconds > _TARGET_S / 2:
            self._shrink(records, min(0.5, _TARGET_S / seconds), 1)
            log.info("A round failed after %.0f s; the next takes at most %d records", seconds, self.records)

    def _shrink(self, records: int, factor: float, least: int) -> None:
        # A round with few records was slow for another reason: its pages of long work, or Kafka.
        base = min(self.records, max(records, _SMALL_RECORDS * 10))
        self.records = max(least, int(base * factor))
