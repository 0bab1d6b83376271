"""Counting a source's records, and reporting those that cannot be used."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any, NamedTuple

from adflow.engine.batch import Batch
from adflow.engine.bulk_json import dump_all
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Spread, Table, join_key
from adflow.settings import Settings

INTAKE = Table(
    "intake",
    "i",
    ("stage",),
    "Records read and rejected, by reason, and those lost to retention.",
    sharded_by=Spread.SUMMED,
)
RECENT_REJECTS = Table(
    "recent_rejects",
    "r",
    ("stage", "slot"),
    "The newest rejects, with values cut short.",
    sharded_by=Spread.LOCAL,
)

_VALUE_LIMIT_BYTES = 64 * 1024
_RECENT_VALUE_LIMIT_BYTES = 1024
_RECENT_SLOTS = 100


class Reject(NamedTuple):
    # The topic, partition and offset, or the file, None and the line.
    source: str
    partition: int | None
    offset: int
    value: bytes | None
    reason: str
    detail: str


def rejects_topic(settings: Settings) -> str:
    return f"{settings.app_id}-rejects"


def read_intake(batch: Batch) -> dict[str, Any]:
    """The stage's counters. The caller may change them, as they are already put."""
    return _counters(batch.shard, batch.stage)


def add_lost(shard: Shard, stage: str, records: int) -> None:
    """Count records that Kafka deleted before the stage had read them."""
    _counters(shard, stage)["lost"] += records


def _counters(shard: Shard, stage: str) -> dict[str, Any]:
    empty = {"read": 0, "rejected": 0, "replayed": 0, "lost": 0, "reasons": {}}
    intake: dict[str, Any] = shard.rows(INTAKE).get(stage, empty)
    shard.rows(INTAKE).put(stage, intake)
    return intake


def count_records(batch: Batch, read: int, rejects: Sequence[Reject]) -> None:
    """Count `read` records for the stage, of which `rejects` go to the rejects topic."""
    intake = read_intake(batch)
    intake["read"] += read
    for reject in rejects:
        intake["reasons"][reject.reason] = intake["reasons"].get(reject.reason, 0) + 1
    intake["rejected"] += len(rejects)
    origin = {"job": batch.job, "stage": batch.stage, "time_ms": batch.now_ms}
    for age, reject in enumerate(reversed(rejects[-_RECENT_SLOTS:])):
        slot = (intake["rejected"] + intake["replayed"] - age) % _RECENT_SLOTS
        report = describe(reject, _RECENT_VALUE_LIMIT_BYTES) | origin
        batch.rows(RECENT_REJECTS).put(join_key(batch.stage, f"{slot:02}"), report)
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
