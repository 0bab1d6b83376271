"""Ban, unban and allow by example, and the evidence that explains them."""

import pytest

from adflow.errors import UserError
from adflow.jobs.clicks.api.bans import near_limit
from adflow.jobs.clicks.api.operators import outcomes, prepare_commands
from adflow.jobs.clicks.api.shared import ROUTES
from adflow.jobs.clicks.api.what_if import what_if
from adflow.jobs.clicks.api.why import why
from adflow.jobs.clicks.wording import describe_one
from tests.jobs.clicks.world import DAY, MINUTE, NOON, ZERO_ID, clicks
from tests.moving.drivers import migrate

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


async def figures(world, user="u"):
    world.driver.settle()
    return [(row["taken_back"], row["restored"]) for row in (await why(world.driver, user=user))["history"]]


async def test_a_ban_that_replaces_an_earlier_one_says_what_it_restored(world):
    world.feed(clicks(1, time_ms=NOON - DAY) + clicks(2))
    assert "Clicks taken back: 3. Clicks restored: 0." in describe_one(
        await world.command("u", "ban", YESTERDAY)()
    )
    assert describe_one(await world.command("u", "ban", TODAY)()) == [
        f"u is banned from {TODAY}.",
        f"This replaces the ban from {YESTERDAY}, so the clicks before {TODAY} are valid again.",
        "Clicks taken back: 0. Clicks restored: 1.",
    ]


async def test_commands_and_an_offence_that_overlap_each_count_their_own_clicks(world, small_pages):
    small_pages(3)
    world.feed(
        clicks(1, time_ms=NOON - 2 * DAY) + clicks(2, time_ms=NOON - DAY) + clicks(3) + clicks(3, ad="2")
    )
    world.driver.settle()
    world.feed(clicks(1))
    for day in (YESTERDAY, "2020-08-13", "2020-08-13"):
        world.command("u", "ban", day)
        world.driver.step()
        assert world.rows("retractions")
    assert await figures(world) == [(2, 0), (1, 0), (0, 0)]
    assert all(row["seen"] for row in (await why(world.driver, user="u"))["history"])
    await world.check()


async def test_a_long_retraction_gives_its_figures_so_far_and_an_unban_restores_just_those(
    world, small_pages
):
    world.feed([click for ad in range(100) for click in clicks(1, ad=str(ad))])
    world.driver.settle()
    small_pages(60)
    commands = world.command_many(["u"], "ban")
    world.driver.step()
    [so_far] = await outcomes(world.driver, commands)
    assert not so_far["settled"] and 0 < so_far["taken_back"] < 100
    assert "under way" in describe_one(so_far)[-1]
    world.restart()
    world.command("u", "unban")
    assert await figures(world) == [(so_far["taken_back"], 0), (0, so_far["taken_back"])]
    assert world.rows("unsettled_commands") == []


@pytest.mark.parametrize("action", ["ban", "unban", "allow"])
async def test_a_command_says_when_the_id_was_never_seen(world, action):
    world.feed(clicks(1, "007", time_ms=NOON - DAY))
    for user, seen in (("007", True), ("7", False), ("00", False), ("7", False)):
        done = await world.command(user, action)()
        assert done["seen"] is seen
        assert ("never seen" in describe_one(done)[-1]) is not seen


async def test_move_earlier_never_moves_a_ban_later(world):
    for user, day in (("early", "2020-08-13"), ("late", TODAY)):
        world.command(user, "ban", day)
    users = ["early", "late", "new"]
    world.send_commands(
        prepare_commands(
            world.driver, id_="1", users=users, action="ban", reason="r", day=YESTERDAY, move_earlier=True
        )
    )
    assert await world.banned() == {"early": "2020-08-13", "late": YESTERDAY, "new": YESTERDAY}


def row_of_release_1(id_, action, number, banned_from=None):
    command = {"id": id_, "user": "u", "action": action, "reason": "r", "time_ms": NOON, "day": banned_from}
    return command | {"number": number, "ignored": False, "banned_from": banned_from, "final_days": []}


async def test_release_1s_commands_name_mysql_and_its_retraction_ends_without_figures(world):
    world.feed(clicks(2) + clicks(1, ad="2"))
    world.driver.settle()
    first_day, inserted = "1999-12-31", "black_list 1 2020-08-15 12:00:00"
    rows = [row_of_release_1("a", "allow", 1), row_of_release_1(inserted, "ban", 2, first_day)]
    world.store("commands", "u", {f"u\t{row['id']}": row for row in rows})
    world.store("users", "u", {"u": {"manual_day": first_day, "commands": 2, "banned_from": first_day}})
    world.store("retractions", "u", {"u": f"{YESTERDAY}\tu\t1"})
    migrate(world.driver, from_format=2)
    assert await world.valid() == {TODAY: 0}
    answer = await why(world.driver, user="u")
    assert answer["rule"].startswith("Banned on all open days by a row inserted into MySQL's black_list.")
    assert [row["source"] for row in answer["history"]] == ["operator", "mysql"]
    assert describe_one(await world.command("u", "ban", id_=inserted)()) == ["u is banned on all open days."]
    world.command("u", "unban")
    assert await figures(world) == [(None, None), (None, None), (0, 3)]


@pytest.mark.parametrize("wait_days", [5, 100], ids=["final", "expired"])
async def test_answers_say_that_a_final_days_detail_is_gone(world, wait_days):
    world.feed(clicks(3))
    world.driver.settle()
    assert (await near_limit(world.driver, day=(TODAY,)))["note"] is None
    world.wait(wait_days * DAY)
    for answer in (
        await why(world.driver, user="u"),
        await near_limit(world.driver, day=(TODAY,)),
        await near_limit(world.driver),
        (await what_if(world.driver, threshold=1))["what_if"],
    ):
        assert answer["detail_gone"] == [TODAY]
        assert "detail of final days is gone" in answer["note"] and TODAY in answer["note"]
    assert (await near_limit(world.driver, day=(YESTERDAY,)))["detail_gone"] == []


async def test_cut_lists_say_how_much_is_left_out(world):
    world.feed([click for user in "abcde" for click in clicks(3, user)])
    world.driver.settle()
    assert (await near_limit(world.driver, limit=2))["more"] == 3
    assert (await what_if(world.driver, threshold=2, limit=1))["what_if"]["more_users"] == 4


async def test_only_an_operator_bans_the_all_zero_id(world):
    world.feed(clicks(3, ZERO_ID) + clicks(9, ZERO_ID, ad="2") + clicks(4, "0"))
    assert await world.banned() == {"0": TODAY}
    assert await world.valid() == {TODAY: 12}
    assert (await near_limit(world.driver))["near_limit"] == []
    assert (await what_if(world.driver, threshold=0))["what_if"]["users"] == []
    assert "many people" in (await why(world.driver, user=ZERO_ID))["rule"]
    assert (await world.command(ZERO_ID, "ban")())["taken_back"] == 12


async def test_release_1s_ban_of_the_all_zero_id_is_lifted(world, monkeypatch):
    with monkeypatch.context() as release_1:
        release_1.setattr("adflow.jobs.clicks.click.SHARED_ID", "^$")
        for module in ("verdict", "blacklist", "passes"):
            release_1.setattr(f"adflow.jobs.clicks.{module}.is_shared", lambda _: False)
        world.feed(clicks(4, ZERO_ID))
        world.wait(4 * DAY)
        world.feed(clicks(5, ZERO_ID, time_ms=NOON + 4 * DAY))
        assert await world.valid() == {TODAY: 0, "2020-08-19": 0}
    migrate(world.driver, from_format=2)
    assert await world.banned() == {}
    assert await world.valid() == {TODAY: 0, "2020-08-19": 5}
