"""Cuts a resource file into pages, each small enough to be one item of a message."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypedDict

import orjson

from adflow.engine.rejects import Reject
from adflow.formats.schema import Chunk, Row, Schema
from adflow.jobs.enrichment.layouts import name_values, own_names

_MAX_PART_ITEMS = 1000
_MAX_PART_BYTES = 256 * 1024
# This is a little more than a reject's report keeps, so that the report still marks the value as cut.
_REJECT_VALUE_BYTES = 65 * 1024


class FilePage(TypedDict):
    name: str
    # The digest of the file's content and of the settings that it is read with.
    digest: str
    # The page holds the lines beyond `after`, up to `line`.
    after: int
    line: int
    # (line, row), or (line, None, reason, detail, base64 of the line) for a reject.
    items: Sequence[Row]


def cut_pages(name: str, digest: str, schema: Schema, chunks: Iterable[Chunk]) -> Iterator[FilePage]:
    after = 0
    for chunk in chunks:
        lines = map(chunk.offsets.__getitem__, chunk.accepted)
        items: list[Row] = list(zip(lines, name_values(chunk.rows, own_names(schema)), strict=True))
        for index, reason, detail in chunk.rejects:
            items.append((chunk.offsets[index], None, reason, detail, _pack(chunk.values[index] or b"")))
        if chunk.rejects:
            items.sort(key=lambda item: item[0])
        for part in in_parts(items):
            yield FilePage(name=name, digest=digest, after=after, line=part[-1][0], items=part)
            after = part[-1][0]


def unpack_reject(name: str, item: Row) -> Reject:
    line, _, reason, detail, value = item
    return Reject(name, None, line, b64decode(value), reason, detail)


def in_parts(items: Sequence[Any], size: int = _MAX_PART_ITEMS) -> Iterator[Sequence[Any]]:
    """Runs of the items, each far below Kafka's limit on a record."""
    for start in range(0, len(items), size):
        part = items[start : start + size]
        if len(part) > 1 and len(orjson.dumps(part)) > _MAX_PART_BYTES:
            yield from in_parts(part, (len(part) + 3) // 4)
        else:
            yield part


def _pack(value: bytes) -> str:
    end = _REJECT_VALUE_BYTES
    # A cut inside a character would make the reject report its text as bytes.
    while end < min(len(value), _REJECT_VALUE_BYTES + 3) and value[end] & 0xC0 == 0x80:
        end += 1
    return b64encode(value[:end]).decode()
