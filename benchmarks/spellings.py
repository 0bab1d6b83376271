"""A line of the workloads in other formats, and a registry that serves their schemas."""

import io
from functools import cache
from typing import Any

import fastavro
import orjson

from benchmarks.inputs import Cache, Clicks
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


def in_json(cache: Cache, clicks: Clicks) -> Clicks:
    return cache.respelled(clicks, _json, click_fields=",".join(f"{name}={name}" for name in FURTHER_FIELDS))


def in_nested_json(cache: Cache, clicks: Clicks) -> Clicks:
    paths = "user=context.user.id,ad=properties.ad.id,province=context.geo.province,city=context.geo.city"
    return cache.respelled(clicks, _nested, click_fields=paths, click_where="event=click")


def in_avro(cache: Cache, clicks: Clicks) -> Clicks:
    return cache.respelled(clicks, _avro, "hex")


def in_protobuf(cache: Cache, clicks: Clicks) -> Clicks:
    return cache.respelled(clicks, _protobuf, "hex")


def _click(line: str) -> dict[str, Any]:
    time_ms, *cells = line.split(",")
    return dict(zip(FIELDS + FURTHER_FIELDS, (int(time_ms), *cells), strict=False))


def _json(line: str) -> str:
    return orjson.dumps(_click(line)).decode()


def _nested(line: str) -> str:
    """About 500 bytes."""
    time_ms, province, city, user, ad = _click(line).values()
    context = {
        "user": {"id": user, "locale": "zh-CN", "returning": True},
        "geo": {"country": "CN", "province": province, "city": city},
        "device": {"type": "phone", "os": "Android 14", "screen": {"width": 1080, "height": 2400}},
        "page": {"url": f"https://example.com/articles/{user}?from=feed", "title": "The news of the day"},
        "library": {"name": "tracker", "version": "4.2.0"},
    }
    properties = {"ad": {"id": ad, "slot": "top", "size": [320, 50]}, "tags": ["sale", "autumn"]}
    event = {"event": "click", "time": time_ms, "message_id": f"{time_ms}-{user}-{ad}"}
    return orjson.dumps(event | {"context": context, "properties": properties}).decode()


def _avro(line: str) -> str:
    body = io.BytesIO()
    fastavro.schemaless_writer(body, _PARSED_AVRO, _click(line))
    return f"0000000001{body.getvalue().hex()}"


def _protobuf(line: str) -> str:
    return f"000000000200{_message_class()(**_click(line)).SerializeToString().hex()}"


@cache
def _message_class() -> Any:
    return message_classes({"click.proto": _PROTO})("Click")
