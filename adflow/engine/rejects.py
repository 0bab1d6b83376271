"""Counting a source's records, and reporting those that cannot be used."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from adflow.engine.batch import Batch
from adflow.engine.frames import dump_all
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Spread, Table, join_key
from adflow.settings import Settings

INTAKE = Table(
    "intake",
    "i",
    ("stage",),
    "Records read, skipped and rejected, by reason, and those that Kafka lost.",
    sharded_by=Spread.SUMMED,
)
DAY_INTAKE = Table(
    "day_intake",
    "\x14",
    ("stage", "day"),
    "How many of a day's records came late, wait as rejects, are duplicates, or were removed.",
    sharded_by=Spread.SUMMED,
)
RECENT_REJECTS = Table(
    "recent_rejects",
    "r",
    ("stage", "slot"),
    "The newest rejects, and the newest of each reason, with values cut short.",
    sharded_by=Spread.LOCAL,
)

_VALUE_LIMIT_BYTES = 64 * 1024
_RECENT_VALUE_LIMIT_BYTES = 1024
RECENT_SLOTS = 100
# A flood of one reason must leave some examples of the others.
SLOTS_PER_REASON = 10


class Reject(NamedTuple):
    # The topic, partition and offset, or the file, None and the line.
    source: str
    partition: int | None
    offset: int
    value: bytes | None
    reason: str
    detail: str
    # Its index among the records of a Kafka value that holds several.
    line_index: int | None = None
    # How often Kafka had replaced the partition's log, which lets an offset recur. None stands for never.
    generation: int | None = None
    # The Kafka timestamp, kept where a record may take its time from that.
    timestamp_ms: int | None = None
    # The record's own time, if that could be read.
    record_ms: int | None = None


class RecordId(NamedTuple):
    """Names one record within a partition. As text it is part of a stored key, such as 7, 7.2 or 7.2@1."""

    offset: int
    line_index: int | None = None
    generation: int = 0

    @classmethod
    def of(cls, reject: Mapping[str, Any]) -> Self:
        return cls(reject["offset"], reject.get("index"), reject.get("generation") or 0)

    @classmethod
    def parse(cls, text: str) -> Self:
        record, _, generation = text.partition("@")
        offset, _, index = record.partition(".")
        return cls(int(offset), int(index) if index else None, int(generation or 0))

    def __str__(self) -> str:
        index = "" if self.line_index is None else f".{self.line_index}"
        return f"{self.offset}{index}" + (f"@{self.generation}" if self.generation else "")


def reject_key(stage: str, reject: Mapping[str, Any]) -> str:
    """The key in the tables of replays, for a reject as `describe` gives it."""
    return join_key(stage, reject["topic"], str(reject["partition"]), str(RecordId.of(reject)))


def rejects_topic(settings: Settings) -> str:
    return f"{settings.app_id}-rejects"


def add_to_intake(shard: Shard, stage: str, **amounts: int) -> dict[str, Any]:
    """Add to the stage's counters, and give its row, which the caller may still change.

    A row has `skipped`, `duplicate`, `removed` and `truncated` only once they are above zero.
    """
    empty = {"read": 0, "rejected": 0, "replayed": 0, "lost": 0, "reasons": {}}
    intake: dict[str, Any] = shard.rows(INTAKE).get(stage, empty)
    intake |= {name: intake.get(name, 0) + amount for name, amount in amounts.items() if amount}
    shard.rows(INTAKE).put(stage, intake)
    return intake


def add_to_day(shard: Shard, stage: str, day: str, **amounts: int) -> None:
    """Add to the day's counters, such as `late` and `waiting`. `cleared` are rejects that no longer wait."""
    key = join_key(stage, day)
    row = shard.rows(DAY_INTAKE).get(key, {})
    shard.rows(DAY_INTAKE).put(key, row | {name: row.get(name, 0) + n for name, n in amounts.items()})


def count_records(batch: Batch, read: int, rejects: Sequence[Reject], skipped: int = 0) -> None:
    """Count `read` records for the stage, of which `rejects` go to the rejects topic."""
    intake = add_to_intake(batch.shard, batch.stage, read=read, rejected=len(rejects), skipped=skipped)
    slots = {}
    for reject in rejects:
        count = intake["reasons"][reject.reason] = intake["reasons"].get(reject.reason, 0) + 1
        slots[f"{reject.reason} {count % SLOTS_PER_REASON}"] = reject
    origin = {"job": batch.job, "stage": batch.stage, "time_ms": batch.now_ms}
    for age, reject in enumerate(reversed(rejects[-RECENT_SLOTS:])):
        slots[f"{(intake['rejected'] + intake['replayed'] - age) % RECENT_SLOTS:02}"] = reject
    for slot, reject in slots.items():
        report = describe(reject, _RECENT_VALUE_LIMIT_BYTES) | origin
        batch.rows(RECENT_REJECTS).put(join_key(batch.stage, slot), report)
    lines = dump_all([describe(reject) | origin for reject in rejects])
    batch.emit(rejects_topic(batch.settings), [(None, line) for line in lines])


def describe(reject: Reject, limit_bytes: int = _VALUE_LIMIT_BYTES) -> dict[str, Any]:
    """The reject as users see it."""
    report: dict[str, Any] = {
        "reason": reject.reason,
        "detail": reject.detail,
        "topic": reject.source,
        "partition": reject.partition,
        "offset": reject.offset,
        "value": None,
    }
    optional = {
        "index": reject.line_index,
        "generation": reject.generation,
        "timestamp_ms": reject.timestamp_ms,
        "record_ms": reject.record_ms,
    }
    report |= {name: value for name, value in optional.items() if value is not None}
    if reject.partition is None:
        report["line"] = reject.offset
    if reject.value is not None:
        kept = reject.value[:limit_bytes]
        try:
            reject.value.decode()
            report["value"] = kept.decode(errors="ignore")  # the cut may fall inside a character
        except UnicodeDecodeError:
            report |= {"value": b64encode(kept).decode(), "base64": True}
        if len(kept) < len(reject.value):
            report["truncated"] = True
    return report
