"""JSON text to values and back, within limits, and the times and decimals that a schema declares."""

import json
import re
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import accumulate, compress, count
from typing import Any

import orjson

from adflow.formats.rejects import RejectError, attempt

MAX_JSON_DEPTH = 32

_NOT_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*+"?|[^"\[\]{}]+', re.DOTALL)

_NOT_OPENINGS = bytes(set(range(256)) - set(b"\0[{"))
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'\0"[]{}'))

_UTC_EPOCH, _LOCAL_EPOCH = datetime(1970, 1, 1, tzinfo=UTC), datetime(1970, 1, 1)
_UNITS_IN_SECOND = {"millis": 10**3, "micros": 10**6, "nanos": 10**9}
CONNECT_DECIMAL = "org.apache.kafka.connect.data.Decimal"
DEBEZIUM_DECIMAL = "io.debezium.data.VariableScaleDecimal"
# Avro's logical type for each of Kafka Connect's names of a time. Debezium's timestamps have no zone.
_CONNECT_TIMES = {
    "io.debezium.time.Timestamp": "local-timestamp-millis",
    "io.debezium.time.MicroTimestamp": "local-timestamp-micros",
    "io.debezium.time.NanoTimestamp": "local-timestamp-nanos",
    "io.debezium.time.Date": "date",
    "io.debezium.time.Time": "time-millis",
    "io.debezium.time.MicroTime": "time-micros",
    "io.debezium.time.NanoTime": "time-nanos",
    "org.apache.kafka.connect.data.Date": "date",
    "org.apache.kafka.connect.data.Time": "time-millis",
}

Convert = Callable[[Any], Any]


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
        if type(value) is int and (convert := time_converter(name, is_debezium=is_debezium)):
            return convert(value)
        if type(value) is str and name == CONNECT_DECIMAL:
            return scaled_decimal(b64decode(value, validate=True), schema["parameters"]["scale"])
        if name == DEBEZIUM_DECIMAL:
            return scaled_decimal(b64decode(value["value"], validate=True), value["scale"])
        if type(value) is list:
            return [_as_declared(item, schema["items"], is_debezium) for item in value]
        for field in schema["fields"] if type(value) is dict else ():
            if value.get(key := field["field"]) is not None:
                value[key] = _as_declared(value[key], field, is_debezium)
    return value


def time_converter(connect_name: str, logical_type: str = "", *, is_debezium: bool = False) -> Convert | None:
    """What turns a number into the date or time that Kafka Connect's name for it, or Avro's, says it is."""
    if is_debezium and connect_name == "org.apache.kafka.connect.data.Timestamp":
        connect_name = "io.debezium.time.Timestamp"  # As it is called under time.precision.mode=connect.
    logical_type = _CONNECT_TIMES.get(connect_name, logical_type)
    if logical_type == "date":
        return lambda days: date(1970, 1, 1) + timedelta(days)
    name, _, unit = logical_type.rpartition("-")
    if name not in ("timestamp", "local-timestamp", "time") or unit not in _UNITS_IN_SECOND:
        return None
    epoch, units = _UTC_EPOCH if name == "timestamp" else _LOCAL_EPOCH, _UNITS_IN_SECOND[unit]

    def to_moment(count: int) -> datetime:
        return epoch + timedelta(0, 0, count * 10**6 // units)

    return (lambda count: to_moment(count).time()) if name == "time" else to_moment


def scaled_decimal(unscaled: bytes, scale: int | str) -> Decimal:
    """A decimal as Avro and Kafka Connect write it. It is exact, whatever precision the schema claims."""
    return Decimal(f"{int.from_bytes(unscaled, signed=True)}E{-int(scale)}")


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
