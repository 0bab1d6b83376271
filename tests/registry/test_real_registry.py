"""What Confluent's serializers write, read back through a real registry."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer, decimal_to_protobuf

from tests.registry.decoding import TIME_MS, costs, decoder, read, record, rejects
from tests.support.registry import message_classes, shared_registry, value_of

MOMENT = datetime.fromtimestamp(TIME_MS / 1000, UTC)
PROTO = {
    "place.proto": 'syntax = "proto3"; package geo; message Place { string province = 1; string city = 2; }',
    "events.proto": """
        syntax = "proto3";
        package ads;
        import "place.proto";
        import "google/protobuf/timestamp.proto";
        import "google/protobuf/wrappers.proto";
        enum Kind { CLICK = 0; VIEW = 1; }
        message First { int64 time = 1; string user = 2; map<string, string> tags = 3; Kind kind = 4; }
        message Outer {
          message Unused {}
          message Event {
            google.protobuf.Timestamp time = 1;
            google.protobuf.Int64Value user = 2;
            map<string, uint64> tags = 3;
            Kind kind = 4;
            repeated geo.Place places = 5;
          }
        }""",
}
PROTO_MAPPING = {
    "click_fields": "ad=tags.ad,province=places.0.province,city=places.0.city",
    "click_where": "kind=CLICK",
}


@pytest.fixture
def registry(servers):
    return shared_registry(servers)


async def test_avro_with_references_every_kind_of_time_and_changing_schemas(registry):
    client = registry.client()
    place = record("Place", province="string", city=["null", "string"])
    client.register_schema("place", Schema(json.dumps(place), "AVRO"))
    beijing = datetime(2020, 8, 15, 17, 0, 0, 123_000)
    times = [
        ("timestamp-millis", MOMENT),
        ("timestamp-micros", MOMENT),
        ("timestamp-nanos", TIME_MS * 10**6),
        ("local-timestamp-millis", beijing),
        ("local-timestamp-micros", beijing),
        ("local-timestamp-nanos", (TIME_MS + 8 * 3_600_000) * 10**6),
    ]
    users = [
        ("string", "7"),
        ("long", 7),
        ({"type": "bytes", "logicalType": "decimal", "precision": 9}, Decimal(7)),
    ]
    values = []
    for number, (logical_type, time) in enumerate(times):
        user_type, user = users[number % 3]
        fields = {"time": {"type": "long", "logicalType": logical_type}, "user": user_type}
        fields |= {f"added{number}": "boolean", "ad": "int", "place": "Place"}
        schema = Schema(json.dumps(record("Click", **fields)), "AVRO", [SchemaReference("Place", "place", 1)])
        click = {"time": time, "user": user, f"added{number}": True, "ad": number}
        click["place"] = {"province": "河北", "city": None}
        values.append(AvroSerializer(client, schema)(click, value_of("evolving")))
    fields = "province=place.province,city=place.city"
    chunk = await read(decoder(registry.url, click_fields=fields, input_timezone="Asia/Shanghai"), values)
    assert list(map(tuple, chunk.rows)) == [(TIME_MS, "河北", "unknown", "7", str(ad)) for ad in range(6)]


@pytest.mark.parametrize("registered_as", ["descriptor", "text"])
async def test_protobuf_with_references_indexes_wrappers_and_defaults(registry, registered_as):
    client, message = registry.client(), message_classes(PROTO)
    first, event = message("ads.First"), message("ads.Outer.Event")
    time, places = {"seconds": TIME_MS // 1000, "nanos": 123_456_789}, [{"province": "河北", "city": "唐山"}]
    messages = [
        event(time=time, user={"value": 0}, tags={"ad": 2**64 - 1}, places=places),
        first(time=TIME_MS, user="7", tags={"ad": "42"}),
        event(time=time, user={"value": 8}, tags={"ad": 1}, kind="VIEW"),
        event(time=time, user={"value": 8}, tags={"ad": 1}, kind=99),
        event(time=time, tags={"ad": 1}),
        event(user={"value": 8}, tags={"ad": 1}),
        first(time=TIME_MS, tags={"ad": "42"}),
    ]
    values = [ProtobufSerializer(type(each), client)(each, value_of("events")) for each in messages]
    if registered_as == "text":
        client.register_schema("place-text", Schema(PROTO["place.proto"], "PROTOBUF"))
        schema = Schema(PROTO["events.proto"], "PROTOBUF", [SchemaReference("place.proto", "place-text", 1)])
        schema_id = client.register_schema("events-text", schema)
        assert "message Outer" in registry.client().get_schema(schema_id, fmt="serialized").schema_str
        values = [b"\0" + schema_id.to_bytes(4) + value[5:] for value in values]
    chunk = await read(decoder(registry.url, **PROTO_MAPPING), values)
    assert list(map(tuple, chunk.rows)) == [
        (TIME_MS, "河北", "唐山", "0", str(2**64 - 1)),
        (TIME_MS, "unknown", "unknown", "7", "42"),
    ]
    assert chunk.skipped == 2
    assert [(index, detail.partition(":")[0]) for index, _, detail in chunk.rejects] == [
        (4, "user"),
        (5, "time"),
        (6, "user"),
    ]


async def test_json_schema_plain_lines_and_an_unknown_id_share_a_topic(registry):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Click", "type": "object"}
    serialize = JSONSerializer(json.dumps(schema), registry.client())
    framed = serialize({"time": TIME_MS, "user": 7, "ad": 1}, value_of("json"))
    values = [framed, f"{TIME_MS},a,b,8,2".encode(), b"\0\0\1\0\0abc", framed[:5] + b"\2", framed[:-3]]
    chunk = await read(decoder(registry.url), values)
    assert [tuple(row[3:]) for row in chunk.rows] == [("7", "1"), ("8", "2")]
    assert rejects(chunk) == ["unknown_schema", "bad_body", "bad_json"]
    assert chunk.rejects[0][2] == "schema 65536 is not in the registry"


async def test_stray_bytes_never_pause_the_job(registry):
    values = [bytes(9), b"\0\x7f\xff\xff\xff", b"\1" + bytes(range(200, 220))]
    assert rejects(await read(decoder(registry.url), values)) == ["unknown_schema"] * 3


async def test_money_and_decimals_are_read_though_serializers_never_register_them(registry):
    text = """
        syntax = "proto3";
        import "confluent/meta.proto";
        import "confluent/type/decimal.proto";
        import "google/type/money.proto";
        import "google/type/month.proto";
        message Priced {
          int64 time = 1; string user = 2 [(confluent.field_meta).tags = "PII"]; string ad = 3;
          confluent.type.Decimal price = 4; google.type.Money money = 5;
          optional google.type.Month month = 6; map<string, confluent.type.Decimal> fees = 7;
        }"""
    priced = message_classes({"priced.proto": text})("Priced")
    click = priced(time=TIME_MS, user="7", ad="1", month="MAY")
    click.price.ParseFromString(decimal_to_protobuf(Decimal("0.40"), 2).SerializeToString())
    click.fees["a"].ParseFromString(decimal_to_protobuf(Decimal("1234.5"), 1).SerializeToString())
    click.money.currency_code, click.money.units, click.money.nanos = "EUR", 2, 50_000_000
    values = [ProtobufSerializer(priced, registry.client())(click, value_of("priced"))]
    for field, cost in {"price": "0.4", "fees.a": "1234.5", "money": "2.05"}.items():
        settings = {"click_fields": f"cost={field}", "click_where": "month=MAY,money.currency_code=EUR"}
        assert costs(await read(decoder(registry.url, **settings), values)) == [cost]


async def test_debezium_through_the_avro_converter(registry):
    time = {"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"}
    row = record("Value", kind="string", created_at=time, user_id="long", ad_id=["null", "int"])
    envelope = record("Envelope", before=["null", row], after=["null", "Value"], op="string")
    serialize = AvroSerializer(registry.client(), json.dumps(envelope))
    click = {"kind": "click", "created_at": TIME_MS * 1000, "user_id": 7, "ad_id": 1}
    changes = [
        (None, click, "c"),
        (None, click | {"kind": "view"}, "c"),
        (click, click, "u"),
        (click, None, "d"),
    ]
    values = [
        serialize({"before": before, "after": after, "op": op}, value_of("changes"))
        for before, after, op in changes
    ]
    settings = {"click_unwrap": "after", "click_where": "op=c|r,after.kind=click"}
    chunk = await read(decoder(registry.url, click_fields="time=created_at", **settings), [*values, None])
    assert ([tuple(row) for row in chunk.rows], chunk.skipped) == (
        [(TIME_MS, "unknown", "unknown", "7", "1")],
        4,
    )
