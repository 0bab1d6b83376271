"""What the types of Avro, Protobuf and Parquet mean: zeros, local times, money and unused fields."""

import json
from base64 import b64encode
from decimal import Decimal
from pathlib import Path
from random import Random
from uuid import UUID

import pyarrow
import pyarrow.parquet
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from adflow.formats.files import read_file
from adflow.jobs.clicks.click import CLICK
from adflow.settings import Settings
from tests.registry.decoding import TIME_MS, costs, decoder, read, record, rejects
from tests.registry.test_bad_input import StandIn, avro, frame
from tests.support.registry import message_classes

# What a clock in New York showed at TIME_MS, counted as if it were UTC.
WALL_MS = TIME_MS - 4 * 3_600_000
PLAIN = {"time": TIME_MS, "user": "7", "ad": "1"}
TIMESTAMP = {"type": "long", "logicalType": "timestamp-millis"}


def read_path(path, **settings):
    [chunk] = read_file(path, CLICK, Settings(**settings), now_ms=2**41)
    return chunk


@pytest.fixture(params=["topic", "file"])
def read_avro(request, tmp_path):
    """Reads records of a schema that has these fields too. `plain` has the types that the writer is given."""

    async def read_avro(types, records, plain=None, **settings):
        usual = {"time": "long", "user": "string", "ad": "string"}
        schema = record("Click", **usual | types) if "fields" not in types else types
        written = record("Click", **usual | (plain or types))
        bodies = [each if isinstance(each, bytes) else avro(written, PLAIN | each) for each in records]
        if request.param == "topic":
            with StandIn() as registry:
                registry.schemas[3] = {"schema": json.dumps(schema)}
                return await read(decoder(registry.url, **settings), [frame(3, body) for body in bodies])
        about = avro({"type": "map", "values": "bytes"}, {"avro.schema": json.dumps(schema).encode()})
        block = avro("long", len(bodies)) + avro("bytes", b"".join(bodies))
        (tmp_path / "a.avro").write_bytes(b"Obj\1" + about + bytes(16) + block + bytes(16))
        return read_path(tmp_path / "a.avro", **settings)

    return read_avro


@pytest.fixture(params=["text", "descriptor"])
def read_protobuf(request):
    """Reads messages that have these fields too."""

    async def read_protobuf(fields, messages, syntax="proto3", **settings):
        imports = ["confluent/meta", "confluent/type/decimal", "google/protobuf/wrappers"]
        imports += ["google/type/money", "google/type/datetime"]
        text = f'syntax = "{syntax}";' + "".join(f'import "{name}.proto";' for name in imports)
        text += f"message Click {{ optional int64 time = 1; optional string ad = 2; {fields} }}"
        click = message_classes({"click.proto": text})("Click")
        if request.param == "descriptor":
            click.DESCRIPTOR.file.CopyToProto(file := FileDescriptorProto())
            text = b64encode(file.SerializeToString()).decode()
        bodies = [click(time=TIME_MS, ad="1", **each).SerializeToString() for each in messages]
        with StandIn() as registry:
            registry.schemas[3] = {"schema": text, "schemaType": "PROTOBUF"}
            return await read(decoder(registry.url, **settings), [frame(3, b"\0" + body) for body in bodies])

    return read_protobuf


async def test_an_unset_proto3_number_is_missing(read_protobuf):
    fields = """
        int64 user = 3; double cost = 4; optional double real = 5; Inner inner = 6;
        map<string, double> all = 7; message Inner { float cost = 1; }"""
    free = {"user": 7, "cost": 0, "real": 0, "inner": {}, "all": {"a": 0}}
    paid = {"user": 7, "cost": 0.5, "inner": {"cost": 0.4}}
    expected = {"cost": [None, "0.5"], "inner.cost": [None, "0.4"], "real": ["0", None], "all.a": ["0", None]}
    for path, wanted in expected.items():
        assert costs(await read_protobuf(fields, [free, paid], click_fields=f"cost={path}")) == wanted
    assert rejects(await read_protobuf(fields, [{}])) == ["missing_field"]


async def test_a_condition_still_sees_a_proto3_zero_and_proto2_keeps_its_own(read_protobuf):
    messages = [{"user": 7}, {"user": 8, "test": 1}]
    chunk = await read_protobuf("int64 user = 3; int32 test = 4;", messages, click_where="test=0")
    assert ([row[3] for row in chunk.rows], chunk.skipped) == (["7"], 1)
    fields = "optional int64 user = 3; optional double cost = 4 [default = 2];"
    chunk = await read_protobuf(
        fields, [{"user": 0, "cost": 0}, {"user": 0}], "proto2", click_fields="cost=cost"
    )
    assert costs(chunk) == ["0", "2"]


@pytest.mark.parametrize(("name", "units"), [("", 1), ("Micro", 10**3), ("Nano", 10**6)])
async def test_debeziums_timestamps_are_local_in_avro(read_avro, name, units):
    time = {"type": "long", "connect.name": f"io.debezium.time.{name}Timestamp"}
    chunk = await read_avro(
        {"time": ["null", time]}, [{"time": WALL_MS * units}], input_timezone="America/New_York"
    )
    assert [row[0] for row in chunk.rows] == [TIME_MS]


@pytest.mark.parametrize(("name", "sent_ms"), [("shop.ads.clicks.Envelope", WALL_MS), ("Click", TIME_MS)])
async def test_kafka_connects_timestamp_is_local_only_from_debezium(read_avro, name, sent_ms):
    time = TIMESTAMP | {"connect.name": "org.apache.kafka.connect.data.Timestamp"}
    schema = record("Click", time=time, user="string", ad="string") | {"connect.name": name}
    chunk = await read_avro(schema, [{"time": sent_ms}], {"time": "long"}, input_timezone="America/New_York")
    assert [row[0] for row in chunk.rows] == [TIME_MS]


async def test_debeziums_date_and_time_columns_join(read_avro):
    types = {
        "day": {"type": "int", "connect.name": "io.debezium.time.Date"},
        "clock": {"type": "long", "connect.name": "io.debezium.time.MicroTime"},
    }
    day, clock_ms = divmod(WALL_MS, 86_400_000)
    settings = {"click_fields": "time=day+clock", "input_timezone": "America/New_York"}
    chunk = await read_avro(types, [{"day": day, "clock": clock_ms * 1000}], **settings)
    assert [row[0] for row in chunk.rows] == [TIME_MS]


async def test_local_times_in_protobuf(read_protobuf):
    meta = '[(confluent.field_meta) = {params: [{key: "connect.name", value: "io.debezium.time.Timestamp"}]}]'
    fields = f"""string user = 3; int64 plain = 4 {meta}; google.protobuf.Int64Value wrapped = 5 {meta};
        google.type.DateTime local = 6; google.type.DateTime offset = 7; google.type.DateTime zoned = 8;"""
    day = {"year": 2020, "month": 8, "day": 15, "nanos": 123_000_000}
    message = {
        "plain": WALL_MS,
        "wrapped": {"value": WALL_MS},
        "local": day | {"hours": 5},
        "offset": day | {"hours": 11, "utc_offset": {"seconds": 7200}},
        "zoned": day | {"hours": 17, "time_zone": {"id": "Asia/Shanghai"}},
    }
    for path in message:
        settings = {"click_fields": f"time={path}", "input_timezone": "America/New_York"}
        chunk = await read_protobuf(fields, [message | {"user": "7"}], **settings)
        assert [row[0] for row in chunk.rows] == [TIME_MS]


# Any decimal of six digits survives 32 bits.
PRICES = [f"{Decimal(Random(n).randrange(1, 10**6)).scaleb(-(n % 7)).normalize():f}" for n in range(300)]


async def test_a_32_bit_cost_in_avro(read_avro):
    types = {"bid": record("Bid", costs={"type": "array", "items": ["null", "float"]})}
    records = [{"bid": {"costs": [float(price)]}} for price in PRICES]
    assert costs(await read_avro(types, records, click_fields="cost=bid.costs.0")) == PRICES


@pytest.mark.parametrize("path", ["plain", "wrapped", "all.0"])
async def test_a_32_bit_cost_in_protobuf(read_protobuf, path):
    fields = """string user = 3; float plain = 4; google.protobuf.FloatValue wrapped = 5;
        repeated float all = 6;"""
    messages = [{"user": "7", "plain": n, "wrapped": {"value": n}, "all": [n]} for n in map(float, PRICES)]
    assert costs(await read_protobuf(fields, messages, click_fields=f"cost={path}")) == PRICES


def read_parquet(tmp_path, columns, **settings):
    rows = len(next(iter(columns.values())))
    table = pyarrow.table({name: [value] * rows for name, value in PLAIN.items()} | columns)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    return read_path(tmp_path / "a.parquet", **settings)


def nested(column):
    """The column in each kind of container, by the path that leads to it."""
    offsets = list(range(len(column) + 1))
    return {
        "c": column,
        "c.a": pyarrow.StructArray.from_arrays([column], ["a"]),
        "c.0": pyarrow.ListArray.from_arrays(offsets, column),
        "c.0.0": pyarrow.ListArray.from_arrays(offsets, pyarrow.FixedSizeListArray.from_arrays(column, 1)),
        "c.k": pyarrow.MapArray.from_arrays(offsets, ["k"] * len(column), column),
    }


def test_a_32_bit_cost_in_parquet(tmp_path):
    sample = read_path(Path(__file__).with_name("float-cost.parquet"), click_fields="cost=cost")
    assert costs(sample) == ["0.1", "0.25"]
    floats = pyarrow.array([*map(float, PRICES), None, float("nan")], pyarrow.float32())
    for path, column in nested(floats).items():
        assert costs(read_parquet(tmp_path, {"c": column}, click_fields=f"cost={path}")) == [
            *PRICES,
            None,
            None,
        ]


@pytest.mark.parametrize(
    "times",
    [
        pyarrow.array([18_489, 2**31 - 1], pyarrow.date32()),
        pyarrow.array([TIME_MS * 1000, 2**63 - 1], pyarrow.timestamp("us", "UTC")),
    ],
)
def test_a_parquet_date_past_9999_spoils_only_a_row_that_needs_it(tmp_path, times):
    for path, column in nested(times).items():
        assert len(read_parquet(tmp_path, {"c": column}).rows) == 2
        chunk = read_parquet(tmp_path, {"c": column}, click_fields=f"time={path}")
        assert (len(chunk.rows), rejects(chunk)) == (1, ["bad_time"])


CONNECT_DECIMAL = {
    "connect.name": "org.apache.kafka.connect.data.Decimal",
    "connect.parameters": {"scale": "2"},
}
VARIABLE = record("V", scale="int", value="bytes") | {"connect.name": "io.debezium.data.VariableScaleDecimal"}


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ({"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}, b"\x04\xd2"),
        ({"type": "bytes", "logicalType": "decimal", "precision": 1, "scale": 2}, b"\x04\xd2"),
        ({"type": "bytes", **CONNECT_DECIMAL}, b"\x04\xd2"),
        (VARIABLE, {"scale": 2, "value": b"\x04\xd2"}),
    ],
)
async def test_decimals_in_avro(read_avro, kind, value):
    plain = {"cost": "bytes" if isinstance(value, bytes) else kind}
    assert costs(await read_avro({"cost": kind}, [{"cost": value}], plain, click_fields="cost=cost")) == [
        "12.34"
    ]


async def test_decimals_in_protobuf(read_protobuf):
    fields = """
        string user = 3; confluent.type.Decimal fixed = 4; google.type.Money money = 5;
        VariableScaleDecimal variable = 6;
        message VariableScaleDecimal { int32 scale = 1; bytes value = 2; }"""
    decimal = {"value": b"\x04\xd2", "scale": 2}
    prices = {"fixed": decimal, "variable": decimal, "money": {"units": 12, "nanos": 340_000_000}}
    for path in prices:
        chunk = await read_protobuf(
            fields, [prices | {"user": "7"}, {"user": "7"}], click_fields=f"cost={path}"
        )
        assert costs(chunk) == ["12.34", None]


async def test_money_in_a_second_currency_is_not_added_up(read_protobuf):
    prices = [{"units": 1, "nanos": 200_000_000}, {"units": 1200}, {}, {"units": 5, "currency_code": "JPY"}]
    messages = [{"user": "7", "price": {"currency_code": "EUR"} | price} for price in prices]
    chunk = await read_protobuf(
        "string user = 3; google.type.Money price = 4;", messages, click_fields="cost=price"
    )
    assert ([row[-1]["cost"] for row in chunk.rows], len(chunk.rejects)) == (["1.2", "1200", "0"], 1)


async def test_defaults_and_invalid_logical_types_do_not_matter(read_avro):
    plain = {"a": "string", "b": "bytes", "c": "string", "d": {"type": "enum", "name": "E", "symbols": ["x"]}}
    invalid = {
        "b": {"type": "bytes", "logicalType": "decimal", "precision": "no", "scale": "none"},
        "c": {"type": "string", "logicalType": "timestamp-millis"},
        "d": plain["d"] | {"default": "y"},
    }
    schema = record("Click", time="long", user="string", ad="string", **plain | invalid)
    for field in schema["fields"]:
        field["default"] = None
    chunk = await read_avro(
        schema, [{"a": "", "b": b"5", "c": "Kent", "d": "x"}], plain, click_fields="city=c"
    )
    assert [row[2] for row in chunk.rows] == ["Kent"]


async def test_a_time_past_9999_spoils_only_a_record_that_needs_it(read_avro):
    types = {"geo": record("Geo", city="string", until={"type": "map", "values": ["null", TIMESTAMP]})}
    records = [{"geo": {"city": "Dover", "until": {"a": 2**63 - 1}}}]
    assert [row[2] for row in (await read_avro(types, records, click_fields="city=geo.city")).rows] == [
        "Dover"
    ]
    assert rejects(await read_avro(types, records, click_fields="time=geo.until.a")) == ["bad_time"]


async def test_a_uuid_is_the_same_id_as_text_and_as_16_bytes(read_avro):
    user = UUID(int=2**127 + 5)
    fixed = {"type": "fixed", "name": "Id", "size": 16}
    for kind, value in ((fixed, user.bytes), ({"type": "string"}, str(user))):
        chunk = await read_avro({"user": kind | {"logicalType": "uuid"}}, [{"user": value}], {"user": kind})
        assert [row[3] for row in chunk.rows] == [str(user)]


async def test_a_record_may_hold_itself(read_avro):
    types = {"parent": ["null", "Click"], "others": {"type": "array", "items": "Click"}}
    first = PLAIN | {"user": "8", "parent": None, "others": []}
    records = [{"parent": None, "others": []}, {"parent": first, "others": [first]}]
    chunk = await read_avro(types, records, click_fields="city=parent.user")
    assert [row[2] for row in chunk.rows] == ["unknown", "8"]


async def test_a_value_that_nests_without_end_is_rejected():
    schema = record("Click", parent=["null", "Click"], time="long", user="string", ad="string")
    with StandIn() as registry:
        registry.schemas[3] = {"schema": json.dumps(schema)}
        values = [frame(3, b"\2" * 120_000), frame(3, avro(schema, PLAIN | {"parent": None}))]
        chunk = await read(decoder(registry.url), values)
    assert (len(chunk.rows), rejects(chunk)) == (1, ["bad_body"])
    assert "nests over 32 deep" in chunk.rejects[0][2]
