"""A change of the partition count, at any moment and between any counts, changes no answer."""

import json
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from adflow.engine.channel import CLOSE_THROUGH
from adflow.engine.driver import Driver
from adflow.engine.intake import REPLAYED
from adflow.engine.queries.builtin import closed_through, rejects
from adflow.engine.repartition import rules_of
from adflow.engine.state.table import Spread, Table, shard_of, split_key
from adflow.engine.topology import POSITIONS, Topology, build_topology
from adflow.errors import UserError
from adflow.formats.records import Layout
from adflow.jobs.clicks.rules.file import parse_rules
from adflow.jobs.clicks.rules.rulebook import apply_messages
from adflow.jobs.searches.agents import SEARCH
from adflow.jobs.searches.agents import keywords as top_keywords
from adflow.settings import Settings
from tests.jobs.clicks.world import DAY, NOON, World, clicks, random_clicks, user_named
from tests.jobs.enrichment import rig as enrichment
from tests.jobs.enrichment.workload import as_rejoin, measurements, rejoin, resource_files
from tests.jobs.searches import workload as keywords
from tests.jobs.sessions import generate
from tests.jobs.sessions import recount as sessions
from tests.jobs.sessions.rig import Rig as SessionRig
from tests.moving import rules
from tests.moving.drivers import migrate, repartition, stumble


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr("adflow.engine.batch.ROUND_ROWS", 25)
    monkeypatch.setattr("adflow.engine.repartition._BUFFERED_ROWS", 7)


def test_every_table_has_a_rule_or_a_key_that_names_its_shard():
    topology = build_topology(Settings())
    rules_ = rules_of(topology)
    assert [t.name for t in topology.tables.values() if t not in rules_ and t.sharded_by not in t.key] == []

    job = topology.jobs["searches"]
    stage = replace(job.stages[0], tables=(Table("stray", "~", ("day",), "", sharded_by=Spread.LOCAL),))
    with pytest.raises(LookupError, match="stray"):
        rules_of(Topology(topology.settings, [replace(job, stages=(stage,))]))


def assert_rows_are_where_their_keys_say(driver):
    for table in driver.topology.tables.values():
        for index, shard in driver.shards.items():
            homes = {
                table.shard_for(split_key(key), len(driver.shards)) for key, _ in shard.rows(table).scan()
            }
            assert homes <= {index, None}, table.name


@pytest.mark.parametrize("seed", range(8))
async def test_clicks_rules_commands_and_closing_days_equal_a_recount(seed, tmp_path):
    random = Random(seed)
    areas = random.choice([None, {"北京": "华北", "天津": "华北"}])
    world = World(
        tmp_path,
        areas=areas,
        partitions=4,
        ban_threshold=9,
        top_n=2,
        click_fields=rules.FIELDS,
        keep_clicks=True,
    )
    driver, recount = world.driver, world.recount
    migrate(driver)

    def feed(first_ms):
        lines = list(rules.with_ips(random, random_clicks(random, 60, first_ms, NOON, users=30)))
        recount.add(lines)
        for partition in range(3):
            world._send([line.encode() for line in lines[partition::3]], partition)

    for turn in range(6):
        feed(NOON - 2 * DAY)
        if turn in (1, 3):
            text = rules.FILES[turn // 2]
            recount.apply(text)
            for message in apply_messages(parse_rules(text), f"rules {turn}", "a test", NOON):
                driver.send(*message)
        world.command(user_named(random.randrange(6)), random.choice(["ban", "ban", "unban", "allow"]))
        stumble(driver, random)
        if random.random() < 0.3:
            await world.check()
    await world.check()

    feed(NOON - 2 * DAY)
    driver.step()
    driver.send(CLOSE_THROUGH, 0, ["clicks"], "2020-08-14")
    for day in ("2020-08-13", "2020-08-14"):
        recount.close(day)
    while await closed_through(driver, "clicks") != "2020-08-14":
        stumble(driver, random)
    await world.check()

    # Taking a leader's clicks back needs the right contenders of every shard.
    for number in range(8, 30):
        world.command(user_named(number), "ban")
    await world.check()
    assert_rows_are_where_their_keys_say(driver)
    assert {key[:10] for key, _ in world.rows("user_ads")} == {"2020-08-15"}
    assert world.rows("day_orders") == []
    kept = [json.loads(value) for output in world.outputs for _, value in output.records]
    assert Counter((c["time_ms"], c["user"], c["reason"]) for c in kept) == Counter(
        (c["time_ms"], c["user"], c["reason"]) for c in recount.verdicts(recount.final)
    )


@pytest.mark.parametrize("seed", range(8))
def test_each_event_leaves_once_with_its_row(seed):
    random = Random(seed)
    files = resource_files(seed, 40, enrichment.START_MS, keys=25)
    events = list(measurements(seed, 300, enrichment.START_MS, keys=30))
    [(name, lines)] = files = {"all.csv": [line for lines in files.values() for line in lines]}.items()
    with enrichment.Rig(partitions=3) as rig:
        migrate(rig)
        messages = rig.messages(name, [*lines, "no row"], page_lines=30)
        for turn, message in enumerate(messages):
            rig.queue_events(events[turn :: len(messages)], random.randrange(5))
            rig.post(message)
            stumble(rig, random)
        rig.settle()
        expected = rejoin(events, dict(files))
        matched = sum(count for record, count in expected.items() if record[2])
        assert 0 < len(rig.records) == matched < len(events)
        assert rig.status()["events"]["waiting"] == len(events) - matched
        rig.advance(enrichment.WAIT_MS)
        assert as_rejoin(rig.records) == expected
        assert rig.status()["events"]["matched"] == matched
        assert rig.status()["files"] == [{"file": name, "state": "loaded", "rows": 120, "rejected": 1}]
        assert [reject["value"] for reject in rig.rejects] == ["no row"]


def test_a_day_that_only_some_shards_have_closed_still_serves_the_next():
    served, waits = "1", "4"
    assert shard_of(served, 2) != shard_of(waits, 2)
    evening = enrichment.START_MS + DAY - 1000
    with enrichment.Rig(partitions=2) as rig:
        migrate(rig)
        rig.load("a.csv", f"{served},77,{evening}")
        rig.events(f"{waits},-80,{evening}")
        rig.send(CLOSE_THROUGH, 0, ["enrichment"], "2020-08-15")
        rig.settle()
        assert rig.stored("last_resources") and rig.stored("waiting_events")

        repartition(rig, 1)
        rig.events(f"{served},-80,{evening + 2000}")
        assert rig.take() == ["77"]
        rig.advance(enrichment.WAIT_MS)
        rig.advance(1000)
        assert rig.take() == [None]
        assert (
            rig.view(0).rows(rig.topology.tables["calendar"]).get("enrichment\t2020-08-15")["step"] == "final"
        )


@pytest.mark.parametrize("seed", range(4))
async def test_sessions_equal_a_recount(seed):
    random = Random(seed)
    actions, profiles = list(generate.actions(seed, 80)), generate.profiles(seed)
    with SessionRig(partitions=2) as rig:
        migrate(rig)
        rig.introduce(profiles)
        for turn in range(4):
            rig.act(actions[turn::4], random.randrange(5))
            stumble(rig, random)
        rig.settle()
        repartition(rig, 9)
        for task in ({}, generate.task(seed)):
            assert sessions.counted(await rig.answer(**task)) == sessions.recount(actions, profiles, task)


@pytest.mark.parametrize("seed", range(4))
async def test_searches_and_their_rejects_equal_a_recount(seed):
    random = Random(seed)
    lines = list(keywords.searches(seed, 400, NOON - 2 * DAY, days=2, users=30, keywords=15))
    with Driver(build_topology(Settings(partitions=5)), NOON) as driver:
        migrate(driver)
        layout = Layout(SEARCH, driver.settings)
        for turn in range(5):
            values = [line.encode() for line in [*lines[turn::5], *["bad"] * 45]]
            offsets = range(turn * 1000, turn * 1000 + len(values))
            driver.feed("filter_cities", layout.parse("t", random.randrange(4), offsets, values, NOON))
            driver.step()
            stumble(driver, random)
        driver.settle()
        assert keywords.as_recount(await top_keywords(driver)) == keywords.recount(lines)
        answer = await rejects(driver, job=["searches"])
        assert [(each["read"], each["rejected"]) for each in answer["intake"]] == [(625, 225)]
        newest = [turn * 1000 + 80 + n for turn in range(5) for n in range(45)][::-1][:100]
        assert [reject["offset"] for reject in answer["rejects"]] == newest


def test_positions_and_replays_follow_their_input_partitions():
    with Driver(build_topology(Settings(partitions=2)), NOON) as driver:
        migrate(driver)
        for index, row in enumerate([{"0": 10, "2": 12}, {"1": 11}]):
            driver.shards[index].rows(POSITIONS).put("route\tt", row)
        driver.shards[0].rows(REPLAYED).put("route\tt\t2\t7", 1)
        driver.step()
        repartition(driver, 4)
        shards = driver.shards.values()
        assert [s.rows(POSITIONS).get("route\tt") for s in shards] == [{"0": 10}, {"1": 11}, {"2": 12}, {}]
        assert [len(list(s.rows(REPLAYED).scan())) for s in shards] == [0, 0, 1, 0]


async def test_another_map_of_areas_does_no_harm_and_is_refused_while_a_day_is_ranked_for_good(tmp_path):
    world = World(tmp_path, areas={"北京": "华北"})
    driver = world.driver
    migrate(driver)
    world.feed(clicks(3, time_ms=NOON - DAY))
    driver.settle()
    repartition(driver, 2, areas=None)
    await world.check()
    driver.send(CLOSE_THROUGH, 0, ["clicks"], "2020-08-14")
    while world.rows("calendar")[0][1]["step"] != "close count":
        driver.step()
    with pytest.raises(UserError, match="ADFLOW_AREAS"):
        repartition(driver, 3, areas=None)
