"""Each recipe of docs/guide/recipes.md, with the settings, samples and schemas that stand on the page."""

import json
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from random import Random
from typing import NamedTuple

import pytest
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer

from benchmarks.recount import recount
from benchmarks.scenarios.compare import compare_outputs
from tests.support import until, until_equal
from tests.support.registry import message_classes, shared_registry, value_of

PAGE = (Path(__file__).parents[2] / "docs/guide/recipes.md").read_text()
# The code blocks under each heading.
BLOCKS = {
    section.partition("\n")[0]: re.findall(r"```\w+\n(.*?)\n```", section, re.DOTALL)
    for section in PAGE.split("\n## ")
    if "```" in section
}
THRESHOLD = 8


class Event(NamedTuple):
    """Its fields are in the order of the standard line."""

    time_ms: int
    province: str
    city: str
    user: int
    ad: int
    kind: str


def make_events():
    """Over two days. User 1 clicks enough to be banned, and user 2 only views as much."""
    random = Random(13)
    for second in range(1_597_535_400, 1_597_536_600, 2):
        user, city = random.choice([1, 2, random.randrange(3, 200), random.randrange(3, 200)]), second % 7
        kind = "view" if user == 2 or random.random() < 0.4 else "click"
        yield Event(second * 1000, f"P{city % 3}", f"C{city}", user, random.randrange(1, 5), kind)


EVENTS = list(make_events())
CLICKS = [",".join(map(str, event[:5])) for event in EVENTS if event.kind == "click"]
EXPECTED = recount(lambda: CLICKS, THRESHOLD)


def like_sample(sample, event):
    """The page's sample, with this event's values."""
    clock = f"{datetime.fromtimestamp(event.time_ms / 1000, UTC):%d/%b/%Y:%H:%M:%S}"
    words = dict(zip(("1597482000000", "Hebei", "Tangshan", "1001", "42", "click"), event, strict=True))
    words["15/Aug/2020:09:00:00"] = clock
    return re.sub("|".join(words), lambda found: str(words[found[0]]), sample.replace("\n", ""))


def start(make_app, title, registry=None, **first_worker):
    """An app with the variables that the recipe exports, and its worker, whose settings may differ."""
    script = ["sh", "-ec", f"{BLOCKS[title][1]}\nenv"]
    lines = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    if registry:
        lines = lines.replace("http://localhost:8081", registry.url)
    settings = {name.lower(): value for name, value in re.findall(r"(?m)^ADFLOW_(?!TEST_)(\w+)=(.*)", lines)}
    app = make_app(jobs="clicks", ban_threshold=THRESHOLD, **settings)
    app.topics.create(app.topic("click"), 2)
    return app, app.worker(wait=False, **first_worker)


def ledger(worker):
    totals = worker.wait_ready().get("/api/ledger")["ledger"]
    return {name: totals[name] for name in ("read", "valid", "invalid", "rejected", "skipped")}


def assert_recounted(app, worker, sent, rejected=0):
    totals = EXPECTED.ledger()
    assert EXPECTED.bans.keys() == {"1"}
    expected = {"read": sent, "rejected": rejected, "skipped": sent - len(CLICKS) - rejected}
    until_equal(lambda: ledger(worker), expected | {name: totals[name] for name in ("valid", "invalid")})
    until(lambda: compare_outputs(app, EXPECTED) is None)
    until(lambda: app.run("verify"))
    assert "Traceback" not in worker.log


def test_every_recipe_has_a_test():
    assert [title.split()[1] for title in BLOCKS] == ["Debezium", "Filebeat", "Avro", "Protobuf", "nginx"]


def test_debezium(make_app):
    app, worker = start(make_app, title := "A Debezium topic")
    values = [like_sample(BLOCKS[title][0], event) for event in EVENTS]
    values[:50] = [value.replace('"op": "c"', '"op": "r"') for value in values[:50]]
    for value in values[50:80]:
        change = json.loads(value)["payload"]
        deleted = change | {"op": "d", "before": change["after"], "after": None}
        values += [json.dumps({"payload": each}) for each in (change | {"op": "u"}, deleted)] + [None]
    app.send("click", values)
    assert_recounted(app, worker, len(values))


def test_filebeat(make_app):
    app, worker = start(make_app, title := "A Filebeat topic")
    app.send("click", [like_sample(BLOCKS[title][0], event) for event in EVENTS])
    assert_recounted(app, worker, len(EVENTS))


def test_nginx(make_app):
    app, worker = start(make_app, title := "An nginx log")
    sample, _, command = BLOCKS[title]
    (app.folder / "access.log").write_text("".join(f"{like_sample(sample, event)}\n" for event in EVENTS))
    subprocess.run(["sh", "-ec", command], cwd=app.folder, env=app.env(), check=True)
    report = json.loads(app.run("report", "clicks", "access.log", "--json").stdout)
    assert sum(row["valid"] for row in report["counts"]) == EXPECTED.ledger()["valid"]
    assert_recounted(app, worker, len(EVENTS))


def test_protobuf_with_rejects_replayed_once_the_registry_is_set(make_app, servers):
    registry = shared_registry(servers)
    app, worker = start(make_app, title := "A Protobuf topic", registry, schema_registry=None)
    message = message_classes({"event.proto": BLOCKS[title][0]})("AdEvent")
    serialize = ProtobufSerializer(message, registry.client())
    messages = (
        message(
            kind=event.kind.upper(),
            happened_at={"seconds": event.time_ms // 1000},
            user_id=str(event.user),
            ad_id=str(event.ad),
            place={"province": event.province, "city": event.city},
        )
        for event in EVENTS
    )
    values = [serialize(each, value_of(app.topic("click"))) for each in messages]
    app.send("click", values[:100])
    until_equal(lambda: ledger(worker)["rejected"], 100)
    worker.stop()

    worker = app.worker()
    app.send("click", [*values[100:], values[0][:-1], b"\0\0\1\0\0\0"])
    app.run("rejects", "replay")
    assert_recounted(app, worker, len(EVENTS) + 2, rejected=2)


@pytest.fixture
def stoppable_registry(servers):
    yield (registry := shared_registry(servers))
    registry.start()


@pytest.mark.slow
def test_avro_with_a_new_schema_while_the_registry_is_down(make_app, stoppable_registry):
    registry = stoppable_registry
    app, worker = start(make_app, title := "An Avro topic", registry)
    old = json.loads(BLOCKS[title][0])
    new = old | {"fields": [{"name": "page", "type": "string", "default": ""}, *reversed(old["fields"])]}
    serializers = [AvroSerializer(registry.client(), json.dumps(schema)) for schema in (old, new)]
    names = ("happened_at", "province", "city", "user_id", "ad_id", "kind")
    values = [
        serializers[number >= 300 and number % 2](
            dict(zip(names, event._replace(kind=event.kind.upper()), strict=True)),
            value_of(app.topic("click")),
        )
        for number, event in enumerate(EVENTS)
    ]
    app.send("click", values[:200])
    until_equal(lambda: ledger(worker)["read"], 200)

    registry.kill()
    app.send("click", values[200:300])
    until_equal(lambda: ledger(worker)["read"], 300)
    app.send("click", values[300:])
    until(lambda: "cannot reach the schema registry" in json.dumps(worker.get("/api/status")))
    assert ledger(worker)["rejected"] == 0

    registry.start()
    assert_recounted(app, worker, len(EVENTS))
