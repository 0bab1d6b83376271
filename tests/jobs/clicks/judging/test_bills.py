"""A bill equals the sum of its clicks' prices, whatever happens to the verdicts and to the ads file."""

import random
from decimal import Decimal

import pytest

from adflow.errors import UserError
from adflow.jobs.clicks.ads import read_ads
from adflow.jobs.clicks.api import bill as bill_module
from adflow.jobs.clicks.api.bill import bill
from adflow.jobs.clicks.wording import BILL_COLUMNS
from tests.jobs.clicks.judging.generate import ADS, USERS, random_clicks, random_rules
from tests.jobs.clicks.test_properties import feed_in_pieces
from tests.jobs.clicks.world import DAY, NOON, at, user_named
from tests.recount import bills

PRICES = [None, "0", "0.07", "0.000001", "12.5", "999999999.999999"]


def click(time_ms, ad="1", user="u", **further):
    return time_ms, "北京", "东", user, ad, further


def random_ads(rng, days):
    return [
        (
            ad,
            rng.choice([None, f"Ad {ad}"]),
            rng.choice(["c1", "c2"]),
            rng.choice("AB"),
            rng.choice(PRICES),
            day,
        )
        for ad in ADS[1:]
        for day in rng.sample([None, *days], rng.randint(1, 3))
    ]


@pytest.mark.parametrize("seed", range(8))
async def test_a_bill_equals_the_recount_through_new_prices_rules_and_commands(
    make_world, small_pages, tmp_path, monkeypatch, seed
):
    rng = random.Random(seed)
    small_pages(rng.choice([3, 20_000]))
    monkeypatch.setattr(bill_module, "_STEP_ROWS", rng.choice([2, 100_000]))
    world = make_world(now_ms=at("2020-08-29T12:00"), partitions=rng.choice([1, 3]), keep_days=1)
    days = [world.recount.day_of(world.driver.now_ms() + age * DAY) for age in range(6)]
    ads, priced_by = [], {}
    for _ in days:
        if rng.random() < 0.7:
            (tmp_path / "ads.csv").write_text(bills.as_csv(ads := random_ads(rng, days)), "utf-8")
            world.restart(ads=tmp_path / "ads.csv")
        feed_in_pieces(rng, world, random_clicks(rng, 40, world.driver.now_ms() - DAY, world.driver.now_ms()))
        world.apply(random_rules(rng, days))
        world.command(user_named(rng.randrange(USERS)), rng.choice(["ban", "unban", "allow"]))
        priced_by |= dict.fromkeys(world.recount.open_days(), ads)
        world.wait(DAY)
    assert world.recount.final and world.recount.open_days()
    for first, last in [("2020-08-01", "2020-08-31"), ("2020-08-01", "2020-09-30"), (days[1], days[4])]:
        verdicts = [
            click | {"publisher": click.get("publisher") or "unknown"}
            for click in world.recount.verdicts()
            if first <= click["day"] <= last
        ]
        for level, columns in BILL_COLUMNS.items():
            answer = await bill(world.driver, from_=first, to=last, by=level)
            assert bills.comparable(answer["bill"], columns) == bills.bill(verdicts, priced_by.get, columns)
        assert bills.comparable([answer["total"]], ()) == bills.bill(verdicts, priced_by.get, ())
        by_reason = bills.bill(verdicts, priced_by.get, ["reason"])
        assert {row["reason"]: (row["invalid"], Decimal(row["waived"])) for row in answer["waived"]} == {
            reason: (line["invalid"], line["waived"]) for (reason,), line in by_reason.items() if reason
        }
    narrowed = await bill(
        world.driver, from_=first, to=last, advertiser=("A",), campaign=("c1",), ad=("10", "2")
    )
    assert bills.comparable(narrowed["bill"]) == {
        key: line
        for key, line in bills.bill(verdicts, priced_by.get).items()
        if key[:2] == ("A", "c1") and key[2] in ("10", "2")
    }


async def test_a_bill_says_what_keeps_it_open_and_what_it_lacks(make_world, tmp_path):
    (tmp_path / "ads.csv").write_text("ad,cpc,advertiser\n1,0.1,Acme\n")
    world = make_world(ads=tmp_path / "ads.csv", history_days=10)
    world.feed([click(NOON), click(NOON + 1), click(NOON + 2, cost="0.125"), click(NOON, "2")])
    world.wait(0)
    answer = await bill(world.driver, month="2020-08")
    assert [(line["advertiser"], line["amount"], line["unpriced"]) for line in answer["bill"]] == [
        ("Acme", "0.325", 0),
        ("unknown", "0.00", 1),
    ]
    assert not answer["final"]
    still_open, before, after, unpriced = answer["notes"]
    assert "2020-08-15" in still_open and "2020-08-01 to 2020-08-14" in before and "2020-08-31" in after
    assert unpriced.startswith("1 valid click")
    top = await bill(world.driver, month="2020-08", largest=1)
    assert (len(top["bill"]), top["more"], top["total"]) == (1, 1, answer["total"])

    (tmp_path / "ads.csv").write_text("ad,cpc,advertiser\n1,0.2,Acme\n")
    world.restart()
    world.wait(4 * DAY)
    answer = await bill(world.driver, from_="2020-08-15", to="2020-08-15")
    assert (answer["final"], answer["total"]["amount"]) == (True, "0.525")

    world.feed([click(NOON + 4 * DAY)])
    world.wait(7 * DAY)
    answer = await bill(world.driver, month="2020-08")
    assert (answer["total"]["amount"], answer["expired"]) == ("0.725", [])
    world.wait(300 * DAY)
    assert not world.rows("counts")
    answer = await bill(world.driver, from_="2020-08-15", to="2020-08-15", by="publisher")
    assert (answer["final"], answer["total"]["amount"]) == (True, "0.525")
    assert (await bill(world.driver, month="2020-08"))["total"]["amount"] == "0.725"


@pytest.mark.parametrize(
    "content",
    [
        "ad,name,cpc,from\n7,Big sale,0.5,\n7,Big sale,0.75,2030-08-15\n",
        "\ufeffPrice list\r\n\r\nFrom;CPC;Ad;Name\r\n;0,50;7;Big sale\r\n\r\n15.08.2030;0,750;7;Big sale\r\n",
        'ad_id\tname\tprice\tfrom\n7\tBig sale\t.75\t8/15/2030\n 7 \t"Big sale"\t0.5\t\n7\tBig sale\t0.5\n',
        '{"ad":7,"name":"Big sale","cpc":0.5}\n{"ad":7,"name":"Big sale","cpc":0.75,"from":"2030-08-15"}\n',
    ],
)
def test_an_ads_file_is_read_as_people_save_it(tmp_path, caplog, content):
    (tmp_path / "ads").write_text(content, "utf-8")
    ads = read_ads(tmp_path / "ads")
    assert ads.terms_of("7", "2030-08-14") == [None, None, "Big sale", "0.5"]
    assert ads.terms_of("7", "2030-08-15") == [None, None, "Big sale", "0.75"]
    assert ads.terms_of("8", "2030-08-15") is None
    assert "has no time" not in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ad,cpc\n1,0.5\n2,-1\n", "line 3: cpc: .*negative"),
        ("ad,cpc\n1,free\n", "line 2: cpc"),
        ("ad,cpc\n1,0.1234567\n", "line 2: cpc: .*6 decimal"),
        ("ad,cpc\n1,0,5\n", "line 2"),
        ("ad,name,advertiser\n1,Shoes, red,Acme\n", "line 2"),
        ("ad,cpc\n,0.5\n", "line 2: ad"),
        ("ad,cpc\n1,0.5\n1,0.6\n", "line 3: the ad '1' already has"),
        ("ad,cpc,from\n1,0.5,soon\n", "line 2: from"),
        ("ad,cpc,from\n1,0.5,03/04/2030\n", "line 2: from"),
        ("ad,cpc,from\n1,0.5,2030-03-04 12:00\n", "line 2: from: .*whole days"),
        ("1,0.5\n2,0.6\n", "line 1: no header"),
        ("name,cpc\nShoes,0.5\n", "no column ad"),
        ("ad,cpc\n", "lists no ad"),
    ],
)
def test_a_wrong_ads_file_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "ads.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        read_ads(tmp_path / "ads.csv")
