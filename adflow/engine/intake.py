"""A source's first step: sort parsed records into days, and refuse those whose day is final."""

from base64 import b64decode

from adflow.engine.batch import Batch
from adflow.engine.channel import replays
from adflow.engine.days.dates import day_of, group_by_day
from adflow.engine.days.day_state import admit
from adflow.engine.job import Source
from adflow.engine.rejects import Reject, count_records, read_intake
from adflow.engine.state.table import Spread, Table, join_key
from adflow.formats.records import Layout
from adflow.formats.schema import Chunk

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


def take_in(source: Source, batch: Batch) -> None:
    """Fill `batch.records` from its chunks and from the rejects that an operator has sent again."""
    for chunk in batch.chunks:
        refused = sorted(chunk.rejects + _accept(source, batch, chunk))
        rejects = [
            Reject(chunk.source, chunk.partition, chunk.offsets[index], chunk.values[index], reason, detail)
            for index, reason, detail in refused
        ]
        count_records(batch, len(chunk.values), rejects)
    for items in batch.received(replays(batch.stage)).values():
        layout = Layout(source.schema, batch.settings)
        for topic, partition, offset, reason, value in items:
            _replay(
                source,
                batch,
                layout.parse(topic, partition, [offset], [b64decode(value)], batch.now_ms),
                reason,
            )


def _accept(source: Source, batch: Batch, chunk: Chunk) -> list[tuple[int, str, str]]:
    """Add the chunk's rows to the batch, apart from the late ones, which are returned as rejects."""
    if source.time_field is None:
        batch.records.setdefault("", []).extend(chunk.rows)
        return []
    time_index = [field.name for field in source.schema.fields].index(source.time_field)
    zone = batch.settings.zone
    closed = set()
    for day, rows in group_by_day(chunk.rows, time_index, zone).items():
        if admit(batch, day):
            batch.records.setdefault(day, []).extend(rows)
        else:
            closed.add(day)
    if not closed:
        return []
    days = (
        (index, day_of(row[time_index], zone)) for index, row in zip(chunk.accepted, chunk.rows, strict=True)
    )
    return [(index, "late", f"{day} is final") for index, day in days if day in closed]


def _replay(source: Source, batch: Batch, chunk: Chunk, reason: str) -> None:
    """Take one reject in, at most once. One that is still unusable stays the reject that it was."""
    key = join_key(batch.stage, chunk.source, str(chunk.partition), str(chunk.offsets[0]))
    if chunk.rejects or batch.rows(REPLAYED).get(key) or _accept(source, batch, chunk):
        return
    batch.rows(REPLAYED).put(key, batch.now_ms)
    intake = read_intake(batch)
    intake["rejected"] -= 1
    intake["replayed"] += 1
    intake["reasons"][reason] = intake["reasons"].get(reason, 0) - 1
