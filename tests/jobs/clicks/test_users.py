"""Finding users, and what a command would do."""

import random
from collections import Counter

import pytest

from adflow.jobs.clicks.api.bans import blacklist, users
from adflow.jobs.clicks.api.why import preview
from tests.jobs.clicks.world import DAY, HOUR, NOON, clicks, random_clicks, user_named


@pytest.mark.parametrize("seed", range(3))
async def test_a_preview_equals_what_the_command_then_does(make_world, seed):
    rng, world, moved = random.Random(seed), make_world(ban_threshold=4, partitions=2), Counter()
    for _ in range(25):
        now_ms = world.driver.now_ms()
        world.feed(random_clicks(rng, 20, now_ms - DAY, now_ms, users=4))
        world.wait(6 * HOUR)
        user, action = user_named(rng.randrange(4)), rng.choice(["ban", "unban", "allow"])
        [told] = [
            row for row in (await preview(world.driver, user=user))["preview"] if row["action"] == action
        ]
        before = sum(valid for _, valid in world.recount.counts("day").values())
        done = await world.command(user, action)()
        assert {name for name in told if done.get(name, "absent") != told[name]} == {"still_marked", "note"}
        after = sum(valid for _, valid in world.recount.counts("day").values())
        assert told["restored"] - told["taken_back"] == after - before
        moved.update(taken_back=told["taken_back"], restored=told["restored"])
    assert moved["taken_back"] and moved["restored"]


async def test_users_are_found_by_a_part_of_their_id_or_as_allowed(make_world):
    world = make_world(ban_threshold=20, partitions=3)
    world.feed(
        clicks(40, "a-Bot") + clicks(2, "robot") + clicks(3, "robot", "2", NOON - DAY) + clicks(9, "b")
    )
    await world.command("bot with no click", "allow")()
    await world.command("b", "allow")()
    await world.command("c", "ban")()

    async def found(**query):
        answer = await users(world.driver, **query)
        return answer["total"], [tuple(row.values()) for row in answer["users"]]

    bots = [("a-Bot", "banned", 40), ("robot", "clear", 5), ("bot with no click", "allowed", 0)]
    assert await found(contains="BOT") == (3, bots)
    assert await found(contains="BOT", sort="user", offset=1, limit=1) == (3, bots[2:])
    assert (await found(contains="-"), await found(contains=".")) == ((1, bots[:1]), (0, []))
    assert await found(allowed=True) == (2, [("b", "allowed", 9), bots[2]])
    assert [row["user"] for row in (await blacklist(world.driver, sort="-user"))["blacklist"]] == [
        "c",
        "a-Bot",
    ]
