"""What bans cost, counted in scans and rows and not in seconds."""

from collections import Counter

import orjson
import pytest

from adflow.engine.state.shard import Rows
from adflow.engine.state.store import MemoryStore
from adflow.formats.records import Layout
from adflow.jobs.clicks.api.operators import outcomes, progress
from adflow.jobs.clicks.api.what_if import what_if
from adflow.jobs.clicks.click import CLICK
from adflow.jobs.clicks.report import report_clicks
from adflow.settings import Settings
from tests.jobs.clicks.world import DAY, NOON, ZERO_ID, clicks

LONG_AGO, TODAY = "2001-01-01", "2020-08-15"
BOT_ADS = 14_000


@pytest.fixture
def work(monkeypatch):
    """Counts the scans of a store, and the rows that scans read there or among a round's changes."""
    counts = Counter()

    def count_rows(owner, name, scans):
        original = getattr(owner, name)

        def counted(*arguments):
            rows = original(*arguments)
            counts.update(scans=scans, rows=len(rows))
            return rows

        monkeypatch.setattr(owner, name, counted)

    count_rows(MemoryStore, "scan", 1)
    count_rows(Rows, "_with_changes", 0)
    return counts


def history(days, users, times=1):
    """`users` gives the users of each day, by its age."""
    return [
        c for age in range(days) for user in users(age) for c in clicks(times, user, time_ms=NOON - age * DAY)
    ]


async def test_9000_bans_over_900_open_days_cost_their_sum_and_not_their_product(make_world, work):
    world = make_world(partitions=2)
    world.feed(history(900, lambda age: [f"u{age * 10}", f"u{age * 10}x"]))
    world.driver.settle()
    work.clear()
    commands = world.command_many([f"u{number}" for number in range(9000)], "ban", LONG_AGO)
    world.driver.settle()
    assert work["scans"] < 9000 and work["rows"] < 30_000
    done = await outcomes(world.driver, commands)
    assert sum(row["taken_back"] for row in done) == sum(row["seen"] for row in done) == 900
    assert sum((await world.valid()).values()) == 900


async def test_a_retraction_takes_few_rounds_however_large_the_day(make_world, small_pages):
    world = make_world(partitions=1)
    world.feed(history(1, lambda age: [f"u{number}" for number in range(5000)]))
    world.driver.settle()
    small_pages(2)
    world.command_many(["u4999"], "ban")
    for _ in range(10):
        world.driver.step()
    assert dict(world.rows("day_totals"))[TODAY]["invalid"] == 1


async def test_a_long_retraction_takes_many_rounds_and_other_work_goes_on_meanwhile(make_world, small_pages):
    world = make_world(partitions=1, ban_threshold=3)
    world.feed(history(20, lambda age: [f"a{number}" for number in range(10)]))
    world.driver.settle()
    small_pages(30)
    commands = world.command_many([f"u{number}" for number in range(400)], "ban")
    world.feed(clicks(2, "v"))
    for _ in range(5):
        world.driver.step()
    assert await progress(world.driver, commands) == (True, False)
    assert dict(world.rows("day_totals"))[TODAY]["gross"] == 12
    await world.check()


async def test_a_few_bans_read_blocks_and_no_row_for_each_user(make_world, work):
    world = make_world(partitions=1)
    world.feed(history(3, lambda age: [f"u{number}" for number in range(3000)]))
    world.driver.settle()
    work.clear()
    world.command_many(["u1", "u2000", "u999"], "ban", LONG_AGO)
    world.driver.settle()
    assert work["rows"] < 1000
    assert set((await world.valid()).values()) == {2997}


async def test_a_command_stores_many_final_days_in_a_small_row(make_world, monkeypatch):
    world = make_world(partitions=1)
    world.feed(history(200, lambda age: ["a"] if age % 7 else []))
    world.wait(5 * DAY)
    final_days = sorted(world.recount.final)
    assert (await world.command("u", "ban", final_days[3])())["final_days"] == final_days[3:]
    assert len(orjson.dumps(world.rows("commands"))) < 500

    monkeypatch.setattr("adflow.jobs.clicks.api.operators._MAX_FINAL_DAYS", 100)
    commands = world.command_many(["v", "w"], "ban", LONG_AGO)
    world.driver.settle()
    for done in await outcomes(world.driver, commands):
        assert (done["final_days"], done["more_final_days"]) == (final_days[-50:], len(final_days) - 50)


def bot_clicks():
    return [click for ad in range(BOT_ADS) for click in clicks(2, "bot", str(ad))]


async def test_a_bot_on_14000_ads_is_linear_live_and_under_a_new_threshold(make_world, work):
    world = make_world(partitions=1, ban_threshold=1)
    world.feed(bot_clicks())
    for threshold, valid in ((1, 0), (2, 2 * BOT_ADS), (0, 0)):
        world.restart(ban_threshold=threshold)
        work.clear()
        assert await world.valid() == {TODAY: valid}
        assert work["scans"] < 500 and work["rows"] < 30 * BOT_ADS


@pytest.mark.parametrize("retract", [True, False])
async def test_a_bot_on_14000_ads_is_linear_in_a_report_which_spares_the_all_zero_id(work, retract):
    settings = Settings(_env_file=None, ban_threshold=1)
    lines = [",".join(map(str, click)).encode() for click in bot_clicks() + clicks(3, ZERO_ID)]
    chunk = Layout(CLICK, settings).parse("file", None, range(len(lines)), lines, NOON)
    report = await report_clicks([chunk], settings, NOON, retract=retract)
    assert [row["user"] for row in report["blacklist"]] == ["bot"]
    assert report["ledger"]["valid"] == 3 + (not retract)
    assert work["scans"] < 500 and work["rows"] < 30 * BOT_ADS


@pytest.mark.parametrize("threshold", [1, 2], ids=["every row", "watched rows"])
async def test_what_if_does_not_read_every_day_for_every_user(make_world, work, threshold):
    world = make_world(partitions=1, ban_threshold=4)
    world.feed(history(300, lambda age: [f"u{age}-{number}" for number in range(5)], times=3))
    world.driver.settle()
    work.clear()
    answer = (await what_if(world.driver, threshold=threshold))["what_if"]
    assert work["scans"] < 6 * 300
    assert answer["changes"]["banned"] == 1500
    assert {row["valid_after"] for row in answer["days"]} == {0}
