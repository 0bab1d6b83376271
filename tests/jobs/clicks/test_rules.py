"""The click rules by example, each with its value written out."""

import random
import time

import orjson
import pytest

from adflow.jobs.clicks.api.counts import counts
from adflow.jobs.clicks.api.days import days, ledger
from adflow.jobs.clicks.api.trend import trend
from tests.jobs.clicks.world import DAY, HOUR, MINUTE, NOON, at, clicks

YESTERDAY, TODAY = "2020-08-14", "2020-08-15"


def rejects_of(world):
    world.driver.settle()
    return [orjson.loads(value) for output in world.outputs for _, value in output.records]


async def counted(world):
    world.driver.settle()
    rows = (await counts(world.driver))["counts"]
    return {(row["province"], row["city"], row["ad"]): row["valid"] for row in rows}


@pytest.mark.parametrize(
    ("rows", "banned", "valid"),
    [
        pytest.param(clicks(100), {}, {TODAY: 100}, id="100 is allowed"),
        pytest.param(clicks(101), {"u": TODAY}, {TODAY: 0}, id="101 is not"),
        pytest.param(clicks(60) + clicks(60, ad="2"), {}, {TODAY: 120}, id="two ads"),
        pytest.param(clicks(60) + clicks(60, user="v"), {}, {TODAY: 120}, id="two users"),
        pytest.param(
            clicks(60, time_ms=at("2020-08-15") - 1) + clicks(60, time_ms=at("2020-08-15")),
            {},
            {YESTERDAY: 60, TODAY: 60},
            id="across midnight",
        ),
        pytest.param(clicks(60) + clicks(41, province="上海"), {"u": TODAY}, {TODAY: 0}, id="two provinces"),
        pytest.param(
            clicks(101) + clicks(5, ad="2") + clicks(3, time_ms=NOON - DAY) + clicks(2, user="v"),
            {"u": TODAY},
            {YESTERDAY: 3, TODAY: 2},
            id="other ads go, earlier days stand",
        ),
        pytest.param(
            clicks(101) + clicks(101, time_ms=NOON - DAY),
            {"u": YESTERDAY},
            {YESTERDAY: 0, TODAY: 0},
            id="the earliest offence counts",
        ),
        pytest.param(
            clicks(5) + clicks(101, time_ms=NOON - DAY),
            {"u": YESTERDAY},
            {YESTERDAY: 0, TODAY: 0},
            id="later days go",
        ),
        pytest.param(clicks(60, "007") + clicks(60, "7"), {}, {TODAY: 120}, id="007 is not 7"),
        pytest.param(clicks(60, ad="Ad") + clicks(60, ad="ad"), {}, {TODAY: 120}, id="Ad is not ad"),
        pytest.param(clicks(60, "a_b", "c") + clicks(60, "a", "b_c"), {}, {TODAY: 120}, id="separators"),
        pytest.param(clicks(101, "a") + clicks(1, "a b"), {"a": TODAY}, {TODAY: 1}, id="an id's prefix"),
    ],
)
async def test_who_is_banned_and_what_stays_valid(make_world, rows, banned, valid):
    world = make_world()
    for start in range(0, len(rows), 50):
        world.feed(rows[start : start + 50])
        world.driver.settle()
    assert await world.banned() == banned
    assert await world.valid() == valid


async def test_a_ban_takes_clicks_back_from_the_counts_the_ranking_and_the_trend(make_world):
    world = make_world(top_n=1)
    world.feed(clicks(100, "bot", "7") + clicks(2, "v", "8") + clicks(4, "bot", "9", province="上海"))
    assert await world.top() == {(TODAY, "北京"): [("7", 100)], (TODAY, "上海"): [("9", 4)]}

    world.feed(clicks(1, "bot", "7"))
    assert await world.top() == {(TODAY, "北京"): [("8", 2)]}
    rows = (await counts(world.driver))["counts"]
    assert [(r["ad"], r["gross"], r["valid"], r["invalid"]) for r in rows] == [
        ("7", 101, 0, 101),
        ("8", 2, 2, 0),
        ("9", 4, 0, 4),
    ]
    assert (await trend(world.driver))["trend"]["ads"] == {"8": [0] * 59 + [2]}
    assert await ledger(world.driver) == {
        "read": 107,
        "valid": 2,
        "invalid": 105,
        "rejected": 0,
        "skipped": 0,
        "duplicate": 0,
        "removed": 0,
        "in_flight": 0,
    }


async def test_days_follow_the_zone_and_not_the_host(make_world, monkeypatch, request):
    request.addfinalizer(time.tzset)
    with monkeypatch.context() as host:
        host.setenv("TZ", "America/Los_Angeles")
        time.tzset()
        world = make_world(timezone="Asia/Shanghai")
        world.feed(clicks(1, time_ms=1597420799999) + clicks(2, time_ms=1597420800000))
        assert await world.valid() == {YESTERDAY: 1, TODAY: 2}


@pytest.mark.parametrize("seed", range(20))
async def test_ties_never_flicker(make_world, seed):
    rng = random.Random(seed)
    rows = [row for ad in ("2", "4", "9", "10") for row in clicks(7, ad=ad)]
    rng.shuffle(rows)
    world = make_world(partitions=rng.randint(1, 4))
    for start in range(0, len(rows), 7):
        world.feed(rows[start : start + 7])
        world.driver.step()
    assert await world.top() == {(TODAY, "北京"): [("2", 7), ("4", 7), ("9", 7)]}


async def test_numbers_rank_by_value_and_ahead_of_other_ids(make_world):
    order = ["9", "10", "100", "-1", "1a", "B", "a", "٣", "广告"]
    world = make_world(top_n=20)
    world.feed([row for ad in reversed(order) for row in clicks(1, ad=ad)] + clicks(2, ad="z"))
    assert [ad for ad, _ in (await world.top())[TODAY, "北京"]] == ["z", *order]


async def test_an_area_adds_its_provinces_and_an_unmapped_province_is_its_own_area(make_world):
    world = make_world(areas={"北京": "华北", "天津": "华北"}, top_n=1)
    world.feed(clicks(3, ad="1") + clicks(3, ad="2", province="天津") + clicks(1, ad="4", province="上海"))
    world.feed([row for place in ("北京", "天津", "华北") for row in clicks(2, ad="3", province=place)])
    assert await world.top() == {(TODAY, "华北"): [("3", 6)], (TODAY, "上海"): [("4", 1)]}
    assert (await world.top("province"))[TODAY, "北京"] == [("1", 3)]


async def test_every_spelling_of_a_click_counts_alike(make_world):
    world = make_world()
    world.feed_values(
        [
            f"{NOON},p,c,u,7",
            f"{NOON // 1000} p c u 7",
            "2020-08-15 9:30\tp\tc\tu\t7\tignored",
            "2020/08/15 09:30:38; p ; c ; u ; 7 ",
            '{"timestamp": "2020-08-15T17:30+08:00", "province": "p", "city": "c", "userid": 1, "advid": 7}',
            f"{NOON},,,u,7",
            f'{{"time": {NOON}, "user": "u", "ad": "a|b=c,d"}}',
        ]
    )
    assert await counted(world) == {
        ("p", "c", "7"): 5,
        ("unknown", "unknown", "7"): 1,
        ("unknown", "unknown", "a|b=c,d"): 1,
    }


async def test_poison_records_are_rejects_with_their_offsets(make_world):
    world = make_world()
    good = f"{NOON},北京,北京,u,1"
    bad = [None, f"{NOON},北京", good.encode("gbk"), "soon,p,c,u,1", "x" * 900_000]
    world.feed_values([good] * 5 + bad + [good] * 5)
    rejects = rejects_of(world)
    assert [reject["offset"] for reject in rejects] == [5, 6, 7, 8, 9]
    assert rejects[2]["base64"] and rejects[4]["truncated"] and len(rejects[4]["value"]) == 65_536
    assert await ledger(world.driver) == {
        "read": 15,
        "valid": 10,
        "invalid": 0,
        "rejected": 5,
        "skipped": 0,
        "duplicate": 0,
        "removed": 0,
        "in_flight": 0,
    }


async def test_one_wild_time_is_a_reject_and_expires_nothing(make_world):
    world = make_world()
    world.feed(clicks(1, time_ms=NOON - DAY))
    world.feed_values([f"{time_ms},p,c,u,1" for time_ms in (NOON + 365 * DAY, NOON + HOUR + 1, 946684799)])
    world.feed(clicks(9) + clicks(1, time_ms=NOON + HOUR))
    assert await world.valid() == {YESTERDAY: 1, TODAY: 10}
    assert not any(day["final"] for day in (await days(world.driver))["days"])
    assert len(rejects_of(world)) == 3


async def test_a_late_click_counts_until_its_day_is_final(make_world):
    late = clicks(1, time_ms=at("2020-08-14T23:59"))
    world = make_world(now_ms=at("2020-08-14T23:59"))
    world.feed(late)
    world.wait(11 * MINUTE)
    world.feed(late)
    world.wait(3 * DAY - 10 * MINUTE - 1)
    world.feed(late)
    assert await world.valid() == {YESTERDAY: 3}

    world.wait(1)
    world.feed(late)
    assert [reject["reason"] for reject in rejects_of(world)] == ["late"]
    assert [(day["valid"], day["final"]) for day in (await days(world.driver))["days"]] == [(3, True)]
    assert world.rows("user_ads") == []


async def test_old_history_stays_open_from_when_it_is_first_seen(make_world):
    world = make_world()
    world.feed(clicks(60, time_ms=at("2017-11-07")))
    world.wait(3 * DAY - 1)
    world.feed(clicks(41, time_ms=at("2017-11-07")))
    assert await world.banned() == {"u": "2017-11-07"}


async def test_an_expired_day_stays_gone_and_its_ban_stays(make_world):
    world = make_world(history_days=7)
    world.feed(clicks(101) + clicks(1, "v"))
    world.wait(8 * DAY)
    world.restart()
    world.feed(clicks(1, "v"))
    assert await world.valid() == {}
    assert await world.banned() == {"u": TODAY}
    assert [reject["reason"] for reject in rejects_of(world)] == ["late"]
    assert not any(world.rows(name) for name in ("counts", "trend", "top_ads", "evidence"))


async def test_the_trend_is_60_whole_minutes_and_slides_with_no_traffic(make_world):
    world = make_world(now_ms=NOON + 30_000)
    first = NOON - 59 * MINUTE
    world.feed(clicks(9, time_ms=first - 1) + clicks(1, time_ms=first) + clicks(3, time_ms=NOON + 59_999))
    world.driver.settle()
    assert (await trend(world.driver))["trend"]["ads"] == {"1": [1] + [0] * 58 + [3]}
    world.wait(59 * MINUTE)
    assert (await trend(world.driver))["trend"]["ads"] == {"1": [3] + [0] * 59}
    world.wait(MINUTE)
    assert (await trend(world.driver))["trend"]["ads"] == {}
    assert (await trend(world.driver, end="2020-08-15 11:01"))["trend"]["ads"] == {"1": [0] * 58 + [9, 1]}


async def test_a_new_threshold_judges_the_open_days_only(make_world):
    world = make_world(keep_days=0.25)
    world.feed(clicks(60, "old") + clicks(101, "bot"))
    world.wait(DAY)
    world.feed(clicks(60, "new", time_ms=NOON + DAY))
    world.restart(ban_threshold=50)
    assert await world.banned() == {"bot": TODAY, "new": "2020-08-16"}
    world.restart(ban_threshold=200)
    assert await world.banned() == {"bot": TODAY}
    assert await world.valid() == {TODAY: 60, "2020-08-16": 60}


async def test_a_new_area_map_ranks_the_open_days_only(make_world):
    world = make_world(keep_days=0.25)
    world.feed(clicks(1))
    world.wait(DAY)
    world.feed(clicks(2, time_ms=NOON + DAY))
    world.driver.settle()
    world.restart(areas={"北京": "华北"})
    assert await world.top() == {(TODAY, "北京"): [("1", 1)], ("2020-08-16", "华北"): [("1", 2)]}


@pytest.mark.parametrize("size", [2, 4])
async def test_a_new_top_size_applies_though_no_partition_has_that_many_ads(make_world, size):
    world = make_world()
    world.feed([row for ad in "1245" for row in clicks(1, ad=ad)])
    world.driver.settle()
    world.restart(top_n=size)
    assert [ad for ad, _ in (await world.top())[TODAY, "北京"]] == list("1245")[:size]
