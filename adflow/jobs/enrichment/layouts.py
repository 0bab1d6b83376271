"""The columns of events and of resource rows, and the pages in which a resource file is sent."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import orjson

from adflow.engine.rejects import Reject
from adflow.errors import UserError
from adflow.formats.mapping import fold, split_list, split_notations
from adflow.formats.rejects import quote
from adflow.formats.schema import Chunk, Field, Row, Schema
from adflow.settings import Settings

# The indexes in an event or a resource row. The columns that the user has added start at OWN.
KEY, VALUE, TIME, OWN = range(4)

# These limits bound the size of a stored row.
_MAX_OWN_COLUMNS = 16
_MAX_NAME_CHARACTERS = 40

_KEY = Field("int_id", aliases=("key",))
_RSRP = Field("rsrp", "value", required=False, aliases=("value",))
_EVENT_TIME = Field("time", "time", required=False, aliases=("timestamp", "mro_timestamp"))
_ENODEB_ID = Field("enodeb_id", "text", aliases=("value",))
_ROW_TIME = Field("time", "time", aliases=("timestamp", "res_timestamp"))

_MAX_PART_ITEMS = 1000
_MAX_PART_BYTES = 256 * 1024
# This is a little more than a reject's report keeps, so that the report still marks the value as cut.
_REJECT_VALUE_BYTES = 65 * 1024


def measurement_schema(settings: Settings) -> Schema:
    standard = (_KEY, _RSRP, _EVENT_TIME)
    own = _own_fields(settings, "measurement_fields", standard, taken=(_ENODEB_ID, _ROW_TIME))
    return Schema("measurements", (*standard, *own), prefix="measurement")


def resource_schema(settings: Settings) -> Schema:
    taken = measurement_schema(settings).fields
    own = _own_fields(settings, "resource_fields", (_KEY, _ENODEB_ID, _ROW_TIME), taken)
    fields = (_KEY, replace(_ENODEB_ID, required=not own), _ROW_TIME, *own)
    return Schema("resources", fields, prefix="resource")


def own_names(schema: Schema) -> list[str]:
    return [field.name for field in schema.fields[OWN:]]


def name_values(rows: Sequence[Row], names: Sequence[str]) -> Sequence[Row]:
    """Put the added columns in a dict by name, so that a stored row stays readable if the layout changes."""
    if not names:
        return rows
    named: list[tuple[Any, ...]] = [(*row[:OWN], dict(zip(names, row[OWN:], strict=True))) for row in rows]
    return named


def _own_fields(
    settings: Settings, setting: str, standard: Sequence[Field], taken: Sequence[Field]
) -> list[Field]:
    """A field for each name in the setting that is not standard. Raises UserError."""
    entries = split_list(getattr(settings, setting) or "")
    names = [split_notations(entry)[0].partition("=")[0].strip() for entry in entries]
    own = [name for name in names if name not in ("", "_") and fold(name) not in _spellings(standard)]
    variable = f"ADFLOW_{setting.upper()}"
    if len(own) > _MAX_OWN_COLUMNS:
        raise UserError(f"{variable}: at most {_MAX_OWN_COLUMNS} columns may be added; _ skips a column")
    for name in own:
        if len(name) > _MAX_NAME_CHARACTERS or not name.isprintable():
            raise UserError(f"{variable}: {quote(name)} is no name of up to {_MAX_NAME_CHARACTERS} letters")
        if fold(name) in _spellings(taken):
            raise UserError(f"{variable}: the other side of the join has {quote(name)} too; use another name")
    return [Field(name, "text", required=False) for name in own]


def _spellings(fields: Sequence[Field]) -> set[str]:
    return {fold(name) for field in fields for name in (field.name, *field.aliases)}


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
