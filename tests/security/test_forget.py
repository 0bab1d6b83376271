"""Forgetting a user, and tombstones on the profile topic, on the driver."""

import json
from random import Random

import pytest

from adflow.engine.access.forget import REQUESTS, forget_progress_part, remains_part
from adflow.engine.state.table import shard_of, split_key
from adflow.engine.topology import build_topology
from adflow.formats.decoder import Tombstones
from adflow.formats.records import Layout
from adflow.jobs.sessions.results import read_task, split_answer
from adflow.jobs.sessions.tables import ANSWER_PARTS, PROFILE, PROFILES
from adflow.jobs.sessions.upkeep import SESSION_DAYS, SESSIONS
from adflow.settings import Settings
from tests.jobs.clicks.world import DAY, NOON, World, clicks, random_clicks
from tests.jobs.sessions import generate
from tests.jobs.sessions.recount import counted, recount
from tests.jobs.sessions.rig import Rig
from tests.support.json_server import JsonService


def forget(driver, user):
    """Gives an async function that reads the progress."""
    request = {"id": "1", "user": user, "origin": {"time_ms": driver.now_ms(), "actor": None, "reason": None}}
    shard = shard_of(user, len(driver.shards))
    driver.send(REQUESTS, shard, [request, request])
    return lambda: driver.ask(shard, forget_progress_part, request)


def tables_naming(driver, user):
    return {
        table.name
        for table in driver.topology.tables.values()
        for shard in driver.shards
        for key, value in driver.view(shard).rows(table).scan()
        if user in split_key(key) or repr(user) in repr(value) or f'"{user}"' in repr(value)
    }


async def test_evidence_goes_and_every_total_stays(tmp_path):
    world = World(tmp_path, partitions=2, ban_threshold=20, keep_days=1)
    world.driver.restart(build_topology(world.driver.settings))
    world.feed(random_clicks(Random(1), 200, NOON - DAY, NOON))
    world.feed(clicks(30, "bot") + clicks(30, "other") + clicks(2, "person"))
    world.wait(2 * DAY)
    world.feed(
        [click for user in ("bot", "other", "person") for click in clicks(2, user, time_ms=NOON + 2 * DAY)]
    )
    world.driver.settle()
    bot, _ = forget(world.driver, "bot"), forget(world.driver, "person")
    await world.check()
    assert await bot() == {
        "done": True,
        "deleted": {"evidence": 1, "profile": 0, "sessions": 0},
        "blanked": 30,
    }
    remains = await world.driver.ask(shard_of("bot", 2), remains_part, "bot")
    assert [each["open_days"] for each in remains] == [["2020-08-17"], [], [], []]

    world.wait(2 * DAY)
    await world.check()
    of_the_request = {"forgotten", "forgotten_ids", "rejects_to_erase", "audit_index"}
    assert tables_naming(world.driver, "person") == of_the_request
    assert tables_naming(world.driver, "bot") == of_the_request | {"users", "offences"}
    assert "evidence" in tables_naming(world.driver, "other")


@pytest.mark.parametrize("seed", range(3))
async def test_sessions_go_page_by_page_across_restarts(seed):
    rng, actions, profiles = (
        Random(seed),
        list(generate.actions(seed, 200, users=12)),
        generate.profiles(seed, 12),
    )
    users = rng.sample(sorted({action.user for action in actions} & {each.user for each in profiles}), 3)
    with Rig(partitions=2) as rig:
        rig.act(actions)
        rig.introduce(profiles)
        before = await rig.answer(sampleSize=200)
        rig.send(ANSWER_PARTS, shard_of("t", 2), split_answer(before))
        summaries = [split_key(key)[2] for key, _ in rig.shown(SESSIONS)]
        progress = {}
        for user in users:
            progress[user] = forget(rig, user)
            for _ in range(rng.randrange(1, 6)):
                rig.restart()
                for shard in rig.shards.values():
                    shard.page_share = 0.001
                rig.step()
        assert not (await progress[users[-1]]())["done"]

        kept = [[each for each in records if each.user not in users] for records in (actions, profiles)]
        for task in ({}, {"startAge": 0}):
            assert counted(await rig.answer(**task)) == recount(*kept, task, "UTC")
        for user in users:
            deleted = {"evidence": 0, "profile": 1, "sessions": summaries.count(user)}
            assert await progress[user]() == {"done": True, "deleted": deleted, "blanked": 0}
        assert sum(rows for _, rows in rig.shown(SESSION_DAYS)) == len(rig.shown(SESSIONS))

        stored = await read_task(rig, "t")
        assert stored["sessions"] == before["sessions"]
        for old, new in zip(before["sample"], stored["sample"], strict=True):
            blank = {
                "user": "(forgotten)",
                "session": "(forgotten)",
                "search_keywords": [],
                "click_category_ids": [],
            }
            assert new == (old | blank if old["user"] in users else old)
        assert not [user for user in users if f"'user': {user!r}" in repr(stored)]


def read_profiles(records, **settings):
    """`records` are (key, value) pairs."""
    layout = Layout(PROFILE, Settings(**settings))
    chunk = layout.parse("users", 0, range(len(records)), [value for _, value in records], 0)
    keys = {offset: key for offset, (key, value) in enumerate(records) if key and value is None}
    Tombstones(layout, Settings(**settings)).add_to(chunk, keys)
    return chunk


@pytest.mark.parametrize(
    "key",
    [b"7", b' "7"', b'{"User_ID": 7}', b'{"schema": {}, "payload": {"id": 7}}', b'\0\0\0\0\1{"id":"7"}'],
)
def test_a_tombstones_key_names_the_user(key):
    chunk = read_profiles([(key, None)], user_fields="user_id=after.id", user_where="op=c|u")
    assert (chunk.rows, chunk.rejects, chunk.skipped) == ([("7",)], [], 0)


@pytest.mark.parametrize(
    "key", [None, b'{"order": 7}', b'{"user_id": [7]}', b"{", b"\xff", b"\1\0\0\7", b" "]
)
def test_a_tombstone_that_names_no_user_is_a_reject(key):
    chunk = read_profiles([(key, None)])
    assert (chunk.rows, len(chunk.rejects), chunk.skipped) == ([], 1, 0)


class Registry(JsonService):
    def answer(self, path, headers, body):
        schema = {"type": "record", "name": "Key", "fields": [{"name": "id", "type": "long"}]}
        return 200, {"schema": json.dumps(schema)}


async def test_a_tombstones_key_may_be_avro():
    key = b"\0\0\0\0\1\x0e"
    with Registry() as registry:
        settings = Settings(schema_registry=registry.url, user_fields="user_id=after.id")
        tombstones = Tombstones(layout := Layout(PROFILE, settings), settings)
        await tombstones.prepare([key])
    tombstones.add_to(chunk := layout.parse("users", 0, [5], [None], 0), {5: key})
    assert (chunk.rows, chunk.rejects) == ([("7",)], [])


def test_a_tombstone_keeps_its_place_among_the_profiles():
    def profile(user):
        return None, f"{user},a,b,30,p,c,male".encode()

    two_lines = (None, profile("1")[1] + b"\n" + profile("2")[1])
    with Rig() as rig:
        rig.feed(
            "route_profiles",
            read_profiles([two_lines, (b"1", None), (b"2", None), profile("2"), (b"9", None)]),
        )
        rig.settle()
        assert (rig.stored(PROFILES), rig.rejects) == ([("2", [30, "p", "c", "male"])], [])
