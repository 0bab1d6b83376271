"""The ads and the rules as versioned files: what a version moves, and that no one's change is lost."""

import asyncio
import gzip
import random
from decimal import Decimal
from types import SimpleNamespace
from uuid import uuid4

import polars as pl
import pytest

from adflow.engine.access.audit_query import audit
from adflow.engine.queries.parameters import NotFoundError
from adflow.errors import ConflictError, UnavailableError, UserError
from adflow.jobs.clicks.ads import parse_ads, read_ads
from adflow.jobs.clicks.api.ads import ads_file, ads_history, apply_ads, read_terms, show_ads
from adflow.jobs.clicks.api.bill import bill, unpriced_ads
from adflow.jobs.clicks.api.rule_file import apply_rules, history, rule_file
from adflow.jobs.clicks.pricing import file_ads
from adflow.jobs.clicks.rules.file import parse_rules
from adflow.jobs.clicks.rules.rulebook import apply_messages
from tests.jobs.clicks.judging.generate import random_clicks
from tests.jobs.clicks.judging.test_bills import click, random_ads
from tests.jobs.clicks.world import DAY, NOON, every_row
from tests.moving.drivers import migrate, repartition
from tests.recount import bills

LISTED = '# Ours.\n[rules.a]\nkind = "match"\nwhere.user.in = "users.txt"\nwhere.ip.in_ranges = "ips.txt"\n'
LISTS = {"users.txt": "# Seen in May.\nu1\nu2\n", "ips.txt": "10.0.0.0/8\n2001:db8::/32\n"}


class Live:
    """The driver as a worker, which runs after each message. Requests that overlap take turns."""

    def __init__(self, driver):
        self._driver = driver
        self.worker = SimpleNamespace(send=self._send, notes={})

    def __getattr__(self, name):
        return getattr(self._driver, name)

    async def _send(self, *message):
        self._driver.send(*message)
        await asyncio.sleep(0.01)
        self._driver.settle()


def send_ads(world, text):
    for message in file_ads(parse_ads(text)).messages(uuid4().hex, "a test", world.driver.now_ms(), None):
        world.driver.send(*message)


def price_and_advertiser(each, ads):
    [((advertiser,), line)] = bills.bill([each], lambda day: ads, ["advertiser"]).items()
    return advertiser, None if line["unpriced"] else line["amount"]


@pytest.mark.parametrize("seed", range(5))
async def test_each_version_says_what_it_moved(make_world, small_pages, seed):
    rng = random.Random(seed)
    small_pages(rng.choice([2, 20_000]))
    world = make_world(partitions=3)
    migrate(world.driver)
    world.feed(random_clicks(rng, 80, NOON - DAY, NOON))
    world.wait(0)
    valid, old, expected = [each for each in world.recount.verdicts() if each["valid"]], [], []
    for _ in range(4):
        new = random_ads(rng, ["2020-08-14", "2020-08-15"])
        pairs = [(price_and_advertiser(each, old), price_and_advertiser(each, new)) for each in valid]
        amount = sum((after or 0) - (before or 0) for (_, before), (_, after) in pairs)
        expected.append((sum(before != after for before, after in pairs), amount))
        answer = await apply_ads(Live(world.driver), text=bills.as_csv(old := new), reason="r")
        assert (answer["clicks"], Decimal(answer["amount"])) == expected[-1]
        world.driver.advance(1000)
        repartition(world.driver, rng.choice([1, 2, 4]))
        world.driver.settle()
    versions = await every_row("versions", ads_history, world.driver, limit=3)
    entries = await every_row("audit", audit, world.driver, action=("apply_ads",))
    for rows in (versions, entries[::-1]):
        assert [(row["clicks"], Decimal(row["amount"])) for row in rows] == expected
    lines = (await bill(world.driver, month="2020-08"))["bill"]
    assert bills.comparable(lines) == bills.bill(world.recount.verdicts(), lambda day: old)


@pytest.mark.parametrize("seed", range(12))
async def test_a_day_closes_under_one_version_on_every_shard(make_world, small_pages, seed):
    rng = random.Random(seed)
    small_pages(3)
    world = make_world(partitions=3, keep_days=1)
    world.feed([click(NOON, str(ad)) for ad in range(12)])
    send_ads(world, "ad,cpc\n" + "".join(f"{ad},1\n" for ad in range(12)))
    world.wait(0)
    world.driver._now_ms += 2 * DAY
    for step in range(150):
        if step % 7 == seed % 7:
            send_ads(world, "ad,cpc\n" + "".join(f"{ad},{step + 2}\n" for ad in range(12)))
        world.driver._now_ms += 300
        world.driver.step(rng.sample(range(3), rng.randint(1, 3)))
    world.driver.advance(1000)
    answer = await bill(world.driver, from_="2020-08-15", to="2020-08-15", by="advertiser")
    assert answer["final"]
    assert len(answer["bill"][0]["prices"]) == 1


async def test_no_answer_mixes_two_versions_and_final_days_do_not_wait(make_world):
    world = make_world(partitions=2, keep_days=1)
    world.feed([click(NOON, ad) for ad in "1234"])
    world.wait(2 * DAY)
    world.feed([click(NOON + 2 * DAY, ad) for ad in "1234"])
    world.wait(0)
    assert await unpriced_ads(world.driver, ["2020-08-17"]) == dict.fromkeys("1234", 1)
    send_ads(world, "ad,cpc\n1,1\n4,1\n")
    for _ in range(5):
        world.driver.step([0])
    with pytest.raises(UnavailableError, match="being priced"):
        await bill(world.driver, month="2020-08")
    assert (await read_terms(world.driver, ["2020-08-15"]))["cpc"].to_list() == [None] * 4
    world.driver.settle()
    assert (await bill(world.driver, month="2020-08"))["total"]["amount"] == "2.00"


async def test_a_line_shows_its_prices(make_world):
    world = make_world()
    world.feed([click(NOON - DAY), click(NOON), click(NOON + 1, cost="7"), click(NOON, "2", cost="1")])
    send_ads(world, "ad,cpc,from\n1,10,\n1,9.5,2020-08-15\n1,3,2020-08-16\n2,4,\n")
    world.wait(0)
    lines = (await bill(world.driver, month="2020-08"))["bill"]
    assert [(line["prices"], line["own_cost"]) for line in lines] == [(["9.50", "10.00"], 1), ([], 1)]


@pytest.mark.parametrize(
    ("apply", "read", "first", "mine", "yours"),
    [
        (apply_ads, ads_file, "ad,cpc\n1,1\n", "2,5\n", "3,6\n"),
        (apply_rules, rule_file, "# Ours.\n", '[rules.a]\nkind = "match"\n', "# A remark.\n"),
    ],
)
async def test_of_two_changes_from_one_version_one_is_refused(make_world, apply, read, first, mine, yours):
    live = Live(make_world(partitions=2).driver)
    assert (await apply(live, text=first, reason="r", from_version=0))["version"] == 1
    both = (apply(live, text=first + more, reason="r", from_version=1) for more in (mine, yours))
    outcomes = dict(zip((mine, yours), await asyncio.gather(*both, return_exceptions=True), strict=True))
    [refusal] = [each for each in outcomes.values() if isinstance(each, ConflictError)]
    [taken] = [more for more, each in outcomes.items() if each is not refusal]
    added = "+" + taken.splitlines()[0]
    assert (refusal.version, added in refusal.difference, added in str(refusal)) == (2, True, True)
    assert [(await read(live, version=n))["text"] for n in (1, None)] == [first, first + taken]
    assert not (await apply(live, text=first + taken, reason="r", from_version=2))["changed"]
    with pytest.raises(UserError, match="no version 7"):
        await apply(live, text=first, reason="r", from_version=7)
    with pytest.raises(NotFoundError):
        await read(live, version=3)


async def test_comments_and_lists_are_kept_for_good_and_can_be_applied_again(make_world):
    world = make_world(history_days=5)
    live = Live(world.driver)

    async def lists_of(version=None):
        return {
            row["name"]: row["text"] for row in (await rule_file(live, version=version, lists=True))["lists"]
        }

    await apply_rules(live, text=LISTED, lists=LISTS, reason="r")
    spare = await apply_rules(live, text=LISTED, lists={"later.txt": "u9\n"}, reason="r")
    assert (spare["version"], "No rule names the list 'later.txt'" in spare["warnings"][-1]) == (2, True)
    assert not (await apply_rules(live, text=LISTED, lists=LISTS, reason="r"))["changed"]
    await apply_rules(live, text=LISTED + "# More.\n", reason="r")
    assert await lists_of(3) == LISTS | {"later.txt": "u9\n"}
    world.wait(50 * DAY)
    await apply_rules(live, text='[rules.b]\nkind = "match"\nwhere.user.in = "later.txt"', reason="r")
    assert await lists_of() == {"later.txt": "u9\n"}
    world.wait(50 * DAY)
    text = (await rule_file(live, version=1))["text"]
    await apply_rules(live, text=text, lists=await lists_of(1), reason="r")
    assert (text, await lists_of(5)) == (LISTED, LISTS)
    changes = [row["added"] + row["changed"] for row in (await history(live))["versions"]]
    assert changes == [["a"], [], [], ["b"], ["a"]]


async def test_a_version_that_kept_no_source_is_given_whole_and_is_not_applied_twice(make_world):
    live, file = Live(make_world().driver), parse_rules(LISTED, LISTS)
    for message in apply_messages(file, "old", "r", NOON):
        await live.worker.send(*message)
    assert not (await apply_rules(live, text=LISTED, lists=LISTS, reason="r"))["changed"]
    found = await rule_file(live, version=1, lists=True)
    assert parse_rules(found["text"], {row["name"]: row["text"] for row in found["lists"]}) == file


async def test_a_rule_for_final_days_points_to_a_credit(make_world):
    world = make_world(keep_days=1)
    world.feed([click(NOON)])
    world.wait(2 * DAY)
    world.feed([click(NOON + 2 * DAY)])
    world.wait(0)
    rule = '[rules.{}]\nkind = "match"\nwhere.ad.in = ["1"]\nto = {}\n'.format
    answer = await apply_rules(
        Live(world.driver), text=rule("a", "2020-08-16") + rule("b", "2020-08-17"), reason="r"
    )
    [warning] = answer["warnings"]
    assert "rule a " in warning and "adjust credit --rules FILE --from 2020-08-15 --to 2020-08-15" in warning


async def test_a_version_of_the_rules_says_what_money_it_moved(make_world):
    world = make_world(partitions=2)
    world.feed([click(NOON, user="a"), click(NOON, user="b", cost="0.125"), click(NOON, "2", "c")])
    send_ads(world, "ad,cpc\n1,2\n2,5\n")
    world.wait(1000)
    for ad in "12":
        await apply_rules(
            Live(world.driver), text=f'[rules.a]\nkind = "match"\nwhere.ad.in = [{ad}]', reason="r"
        )
        world.wait(1000)
    world.command("a", "ban")
    world.wait(0)
    expected = [(2, "-2.125"), (3, "-2.875")]
    assert [(row["clicks"], row["amount"]) for row in (await history(world.driver))["versions"]] == expected
    entries = (await audit(world.driver, action=("apply_rules", "ban")))["audit"]
    assert [(row["clicks"], row["amount"]) for row in reversed(entries)] == [*expected, (1, "-2.00")]


async def test_the_ads_in_force_are_listed_in_pages(make_world):
    live = Live(make_world().driver)
    await apply_ads(live, text="ad,cpc,to\n1,1,\n2,1,\n3,1,\n", reason="r")
    answer = await apply_ads(live, text="ad,cpc,to,note\n1,1,,x\n2,2,2020-09-01,\n4,,,\n", reason="r")
    assert "not read: 'note'" in answer["warnings"][0]
    rows = await every_row("rows", show_ads, live, limit=2)
    assert [(row["ad"], row["cpc"], row["to"]) for row in rows] == [
        ("1", "1", None),
        ("2", "2", "2020-09-01"),
        ("4", None, None),
    ]
    version = (await ads_history(live))["versions"][-1]
    assert [version[name] for name in ("ads", "added", "changed", "removed")] == [3, 1, 1, 1]
    await apply_ads(live, text="ad,name,campaign\n1,Été,\n2,b,été\n3,c,\n4,ÉTÉ,\n", reason="r")
    assert [row["ad"] for row in (await show_ads(live, ad=("3", "9", "été")))["rows"]] == ["1", "3", "4"]


def test_a_text_file_is_kept_as_it_is_and_any_other_as_csv(tmp_path):
    text = "# Prices of May\r\nad;cpc;note\r\n7;1,25;ours\r\n"
    (tmp_path / "ads.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    assert read_ads(tmp_path / "ads.gz").text == "\ufeff" + text
    table = {"ad": [7, 8], "cpc": [1.125, 100.125], "name": ['A, "b"', None], "note": ["ours", None]}
    pl.DataFrame(table).write_parquet(tmp_path / "ads.parquet")
    ads = read_ads(tmp_path / "ads.parquet")
    assert "ours" in ads.text
    assert [ads.terms_of(ad, "2020-08-15")[2:] for ad in "78"] == [['A, "b"', "1.125"], [None, "100.125"]]
