"""The answer of `adflow suspects` on the driver, beside sums in plain Python."""

import json
import random
import subprocess
from decimal import Decimal

import numpy as np
import pytest

from adflow.engine.channel import CLOSE_THROUGH
from adflow.formats.records import Layout
from adflow.jobs.clicks.api.clicks import single_clicks
from adflow.jobs.clicks.api.routes import HourlyCheck
from adflow.jobs.clicks.api.suspects import Suspects, suspects
from adflow.jobs.clicks.click import CONVERSION, IMPRESSION, subnet_of
from adflow.jobs.clicks.rules.file import parse_rules
from adflow.jobs.clicks.rules.rulebook import apply_messages
from tests.jobs.clicks.suspect_traffic import ADVERTISERS, START, Month, day_named
from tests.jobs.clicks.test_suspects import beat
from tests.jobs.clicks.world import DAY, HOUR, MINUTE, NOON, clicks, every_row

# Text that a shell, a TOML file or a terminal would take for something else.
ODD = '-it\'s "$(x)" \\ 媒\u202e'
FIELDS = "id=id,ip=ip,agent=agent,publisher=publisher"


def planted_month():
    month = Month(2, 5000, 8)
    month.plant(1200, "dead", cvr=0)
    month.plant(300, "instant", cvr=4, at_once=0.9)
    month.plant(120, "clicky", ctr=30, days=[27, 28])
    month.plant(200, ODD, agent=f"an agent {ODD}")
    month.plant(40, "p0", time=beat(9 * DAY + 14 * HOUR, MINUTE, 40, 0.9), ip="203.0.113.9")
    month.plant(20, "p0", time=beat(28 * DAY, 7 * MINUTE, 20, 0.005), user="tick")
    return month.plant(29, "p0", time=month.times(np.arange(29)), ads=[1, 9], user="rival")


def world_with(make_world, tmp_path, month, order=0):
    """The first 20 days are final. Gives the world and its clicks."""
    ads = [f"{ad},firm{ad % ADVERTISERS},0.{ad + 10}" for ad in range(month.ads)]
    (tmp_path / "ads.csv").write_text("\n".join(["ad,advertiser,cpc", *ads]))
    topics = {"impression_topic": "shown", "conversion_topic": "converted"}
    world = make_world(ads=tmp_path / "ads.csv", click_fields=FIELDS, partitions=2, **topics)
    rows = month.clicks.with_row_index("id").cast({"id": str}).to_dicts()
    random.Random(order).shuffle(rows)
    world.feed_values([json.dumps(row) for row in rows])
    made = [
        {"time": r["time"] + r["converted_ms"], "click": r["id"]}
        for r in rows
        if r["converted_ms"] is not None
    ]
    # Only rates between publishers matter, so a part of two days' impressions will do.
    shown = month.impressions.filter(month.impressions["day"].is_in([27, 28])).to_dicts()
    shown = [
        {"time": START + r["day"] * DAY, "ad": r["ad"], "publisher": r["publisher"]}
        for r in shown
        for _ in range(r["impressions"] // 3)
    ]
    for schema, records in ((CONVERSION, made), (IMPRESSION, shown)):
        values, layout = [json.dumps(r).encode() for r in records], Layout(schema, world.driver.settings)
        world.driver.feed(schema.name, layout.parse("t", 0, list(range(len(values))), values, NOON))
    world.driver.settle()
    world.driver.send(CLOSE_THROUGH, 0, ["clicks"], day_named(19))
    world.driver.settle()
    return world, rows


def passes(click, only):
    day = day_named((click["time"] - START) // DAY)
    values = {name: [click[name]] for name in click} | {"ip": [click["ip"], subnet_of(click["ip"])]}
    return only["from"] <= day <= only["to"] and all(
        only[name][0] in values[name] for name in only.keys() - {"from", "to"}
    )


@pytest.mark.slow
async def test_each_suspect_has_its_clicks_its_money_and_a_rule_and_credit_that_work(make_world, tmp_path):
    month = planted_month()
    world, rows = world_with(make_world, tmp_path, month)
    answer = await suspects(world.driver, month="2020-07")
    Suspects.model_validate(answer)
    found = answer["suspects"]
    assert not answer["not_checked"]
    assert sorted((row["finding"], row["field"], row["value"]) for row in found) == [
        ("converts_at_once", "publisher", "instant"),
        ("crowd", "ip", "203.0.113.9"),
        ("keeps_returning", "user", "rival"),
        ("metronome", "user", "tick"),
        ("never_converts", "publisher", "dead"),
        ("one_source", "publisher", ODD),
        ("too_many_clicks", "publisher", "clicky"),
    ]
    amounts = [Decimal(row["amount"]) for row in found]
    assert amounts == sorted(amounts, reverse=True)
    other, _ = world_with(make_world, tmp_path, month, order=1)
    assert (await suspects(other.driver, month="2020-07"))["suspects"] == found

    open_ids = set()
    for row in found:
        own = [click for click in rows if passes(click, row["filter"])]
        assert row["clicks"] == len(own)
        assert Decimal(row["amount"]) == sum(Decimal(f"0.{int(click['ad']) + 10}") for click in own)
        assert row["conversions"] == sum(click["converted_ms"] is not None for click in own)
        assert row["chart"] and row["value"] in row["text"]
        open_ids |= {click["id"] for click in own if click["time"] >= START + 20 * DAY}
        assert bool(row["credit"]) == (row["filter"]["from"] <= day_named(19))
        if credit := row["credit"]:
            assert credit["command"].isprintable()
            script = "adflow() { printf '%s\\0' \"$@\"; }; " + credit["command"]
            words = (
                subprocess.run(["bash", "-c", script], capture_output=True, check=True)
                .stdout.decode()
                .split("\0")
            )
            flags = {name[2:]: value for name, value in zip(words[2:-1:2], words[3::2], strict=True)}
            only = row["filter"] | {"to": min(row["filter"]["to"], day_named(19)), "reason": credit["reason"]}
            assert flags == {
                name: value if isinstance(value, str) else value[0] for name, value in only.items()
            }

    rules = parse_rules("\n".join(row["rule"] for row in found if row["rule"]))
    for message in apply_messages(rules, "id", "a test", NOON):
        world.driver.send(*message)
    world.driver.settle()
    invalid = await every_row("clicks", single_clicks, world.driver, invalid=True)
    assert {click["id"] for click in invalid} == open_ids


async def test_a_finding_whose_input_is_not_set_is_named(make_world):
    world = make_world()
    assert {row["why"] for row in (await suspects(world.driver))["not_checked"]} == {
        "there are no valid clicks"
    }
    world.feed(clicks(3) + clicks(1, user="-"))
    world.driver.settle()
    answer = await suspects(world.driver)
    whys = {row["finding"]: row["why"] for row in answer["not_checked"]}
    assert not answer["suspects"] and "metronome" not in whys and len(whys) == 6
    assert "ADFLOW_CONVERSION_TOPIC" in whys["never_converts"]
    assert "ADFLOW_IMPRESSION_TOPIC" in whys["too_many_clicks"]
    assert "ADFLOW_ADS" in whys["keeps_returning"]


@pytest.mark.parametrize("size", [1, 2, 7, 60])
async def test_a_few_clicks_with_gaps_in_every_field_give_no_finding(make_world, tmp_path, size):
    month = Month(2, 5000, 8)
    month.clicks = month.clicks.sample(size, seed=size).with_columns(converted_ms=5)
    month.impressions = (
        month.impressions.head(0) if size == 2 else month.impressions.with_columns(impressions=3)
    )
    for field in ("publisher", "ip", "agent")[: size % 4]:
        month.clicks = month.clicks.with_columns(month.clicks[field].scatter(0, None))
    world, _ = world_with(make_world, tmp_path, month)
    assert (await suspects(world.driver))["suspects"] == []


def test_the_hourly_check_counts_new_suspects_and_keeps_no_user():
    def found(value, credited=0):
        return {
            "finding": "metronome",
            "field": "user",
            "value": value,
            "clicks": 9,
            "amount": "1.00",
            "credited": credited,
        }

    check = HourlyCheck(None)
    check.note([found("ann")], 1)
    check.note([found("ann"), found("bo"), found("cy", credited=9)], 2)
    check.note([found("bo")], 3)
    assert check.new["metronome"] == 1
    assert [row["value"] for row in check.latest["suspects"]] == [None]
