"""The columns of events and of resource rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import orjson

from adflow.errors import UserError
from adflow.formats.mapping import fold, split_list, split_notations
from adflow.formats.rejects import quote
from adflow.formats.schema import Field, Row, Schema
from adflow.lazy import pl
from adflow.settings import Settings

# A schema starts with a key, a value and a time. The columns that the user has added follow.
_OWN = 3

# These limits bound the size of a stored row.
_MAX_OWN_COLUMNS = 16
_MAX_NAME_CHARACTERS = 40

_KEY = Field("int_id", aliases=("key",))
_RSRP = Field("rsrp", "value", required=False, aliases=("value",))
_EVENT_TIME = Field("time", "time", required=False, aliases=("timestamp", "mro_timestamp"))
_ENODEB_ID = Field("enodeb_id", "text", aliases=("value",))
_ROW_TIME = Field("time", "time", aliases=("timestamp", "res_timestamp"))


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
    return [field.name for field in schema.fields[_OWN:]]


def fold_own(frame: pl.DataFrame) -> pl.DataFrame:
    """The added columns become one JSON object, `own`, so that what is stored outlasts a change of layout."""
    columns = frame.get_columns()
    if len(columns) == _OWN:
        return frame.hstack([pl.Series("own", [None], pl.String).new_from_index(0, len(frame))])
    return pl.DataFrame([*columns[:_OWN], frame[:, _OWN:].to_struct("own").struct.json_encode()])


def own_json(row: Row) -> str | None:
    """Of a row whose added columns, if it has any, are a dict at its end."""
    return as_json(row[_OWN]) if row[_OWN:] else None


def as_json(value: Any) -> str:
    return orjson.dumps(value).decode()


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
