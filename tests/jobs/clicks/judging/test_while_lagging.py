"""Answers are right at every moment, whichever partitions lag, and commands keep what was decided before."""

import pytest

from adflow.errors import UserError
from adflow.jobs.clicks.api.bill import bill
from adflow.jobs.clicks.api.days import ledger
from adflow.jobs.clicks.api.operators import outcomes, prepare_commands
from adflow.jobs.clicks.api.rules import rules
from adflow.jobs.clicks.wording import describe_many
from tests.jobs.clicks.judging.test_examples import TODAY, YESTERDAY, click, times, where
from tests.jobs.clicks.world import DAY

SHARDS = 4
BY_IP = {"kind": "limit", "by": ["ip"], "over": 2, "per": "day"}


@pytest.mark.parametrize("lagging", range(SHARDS))
@pytest.mark.parametrize("outside_ms", [DAY, -DAY], ids=["later", "earlier"])
async def test_a_bill_never_holds_a_click_from_outside_its_range(make_world, lagging, outside_ms):
    world = make_world(partitions=SHARDS)
    world.feed([click(-DAY, cost="1000")])
    world.driver.settle()
    world.feed([click(outside_ms - DAY, ad=str(ad), cost="7") for ad in range(20)])
    days = (
        {"from_": YESTERDAY, "to": "2020-08-31"}
        if outside_ms < 0
        else {"from_": "2020-08-01", "to": YESTERDAY}
    )
    for round_ in range(16):
        world.driver.step(only=set(range(SHARDS)) - {lagging} if 0 < round_ < 8 else None)
        assert (await bill(world.driver, **days))["total"]["amount"] == "1000.00"
    assert (await bill(world.driver, month="2020-08"))["total"]["amount"] == "1140.00"


@pytest.mark.parametrize("lagging", range(SHARDS))
@pytest.mark.parametrize("first_round", range(8))
async def test_judged_is_true_only_once_the_figures_are_whole(make_world, lagging, first_round):
    world = make_world(partitions=SHARDS)
    world.feed([click(user=f"u{n}", ip="192.0.2.1") for n in range(10)])
    world.driver.settle()
    world.apply({"crowd": BY_IP})
    for round_ in range(30):
        is_lagging = first_round <= round_ < first_round + 10
        world.driver.step(only=set(range(SHARDS)) - {lagging} if is_lagging else None)
        answer = await rules(world.driver)
        if answer["judged"] and answer["version"]:
            assert answer["rules"][0]["marked"] == 10
    assert answer["judged"]


async def test_new_clicks_on_their_way_to_a_rule_leave_judged_true(make_world):
    world = make_world(partitions=SHARDS)
    world.apply({"crowd": BY_IP})
    world.driver.settle()
    for number in range(8):
        world.feed([click(user=f"u{number}", ip=f"192.0.2.{number}")])
        world.driver.step()
        assert (await rules(world.driver))["judged"]


async def test_a_file_that_is_fed_again_with_one_more_field_bills_and_bans_nobody(make_world):
    world = make_world()
    world.restart(click_fields="id=id")
    world.feed([click(n, id=f"c{n}") for n in range(60)])
    await world.check()
    world.restart(click_fields="id=id,ip=ip")
    world.feed([click(n, id=f"c{n}", ip="192.0.2.1") for n in range(60)])
    await world.check()
    books = await ledger(world.driver)
    assert (books["valid"], books["duplicate"], await world.banned()) == (60, 60, {})


async def test_an_allowed_users_later_copy_is_resent(make_world):
    world = make_world()
    world.command("u", "allow")
    world.feed(times(0, 5, id="a"))
    await world.check()
    assert (await rules(world.driver))["rules"][0] == {
        "rule": "resent",
        "mode": "enforce",
        "marked": 1,
        "invalid": 1,
    }


async def test_a_worker_that_no_longer_maps_a_field_of_the_rules_refuses(make_world):
    world = make_world()
    world.apply({"no_agent": where("agent.missing", True)})
    world.feed([click(agent="Mozilla/5.0")])
    await world.check()
    with pytest.raises(UserError, match="the rule no_agent tests agent"):
        world.restart(click_fields="ip=ip")
        world.driver.settle()


async def test_a_second_ban_keeps_the_earlier_day_unless_it_names_one(make_world):
    world = make_world()
    world.feed([click(-DAY), click()])
    await world.command("u", "ban", YESTERDAY)()
    assert (await world.command("u", "ban")())["restored"] == 0
    assert await world.banned() == {"u": YESTERDAY}
    assert (await world.command("u", "ban", TODAY)())["restored"] == 1
    await world.check()


@pytest.mark.parametrize(("action", "banned"), [("ban", {"bot": TODAY}), ("unban", {})])
async def test_a_list_of_users_skips_and_names_the_allowed_ones(make_world, action, banned):
    world = make_world(ban_threshold=2)
    world.feed(times(0, 1, 2, user="tester"))
    await world.command("tester", "allow")()
    users = ["bot", "tester", "unknown"]
    commands = prepare_commands(world.driver, id_="x", users=users, action=action, reason="a list", bulk=True)
    world.send_commands(commands)
    assert await world.banned() == banned
    summary = describe_many(await outcomes(world.driver, commands), action)
    assert "Skipped, as they are allowed: tester." in summary
    assert ("Skipped, as they stand for many people: unknown." in summary) == (action == "ban")
    world.feed([click(3, user="tester", ad="2")])
    assert await world.valid() == {TODAY: 4}
