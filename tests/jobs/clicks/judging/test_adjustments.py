"""Credits, reprices and undos, against a recount that goes click by click."""

import asyncio
from decimal import Decimal
from random import Random

import pytest

from adflow.engine.queries.parameters import NotFoundError
from adflow.errors import ConflictError, UnavailableError, UserError
from adflow.jobs.clicks.adjustments import REQUESTS, audit_entries
from adflow.jobs.clicks.api.adjust import credit
from adflow.jobs.clicks.outputs import build as outputs
from tests.cli.console import Console
from tests.jobs.clicks.judging.adjusting import AdjustedWorld, random_ads
from tests.jobs.clicks.judging.generate import as_toml, random_clicks, random_rules
from tests.jobs.clicks.judging.test_clear import clear
from tests.jobs.clicks.world import DAY, NOON
from tests.recount.adjustments import nets_of, summary
from tests.recount.bills import bill, comparable

DAYS = ["2020-08-13", "2020-08-14", "2020-08-15"]
MONTH = {"month": "2020-08"}
WRONG_PRICE = [("1", "Shoes", "c", "Acme", "1.80", None)]
RIGHT_PRICES = [("1", "Shoes", "c", "Acme", "0.18", None), ("2", "Hats", None, "Bolt", "0.50", None)]


def in_sql(world, name):
    """The rows that the MySQL sink would write."""
    [table] = [each for each in outputs(world.driver.settings) if each.name == name]
    rows = (row for stored in world.rows(table.source.name) for row in table.rows(*stored))
    return [dict(zip((*table.key, *table.values), row, strict=True)) for row in rows]


@pytest.mark.parametrize("seed", range(6))
async def test_a_month_with_every_kind_of_mistake_equals_the_recount(
    seed, tmp_path, small_pages, monkeypatch
):
    rng = Random(seed)
    small_pages(rng.choice([20, 20_000]))
    monkeypatch.setattr("adflow.jobs.clicks.adjustments._PART_CHARACTERS", rng.choice([300, 500_000]))
    monkeypatch.setattr("adflow.jobs.clicks.adjustments._LINES_PER_ROW", rng.choice([2, 200]))
    world = AdjustedWorld(tmp_path, random_ads(rng, DAYS), partitions=rng.randint(1, 3), ban_threshold=25)
    world.on_send = lambda channel: rng.random() < 0.1 and (world.driver.step(), world.restart())
    world.apply(random_rules(rng, DAYS) if seed % 3 == 2 else {})
    world.command("u3", "allow")
    world.feed(random_clicks(rng, 60, NOON, NOON))
    await clear(world, DAYS[-1])
    world.driver.settle()
    world.feed(random_clicks(rng, 300, NOON - 2 * DAY, NOON))
    world.apply_ads(random_ads(rng, DAYS))
    world.close_days()
    closed_with = world.ads

    for _ in range(9):
        kind, request, recount = world.random_step(rng, DAYS)
        shown = await world.adjust(kind, **request, dry_run=True)
        answer = await world.adjust(kind, **request, expect=shown["digest"])
        expected = recount()
        assert answer["made"] == bool(expected), request
        if expected:
            assert summary(answer["adjustment"]) == expected, request
            assert summary(shown["adjustment"]) == (None, *expected[1:])
        await world.check_nets()

    lines = [line for line in (await world.get("/api/bill", **MONTH))["bill"] if line["gross"]]
    assert comparable(lines) == bill(world.recount.verdicts(), lambda day: closed_with)
    rows = in_sql(world, "ad_bill") + in_sql(world, "ad_adjustment")
    found = nets_of(rows, "advertiser", "campaign", "ad_id", "date", column="amount")
    assert found == world.books.nets("advertiser", "campaign", "ad", "day")


@pytest.fixture
def world(tmp_path):
    """One final day. Ad 1 has 100 clicks at ten times its price, and the file lacks ad 2, which has 10."""
    world = AdjustedWorld(tmp_path, WRONG_PRICE, partitions=2)
    for number in range(110):
        further = {"publisher": "farm" if number % 10 == 0 else "news", "ip": f"192.0.2.{number}"}
        world.feed([(NOON + number, "p", "c", f"user-{number}", "1" if number < 100 else "2", further)])
    world.close_days()
    world.apply_ads(RIGHT_PRICES)
    return world


async def figures(world, kind, **request):
    adjustment = (await world.adjust(kind, **request))["adjustment"]
    return adjustment["number"], adjustment["clicks"], adjustment["amount"]


async def net(world):
    return (await world.get("/api/bill", **MONTH))["total"]["net"]


async def test_each_amount_is_the_change_in_net_whatever_came_before(world):
    assert await figures(world, "credit", **MONTH, publisher=["farm"]) == (1, 11, "-18.00")
    assert await figures(world, "reprice", **MONTH) == (2, 99, "-141.30")
    assert await figures(world, "undo", number=1) == (3, 11, "2.30")
    assert await figures(world, "credit", **MONTH, ad=["2"], advertiser=["Bolt"]) == (4, 10, "-5.00")
    # One of the first credit's clicks has been credited since.
    assert await figures(world, "undo", number=3) == (5, 10, "-1.80")
    assert await figures(world, "undo", number=2) == (6, 90, "145.80")
    total = (await world.get("/api/bill", **MONTH))["total"]
    assert (total["amount"], total["adjusted"], total["net"]) == ("180.00", "-18.00", "162.00")
    with pytest.raises(UserError, match="adjustment 1 was taken back by 3, and that by 5"):
        await world.adjust("undo", number=1)
    with pytest.raises(NotFoundError, match="no adjustment 7"):
        await world.adjust("undo", number=7)


async def test_a_later_reprice_still_holds_when_an_earlier_one_is_undone(world):
    await world.adjust("reprice", **MONTH)
    world.apply_ads([("1", "Shoes", "c", "Acme", "0.20", None), RIGHT_PRICES[1]])
    assert await figures(world, "reprice", **MONTH) == (2, 100, "2.00")
    assert await figures(world, "undo", number=1) == (3, 10, "-5.00")
    assert await figures(world, "undo", number=2) == (4, 100, "160.00")
    assert await net(world) == "180.00"


async def test_an_undo_that_changes_no_click_is_still_made_and_can_be_undone(world):
    request = MONTH | {"publisher": ["farm"]}
    await world.adjust("credit", **request)
    await world.adjust("undo", number=1)
    await world.adjust("credit", **request)
    assert await figures(world, "undo", number=2) == (4, 0, "0.00")
    assert await figures(world, "undo", number=4) == (5, 0, "0.00")
    assert await net(world) == "162.00"


async def test_a_reprice_warns_of_ads_that_lose_their_price(world):
    world.apply_ads(RIGHT_PRICES[1:])
    answer = await world.adjust("reprice", **MONTH, dry_run=True)
    assert "clicks lose it: 1." in answer["warnings"][0]
    assert await figures(world, "reprice", **MONTH, advertiser=["Bolt"]) == (1, 10, "5.00")


async def test_a_reprice_warns_of_ads_whose_own_costs_would_go_to_no_advertiser(tmp_path):
    world = AdjustedWorld(tmp_path, [("1", None, None, "Acme", None, None)])
    world.feed([(NOON, "p", "c", "u", "1", {"cost": "0.7"})])
    world.close_days()
    world.apply_ads(RIGHT_PRICES[1:])
    answer = await world.adjust("reprice", **MONTH, dry_run=True)
    assert summary(answer["adjustment"])[-1] == {"Acme": (1, Decimal("-0.7")), "unknown": (1, Decimal("0.7"))}
    assert "clicks lose it: 1." in answer["warnings"][0]


async def test_a_forgotten_ad_is_repriced_by_the_name_that_only_the_file_knows(world):
    assert await figures(world, "reprice", **MONTH, ad=["hats"]) == (1, 10, "5.00")


async def test_a_request_that_is_sent_twice_makes_one_adjustment(world):
    request = MONTH | {"publisher": ["farm"]}
    assert await figures(world, "credit", **request, id="a") == (1, 11, "-18.00")
    assert await figures(world, "credit", **request) == (None, 0, "0.00")
    assert await figures(world, "undo", number=1, id="b") == (2, 11, "18.00")
    assert await figures(world, "undo", number=1, id="b") == (2, 11, "18.00")
    assert await figures(world, "credit", **request, id="a") == (1, 11, "-18.00")
    assert await net(world) == "180.00"
    with pytest.raises(UserError, match="id: adjustment 1 was sent with it"):
        await world.adjust("reprice", **MONTH, id="a")


async def test_two_at_once_credit_no_click_twice(world):
    sent, send = [], world.send

    async def send_when_both_are_ready(channel, *rest):
        sent.append(channel)
        while channel == REQUESTS and sent.count(REQUESTS) < 2:
            await asyncio.sleep(0.01)
        await send(channel, *rest)

    world.send = send_when_both_are_ready
    # A route lets only one run, so these stand for two workers.
    requests = ({"publisher": ("farm",)}, {"ad": ("1",)})
    answers = await asyncio.gather(*(credit(world.driver, **MONTH, reason="r", **each) for each in requests))
    assert sent.count(REQUESTS) == 3
    assert sum(answer["adjustment"]["clicks"] for answer in answers) == 101
    assert await net(world) == "0.00"
    assert len({tuple(key.split("\t")[:2]) for key, _ in world.rows("adjustment_parts")}) == 2


async def test_one_that_is_cut_short_is_absent_and_leaves_nothing_behind(world):
    def die_before_the_request(channel):
        if channel == REQUESTS:
            world.driver.settle()
            raise UnavailableError("the worker died")

    world.on_send = die_before_the_request
    with pytest.raises(UnavailableError):
        await world.adjust("credit", **MONTH)
    assert world.rows("adjustment_parts")
    assert await net(world) == "180.00"
    world.on_send = lambda channel: None
    assert await figures(world, "reprice", **MONTH) == (1, 110, "-157.00")
    assert not [key for key, _ in world.rows("adjustment_parts") if "credited" in key]


async def test_what_the_question_showed_is_applied_or_nothing_is(world):
    shown = await world.adjust("reprice", **MONTH, dry_run=True, reason=None)
    assert not shown["made"]
    world.apply_ads([("1", "Shoes", "c", "Acme", "0.19", None)])
    with pytest.raises(ConflictError, match="no longer those that were shown"):
        await world.adjust("reprice", **MONTH, expect=shown["digest"])
    assert not world.rows("adjustments")


async def test_only_a_credit_needs_the_single_clicks(world):
    await world.adjust("credit", **MONTH, publisher=["farm"])
    world.wait(100 * DAY)
    assert not world.rows("kept_spans")
    with pytest.raises(UserError, match="2020-08-15 are past ADFLOW_HISTORY_DAYS"):
        await world.adjust("credit", **MONTH, publisher=["news"])
    assert await figures(world, "reprice", **MONTH) == (2, 99, "-141.30")
    assert await figures(world, "undo", number=1) == (3, 11, "2.30")
    with pytest.raises(UserError, match="a credit needs the single clicks"):
        await world.adjust("undo", number=3)
    assert await net(world) == "23.00"


async def test_no_user_or_address_is_stored_and_the_audit_has_the_figures(world):
    world.driver.actor = "ana"
    await world.adjust("credit", **MONTH, user=["user-7"], ip=["192.0.2.7"], reason="Refund")
    stored = str([world.rows(name) for name in ("adjustments", "adjustment_lines")])
    assert "user-7" not in stored and "192.0.2.7" not in stored
    [entry] = audit_entries(world.driver.view(0), "")
    assert (entry.action, entry.actor, entry.reason, entry.clicks, entry.amount) == (
        "credit",
        "ana",
        "Refund",
        1,
        "-1.80",
    )


async def test_the_list_keeps_those_made_in_a_month(world):
    await world.adjust("credit", **MONTH, publisher=["farm"])
    world.wait(20 * DAY)
    await world.adjust("reprice", **MONTH)
    await world.adjust("undo", number=1)
    page = await world.get("/api/adjustments", month="2020-09", limit=1)
    rest = await world.get("/api/adjustments", month="2020-09", cursor=page["next"])
    assert [each["number"] for each in page["adjustments"] + rest["adjustments"]] == [2, 3]
    [first] = (await world.get("/api/adjustments", **MONTH))["adjustments"]
    assert (first["undone_by"], first["scope"], first["days"]) == (3, "publisher farm", ["2020-08-15"])


@pytest.mark.parametrize(
    ("kind", "request_", "words"),
    [
        ("credit", {"from": "2020-08-15"}, "give either a month, or from and to"),
        ("credit", MONTH | {"reason": None}, "reason: required"),
        ("credit", MONTH | {"publisher": []}, "publisher: it is empty"),
        ("credit", MONTH | {"click_id": [""]}, "click_id: it is empty"),
        ("credit", MONTH | {"publisher": ["farm", ""]}, "publisher: it is empty"),
        ("reprice", MONTH | {"ad": ""}, "ad: it is empty"),
        ("credit", MONTH | {"advertiser": ["acme"]}, "did you mean 'Acme'"),
        ("reprice", MONTH | {"advertiser": ["Blot"]}, "did you mean 'Bolt'"),
        ("credit", {"month": "2020-07"}, "no day from 2020-07-01 to 2020-07-31 has clicks"),
        (
            "credit",
            MONTH | {"rules": as_toml({"r": {"kind": "match", "mode": "shadow"}})},
            "no enforced rule",
        ),
    ],
)
async def test_a_wrong_request_is_refused(world, kind, request_, words):
    with pytest.raises(UserError, match=words):
        await world.adjust(kind, **request_)


def test_a_bills_filter_from_an_unset_variable_does_not_stand_for_everyone(monkeypatch):
    monkeypatch.setattr("adflow.cli.client.Client.get", lambda *_, **__: pytest.fail("it was sent"))
    result = Console({}).run("bill", "--advertiser", "", "--month", "2020-08", code=2)
    assert "--advertiser is empty" in result.stderr


async def test_open_days_are_refused(world):
    world.feed([(NOON + 4 * DAY, "p", "c", "u", "1", {})])
    world.driver.settle()
    for kind in ("credit", "reprice"):
        with pytest.raises(UserError, match="these are open: 2020-08-19"):
            await world.adjust(kind, **MONTH)


async def test_a_reprice_says_that_the_watched_ads_file_is_not_in_force(tmp_path):
    world = AdjustedWorld(tmp_path, WRONG_PRICE)
    world.feed(random_clicks(Random(0), 20, NOON, NOON))
    world.close_days()
    world.notes["ads"] = {"file": "ads.csv", "problem": "ADFLOW_ADS is wrong", "pending": False}

    answer = await world.adjust("reprice", **MONTH)

    assert (answer["made"], answer["warnings"]) == (False, ["ADFLOW_ADS is wrong"])
