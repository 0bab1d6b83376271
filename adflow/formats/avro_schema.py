"""An Avro schema, made ready for reading: with adflow's meanings for its types, and within limits.

The limits keep a few bytes from standing for an endless record.
"""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from fastavro import parse_schema
from fastavro.read import LOGICAL_READERS

from adflow.formats.objects import (
    CONNECT_DECIMAL,
    DEBEZIUM_DECIMAL,
    MAX_JSON_DEPTH,
    Convert,
    scaled_decimal,
    time_converter,
)
from adflow.lazy import np

_MAX_TYPES = 100_000
_MAX_VALUES_IN_BYTE = 8


def shortest_float(number: float) -> float:
    """A 32-bit float stands for the shortest decimal that gives it: 0.4, and not 0.4000000059604645."""
    return float(str(np.float32(number)))


def leniently(convert: Convert, value: Any) -> Any:
    """A value that its type cannot hold becomes text, which spoils its record only if it is mapped."""
    try:
        return convert(value)
    except (ArithmeticError, ValueError, TypeError, KeyError):
        return value if isinstance(value, str) else f"{value!r}, which its type cannot hold"


def _converter(kind: dict[str, Any], is_debezium: bool) -> Convert | None:
    """What gives a value its meaning. A logical type that does not go with the type is ignored."""
    base, logical_type, name = kind["type"], str(kind.get("meaning")), str(kind.get("connect.name"))
    if base == "float":
        return shortest_float
    if base in ("int", "long"):
        return time_converter(name, logical_type, is_debezium=is_debezium)
    if (logical_type == "decimal" or name == CONNECT_DECIMAL) and base in ("bytes", "fixed"):
        scale = kind.get("scale", kind.get("connect.parameters", {}).get("scale", 0))
        return lambda unscaled: scaled_decimal(unscaled, scale)
    if name == DEBEZIUM_DECIMAL and base == "record":
        return lambda parts: scaled_decimal(parts["value"], parts["scale"])
    if logical_type == "uuid" and base == "string":
        return UUID
    if logical_type == "uuid" and base == "fixed" and kind["size"] == 16:
        return lambda packed: UUID(bytes=packed)
    return None


def _refuse_depth(_: None) -> None:
    raise ValueError(f"a record nests over {MAX_JSON_DEPTH} deep")


def _convert(value: Any, kind: Any, _: Any) -> Any:
    return kind["convert"](value)


# fastavro calls this for a type whose logical type is "adflow", and such a type brings its own function.
for _base in ("null", "int", "long", "float", "bytes", "string", "fixed", "record"):
    LOGICAL_READERS[f"{_base}-adflow"] = _convert


class _Type(NamedTuple):
    schema: Any
    # Its smallest value: how many values that is made of, and how many bytes it takes.
    values: int = 1
    length: int = 1


_TOO_DEEP = _Type({"type": "null", "logicalType": "adflow", "convert": _refuse_depth})


class _Expander:
    """Replaces each name by its type, down to the deepest level allowed.

    So a type may hold itself, and yet no value can lead fastavro deep enough to overflow the stack.
    """

    def __init__(self, named: dict[str, Any], is_debezium: bool) -> None:
        self._is_debezium = is_debezium
        self._named = named
        self._expanded: dict[tuple[str, int], _Type] = {}
        self._visits = 0

    def checked(self, kind: Any, depth: int) -> _Type:
        found = self._expand(kind, depth)
        if found.values > _MAX_VALUES_IN_BYTE * (found.length + 4):
            raise ValueError(f"has over {_MAX_VALUES_IN_BYTE} values for each byte")
        return found

    def _expand(self, kind: Any, depth: int) -> _Type:
        self._visits += 1
        if self._visits > _MAX_TYPES:
            raise ValueError(f"has over {_MAX_TYPES:,} types")
        if depth > MAX_JSON_DEPTH:
            return _TOO_DEEP
        if isinstance(kind, list):
            return _Type([self.checked(choice, depth).schema for choice in kind])
        if isinstance(kind, str) and kind in self._named:
            if (kind, depth) not in self._expanded:
                self._expanded[kind, depth] = self._expand(self._named[kind], depth)
            return self._expanded[kind, depth]
        kind = {"type": kind} if isinstance(kind, str) else dict(kind)
        if convert := _converter(kind, self._is_debezium):
            kind |= {"logicalType": "adflow", "convert": partial(leniently, convert)}
        if kind["type"] in ("record", "error"):
            fields, values, length = [], 1, 0
            for field in kind["fields"]:
                inner = self._expand(field["type"], depth + 1)
                fields.append(field | {"type": inner.schema})
                values, length = values + inner.values, length + inner.length
            return _Type(kind | {"fields": fields}, values, length)
        if kind["type"] == "map":
            kind["values"] = self.checked(kind["values"], depth + 1).schema
        elif kind["type"] == "array":
            items = self.checked(kind["items"], depth + 1)
            if not items.length:
                raise ValueError("has an array of nothing")
            kind["items"] = items.schema
        is_empty = kind["type"] == "null" or (kind["type"] == "fixed" and kind["size"] <= 0)
        return _Type(kind if len(kind) > 1 else kind["type"], 1, int(not is_empty))


def load_schema(text: str | bytes) -> Any:
    """The schema's JSON, without what fastavro would check and registries do not."""

    def tidy(part: dict[str, Any]) -> dict[str, Any]:
        part.pop("default", None)
        if "logicalType" in part:
            part["meaning"] = part.pop("logicalType")
        return part

    return json.loads(text, object_hook=tidy)


def prepare_schema(root: Any, references: Iterable[Any] = ()) -> Any:
    """Takes what `load_schema` gave. Past a limit, raises ValueError with words that follow "the schema"."""
    named: dict[str, Any] = {}
    for reference in references:
        parse_schema(reference, named)
    schema = parse_schema(root, named)
    if not isinstance(schema, dict) or schema["type"] != "record":
        raise ValueError("describes values that are not records")
    is_debezium = str(schema.get("connect.name")).endswith(".Envelope")
    expanded = _Expander(named, is_debezium).checked(schema, 0)
    if not expanded.length:
        raise ValueError("describes records with no values")
    return expanded.schema
