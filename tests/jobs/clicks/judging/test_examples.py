"""What each kind of rule means, with the verdicts written out. The recount must agree with them too."""

import pytest

from adflow.jobs.clicks.api.days import ledger
from tests.jobs.clicks.world import DAY, HOUR, MINUTE, NOON, ZERO_ID, at

TODAY, YESTERDAY = "2020-08-15", "2020-08-14"
MATCH = {"kind": "match", "where.ad.in": ["1"]}
REPEAT = {"kind": "repeat", "by": ["user", "ad"], "within": "10s"}
LIMIT = {"kind": "limit", "by": ["user"], "over": 2, "per": "1m"}
BAN = LIMIT | {"void": "ban"}
SHADOW = {"mode": "shadow"}


def click(after_ms=0, user="u", ad="1", province="p", city="c", **further):
    return NOON + after_ms, province, city, user, ad, further


def times(*offsets_ms, **fields):
    return [click(offset_ms, **fields) for offset_ms in offsets_ms]


def each(field, *values, **fields):
    """A click with each value, a millisecond apart."""
    return [click(number, **fields | {field: value}) for number, value in enumerate(values)]


def where(test, argument, **more):
    return {"kind": "match", f"where.{test}": argument} | more


async def reasons(world):
    """The first letter of each click's reason, or a dot for a valid one, from the earliest click on."""
    await world.check()
    return "".join((verdict["reason"] or ".")[0] for verdict in world.verdicts())


# By what it shows: a rule, clicks from the earliest on, and an x for each one that the rule marks.
MARKS = {
    "in": (where("publisher.in", ["a", "b"]), each("publisher", "a", "A", "b", None), "x.x."),
    "an ip is compared by value": (
        where("ip.in", ["::ffff:1.2.3.4", "2001:DB8:0::1"]),
        each("ip", "1.2.3.4", "::FFFF:102:304", "2001:db8::1", "1.2.3.5"),
        "xxx.",
    ),
    "ranges include both ends": (
        where("ip.in_ranges", ["1.2.3.0/24"]),
        each("ip", "1.2.2.255", "1.2.3.0", "::ffff:1.2.3.255", "1.2.4.0", "::102:300"),
        ".xx..",
    ),
    "an ip that is no address is empty": (where("ip.missing", True), each("ip", "1.2.3", None, "::1"), "xx."),
    "a pattern is found anywhere": (where("agent.matches", "b+c"), each("agent", "abbcd", "ac", "BC"), "x.."),
    "an agent is cut": (where("agent.matches", "b"), each("agent", "a" * 999 + "b", "a" * 1000 + "b"), "x."),
    "known bots": (
        where("agent.known_bot", True),
        each("agent", "Googlebot/2.1", "Mozilla/5.0", None),
        "x..",
    ),
    "an empty field passes no other test": (where("agent.known_bot", False), each("agent", "a", None), "x."),
    "not even an empty match": (where("x_a.matches", "a*"), each("x_a", "b", None), "x."),
    "an unknown place is missing": (where("city.missing", True), each("city", "unknown", "c"), "x."),
    "and is no value for by": (REPEAT | {"by": ["city"]}, times(0, 1, city="unknown"), ".."),
    "nor for distinct": (LIMIT | {"distinct": "province"}, each("province", "a", "b", "unknown"), "..."),
    "nor for a pattern": (where("city.matches", "known"), each("city", "unknown", "well known"), ".x"),
    "but can be listed": (where("city.in", ["unknown"]), each("city", "unknown", "c"), "x."),
    "as an empty publisher can": (where("publisher.in", ["unknown"]), each("publisher", None, "a"), "x."),
    "every test of where": (
        where("ad.in", ["1"], **{"where.user.in": ["u"]}),
        [click(0), click(1, ad="2"), click(2, user="v")],
        "x..",
    ),
    "no test of unless": (
        MATCH | {"unless.user.in": ["v"], "unless.x_a.in": ["a"]},
        [click(0), click(1, user="v"), click(2, x_a="a")],
        "x..",
    ),
    "from and to are inclusive": (
        MATCH | {"from": "2020-08-13", "to": YESTERDAY},
        times(-60 * HOUR - 1, -60 * HOUR, -12 * HOUR - 1, -12 * HOUR),
        ".xx.",
    ),
    "at most within": (REPEAT, times(0, 10_000, 20_001), ".x."),
    "a marked click is an earlier one too": (REPEAT, times(0, 8000, 16_000, 24_000), ".xxx"),
    "of equal clicks one is first": (REPEAT, times(0, 0, 0), ".xx"),
    "a repeat needs the same values": (REPEAT, [click(0), click(1, ad="2"), click(2, user="v")], "..."),
    "a repeat sees only its day": (REPEAT, times(-12 * HOUR - 1, -12 * HOUR), ".."),
    "an unseen click is no earlier one": (
        REPEAT | {"unless.x_a.in": ["a"]},
        each("x_a", "a", "b", "c"),
        "..x",
    ),
    "a key needs a value": (REPEAT | {"by": ["ip"]}, each("ip", None, None, "::1", "::1"), "...x"),
    "a subnet is a /24 or a /64": (
        REPEAT | {"by": ["subnet"]},
        each("ip", "1.2.3.4", "1.2.3.200", "1.2.4.4", "1:2:3:4::1", "1:2:3:4:5::", "1:2:3:5::1"),
        ".x..x.",
    ),
    "a limit may be reached": (LIMIT, times(0, 1), ".."),
    "a window is void as a whole": (LIMIT, times(-1, 0, 1, 59_999, MINUTE), ".xxx."),
    "windows are fixed": (LIMIT, times(-2, -1, 0, 1), "...."),
    "a day is a window": (LIMIT | {"per": "day"}, times(-12 * HOUR - 1, -12 * HOUR, -HOUR, 0), ".xxx"),
    "excess": (LIMIT | {"void": "excess"}, times(0, 1, 1, 2, MINUTE), "..xx."),
    "few distinct values": (LIMIT | {"distinct": "ad"}, each("ad", "1", "2", "1", "2"), "...."),
    "many distinct values": (LIMIT | {"distinct": "x_a"}, each("x_a", "a", "b", None, "c", "a"), "xx.xx"),
    "the all-zero id is no key": (REPEAT, times(0, 1, user=ZERO_ID), ".."),
    "nor a distinct user": (
        LIMIT | {"by": ["ad"], "distinct": "user"},
        each("user", "a", "b", ZERO_ID),
        "...",
    ),
    "it is missing": (where("user.missing", True), each("user", ZERO_ID, "0" * 32, "0"), "xx."),
    "other keys see its clicks": (REPEAT | {"by": ["ad"]}, times(0, 1, user=ZERO_ID), ".x"),
}


@pytest.mark.parametrize("case", MARKS)
async def test_what_a_rule_marks(make_world, case):
    rule, rows, expected = MARKS[case]
    world = make_world(partitions=2)
    world.apply({"x": rule})
    for row in reversed(rows):
        world.feed([row])
        world.driver.settle()
    assert await reasons(world) == expected


async def test_in_one_millisecond_each_field_in_turn_decides_which_click_is_earlier(make_world):
    fields = ["user", "ad", "province", "city", "id", "ip", "agent", "publisher", "cost", "x_a", "x_b"]
    lesser = dict.fromkeys(fields, "10") | {"ip": "::ffff:10.0.0.10"}
    greater = dict.fromkeys(fields, "9") | {"ip": "10.0.0.9"}
    world = make_world(partitions=3)
    world.apply({"x": {"kind": "repeat", "by": ["x_pair"], "within": "1ms"}})
    for place, field in enumerate(fields):
        # The later click is the greater in this field, and the lesser in every field after it.
        earlier = lesser | {name: greater[name] for name in fields[place + 1 :]}
        later = lesser | {field: greater[field]}
        # Clicks that agree up to their id are copies, so the later fields order only those with none.
        for fields_of_one in (earlier, later):
            fields_of_one["id"] = f"{field}{fields_of_one['id']}" if place <= fields.index("id") else None
        world.feed([click(place * 10, x_pair=field, **later), click(place * 10, x_pair=field, **earlier)])
    assert await reasons(world) == ".x" * len(fields)


async def test_windows_count_from_the_start_of_the_local_day_even_when_it_has_25_hours(make_world):
    start = at("2020-11-01T00:00-04:00") - NOON
    world = make_world(now_ms=NOON + start + 2 * DAY, timezone="America/New_York")
    world.apply({"x": LIMIT | {"over": 1, "per": "12h"}, "day": LIMIT | {"over": 4, "per": "day"}})
    world.feed(times(start, start + 12 * HOUR - 1, start + 12 * HOUR, start + DAY))
    assert await reasons(world) == "xx.."
    world.feed(times(start + 25 * HOUR - 1, start + 25 * HOUR))
    assert await reasons(world) == "xxdxx."


async def test_a_resend_is_in_the_ledger_and_nowhere_else(make_world):
    world = make_world(ban_threshold=5)
    world.apply({"x": LIMIT | {"over": 5, "void": "ban"}})
    world.feed([click(id="a", ip="1.2.3.4", cost="0.5")] * 120)
    world.driver.settle()
    world.feed([click(id="a", ip="::ffff:1.2.3.4", cost="0.50")], partition=1)
    # The first of these lacks a field, the next is later, and the others have no id.
    world.feed([click(id="a", ip="1.2.3.4"), click(1, id="a", ip="1.2.3.4", cost="0.5"), click(), click()])
    assert await reasons(world) == "...r"
    books = await ledger(world.driver)
    assert (books["read"], books["valid"], books["duplicate"]) == (125, 3, 121)


async def test_the_reason_is_the_first_enforced_rule_and_else_the_blacklist(make_world):
    world = make_world()
    rules = {"shadow": MATCH | SHADOW, "repeat": REPEAT, "match": MATCH}
    world.apply(rules)
    world.feed([click(0), click(1), click(2, ad="2")])
    world.command("u", "ban")
    assert await reasons(world) == "mrb"
    figures = [(row["rule"], row["marked"], row["invalid"]) for row in world.recount.rule_figures()]
    assert figures == [("shadow", 2, 0), ("repeat", 1, 1), ("match", 2, 1), ("blacklist", 3, 1)]
    world.apply(dict(reversed(rules.items())))
    assert await reasons(world) == "mmb"


async def test_a_rule_sees_the_clicks_that_another_rule_or_a_ban_has_voided(make_world):
    world = make_world()
    world.apply({"match": where("user.in", ["a"]), "x": LIMIT | {"by": ["ad"]}})
    world.command("b", "ban")
    world.feed(each("user", "a", "b", "c"))
    assert await reasons(world) == "mxx"


async def test_a_ban_marks_its_window_and_lasts_from_that_day_on(make_world):
    world = make_world()
    world.apply({"x": BAN | SHADOW})
    world.feed(times(-2 * DAY, -DAY - HOUR, -DAY, -DAY + 1, -DAY + 2, 0))
    assert (await reasons(world), await world.banned()) == ("......", {})
    world.apply({"x": BAN})
    assert (await reasons(world), await world.banned()) == (".bxxxb", {"u": YESTERDAY})
    world.apply({})
    assert (await reasons(world), await world.banned()) == ("......", {})


async def test_unban_forgives_offences_and_not_marks(make_world):
    world = make_world()
    world.apply({"x": BAN})
    world.feed(times(-HOUR, 0, 1, 2))
    world.driver.settle()
    world.command("u", "unban")
    assert (await reasons(world), await world.banned()) == (".xxx", {})


async def test_no_rule_marks_an_allowed_user_though_it_sees_their_clicks(make_world):
    world = make_world()
    world.apply({"ban": BAN, "x": LIMIT | {"by": ["ad"], "over": 3}})
    world.command("u", "allow")
    world.feed([*times(-DAY, -DAY + 1, -DAY + 2), click(-DAY + 3, user="v")])
    assert (await reasons(world), await world.banned()) == ("...x", {})
    world.command("u", "ban")
    assert (await reasons(world), await world.banned()) == ("bbbx", {"u": YESTERDAY})


async def test_the_daily_threshold_counts_marked_clicks(make_world):
    world = make_world(ban_threshold=2)
    world.apply({"x": REPEAT})
    world.feed(times(0, 1, 2))
    assert (await reasons(world), await world.banned()) == ("bxx", {"u": TODAY})


async def test_a_final_day_keeps_its_numbers_and_its_offences_and_names_its_version(make_world):
    world = make_world(keep_days=0.75)
    world.apply({"x": BAN})
    world.feed([*times(-DAY, -DAY + 1, -DAY + 2), click(-DAY, user="v"), click(0), click(1, user="v")])
    world.wait(20 * HOUR)
    world.apply({"match": where("user.in", ["v"])})
    assert (await reasons(world), await world.banned()) == ("bm", {"u": YESTERDAY})
    assert await world.valid() == {YESTERDAY: 1, TODAY: 0}
    assert dict(world.rows("day_totals"))[YESTERDAY]["rules"] == 1


async def test_applying_the_same_rules_again_changes_nothing(make_world):
    world = make_world()
    world.apply({"x": REPEAT})
    world.feed(times(0, 1))
    world.driver.settle()
    before = world.rows("rule_versions"), world.rows("user_ads")
    world.apply({"x": REPEAT})
    assert await reasons(world) == ".x"
    assert (world.rows("rule_versions"), world.rows("user_ads")) == before
