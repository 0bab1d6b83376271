"""A final day's kept clicks equal the recount, whatever happens while it closes and afterwards."""

import json
from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest

from adflow.engine.access.forget import remains_part
from adflow.engine.channel import CLOSE_THROUGH
from adflow.engine.state.table import shard_of
from adflow.engine.topology import build_topology
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks import migrations
from adflow.jobs.clicks.history import KEPT_BLOCKS, KEPT_SPANS, fetch_block, history_of, require_open
from adflow.jobs.clicks.services import packed_clicks
from adflow.jobs.clicks.store import Clicks
from tests.chaos.verdicts import as_listed, expected_clicks
from tests.jobs.clicks.judging.generate import random_clicks, random_rules
from tests.jobs.clicks.world import DAY, HOUR, NOON
from tests.moving.drivers import migrate, repartition, stumble
from tests.security.test_forget import forget

DAYS = ["2020-08-13", "2020-08-14"]


@pytest.fixture
def filled(make_world, small_pages, monkeypatch):
    """Gives a world with two open days, whose blocks will be small."""

    def make(rng, **settings):
        small_pages(rng.choice([5, 10, 20_000]))
        monkeypatch.setattr("adflow.jobs.clicks.history.KEPT_ROWS", rng.choice([5, 40]))
        world = make_world(partitions=rng.choice([1, 3, 4]), ban_threshold=12, **settings)
        world.driver.restart(build_topology(world.driver.settings))
        migrate(world.driver)
        world.apply(random_rules(rng, DAYS))
        rows = random_clicks(rng, 250, NOON - 2 * DAY, NOON - DAY)
        for first in range(0, len(rows), 50):
            world.feed(rows[first : first + 50])
            world.driver.settle()
        return world

    return make


def begin_closing(world):
    world.driver.send(CLOSE_THROUGH, 0, ["clicks"], DAYS[-1])
    for day in DAYS:
        world.recount.close(day)


async def kept(driver, days=DAYS):
    """Each kept click by its identity, as the recount lists it."""
    found = {}
    for day, history in (await history_of(driver, days)).items():
        assert history.state == "kept"
        for block in history.blocks:
            for row, click in enumerate(block.unpack(await fetch_block(driver, block)).to_dicts()):
                assert block.may_hold(users=[click["user"]] if click["user"] else [], ads=[click["ad"]])
                assert block.earliest_ms <= click["time"] <= block.latest_ms
                del click["standing"]
                click.pop("id_digest", None)
                marks = click["marked_by"].split(",") if click["marked_by"] else []
                verdict = {
                    "valid": not click["reason"],
                    "reason": click["reason"] or None,
                    "marked_by": marks,
                }
                found[day, block.id, row] = {"time_ms": click.pop("time"), "day": day} | click | verdict
    return found


def without(users, click):
    personal = {name for name in click if name in ("user", "id", "ip", "agent") or name.startswith("x_")}
    return click | dict.fromkeys(personal) if click["user"] in users else click


def expected_without(users, recount, days=DAYS):
    listed = [dict(json.loads(text)) for text in expected_clicks(recount, days).elements()]
    return as_listed(without(users, click) for click in listed)


async def clicks_seen(driver, day):
    """How many clicks a reader finds, or None if it is told to ask again."""
    try:
        [history] = (await history_of(driver, [day])).values()
        if history.state == "kept":
            return sum(block.rows for block in history.blocks)
        # A round may commit between a reader's steps.
        driver.step()
        views = [driver.view(shard) for shard in driver.shards]
        found = sum(len(part) for view in views for part in Clicks(view.shard, day).read(["time"]))
        for view in views:
            require_open(view, day)
    except UnavailableError:
        return None
    return found


@pytest.mark.parametrize("seed", range(4))
async def test_no_reader_misses_or_doubles_a_click_while_a_day_closes(filled, seed):
    world = filled(rng := Random(seed))
    driver, refusals = world.driver, 0
    begin_closing(world)
    while [each for each in world.rows("day_totals") if not each[1]["final"]]:
        if not any(key.startswith("mark\t") for key, _ in world.rows("day_orders")):
            driver.step()
        elif rng.random() < 0.2:
            stumble(driver, rng, rounds=1)
        if rng.random() < 0.2:
            driver.restart()
        driver.step(rng.sample(sorted(driver.shards), rng.randint(1, len(driver.shards))))
        seen = await clicks_seen(driver, day := rng.choice(DAYS))
        assert seen in (None, len(world.recount.singles[day]))
        refusals += seen is None
    assert refusals or len(driver.shards) == 1
    assert as_listed((await kept(driver)).values()) == expected_clicks(world.recount, DAYS)


@pytest.mark.parametrize("seed", range(4))
async def test_forgetting_and_repartitioning_keep_each_clicks_identity(filled, seed):
    world = filled(rng := Random(seed), keep_clicks=bool(seed % 2))
    driver = world.driver
    forget(driver, "u1")
    driver.settle()
    begin_closing(world)
    driver.settle()
    before = await kept(driver)
    assert as_listed(before.values()) == expected_without({"u1"}, world.recount)
    public = as_listed(json.loads(value) for output in world.outputs for _, value in output.records)
    assert public == (as_listed(before.values()) if seed % 2 else Counter())

    repartition(driver, rng.choice([2, 5]))
    forget(driver, "u2"), forget(driver, "u3")
    driver.step()
    driver.restart()
    driver.step()
    stumble(driver, rng)
    progress = forget(driver, "u2")
    driver.settle()
    assert await kept(driver) == {key: without({"u2", "u3"}, click) for key, click in before.items()}
    assert (await progress())["done"]
    assert (await progress())["blanked"] == sum(click["user"] == "u2" for click in before.values()) > 0
    assert not world.rows("to_blank")

    # The public topic keeps what it was given, even once the setting is off.
    driver.settings = driver.settings.model_copy(update={"keep_clicks": False})
    remains = await driver.ask(shard_of("u2", len(driver.shards)), remains_part, "u2")
    assert any("adflow-clicks" in each["what"] for each in remains) == bool(seed % 2)


async def test_a_lost_block_is_an_error_and_an_expired_day_leaves_none(filled):
    world = filled(Random(0), keep_days=1, history_days=3)
    driver = world.driver
    world.wait(DAY + HOUR)
    [block, *_] = (await history_of(driver, DAYS))[DAYS[0]].blocks
    shard = driver.shards[block.shard]
    shard.rows(KEPT_BLOCKS).delete(block.key)
    shard.apply(shard.take_changes())
    with pytest.raises(UserError, match=f"Kafka has lost {block.rows} clicks of {DAYS[0]}"):
        await kept(driver)
    progress = forget(driver, "u1")
    driver.settle()
    assert (await progress())["done"]

    world.wait(3 * DAY)
    assert [history.state for history in (await history_of(driver, DAYS)).values()] == ["expired"] * 2
    assert world.rows("kept_spans") == world.rows("kept_blocks") == []
    with pytest.raises(UnavailableError, match="expired while they were read"):
        await fetch_block(driver, block)


async def test_release_2s_public_topic_is_taken_over_once_however_often_it_is_sent(filled):
    world = filled(Random(3), keep_clicks=True)
    driver = world.driver
    begin_closing(world)
    driver.settle()
    # Release 2 wrote the same lines, and no blocks. Kafka has since deleted one line of the first day.
    lines = [record for output in world.outputs for record in output.records]
    lines.remove(next(line for line in lines if line[0] == DAYS[0].encode()))
    lines.insert(7, (DAYS[1].encode(), b'{"time_ms": "not a click"}'))
    records = [SimpleNamespace(key=key, value=value, offset=at) for at, (key, value) in enumerate(lines)]
    for shard in driver.shards.values():
        for table in (KEPT_SPANS, KEPT_BLOCKS):
            shard.rows(table).update({key: None for key, _ in shard.rows(table).scan()})
        shard.rows(migrations._KEPT_CLICKS).update({f"{day}\t{NOON // 60_000}": 1 for day in DAYS})
        shard.apply(shard.take_changes())
    forget(driver, "u1")
    migrate(driver, from_format=2)
    driver.settle()

    for first, end in ((0, 100), (60, 160), (0, 100), (160, len(records))):
        with pytest.raises(UnavailableError, match="yet to take over"):
            await history_of(driver, DAYS[:1])
        driver.send(migrations.EARLIER_CLICKS, 0, [(0, part) for part in packed_clicks(records[first:end])])
        stumble(driver, Random(first))
    driver.send(migrations.TAKEN_OVER, 0, [True])
    driver.settle()
    assert as_listed((await kept(driver, DAYS[1:])).values()) == expected_without(
        {"u1"}, world.recount, DAYS[1:]
    )
    assert (await history_of(driver, DAYS))[DAYS[0]].state == "not kept"
