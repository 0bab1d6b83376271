"""Results depend only on the accepted clicks and the order of commands."""

import random

import pytest

from adflow.jobs.clicks.api.bans import near_limit
from adflow.jobs.clicks.api.days import ledger
from adflow.jobs.clicks.api.operators import outcomes
from adflow.jobs.clicks.api.what_if import what_if
from adflow.jobs.clicks.api.why import why
from tests.jobs.clicks.world import DAY, HOUR, NOON, at, clicks, random_clicks, user_named

# Each with a moment near which its days are unusual.
ZONES = [
    ("UTC", NOON),
    ("Asia/Shanghai", NOON),
    ("Asia/Kolkata", NOON),
    ("Asia/Kathmandu", NOON),
    ("America/New_York", at("2020-10-31T12:00")),  # an hour repeats
    ("America/Sao_Paulo", at("2018-11-03T12:00")),  # a day has no midnight
    ("America/Havana", at("2020-10-31T12:00")),  # midnight repeats
    ("Australia/Lord_Howe", at("2020-10-02T12:00")),  # half an hour is skipped
]
AREA_MAPS = [{}, {"北京": "华北", "天津": "华北"}, {"北京": "上海", "上海": "华东", "a": "华东", "华北": "a"}]


def stumble(rng, world):
    """Run some shards for a round or two, often as under a backlog, and perhaps lose their memory."""
    for _ in range(rng.randrange(3)):
        shards = list(world.driver.shards)
        for shard in world.driver.shards.values():
            shard.is_backlogged = rng.random() < 0.7
        world.driver.step(only=rng.sample(shards, rng.randint(1, len(shards))))
        for shard in world.driver.shards.values():
            shard.is_backlogged = False
        if rng.random() < 0.2:
            world.restart()


def feed_in_pieces(rng, world, rows):
    rng.shuffle(rows)
    most = rng.choice([5, 40, 1000])
    while rows:
        size = rng.randint(1, most)
        world.feed(rows[:size], partition=rng.randrange(5))
        del rows[:size]
        stumble(rng, world)


def random_event(rng, world):
    now_ms = world.driver.now_ms()
    kind = rng.choices(["clicks", "command", "threshold", "ranking"], [5, 4, 1.5, 1])[0]
    if kind == "clicks":
        feed_in_pieces(
            rng, world, random_clicks(rng, 50, now_ms - rng.choice([HOUR, 3 * DAY]), now_ms + HOUR)
        )
    elif kind == "command":
        action = rng.choice(["ban", "unban", "allow"])
        day = world.recount.day_of(now_ms - rng.randrange(4) * DAY) if action == "ban" else None
        world.command(user_named(rng.randrange(12)), action, rng.choice([None, day]))
    elif kind == "threshold":
        world.restart(ban_threshold=rng.choice([0, 1, 3, 4, 6, 9, 200]))
    else:
        world.restart(areas=rng.choice(AREA_MAPS), top_n=rng.choice([1, 3, 5]))
    stumble(rng, world)


@pytest.fixture
def random_world(make_world, small_pages):
    def make(rng, **settings):
        small_pages(rng.choice([5, 30, 20_000]))
        zone, now_ms = rng.choice(ZONES)
        chosen = {"partitions": rng.choice([1, 2, 3, 5]), "ban_threshold": rng.choice([3, 5, 8])}
        return make_world(now_ms=now_ms, timezone=zone, areas=rng.choice(AREA_MAPS), **chosen | settings)

    return make


@pytest.mark.parametrize("seed", range(16))
async def test_order_batches_partitions_and_restarts_change_nothing(make_world, small_pages, seed):
    rng = random.Random(seed)
    small_pages(rng.choice([5, 20_000]))
    zone, now_ms = ZONES[seed % len(ZONES)]
    now_ms += 2 * DAY
    world = make_world(now_ms=now_ms, timezone=zone, partitions=1 + seed % 5, ban_threshold=5)
    feed_in_pieces(rng, world, random_clicks(rng, 500, now_ms - 2 * DAY, now_ms, users=40))
    await world.check()
    totals = world.recount.ledger()
    assert totals["valid"] and totals["invalid"]


@pytest.mark.parametrize("seed", range(30))
async def test_any_history_equals_the_recount(random_world, seed):
    rng = random.Random(seed)
    world = random_world(rng, keep_days=rng.choice([0.25, 1]), history_days=rng.choice([0.1, 2, 90]))
    for _ in range(6):
        for _ in range(rng.randint(1, 6)):
            random_event(rng, world)
        if rng.random() < 0.5:
            await world.check()
        world.wait(rng.choice([HOUR, 13 * HOUR, DAY, 2 * DAY]))
    await world.check()


@pytest.mark.parametrize("seed", range(20))
async def test_the_ledger_balances_at_every_step_and_is_at_rest_only_when_right(random_world, seed):
    rng = random.Random(seed)
    world = random_world(rng)
    now_ms = world.driver.now_ms()
    for partition in range(3):
        world.feed(random_clicks(rng, 100, now_ms - DAY, now_ms), partition)
    right = world.recount.ledger()
    for _ in range(40):
        stumble(rng, world)
        books = await ledger(world.driver)
        assert min(books.values()) >= 0
        assert books["read"] == books["valid"] + books["invalid"] + books["rejected"] + books["in_flight"]
        assert books == right or books["in_flight"] or books["read"] < right["read"]


@pytest.mark.parametrize("seed", range(20))
async def test_what_if_foretells_a_new_threshold_and_changes_nothing(random_world, seed):
    rng = random.Random(seed)
    world = random_world(rng, keep_days=0.5)
    for _ in range(3):
        now_ms = world.driver.now_ms()
        world.feed(random_clicks(rng, 150, now_ms - DAY, now_ms))
        for _ in range(3):
            random_event(rng, world)
        world.wait(10 * HOUR)
    recount, threshold = world.recount, rng.choice([0, 2, 3, 4, 5, 7, 12, 1000])

    def results():
        top = {
            (day, by, place): ads
            for by in ("area", "province")
            for (day, place), ads in recount.top(by).items()
        }
        return recount.blacklist(), top, recount.counts("day")

    answer = (await what_if(world.driver, threshold=threshold))["what_if"]
    await world.check()
    bans, top, _ = results()
    by_user = recount.counts("user")
    world.restart(ban_threshold=threshold)
    await world.check()
    bans_after, top_after, days_after = results()

    for row in answer["users"]:
        assert row["valid_change"] == recount.counts("user")[row["user"],][1] - by_user[row["user"],][1]
    moved = {user: (bans.get(user), bans_after.get(user)) for user in bans | bans_after}
    moved = {user: days for user, days in moved.items() if days[0] != days[1]}
    assert {row["user"]: (row["day"], row["day_after"]) for row in answer["users"]} == moved
    assert answer["changes"]["banned"] == len(bans_after.keys() - bans.keys())
    assert answer["changes"]["freed"] == len(bans.keys() - bans_after.keys())
    assert sum(answer["changes"].values()) == len(moved)
    assert {row["day"]: row["valid_after"] for row in answer["days"]} == {
        day: valid for (day,), (_, valid) in days_after.items() if day not in recount.final
    }
    assert {
        (row["day"], row["by"], row["place"]): [(e["ad"], e["clicks"]) for e in row["ads_after"]]
        for row in answer["top"]
    } == {key: top_after.get(key, []) for key in top | top_after if top.get(key) != top_after.get(key)}


@pytest.mark.parametrize("seed", range(12))
async def test_evidence_and_the_near_limit_list_equal_the_recount(random_world, seed):
    rng = random.Random(seed)
    world = random_world(rng, keep_days=0.5)
    for _ in range(3):
        for _ in range(5):
            random_event(rng, world)
        world.wait(12 * HOUR)
    world.restart(ban_threshold=4)
    now_ms = world.driver.now_ms()
    world.feed(random_clicks(rng, 200, now_ms - HOUR, now_ms, users=60) + clicks(4, "near", time_ms=now_ms))
    await world.check()
    recount = world.recount
    bans, by_user = recount.blacklist(), recount.counts("user", "day", "ad")
    per_minute = recount.counts("user", "day", "ad", "minute")

    for user in {key[0] for key in by_user}:
        answer = await why(world.driver, user=user)
        assert answer["day"] == bans.get(user)
        found = {(user, row["day"], row["ad"]): (row["gross"], row["valid"]) for row in answer["clicks"]}
        mine = {key: sums for key, sums in by_user.items() if key[0] == user}
        # A final day keeps the detail only of those who had an offence or a command by then.
        needed = {k for k, (gross, valid) in mine.items() if k[1] not in recount.final or valid < gross}
        assert needed <= found.keys() and found.items() <= mine.items()
        for offence in answer["offences"]:
            where = (user, offence["day"], offence["ad"])
            assert offence["clicks"] == mine[where][0] > offence["threshold"]
            assert {m["time_ms"] // 60_000: m["clicks"] for m in offence["minutes"]} == {
                key[3]: gross for key, (gross, _) in per_minute.items() if key[:3] == where
            }

    def one_burst_would_ban(user, day, ad):
        key = next(key for key in recount.clicks if (key[4], key[0], key[5]) == (user, day, ad))
        recount.clicks[key] += 5
        after = recount.blacklist().get(user)
        recount.clicks[key] -= 5
        return after != bans.get(user)

    near = (await near_limit(world.driver, limit=1000))["near_limit"]
    assert near and [row["clicks"] for row in near] == sorted((row["clicks"] for row in near), reverse=True)
    assert {(row["user"], row["day"], row["ad"]): row["clicks"] for row in near} == {
        key: gross
        for key, (gross, _) in by_user.items()
        if gross in (3, 4) and key[1] not in recount.final and one_burst_would_ban(*key)
    }


@pytest.mark.parametrize("seed", range(6))
async def test_a_commands_figures_equal_the_recount(random_world, seed):
    rng = random.Random(seed)
    world = random_world(rng, keep_days=1)
    recount, moved = world.recount, 0
    for _ in range(3):
        now_ms = world.driver.now_ms()
        world.feed(random_clicks(rng, 120, now_ms - 2 * DAY, now_ms, users=40))
        world.wait(20 * HOUR)
        for action in rng.choices(["ban", "unban", "allow"], [2, 1, 1], k=3):
            day = recount.day_of(now_ms - rng.randrange(3) * DAY) if action == "ban" else None
            before = recount.counts("user")
            commands = world.command_many([user_named(n) for n in rng.sample(range(50), 20)], action, day)
            stumble(rng, world)
            world.driver.settle()
            after = recount.counts("user")
            on_open_days = {key[4] for key in recount.clicks if key[0] not in recount.final}
            for done in await outcomes(world.driver, commands):
                key = (done["user"],)
                gain = after[key][1] - before[key][1] if key in before else 0
                assert (done["taken_back"], done["restored"]) == (max(0, -gain), max(0, gain))
                assert done["seen"] is (key in before) or done["user"] not in on_open_days
                assert key in before or done["seen"] is False
                moved += abs(gain)
    assert moved
