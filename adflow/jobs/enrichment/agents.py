"""The enrichment job's agents. Each event leaves once, with its resource row or, after the wait, with nulls.

                          by key
topic ─ route_events   ─┬▶ join ─▶ the enriched topic
files ─ load_resources ─┘
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from heapq import merge
from itertools import compress
from typing import Any

import orjson

from adflow.engine.batch import Batch, split
from adflow.engine.channel import Channel
from adflow.engine.days.day_state import admit
from adflow.engine.frames import by_shard, cut
from adflow.engine.job import Job, Source, agent
from adflow.engine.queries.cluster import Cluster
from adflow.engine.rejects import INTAKE
from adflow.engine.repartition import Move, Rule, total
from adflow.engine.state.shard import View
from adflow.engine.state.table import Spread, Table, split_key
from adflow.errors import UserError
from adflow.formats.records import Layout
from adflow.formats.schema import Row
from adflow.jobs.enrichment import layouts, loading, matching
from adflow.jobs.enrichment.layouts import as_json, fold_own, own_json
from adflow.jobs.enrichment.loading import FILE_PAGES, FILE_STATES, FILES, LOADING_SHARD, loading_files
from adflow.jobs.enrichment.matching import BLOCKS, JOIN_STATE, LAST_BLOCKS, enrich, merge_a_page
from adflow.jobs.enrichment.runs import move_runs
from adflow.lazy import pl
from adflow.settings import Settings

WAITING = Table(
    "waiting_events",
    "6",
    ("number",),
    "[first seen, day, [[int_id, rsrp, time]]], oldest first.",
    sharded_by=Spread.LOCAL,
)
# To the shard of the key: frames of `int_id`, `rsrp` as JSON, `time` and `own`. Formats 1 and 2 sent rows.
EVENTS: Channel[None] = Channel("join", "event_frames")
EVENT_ROWS: Channel[Row] = Channel("join", "events")

# So many events of nearby keys stay in the processor's cache, with the rows that they need.
_EVENTS_AT_ONCE = 8192
_MAX_ROW_EVENTS, _MAX_ROW_BYTES = 1000, 256 * 1024
# Reading a row costs about as much as this many events, however few it holds.
_ROW_COST = 100

_PAUSED_POLL_MS = 5_000
_COUNTS = ("read", "rejected", "skipped", "matched", "unmatched", "waiting")


def _empty_queue() -> dict[str, Any]:
    """Every row up to the key `gone` has left. A retry has reached `retried`, and stops at `retry_to`."""
    return {"last": 0, "gone": "", "retried": "", "retry_to": "", "retry_due": False, "by_day": {}}


def _row_key(number: int) -> str:
    return f"{number:015}"


def _as_frame(events: Sequence[Row]) -> pl.DataFrame:
    cells = [(event[0], as_json(event[1]), event[2], own_json(event)) for event in events]
    types = {"int_id": pl.String, "rsrp": pl.String, "time": pl.Int64, "own": pl.String}
    return pl.DataFrame(cells, types, orient="row")


def _as_rows(events: pl.DataFrame) -> list[Row]:
    return [
        (key, rsrp and orjson.loads(rsrp), time, *([orjson.loads(own)] if own else []))
        for key, rsrp, time, own in events.rows()
    ]


def _in_parts(events: Sequence[Row], size: int = _MAX_ROW_EVENTS) -> Iterator[Sequence[Row]]:
    """Cut the events into parts that are each far below Kafka's limit on a record."""
    for start in range(0, len(events), size):
        part = events[start : start + size]
        if len(part) > 1 and len(orjson.dumps(part)) > _MAX_ROW_BYTES:
            yield from _in_parts(part, (len(part) + 3) // 4)
        else:
            yield part


class Queue:
    """The events that wait for a row, oldest first. Make one for each batch, and `save` it at the end."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._rows = batch.rows(WAITING)
        self._wait_ms = batch.settings.join_wait * 1000
        self._state: dict[str, Any] = batch.rows(JOIN_STATE).get("queue", _empty_queue())
        self._is_changed = False

    def days(self) -> list[str]:
        """The days of the events that wait."""
        return list(self._state["by_day"])

    def add(self, day: str, events: Sequence[Row]) -> None:
        for part in _in_parts(events):
            self._state["last"] += 1
            self._rows.put(self._last_key(), [self._batch.now_ms, day, part])
            self._count(day, len(part))
            self._batch.wake_at(self._batch.now_ms + self._wait_ms)

    def take_overdue(self) -> list[Row]:
        """Remove and give a page of the events whose wait is over."""
        overdue: list[Row] = []
        for key, (seen_ms, day, events) in self._page(self._state["gone"]):
            if seen_ms + self._wait_ms > self._batch.now_ms:
                self._batch.wake_at(seen_ms + self._wait_ms)
                break
            overdue += events
            self._rows.delete(key)
            self._state["gone"] = key
            self._count(day, -len(events))
        return overdue

    def ask_for_retry(self) -> None:
        self._state["retry_due"] = self._is_changed = True

    def retry(self, try_again: Callable[[pl.DataFrame], list[Row]]) -> None:
        """Go on with a retry, if one was asked for. `try_again` gives the events that must still wait."""
        state = self._state
        # A retry under way ends first, or frequent files would keep it from the newest events.
        if state["retry_due"] and not state["retry_to"]:
            state |= {"retried": "", "retry_to": self._last_key(), "retry_due": False}
        if not state["retry_to"]:
            return
        self._is_changed = True
        page = dict(self._page(max(state["retried"], state["gone"]), state["retry_to"]))
        tried = _as_frame([event for _, _, events in page.values() for event in events])
        waiting = {(event[0], event[2]) for event in (try_again(tried) if page else ())}
        for key, (seen_ms, day, events) in page.items():
            left = [event for event in events if (event[0], event[2]) in waiting]
            if len(left) < len(events):
                self._rows.put(key, [seen_ms, day, left] if left else None)
                self._count(day, len(left) - len(events))
            state["retried"] = key
        if not page or state["retried"] == state["retry_to"]:
            state["retry_to"] = ""
        if state["retry_to"] or state["retry_due"]:
            self._batch.wake_at(self._batch.now_ms)

    def save(self) -> None:
        if self._is_changed:
            if not self._state["by_day"]:
                self._state["gone"] = self._last_key()
            self._batch.rows(JOIN_STATE).put("queue", self._state)

    def _page(self, after: str, last: str = "") -> Iterator[tuple[str, Any]]:
        """Yields as many rows as one batch may handle. The stage runs again at once if there may be more."""
        budget, before = self._batch.page_rows, last and f"{last}\0"
        for key, row in self._rows.scan(after=after, before=before) if self._state["by_day"] else ():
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
        return _row_key(self._state["last"])


def _join_events(own_columns: Sequence[str], batch: Batch, queue: Queue) -> None:
    arrived = [(day, _as_frame(events)) for day, events in batch.received(EVENT_ROWS).items()]
    for day, _, events in batch.received_frames(EVENTS):
        if len(events) > _EVENTS_AT_ONCE:
            events = events.sort("int_id", maintain_order=True)
        arrived += [(day, part) for part in cut(events, _EVENTS_AT_ONCE)]
    # Writing to a topic that Kafka refuses would fail every job.
    is_paused = batch.job in batch.shard.paused_jobs
    # Half a file could give an event a row that a later line replaces, so all events wait for its end.
    is_loading = bool(loading_files(batch))
    leave = partial(_leave, own_columns, batch)
    for day, events in arrived:
        admit(batch, day)
        if is_paused:
            queue.add(day, _as_rows(events))
            queue.ask_for_retry()
        elif batch.settings.join_wait:
            queue.add(day, _as_rows(events) if is_loading else leave(events))
        else:
            leave(events, may_wait=False)
    if is_paused:
        if queue.days():
            batch.wake_at(batch.now_ms + _PAUSED_POLL_MS)
        return
    if batch.woken and (overdue := queue.take_overdue()):
        leave(_as_frame(overdue), may_wait=False)
    # A retry costs far less once the new rows are merged.
    if not (is_loading or merge_a_page(batch)):
        queue.retry(leave)


def _has_no_waiting(batch: Batch, day: str) -> bool:
    return day not in Queue(batch).days()


def _leave(
    own_columns: Sequence[str], batch: Batch, events: pl.DataFrame, may_wait: bool = True
) -> list[Row]:
    """Emit the events that have a match or may not wait, and give the others."""
    records, is_matched = enrich(own_columns, batch, events)
    keyed = zip(events["int_id"].cast(pl.Binary).to_list(), records, strict=True)
    if leaving := list(compress(keyed, is_matched) if may_wait else keyed):
        batch.emit(batch.settings.enriched_topic, leaving)
        left = batch.rows(JOIN_STATE).get("left", {"matched": 0, "unmatched": 0})
        left["matched"] += sum(is_matched)
        left["unmatched"] += len(leaving) - sum(is_matched)
        batch.rows(JOIN_STATE).put("left", left)
    return _as_rows(events.filter(~pl.Series(is_matched))) if len(leaving) < len(events) else []


@agent()
def route_events(batch: Batch) -> None:
    """Check each event and send it to its key's partition."""
    for day, events in batch.frames.items():
        for shard, part in by_shard(fold_own(events), events["int_id"], batch.settings.partitions):
            batch.send_frame(EVENTS, shard, None, part, day)


@agent(loading.FILE_BEGIN, loading.FILE_PAGES, loading.FILE_END, tables=(FILES, loading.COUNTED))
def load_resources(batch: Batch) -> None:
    """Take each line of a resource file once, and send it to its key's partition."""
    loading.take_messages(batch)
    loading.stop_silent_files(batch)


@agent(
    EVENTS,
    EVENT_ROWS,
    matching.RESOURCE_ROWS,
    matching.VERSIONS,
    FILE_STATES,
    tables=(BLOCKS, LAST_BLOCKS, matching.RESOURCES, matching.LAST_RESOURCES, WAITING, FILES, JOIN_STATE),
    settled=_has_no_waiting,
    on_close=matching.free_memory,
    archive=matching.carry_over,
)
def join(own_resource_columns: Sequence[str], batch: Batch) -> None:
    """Give each event its newest resource row, waiting a while for a file to bring one."""
    queue = Queue(batch)
    matching.take_rows(batch)
    for name, entry in batch.received(FILE_STATES).get("", ()):
        loading.note_file(batch, name, entry)
        if entry["state"] != "loading":
            queue.ask_for_retry()
    _join_events(own_resource_columns, batch, queue)
    queue.save()


def build(settings: Settings) -> Job:
    """Raises UserError on a bad layout."""
    if settings.enriched_topic == settings.measurement_topic:
        raise UserError("ADFLOW_ENRICHED_TOPIC is the topic that the events come from; use another")
    events, resources = layouts.measurement_schema(settings), layouts.resource_schema(settings)
    Layout(resources, settings)  # a bad one is refused now, and not when the first file comes
    stages = (
        route_events.reading(Source(settings.measurement_topic, events)),
        load_resources,
        join.given(layouts.own_names(resources)),
    )
    return Job("enrichment", stages, (event_counts, resource_files), outputs=(settings.enriched_topic,))


def event_counts(view: View) -> dict[str, int]:
    waiting = sum(view.rows(JOIN_STATE).get("queue", {"by_day": {}})["by_day"].values())
    counts = view.rows(INTAKE).get("route_events", {}) | view.rows(JOIN_STATE).get("left", {})
    return {name: counts.get(name, 0) for name in _COUNTS} | {"waiting": waiting}


def resource_files(view: View) -> dict[str, dict[str, Any]]:
    """By name. Every shard knows them all."""
    return {split_key(key)[1]: entry for key, entry in view.rows(FILES).scan("join")}


async def enrichment(cluster: Cluster) -> dict[str, Any]:
    """At rest, read = rejected + skipped + matched + unmatched + waiting."""
    parts = await cluster.gather(event_counts)
    files = await cluster.ask(LOADING_SHARD, resource_files)
    return {
        "events": {name: sum(part[name] for part in parts) for name in _COUNTS},
        "files": [
            {"file": name, "state": entry["state"], "rows": entry["rows"], "rejected": entry["rejected"]}
            for name, entry in files.items()
        ],
    }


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
        for shard, part in enumerate(split(events, 0, len(move.new))):
            if part:
                last[shard] += 1
                move.put(table, shard, _row_key(last[shard]), [seen_ms, day, part])


def _describe_queues(move: Move, table: Table) -> None:
    parts = dict(move.rows(table))
    if "left" in parts:
        move.put(table, 0, "left", total(parts["left"]))
    if "rows" in parts:
        move.put_everywhere(table, "rows", max(parts["rows"]))
    move.flush()
    for shard in move.new:
        last, by_day = 0, Counter[str]()
        for _, (_, day, events) in shard.rows(WAITING).scan():
            last += 1
            by_day[day] += len(events)
        # A file may have ended before some of the old shards had tried their events again.
        queue = _empty_queue() | {"last": last, "by_day": by_day, "retry_due": True}
        move.put(table, shard.index, "queue", queue)


RULES: dict[Table, Rule] = {
    FILES: _copy_files,
    BLOCKS: move_runs,
    LAST_BLOCKS: move_runs,
    WAITING: _queue_again,
    JOIN_STATE: _describe_queues,
}
