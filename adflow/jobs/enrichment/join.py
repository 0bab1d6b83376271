"""The left join: each event leaves exactly once, with its resource row or, after the wait, with nulls."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from heapq import merge
from itertools import compress
from typing import Any

from adflow.engine.batch import Batch, split
from adflow.engine.repartition import Move, Rule, total
from adflow.engine.state.table import Table, split_key
from adflow.formats.schema import Row
from adflow.jobs.enrichment.layouts import KEY, in_parts
from adflow.jobs.enrichment.loading import loading_files
from adflow.jobs.enrichment.matching import Version, enrich, match
from adflow.jobs.enrichment.tables import EVENTS, FILE_PAGES, FILES, JOIN_STATE, LOADING_SHARD, WAITING

# Reading a row costs about as much as this many events, however few it holds.
_ROW_COST = 100

_PAUSED_POLL_MS = 5_000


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


def hold(batch: Batch, queue: Queue) -> None:
    """Queue the events of a paused job. Writing one to a topic that Kafka refuses would fail every job."""
    for day, events in batch.received(EVENTS).items():
        queue.add(day, events)
        queue.ask_for_retry()
    if queue.days():
        batch.wake_at(batch.now_ms + _PAUSED_POLL_MS)


def release(own_columns: Sequence[str], batch: Batch, queue: Queue) -> None:
    # Half a file could give an event a row that a later line replaces, so all events wait for its end.
    is_loading = bool(loading_files(batch))
    for day, events in batch.received(EVENTS).items():
        if not batch.settings.join_wait:
            _leave(own_columns, batch, events, match(batch, day, events))
        else:
            queue.add(day, events if is_loading else _leave_if_matched(own_columns, batch, day, events))
    if batch.woken:
        for day, events in queue.take_overdue().items():
            _leave(own_columns, batch, events, match(batch, day, events))
    if not is_loading:
        queue.retry(partial(_leave_if_matched, own_columns, batch))


def has_no_waiting(batch: Batch, day: str) -> bool:
    return day not in Queue(batch).days()


def _leave_if_matched(own_columns: Sequence[str], batch: Batch, day: str, events: Sequence[Row]) -> list[Row]:
    """Emit the events that have a match, and give the others."""
    versions = match(batch, day, events)
    _leave(own_columns, batch, list(compress(events, versions)), list(filter(None, versions)))
    return [event for event, version in zip(events, versions, strict=True) if not version]


def _leave(
    own_columns: Sequence[str], batch: Batch, events: Sequence[Row], versions: Sequence[Version | None]
) -> None:
    if events:
        batch.emit(batch.settings.enriched_topic, enrich(own_columns, events, versions))
        left = batch.rows(JOIN_STATE).get("left", {"matched": 0, "unmatched": 0})
        left["unmatched"] += versions.count(None)
        left["matched"] += len(events) - versions.count(None)
        batch.rows(JOIN_STATE).put("left", left)


def _copy_files(move: Move, table: Table) -> None:
    """The loader's own rows stay on its shard. On another they would count as files that have gone silent."""
    for key, entry in move.old[LOADING_SHARD].rows(table).scan():
        if split_key(key)[0] == FILE_PAGES.stage:
            move.put(table, LOADING_SHARD, key, entry)
        else:
            move.put_everywhere(table, key, entry)


def _queue_again(move: Move, table: Table) -> None:
    """Each event keeps the time at which it began to wait, and its place among the events of its key."""
    last: Counter[int] = Counter()
    queues = (shard.rows(table).scan() for shard in move.old)
    for _, (seen_ms, day, events) in merge(*queues, key=lambda row: row[1][0]):
        for shard, part in enumerate(split(events, KEY, len(move.new))):
            if part:
                last[shard] += 1
                move.put(table, shard, row_key(last[shard]), [seen_ms, day, part])


def _describe_queues(move: Move, table: Table) -> None:
    if left := dict(move.rows(table)).get("left"):
        move.put(table, 0, "left", total(left))
    move.flush()
    for shard in move.new:
        last, by_day = 0, Counter[str]()
        for _, (_, day, events) in shard.rows(WAITING).scan():
            last += 1
            by_day[day] += len(events)
        # A file may have ended before some of the old shards had tried their events again.
        queue = empty_queue() | {"last": last, "by_day": by_day, "retry_due": True}
        move.put(table, shard.index, "queue", queue)


RULES: dict[Table, Rule] = {FILES: _copy_files, WAITING: _queue_again, JOIN_STATE: _describe_queues}
