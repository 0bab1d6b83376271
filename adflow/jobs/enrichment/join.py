"""The left join: each event leaves exactly once, with its resource row or, after the wait, with nulls."""

from collections.abc import Sequence
from functools import partial
from itertools import compress

from adflow.engine.batch import Batch
from adflow.formats.schema import Row
from adflow.jobs.enrichment import channels
from adflow.jobs.enrichment.loading import loading_files
from adflow.jobs.enrichment.matching import enrich, match
from adflow.jobs.enrichment.tables import JOIN_STATE
from adflow.jobs.enrichment.versions import Version
from adflow.jobs.enrichment.waiting import Queue

_PAUSED_POLL_MS = 5_000


def hold(batch: Batch, queue: Queue) -> None:
    """Queue the events of a paused job. Writing one to a topic that Kafka refuses would fail every job."""
    for day, events in batch.received(channels.EVENTS).items():
        queue.add(day, events)
        queue.ask_for_retry()
    if queue.days():
        batch.wake_at(batch.now_ms + _PAUSED_POLL_MS)


def release(own_columns: Sequence[str], batch: Batch, queue: Queue) -> None:
    # Half a file could give an event a row that a later line replaces, so all events wait for its end.
    is_loading = bool(loading_files(batch))
    for day, events in batch.received(channels.EVENTS).items():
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
