"""The audit, on the driver."""

from random import Random

import pytest

from adflow.engine.access.audit_query import audit
from adflow.engine.access.tokens import TOKEN_CHANGES, tokens_part
from adflow.engine.channel import CLOSE_THROUGH
from adflow.errors import UserError
from adflow.jobs.clicks.api.days import ledger
from adflow.jobs.clicks.api.operators import prepare_commands
from adflow.jobs.clicks.rules.model import Rule, RuleFile
from adflow.jobs.clicks.rules.rulebook import apply_messages
from tests.jobs.clicks.world import DAY, NOON, World, clicks, every_row, random_clicks
from tests.moving.drivers import migrate


def origin(world, actor, reason=None):
    world.driver.advance(1000)
    world.driver.actor = actor
    return {"time_ms": world.driver.now_ms(), "actor": actor, "reason": reason}


async def entries(world, *names, **query):
    world.driver.settle()
    return [tuple(map(entry.get, names)) for entry in await every_row("audit", audit, world.driver, **query)]


@pytest.mark.parametrize("seed", range(8))
async def test_each_entry_has_the_clicks_that_the_ledger_saw_move(tmp_path, seed):
    rng, world = Random(seed), World(tmp_path, partitions=3, ban_threshold=10_000)
    world.feed(random_clicks(rng, 400, NOON - DAY, NOON))
    expected = []
    for number in range(16):
        asked = origin(world, rng.choice(["ana", "bo", None]), f"reason {number}")
        before = (await ledger(world.driver))["invalid"]
        action = rng.choice(["ban", "ban", "unban", "allow", "apply_rules"])
        if action == "apply_rules":
            by, void = rng.choice([(["ad"], "window"), (["user"], "excess"), (["user"], "ban")])
            file = RuleFile("", [Rule(f"r{number}", "limit", by=by, over=rng.randint(10, 30), void=void)])
            for message in apply_messages(
                file, str(number), asked["reason"], asked["time_ms"], asked["actor"]
            ):
                world.driver.send(*message)
        else:
            given = {"users": [f"u{rng.randrange(4)}"], "reason": asked["reason"]}
            for _ in range(2):
                world.send_commands(prepare_commands(world.driver, id_=str(number), action=action, **given))
        world.driver.settle()
        expected.insert(0, (*asked.values(), action, (await ledger(world.driver))["invalid"] - before))

    found = await entries(world, "time_ms", "actor", "reason", "action", "taken_back", "restored", limit=3)
    assert [(*entry, taken_back - restored) for *entry, taken_back, restored in found] == expected
    assert any(moved for *_, moved in expected)
    assert await entries(world, "reason", actor=("ana",), action=("ban", "apply_rules"), limit=1) == [
        (reason,)
        for _, actor, reason, action, _ in expected
        if actor == "ana" and action in ("ban", "apply_rules")
    ]


async def test_an_entry_commits_with_its_effect_and_says_when_it_has_settled(tmp_path):
    world = World(tmp_path, partitions=1)
    world.feed([click for ad in range(40) for click in clicks(1, ad=str(ad))])
    world.driver.settle()
    world.driver.shards[0].page_share = 0.00005
    world.command("u", "ban")
    assert (await audit(world.driver))["audit"] == []
    world.driver.step()
    [entry] = (await audit(world.driver))["audit"]
    assert await world.banned()
    assert (entry["settled"], entry["taken_back"] < 40) == (False, True)
    assert await entries(world, "settled", "taken_back") == [(True, 40)]


async def test_the_commands_of_release_1_are_listed_with_no_name(tmp_path):
    world = World(tmp_path, partitions=1)
    row = {"id": "a1", "user": "u", "action": "ban", "reason": "old", "time_ms": NOON - DAY, "day": None}
    row |= {
        "number": 1,
        "ignored": False,
        "banned_before": None,
        "banned_from": "2020-08-14",
        "final_days": [],
    }
    world.store("commands", "u", {"u\ta1": row})
    migrate(world.driver)
    assert await entries(world, "time_ms", "actor", "action", "target", "reason", "detail") == [
        (NOON - DAY, None, "ban", "u", "old", "Banned from 2020-08-14.")
    ]


async def test_a_repeated_message_makes_no_second_token_or_entry(tmp_path):
    world = World(tmp_path)
    made = {"name": "ana", "hash": "1", "role": "read", "origin": origin(world, "bo")}
    rival = made | {"hash": "2", "role": "operate"}
    revoked = made | {"role": None, "origin": origin(world, "cy")}
    world.driver.send(TOKEN_CHANGES, 0, [made, rival, revoked, made, revoked])
    for actor in ("di", "ed"):
        world.driver.send(CLOSE_THROUGH, 0, [("clicks", origin(world, actor))], "2020-08-01")
    assert await entries(world, "actor", "action", "target") == [
        ("di", "close_days", "2020-08-01"),
        ("cy", "revoke_token", "ana"),
        ("bo", "create_token", "ana"),
    ]
    assert await world.driver.ask(0, tokens_part) == []
    assert await entries(world, "actor", actor=("BO", "Ana")) == [("bo",)]
    with pytest.raises(UserError, match="no 'Anna'; did you mean 'ana'"):
        await audit(world.driver, actor=("Anna",))
