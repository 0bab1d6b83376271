"""A forgotten user's rejects: in what a worker shows, in the rejects topic, and at a replay."""

import json
from base64 import b64encode

import orjson
import pytest

from adflow.engine.access.forget import FORGOTTEN, FORGOTTEN_IDS
from adflow.engine.channel import replays
from adflow.engine.intake import next_replays, take_replays
from adflow.engine.queries.builtin import rejects
from adflow.engine.rejects import Reject, describe
from adflow.engine.topology import build_topology
from adflow.formats.decoder import decoder_for
from adflow.jobs.sessions.tables import PROFILES
from adflow.runtime.erase_rejects import RejectMatcher
from adflow.settings import Settings
from tests.jobs.sessions.rig import Rig
from tests.runtime.clicks import expect
from tests.security.test_forget import Registry, forget, read_profiles

ALICE = "alice@example.com"


@pytest.mark.parametrize(
    ("user", "value", "reason", "is_theirs"),
    [
        ("42", f"{ALICE},a,b,42,7", "bad_time", True),
        ("42", f'{{"time": "never", "user_id": 42, "ad": 7, "mail": "{ALICE}"}}', "bad_time", True),
        ("42", f'{{"user": 42, "mail": "{ALICE}', "bad_json", True),
        ("42", "1597455000,a,b,42", "missing_field", True),
        ("42", "never,a,b,7,42", "bad_time", False),
        ("42", "09:42,a,b,420,7", "bad_time", False),
        ("42", '{"uid": 7, "ad": 42}', "missing_field", False),
        (ALICE, f"{ALICE},7,a,b,1597455000", "bad_time", True),
        (ALICE, r'{"uid": "alice\u0040example.com"}', "missing_field", True),
        (ALICE, "GET /click?user=alice%40example.com&ad=7", "bad_time", True),
        (ALICE, f"never,a,b,m{ALICE},7", "bad_time", False),
        ("安娜", json.dumps({"time": "never", "user": "安娜", "ad": 1}), "bad_time", True),
        ("42", "张三,42".encode("gbk"), "bad_encoding", True),
    ],
)
async def test_only_the_users_own_rejects_are_blanked_in_the_topic(user, value, reason, is_theirs):
    value = value if isinstance(value, bytes) else value.encode()
    reject = describe(Reject("t", 0, 5, value, reason, "a detail")) | {"stage": "route"}
    blank = {"reason": reason, "detail": "(forgotten)", "value": None}
    blank |= {"topic": "t", "partition": 0, "offset": 5, "stage": "route"}
    line = await RejectMatcher(build_topology(Settings()), [user]).blank(orjson.dumps(reject))
    assert (line and orjson.loads(line)) == (blank if is_theirs else None)


async def test_an_id_that_avro_holds_as_a_number_is_found():
    with Registry() as registry:
        topology = build_topology(Settings(schema_registry=registry.url, click_fields="user=id"))
        reject = describe(Reject("t", 0, 5, b"\0\0\0\0\1\x0e", "missing_field", "")) | {"stage": "route"}
        assert await RejectMatcher(topology, ["7"]).blank(orjson.dumps(reject))
        assert not await RejectMatcher(topology, ["8"]).blank(orjson.dumps(reject))


@pytest.mark.parametrize("by_release_2", [False, True])
async def test_no_shard_shows_the_user_or_takes_the_user_in_at_a_replay(by_release_2):
    stage = "route_profiles"
    with Rig(partitions=3) as rig:
        if by_release_2:
            forget(rig, "42")
            rig.settle()
        for shard in rig.shards.values():
            values = [f'{{"user_id": {user}, "name": "{user}@example.com"' for user in (42, 43)]
            chunk = read_profiles([(None, value.encode()) for value in values])
            chunk.partition = shard.index
            rig.feed(stage, chunk)
            shard.rows(FORGOTTEN_IDS).delete("42")
            if row := shard.rows(FORGOTTEN).get("42"):
                del row["shards"], row["blanked"]
                shard.rows(FORGOTTEN).put("42", row)
        rig.settle()
        if by_release_2:
            rig.restart()
        else:
            forget(rig, "42")
        rig.settle()
        shown = str(await rejects(rig))
        assert (shown.count("42@"), shown.count("43@")) == (0, 3)

        decoder = decoder_for(rig.topology.stages[stage].source.schema, rig.settings)
        for index, shard in rig.shards.items():
            values = {user: b64encode(b"%d,a,b,30,p,c,male" % user).decode() for user in (42, 43)}
            rig.send(replays(stage), index, [["t", index, at, "bad_json", values[at]] for at in values])
            rig.settle()
            for chunk in take_replays(
                shard, stage, next_replays(shard, stage, 9, 999), decoder, rig.now_ms()
            ):
                rig.feed(stage, chunk)
        rig.settle()
        assert [user for user, _ in rig.stored(PROFILES)] == ["43"]


def test_forget_holds_in_kafka_and_the_other_rejects_can_still_be_replayed(make_app):
    app = make_app(redis_url=None, mysql_url=None, jobs="clicks", partitions=2)
    users = ["bob", ALICE, "carol", "42", ALICE, "dan"] * 2
    app.send("click", [f"15|08|2020,a,b,{user},42" for user in users], partitions=2)
    worker = app.worker()
    expect(worker, 0, rejected=12)
    before = [orjson.loads(line) for line in app.topics.read(f"{app.id}-rejects")]
    for user in (ALICE, "42"):
        app.run("forget", user)
    assert "alice" not in app.run("rejects", "--json").stdout

    def place(reject):
        return reject["partition"], reject["offset"]

    blank = {"value": None, "detail": "(forgotten)"}
    expected = [each | blank if each["value"].split(",")[3] in (ALICE, "42") else each for each in before]
    after = [orjson.loads(line) for line in app.topics.read(f"{app.id}-rejects")]
    assert sorted(after, key=place) == sorted(expected, key=place)

    worker.stop()
    worker.env["ADFLOW_TIME_FORMAT"] = "%d|%m|%Y"
    worker.start()
    assert json.loads(app.run("rejects", "replay", "--json").stdout)["replay"]["taken_in"] == 6
    expect(worker, 6, rejected=6)
