"""A source's first step: sort parsed records into days, and refuse those whose day is final or cleared.

A replayed reject first waits in a table, because only the runtime may fetch the schema that decodes it.
"""

from __future__ import annotations

from base64 import b64decode
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from adflow.engine.access.forget import has_forgotten_user
from adflow.engine.batch import Batch
from adflow.engine.channel import replays
from adflow.engine.days.dates import day_of, frames_by_day
from adflow.engine.job import Source
from adflow.engine.rejects import Reject, add_to_day, add_to_intake, count_records, reject_key
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Spread, Table, join_key
from adflow.formats.decoder import Decoder
from adflow.formats.schema import Chunk
from adflow.lazy import pl

REPLAYED = Table(
    "replayed",
    "p",
    ("stage", "topic", "partition", "offset"),
    "The rejects that a replay has taken in.",
    sharded_by=Spread.INPUT_PARTITION,
)
INPUT_LOGS = Table(
    "input_logs",
    "x",
    ("reader", "topic"),
    "The topic id and leader epoch that each position belongs to, and what Kafka has lost since.",
    sharded_by=Spread.INPUT_PARTITION,
)
QUEUED_REPLAYS = Table(
    "queued_replays",
    "q",
    ("stage", "topic", "partition", "offset"),
    "The rejects that a replay has sent, until they are decoded.",
    sharded_by=Spread.INPUT_PARTITION,
)
CLEARED_INPUT = Table(
    "cleared_input",
    "\x1c",
    ("stage", "topic", "day"),
    "For each partition, the [generation, offset] before which the day's records count as never sent.",
    sharded_by=Spread.INPUT_PARTITION,
)

_REPLAYS_AT_ONCE = 2000
# No record may have this time. So one that needs its Kafka timestamp, and has lost it, stays a reject.
_LOST_TIMESTAMP = 1


@dataclass
class TopicChunk(Chunk):
    """A chunk from Kafka, with what its rejects need in order to be replayed."""

    generation: int = 0
    # By offset, for a source whose records may take their time from Kafka.
    timestamps: Mapping[int, int] = field(default_factory=dict)


class QueuedReplay(NamedTuple):
    key: str
    topic: str
    partition: int
    offset: int
    reason: str
    value: bytes
    timestamp_ms: int
    generation: int = 0
    record_ms: int | None = None


@dataclass(kw_only=True)
class _ReplayChunk(TopicChunk):
    replay: QueuedReplay


def needs_timestamp(source: Source) -> bool:
    """Whether a record with no time of its own takes its Kafka timestamp."""
    return any(field.kind == "time" and not field.required for field in source.schema.fields)


def take_in(source: Source, batch: Batch, chunk: Chunk) -> dict[str, pl.DataFrame]:
    """Count the chunk's records, and give the accepted ones by day."""
    if isinstance(chunk, _ReplayChunk):
        return _take_in_replay(source, batch, chunk)
    open_days, late = _sort_into_days(source, batch, chunk)
    rejects = [_reject(chunk, *refused) for refused in sorted(chunk.rejects + late)]
    count_records(batch, len(chunk.values), rejects, chunk.skipped)
    _count_rejects(batch, chunk, chunk.reject_times, 1)
    return open_days


def queue_replays(batch: Batch) -> None:
    """Store the rejects that an operator has sent again."""
    for items in batch.received(replays(batch.stage)).values():
        # The items of release 1 end with the value.
        for topic, partition, offset, reason, value, *more in items:
            reject = {"topic": topic, "partition": partition, "offset": offset, **(more[0] if more else {})}
            row = [topic, partition, offset, reason, value, reject.get("timestamp_ms", _LOST_TIMESTAMP)]
            row += [reject.get("generation", 0), reject.get("record_ms")]
            batch.rows(QUEUED_REPLAYS).put(reject_key(batch.stage, reject), row)
        _queue(batch.shard, batch.stage).is_empty = False
        batch.wake_at(batch.now_ms)


@dataclass
class _Queue:
    """What a shard remembers of a stage's queued replays, which spares most rounds a scan."""

    is_empty: bool = False
    # Going on after the last key spares RocksDB a walk over the deleted rows.
    after: str = ""


def _queue(shard: Shard, stage: str) -> _Queue:
    queue: _Queue = shard.memory.setdefault((stage, QUEUED_REPLAYS.name), _Queue())
    return queue


def next_replays(shard: Shard, stage: str, max_records: int, max_bytes: int) -> list[QueuedReplay]:
    """Some of the queued replays. They stay queued until they are given to `take_replays`."""
    queue, found = _queue(shard, stage), list[QueuedReplay]()
    while not (found or queue.is_empty):
        rows = shard.rows(QUEUED_REPLAYS).scan(stage, after=queue.after)
        for key, row in islice(rows, min(max_records, _REPLAYS_AT_ONCE)):
            topic, partition, offset, reason, value, *more = row
            found.append(QueuedReplay(key, topic, partition, offset, reason, b64decode(value), *more))
            if (max_bytes := max_bytes - len(value)) <= 0:
                break
        if not found:
            queue.is_empty, queue.after = not queue.after, ""
    return found


def take_replays(
    shard: Shard, stage: str, queued: list[QueuedReplay], decoder: Decoder, now_ms: int
) -> list[Chunk]:
    """Take replays out of the queue as chunks for the stage. Prepare the decoder for them first."""
    shard.rows(QUEUED_REPLAYS).update(dict.fromkeys(replay.key for replay in queued))
    _queue(shard, stage).after = queued[-1].key
    chunks: list[Chunk] = []
    for each in queued:
        chunk = decoder.decode(
            each.topic, each.partition, [each.offset], [each.value], now_ms, [each.timestamp_ms]
        )
        chunks.append(_ReplayChunk(**vars(chunk), generation=each.generation, replay=each))
    return chunks


def _take_in_replay(source: Source, batch: Batch, chunk: _ReplayChunk) -> dict[str, pl.DataFrame]:
    """Take one reject in, whole and at most once. If any of it is still unusable, it stays as it was."""
    batch.wake_at(batch.now_ms)  # More replays may be queued, so ask for another run.
    if chunk.rejects or batch.rows(REPLAYED).get(chunk.replay.key):
        return {}
    if has_forgotten_user(batch, source.schema, chunk.rows):
        return {}
    open_days, late = _sort_into_days(source, batch, chunk)
    if late:
        return {}
    batch.rows(REPLAYED).put(chunk.replay.key, batch.now_ms)
    # A value that was rejected as one record may turn out to hold several.
    amounts = {"read": len(chunk.values) - 1, "skipped": chunk.skipped, "rejected": -1, "replayed": 1}
    reasons = add_to_intake(batch.shard, batch.stage, **amounts)["reasons"]
    reasons[chunk.replay.reason] = reasons.get(chunk.replay.reason, 0) - 1
    if chunk.replay.record_ms is not None:
        _count_rejects(batch, chunk, {0: chunk.replay.record_ms}, -1)
    return open_days


def _sort_into_days(
    source: Source, batch: Batch, chunk: Chunk
) -> tuple[dict[str, pl.DataFrame], list[tuple[int, str, str]]]:
    """The chunk's rows by open day, and the others as late rejects. Removed ones are in neither."""
    if source.time_field is None:
        return {"": chunk.frame}, []
    zone, times = batch.settings.zone, chunk.frame[source.time_field]
    by_day = frames_by_day(chunk.frame, source.time_field, zone)
    open_days = {day: frame for day, frame in by_day.items() if source.admits(batch, day)}
    final_days = by_day.keys() - open_days.keys()
    if final_days and isinstance(chunk, _ReplayChunk):
        return {}, [(0, "late", "")]
    _remove_cleared(batch, chunk, times, open_days)
    if not final_days:
        return open_days, []
    for day in final_days:
        add_to_day(batch.shard, batch.stage, day, late=len(by_day[day]))
    days = ((index, day_of(time_ms, zone)) for index, time_ms in zip(chunk.accepted, times, strict=True))
    return open_days, [(index, "late", f"{day} is final") for index, day in days if day in final_days]


def _remove_cleared(batch: Batch, chunk: Chunk, times: pl.Series, by_day: dict[str, pl.DataFrame]) -> None:
    """Offsets rise within a chunk, so the records that a clear has removed are the first of their day."""
    for day, frame in list(by_day.items()):
        if not (cut := _cut_of(batch, chunk, day)):
            continue
        before_cut = times.head(bisect_left(chunk.accepted, cut))
        if removed := len(frames_by_day(before_cut.to_frame(), times.name, batch.settings.zone).get(day, ())):
            add_to_intake(batch.shard, batch.stage, removed=removed)
            add_to_day(batch.shard, batch.stage, day, removed=removed)
            by_day[day] = frame.slice(removed)
            if removed == len(frame):
                del by_day[day]


def _cut_of(batch: Batch, chunk: Chunk, day: str) -> int:
    """How many of the chunk's records were in Kafka when the day was last cleared."""
    cuts = batch.rows(CLEARED_INPUT).get(join_key(batch.stage, chunk.source, day), {})
    cut_generation, cut_offset = cuts.get(str(chunk.partition), (0, 0))
    generation = chunk.generation if isinstance(chunk, TopicChunk) else 0
    if generation == cut_generation:
        return bisect_left(chunk.offsets, cut_offset)
    return len(chunk.offsets) if generation < cut_generation else 0


def _count_rejects(batch: Batch, chunk: Chunk, times: Mapping[int, int], sign: int) -> None:
    """Count the rejects whose time could be read by their day. `times` are by index in the chunk."""
    days = {index: day_of(time_ms, batch.settings.zone) for index, time_ms in times.items()}
    cuts = {day: _cut_of(batch, chunk, day) for day in set(days.values())}
    kinds = Counter((day, "cleared" if index < cuts[day] else "waiting") for index, day in days.items())
    for (day, kind), rejects in kinds.items():
        add_to_day(batch.shard, batch.stage, day, **{kind: sign * rejects})


def _reject(chunk: Chunk, index: int, reason: str, detail: str) -> Reject:
    offset = chunk.offsets[index]
    reject = Reject(chunk.source, chunk.partition, offset, chunk.values[index], reason, detail)
    reject = reject._replace(record_ms=chunk.reject_times.get(index))
    # The value holds several records if this one or the next is not the first of its value.
    if any(chunk.lines[index : index + 2]):
        reject = reject._replace(line_index=chunk.lines[index])
    if isinstance(chunk, TopicChunk):
        return reject._replace(generation=chunk.generation or None, timestamp_ms=chunk.timestamps.get(offset))
    return reject
