"""Bad values, bad schemas and a registry that misbehaves. A stand-in serves what a real one would refuse."""

import json
import re
from base64 import b64encode
from io import BytesIO
from random import Random

import pytest
from fastavro import schemaless_writer

from adflow.errors import UnavailableError
from adflow.formats.registry import decoder as limits
from tests.registry.decoding import TIME_MS, decoder, read, record, rejects
from tests.support.json_server import JsonService
from tests.support.registry import message_classes
from tests.support.secured import Certificates

AVRO = record(
    "Click",
    time={"type": "long", "logicalType": "timestamp-millis"},
    user=["null", "string"],
    ad={"type": "enum", "name": "Ad", "symbols": ["a", "b"]},
    id={"type": "string", "logicalType": "uuid"},
    tags={"type": "array", "items": {"type": "map", "values": "double"}},
)
PROTO = """
    syntax = "proto3";
    import "google/protobuf/struct.proto";
    import "google/protobuf/timestamp.proto";
    message Click {
      google.protobuf.Timestamp time = 1; string user = 2; int32 ad = 3;
      repeated Click others = 4; google.protobuf.Struct province = 5; Click city = 6;
    }"""


class StandIn(JsonService):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.schemas = {1: {"schema": json.dumps(AVRO)}, 2: {"schema": PROTO, "schemaType": "PROTOBUF"}}
        self.login = self.failure = None

    def answer(self, path, headers, _):
        if self.login and headers["Authorization"] != f"Basic {b64encode(self.login.encode()).decode()}":
            return 401, {"error_code": 401}
        number = re.match(r"/schemas/ids/(\d+)", path)
        found = number and self.schemas.get(int(number[1]))
        return self.failure or ((200, found) if found else (404, {"error_code": 40403}))


@pytest.fixture
def registry():
    with StandIn() as registry:
        yield registry


@pytest.fixture(scope="module")
def proto_click():
    return message_classes({"click.proto": PROTO})("Click")


def frame(schema_id, body=b""):
    return b"\0" + schema_id.to_bytes(4) + body


def avro(schema, value):
    schemaless_writer(body := BytesIO(), schema, value)
    return body.getvalue()


# The id is written as a plain string, since fastavro refuses to write a bad UUID.
UNCHECKED = AVRO | {"fields": [f | {"type": "string"} if f["name"] == "id" else f for f in AVRO["fields"]]}
CLICK = frame(1, avro(UNCHECKED, {"time": TIME_MS, "user": "7", "ad": "b", "id": "no uuid", "tags": []}))
ROW = (TIME_MS, "unknown", "unknown", "7", "b")


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        ((503, {}), "HTTP 503"),
        ((429, {"error_code": 42901}), "HTTP 429"),
        ((404, {"error_code": 404}), "root of its Confluent API"),
        ((200, "a login page"), "no schema"),
        ((302, {}), "HTTP 302"),
        ((403, {}), "refused the login"),
    ],
)
async def test_only_the_registrys_own_word_makes_an_id_unknown(registry, failure, words):
    clicks, registry.failure = decoder(registry.url), failure
    with pytest.raises(UnavailableError, match=words):
        await clicks.prepare([CLICK])
    registry.failure = None
    assert (await read(clicks, [CLICK])).rows == [ROW]
    registry.failure = failure
    assert (await read(clicks, [CLICK])).rows == [ROW]


async def test_logins_and_tls(tmp_path):
    files = Certificates(tmp_path)
    with StandIn(files, asks_for_certificate=True) as registry:
        registry.login = "al:p@ss/w0rd"
        tls = {"ca_file": files.ca, "cert_file": files.client_cert, "key_file": files.client_key}
        right = tls | {"username": "al", "password": "p@ss/w0rd"}

        async def rows(url, settings):
            named = {f"schema_registry_{name}": value for name, value in settings.items()}
            return (await read(decoder(url, **named), [CLICK])).rows

        with_login = registry.url.replace("//", "//al:p%40ss%2Fw0rd@")
        assert await rows(registry.url, right) == await rows(with_login, tls) == [ROW]
        for wrong, words in [
            ({"password": "wrong-w0rd"}, "refused the login"),
            ({"ca_file": files.other_ca}, "not trusted.*ADFLOW_SCHEMA_REGISTRY_CA_FILE"),
            ({"cert_file": None}, "cannot reach"),
        ]:
            with pytest.raises(UnavailableError, match=words) as error:
                await rows(with_login, right | wrong)
            assert "w0rd" not in str(error.value)


async def test_a_flood_of_ids_costs_few_requests_and_bounded_memory(registry, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SCHEMAS", 100)
    monkeypatch.setattr(limits, "MISSING_S", 3600)
    clicks, random = decoder(registry.url), Random(1)
    for _ in range(5):
        values = [*(frame(random.randrange(3, 2**32)) for _ in range(5000)), CLICK]
        registry.paths.clear()
        await clicks.prepare(values)
        chunk = await read(clicks, values)
        assert (chunk.rows, rejects(chunk)) == ([ROW], ["unknown_schema"] * 5000)
        assert len(registry.paths) <= 2 * (limits.MAX_MISSES + 8)  # With the subject, and without.
    assert any("was not looked up" in detail for _, _, detail in chunk.rejects)
    assert len(clicks._misses) <= 100 + limits.MAX_MISSES + 8


async def test_a_missing_id_is_asked_for_again(registry, monkeypatch):
    clicks, later = decoder(registry.url), frame(3, CLICK[5:])
    assert rejects(await read(clicks, [later])) == ["unknown_schema"]
    registry.schemas[3] = registry.schemas[1]
    monkeypatch.setattr(limits, "MISSING_S", 0)
    assert (await read(clicks, [later])).rows == [ROW]


async def test_a_union_of_records_is_read_by_its_branch(registry):
    union = [record("View", page="string"), record("Click", time="long", user="int", ad="string")]
    registry.schemas[3] = {"schema": json.dumps(union)}
    values = [
        frame(3, avro(union, each)) for each in ({"page": "a"}, {"time": TIME_MS, "user": 7, "ad": "b"})
    ]
    chunk = await read(decoder(registry.url), values)
    assert (chunk.rows, rejects(chunk)) == ([ROW], ["missing_field"])


NULLS = record("Nulls", flag="boolean", **{f"n{number}": "null" for number in range(100)})


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"schema": json.dumps(record("A", all={"type": "array", "items": "null"}))}, "array of nothing"),
        ({"schema": json.dumps(record("A", all={"type": "array", "items": NULLS}))}, "values for each byte"),
        ({"schema": '"string"'}, "not records"),
        ({"schema": "[" * 100_000}, "recursion"),
        ({"schema": "{}", "references": [{"name": "A", "subject": "gone", "version": 1}]}, "gone"),
        ({"schema": "{}", "references": [1]}, "cannot be used"),
        ({"schema": "message {", "schemaType": "PROTOBUF"}, "Expected message name"),
        ({"schema": "a", "schemaType": "XML"}, "XML"),
    ],
)
async def test_an_unusable_schema_rejects_only_its_own_values(registry, schema, words):
    registry.schemas[3] = schema
    chunk = await read(decoder(registry.url), [frame(3, b"\2" * 9), CLICK])
    assert (chunk.rows, rejects(chunk)) == ([ROW], ["unknown_schema"])
    assert words in chunk.rejects[0][2]


async def test_a_missing_compiler_pauses_and_names_the_extra(registry, monkeypatch):
    monkeypatch.setattr("adflow.formats.registry.protobuf.find_spec", lambda _: None)
    with pytest.raises(UnavailableError, match=re.escape("pip install '.[all]'")):
        await decoder(registry.url).prepare([frame(2, b"\0")])


async def test_bodies_past_the_limits_are_refused(registry, proto_click):
    deep = inner = proto_click()
    for _ in range(200):
        inner = inner.city
        inner.user = "7"
    huge = avro("long", 2**62)
    expected = {
        CLICK[:-1] + huge: "bad_body",
        CLICK[:-1] + avro("long", -(2**62)) + huge: "bad_body",
        frame(1, b"\0\2" + huge): "bad_body",
        CLICK[:-2]: "bad_body",
        CLICK + b"\0": "bad_body",
        CLICK + bytes(200_000): "too_large",
        frame(2, huge): "bad_body",
        frame(2, b"\2\x08"): "bad_body",
        frame(2, b"\2\1"): "bad_body",
        frame(2): "bad_body",
        frame(2, b"\0" + deep.SerializeToString()): "bad_body",
        frame(2, b"\0" + proto_click(city={"others": [{}] * 60_000}).SerializeToString()): "too_large",
    }
    assert rejects(await read(decoder(registry.url), list(expected))) == list(expected.values())


async def test_damaged_values_never_raise_or_spoil_their_neighbours(registry, proto_click):
    time = {"seconds": TIME_MS // 1000, "nanos": 123_000_000}
    plain = frame(2, b"\0" + proto_click(time=time, user="7", ad=5).SerializeToString())
    nested = proto_click(
        time=time, user="7", city={"others": [{"user": "8"}]}, province={"a": [1, {"b": None}]}
    )
    tagged = avro(UNCHECKED, {"time": TIME_MS, "user": None, "ad": "a", "id": "", "tags": [{"a": 1}, {}]})
    seeds = [CLICK, plain, frame(1, tagged), frame(2, b"\0" + nested.SerializeToString())]
    clicks, random, reasons = decoder(registry.url), Random(2), set()
    for _ in range(20):
        values = [CLICK, plain, None, b"", b"\0", b"\0\0\0\0"]
        for _ in range(500):
            value = bytearray(random.choice(seeds))
            for _ in range(random.randint(1, 3)):
                at = random.randint(5, len(value))
                value[at : at + random.randrange(3)] = random.choice([random.randbytes(1), b"\xff" * 9, b""])
            values.append(bytes(value))
        chunk = await read(clicks, [*values, plain, CLICK])
        assert chunk.rows[:2] == chunk.rows[:-3:-1] == [ROW, (*ROW[:4], "5")]
        assert "".join(detail for _, _, detail in chunk.rejects).isprintable()
        reasons.update(rejects(chunk))
    assert reasons >= {"bad_body", "missing_field", "bad_id"}
