"""Single clicks and counts equal a plain recount, on open and final days, under any filter and page size."""

import json
import random
from collections import Counter, defaultdict
from datetime import UTC, datetime
from decimal import Decimal
from ipaddress import ip_address, ip_network
from itertools import count

import polars as pl
import pytest

from adflow.engine.queries import groups
from adflow.engine.ranking import id_order
from adflow.errors import UnavailableError, UserError
from adflow.jobs.clicks import history
from adflow.jobs.clicks.api import counts as counts_module
from adflow.jobs.clicks.api import scan, sums
from adflow.jobs.clicks.api.clicks import single_clicks, typed_clicks
from adflow.jobs.clicks.api.counts import counts
from adflow.jobs.clicks.api.filters import suggest_names
from adflow.jobs.clicks.click import subnets_of
from adflow.jobs.clicks.wording import COUNTED_BY, columns_of
from tests.jobs.clicks.judging.generate import hot_clicks, random_clicks, random_rules
from tests.jobs.clicks.judging.world import OF_BILLS
from tests.jobs.clicks.world import DAY, HOUR, NOON, every_page, every_row

FILTERS = [
    {},
    {"user": ("u1", "u3")},
    {"ad": ("1", "广告")},
    {"publisher": ("p", "媒体")},
    {"publisher": ("unknown",), "ad": ("10",)},
    {"ip": ("10.0.0.9", "2001:db8::1")},
    {"ip": ("10.0.0.8/31", "2001:db8::/112"), "valid": True},
    {"reason": ("blacklist", "r0")},
    {"rule": ("r0",), "day": ("2020-08-15",)},
    {"invalid": True, "user": ("u1",), "ad": ("1",)},
    {"advertiser": ("Acme", "unknown"), "invalid": True},
    {"campaign": ("summer",), "area": ("north",)},
    {"province": ("a b",)},
]
# Each ad's name, campaign, advertiser and price.
ADS = {
    "1": ("Red Shoes", "summer", "Acme", "0.333333"),
    "10": ("Boots", "winter", "Acme", "999999999.999999"),
    "广告": ("Tea", "summer", "Zeta", ""),
}
AREAS = {"北京": "north", "a b": "north"}


def filled_world(make_world, rng, costs=True, **settings):
    world = make_world(partitions=rng.choice([1, 3]), **settings)
    world.apply(random_rules(rng, ["2020-08-14", "2020-08-15"]))
    clicks = random_clicks(rng, 120, NOON - DAY, NOON)
    clicks += hot_clicks(rng, 50, NOON - HOUR, HOUR, user="u1", ad="1")
    world.feed([(*own, further if costs else further | {"cost": None}) for *own, further in clicks])
    world.command("u3", "ban")
    world.wait(0)
    return world


@pytest.fixture
def priced_world(make_world, tmp_path):
    """Gives a world with ads and areas, and its clicks as the recount has them, with all their fields."""
    lines = [",".join((ad, *terms)) for ad, terms in ADS.items()]
    (tmp_path / "ads.csv").write_text("\n".join(["ad,name,campaign,advertiser,cpc", *lines]))

    def make(rng, costs=True):
        world = filled_world(make_world, rng, costs, ads=tmp_path / "ads.csv", areas=AREAS)
        return world, [with_fields(click) for click in recounted(world)]

    return make


def recounted(world):
    for click, names, reason in world.recount.marks():
        yield click | {"valid": not reason, "reason": reason, "marked_by": names}


def with_fields(click):
    name, campaign, advertiser, cpc = ADS.get(click["ad"], (None, None, "unknown", ""))
    price, ip = click.get("cost") or cpc, click.get("ip")
    return click | {
        "name": name,
        "campaign": campaign,
        "advertiser": advertiser,
        "price": Decimal(price) if price else None,
        "area": AREAS.get(click["province"], click["province"]),
        "subnet": ip and str(ip_network((ip, 64 if ":" in ip else 24), strict=False)),
        "hour": datetime.fromtimestamp(click["time_ms"] // HOUR * 3600, UTC).isoformat(),
    }


def passes(click, only):
    tests = {name: click.get(name) in wanted for name, wanted in only.items() if wanted is not True}
    special = {
        "rule": lambda rules: set(rules) & set(click["marked_by"]),
        "publisher": lambda names: (click.get("publisher") or "unknown") in names,
        "ip": lambda texts: click.get("ip") and any(ip_address(click["ip"]) in ip_network(t) for t in texts),
        "valid": lambda _: click["valid"],
        "invalid": lambda _: not click["valid"],
    }
    return all((tests | {name: test(only[name]) for name, test in special.items() if name in only}).values())


def bag(clicks, without=()):
    rows = ({k: v for k, v in click.items() if v is not None and k not in without} for click in clicks)
    return Counter(json.dumps(row, sort_keys=True, default=lambda price: f"{price:.6f}") for row in rows)


def summed(clicks, by, only):
    """By group: gross, valid, amount and waived."""
    found = defaultdict(lambda: [0, 0, 0, 0])
    for click in filter(lambda click: passes(click, only), clicks):
        values = click | {"publisher": click.get("publisher") or "unknown"}
        group = found[tuple(values.get(name) for name in columns_of(by))]
        group[0] += 1
        group[1] += click["valid"]
        group[2 if click["valid"] else 3] += click["price"] or 0
    return found


def as_summed(rows, by):
    found = [
        (tuple(row[name] for name in columns_of(by)), [row["gross"], row["valid"], *map(Decimal, money(row))])
        for row in rows
    ]
    assert len(dict(found)) == len(found)
    return dict(found)


def money(row):
    return row["amount"], row["waived"]


@pytest.mark.parametrize("seed", range(4))
async def test_every_click_is_listed_once_with_its_verdict_and_price(priced_world, monkeypatch, seed):
    rng = random.Random(seed)
    world, clicks = priced_world(rng)
    world.wait(seed // 2 * 4 * DAY)
    monkeypatch.setattr(scan, "_STEP_ROWS", rng.choice([20, 1000]))
    if seed % 2:
        ticks = count(world.driver.now_ms(), 6000)
        monkeypatch.setattr(world.driver, "now_ms", lambda: next(ticks))
    for only in FILTERS:
        limit = rng.choice([16, 50, 1000])
        pages = await every_page(single_clicks, world.driver, limit=limit, **only)
        assert max(len(page["clicks"]) for page in pages) <= limit
        listed = [click for page in pages for click in page["clicks"]]
        assert all(click["billed"] == click["price"] and not click["credited"] for click in listed)
        listed = [click | {"price": click["price"] and Decimal(click["price"])} for click in listed]
        expected = [click for click in clicks if passes(click, only)]
        assert bag(listed, ("billed", "credited")) == bag(expected, ("area", "subnet", "hour")), only


@pytest.mark.parametrize("seed", range(4))
async def test_counts_by_any_fields_equal_the_recount(priced_world, monkeypatch, seed):
    rng = random.Random(seed)
    world, clicks = priced_world(rng, costs=seed % 2)
    monkeypatch.setattr(sums, "_STEP_ROWS", 30)
    monkeypatch.setattr(scan, "_STEP_BLOCKS", 2)
    monkeypatch.setattr(scan, "_FEW_ROWS", 10)
    # The sums are written out as runs, and on every second page none waits.
    monkeypatch.setattr(groups, "_HELD_BYTES", rng.choice([200, 10**6]))
    monkeypatch.setattr(groups, "_PART_ROWS", 13)
    monkeypatch.setattr(counts_module, "_MOST_PAUSED", seed // 2)
    for wait_ms in (0, 4 * DAY):
        world.wait(wait_ms)
        for only in rng.sample(FILTERS, 9):
            by = rng.sample(
                [*COUNTED_BY, "x_pair"] if rng.random() < 0.5 else COUNTED_BY[:10], rng.randint(1, 3)
            )
            expected = summed(clicks, by, only)
            rows = await every_row("counts", counts, world.driver, by=by, limit=rng.choice([23, 999]), **only)
            assert as_summed(rows, by) == expected, (by, only)
            ranked = await counts(world.driver, by=by, top=5, **only)
            best = sorted(expected, key=lambda key: (-expected[key][0], [id_order(v or "") for v in key]))[:5]
            assert list(as_summed(ranked["counts"], by).items()) == [(key, expected[key]) for key in best]
            assert Decimal(ranked["totals"]["waived"]) == sum(expected[key][3] for key in best)


async def test_a_day_without_its_clicks_answers_from_its_sums_and_names_what_it_lacks(priced_world):
    world, clicks = priced_world(random.Random(1))
    world.wait(4 * DAY)
    for shard in world.driver.shards.values():
        spans = shard.rows(history.KEPT_SPANS)
        spans.update({key: None for key, _ in spans.scan("2020-08-14")})
        shard.apply(shard.take_changes())
    for by in (["advertiser", "reason"], ["day", "campaign"], ["ad", "publisher"]):
        assert as_summed((await counts(world.driver, by=by))["counts"], by) == summed(clicks, by, {})
    places = await counts(world.driver, by=["day", "area"])
    assert {(row["day"], row["amount"] is None) for row in places["counts"]} == {
        ("2020-08-14", True),
        ("2020-08-15", False),
    }
    assert sum(row["gross"] for row in places["counts"]) == len(clicks)
    assert "No amount can be given for 2020-08-14" in places["notes"][0]
    users = await counts(world.driver, by=["user"])
    assert as_summed(users["counts"], ["user"]) == summed(clicks, ["user"], {"day": ["2020-08-15"]})
    assert users["detail_gone"] == (await single_clicks(world.driver))["detail_gone"] == ["2020-08-14"]
    with pytest.raises(UserError, match="an earlier release closed 2020-08-14"):
        await counts(world.driver, by=["user"], day=("2020-08-14",))


async def test_the_bills_sums_answer_after_the_clicks_have_expired(priced_world):
    world, clicks = priced_world(random.Random(2))
    world.wait(100 * DAY)
    for by in (["advertiser"], ["day", "publisher", "reason"]):
        answer = await counts(world.driver, by=by, month="2020-08")
        assert (as_summed(answer["counts"], by), answer["expired"]) == (summed(clicks, by, {}), [])
    assert (await counts(world.driver, by=["ad"], day=("2020-08-14",)))["counts"][0]["final"]
    answer = await counts(world.driver, by=["city"], month="2020-08")
    assert (answer["counts"], answer["expired"]) == ([], ["2020-08-14", "2020-08-15"])


async def test_exported_clicks_are_typed_and_exact(priced_world):
    world, clicks = priced_world(random.Random(3))
    world.wait(3 * DAY)
    frames = (await typed_clicks(world.driver, month="2020-08"))["frames"]
    exported = pl.concat([frame async for frame in frames])
    assert {
        name: exported.schema[name] for name in ("time", "day", "price", "cost", "valid", "marked_by")
    } == {
        "time": pl.Datetime("ms", "UTC"),
        "day": pl.Date,
        "price": pl.Decimal(18, 6),
        "cost": pl.Decimal(18, 6),
        "valid": pl.Boolean,
        "marked_by": pl.List(pl.String),
    }
    names = ["time_ms", "user", "price", "reason", "advertiser"]
    assert Counter(exported.select(names).rows()) == Counter(tuple(map(c.get, names)) for c in clicks)


async def test_names_are_found_or_offered(priced_world):
    world, _ = priced_world(random.Random(1))
    by_name = await counts(world.driver, by=["ad"], ad=("red shoes", "10"))
    assert [(row["ad"], row["name"]) for row in by_name["counts"]] == [("1", "Red Shoes"), ("10", "Boots")]
    typed = {"advertiser": "acme", "campaign": "sumer", "reason": "blacklst", "rule": "R0"}
    for (kind, text), meant in zip(typed.items(), ("Acme", "summer", "blacklist", "r0"), strict=True):
        for query in (counts, single_clicks):
            with pytest.raises(UserError, match=f"^{kind}: no day knows '{text}'; did you mean '{meant}'"):
                await query(world.driver, **{kind: (text,)})
    with pytest.raises(UserError, match="try one such as 'summer' or 'winter'"):
        await counts(world.driver, campaign=("xyz",))
    found = await suggest_names(world.driver, kind="ad", text="SHO")
    assert found["names"] == [{"value": "1", "name": "Red Shoes"}]


async def test_publishers_rank_by_a_bound_that_allows_for_size(make_world):
    world = make_world(ban_threshold=1000)
    senders = [("bot", "big")] * 411 + [("u", "big")] * 120 + [("bot", f"p{n}") for n in range(35)]
    world.feed(
        [(NOON + n, "a", "b", user, "1", {"publisher": name}) for n, (user, name) in enumerate(senders)]
    )
    world.command("bot", "ban")
    world.wait(0)
    rows = (await counts(world.driver, by=["publisher"], sort="-invalid_bound", brief=True, limit=2))[
        "counts"
    ]
    assert [(row["publisher"], row["invalid_share"], round(row["invalid_bound"], 4)) for row in rows] == [
        ("big", 0.774011, 0.7365),
        ("p0", 1, 0.2065),
    ]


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


async def test_a_closing_day_gives_all_its_clicks_or_is_refused(make_world, small_pages):
    small_pages(10)
    world = filled_world(make_world, random.Random(1))
    cursor, expected = (await single_clicks(world.driver, limit=1))["next"], bag(recounted(world))
    world.driver._now_ms += 4 * DAY
    refusals = []
    while not all(row["final"] for _, row in world.rows("day_totals")):
        world.driver.step()
        try:
            assert bag((await single_clicks(world.driver))["clicks"], OF_BILLS) == expected
        except UnavailableError as error:
            refusals.append(str(error))
    assert refusals and all("is closing" in text for text in refusals)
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
    assert bag(map(json.loads, written)) == bag(recounted(world))


def test_a_column_of_subnets_equals_the_standard_librarys():
    rng = random.Random(1)
    groups = (":".join(rng.choice(["0", "0", "a0", "1"]) for _ in range(8)) for _ in range(3000))
    addresses = [str(ip_address(text)) for text in groups] + ["10.0.10.100", "0.0.0.1"]
    expected = [str(ip_network((ip, 64 if ":" in ip else 24), strict=False)) for ip in addresses]
    assert subnets_of(pl.Series([*addresses, None])).to_list() == [*expected, None]
