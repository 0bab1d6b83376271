"""JSON text to values and back, within limits."""

import json
import re
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import accumulate, compress, count
from typing import Any

import orjson

from adflow.formats.rejects import RejectError, attempt

MAX_JSON_DEPTH = 32

_NOT_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*+"?|[^"\[\]{}]+', re.DOTALL)

_NOT_OPENINGS = bytes(set(range(256)) - set(b"\0[{"))
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'\0"[]{}'))

_MIDNIGHT = datetime(1970, 1, 1)
_CONNECT = "org.apache.kafka.connect.data."
# What a number means under each of these names of a schema. Debezium's timestamps have no zone.
CONNECT_TYPES: dict[str, Callable[[int], Any]] = {
    "io.debezium.time.Timestamp": lambda number: _MIDNIGHT + timedelta(milliseconds=number),
    "io.debezium.time.MicroTimestamp": lambda number: _MIDNIGHT + timedelta(microseconds=number),
    "io.debezium.time.NanoTimestamp": lambda number: _MIDNIGHT + timedelta(microseconds=number // 1000),
    "io.debezium.time.Date": lambda number: date(1970, 1, 1) + timedelta(number),
    "io.debezium.time.Time": lambda number: (_MIDNIGHT + timedelta(milliseconds=number)).time(),
    "io.debezium.time.MicroTime": lambda number: (_MIDNIGHT + timedelta(microseconds=number)).time(),
    "io.debezium.time.NanoTime": lambda number: (_MIDNIGHT + timedelta(microseconds=number // 1000)).time(),
}
CONNECT_TYPES |= {_CONNECT + name: CONNECT_TYPES[f"io.debezium.time.{name}"] for name in ("Date", "Time")}


def parse_json(text: str) -> Any:
    """Raises ValueError, in words for a person. Unlike orjson, keeps every digit of a long integer."""
    if text.count("{") + text.count("[") > MAX_JSON_DEPTH and _depth(text) > MAX_JSON_DEPTH:
        raise RejectError("too_large", f"JSON nested over {MAX_JSON_DEPTH} deep")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise RejectError("bad_json", f"not JSON: {error}") from None
    except ValueError:
        raise RejectError("too_large", "a JSON integer of thousands of digits") from None


def load_all(values: list[bytes]) -> list[Any]:
    """The fast way to parse many JSON values. Gives None for each that is empty, broken or too deep."""
    objects = attempt(_load, values, None)
    # Valid JSON has no zero byte, so that can keep the values apart.
    joined = b"\0".join(compress(values, objects))
    openings = joined.translate(None, _NOT_OPENINGS).split(b"\0")
    if max(map(len, openings)) > MAX_JSON_DEPTH:
        if b"\\" in joined:
            joined = joined.replace(b"\\\\", b"").replace(b'\\"', b"")
        # Records mostly share their structure, which is what is left of them without text and numbers.
        structures = joined.translate(None, _NOT_STRUCTURE).split(b"\0")
        too_deep = {each for each in set(structures) if _depth(each.decode()) > MAX_JSON_DEPTH}
        for index, structure in zip(list(compress(count(), objects)), structures, strict=True):
            if structure in too_deep:
                objects[index] = None
    return list(map(apply_connect_schema, objects)) if b'"payload"' in joined else objects


def _load(value: bytes) -> Any:
    return orjson.loads(value) if value else None


def apply_connect_schema(record: Any) -> Any:
    """Give the payload of Kafka Connect's JSON envelope the times and decimals that its schema declares."""
    if type(record) is dict and "payload" in record and type(schema := record.get("schema")) is dict:
        is_debezium = str(schema.get("name")).endswith(".Envelope")
        record["payload"] = _as_declared(record["payload"], schema, is_debezium)
    return record


def _as_declared(value: Any, schema: Any, is_debezium: bool) -> Any:
    """A value that does not fit its schema stays as it is, and matters only if it is read."""
    with suppress(ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
        name = schema.get("name")
        if name == _CONNECT + "Timestamp" and is_debezium:
            name = "io.debezium.time.Timestamp"  # As it is called under time.precision.mode=connect.
        if type(value) is int and name in CONNECT_TYPES:
            return CONNECT_TYPES[name](value)
        if type(value) is str and name == _CONNECT + "Decimal":
            return _decimal(value, schema["parameters"]["scale"])
        if name == "io.debezium.data.VariableScaleDecimal":
            return _decimal(value["value"], value["scale"])
        if type(value) is list:
            return [_as_declared(item, schema["items"], is_debezium) for item in value]
        for field in schema["fields"] if type(value) is dict else ():
            if value.get(key := field["field"]) is not None:
                value[key] = _as_declared(value[key], field, is_debezium)
    return value


def _decimal(base64: str, scale: str | int) -> Decimal:
    unscaled = int.from_bytes(b64decode(base64, validate=True), signed=True)
    return Decimal(f"{unscaled}E{-int(scale)}")


def dump_json(record: dict[str, Any]) -> bytes:
    """A decoded object as JSON, for a person to read in a reject. Never raises."""
    try:
        return json.dumps(record, ensure_ascii=False, default=_spell, skipkeys=True).encode(errors="replace")
    except (ValueError, RecursionError):
        return b"{}"


def _spell(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _depth(text: str) -> int:
    steps = (1 if bracket in "[{" else -1 for bracket in _NOT_BRACKETS.sub("", text))
    return max(accumulate(steps), default=0)
