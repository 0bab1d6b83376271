"""Ban, unban and allow by example, and the evidence that explains them."""

import pytest

from adflow.errors import UserError
from adflow.jobs.clicks.ban_routes import ROUTES
from adflow.jobs.clicks.queries.why import why
from tests.jobs.clicks.world import DAY, MINUTE, NOON, clicks

YESTERDAY, TODAY, TOMORROW = "2020-08-14", "2020-08-15", "2020-08-16"
[BAN_MANY] = [route for route in ROUTES if (route.method, route.path) == ("POST", "/api/blacklist")]


@pytest.fixture
def world(make_world):
    return make_world(ban_threshold=3)


async def test_a_ban_starts_today_unless_it_names_a_day(world):
    world.feed(clicks(1, time_ms=NOON - DAY) + clicks(2))
    world.command("u", "ban")
    assert await world.valid() == {YESTERDAY: 1, TODAY: 0}
    world.command("u", "ban", YESTERDAY)
    assert await world.valid() == {YESTERDAY: 0, TODAY: 0}


async def test_a_ban_does_not_postpone_an_earlier_offence(world):
    world.feed(clicks(4, time_ms=NOON - DAY))
    assert (await world.command("u", "ban")())["banned_from"] == YESTERDAY


async def test_an_unban_forgives_all_of_today_but_not_tomorrow(world):
    world.feed(clicks(4))
    world.command("u", "unban")
    world.driver.settle()
    world.feed(clicks(4, ad="2") + clicks(4, time_ms=NOON - DAY))
    assert await world.banned() == {}
    world.wait(DAY)
    world.feed(clicks(4, time_ms=NOON + DAY))
    assert await world.banned() == {"u": TOMORROW}
    assert await world.valid() == {YESTERDAY: 4, TODAY: 8, TOMORROW: 0}


@pytest.mark.parametrize(("action", "banned"), [("ban", {"u": TODAY}), ("unban", {})])
async def test_allow_holds_until_the_next_command(world, action, banned):
    world.command("u", "allow")
    world.feed(clicks(4))
    world.wait(DAY)
    assert await world.valid() == {TODAY: 4}
    world.command("u", action)
    assert await world.banned() == banned
    world.wait(DAY)
    world.feed(clicks(4, time_ms=NOON + 2 * DAY))
    assert await world.banned() == (banned or {"u": "2020-08-17"})


@pytest.mark.parametrize("apart", [True, False], ids=["a round each", "one round"])
async def test_ban_unban_ban_is_banned(world, apart):
    world.feed(clicks(2))
    for action in ("ban", "unban", "ban"):
        world.command("u", action, reason=f"to {action}")
        if apart:
            world.driver.settle()
    world.driver.settle()
    world.restart()
    assert await world.banned() == {"u": TODAY}
    assert await world.valid() == {TODAY: 0}
    history = (await why(world.driver, user="u"))["history"]
    assert [(row["reason"], row["banned_from"]) for row in history] == [
        ("to ban", TODAY),
        ("to unban", None),
        ("to ban", TODAY),
    ]


async def test_a_repeat_of_a_command_does_nothing(world):
    for action, id_ in (("ban", "first"), ("unban", "second"), ("ban", "first")):
        world.command("u", action, id_=id_)
    assert await world.banned() == {}


async def test_a_command_names_the_final_days_that_it_could_not_change(world):
    world.feed(clicks(4))
    world.wait(4 * DAY)
    world.feed(clicks(1, time_ms=NOON + 4 * DAY))
    assert (await world.command("u", "unban")())["final_days"] == [TODAY]
    assert await world.valid() == {TODAY: 0, "2020-08-19": 1}


@pytest.mark.parametrize("wait_days", [0, 5], ids=["open", "final"])
async def test_why_gives_the_rule_the_minutes_and_what_was_taken_back(world, wait_days):
    world.feed(clicks(3, ad="7", time_ms=NOON - 2 * MINUTE) + clicks(200, ad="7") + clicks(2, ad="8"))
    world.feed(clicks(1, ad="9", time_ms=NOON - DAY))
    world.wait(wait_days * DAY)
    answer = await why(world.driver, user="u")
    assert answer["rule"].startswith(
        "Banned from 2020-08-15: 203 clicks on ad 7 that day, over the limit of 3."
    )
    [offence] = answer["offences"]
    assert [(row["minute"], row["clicks"]) for row in offence["minutes"]] == [
        ("2020-08-15T11:58:00+00:00", 3),
        ("2020-08-15T12:00:00+00:00", 200),
    ]
    assert offence["final"] == bool(wait_days)
    assert [(row["day"], row["ad"], row["valid"], row["invalid"]) for row in answer["clicks"]] == [
        (TODAY, "7", 0, 203),
        (TODAY, "8", 0, 2),
        (YESTERDAY, "9", 1, 0),
    ]


async def test_why_still_names_the_offence_once_its_day_has_expired(world):
    world.feed(clicks(4, ad="7"))
    world.wait(100 * DAY)
    answer = await why(world.driver, user="u")
    assert answer["banned"] and "on ad 7" in answer["rule"]
    assert [(row["day"], row["clicks"]) for row in answer["offences"]] == [(TODAY, None)]


@pytest.mark.parametrize(
    ("action", "words"),
    [(None, "no day has more than 3"), ("allow", "has allowed"), ("ban", "2020-08-15 by an operator")],
)
async def test_why_explains_a_user_with_no_offence(world, action, words):
    if action:
        await world.command("u", action)()
    assert words in (await why(world.driver, user="u"))["rule"]


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({"reason": " "}, "reason"),
        ({"reason": "x" * 1001}, "reason"),
        ({"action": "delete"}, "action"),
        ({"day": TOMORROW}, "day"),
        ({"day": "2020-02-30"}, "day"),
        ({"action": "unban", "day": TODAY}, "day"),
        ({"action": "allow", "move_earlier": True}, "move_earlier"),
        ({"users": ["a\tb"]}, "users"),
        ({"users": ["u", ""]}, "users"),
        ({"users": ["x" * 256]}, "users"),
    ],
)
async def test_a_bad_command_is_refused_by_name(world, given, name):
    with pytest.raises(UserError, match=f"^{name}: "):
        await BAN_MANY.answer(world.driver, {"users": ["u"], "reason": "r"} | given)
