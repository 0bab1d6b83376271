"""Limits on an Avro schema, which keep a few bytes from standing for an endless record."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from fastavro.read import LOGICAL_READERS

from adflow.formats.objects import MAX_JSON_DEPTH

_MAX_TYPES = 100_000
_MAX_VALUES_IN_BYTE = 8


def _local_nanoseconds(nanoseconds: int, *_: object) -> datetime:
    return datetime(1970, 1, 1) + timedelta(microseconds=nanoseconds // 1000)


# fastavro would leave this a number, and a number is read as UTC.
LOGICAL_READERS.setdefault("long-local-timestamp-nanos", _local_nanoseconds)


class _Size(NamedTuple):
    """The smallest value of a type: how many values it is made of, and how many bytes it takes."""

    values: int
    length: int


def check_schema(schema: Any) -> None:
    """Takes what `fastavro.parse_schema` gave. Raises ValueError, with words that follow "the schema"."""
    if not isinstance(schema, dict) or schema["type"] != "record":
        raise ValueError("describes values that are not records")
    named: dict[str, Any] = schema["__named_schemas"]
    visits = 0

    def measure(kind: Any, depth: int) -> _Size:
        nonlocal visits
        visits += 1
        if depth > MAX_JSON_DEPTH or visits > _MAX_TYPES:
            raise ValueError(f"holds itself, nests over {MAX_JSON_DEPTH} deep or has {_MAX_TYPES:,} types")
        if isinstance(kind, str):
            return measure(named[kind], depth) if kind in named else _Size(1, int(kind != "null"))
        if isinstance(kind, list):
            for choice in kind:
                check(choice, depth)
        elif kind["type"] in ("record", "error"):
            sizes = [measure(field["type"], depth + 1) for field in kind["fields"]]
            return _Size(1 + sum(size.values for size in sizes), sum(size.length for size in sizes))
        elif kind["type"] == "map":
            check(kind["values"], depth + 1)
        elif kind["type"] == "array":
            if not check(kind["items"], depth + 1).length:
                raise ValueError("has an array of nothing")
        elif kind["type"] == "null" or kind.get("size", 1) <= 0:
            return _Size(1, 0)
        return _Size(1, 1)

    def check(kind: Any, depth: int) -> _Size:
        size = measure(kind, depth)
        if size.values > _MAX_VALUES_IN_BYTE * (size.length + 4):
            raise ValueError(f"has over {_MAX_VALUES_IN_BYTE} values for each byte")
        return size

    if not check(schema, 0).length:
        raise ValueError("describes records with no values")
