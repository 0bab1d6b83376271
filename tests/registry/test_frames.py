"""Avro, Protobuf and framed JSON give in columns what one record at a time gives."""

import json
from random import Random
from unittest.mock import patch

import pytest

from adflow.formats.decoder import decoder_for
from adflow.jobs.clicks.click import CLICK, CONVERSION, IMPRESSION
from adflow.settings import Settings
from tests.registry.decoding import TIME_MS, record
from tests.registry.test_bad_input import StandIn, avro, frame
from tests.support.registry import message_classes

CLICK_SCHEMA = record(
    "Click",
    time={"type": "long", "logicalType": "timestamp-micros"},
    seconds="int",
    user=["null", "string"],
    ad="long",
    kind={"type": "enum", "name": "Kind", "symbols": ["click", "view"]},
    geo=[
        "null",
        record("Geo", city="string", mobile="boolean", code={"type": "fixed", "name": "F", "size": 2}),
    ],
    tags={"type": "array", "items": "string"},
    more={"type": "map", "values": ["null", "long", "string"]},
    price=["null", "double"],
    rate="float",
    exact={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
    either=["int", "string"],
    url="string",
)
PROTO = """syntax = "proto3";
import "google/protobuf/timestamp.proto";
message Click {
  google.protobuf.Timestamp time = 1; int32 seconds = 2; string user = 3; int64 ad = 4; Kind kind = 5;
  Geo geo = 6; repeated string tags = 7; map<string, string> more = 8; optional double price = 9;
  float rate = 10; string url = 11;
}
enum Kind { click = 0; view = 1; }
message Geo { string city = 1; bool mobile = 2; }"""
# The settings, and whether the fields that they name can be read a column at a time.
MAPPINGS = [
    ({"click_fields": "city=geo.city,cost=price", "click_where": "kind=click"}, True),
    (
        {"click_fields": "time=seconds,ad=url?ad,cost=rate,x_a=geo.code", "click_where": "geo.mobile=true"},
        True,
    ),
    ({"click_fields": "cost=exact,agent=geo,ip=user", "click_where": "ad=1|2|0"}, True),
    ({"click_fields": "id=tags.0,publisher=more.a,x_a=either", "click_where": "kind=click"}, False),
    ({"click_where": "geo="}, False),
]


def click(rng):
    geo = {"city": rng.choice(["北京", "", " a"]), "mobile": rng.random() < 0.7}
    return {
        "seconds": TIME_MS // 1000,
        "user": rng.choice([str(rng.randrange(10**6))] * 30 + ["192.0.2.1", "null", "a\n", None]),
        "ad": rng.choice([1, 2, 3] * 10 + [0, -1, 2**63 - 1]),
        "kind": rng.choice(["click", "click", "view"]),
        "geo": rng.choice([geo, geo, None]),
        "tags": ["a", "b"][: rng.randrange(3)],
        "more": rng.choice([{}, {"a": "1", "b": ""}]),
        "price": rng.choice([0.5, 1.205, 2.0, None] * 8 + [1e-7, -1.0, float("nan"), -0.0]),
        "rate": 0.4,
        "url": f"/c?ad={rng.randrange(9)}",
    }


def as_avro(rng):
    event = click(rng)
    event["time"] = rng.choice([TIME_MS * 1000 + 999] * 50 + [-1, 2**60])
    event["geo"] = event["geo"] and event["geo"] | {"code": b"cn"}
    return avro(CLICK_SCHEMA, event | {"exact": b"\x07", "either": rng.choice([1, "a"])})


def as_json(rng):
    return json.dumps(click(rng) | {"time": TIME_MS, "tags": ["a"], "more": {"a": 1}}).encode()


def damaged(rng, value):
    at = rng.randrange(len(value))
    changed = value[:at] + rng.randbytes(1) + value[at + rng.randrange(2) :]
    return rng.choice(
        [changed, changed, changed, value[:at], value + b"\0", None, b"%d,p,c,u,1\nx" % TIME_MS][
            : rng.choice([6, 6, 7])
        ]
    )


@pytest.mark.parametrize("kind", ["AVRO", "PROTOBUF", "JSON"])
@pytest.mark.parametrize(("settings", "is_in_columns"), MAPPINGS)
async def test_the_fast_path_equals_the_definition(kind, settings, is_in_columns):
    rng = Random(1)
    message = message_classes({"click.proto": PROTO})("Click") if kind == "PROTOBUF" else None

    def as_protobuf(rng):
        time = {"seconds": rng.choice([TIME_MS // 1000] * 50 + [2**60]), "nanos": 5}
        return b"\0" + message(**click(rng), time=time).SerializeToString()

    write, text = {
        "AVRO": (as_avro, json.dumps(CLICK_SCHEMA)),
        "PROTOBUF": (as_protobuf, PROTO),
        "JSON": (as_json, "{}"),
    }[kind]
    whole = [frame(3, write(rng)) for _ in range(2000)]
    spoilt = [damaged(rng, value) if rng.random() < 0.2 else value for value in whole]
    one_line = [value for value in spoilt if not (value or b"").startswith(b"%d" % TIME_MS)]
    with StandIn() as registry:
        registry.schemas[3] = {"schema": text, "schemaType": kind}
        options = Settings(schema_registry=registry.url, **settings)
        fast, slow = decoder_for(CLICK, options), decoder_for(CLICK, options)
        for values in one_line, spoilt, whole:
            await fast.prepare(values)
            await slow.prepare(values)
            with patch.object(fast, "open", wraps=fast.open) as opened:
                chunk = fast.decode("topic", 0, range(len(values)), values, TIME_MS)
            with patch("adflow.formats.records.MIN_RECORDS", 10**6):
                expected = slow.decode("topic", 0, range(len(values)), values, TIME_MS)
            for name in "rejects", "offsets", "values", "accepted", "lines", "rows":
                assert list(getattr(chunk, name)) == list(getattr(expected, name))
    assert not is_in_columns or opened.call_count < 800


async def test_impressions_and_conversions_share_a_topic_of_avro():
    schema = record("Event", kind="string", time="long", ad=["null", "long"], click_id=["null", "string"])
    seen = frame(3, avro(schema, {"kind": "view", "time": TIME_MS, "ad": 7, "click_id": None}))
    made = frame(3, avro(schema, {"kind": "sale", "time": TIME_MS, "ad": None, "click_id": "c"}))
    values = [seen] * 2000 + [made]
    with StandIn() as registry:
        registry.schemas[3] = {"schema": json.dumps(schema), "schemaType": "AVRO"}
        settings = Settings(
            schema_registry=registry.url, impression_where="kind=view", conversion_where="kind=sale"
        )
        for kind, rows in (
            (IMPRESSION, [(TIME_MS, "7", "unknown")] * 2000),
            (CONVERSION, [(TIME_MS, "c")]),
        ):
            decoder = decoder_for(kind, settings)
            await decoder.prepare(values)
            assert decoder.decode("t", 0, range(len(values)), values, TIME_MS).rows == rows
