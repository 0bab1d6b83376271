"""The keyword rules on the driver."""

from contextlib import contextmanager
from random import Random

import pytest

from adflow.engine.access.forget import remains_part
from adflow.engine.channel import Channel
from adflow.engine.driver import Driver
from adflow.engine.rejects import INTAKE
from adflow.engine.state.table import shard_of
from adflow.engine.topology import Topology
from adflow.formats.records import Layout
from adflow.jobs.searches import searchers
from adflow.jobs.searches.agents import BLOCKS, KEYWORD_USERS, SEARCH, SEARCHERS, SHORTLIST, keywords
from adflow.jobs.searches.agents import build as search_job
from adflow.settings import Settings
from tests.jobs.searches.workload import as_recount, recount, searches
from tests.moving.drivers import migrate, repartition

DAY_MS = 86_400_000
START_MS = 1_597_449_600_000  # 2020-08-15 UTC
NOW_MS = START_MS + 10 * DAY_MS


def topology(**values):
    settings = Settings(**values)
    return Topology(settings, [search_job(settings)])


@contextmanager
def running(lines=(), **settings):
    with Driver(topology(**settings), NOW_MS) as driver:
        feed(driver, lines)
        driver.settle()
        yield driver


def feed(driver, lines, partition=0):
    values = [line.encode() for line in lines]
    layout = Layout(SEARCH, driver.settings)
    driver.feed("filter_cities", layout.parse("t", partition, range(len(values)), values, driver.now_ms()))


def searched(keyword, users, day="2020-08-15", city="北京"):
    return [f"{day}\t{keyword}\t{user}\t{city}" for user in users]


def reasons(driver):
    return driver.view(0).rows(INTAKE).get("filter_cities")["reasons"]


def stored(driver, table):
    return sum(len(list(driver.view(shard).rows(table).scan())) for shard in driver.shards)


@pytest.mark.parametrize("seed", range(20))
async def test_order_batches_partitions_and_restarts_change_nothing(seed):
    random = Random(seed)
    rules = {"timezone": random.choice(["UTC", "Asia/Shanghai"]), "top_n": random.choice([1, 3, 100])}
    cities = random.choice([(), ("北京", "天津", "南京")])
    lines = list(
        searches(seed, 3000, START_MS, users=random.choice([3, 40]), keywords=random.choice([5, 400]))
    )
    expected = recount(lines, cities=cities, **rules)
    shards = random.randint(1, 5)
    with running(partitions=shards, search_cities=cities, **rules) as driver:
        while lines:
            size = random.choice([1, 30, 700])
            feed(driver, lines[:size], random.randrange(7))
            del lines[:size]
            driver.step(only=random.sample(range(shards), random.randint(1, shards)))
            if random.random() < 0.2:
                driver.restart()
        driver.settle()
        assert as_recount(await keywords(driver)) == expected


async def test_users_are_remembered_across_a_restart():
    with running(searched("火锅", range(5))) as driver:
        driver.restart()
        feed(driver, searched("火锅", range(6)))
        driver.settle()
        assert as_recount(await keywords(driver)) == [("2020-08-15", [("火锅", 6)])]


async def test_pairs_that_share_a_hash_are_told_apart(monkeypatch):
    hashes = searchers._hashes
    monkeypatch.setattr(searchers, "_hashes", lambda pairs: hashes(pairs) & (3 << 40))
    monkeypatch.setattr(searchers, "_BLOCKS_AT_ONCE", 3)
    lines = list(searches(1, 1500, START_MS, days=2, users=60, keywords=20))
    with running(partitions=2, top_n=100) as driver:
        for turn, start in enumerate(range(0, len(lines), 100)):
            feed(driver, lines[start : start + 100])
            driver.settle()
            if turn % 5 == 2:
                repartition(driver, turn % 3 + 1)
        assert as_recount(await keywords(driver)) == recount(lines, top_n=100)


async def test_a_day_that_was_idle_holds_no_index_and_still_knows_its_users():
    with running(searched("火锅", range(50)), partitions=1) as driver:
        driver.advance(3_600_000)
        feed(driver, searched("火锅", [1], "2020-08-16"))
        driver.settle()
        assert list(driver.shards[0].memory["find_searchers", "indexes"]) == ["2020-08-16"]
        feed(driver, searched("火锅", range(51)))
        driver.settle()
        assert as_recount(await keywords(driver))[0] == ("2020-08-15", [("火锅", 51)])


def test_the_table_shows_a_row_for_each_day_user_and_keyword(monkeypatch):
    monkeypatch.setattr("adflow.engine.state.blocks._SCAN_LINES", 7)
    days, users, words = ("2020-08-15", "2020-08-16"), [str(user) for user in range(20)], ("a", "a b", "1")
    keys = sorted([day, user, word] for day in days for user in users for word in words)
    with running([f"{day}\t{word}\t{user}\t" for day, user, word in keys[::-1] * 2], partitions=1) as driver:

        def shown(*prefix, after=""):
            return [key.split("\t") for key, _ in driver.view(0).inspect(SEARCHERS, prefix, after)]

        for parts in range(4):
            prefix = ["2020-08-16", "1", "a"][:parts]
            assert shown(*prefix) == [key for key in keys if key[:parts] == prefix]
        assert shown(after="\t".join(keys[25])) == keys[26:]


async def test_forgetting_a_user_names_the_open_days_that_keep_their_searches():
    lines = searched("a", ["7"]) + searched("7", ["77"], "2020-08-16") + searched("a", ["7"], "2020-08-17")
    with running(lines, partitions=1) as driver:

        async def named_days():
            remnants = await driver.ask(0, remains_part, "7")
            return [day for each in remnants if each["job"] == "searches" for day in each["open_days"]]

        assert await named_days() == ["2020-08-15", "2020-08-17"]
        driver.advance(3 * DAY_MS)
        assert await named_days() == []


@pytest.mark.parametrize("format_", [1, 2])
async def test_the_users_that_an_earlier_format_stored_do_not_count_again(format_, monkeypatch):
    monkeypatch.setattr("adflow.engine.state.migrations.ROUND_ROWS", 40)
    days = ("2020-08-15", "2020-08-16")
    with running(partitions=2) as driver:
        for day in days:
            driver.shards[shard_of("火锅", 2)].rows(KEYWORD_USERS).put(f"{day}\t火锅", 100)
            for user in map(str, range(100)):
                driver.shards[shard_of(user, 2)].rows(SEARCHERS).put(f"{day}\t{user}\t火锅", 1)
        migrate(driver, format_)
        feed(driver, [line for day in days for line in searched("火锅", range(103), day)])
        driver.settle()
        assert as_recount(await keywords(driver)) == [(day, [("火锅", 103)]) for day in days]
        assert stored(driver, SEARCHERS) == 0


async def test_searches_that_an_earlier_release_sent_are_counted():
    with running(searched("火锅", [1]), partitions=1) as driver:
        driver.send(Channel("find_searchers", "searches"), 0, [["1", "火锅"], ["2", "火锅"]], "2020-08-15")
        driver.settle()
        assert as_recount(await keywords(driver)) == [("2020-08-15", [("火锅", 2)])]


async def test_the_city_must_equal_the_city_field():
    lines = (
        searched("北京烤鸭", [1], city="上海")
        + searched("a", [1], city="北京市")
        + searched("b", [1], city="")
    )
    with running([*lines, *searched("火锅", [1])], search_cities="北京,天津") as driver:
        assert as_recount(await keywords(driver)) == [("2020-08-15", [("火锅", 1)])]
        assert reasons(driver) == {}
    with running(lines) as driver:
        assert (await keywords(driver))["days"][0]["total"] == 3


async def test_separators_in_keywords_and_users_are_kept_apart():
    lines = searched("c", ["a_b"]) + searched("b_c", ["a"]) + searched("x|y=z,w", ["007", "7"])
    with running(lines) as driver:
        assert as_recount(await keywords(driver)) == [("2020-08-15", [("x|y=z,w", 2), ("b_c", 1), ("c", 1)])]


async def test_days_are_listed_by_their_top_keywords_users_then_by_date():
    lines = [line for word in "abcdefg" for line in searched(word, [1], "2020-08-15")]
    lines += searched("a", range(4), "2020-08-17") + searched("a", range(3), "2020-08-14")
    with running(lines) as driver:
        days = [(day["day"], day["total"]) for day in (await keywords(driver))["days"]]
        assert days == [("2020-08-17", 4), ("2020-08-14", 3), ("2020-08-15", 3)]
        assert as_recount(await keywords(driver, day=("2020-08-17",))) == [("2020-08-17", [("a", 4)])]
        assert await keywords(driver, day=("2020-08-16",)) == {"days": [], "expired": []}


async def test_a_search_without_time_keyword_or_user_is_a_reject():
    lines = [
        "\ta\t1\t北京",
        "2020-08-15\t\t1\t北京",
        "2020-08-15\ta\t\t北京",
        "2020-08-15\ta\t1\t北京\tandroid\t1.0",
    ]
    with running(lines) as driver:
        assert reasons(driver) == {"missing_field": 3}
        assert as_recount(await keywords(driver)) == [("2020-08-15", [("a", 1)])]


async def test_a_new_top_size_ranks_the_open_days_again():
    lines = list(searches(1, 500, START_MS))
    with running(lines) as driver:
        for top_n in (7, 2):
            driver.restart(topology(top_n=top_n))
            driver.settle()
            assert as_recount(await keywords(driver)) == recount(lines, top_n=top_n)


async def test_a_final_day_keeps_only_its_result_and_then_nothing():
    lines = list(searches(2, 500, START_MS, days=1))
    with running(lines) as driver:
        assert not (await keywords(driver))["days"][0]["final"]
        driver.advance(3 * DAY_MS)
        driver.restart(topology(top_n=1))
        feed(driver, searched("late", range(900)))
        driver.settle()
        answer = await keywords(driver)
        assert (as_recount(answer), answer["days"][0]["final"]) == (recount(lines), True)
        assert reasons(driver) == {"late": 900}
        assert [stored(driver, t) for t in (BLOCKS, KEYWORD_USERS, SHORTLIST)] == [0] * 3
        driver.advance(87 * DAY_MS)
        assert await keywords(driver) == {"days": [], "expired": ["2020-08-15"]}
