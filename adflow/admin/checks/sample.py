"""What a sample of some input says about its settings."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from adflow.admin.checks.finding import Finding
from adflow.formats.rejects import mostly_rejected, quote
from adflow.formats.schema import Chunk, Field, Schema
from adflow.settings import Settings


def judge_sample(subject: str, schema: Schema, chunks: Sequence[Chunk], settings: Settings) -> Finding:
    read = sum(len(chunk.values) for chunk in chunks)
    if not read:
        return Finding("ok", subject, "no records yet")
    rejects = [(chunk.values[at], reason, detail) for chunk in chunks for at, reason, detail in chunk.rejects]
    if rejects:
        value, _, detail = rejects[0]
        if text := mostly_rejected(schema, "THE SAMPLE", read, len(rejects), rejects[0]):
            return Finding("failure", subject, text)
        example = quote((value or b"").decode(errors="replace"), 120)
        text = f"{len(rejects)} of {read} sampled records would be rejected, such as {example} ({detail})"
        return Finding("warning", subject, text)
    # Only a person can tell that the user and the ad have changed places, so show how a record is read.
    row = next(chunk.rows[-1] for chunk in chunks if chunk.rows)
    cells = [(field, cell) for field, cell in zip(schema.fields, row, strict=True) if cell or cell == 0]
    example = " ".join(f"{field.name}={_show(field, cell, settings)}" for field, cell in cells)
    return Finding("ok", subject, f"all {read} sampled records can be used, such as {example}")


def _show(field: Field, cell: Any, settings: Settings) -> str:
    if field.kind == "time":
        return datetime.fromtimestamp(cell // 1000, settings.zone).isoformat()
    return str(cell)[:40]
