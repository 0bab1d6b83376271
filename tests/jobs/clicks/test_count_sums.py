"""Counts by hour and by city, and sorted with their totals."""

import random
from collections import Counter
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from adflow.engine.ranking import id_order
from adflow.errors import UserError
from adflow.jobs.clicks.api.counts import counts
from adflow.jobs.clicks.tables import DAY_HOURS, INVALID_HOURS
from tests.jobs.clicks.world import DAY, HOUR, NOON, at, clicks, every_row, random_clicks
from tests.moving.drivers import migrate

FIELDS = ("day", "minute", "ad", "province", "city")


def recounted(world, columns, **only):
    """The rows in the order of their keys. A local hour is named by the first of its minutes."""
    zone, gross, valid = ZoneInfo(world.driver.settings.timezone), Counter(), Counter()

    def hour(minute):
        time, before = (datetime.fromtimestamp(60 * each, zone) for each in (minute, minute - 1))
        return hour(minute - 1) if time.minute and time.utcoffset() == before.utcoffset() else time

    for key, (key_gross, key_valid) in world.recount.counts(*FIELDS).items():
        row = dict(zip(FIELDS, key, strict=True))
        row["hour"] = hour(row["minute"]).timestamp()
        if all(row[name] in values for name, values in only.items()):
            gross[group := tuple(row[name] for name in columns)] += key_gross
            valid[group] += key_valid
    rows = [
        dict(zip(columns, key, strict=True))
        | {"gross": gross[key], "valid": valid[key], "invalid": gross[key] - valid[key], "final": False}
        | ({"name": None} if "ad" in columns else {})
        for key in sorted(gross)
    ]
    for row in rows if "hour" in columns else ():
        row["hour"] = datetime.fromtimestamp(row["hour"], zone).isoformat()
    return rows


@pytest.mark.parametrize(
    ("zone", "noon", "hours"),
    [
        ("Asia/Kathmandu", "2020-08-15T12:00+05:45", 24),
        ("Europe/Berlin", "2020-10-25T12:00+01:00", 25),
        ("Europe/Berlin", "2020-03-29T12:00+02:00", 23),
        ("Australia/Lord_Howe", "2020-04-05T12:00+10:30", 25),
        ("Australia/Lord_Howe", "2020-10-04T12:00+11:00", 24),
        ("America/St_Johns", "2006-10-28T12:00-02:30", 25),
    ],
)
async def test_hours_follow_the_local_clock_and_every_verdict(make_world, zone, noon, hours):
    world = make_world(now_ms=at(noon) + DAY, timezone=zone, ban_threshold=9, partitions=3)
    steady = [(at(noon) + n * HOUR // 4, "a", "b", f"s{n}", "1") for n in range(-56, 56)]
    world.feed(steady + random_clicks(random.Random(2), 300, at(noon) - 14 * HOUR, at(noon) + 14 * HOUR))
    for bot in ("bot", "forgiven"):
        world.feed([(time_ms, "a", "b", bot, "9") for time_ms, *_ in steady])
    world.driver.settle()
    await world.command("forgiven", "unban")()
    assert len((await counts(world.driver, by=["hour"], day=(noon[:10],)))["counts"]) == hours
    for by, only in ((["hour"], {}), (["hour", "ad"], {}), (["hour"], {"ad": ("1", "9")})):
        expected = recounted(world, ["day", *by], **only)
        assert any(row["invalid"] for row in expected)
        assert (
            await every_row("counts", counts, world.driver, brief=True, by=by, limit=57, **only) == expected
        )


async def test_sums_by_city_and_sorted_pages_equal_the_recount(make_world):
    world = make_world(ban_threshold=9, partitions=3)
    world.feed(random_clicks(random.Random(1), 400, NOON - 2 * DAY, NOON, users=30))
    world.driver.settle()
    city = ["province", "city"]
    for columns in (city, ["day", *city], ["ad", *city], ["day", "ad", *city], ["ad"], ["day"], ["province"]):
        by = [name for name in columns if name != "province"] or columns
        for only in ({}, {"province": ("a", "天津")}, {"ad": ("007", "1")}):
            expected = recounted(world, columns, **only)
            assert (
                await every_row("counts", counts, world.driver, brief=True, by=by, limit=40, **only)
                == expected
            )
            expected.sort(key=lambda row: (-row["valid"], [id_order(row[name]) for name in columns]))
            page = await counts(world.driver, brief=True, by=by, sort="-valid", offset=1, limit=5, **only)
            assert (page["counts"], page["total"]) == (expected[1:6], len(expected))
            assert page["totals"] == {name: sum(row[name] for row in expected) for name in page["totals"]}
    ads = [row["ad"] for row in (await counts(world.driver, by=["ad"], sort="-ad"))["counts"]]
    assert ads == ["广告", "ad", "Ad", "10", "9", "7", "007", "2", "1"]
    for bad in ({"sort": "city", "by": ["ad"]}, {"offset": 1}, {"by": ["town"]}):
        with pytest.raises(UserError, match=f"^{next(iter(bad))}: "):
            await counts(world.driver, **bad)


async def test_a_page_that_ends_with_the_empty_key_is_followed_by_the_next(make_world, monkeypatch):
    # No listing waits for its next page, as when another worker is asked for that.
    monkeypatch.setattr("adflow.jobs.clicks.api.counts._paused", {})
    monkeypatch.setattr("adflow.jobs.clicks.api.counts._MOST_PAUSED", 0)
    world = make_world(ban_threshold=2)
    world.feed(clicks(2) + clicks(3, "bot"))
    world.driver.settle()
    first = await counts(world.driver, by=["reason"], limit=1)
    second = await counts(world.driver, by=["reason"], limit=1, cursor=first["next"])
    found = [(row["reason"], row["gross"]) for row in first["counts"] + second["counts"]]
    assert (found, second["next"]) == ([(None, 2), ("blacklist", 3)], None)


async def test_a_listing_goes_on_after_its_days_have_closed(make_world):
    world = make_world()
    world.feed(clicks(1, "a", time_ms=NOON - DAY) + clicks(2, "b", time_ms=NOON - DAY) + clicks(3, "c"))
    world.driver.settle()
    first = await counts(world.driver, by=["day", "user"], limit=1)
    world.wait(4 * DAY)
    second = await counts(world.driver, by=["day", "user"], cursor=first["next"])
    found = [(row["user"], row["gross"], row["final"]) for row in first["counts"] + second["counts"]]
    assert found == [("a", 1, False), ("b", 2, True), ("c", 3, True)]


@pytest.mark.parametrize("age_days", [0, 4])
async def test_a_question_may_need_only_the_columns_that_it_filters_on(make_world, age_days):
    world = make_world()
    world.feed(clicks(2, "ana") + clicks(3, "bo"))
    world.wait(age_days * DAY)
    rows = (await counts(world.driver, by=["user"], user=("ana",), valid=True, brief=True))["counts"]
    assert [(row["user"], row["valid"]) for row in rows] == [("ana", 2)]


async def test_a_day_that_release_1_began_gives_only_its_valid_clicks_by_hour(make_world):
    world = make_world(partitions=2)
    world.feed(clicks(5, "bot") + clicks(2))
    world.command("bot", "ban")
    world.driver.settle()
    for shard in world.driver.shards.values():
        for table in (DAY_HOURS, INVALID_HOURS):
            shard.rows(table).update({key: None for key, _ in shard.rows(table).scan()})
        shard.apply(shard.take_changes())
    migrate(world.driver, from_format=2)

    async def hours():
        world.driver.settle()
        answer = await counts(world.driver, by=["hour"], sort="hour")
        assert (answer["valid_only"], answer["totals"]["invalid"]) == (["2020-08-15"], None)
        return [(row["hour"][8:13], row["gross"], row["valid"], row["invalid"]) for row in answer["counts"]]

    assert await hours() == [("15T12", None, 2, None)]
    await world.command("bot", "unban")()
    world.feed(clicks(1, "v", time_ms=NOON - HOUR) + clicks(1, "v", time_ms=NOON - DAY))
    assert await hours() == [("14T12", 1, 1, 0), ("15T11", None, 1, None), ("15T12", None, 7, None)]
