"""The queue of events that wait for a file, in the order that the join first saw them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from adflow.engine.batch import Batch
from adflow.formats.schema import Row
from adflow.jobs.enrichment.pages import in_parts
from adflow.jobs.enrichment.tables import JOIN_STATE, WAITING

# Reading a row costs about as much as this many events, however few it holds.
_ROW_COST = 100


def empty_queue() -> dict[str, Any]:
    """Every row up to the key `gone` has left. A retry has reached `retried`, and stops at `retry_to`."""
    return {"last": 0, "gone": "", "retried": "", "retry_to": "", "retry_due": False, "by_day": {}}


def row_key(number: int) -> str:
    return f"{number:015}"


class Queue:
    """Make one for each batch, and `save` it at the end of the batch."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._rows = batch.rows(WAITING)
        self._wait_ms = batch.settings.join_wait * 1000
        self._state: dict[str, Any] = batch.rows(JOIN_STATE).get("queue", empty_queue())
        self._is_changed = False

    def days(self) -> list[str]:
        """The days of the events that wait."""
        return list(self._state["by_day"])

    def add(self, day: str, events: Sequence[Row]) -> None:
        for part in in_parts(events):
            self._state["last"] += 1
            self._rows.put(self._last_key(), [self._batch.now_ms, day, part])
            self._count(day, len(part))
            self._batch.wake_at(self._batch.now_ms + self._wait_ms)

    def take_overdue(self) -> dict[str, list[Row]]:
        """Remove and give, by day, a page of the events whose wait is over."""
        overdue: defaultdict[str, list[Row]] = defaultdict(list)
        for key, (seen_ms, day, events) in self._page(self._state["gone"]):
            if seen_ms + self._wait_ms > self._batch.now_ms:
                self._batch.wake_at(seen_ms + self._wait_ms)
                break
            overdue[day] += events
            self._rows.delete(key)
            self._state["gone"] = key
            self._count(day, -len(events))
        return overdue

    def ask_for_retry(self) -> None:
        self._state["retry_due"] = self._is_changed = True

    def retry(self, try_again: Callable[[str, Sequence[Row]], Sequence[Row]]) -> None:
        """Go on with a retry, if one was asked for. `try_again` gives the events that must still wait."""
        state = self._state
        # A retry under way ends first, or frequent files would keep it from the newest events.
        if state["retry_due"] and not state["retry_to"]:
            state |= {"retried": "", "retry_to": self._last_key(), "retry_due": False}
        if not state["retry_to"]:
            return
        self._is_changed = True
        is_finished = True
        for key, (seen_ms, day, events) in self._page(max(state["retried"], state["gone"])):
            is_finished = key >= state["retry_to"]
            left = try_again(day, events)
            if len(left) < len(events):
                self._rows.put(key, [seen_ms, day, left] if left else None)
                self._count(day, len(left) - len(events))
            state["retried"] = key
            if is_finished:
                break
        if is_finished:
            state["retry_to"] = ""
        if state["retry_to"] or state["retry_due"]:
            self._batch.wake_at(self._batch.now_ms)

    def save(self) -> None:
        if self._is_changed:
            if not self._state["by_day"]:
                self._state["gone"] = self._last_key()
            self._batch.rows(JOIN_STATE).put("queue", self._state)

    def _page(self, after: str) -> Iterator[tuple[str, Any]]:
        """Yields as many rows as one batch may handle. The stage runs again at once if there may be more."""
        budget = self._batch.page_rows
        for key, row in self._rows.scan(after=after) if self._state["by_day"] else ():
            yield key, row
            budget -= max(len(row[2]), _ROW_COST)
            if budget <= 0:
                self._batch.wake_at(self._batch.now_ms)
                return

    def _count(self, day: str, change: int) -> None:
        by_day = self._state["by_day"]
        by_day[day] = by_day.get(day, 0) + change
        if not by_day[day]:
            del by_day[day]
        self._is_changed = True

    def _last_key(self) -> str:
        return row_key(self._state["last"])
