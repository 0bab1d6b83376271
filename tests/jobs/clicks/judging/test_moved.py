"""The audit counts just the clicks whose verdict a change has turned, with their price."""

import random
from collections import Counter
from decimal import Decimal

import pytest

from adflow.jobs.clicks.api.why import preview, why
from adflow.jobs.clicks.changes import moved
from adflow.jobs.clicks.rules.versions import version_key
from adflow.jobs.clicks.wording import describe_one
from tests.jobs.clicks.judging.generate import USERS
from tests.jobs.clicks.judging.test_examples import click
from tests.jobs.clicks.judging.test_properties import change_rules, random_world, recent_clicks, recent_days  # noqa: F401
from tests.jobs.clicks.test_properties import stumble
from tests.jobs.clicks.world import DAY, MINUTE, user_named

CPC = {"1": Decimal("0.3"), "10": Decimal("7.000001")}


@pytest.fixture
def ads(tmp_path):
    (path := tmp_path / "ads.csv").write_text(
        "ad,cpc\n" + "".join(f"{ad},{cpc}\n" for ad, cpc in CPC.items())
    )
    return path


def turned(before, after):
    """The verdicts are in the same order."""
    figures = Counter(dict.fromkeys(["taken_back", "restored", "taken_back_amount", "restored_amount"], 0))
    for old, new in zip(before, after, strict=True):
        if old["valid"] != new["valid"]:
            name = "restored" if new["valid"] else "taken_back"
            figures[name] += 1
            figures[f"{name}_amount"] += Decimal(old.get("cost") or CPC.get(old["ad"], 0))
    return dict(figures)


def moved_by_version(world):
    sums = Counter()
    for shard in world.driver.shards:
        sums.update(moved(world.driver.view(shard), version_key(world.recount.version)))
    return {name: Decimal(n) / 10**6 if name.endswith("amount") else n for name, n in sums.items()}


@pytest.mark.parametrize("seed", range(10))
async def test_versions_and_commands_tell_what_they_moved(random_world, ads, seed):  # noqa: F811
    rng = random.Random(seed)
    world = random_world(rng, ads=ads)
    world.feed(recent_clicks(rng, world, 120))
    world.driver.settle()
    for _ in range(5):
        before, version = world.recount.verdicts(), world.recount.version
        change_rules(rng, world)
        for _ in range(rng.randrange(12)):
            stumble(rng, world)
        world.driver.settle()
        if world.recount.version > version:
            assert moved_by_version(world) == turned(before, world.recount.verdicts())
        before, user = world.recount.verdicts(), user_named(rng.randrange(USERS))
        action = rng.choice(["ban", "unban", "allow"])
        [promised] = [
            row for row in (await preview(world.driver, user=user))["preview"] if row["action"] == action
        ]
        outcome = await world.command(user, action)()
        right = turned(before, after := world.recount.verdicts())
        for figures in (promised, outcome):
            assert {name: Decimal(figures[name]) for name in right} == right
        marked = [
            each for each in after if each["user"] == user and each["reason"] not in (None, "blacklist")
        ]
        assert promised["still_marked"] == len(marked)


@pytest.mark.parametrize(
    ("rule", "edit"),
    [
        ({"kind": "repeat", "by": ["user"], "within": "10s"}, {"within": "11s"}),
        ({"kind": "repeat", "by": ["ip"], "within": "10s"}, {"within": "11s"}),
        ({"kind": "limit", "by": ["user"], "over": 3, "per": "1m", "void": "ban"}, {"over": 4}),
    ],
    ids=["by user", "by ip", "banning"],
)
async def test_an_edit_that_moves_no_click_says_so(make_world, ads, rule, edit):
    world = make_world(ads=ads)
    world.feed([click(n, ip="10.0.0.1") for n in range(9)] + [click(10 * MINUTE)])
    world.driver.settle()
    world.apply({"x": rule})
    world.driver.settle()
    assert moved_by_version(world)["taken_back"] in (8, 10)
    world.apply({"x": rule | edit})
    await world.check()
    assert not any(moved_by_version(world).values())


@pytest.mark.parametrize("is_final", [False, True], ids=["open", "final"])
async def test_a_ban_by_a_rule_has_its_minutes_and_its_count(make_world, is_final):
    world = make_world()
    limit = {"kind": "limit", "by": ["user", "ad"], "distinct": "ip", "over": 2, "per": "1h", "void": "ban"}
    world.apply({"hopper": limit | {"unless.publisher.in": ["own"]}})
    world.feed([click(n * 25_000, ip=f"10.0.0.{n % 4}") for n in range(6)])
    world.feed(
        [click(ip="10.0.0.9", publisher="own"), click(ad="2", ip="10.0.0.9"), click(-1, ip="10.0.0.9")]
    )
    world.wait(5 * DAY * is_final)
    [offence] = (await why(world.driver, user="u"))["rule_offences"]
    assert (offence["final"], offence["clicks"], offence["counted"]) == (is_final, 6, 4)
    assert [(minute["minute"][11:16], minute["clicks"]) for minute in offence["minutes"]] == [
        ("12:00", 3),
        ("12:01", 2),
        ("12:02", 1),
    ]


async def test_an_unban_says_beforehand_that_marks_stay_and_afterwards_what_it_cost(make_world, ads):
    world = make_world(ads=ads)
    world.apply({"burst": {"kind": "limit", "by": ["user"], "over": 2, "per": "1m", "void": "ban"}})
    world.feed([click(n) for n in range(3)] + [click(5 * MINUTE)])
    world.driver.settle()
    notes = {row["action"]: row["note"] for row in (await preview(world.driver, user="u"))["preview"]}
    assert notes["unban"].startswith("Marks stay") and " 3 " in notes["unban"] and notes["allow"] is None
    assert "Clicks taken back: 0. Clicks restored: 1, for 0.30." in describe_one(
        await world.command("u", "unban")()
    )
