"""Filtering, summing and paging the answers, and how many rows they read."""

import random
from collections import Counter
from itertools import combinations

import pytest

from adflow.engine.channel import CLOSE_THROUGH
from adflow.engine.state.store import MemoryStore
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks import metrics
from adflow.jobs.clicks.api.bans import blacklist, near_limit
from adflow.jobs.clicks.api.counts import counts
from adflow.jobs.clicks.api.days import ledger, top_ads
from adflow.jobs.clicks.api.shared import ROUTES
from adflow.jobs.clicks.api.trend import trend
from adflow.jobs.clicks.api.what_if import what_if
from adflow.jobs.clicks.api.why import why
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
    {"area": ["华北"]},
    {"area": ["北京"]},
    {"province": ["a"]},
    {"ad": ["1"]},
    {"area": ["华北"], "province": ["天津"], "ad": ["007"]},
    {"from": "2020-08-14", "to": "2020/8/14", "area": ["华北"]},
    {"ad": ["1", "007", "1"]},
    {"area": ["华北", "华东"], "ad": ["1", "007"], "day": ["2020-08-15", "2020-08-13"]},
    {"province": ["天津", "a"]},
]


def route(query):
    """The query as it is served: it checks its parameters first."""
    [found] = [each for each in ROUTES if each.query is query]
    return lambda cluster, **given: found.answer(cluster, given)


@pytest.fixture
def rows_read(monkeypatch):
    """Counts the rows that are read from any store."""
    read = Counter()
    for method in (MemoryStore.scan, MemoryStore.get_many):

        def counting(*arguments, method=method):
            rows = method(*arguments)
            read["rows"] += len(rows)
            return rows

        monkeypatch.setattr(MemoryStore, method.__name__, counting)
    return read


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
            row |= {"area": AREAS.get(row["province"], row["province"]), "from": row["day"]}
            if all(row[name] in values for name, values in only.items() if name != "to"):
                group = tuple(row[name] for name in columns)
                gross[group] += key_gross
                valid[group] += key_valid
        assert gross or only == {"area": ["北京"]}
        for limit in (13, 1000):
            rows = await every_row(
                "counts", route(counts), busy.driver, by=[",".join(by)], limit=limit, **only
            )
            found = [(tuple(row[name] for name in columns), row["gross"], row["valid"]) for row in rows]
            assert found == [(group, gross[group], valid[group]) for group in sorted(gross)]


async def test_a_month_says_which_days_are_final(make_world):
    world = make_world()
    world.feed(clicks(2, time_ms=at("2020-07-31")) + clicks(3, time_ms=at("2020-08-01")))
    world.wait(4 * DAY)
    month = {"from_": "2020-08-01", "to": "2020-08-31"}
    assert not (await counts(world.driver, by=["ad"], **month))["final"], "the month has not ended"

    world.feed(clicks(4, time_ms=at("2020-08-18")))
    world.driver.settle()
    answer = await counts(world.driver, by=["ad"], **month)
    assert [(row["ad"], row["gross"], row["valid"], row["final"]) for row in answer["counts"]] == [
        ("1", 7, 7, False)
    ]
    assert [(d["day"], d["final"]) for d in answer["days"]] == [("2020-08-01", True), ("2020-08-18", False)]
    assert [row["final"] for row in (await counts(world.driver, by=["day", "ad"], **month))["counts"]] == [
        True,
        False,
    ]

    world.wait(14 * DAY)
    assert [day["final"] for day in (await counts(world.driver, **month))["days"]] == [True, True]
    world.wait(73 * DAY)
    answer = await counts(world.driver, by=["province"], **month)
    assert (answer["counts"][0]["valid"], answer["expired"]) == (4, ["2020-08-01"])


async def test_a_range_is_not_final_while_a_day_with_no_clicks_can_still_take_one(make_world):
    world = make_world()
    world.feed(clicks(2, time_ms=at("2020-08-01")) + clicks(3, time_ms=at("2020-08-04")))
    world.wait(4 * DAY)

    async def finality(**asked):
        answer = await counts(world.driver, by=["ad"], **asked)
        assert all(row["final"] == answer["final"] for row in answer["counts"])
        return answer["final"], [(run["first"], run["last"], run["final"]) for run in answer["empty_days"]]

    span = {"from_": "2020-08-01", "to": "2020-08-04"}
    assert await finality(**span) == (False, [("2020-08-02", "2020-08-03", False)])
    assert await finality(day=("2020-08-01", "2020-08-04")) == (True, [])
    assert await finality(day=("2020-08-02",)) == (False, [("2020-08-02", "2020-08-02", False)])
    assert await finality(to="2020-08-01") == (False, [("2000-01-01", "2020-07-31", False)])
    assert await finality() == (False, [])

    world.driver.send(CLOSE_THROUGH, 0, ["clicks"], "2020-08-02")
    world.wait(MINUTE)
    half_closed = [("2020-08-02", "2020-08-02", True), ("2020-08-03", "2020-08-03", False)]
    assert await finality(**span) == (False, half_closed)
    assert await finality(to="2020-08-01") == (True, [("2000-01-01", "2020-07-31", True)])

    world.feed(clicks(1, time_ms=at("2020-08-02")) + clicks(1, time_ms=at("2020-08-03")))
    world.wait(4 * DAY)
    assert await finality(**span) == (True, half_closed[:1])
    assert (await counts(world.driver, by=["ad"], **span))["counts"][0]["valid"] == 2 + 1 + 3


@pytest.mark.parametrize("query", [counts, top_ads])
async def test_a_day_that_expires_while_it_is_read_is_refused(make_world, monkeypatch, query):
    world = make_world()
    world.feed(clicks(2))
    world.driver.settle()
    gather = world.driver.gather

    async def expire_after_the_first(*arguments):
        parts = await gather(*arguments)
        world.wait(100 * DAY)
        return parts

    monkeypatch.setattr(world.driver, "gather", expire_after_the_first)
    with pytest.raises(UnavailableError, match="2020-08-15 expired"):
        await query(world.driver)


async def test_the_trend_of_an_expired_day_says_that_it_is_gone(make_world):
    world = make_world()
    world.feed(clicks(2))
    world.driver.settle()
    world.wait(100 * DAY)
    for asked in ({"day": "2020-08-15"}, {"end": "2020-08-15T12:00"}):
        answer = await trend(world.driver, **asked)
        assert (answer["trend"]["ads"], answer["expired"]) == ({}, ["2020-08-15"])


@pytest.mark.parametrize(
    ("only", "by", "keep"),
    [
        ({"area": ["华北", "华东"]}, "area", lambda day, region, ads: region in ("华北", "华东")),
        ({"area": ["华北"]}, "area", lambda day, region, ads: region == "华北"),
        ({"province": ["天津", "a"]}, "province", lambda day, region, ads: region in ("a", "天津")),
        (
            {"area": ["华北"], "by": "province"},
            "province",
            lambda day, region, ads: AREAS.get(region, region) == "华北",
        ),
        ({"day": ["2020-08-15", "2020-08-13"]}, "area", lambda day, region, ads: day != "2020-08-14"),
        ({"ad": ["1", "007"]}, "area", lambda day, region, ads: {"1", "007"} & set(dict(ads))),
    ],
)
async def test_top_ads_keep_what_matches_any_value_of_a_filter(busy, only, by, keep):
    rows = await every_row("top", route(top_ads), busy.driver, limit=2, **only)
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
        ({"day": "2020-08-14", "ad": ["2"]}, "2020-08-14T00:05"),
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
        (counts, {"day": ["15/08/2020"]}, "day"),
        (counts, {"day": ["2020-08-15"], "to": "2020-08-16"}, "day"),
        (counts, {"from": "2020-08-16", "to": "2020-08-15"}, "from"),
        (counts, {"by": ["users"]}, "by"),
        (counts, {"limit": "0"}, "limit"),
        (counts, {"limit": "10001"}, "limit"),
        (counts, {"cursor": "北"}, "cursor"),
        (counts, {"ad": ["1", "a\tb"]}, "ad"),
        (top_ads, {"province": ["a"], "by": "area"}, "by"),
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
        await route(answer)(busy.driver, **query)


async def test_the_trend_of_several_ads_gives_each(busy):
    whole = busy.recount.trend(NOON)
    wanted = sorted(whole)[:2]
    assert len(whole) > 2
    pages = await every_page(route(trend), busy.driver, ad=wanted, limit=1)
    assert [page["trend"]["ads"] for page in pages] == [{ad: whole[ad]} for ad in wanted]


@pytest.fixture(scope="module")
def many_ads(tmp_path_factory):
    """4,000 ads in 400 provinces, each clicked in two hours."""
    provinces = [f"p{number}" for number in range(400)]
    world = World(tmp_path_factory.mktemp("ads"), partitions=1)
    times = (NOON, NOON - 30 * MINUTE)
    world.feed(
        [(time_ms, provinces[n // 10], "c", f"u{n}", str(n)) for n in range(4000) for time_ms in times]
    )
    world.driver.settle()
    return world


@pytest.mark.parametrize(
    ("query", "asked", "stored_rows"),
    [
        (trend, {}, 8000),
        (trend, {"day": "2020-08-15"}, 8000),
        (counts, {}, 4000),
        (counts, {"by": ["province"]}, 4000),
        (counts, {"by": ["day", "province"]}, 4000),
        (counts, {"by": ["ad"]}, 4000),
        (counts, {"by": ["day", "ad", "province"]}, 4000),
    ],
)
async def test_ten_times_the_pages_do_not_cost_ten_times_the_rows(
    many_ads, rows_read, query, asked, stored_rows
):
    rows = 400 if asked.get("by", [""])[-1] == "province" and "ad" not in asked["by"] else 4000
    costs = []
    for pages in (4, 40):
        rows_read.clear()
        assert len(await every_page(query, many_ads.driver, limit=rows // pages, **asked)) == pages
        costs.append(rows_read["rows"])
    assert stored_rows <= costs[1] < 3 * costs[0]


@pytest.mark.parametrize("by", ["province", "hour", "publisher"])
async def test_counts_of_some_ads_do_not_read_the_other_ads_rows(many_ads, rows_read, by):
    ads = tuple(sorted(map(str, range(120))))
    rows = (await counts(many_ads.driver, by=[by], ad=ads))["counts"]
    assert sum(row["gross"] for row in rows) == 2 * len(ads)
    # By hour an ad is looked up twice in each of 24 hours. The day has 4,000 ads.
    assert rows_read["rows"] < len(ads) * (48 if by == "hour" else 0) + 2000


async def test_an_expired_day_that_cannot_answer_is_not_read(make_world, rows_read):
    world = make_world(partitions=1)
    world.feed([(NOON, "a", "b", f"u{n}", str(n)) for n in range(500)])
    world.wait(100 * DAY)
    rows_read.clear()
    assert (await counts(world.driver, by=["city"]))["expired"] == ["2020-08-15"]
    assert rows_read["rows"] < 100


def test_a_long_blacklist_is_counted_once_a_minute(make_world, monkeypatch, rows_read):
    monkeypatch.setattr(metrics, "_MANY_ROWS", 1)
    read = metrics._sum_of(metrics._banned_users)
    world = make_world(partitions=1)

    def scrape_after_banning(user, wait_ms):
        world.command(user, "ban")
        world.wait(wait_ms)
        rows_read.clear()
        return read(world.driver.view(0)), rows_read["rows"]

    scrapes = [scrape_after_banning(*each) for each in [("a", 1), ("b", 1), ("c", 1), ("d", MINUTE)]]
    assert scrapes == [(1, 1), (2, 2), (2, 0), (4, 4)]


async def test_no_everyday_answer_reads_more_rows_as_users_grow(make_world, rows_read):
    questions = [(answer, {}) for answer in (ledger, top_ads, trend, counts, blacklist, near_limit)]
    questions += [(why, {"user": "bot"}), (counts, {"by": ["ad"]})]
    questions += [(what_if, {"threshold": threshold}) for threshold in (50, 1000)]
    world = make_world()
    world.feed(clicks(300, "bot") + clicks(70, "near"))

    async def costs(users):
        world.feed([(NOON - n % 2 * HOUR, "北京", "北京", f"u{n}", str(n % 7)) for n in range(users)])
        world.driver.settle()
        sizes = []
        for answer, query in questions:
            rows_read.clear()
            await answer(world.driver, **query)
            sizes.append(rows_read["rows"])
        return sizes

    few = await costs(50)
    assert all(few)
    # A further block costs a row or two.
    assert await costs(5000) == pytest.approx(few, abs=8)
