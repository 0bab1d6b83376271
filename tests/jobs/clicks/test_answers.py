"""Narrowing, summing and paging the answers, and how many rows they read."""

import random
from collections import Counter
from itertools import combinations

import pytest

from adflow.engine.state.memory import MemoryStore
from adflow.errors import UserError
from adflow.jobs.clicks.queries.blacklist import blacklist
from adflow.jobs.clicks.queries.counts import counts
from adflow.jobs.clicks.queries.ledger import ledger
from adflow.jobs.clicks.queries.near_limit import near_limit
from adflow.jobs.clicks.queries.top import top_ads
from adflow.jobs.clicks.queries.trend import trend
from adflow.jobs.clicks.queries.what_if import what_if
from adflow.jobs.clicks.queries.why import why
from tests.jobs.clicks.world import (
    DAY,
    HOUR,
    MINUTE,
    NOON,
    World,
    at,
    clicks,
    every_page,
    every_row,
    random_clicks,
)

AREAS = {"北京": "华北", "天津": "华北", "a": "华东"}
GROUPINGS = [by for size in range(4) for by in combinations(("day", "ad", "province"), size)]
FILTERS = [
    {},
    {"area": "华北"},
    {"area": "北京"},
    {"province": "a"},
    {"ad": "1"},
    {"area": "华北", "province": "天津", "ad": "007"},
    {"from_": "2020-08-14", "to": "2020/8/14", "area": "华北"},
]


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("busy"), areas=AREAS, ban_threshold=9, partitions=3)
    world.feed(random_clicks(random.Random(1), 500, NOON - 2 * DAY, NOON, users=30))
    world.driver.settle()
    return world


@pytest.mark.parametrize("by", GROUPINGS, ids=",".join)
async def test_counts_equal_the_recount_under_any_filter_and_page_size(busy, by):
    columns = by or ("day", "ad", "province", "city")
    for only in FILTERS:
        gross, valid = Counter(), Counter()
        for key, (key_gross, key_valid) in busy.recount.counts().items():
            row = dict(zip(("day", "province", "city", "ad"), key, strict=True))
            row |= {"area": AREAS.get(row["province"], row["province"]), "from_": row["day"]}
            if all(row[name] == value for name, value in only.items() if name != "to"):
                group = tuple(row[name] for name in columns)
                gross[group] += key_gross
                valid[group] += key_valid
        assert gross or only == {"area": "北京"}
        for limit in (2, 7, 1000):
            rows = await every_row("counts", counts, busy.driver, by=",".join(by), limit=limit, **only)
            found = [(tuple(row[name] for name in columns), row["gross"], row["valid"]) for row in rows]
            assert found == [(group, gross[group], valid[group]) for group in sorted(gross)]


async def test_a_month_says_which_days_are_final(make_world):
    world = make_world()
    world.feed(clicks(2, time_ms=at("2020-07-31")) + clicks(3, time_ms=at("2020-08-01")))
    world.wait(4 * DAY)
    month = {"from_": "2020-08-01", "to": "2020-08-31"}
    assert not (await counts(world.driver, by="ad", **month))["final"], "the month has not ended"

    world.feed(clicks(4, time_ms=at("2020-08-18")))
    world.driver.settle()
    answer = await counts(world.driver, by="ad", **month)
    assert answer["counts"] == [{"ad": "1", "gross": 7, "valid": 7, "invalid": 0, "final": False}]
    assert [(d["day"], d["final"]) for d in answer["days"]] == [("2020-08-01", True), ("2020-08-18", False)]
    assert [row["final"] for row in (await counts(world.driver, by="day,ad", **month))["counts"]] == [
        True,
        False,
    ]

    world.wait(14 * DAY)
    assert (await counts(world.driver, by="ad", **month))["counts"][0]["final"]
    world.wait(73 * DAY)
    answer = await counts(world.driver, by="ad", **month)
    assert (answer["counts"][0]["valid"], answer["expired"]) == (4, ["2020-08-01"])


@pytest.mark.parametrize(
    ("only", "by", "keep"),
    [
        ({"area": "华北"}, "area", lambda day, place, ads: place == "华北"),
        ({"province": "a"}, "province", lambda day, place, ads: place == "a"),
        (
            {"area": "华北", "by": "province"},
            "province",
            lambda day, place, ads: AREAS.get(place, place) == "华北",
        ),
        ({"day": "2020-08-14"}, "area", lambda day, place, ads: day == "2020-08-14"),
        ({"ad": "1"}, "area", lambda day, place, ads: "1" in dict(ads)),
    ],
)
async def test_top_ads_narrow(busy, only, by, keep):
    rows = await every_row("top", top_ads, busy.driver, limit=2, **only)
    found = [((row["day"], row[by]), [(e["ad"], e["clicks"]) for e in row["ads"]]) for row in rows]
    assert found
    assert found == sorted((key, ads) for key, ads in busy.recount.top(by).items() if keep(*key, ads))


async def test_the_blacklist_pages_in_both_orders(make_world):
    world = make_world()
    for user in "cadb":
        world.command(user, "ban")
        world.wait(1)
    for order, users in (("user", "abcd"), ("newest", "bdac")):
        rows = await every_row("blacklist", blacklist, world.driver, order=order, limit=1)
        assert [row["user"] for row in rows] == list(users)


async def test_every_page_of_a_live_trend_is_of_the_same_hour(make_world):
    world = make_world()
    world.feed(clicks(1, ad="1") + clicks(2, ad="2"))
    world.driver.settle()
    first = await trend(world.driver, limit=1)
    world.wait(5 * MINUTE)
    second = await trend(world.driver, limit=1, cursor=first["next"])
    assert (second["trend"]["ads"], second["next"]) == ({"2": [0] * 59 + [2]}, None)
    assert list((await trend(world.driver, busiest=1))["trend"]["ads"]) == ["2"]


@pytest.mark.parametrize(
    ("query", "end"),
    [
        ({"day": "2020-08-14"}, "2020-08-14T09:30"),
        ({"day": "2020-08-14", "ad": "2"}, "2020-08-14T00:05"),
        ({"day": "2020-08-13"}, "2020-08-13T23:59"),
    ],
)
async def test_the_trend_of_a_day_ends_at_its_last_valid_click(make_world, query, end):
    world = make_world(timezone="Asia/Kolkata", ban_threshold=3)
    world.feed(clicks(1, ad="1", time_ms=at("2020-08-14T09:30+05:30")) + clicks(1))
    world.feed(clicks(1, ad="2", time_ms=at("2020-08-14T00:05+05:30")))
    world.feed(clicks(4, "bot", time_ms=at("2020-08-14T23:50+05:30")))
    world.driver.settle()
    pages = await every_page(trend, world.driver, limit=1, **query)
    assert {page["trend"]["end"] for page in pages} == {f"{end}:00+05:30"}


@pytest.mark.parametrize(
    ("answer", "query", "name"),
    [
        (counts, {"day": "15/08/2020"}, "day"),
        (counts, {"day": "2020-08-15", "to": "2020-08-16"}, "day"),
        (counts, {"from_": "2020-08-16", "to": "2020-08-15"}, "from"),
        (counts, {"by": "user"}, "by"),
        (counts, {"limit": "0"}, "limit"),
        (counts, {"limit": "10001"}, "limit"),
        (counts, {"cursor": "北"}, "cursor"),
        (counts, {"ad": "a\tb"}, "ad"),
        (top_ads, {"province": "a", "by": "area"}, "by"),
        (trend, {"end": "soon"}, "end"),
        (trend, {"end": "9999-12-31"}, "end"),
        (trend, {"day": "9999-12-31"}, "day"),
        (trend, {"day": "2020-08-15", "end": "2020-08-15"}, "day"),
        (what_if, {"threshold": "-1"}, "threshold"),
        (why, {"user": "\ud800"}, "user"),
    ],
)
async def test_a_bad_parameter_is_named(busy, answer, query, name):
    with pytest.raises(UserError, match=f"^{name}: "):
        await answer(busy.driver, **query)


async def test_no_everyday_answer_reads_more_rows_as_users_grow(make_world, monkeypatch):
    read = Counter()
    for method in (MemoryStore.scan, MemoryStore.get_many):

        def counting(*arguments, method=method):
            rows = method(*arguments)
            read["rows"] += len(rows)
            return rows

        monkeypatch.setattr(MemoryStore, method.__name__, counting)
    questions = [(answer, {}) for answer in (ledger, top_ads, trend, counts, blacklist, near_limit)]
    questions += [(why, {"user": "bot"}), (counts, {"by": "ad"})]
    questions += [(what_if, {"threshold": threshold}) for threshold in (50, 1000)]
    world = make_world()
    world.feed(clicks(300, "bot") + clicks(70, "near"))

    async def rows_read(users):
        world.feed([(NOON - n % 2 * HOUR, "北京", "北京", f"u{n}", str(n % 7)) for n in range(users)])
        world.driver.settle()
        sizes = []
        for answer, query in questions:
            read.clear()
            await answer(world.driver, **query)
            sizes.append(read["rows"])
        return sizes

    few = await rows_read(50)
    assert all(few)
    assert await rows_read(5000) == few
