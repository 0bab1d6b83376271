"""Counting a source's records, and reporting those that cannot be used."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from adflow.engine.batch import Batch
from adflow.engine.table import Table, join_key
from adflow.settings import Settings

INTAKE = Table(
    "intake", "i", ("stage",), "Records read and rejected, by reason, and those lost to retention."
)
RECENT_REJECTS = Table("recent_rejects", "r", ("stage", "slot"), "The newest rejects, with values cut short.")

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
    empty = {"read": 0, "rejected": 0, "replayed": 0, "lost": 0, "reasons": {}}
    intake: dict[str, Any] = batch.rows(INTAKE).get(batch.stage, empty)
    batch.rows(INTAKE).put(batch.stage, intake)
    return intake


def count_records(batch: Batch, read: int, rejects: Sequence[Reject]) -> None:
    """Count `read` records for the stage, of which `rejects` go to the rejects topic."""
    intake = read_intake(batch)
    intake["read"] += read
    for reject in rejects:
        intake["reasons"][reject.reason] = intake["reasons"].get(reject.reason, 0) + 1
    intake["rejected"] += len(rejects)
    for age, reject in enumerate(reversed(rejects[-_RECENT_SLOTS:])):
        slot = (intake["rejected"] + intake["replayed"] - age) % _RECENT_SLOTS
        report = _describe(batch, reject, _RECENT_VALUE_LIMIT_BYTES)
        batch.rows(RECENT_REJECTS).put(join_key(batch.stage, f"{slot:02}"), report)
    lines = [(None, orjson.dumps(_describe(batch, reject, _VALUE_LIMIT_BYTES))) for reject in rejects]
    batch.emit(rejects_topic(batch.settings), lines)


def _describe(batch: Batch, reject: Reject, limit_bytes: int) -> dict[str, Any]:
    report: dict[str, Any] = {
        "reason": reject.reason,
        "detail": reject.detail,
        "job": batch.job,
        "stage": batch.stage,
        "time_ms": batch.now_ms,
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
