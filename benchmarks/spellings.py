"""The formats that a click is sent in, and a registry that serves their schemas."""

import io
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import fastavro
import orjson

from benchmarks.workloads import FIELDS, FURTHER_FIELDS
from tests.support.json_server import JsonService
from tests.support.registry import message_classes

_AVRO = {
    "type": "record",
    "name": "Click",
    "fields": [{"name": name, "type": "long" if name == "time" else "string"} for name in FIELDS],
}
_PROTO = """syntax = "proto3";
message Click { int64 time = 1; string province = 2; string city = 3; string user = 4; string ad = 5; }"""
_SCHEMAS = {
    "/schemas/ids/1": {"schema": orjson.dumps(_AVRO).decode()},
    "/schemas/ids/2": {"schema": _PROTO, "schemaType": "PROTOBUF"},
}
_PARSED_AVRO = fastavro.parse_schema(_AVRO)


class Registry(JsonService):
    """A worker asks for a schema once, in the warm-up, so a real registry would only take up CPU."""

    def answer(self, path: str, *_: object) -> tuple[int, object]:
        return 200, _SCHEMAS[path.partition("?")[0]]


class Spelling(NamedTuple):
    name: str
    # DuckDB's expression for a click's record.
    text: str
    # What adflow must be told to read it.
    settings: dict[str, str]
    # Turns that text, which is then JSON, into the bytes of a registry's format.
    frame: Callable[[bytes], bytes] | None = None
    # DuckDB's condition for the clicks whose record adflow must reject.
    is_bad: str = "false"


def _json(fields: tuple[str, ...], **other: str) -> str:
    values = {name: name for name in fields} | other
    return f"to_json({{{', '.join(f'{name!r}: {value}' for name, value in values.items())}}})::TEXT"


def _avro(text: bytes) -> bytes:
    body = io.BytesIO()
    fastavro.schemaless_writer(body, _PARSED_AVRO, orjson.loads(text))
    return b"\0\0\0\0\1" + body.getvalue()


def _protobuf(text: bytes) -> bytes:
    return b"\0\0\0\0\2\0" + _message_class()(**orjson.loads(text)).SerializeToString()


@cache
def _message_class() -> Any:
    return message_classes({"click.proto": _PROTO})("Click")


_ALL = FIELDS + FURTHER_FIELDS
_BY_NAME = {"click_fields": ",".join(f"{name}={name}" for name in FURTHER_FIELDS)}
_IS_BAD = "n % 100 = 99"
# In turn: cut short, with a time that is none, and with no ad.
_SOME_BAD = f"""CASE WHEN NOT {_IS_BAD} THEN {_json(_ALL)}
    WHEN n // 100 % 3 = 0 THEN left({_json(_ALL)}, 80)
    WHEN n // 100 % 3 = 1 THEN {_json(_ALL, time="'yesterday'")}
    ELSE {_json(tuple(name for name in _ALL if name != "ad"))} END"""
# About 500 bytes.
_NESTED = """to_json({event: 'click', time: time, message_id: concat_ws('-', time, user, ad),
    context: {
        user: {id: user, locale: 'zh-CN', 'returning': true},
        geo: {country: 'CN', province: province, city: city},
        device: {type: 'phone', os: 'Android 14', screen: {width: 1080, height: 2400}},
        page: {url: 'https://example.com/articles/' || user || '?from=feed', title: 'The news of the day'},
        library: {name: 'tracker', version: '4.2.0'}},
    properties: {ad: {id: ad, slot: 'top', size: [320, 50]}, tags: ['sale', 'autumn']}})::TEXT"""
_PATHS = "user=context.user.id,ad=properties.ad.id,province=context.geo.province,city=context.geo.city"

LINES = Spelling("lines", f"concat_ws(',', {', '.join(FIELDS)})", {})
FULL_LINES = Spelling("full-lines", f"concat_ws(',', {', '.join(_ALL)})", {"click_fields": ",".join(_ALL)})
JSON = Spelling("json", _json(_ALL), _BY_NAME)
BAD_JSON = Spelling("bad-json", _SOME_BAD, _BY_NAME, is_bad=_IS_BAD)
NESTED_JSON = Spelling("nested-json", _NESTED, {"click_fields": _PATHS, "click_where": "event=click"})
AVRO = Spelling("avro", _json(FIELDS), {}, _avro)
PROTOBUF = Spelling("protobuf", _json(FIELDS), {}, _protobuf)
