"""Today's agents carry on from what releases 1 and 2, taken from git, have left with work under way."""

import pickle
import random
import subprocess
import sys

import pytest

from adflow.engine.channel import Channel
from adflow.engine.state.table import shard_of
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.api.clicks import single_clicks
from adflow.jobs.clicks.api.counts import counts
from tests.jobs.clicks.judging.generate import (
    ADS,
    LOGGED_IPS,
    PROVINCES,
    hot_clicks,
    random_clicks,
    random_rules,
)
from tests.jobs.clicks.test_properties import feed_in_pieces
from tests.jobs.clicks.world import DAY, HOUR, MINUTE, NOON, user_named
from tests.moving.drivers import migrate
from tests.promises.test_stored_state import FORMATS, unpack

_SEEDS = 4
# This runs in the earlier release's folder. It plays each history, and gives the rows and messages left.
_PLAY = """
import pickle, sys
from pathlib import Path
import adflow.jobs.clicks.retraction
assert Path(adflow.__file__).parents[1] == Path.cwd(), adflow.__file__
adflow.jobs.clicks.retraction.PAGE_ROWS = 2
from tests.jobs.clicks.world import World

def play(settings, history):
    world = World(Path.cwd(), **settings)
    for method, *arguments in history:
        if method == "jump":
            world.driver._now_ms += arguments[0]
        else:
            getattr(world.driver if method == "step" else world, method)(*arguments)
    rows = [shard.store.scan(b"", b"\\xff", 10**6) for shard in world.driver.shards.values()]
    return rows, [(stage, shard, tuple(message)) for stage, shard, message in world.driver._letters]

pickle.dump([play(*each) for each in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""
# Release 1 kept no more of a click than these rules need.
RULES = {
    "place": {"kind": "match", "where.province.in": ["a"], "unless.ad.in": ["1"]},
    "burst": {"kind": "limit", "by": ["user"], "over": 4, "per": "1m"},
    "spread": {
        "kind": "limit",
        "by": ["user"],
        "over": 2,
        "per": "day",
        "distinct": "province",
        "void": "ban",
    },
    "crowd": {"kind": "limit", "by": ["ad", "city"], "over": 6, "per": "1h", "distinct": "user"},
}


def clicks(rng, size, last_ms):
    """They fall on whole minutes. One user has more clicks on an ad than a row of release 1 held."""
    made = [(last_ms, "p", "c", "hot", f"ad{number}") for number in range(size // 10)]
    made += [(last_ms - rng.randrange(200) * MINUTE, "p", "c", "hot", "1") for _ in range(size)]
    for _ in range(size):
        user, time_ms = user_named(rng.randrange(50)), last_ms - rng.randrange(200) * MINUTE
        made += [(time_ms, rng.choice(PROVINCES), "c", user, rng.choice(ADS))] * rng.choice([1, 1, 1, 1, 5])
    return made


def history_of(seed):
    rng = random.Random(seed)
    settings = {"partitions": 1 + seed % 3, "ban_threshold": 140, "keep_days": 1}
    history = [("feed", clicks(rng, 50, NOON - 3 * DAY)), ("wait", DAY)]
    history += [("feed", clicks(rng, 135, NOON + DAY)), ("feed", clicks(rng, 20, NOON))]
    history += [("command", "u1", "allow"), ("command", "u2", "ban"), ("wait", 0)]
    # A ban begins, and the release stops before all of it has been counted.
    history += [("feed", clicks(rng, 10, NOON + DAY))]
    steps = [0, *[shard_of("hot", settings["partitions"])] * (1 + seed)]
    return settings, history + [("step", [shard]) for shard in steps]


@pytest.fixture(scope="module")
def left_by_release_1(tmp_path_factory):
    folder = unpack(FORMATS[1], tmp_path_factory.mktemp("release"))
    histories = pickle.dumps([history_of(seed) for seed in range(_SEEDS)])
    command = [sys.executable, "-c", _PLAY]
    left = pickle.loads(subprocess.check_output(command, cwd=folder, input=histories))
    assert any(key.startswith(b"Q") for rows, _ in left for shard in rows for key, _ in shard), (
        "no retraction"
    )
    assert {"count", "trend"} <= {stage for _, messages in left for stage, _, _ in messages}
    return left


@pytest.fixture
def upgraded(make_world, small_pages, left_by_release_1, seed):
    """The same history is played again for the recount's sake, and then the state is replaced."""
    settings, history = history_of(seed)
    world = make_world(**settings)
    for method, *arguments in history:
        if method == "feed":
            world.feed([(*row, {}) for row in arguments[0]])
        elif method != "step":
            getattr(world, method)(*arguments)
    world.driver.settle()
    small_pages(20)
    replace_state(world, *left_by_release_1[seed])
    return world


def replace_state(world, rows, messages):
    for shard, stored in zip(world.driver.shards.values(), rows, strict=True):
        emptied = {key: None for key, _ in shard.store.scan(b"", b"\xff", 10**6)}
        shard.store.write(*zip(*(emptied | dict(stored)).items(), strict=True))
    for stage, shard, (kind, day, items) in messages:
        world.driver.send(Channel(stage, kind), shard, items, day)
    world.restart()
    migrate(world.driver)


@pytest.mark.seeds(_SEEDS)
@pytest.mark.parametrize("seed", range(_SEEDS))
async def test_rules_judge_the_clicks_of_release_1_together_with_later_ones(upgraded, seed):
    world, rng = upgraded, random.Random(seed)
    world.apply(RULES)
    feed_in_pieces(rng, world, [(*row, {"ip": "::1"}) for row in clicks(rng, 30, NOON + DAY)])
    await world.check()
    assert all(row["invalid"] for row in world.recount.rule_figures())
    world.command("u1", "unban")
    world.command("hot", "allow")
    await world.check()
    world.wait(3 * DAY)
    await world.check()


@pytest.mark.parametrize("seed", [0])
async def test_a_day_that_release_1_closed_is_named_as_having_no_single_clicks(upgraded, seed):
    upgraded.driver.settle()

    answer = await single_clicks(upgraded.driver, day=("2020-08-12",))

    assert (answer["clicks"], answer["detail_gone"]) == ([], ["2020-08-12"])
    with pytest.raises(UserError, match="needs the single clicks"):
        await counts(upgraded.driver, by=["user"], day=("2020-08-12",))


async def test_a_day_that_release_1_had_half_closed_is_listed_whole_or_not_at_all(make_world, tmp_path):
    settings, day = {"partitions": 2, "keep_days": 1}, "2020-08-12"
    rows = [(NOON - 3 * DAY, "p", "c", f"u{number}", "1") for number in range(8)]
    history = [("feed", rows), ("wait", 0), ("jump", DAY)]
    plays = pickle.dumps([(settings, history + [("step", [0, 1])] * steps) for steps in range(3, 12)])
    folder = unpack(FORMATS[1], tmp_path)
    outcomes = set()
    for left in pickle.loads(subprocess.check_output([sys.executable, "-c", _PLAY], cwd=folder, input=plays)):
        world = make_world(now_ms=NOON + DAY, **settings)
        replace_state(world, *left)
        for _ in range(25):
            try:
                answer = await single_clicks(world.driver, day=(day,))
                outcomes.add((len(answer["clicks"]), *answer["detail_gone"]))
            except UnavailableError:
                outcomes.add("closing")
            world.driver.step()
        assert [row["final"] for _, row in world.rows("day_totals")] == [True]
        await single_clicks(world.driver, day=(day,))
    assert outcomes == {(8,), "closing", (0, day)}


@pytest.mark.parametrize("seed", [0])
async def test_a_rule_that_needs_more_than_release_1_kept_does_not_guess(upgraded, seed):
    world = upgraded
    world.driver.settle()
    before = world.verdicts()
    world.apply(
        {
            "repeat": {"kind": "repeat", "by": ["user"], "within": "10s"},
            "seconds": {"kind": "limit", "by": ["user"], "over": 1, "per": "10s"},
            "no_agent": {"kind": "match", "where.agent.missing": True},
        }
    )
    world.feed([(NOON + DAY + HOUR // 2 + ms, "p", "c", "new", "1", {"agent": "a"}) for ms in (0, 1)])
    world.driver.settle()
    *old, first, second = world.verdicts()
    assert (old, first["reason"], second["reason"]) == (before, "seconds", "repeat")


_PLAY_RELEASE_2 = """
import pickle, sys
from pathlib import Path
import adflow.engine.batch
assert Path(adflow.__file__).parents[1] == Path.cwd(), adflow.__file__
from adflow.engine.state.migrations import FORMATS
from tests.jobs.clicks.judging.world import RuledWorld

def play(settings, history, last_steps):
    world = RuledWorld(Path.cwd(), **settings)
    adflow.engine.batch.ROUND_ROWS = 20_000
    for method, *arguments in history:
        getattr(world, method)(*arguments)
    adflow.engine.batch.ROUND_ROWS = 30
    for jump_ms, is_backlogged, only in last_steps:
        world.driver._now_ms += jump_ms
        for shard in world.driver.shards.values():
            shard.is_backlogged = is_backlogged
        world.driver.step(only)
    for shard in world.driver.shards.values():
        shard.rows(FORMATS).put("rows", {"format": 2})
        shard.apply(shard.take_changes())
    rows = [shard.store.scan(b"", b"\\xff", 10**6) for shard in world.driver.shards.values()]
    unread = world.driver._in_transit
    return rows, [(stage, shard, (kind, day, list(items))) for stage, shard, (kind, day, items) in unread]

pickle.dump([play(*each) for each in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""
_SEEDS_OF_2 = 16
BY_IP = {
    "ip_repeat": {"kind": "repeat", "by": ["ip"], "within": "5m"},
    "ip_crowd": {"kind": "limit", "by": ["ip"], "over": 70, "per": "day"},
}


def history_of_release_2(seed):
    """With an odd seed, the release stops while it closes the days, with its last clicks half judged."""
    rng, is_closing = random.Random(seed), seed % 2
    partitions, days = rng.choice([2, 3]), ["2020-08-14", "2020-08-15"]
    rows = random_clicks(rng, 120, NOON - DAY, NOON) + hot_clicks(rng, 70, NOON - HOUR, HOUR, ip="10.0.0.9")
    rows += hot_clicks(rng, 40, NOON - HOUR, HOUR, user="hot", ad="1")
    # Release 2 took a macro for an id, and so has not kept its copies. Nor did it read logged addresses.
    rows = [row for row in rows if (row[5]["id"] or "a").isalnum() and row[5]["ip"] not in LOGGED_IPS]
    if is_closing:
        # A day that has begun to close keeps release 2's verdicts, so these are clicks on which both agree.
        rows = [
            (ms, "p", "c", *own[2:], more | {"id": None, "publisher": more["publisher"] or "p"})
            for ms, *own, more in rows
            if own[2][:1] in "uh"
        ]
        rows = [row for row in rows if row[3] != "unknown"]
    rng.shuffle(rows)
    rules = BY_IP | random_rules(rng, days)
    history = [("feed", rows[:150]), ("apply", rules), ("command", "u1", "allow"), ("wait", 0)]
    if not is_closing:
        history += [("apply", random_rules(rng, days) | BY_IP), ("command", "u2", "ban", days[0])]
    history += [("feed", rows[150:])]
    # One partition stops ahead of the others, so that messages wait for it.
    running = rng.randrange(40) if is_closing else rng.randrange(4)
    steps = [(5 * DAY * is_closing, not is_closing, [0])]
    steps += [(0, not is_closing, rng.sample(range(partitions), rng.randint(1, 2))) for _ in range(running)]
    return {"partitions": partitions, "ban_threshold": 20}, history, steps


@pytest.fixture(scope="module")
def left_by_release_2(tmp_path_factory):
    folder = unpack(FORMATS[2], tmp_path_factory.mktemp("release"))
    histories = pickle.dumps([history_of_release_2(seed) for seed in range(_SEEDS_OF_2)])
    command = [sys.executable, "-c", _PLAY_RELEASE_2]
    left = pickle.loads(subprocess.check_output(command, cwd=folder, input=histories))
    unread = {message[0] for _, messages in left for _, _, message in messages}
    assert {"clicks", "sightings", "marks", "gross_by_city", "tallies", "order"} <= unread
    assert any(key.startswith(b";") for rows, _ in left for shard in rows for key, _ in shard), "no held sums"
    return left


@pytest.mark.seeds(4)
@pytest.mark.parametrize("seed", range(_SEEDS_OF_2))
async def test_release_2s_clicks_become_blocks_whatever_was_under_way(make_world, left_by_release_2, seed):
    settings, history, steps = history_of_release_2(seed)
    world = make_world(**settings)
    for method, *arguments in history:
        getattr(world, method)(*arguments)
    world.wait(steps[0][0])
    replace_state(world, *left_by_release_2[seed])
    await world.check()
    codes = {
        chr(key[0])
        for shard in world.driver.shards.values()
        for key, _ in shard.store.scan(b"", b"~~", 10**6)
    }
    assert codes <= world.driver.topology.table_by_code.keys()
    now_ms = world.driver.now_ms()
    world.feed(random_clicks(random.Random(seed), 40, now_ms - HOUR, now_ms) + world.fed[::9])
    await world.check()
