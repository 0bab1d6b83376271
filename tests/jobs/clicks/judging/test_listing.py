"""Single clicks, and counts by publisher and reason, equal the recount under any filter and page size."""

import json
import random
from collections import Counter
from itertools import count

import pytest

from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks.api import clicks as clicks_module
from adflow.jobs.clicks.api.clicks import single_clicks
from adflow.jobs.clicks.api.counts import counts
from tests.jobs.clicks.judging.generate import hot_clicks, random_clicks, random_rules
from tests.jobs.clicks.world import DAY, HOUR, NOON, every_page, every_row

FILTERS = [
    {},
    {"user": ("u1", "u3")},
    {"ad": ("1", "广告")},
    {"publisher": ("p", "媒体")},
    {"publisher": ("unknown",), "ad": ("10",)},
    {"ip": ("10.0.0.9", "2001:db8::1")},
    {"reason": ("blacklist", "r0")},
    {"rule": ("r0",), "day": ("2020-08-15",)},
    {"invalid": True, "user": ("u1",), "ad": ("1",)},
]


def filled_world(make_world, rng, **settings):
    world = make_world(partitions=rng.choice([1, 3]), **settings)
    world.apply(random_rules(rng, ["2020-08-14", "2020-08-15"]))
    world.feed(
        random_clicks(rng, 120, NOON - DAY, NOON) + hot_clicks(rng, 50, NOON - HOUR, HOUR, user="u1", ad="1")
    )
    world.command("u3", "ban")
    world.wait(0)
    return world


def recounted(world, only):
    for click, names, reason in world.recount.marks():
        values = {"publisher": "unknown"} | click | {"reason": reason}
        tests = {name: values.get(name) in wanted for name, wanted in only.items() if name != "invalid"}
        tests["rule"] = "rule" not in only or set(names) & set(only["rule"])
        if all(tests.values()) and (reason or "invalid" not in only):
            yield click | {"valid": not reason, "reason": reason, "marked_by": names}


def bag(clicks):
    return Counter(
        json.dumps({k: v for k, v in click.items() if v is not None}, sort_keys=True) for click in clicks
    )


@pytest.mark.parametrize("seed", range(4))
async def test_every_click_is_listed_once_with_its_verdict(make_world, monkeypatch, seed):
    rng = random.Random(seed)
    world = filled_world(make_world, rng)
    monkeypatch.setattr(clicks_module, "_STEP_ROWS", rng.choice([1, 5]))
    if seed % 2:
        ticks = count(NOON, 3000)
        monkeypatch.setattr(world.driver, "now_ms", lambda: next(ticks))
    for only in FILTERS:
        limit = rng.choice([3, 16, 1000])
        pages = await every_page(single_clicks, world.driver, limit=limit, **only)
        assert max(len(page["clicks"]) for page in pages) <= limit
        assert bag(click for page in pages for click in page["clicks"]) == bag(recounted(world, only)), only


async def test_clicks_that_arrive_between_pages_hide_and_repeat_no_other(make_world):
    world = make_world()
    clicks = [(NOON + number, "a", "b", "u", "1", {}) for number in range(60)]
    world.feed(clicks[:15])
    times, cursor = [], None
    for click in [*clicks[15:], *[None] * 60]:
        world.wait(0)
        page = await single_clicks(world.driver, limit=1, cursor=cursor)
        times += [click["time_ms"] for click in page["clicks"]]
        if not (cursor := page["next"]):
            break
        world.feed([click] if click else [])
    assert times == [click[0] for click in clicks]


async def test_a_closing_day_is_refused_and_a_final_one_is_named_as_gone(make_world, small_pages):
    small_pages(10)
    world = filled_world(make_world, random.Random(1))
    cursor = (await single_clicks(world.driver, limit=1))["next"]
    stored = len(world.rows("user_ads"))
    world.driver._now_ms += 4 * DAY
    while len(world.rows("user_ads")) == stored:
        world.driver.step()
    with pytest.raises(UnavailableError, match="is closing"):
        await single_clicks(world.driver)
    world.wait(0)
    answer = await single_clicks(world.driver)
    assert (answer["clicks"], answer["detail_gone"]) == ([], ["2020-08-14", "2020-08-15"])
    assert "ADFLOW_KEEP_CLICKS" in answer["note"]
    with pytest.raises(UserError, match="has closed"):
        await single_clicks(world.driver, cursor=cursor)


async def test_a_closing_day_writes_each_click_once_through_restarts(make_world, small_pages):
    small_pages(10)
    world = filled_world(make_world, random.Random(2), keep_clicks=True)
    world.driver._now_ms += 4 * DAY
    while world.rows("user_ads"):
        world.driver.step()
        world.restart()
    written = [
        value for topic, _, records in world.outputs for _, value in records if topic == "adflow-clicks"
    ]
    assert bag(map(json.loads, written)) == bag(recounted(world, {}))


@pytest.mark.parametrize("seed", range(2))
async def test_counts_by_publisher_and_reason_outlast_the_single_clicks(make_world, seed):
    rng = random.Random(seed)
    world = filled_world(make_world, rng)
    world.wait(3 * DAY + HOUR * 13 * seed)
    groupings = [
        "reason",
        "publisher",
        "day,ad,publisher,reason",
        "ad,reason",
        "day,publisher",
        "ad,publisher",
    ]
    for by, only in (
        (by.split(","), only) for by in groupings for only in (FILTERS[i] for i in (0, 2, 4, 6))
    ):
        expected = Counter()
        for click in recounted(world, only):
            group = tuple(({"publisher": "unknown"} | click)[name] for name in by)
            expected[group, "valid" if click["valid"] else "invalid"] += 1
        by_key = await every_row("counts", counts, world.driver, by=by, limit=rng.choice([1, 7]), **only)
        ranked = (await counts(world.driver, by=by, sort="-invalid", **only))["counts"]
        for rows in (by_key, ranked):
            found = [
                ((tuple(map(row.get, by)), part), row[part]) for row in rows for part in ("valid", "invalid")
            ]
            assert sorted(filter(lambda pair: pair[1], found), key=str) == sorted(expected.items(), key=str)
    shares = (await counts(world.driver, by=["publisher"], sort="-invalid_share"))["counts"]
    assert [row["invalid_share"] for row in shares] == sorted(
        (round(row["invalid"] / row["gross"], 6) for row in shares), reverse=True
    )
    with pytest.raises(UserError, match="not by hour or place"):
        await counts(world.driver, by=["reason", "province"])
