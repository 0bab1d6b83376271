"""A click's verdict depends only on its day's clicks, the rules in force and its user's standing."""

import random

import pytest

from adflow.engine.state.table import shard_of
from adflow.jobs.clicks.api.days import ledger
from tests.jobs.clicks.judging.generate import (
    USERS,
    changed_rules,
    hot_clicks,
    random_clicks,
    random_rules,
    retries,
)
from tests.jobs.clicks.test_properties import ZONES, feed_in_pieces, stumble
from tests.jobs.clicks.world import DAY, HOUR, MINUTE, ZERO_ID, user_named


@pytest.fixture
def random_world(make_world, small_pages):
    def make(rng, zone=None, **settings):
        small_pages(rng.choice([3, 10, 60, 20_000]))
        zone, now_ms = zone or rng.choice(ZONES)
        chosen = {"partitions": rng.choice([1, 2, 3, 5]), "ban_threshold": rng.choice([4, 12, 100, 100])}
        return make_world(now_ms=now_ms, timezone=zone, **chosen | settings)

    return make


def recent_days(world):
    return [world.recount.day_of(world.driver.now_ms() - age * DAY) for age in range(3)]


def recent_clicks(rng, world, size, span_ms=2 * DAY):
    return random_clicks(rng, size, world.driver.now_ms() - span_ms, world.driver.now_ms())


def change_rules(rng, world):
    days = recent_days(world)
    world.apply(changed_rules(rng, world.rules, days) if world.rules else random_rules(rng, days))


def random_event(rng, world):
    kind = rng.choices(["clicks", "resends", "rules", "undo", "command", "threshold"], [5, 1, 4, 1, 4, 1])[0]
    if kind == "clicks":
        feed_in_pieces(rng, world, recent_clicks(rng, world, 40, rng.choice([MINUTE, HOUR, 3 * DAY])))
    elif kind == "resends":
        feed_in_pieces(rng, world, retries(rng, rng.sample(world.fed, min(len(world.fed), 20))))
    elif kind == "rules":
        change_rules(rng, world)
    elif kind == "undo":
        world.apply(rng.choice(world.versions))
    elif kind == "command":
        action = rng.choice(["ban", "unban", "allow"])
        day = rng.choice([None, *recent_days(world)]) if action == "ban" else None
        world.command(user_named(rng.randrange(USERS)), action, day)
    else:
        world.restart(ban_threshold=rng.choice([0, 2, 4, 9, 200]))
    stumble(rng, world)


@pytest.mark.parametrize("seed", range(24))
async def test_order_batches_partitions_and_the_time_of_applying_change_nothing(random_world, seed):
    rng = random.Random(seed)
    zone, now_ms = ZONES[seed % len(ZONES)]
    world = random_world(rng, (zone, now_ms + 2 * DAY))
    rows = recent_clicks(rng, world, 300)
    rng.shuffle(rows)
    before = rng.choice([0, 100, len(rows)])
    feed_in_pieces(rng, world, rows[:before])
    world.apply(random_rules(rng, recent_days(world)))
    feed_in_pieces(rng, world, rows[before:])
    await world.check()


@pytest.mark.parametrize("seed", range(24))
async def test_any_history_equals_the_recount(random_world, seed):
    rng = random.Random(seed)
    world = random_world(rng, keep_days=rng.choice([0.25, 1]), history_days=rng.choice([0.1, 2, 90]))
    for _ in range(4):
        for _ in range(rng.randint(2, 8)):
            random_event(rng, world)
        if rng.random() < 0.5:
            await world.check()
        world.wait(rng.choice([HOUR, 13 * HOUR, DAY, 2 * DAY]))
    await world.check()


@pytest.mark.parametrize("seed", range(12))
async def test_rules_that_change_during_a_pass_leave_no_trace(random_world, small_pages, seed):
    rng = random.Random(seed)
    world = random_world(rng)
    small_pages(rng.choice([3, 10]))
    world.feed(recent_clicks(rng, world, 200))
    world.driver.settle()
    for _ in range(6):
        if rng.random() < 0.3:
            world.apply(rng.choice(world.versions))
        else:
            change_rules(rng, world)
        for _ in range(rng.randrange(8)):
            world.feed(recent_clicks(rng, world, 2))
            stumble(rng, world)
    await world.check()


@pytest.mark.parametrize("seed", range(16))
async def test_a_day_that_closes_as_the_rules_change_follows_the_version_that_it_names(random_world, seed):
    rng = random.Random(seed)
    world = random_world(rng, keep_days=0.25)
    for _ in range(2):
        rows = recent_clicks(rng, world, 100, DAY)
        world.feed(rows)
        world.driver.settle()
        change_rules(rng, world)
        world.feed(rng.choices(rows, k=20))
        stumble(rng, world)
        with world.passing(rng.choice([7 * HOUR, DAY])):
            for _ in range(rng.randint(1, 3)):
                for _ in range(rng.randrange(15)):
                    stumble(rng, world)
                change_rules(rng, world)
        await world.check()
    assert world.recount.final


@pytest.mark.parametrize("seed", range(10))
async def test_hot_users_and_addresses_that_fill_many_pages(random_world, small_pages, seed):
    rng = random.Random(seed)
    world = random_world(rng, ban_threshold=rng.choice([300, 10_000]))
    small_pages(rng.choice([30, 200, 20_000]))
    size, span_ms = rng.choice([300, 700]), rng.choice([20, MINUTE, 3 * HOUR])
    first_ms, rows = world.driver.now_ms() - span_ms, []
    for shared in ({"user": rng.choice(["hot", ZERO_ID]), "ad": "1"}, {"user": "wide"}, {"ip": "10.0.0.9"}):
        rows += hot_clicks(rng, size, first_ms, span_ms, **shared)

    def rules():
        made = {}
        for number in range(3):
            limit = {"kind": "limit", "over": rng.choice([1, 64, 129, size - 1, size]), "per": "day"}
            rule = rng.choice(
                [
                    {"kind": "repeat", "within": f"{max(1, span_ms // size)}ms"},
                    limit | {"void": "excess"},
                    limit | {"distinct": rng.choice(["id", "x_a"])},
                    limit | {"per": rng.choice(["1h", "day"])},
                ]
            )
            made[f"r{number}"] = rule | {"by": rng.choice([["user"], ["ip"], ["user", "ad"]])}
        return made

    world.apply(rules())
    rows.sort(key=rng.choice([lambda row: row[0], lambda row: -row[0], lambda _: rng.random()]))
    piece = rng.choice([37, 250, len(rows)])
    for start in range(0, len(rows), piece):
        world.feed(rows[start : start + piece], rng.randrange(5))
        stumble(rng, world)
    await world.check()
    world.apply(world.rules | rng.choice([rules(), {"r0": rules()["r0"]}]))
    stumble(rng, world)
    world.command(rng.choice(["hot", "wide"]), rng.choice(["allow", "ban"]), None)
    await world.check()
    world.wait(5 * DAY)
    await world.check()


@pytest.mark.parametrize("seed", range(16))
async def test_the_ledger_balances_at_every_step_and_is_at_rest_only_when_right(random_world, seed):
    rng = random.Random(seed)
    world = random_world(rng)
    change_rules(rng, world)
    world.driver.settle()
    before = world.recount.ledger()
    for change in ("clicks", "rules", "clicks", "rules"):
        if change == "clicks":
            world.feed(recent_clicks(rng, world, 60), rng.randrange(3))
        else:
            change_rules(rng, world)
        right = world.recount.ledger()
        world.driver.step()
        for _ in range(25):
            books = await ledger(world.driver)
            assert min(books.values()) >= 0
            assert books["read"] == sum(books.values()) - books["read"]
            assert books == right or books["in_flight"], f"after new {change}, from {before}"
            stumble(rng, world)
        world.driver.settle()
        before = right


@pytest.mark.parametrize("field", ["user", "ip"])
@pytest.mark.parametrize("is_closing", [False, True], ids=["open", "closing"])
async def test_one_click_that_tips_a_large_window_keeps_the_ledger_and_the_close_waiting(
    make_world, small_pages, field, is_closing
):
    # The address has a partition that neither the user, the ad nor the day has.
    size, first_lagging = 1000, shard_of("10.0.0.1", 5)
    world = make_world(partitions=5, ban_threshold=10_000)
    world.apply({"x": {"kind": "limit", "by": [field], "over": size, "per": "day"}})
    click = (world.driver.now_ms(), "p", "c", "hot", "1", {"ip": "10.0.0.1"})
    world.feed([click] * size)
    world.driver.settle()
    small_pages(32)
    world.feed([click])
    right = world.recount.ledger()
    with world.passing(5 * DAY * is_closing):
        world.driver.step(only=[0])
        # Each partition lags in turn, so that the others come to rest without it.
        for round_ in range(60):
            world.driver.step(only=set(range(5)) - {(first_lagging + round_ // 6) % 5})
            books = await ledger(world.driver)
            assert books == right or books["in_flight"]
    await world.check()
    assert (right["invalid"], bool(world.recount.final)) == (size + 1, is_closing)
