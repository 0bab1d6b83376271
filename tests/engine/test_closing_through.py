"""An operator closes every day through a given one."""

import random

import pytest

from adflow.engine.channel import CLOSE_THROUGH
from adflow.engine.queries.builtin import closed_through
from adflow.jobs.clicks.api.days import days, ledger
from tests.jobs.clicks.world import DAY, NOON, World, clicks, random_clicks
from tests.support import until


def close(world, day):
    world.driver.send(CLOSE_THROUGH, 0, ["clicks"], day)


async def finals(world):
    return {row["day"]: row["final"] for row in (await days(world.driver))["days"]}


async def test_days_with_and_without_clicks_become_final(tmp_path):
    world = World(tmp_path, partitions=3)
    world.feed(clicks(2, time_ms=NOON - 5 * DAY) + clicks(1, time_ms=NOON - DAY))
    close(world, "2020-08-13")
    world.driver.step()
    assert await closed_through(world.driver, "clicks") == ""
    world.driver.settle()
    assert await closed_through(world.driver, "clicks") == "2020-08-13"
    assert await finals(world) == {"2020-08-10": True, "2020-08-14": False}

    world.restart()
    close(world, "2020-08-13")
    close(world, "2020-08-01")
    for partition in range(3):
        world.feed(
            [row for back in (400, 5, 3, 2, 1) for row in clicks(1, time_ms=NOON - back * DAY)], partition
        )
    world.driver.settle()
    assert await closed_through(world.driver, "clicks") == "2020-08-13"
    assert await finals(world) == {"2020-08-10": True, "2020-08-14": False}
    assert {"valid": 6, "rejected": 12, "in_flight": 0}.items() <= (await ledger(world.driver)).items()


@pytest.mark.parametrize("seed", range(15))
async def test_no_number_changes_once_its_day_is_called_final(tmp_path, seed):
    rng = random.Random(seed)
    world = World(tmp_path, partitions=3, ban_threshold=3)
    world.driver.settle()
    frozen = None
    for step in range(150):
        world.feed(random_clicks(rng, 1, NOON - 40 * DAY, NOON)[:5], rng.randrange(3))
        if step == 10:
            close(world, "2020-08-10")
        world.driver.step(only=rng.sample(range(3), rng.randint(1, 2)))
        if frozen is None and await closed_through(world.driver, "clicks"):
            frozen = (await days(world.driver, to="2020-08-10"))["days"]
    world.driver.settle()
    assert frozen
    assert all(row["final"] for row in frozen)
    assert (await days(world.driver, to="2020-08-10"))["days"] == frozen
    assert (await ledger(world.driver))["in_flight"] == 0


def test_the_command_asks_first_and_counts_what_is_in_kafka(make_app):
    app = make_app(redis_url=None, mysql_url=None)
    worker = app.worker()
    app.send("click", ["2020-08-10 09:00,p,c,u,1"] * 3)
    assert app.run("days", "close", "--through", "2020-08-31", stdin="n\n", check=False).returncode == 1
    assert "is not over" in app.run("days", "close", "--through", "2999-01-01", "-y", check=False).stderr
    assert worker.get("/api/tables/closed_through")["rows"] == []

    app.send("click", ["2020-08-12 09:00,p,c,u,1"])
    done = app.run("days", "close", "--through", "2020-08-31", stdin="y\n")
    assert "Every day through 2020-08-31 is final for: clicks, searches" in done.stdout
    app.send("click", ["2020-08-11 09:00,p,c,u,1", "2020-09-01 09:00,p,c,u,1"])
    expected = {"read": 6, "valid": 5, "rejected": 1}
    until(lambda: expected.items() <= worker.get("/api/ledger")["ledger"].items())
    answer = worker.get("/api/counts", by="ad", to="2020-08-31", **{"from": "2020-08-01"})
    assert [(row["valid"], row["final"]) for row in answer["counts"]] == [(4, True)]
