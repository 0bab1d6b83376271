"""What judging does while clicks keep coming, counted in rounds and messages."""

from itertools import pairwise
from random import Random

import pytest

from adflow.engine.channel import CLOSE_THROUGH
from adflow.engine.frames import unpack
from adflow.jobs.clicks.api.days import ledger
from adflow.jobs.clicks.api.why import why
from adflow.jobs.clicks.rules.counters import Judge
from tests.jobs.clicks.world import DAY, HOUR, NOON

RULES = {
    "again": {"kind": "repeat", "by": ["user", "ad"], "within": "10s"},
    "burst": {"kind": "limit", "by": ["user"], "over": 2, "per": "1m"},
    "crowd": {"kind": "limit", "by": ["ip"], "over": 5, "per": "1h"},
}


def some_clicks(rng, size, last_ms=NOON, addresses=20):
    made = []
    for _ in range(size):
        further = {"ip": f"10.0.0.{rng.randrange(addresses)}"}
        made.append((last_ms - rng.randrange(HOUR), "p", "c", f"u{rng.randrange(500)}", "1", further))
    return made


@pytest.mark.parametrize("is_closing", [False, True], ids=["open", "closing"])
async def test_a_busy_day_neither_holds_up_the_others_nor_falls_behind(make_world, monkeypatch, is_closing):
    rng, world = Random(1), make_world(partitions=1)
    for age in (1, 2, 3):
        world.feed(some_clicks(rng, 40, NOON - age * DAY))
    world.driver.settle()
    # A round shows the rules fewer clicks than arrive in it.
    monkeypatch.setattr("adflow.engine.batch.ROUND_ROWS", 4)
    monkeypatch.setattr("adflow.jobs.clicks.screen._SHOWN_PAGES", 10)
    monkeypatch.setattr("adflow.jobs.clicks.rekeyed._SHOWN_PAGES", 5)
    world.apply(RULES)
    for _ in range(4):
        world.driver.step()
    if is_closing:
        world.driver.send(CLOSE_THROUGH, 0, ["clicks"], "2020-08-14")
    for _ in range(60):
        world.feed(some_clicks(rng, 50))
        world.driver.step()
    days = dict(world.rows("click_days"))
    today = days.pop("2020-08-15")
    assert today["judged"]["3"] == today["clicks"] == 3000
    assert [min(row["judged"].values()) for row in days.values()] == ([] if is_closing else [40, 40, 40])


@pytest.mark.parametrize(("ads", "most_rounds"), [(4000, 40), (5, 1)])
async def test_held_changes_are_written_in_rounds_of_a_bounded_size(
    make_world, monkeypatch, ads, most_rounds
):
    monkeypatch.setattr("adflow.engine.batch.ROUND_ROWS", 100)
    world = make_world(partitions=1)
    world.driver.shards[0].is_backlogged = True
    for first in range(0, 4000, 100):
        world.feed([(NOON, "p", "c", f"u{n}", str(n % ads), {}) for n in range(first, first + 100)])
        world.driver.step()
    world.driver.shards[0].is_backlogged = False
    written = [len(world.rows("ad_days"))]
    while world.rows("held_changes"):
        world.driver.step()
        written.append(len(world.rows("ad_days")))
    assert written[0] == 0 and written[-1] == ads and len(written) - 1 <= most_rounds
    assert max(after - before for before, after in pairwise(written)) <= 300
    assert await ledger(world.driver) == world.recount.ledger()


async def test_under_a_backlog_the_ledger_shows_what_the_sums_have(make_world, small_pages):
    rng, world = Random(1), make_world(partitions=1)
    world.apply(RULES)
    world.driver.settle()
    [shard] = world.driver.shards.values()
    for _ in range(7):
        world.feed(some_clicks(rng, 100, addresses=250))
        world.driver.step()
        # `count` holds its changes for a while under a backlog, and those are truly in flight.
        shard.is_backlogged = True
        world.driver._now_ms += 10_001
    world.driver._now_ms -= 10_001
    world.feed(some_clicks(rng, 10))
    world.driver.step()
    books = await ledger(world.driver)
    assert 0 < books["in_flight"] < 150 < books["valid"]


@pytest.mark.parametrize(
    "rule",
    [
        {"kind": "repeat", "within": "5m"},
        {"kind": "limit", "over": 20, "per": "day", "void": "excess"},
        {"kind": "limit", "over": 20, "per": "day"},
        {"kind": "limit", "over": 20, "per": "day", "distinct": "ad"},
    ],
    ids=["repeat", "excess", "window", "never broken"],
)
async def test_a_shuffled_click_is_marked_once_and_judged_a_few_times(make_world, monkeypatch, rule):
    judged, original = [], Judge._judge

    def counted(judge, codes, numbers, suspects):
        judged.append(len(numbers))
        return original(judge, codes, numbers, suspects)

    monkeypatch.setattr(Judge, "_judge", counted)
    rng, world = Random(1), make_world(partitions=1)
    world.apply({"x": rule | {"by": ["ip"]}})
    for _ in range(30):
        world.feed(some_clicks(rng, 40, addresses=2))
        world.driver.settle()
    await world.check()
    [(_, (messages, _))] = [row for row in world.rows("rule_messages") if row[0] == "all"]
    assert messages == 1200 + world.recount.ledger()["invalid"]
    assert sum(judged) < 4 * 1200


async def test_a_few_clicks_are_counted_at_once_and_judged_together(make_world, monkeypatch):
    rng, world = Random(1), make_world(partitions=1)
    world.apply({"again": RULES["again"]})
    world.driver.settle()
    world.driver.shards[0].has_clock = True
    shown, original = [], Judge.note
    monkeypatch.setattr(Judge, "note", lambda judge, fields: shown.append(1) or original(judge, fields))
    for round_ in range(1, 21):
        world.feed(some_clicks(rng, 15))
        world.driver.advance(60)
        assert dict(world.rows("day_totals"))["2020-08-15"]["gross"] == 15 * round_
    assert len(shown) <= 2 * 5, "the rule and the threshold, in every fifth round"
    world.driver.advance(300)
    await world.check()


async def test_a_busy_window_that_breaks_at_last_marks_the_values_that_it_knew(make_world):
    world = make_world(partitions=1, ban_threshold=1000)
    world.apply({"x": {"kind": "limit", "by": ["ip"], "distinct": "user", "over": 2, "per": "1h"}})
    for user in "aaaabbabcabd":
        world.feed([(NOON, "p", "c", user, "1", {"ip": "10.0.0.1"})])
        await world.check()
    assert world.recount.ledger()["invalid"] == 12


async def test_why_opens_each_block_once(make_world, monkeypatch):
    world = make_world(partitions=1)
    for number in range(10):
        world.feed([(NOON + number, "p", "c", "u", "1", {})])
        world.driver.settle()
    world.restart()
    opened = []
    monkeypatch.setattr("adflow.jobs.clicks.store.unpack", lambda *given: opened.append(1) or unpack(*given))
    assert (await why(world.driver, user="u"))["totals"]["gross"] == len(opened) == 10
