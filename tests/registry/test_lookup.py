"""Which schema a value gets, and when the job waits: rights, contexts, headers, tokens and encryption."""

import asyncio
import json
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit
from uuid import UUID

import pytest
from aiokafka import AIOKafkaProducer
from confluent_kafka.schema_registry import header_schema_id_serializer
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import MessageField, SerializationContext

from adflow.connections import OAuthClient
from adflow.errors import UnavailableError, UserError
from adflow.formats.decoder import decoder_for
from adflow.jobs.clicks.click import CLICK as CLICKS
from adflow.runtime.decoding import framed_values
from adflow.settings import Settings
from tests.registry.decoding import TIME_MS, decoder, read, record, rejects
from tests.registry.test_bad_input import AVRO, CLICK, ROW, StandIn, avro, frame
from tests.support import until_equal
from tests.support.json_server import JsonService
from tests.support.registry import message_classes

GUID = UUID("7d1c5e0a-9b3f-4c62-8a11-0e5f2d9c4b77")


class Routes(JsonService):
    """Answers the paths that it is given, each as a path and a subject, and `otherwise` for the rest."""

    def __init__(self, routes, otherwise=(404, {"error_code": 40403})):
        super().__init__()
        self.routes, self.otherwise = routes, otherwise

    def answer(self, path, *_):
        url = urlsplit(path)
        found = self.routes.get((url.path, *parse_qs(url.query).get("subject", ())))
        return (200, found) if found else self.otherwise


def of(schema, **more):
    return {"schema": json.dumps(schema), **more}


async def test_a_403_for_a_stray_id_rejects_only_that_record():
    stray = frame(99, b"abc")
    with Routes({("/schemas/ids/1",): of(AVRO)}, otherwise=(403, {"error_code": 403})) as registry:
        clicks = decoder(registry.url)
        chunk = await read(clicks, [stray] * 9 + [CLICK] * 5)
        assert (chunk.rows, rejects(chunk)) == ([ROW] * 5, ["unknown_schema"] * 9)
        assert rejects(await read(clicks, [frame(98)])) == ["unknown_schema"]
        # With no id to compare, the topic's subject tells whether the login has its rights.
        with pytest.raises(UnavailableError, match="HTTP 403 for /schemas/ids/99"):
            await decoder(registry.url).prepare([stray])
        registry.routes["/subjects/ad-clicks-value/versions/latest",] = of(AVRO)
        assert rejects(await read(decoder(registry.url), [stray])) == ["unknown_schema"]
        # Rights that are taken away pause the job.
        registry.routes.clear()
        with pytest.raises(UnavailableError, match="refused the login"):
            await clicks.prepare([frame(2)])


async def test_an_id_is_sought_in_the_context_of_the_topics_subject():
    class Contexts(Routes):
        def answer(self, path, *more):
            status, body = super().answer(path, *more)
            if body.get("references") and "referenceFormat=qualified" in path:
                body = body | {"references": [body["references"][0] | {"subject": ":.eu:who"}]}
            return status, body

    who = record("Who", id="string")
    references = [{"name": "Who", "subject": "who", "version": 1}]
    routes = {
        ("/schemas/ids/1",): of(record("Click", time="long", ad="string", user=who)),
        ("/schemas/ids/1", "eu-value"): of(
            record("Click", time="long", user="Who", ad="string"), references=references
        ),
        ("/subjects/%3A.eu%3Awho/versions/1",): of(who),
    }
    value = frame(1, avro("long", TIME_MS) + avro("string", "first") + avro("string", "second"))
    with Contexts(routes) as registry:
        for topic, user in (("eu", "first"), ("other", "second")):
            chunk = await read(decoder(registry.url, click_topic=topic, click_fields="user=user.id"), [value])
            assert [row[3] for row in chunk.rows] == [user]


def with_header(kind, body, indexes=None):
    """A Kafka record as Confluent's serializers write it when the id goes into a header."""
    context = SerializationContext("clicks", MessageField.VALUE, [("trace", b"1")])
    value = header_schema_id_serializer(
        body, context, SchemaId(kind, guid=str(GUID), message_indexes=indexes)
    )
    return SimpleNamespace(value=value, headers=context.headers)


async def test_a_guid_in_a_header_names_the_schema():
    text = 'syntax = "proto3"; message A {} message B { int64 time = 1; string user = 2; string ad = 3; }'
    click = {"time": TIME_MS, "user": "7", "ad": "b"}
    protobuf = message_classes({"a.proto": text})("B")(**click).SerializeToString()
    cases = [
        (of(AVRO), with_header("AVRO", CLICK[5:])),
        ({"schema": text, "schemaType": "PROTOBUF"}, with_header("PROTOBUF", protobuf, [1])),
        (of({}, schemaType="JSON"), with_header("JSON", json.dumps(click).encode())),
    ]
    for schema, sent in cases:
        with Routes({(f"/schemas/guids/{GUID}",): schema}) as registry:
            assert (await read(decoder(registry.url), framed_values([sent]))).rows == [ROW]
    chunk = await read(decoder_for(CLICKS, Settings()), framed_values(sent for _, sent in cases))
    assert (chunk.rows, rejects(chunk)) == ([ROW], ["unknown_schema"] * 2)
    assert f"{GUID} of a schema registry; set ADFLOW_SCHEMA_REGISTRY" in chunk.rejects[0][2]


async def test_a_wrong_url_rejects_no_value_with_a_guid():
    with Routes({}, otherwise=(404, {})) as registry, pytest.raises(UnavailableError, match="the root"):
        await decoder(registry.url).prepare(framed_values([with_header("AVRO", CLICK[5:])]))


async def test_a_hive_line_with_an_empty_first_column_is_no_guid():
    with StandIn() as registry:
        clicks = decoder(registry.url, click_fields="province,city,time,user,ad")
        lines = [f"\1{city}\1{TIME_MS}\0017\1b".encode() for city in ("Dover", "a乌鲁木齐乌鲁木齐")]
        assert [row[3] for row in (await read(clicks, lines)).rows] == ["7", "7"]
        assert not registry.paths


async def test_the_registry_takes_a_token_that_was_asked_for_with_an_audience():
    class Tokens(JsonService):
        def answer(self, path, headers, body):
            if parse_qs(body).get("audience") != ["https://kafka/"]:
                return 403, {"error": "access_denied"}
            return 200, {"access_token": "t0ken", "expires_in": 600}

    class Guarded(StandIn):
        def answer(self, path, headers, body):
            if (headers["Authorization"], headers["target-sr-cluster"]) != ("Bearer t0ken", "lsrc-1"):
                return 401, {}
            return super().answer(path, headers, body)

    with Tokens() as tokens, Guarded() as registry:
        login = {
            "kafka_oauth_token_url": tokens.url,
            "kafka_oauth_client_id": "a",
            "kafka_oauth_client_secret": "b",
        }
        with pytest.raises(UserError, match="ADFLOW_KAFKA_OAUTH_AUDIENCE"):
            await OAuthClient(Settings(**login)).fetch()
        login |= {"schema_registry_oauth": True, "schema_registry_headers": "target-sr-cluster=lsrc-1"}
        with pytest.raises(UnavailableError, match="access_denied"):
            await decoder(registry.url, **login).prepare([CLICK])
        clicks = decoder(registry.url, kafka_oauth_audience="https://kafka/", **login)
        assert (await read(clicks, [CLICK])).rows == [ROW]


def encrypting(schema, **rule):
    rule = {
        "name": "pii",
        "kind": "TRANSFORM",
        "type": "ENCRYPT",
        "mode": "WRITEREAD",
        "tags": ["PII"],
    } | rule
    return schema | {"ruleSet": {"domainRules": [rule]}}


def tagged_schemas():
    """In each kind of schema, `userid` and `who.mail` have the tag. Each comes with a value."""
    click = {"time": TIME_MS, "userid": "x", "ad": "b", "mail": "7", "who": {"id": "7", "mail": "x"}}
    who = record("Who", id="string", mail=["null", "string"])
    schema = record("Click", time="long", userid="string", ad="string", mail="string", who=["null", who])
    schema["fields"][1]["confluent:tags"] = who["fields"][1]["confluent:tags"] = ["PII"]
    yield of(schema), avro(schema, click)
    tag = '[(confluent.field_meta).tags = "PII"]'
    text = f"""syntax = "proto3"; import "confluent/meta.proto";
        message Who {{ string id = 1; string mail = 2 {tag}; }}
        message Click {{ int64 time = 1; string userid = 2 {tag}; string ad = 3;
            string mail = 4; Who who = 5; }}"""
    body = message_classes({"a.proto": text})("Click")(**click).SerializeToString()
    yield {"schema": text, "schemaType": "PROTOBUF"}, b"\2\2" + body
    secret = {"type": "string", "confluent:tags": ["PII"]}
    properties = {"userid": secret, "mail": {}, "who": {"oneOf": [{"type": "null"}, {"$ref": "#/$defs/who"}]}}
    schema = {"properties": properties, "$defs": {"who": {"properties": {"id": True, "mail": secret}}}}
    yield of(schema, schemaType="JSON"), json.dumps(click).encode()


async def test_an_encrypted_field_pauses_the_job_only_if_it_is_read():
    for schema, body in tagged_schemas():
        with StandIn() as registry:

            async def users(answer, body=body, **settings):
                registry.schemas[3] = answer
                return [
                    row[3] for row in (await read(decoder(registry.url, **settings), [frame(3, body)])).rows
                ]

            for settings, name in [
                ({}, "userid"),
                ({"click_fields": "user=who.mail"}, "mail"),
                ({"click_fields": "user=mail,x_from=who.mail?from"}, "mail"),
                ({"click_fields": "user=mail", "click_unwrap": "who"}, "mail"),
                ({"click_fields": "user=mail", "click_where": "userid=7"}, "userid"),
            ]:
                with pytest.raises(
                    UnavailableError, match=f"ENCRYPT rule of schema 3 covers the field '{name}'"
                ):
                    await users(encrypting(schema), **settings)
            for path in ("mail", "who.id"):
                assert await users(encrypting(schema), click_fields=f"user={path}") == ["7"]
            for harmless in ({"disabled": True}, {"tags": ["OTHER"]}, {"type": "CEL"}):
                assert await users(encrypting(schema, **harmless), click_fields="user=userid") == ["x"]
            by_metadata = encrypting(schema) | {"metadata": {"tags": {"**.id": ["PII"]}}}
            whole = schema | {"ruleSet": {"encodingRules": [{"type": "ENCRYPT_PAYLOAD"}]}}
            for answer in (by_metadata, whole, encrypting(schema, tags=[])):
                with pytest.raises(UnavailableError, match="ENCRYPT"):
                    await users(answer, click_fields="user=who.id")


async def test_an_encrypted_click_id_pauses_the_job_with_no_mapping():
    schema = record("Click", time="long", user="string", ad="string", click_id="string")
    schema["fields"][-1]["confluent:tags"] = ["PII"]
    with Routes({("/schemas/ids/3",): encrypting(of(schema))}) as registry:
        clicks = decoder(registry.url)
        with pytest.raises(UnavailableError, match="the field 'click_id'"):
            await clicks.prepare([frame(3)])


def test_rejects_whose_id_was_in_a_header_are_replayed_once_the_registry_is_set(make_app):
    app, sent = make_app(jobs="clicks", mysql_url=None, redis_url=None), with_header("AVRO", CLICK[5:])

    async def send():
        async with AIOKafkaProducer(bootstrap_servers=app.settings().kafka) as producer:
            await producer.send_and_wait(app.topic("click"), sent.value, headers=sent.headers)

    def counts():
        ledger = worker.get("/api/ledger")["ledger"]
        return ledger["valid"], ledger["rejected"]

    app.send("click", [])
    asyncio.run(send())
    worker = app.worker()
    until_equal(counts, (0, 1))
    worker.stop()
    with Routes({(f"/schemas/guids/{GUID}",): of(AVRO)}) as registry:
        worker = app.worker(schema_registry=registry.url)
        app.run("rejects", "replay")
        until_equal(counts, (1, 0))
