"""The answers over any table, tried on the click job's."""

import random

import pytest

from adflow.engine.queries.builtin import table_get, table_scan, table_stats
from adflow.engine.queries.parameters import NotFoundError
from adflow.errors import UserError
from tests.jobs.clicks.world import DAY, NOON, World, clicks, every_row, random_clicks


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    made = World(tmp_path_factory.mktemp("tables"), ban_threshold=5)
    made.feed(random_clicks(random.Random(2), 60, NOON - DAY, NOON) + clicks(300, "u1", "7"))
    made.driver.settle()
    return made


@pytest.mark.parametrize("limit", [1, 3, 1000])
async def test_a_scan_gives_each_row_once_with_or_without_a_prefix(world, limit):
    for name in ("user_ads", "ledger", "day_totals", "day_marks"):
        stored = sorted(key.split("\t") for key, _ in world.rows(name))
        for prefix in [stored[-1][:size] for size in range(len(stored[-1]) + 1)]:
            rows = await every_row("rows", table_scan, world.driver, name=name, prefix=prefix, limit=limit)
            assert [list(row["key"].values()) for row in rows] == [
                k for k in stored if k[: len(prefix)] == prefix
            ]


async def test_stats_count_every_row_in_steps(world, small_pages):
    small_pages(4)
    names = world.driver.topology.tables
    stats = [row for name in names for row in (await table_stats(world.driver, name=name))["stats"]]
    assert {row["name"]: row["rows"] for row in stats} == {name: len(world.rows(name)) for name in names}


async def test_get_decodes_the_key_and_the_value(world):
    gross, valid = world.recount.counts("day")["2020-08-15",]
    [row] = (await table_get(world.driver, name="day_totals", key=["2020-08-15"]))["rows"]
    assert row["key"] == {"day": "2020-08-15"}
    assert row["value"] == {"gross": gross, "invalid": gross - valid, "final": False}


@pytest.mark.parametrize(
    ("name", "key", "error", "words"),
    [
        ("nope", ["a"], NotFoundError, "no table 'nope'"),
        ("users", ["nobody"], NotFoundError, "no row for 'nobody'"),
        ("users", ["a", "b"], UserError, "parts of a key of users are user"),
        ("users", ["a\tb"], UserError, "control character"),
    ],
)
async def test_an_unknown_table_or_key_says_so(world, name, key, error, words):
    with pytest.raises(error, match=words):
        await table_get(world.driver, name=name, key=key)
