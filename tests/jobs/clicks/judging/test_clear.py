"""`days clear` leaves what a recount of the other records gives, whatever is on its way meanwhile."""

import json
import random
from base64 import b64encode
from decimal import Decimal

import pytest

from adflow.engine.access.audit_query import audit
from adflow.engine.channel import CLOSE_THROUGH, replays
from adflow.engine.intake import INPUT_LOGS, TopicChunk, next_replays, take_replays
from adflow.engine.topology import POSITIONS
from adflow.errors import UserError
from adflow.formats.decoder import decoder_for
from adflow.formats.records import Layout
from adflow.jobs.clicks import clearing
from adflow.jobs.clicks.api.bill import bill
from adflow.jobs.clicks.api.closing import clear_outcome, preview_clear, preview_close
from adflow.jobs.clicks.api.days import ledger, rejects_by_day
from adflow.jobs.clicks.click import CLICK
from tests.jobs.clicks.judging.generate import USERS, retries
from tests.jobs.clicks.judging.test_examples import TODAY, YESTERDAY, click
from tests.jobs.clicks.judging.test_properties import (  # noqa: F401
    change_rules,
    random_event,
    random_world,
    recent_clicks,
    recent_days,
)
from tests.jobs.clicks.test_properties import feed_in_pieces, stumble
from tests.jobs.clicks.world import DAY, HOUR, NOON, user_named
from tests.moving.drivers import migrate, repartition

_INPUT_PARTITIONS = 12


def record(time, user):
    return json.dumps({"time": time, "province": "p", "city": "c", "user": user, "ad": "1"}).encode()


def send_clear(world, day, id_, ends=None, input_="clicks", topic="clicks"):
    """The world's offsets rise across all partitions, so the next one is the end of each."""
    origin = {"time_ms": world.driver.now_ms(), "actor": "ana", "reason": "a wrong load"}
    ends = ends or [next(world._offsets)] * _INPUT_PARTITIONS
    request = clearing.Request(id=id_, input=input_, origin=origin, topic=topic, topic_id="", ends=ends)
    world.driver.send(clearing.REQUESTS, 0, [request], day)


async def clear(world, day, id_="a", step=None):
    """Like the route, it returns as soon as every shard has its cut."""
    send_clear(world, day, id_)
    while not await clear_outcome(world.driver, day, id_):
        (step or world.driver.step)()
    world.recount.clear(day)
    if day in world._seen_ms:
        world._seen_ms[day] = world.driver.now_ms()


@pytest.mark.parametrize("seed", range(10))
async def test_any_history_with_clears_equals_the_recount(random_world, seed):  # noqa: F811
    rng = random.Random(seed)
    world = random_world(rng, ban_threshold=rng.choice([2, 4, 12]), mysql_user_counts=seed % 3 == 0)
    driver, days = world.driver, recent_days(world)

    def step():
        stumble(rng, world)
        if rng.random() < 0.05:
            repartition(driver, rng.choice([1, 2, 4]))
            world.restart(partitions=len(driver.shards))

    migrate(driver)
    change_rules(rng, world)
    for number in range(3):
        feed_in_pieces(rng, world, recent_clicks(rng, world, 50))
        world.command(user_named(rng.randrange(USERS)), "ban", rng.choice(days))
        random_event(rng, world)
        world.feed(recent_clicks(rng, world, 10) + retries(rng, world.fed[-10:]), rng.randrange(3))
        # Kafka holds these, but no worker reads them until after the cut.
        unread = driver._chunks if rng.random() < 0.5 else []
        driver._chunks = [] if unread else driver._chunks
        day = rng.choice(days)
        await clear(world, day, f"clear {number}", step)
        for stage, _, [chunk] in unread:
            driver.feed(stage, chunk)
        again = [row for row in world.fed if world.recount.day_of(row[0]) == day]
        feed_in_pieces(rng, world, rng.sample(again, min(len(again), 30)))
        send_clear(world, day, f"clear {number}")
        right = world.recount.ledger()
        for _ in range(rng.randrange(6)):
            step()
            books = await ledger(driver)
            assert books["read"] == sum(books.values()) - books["read"] <= right["read"]
        if rng.random() < 0.4:
            await world.check()
    await world.check()
    assert not world.rows("held_clicks") and not any(row["step"] for _, row in world.rows("clears"))
    watched = {tuple(key.split("\t")): row[0] for key, row in world.rows("watched")}
    assert watched.items() <= world.recount.user_counts().items()
    entries = (await audit(driver, action=("clear_day",)))["audit"]
    assert sum(entry["clicks"] - entry["restored"] for entry in entries) == world.recount.removed


@pytest.mark.parametrize("lagging", range(3))
async def test_the_ledger_rests_only_once_the_sums_have_followed(make_world, lagging):
    world = make_world(partitions=3)
    world.feed([click(n, user=f"u{n}", ad=f"old{n}") for n in range(12)])
    world.driver.settle()
    await clear(world, TODAY)
    world.feed([click(n, user=f"u{n}", ad=f"new{n}") for n in range(12)])
    world.driver.step(only=[0])
    for round_ in range(30):
        world.driver.step(only={0, 1, 2} - {(lagging + round_ // 3) % 3})
        if not (await ledger(world.driver))["in_flight"]:
            lines = (await bill(world.driver, from_=TODAY, to=TODAY))["bill"]
            assert {line["ad"] for line in lines} == {f"new{n}" for n in range(12)}
    assert await ledger(world.driver) == world.recount.ledger()


async def test_a_wrong_load_goes_with_its_bans_and_is_fed_again(make_world):
    world = make_world(ban_threshold=3)
    wrong = [click(n - DAY, user="u", id=f"c{n}", cost="9") for n in range(5)]
    wrong += [click(-DAY, user=user, cost="2") for user in ("honest", "bot")]
    world.feed([*wrong, wrong[0], click(user="u", cost="0.25"), click(user="bot", cost="1")])
    world.command("bot", "ban", YESTERDAY)
    assert await world.banned() == {"u": YESTERDAY, "bot": YESTERDAY}
    assert (await preview_clear(world.driver, day=YESTERDAY))["gross"] == 7
    await clear(world, YESTERDAY)
    await world.check()
    assert (await world.valid(), await world.banned()) == ({TODAY: 1}, {"bot": YESTERDAY})
    assert (await bill(world.driver, from_=YESTERDAY, to=YESTERDAY))["bill"] == []
    assert await clear_outcome(world.driver, YESTERDAY, "a") == {
        "day": YESTERDAY,
        "id": "a",
        "removed": 8,
        "taken_back": 1,
        "taken_back_amount": "2.00",
        "restored": 1,
        "restored_amount": "0.25",
        "settled": True,
    }
    [entry] = (await audit(world.driver, action=("clear_day",)))["audit"]
    assert (entry["target"], entry["actor"], Decimal(entry["amount"])) == (YESTERDAY, "ana", Decimal("-1.75"))
    world.feed([click(n - DAY, user="u", id=f"c{n}", cost="20") for n in range(3)])
    send_clear(world, YESTERDAY, "a")
    await world.check()
    assert (await bill(world.driver, from_=YESTERDAY, to=YESTERDAY))["total"]["amount"] == "60.00"


async def test_a_cleared_day_stays_open_as_long_as_a_new_one_and_a_closing_one_is_refused(make_world):
    world = make_world(keep_days=1)
    world.feed([click(-2 * DAY), click(-DAY)])
    world.wait(20 * HOUR)
    await clear(world, YESTERDAY)
    world.wait(20 * HOUR)
    world.feed([click(-DAY), click(-2 * DAY)])
    await world.check()
    assert world.recount.final.keys() == {"2020-08-13"}
    assert (await rejects_by_day(world.driver))["days"] == {"2020-08-13": {"late": 1, "waiting": 0}}
    world.driver.send(CLOSE_THROUGH, 0, ["clicks"], YESTERDAY)
    world.driver.step()
    world.recount.close(YESTERDAY)
    with pytest.raises(UserError, match="final or closing"):
        await clear(world, YESTERDAY, "b")
    await world.check()


@pytest.mark.parametrize(("generation", "removed"), [(0, 7), (1, 0)], ids=["same log", "replaced log"])
async def test_the_cut_is_never_before_what_was_read_and_holds_for_one_log(make_world, generation, removed):
    world = make_world(partitions=1)
    world.store(POSITIONS.name, "", {"route\tclicks": {"0": 7}})
    world.store(INPUT_LOGS.name, "", {"route\tclicks": {"0": {"rewinds": []}}})
    # As in a worker, the position has moved past the round's records before `route` runs.
    world.driver.shards[0].rows(POSITIONS).put("route\tclicks", {"0": 10})
    send_clear(world, TODAY, "a", ends=[5])
    values = [record(NOON, f"u{n}") for n in range(10)]
    chunk = Layout(CLICK, world.driver.settings).parse("clicks", 0, range(10), values, NOON)
    world.driver.feed("route", TopicChunk(**vars(chunk), generation=generation))
    world.driver.settle()
    books = await ledger(world.driver)
    assert (books["removed"], books["valid"]) == (removed, 10 - removed)


async def test_rejects_wait_by_day_until_they_are_replayed_or_their_load_is_cleared(make_world):
    world = make_world(partitions=1)
    driver, [shard] = world.driver, world.driver.shards.values()
    world.feed_values([record(NOON, ""), record(NOON - DAY, ""), record(NOON - DAY, ""), record("noon", "u")])
    world.feed([click(-DAY), click(-DAY, user="v", cost="1")])
    driver.settle()
    before = await preview_close(driver, through=YESTERDAY)
    assert (before["unpriced"], before["waiting"], before["undated"]) == (1, 2, 1)
    await clear(world, YESTERDAY)
    assert await rejects_by_day(driver) == {"days": {TODAY: {"late": 0, "waiting": 1}}, "undated": 1}
    for offset, time_ms in enumerate([NOON, NOON - DAY]):
        value = b64encode(record(time_ms, "mended")).decode()
        driver.send(
            replays("route"), 0, [["clicks", 0, offset, "missing_field", value, {"record_ms": time_ms}]]
        )
    driver.settle()
    queued = next_replays(shard, "route", 10, 10_000)
    for chunk in take_replays(shard, "route", queued, decoder_for(CLICK, driver.settings), NOON):
        driver.feed("route", chunk)
    assert await world.valid() == {TODAY: 1}
    assert await rejects_by_day(driver) == {"days": {}, "undated": 1}
    assert (await ledger(driver))["removed"] == 3
