"""Impressions and conversions on the driver, beside the recount."""

import json
import random
from collections import Counter

import pytest

from adflow.engine.access.audit_query import audit
from adflow.engine.access.forget import REQUESTS
from adflow.engine.channel import CLOSE_THROUGH
from adflow.engine.state.table import shard_of
from adflow.engine.topology import build_topology
from adflow.errors import UserError
from adflow.formats.decoder import decoder_for
from adflow.formats.records import Layout
from adflow.jobs.clicks.agents import build
from adflow.jobs.clicks.api.closing import clear_outcome, preview_clear
from adflow.jobs.clicks.api.counts import counts
from adflow.jobs.clicks.api.days import days
from adflow.jobs.clicks.api.events import (
    Converted,
    conversions,
    lack_publishers,
    ledgers,
    measured_days,
    read_converted,
    read_impressions,
)
from adflow.jobs.clicks.api.scan import scan
from adflow.jobs.clicks.click import CONVERSION, IMPRESSION
from adflow.jobs.clicks.trend import name_minute
from adflow.settings import Settings
from tests.jobs.clicks.judging.test_clear import send_clear
from tests.jobs.clicks.test_properties import ZONES
from tests.jobs.clicks.world import DAY, HOUR, NOON, World
from tests.moving.drivers import stumble
from tests.recount.events import EventRecount

# All three kinds of record are in one topic.
SHARED = {
    "click_fields": "id=id,publisher=publisher",
    **{f"{kind}_topic": "events" for kind in ("click", "impression", "conversion")},
    **{f"{kind}_where": f"event={kind}" for kind in ("click", "impression", "conversion")},
}
STAGES = {"click": "route", "impression": "impressions", "conversion": "conversions"}


def click(time_ms, id_, user="u", ad="1", publisher="p"):
    fields = {"user": user, "ad": ad, "id": id_, "publisher": publisher, "province": "p", "city": "c"}
    return {"event": "click", "time": time_ms, **fields}


def impression(time_ms, ad="1", publisher="p"):
    return {"event": "impression", "time": time_ms, "ad": ad, "publisher": publisher}


def conversion(time_ms, id_):
    return {"event": "conversion", "time": time_ms, "click_id": id_}


def tell(events, record):
    """Gives False if the record is late."""
    if record["event"] == "click":
        fields = [record[name] for name in ("time", "province", "city", "user", "ad")]
        return events.clicks.click(*fields, {name: record[name] or "" for name in ("id", "publisher")})
    if record["event"] == "impression":
        return events.impression(record["time"], record["ad"], record["publisher"])
    events.conversion(record["time"], record["click_id"])
    return True


def random_events(rng, size, first_ms, last_ms):
    """Ids recur, among users and days and in the same millisecond. Many conversions lie at a limit."""
    ads, publishers, made, clicks = ["1", "2", "广告"], ["a", "b", None], [], {}
    moments = [rng.randint(first_ms, last_ms) for _ in range(size // 3)]
    for _ in range(size):
        id_ = rng.choice([f"id{rng.randrange(size // 2)}"] * 9 + ["hot", "{click_id}", None])
        key = (
            rng.choice(moments[:5] if id_ == "hot" else moments),
            id_,
            f"u{rng.randrange(40)}",
            rng.choice(ads),
        )
        # Copies of one click are equal in every field, or the first to come would decide the others.
        made.append(clicks.setdefault(key, click(*key, rng.choice(publishers))))
        if rng.random() < 0.1:
            resent = key[0] + rng.choice([0, 50]), *key[1:]
            made.append(clicks.setdefault(resent, made[-1] | {"time": resent[0]}))
        for _ in range(rng.choice([0, 0, 1, 1, 2]) if id_ else 0):
            wait_ms = rng.choice([-1, 0, 9000, rng.randrange(2 * DAY), 2 * DAY, 2 * DAY + 1])
            made += [conversion(key[0] + wait_ms, id_)] * rng.choice([1, 1, 2])
    # One converted click is sure to be invalid.
    made += [click(first_ms + wait_ms, "resent", publisher="a") for wait_ms in (0, 1)]
    made.append(conversion(first_ms + 2, "resent"))
    made += [conversion(rng.randint(first_ms, last_ms), f"nobody{n}") for n in range(5)]
    for _ in range(3 * size):
        made.append(
            impression(rng.randint(first_ms, last_ms), rng.choice([*ads, "9"]), rng.choice(publishers))
        )
    return made


class EventWorld(World):
    def __init__(self, folder, now_ms=NOON, **settings):
        super().__init__(folder, now_ms, **SHARED | settings)
        self.events = EventRecount(self.recount, self.driver.settings.conversion_days)
        self.read, self.late, self.removed = Counter(), Counter(), Counter()

    def send(self, records, partition=0):
        """Every source that is on reads all the records."""
        driver, values = self.driver, [json.dumps(record).encode() for record in records]
        offsets = [next(self._offsets) for _ in values]
        for kind, stage in STAGES.items():
            if source := driver.topology.stages[stage].source:
                decoder = decoder_for(source.schema, driver.settings)
                driver.feed(stage, decoder.decode(source.topic, partition, offsets, values, driver.now_ms()))
                for record in (record for record in records if record["event"] == kind):
                    self.read[kind] += 1
                    self.late[kind] += not tell(self.events, record)
                    if kind == "click":
                        self._seen_ms.setdefault(self.recount.day_of(record["time"]), driver.now_ms())

    async def clear(self, kind, day, id_="a", step=None):
        """Of impressions or conversions. Like the route, it returns as soon as every shard has its cut."""
        send_clear(self, day, id_, input_=f"{kind}s", topic="events")
        while not await clear_outcome(self.driver, day, id_, f"{kind}s"):
            (step or self.driver.step)()
        self.removed[kind] += getattr(self.events, f"clear_{kind}s")(day)

    def forget(self, user):
        self.driver.restart(build_topology(self.driver.settings))
        origin = {"time_ms": self.driver.now_ms(), "actor": None, "reason": None}
        request = {"id": user, "user": user, "origin": origin}
        self.driver.send(REQUESTS, shard_of(user, len(self.driver.shards)), [request])

    async def converted(self, columns=("user", "ad"), only_day=None):
        """Each converted click's time, these columns, whether it is valid, and the wait."""
        self.driver.settle()
        rows = (await days(self.driver, day=[only_day] if only_day else ()))["days"]
        converted, found = await read_converted(self.driver, rows), []
        async for clicks in scan(self.driver, rows, {}, [*Converted.COLUMNS, *columns, "reason"]):
            for row in converted.lay_over(clicks).drop_nulls("converted_ms").iter_rows(named=True):
                found.append((row["time"], *map(row.get, columns), not row["reason"], row["converted_ms"]))
        return sorted(found)

    def expected(self, columns=("user", "ad"), only_day=None):
        found = [click for click in self.events.converted() if only_day in (None, click["day"])]
        return sorted((c["time_ms"], *map(c.get, columns), c["valid"], c["converted_ms"]) for c in found)

    async def impressions(self, names, *by, **filters):
        self.driver.settle()
        rows = []
        for day in await measured_days(self.driver, names):
            rows += (await read_impressions(self.driver, day, by, **filters)).to_dicts()
        for row in rows if "hour" in by else ():
            row["hour"] = name_minute(row["hour"], self.driver.settings.zone)
        return {tuple(row[name] for name in ("day", *by)): row["impressions"] for row in rows}

    async def check_events(self):
        events = self.events
        assert await self.converted() == self.expected()
        for day in sorted(self.recount.singles)[1:2]:
            assert await self.converted(only_day=day) == self.expected(only_day=day)
        assert (await conversions(self.driver))["conversions"] == self.events.by_own_day()
        names = sorted({key[0] for key in self.events.impressions})
        for by in ((), ("ad",), ("publisher",), ("hour",), ("hour", "ad", "publisher")):
            assert await self.impressions(names, *by) == self.events.impressions_by("day", *by)
        sums = self.events.impressions_by("day", "ad", "publisher")
        some = {key[:2]: count for key, count in sums.items() if key[1] != "2" and key[2] == "unknown"}
        assert await self.impressions(names, "ad", ads=["1", "9", "广告"], publishers=["unknown"]) == some
        for by in (["publisher"], ["day", "hour", "ad"]):
            rows = (await counts(self.driver, by=by, limit=10_000))["counts"]
            for name, sums_by in (
                ("impressions", events.impressions_by),
                ("conversions", events.conversions_by),
            ):
                assert {tuple(map(row.get, by)): row[name] for row in rows if row[name] != 0} == sums_by(*by)
        answer, total = await ledgers(self.driver), self.read.total()
        for kind in ("impression", "conversion"):
            read, late, removed = self.read[kind], self.late[kind], self.removed[kind]
            parts = {"counted": read - late - removed, "rejected": late, "skipped": total - read}
            assert answer[f"{kind}s"] == {"read": total, **parts, "removed": removed, "in_flight": 0}


@pytest.mark.parametrize("seed", range(8))
async def test_the_numbers_equal_the_recount_in_any_order_through_any_change(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("adflow.engine.batch.ROUND_ROWS", rng.choice([10, 20_000]))
    monkeypatch.setattr("adflow.jobs.clicks.events._ROW_CONVERSIONS", rng.choice([3, 2000]))
    for name in ("_PAGE_ROWS", "_COLLECTED_ROWS"):
        monkeypatch.setattr(f"adflow.jobs.clicks.api.events.{name}", rng.choice([7, 200_000]))
    zone, first_ms = ZONES[seed % len(ZONES)]
    world = EventWorld(
        tmp_path, first_ms + 10 * DAY, timezone=zone, ban_threshold=2, conversion_days=2, partitions=3
    )
    early = random_events(rng, 75, first_ms, first_ms + 2 * DAY)
    later = random_events(rng, 75, first_ms + DAY, first_ms + 5 * DAY)
    # Many conversions come only once their click's day, and their own, are final.
    later += [record for record in early if record["event"] == "conversion"][::2]
    early = [record for record in early if record["event"] != "conversion" or record not in later]
    for records in (early, later):
        rng.shuffle(records)
        for start in range(0, len(records), 150):
            world.send(records[start : start + 150], rng.randrange(5))
            for shard in world.driver.shards.values():
                shard.is_backlogged = rng.random() < 0.5
            world.driver.step(rng.sample(sorted(world.driver.shards), 1))
            if rng.random() < 0.2:
                stumble(world.driver, rng)
        world.driver.restart()
        await world.check_events()
        world.wait(3 * DAY)
    await world.check_events()
    assert world.late["impression"] and {valid for *_, valid, _ in world.expected()} == {True, False}


async def test_a_conversion_belongs_to_the_last_click_before_it_within_the_window(tmp_path):
    world = EventWorld(tmp_path, NOON + 20 * DAY)
    clicks = [
        click(NOON, name, name) for name in ("at once", "last moment", "too late", "too early", "twice")
    ]
    clicks += [click(NOON + days * DAY, "reused", f"day {days}") for days in (0, 2, 4)]
    clicks += [click(NOON, "resent"), click(NOON + 5, "resent"), click(NOON, "{click_id}", "macro")]
    waits = {"at once": 0, "last moment": 7 * DAY, "too late": 7 * DAY + 1, "too early": -1, "twice": 9}
    waits |= {"reused": 3 * DAY, "resent": 100, "{click_id}": 1}
    world.send([conversion(NOON + wait_ms, id_) for id_, wait_ms in [*waits.items(), ("twice", 4)]])
    world.driver.settle()
    world.send(clicks)

    assert await world.converted(["user"]) == [
        (NOON, "at once", True, 0),
        (NOON, "last moment", True, 7 * DAY),
        (NOON, "twice", True, 4),
        (NOON + 5, "u", False, 95),
        (NOON + 2 * DAY, "day 2", True, DAY),
    ]
    assert sum(row["no_click"] for row in (await conversions(world.driver))["conversions"]) == 3


async def test_forgetting_a_user_changes_no_conversion_and_leaves_no_id(tmp_path):
    world = EventWorld(tmp_path)
    world.send(
        [click(NOON, "before-id", "ana"), click(NOON + 1, "after-id", "ana"), click(NOON, "other", "bo")]
    )
    world.send([conversion(NOON + 10, "before-id")])
    world.wait(4 * DAY)
    world.forget("ana")
    world.driver.settle()
    world.send([conversion(NOON + DAY, "after-id")])

    assert await world.converted(["id"]) == [(NOON, None, True, 10), (NOON + 1, None, True, DAY - 1)]
    assert len(world.rows("conversions")) == 2 and "-id" not in str(world.rows("conversions"))


async def test_a_cleared_day_keeps_its_impressions_and_its_new_clicks_are_converted(tmp_path):
    world = EventWorld(tmp_path, click_topic="clicks")
    world.send([click(NOON, "a", "wrong"), impression(NOON), conversion(NOON + 9, "a")])
    world.driver.settle()
    assert "impressions stay" in (await preview_clear(world.driver, day="2020-08-15"))["summary"][-2]
    send_clear(world, "2020-08-15", "request")
    assert await world.converted() == []

    world.send([click(NOON + 2, "a", "right")])
    assert await world.converted() == [(NOON + 2, "right", "1", True, 7)]
    assert await world.impressions(["2020-08-15"]) == {("2020-08-15",): 1}


@pytest.mark.parametrize("seed", range(6))
async def test_cleared_events_are_as_if_never_sent_whatever_is_on_its_way(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("adflow.engine.batch.ROUND_ROWS", [2, 20_000][seed % 2])
    monkeypatch.setattr("adflow.jobs.clicks.events._ROW_CONVERSIONS", rng.choice([3, 2000]))
    world = EventWorld(tmp_path, NOON + 5 * DAY, conversion_days=2, partitions=3)
    driver, records = world.driver, random_events(rng, 30, NOON, NOON + DAY)

    def step():
        driver._now_ms += 1
        for shard in driver.shards.values():
            shard.is_backlogged = rng.random() < 0.3
        driver.step(rng.sample(sorted(driver.shards), rng.randint(1, len(driver.shards))))
        if rng.random() < 0.1:
            driver.restart()
        if rng.random() < 0.05:
            stumble(driver, rng)

    world.send(records)
    events = [record for record in records if record["event"] != "click"]
    for number in range(6):
        for _ in range(3):
            world.send(rng.sample(events, 25), rng.randrange(5))
            for _ in range(rng.randrange(3)):
                step()
        kind = "conversion" if number % 3 == 1 else "impression"
        await world.clear(kind, rng.choice(["2020-08-15", "2020-08-16"]), str(number), step)
    world.send(rng.sample(events, 25), rng.randrange(5))
    for _ in range(5):
        step()
    driver.restart()
    await world.check_events()
    assert world.removed["impression"] and world.removed["conversion"]
    assert not world.rows("held_impressions") and not any(row["step"] for _, row in world.rows("clears"))


async def test_wrong_loads_of_events_are_replaced_and_give_the_right_rates(tmp_path):
    world, day = EventWorld(tmp_path), "2020-08-15"

    async def figures():
        world.driver.settle()
        rows = (await counts(world.driver, by=["ad", "publisher"]))["counts"]
        return [(row["ad"], row["impressions"], row["ctr"], row["conversions"], row["cvr"]) for row in rows]

    world.send([click(NOON, "a", "ana"), click(NOON, "b", "bo"), impression(NOON - DAY, "3")])
    world.send(
        [*[impression(NOON)] * 20, impression(NOON, "2"), conversion(NOON, "a"), conversion(NOON, "b")]
    )
    assert await figures() == [("1", 20, 0.1, 2, 1), ("2", 1, 0, 0, None), ("3", 1, 0, 0, None)]
    for kind, records in (("impression", 21), ("conversion", 2)):
        assert (await preview_clear(world.driver, day=day, input_=f"{kind}s"))["gross"] == records
        await world.clear(kind, day)
        world.driver.settle()
        outcome = await clear_outcome(world.driver, day, "a", f"{kind}s")
        assert (outcome["removed"], outcome["taken_back"], outcome["settled"]) == (records, 0, True)
    world.send([*[impression(NOON)] * 8, conversion(NOON, "a")])

    assert await figures() == [("1", 8, 0.25, 1, 0.5), ("3", 1, 0, 0, None)]
    await world.check_events()
    entries = (await audit(world.driver, action=("clear_day",)))["audit"]
    assert {entry["detail"].split()[2] for entry in entries} == {"impressions", "conversions"}


async def test_cleared_impressions_leave_no_publisher_behind(tmp_path):
    world = EventWorld(tmp_path)
    world.send([impression(NOON, publisher="wrong")])
    world.driver.settle()
    await world.clear("impression", "2020-08-15")
    world.send([impression(NOON, publisher=None)])

    assert await world.impressions(["2020-08-15"], "publisher") == {("2020-08-15", "unknown"): 1}
    assert await lack_publishers(world.driver, ["2020-08-15"])


async def test_a_day_closes_behind_a_clear_and_then_only_its_conversions_can_be_cleared(tmp_path):
    world, day = EventWorld(tmp_path, NOON + DAY), "2020-08-15"
    world.send([click(NOON, "a"), impression(NOON), impression(NOON), conversion(NOON, "a")])
    world.driver.settle()
    await world.clear("impression", day)
    assert (await ledgers(world.driver))["impressions"]["in_flight"]
    world.send([impression(NOON)])
    world.driver.send(CLOSE_THROUGH, 0, ["clicks"], day)
    assert await world.impressions([day]) == {(day,): 1}

    world.driver.advance(HOUR)
    before = await days(world.driver)
    with pytest.raises(UserError, match="final or closing"):
        await world.clear("impression", day, "b")
    world.driver.advance(DAY)
    await world.clear("conversion", day)
    assert await world.converted() == [] and await world.impressions([day]) == {(day,): 1}
    assert before["days"][0]["final"] and await days(world.driver) == before


async def test_an_input_that_is_off_cannot_be_cleared(tmp_path):
    world = EventWorld(tmp_path, impression_topic=None)
    with pytest.raises(UserError, match="ADFLOW_IMPRESSION_TOPIC"):
        await preview_clear(world.driver, day="2020-08-15", input_="impressions")


@pytest.mark.parametrize("age_days", [0, 5])
@pytest.mark.parametrize(
    ("question", "figures"),
    [
        ({"by": ["ad"], "publisher": ["p"]}, [(8, 0.25, 1, 0.5), (1, 0, 0, None)]),
        ({"by": ["advertiser"]}, [(9, 2 / 9, 1, 0.5)]),
        ({"by": ["city"]}, [(None, None, 1, 0.5)]),
        ({"by": ["day"], "user": ["ana"]}, [(None, None, 1, 1)]),
        ({"by": ["reason"]}, [(None, None, 1, 0.5), (None, None, 0, None)]),
    ],
)
async def test_counts_give_a_rate_or_null(tmp_path, age_days, question, figures):
    world = EventWorld(tmp_path)
    world.send([click(NOON, "a", "ana"), click(NOON, "b", "bo"), click(NOON + 1, "b", "bo")])
    world.send(
        [*[impression(NOON)] * 8, impression(NOON, "2"), conversion(NOON, "a"), conversion(NOON + 1, "b")]
    )
    world.wait(age_days * DAY)

    rows = (await counts(world.driver, **question))["counts"]
    assert [(row["impressions"], row["ctr"], row["conversions"], row["cvr"]) for row in rows] == figures


@pytest.mark.parametrize("age_days", [0, 5])
async def test_impressions_go_to_their_ads_advertiser_with_or_without_a_click(tmp_path, age_days):
    (tmp_path / "ads.csv").write_text("ad,advertiser,cpc\n1,Acme,1\n2,Acme,1\n3,Bolt,1\n")
    world = EventWorld(tmp_path, ads=tmp_path / "ads.csv")
    world.send([click(NOON, "a", ad="1"), click(NOON, "b", ad="3")])
    world.send([impression(NOON, ad) for ad in "1" + "22" + "3333" + "44444444"])
    world.wait(age_days * DAY)

    async def by_advertiser(**only):
        rows = (await counts(world.driver, by=["advertiser"], **only))["counts"]
        return {row["advertiser"]: (row["valid"], row["impressions"]) for row in rows}

    assert await by_advertiser() == {"Acme": (1, 3), "Bolt": (1, 4), "unknown": (0, 8)}
    assert await by_advertiser(advertiser=("Acme",)) == {"Acme": (1, 3)}
    assert await by_advertiser(ad=("2", "3")) == {"Acme": (0, 2), "Bolt": (1, 4)}
    assert await by_advertiser(ad=("2", "3"), advertiser=("Acme",)) == {"Acme": (0, 2)}


async def test_impressions_do_not_start_the_clock_of_a_day(tmp_path):
    world = EventWorld(tmp_path)
    world.send([impression(NOON), conversion(NOON + 1, "a")])
    world.wait(30 * DAY)
    # `verify` and `reset` know the app's days by the calendar.
    assert [key for key, _ in world.rows("calendar")] == ["clicks\t2020-08-15"]
    world.send([click(NOON, "a"), impression(NOON)])

    assert await world.valid() == {"2020-08-15": 1}
    assert await world.impressions(["2020-08-15"]) == {("2020-08-15",): 2}
    assert await world.converted() == [(NOON, "u", "1", True, 1)]
    assert (await days(world.driver))["days"][0]["closes_ms"] == NOON + 33 * DAY


async def test_an_operator_closes_the_impressions_of_a_day_with_no_click(tmp_path):
    world = EventWorld(tmp_path, NOON + DAY)
    world.send([impression(NOON)])
    world.driver.send(CLOSE_THROUGH, 0, ["clicks"], "2020-08-15")
    world.driver.settle()
    world.send([impression(NOON), conversion(NOON, "a")])

    assert await world.impressions(["2020-08-15"]) == {("2020-08-15",): 1}
    answer = await ledgers(world.driver)
    assert (answer["impressions"]["rejected"], answer["conversions"]["rejected"]) == (1, 0)
    [row] = (await counts(world.driver, by=["day"], day=["2020-08-15"]))["counts"]
    assert (row["impressions"], row["final"]) == (1, True)
    world.wait(90 * DAY)
    assert not world.rows("impressions")


async def test_held_impressions_are_counted_before_their_day_is_final(tmp_path):
    world = EventWorld(tmp_path, partitions=1)
    world.send([click(NOON, "a")])
    world.wait(3 * DAY + 12 * HOUR - 1)
    world.driver.shards[0].is_backlogged = True
    world.send([impression(NOON)] * 3)
    for _ in range(60):
        world.driver._now_ms += 1
        world.driver.step()
    assert world.rows("held_impressions") and not (await days(world.driver))["days"][0]["final"]

    world.driver.advance(10_000)
    assert (await days(world.driver))["days"][0]["final"]
    assert await world.impressions(["2020-08-15"]) == {("2020-08-15",): 3}


async def test_a_day_that_closed_while_an_input_was_off_has_no_figure(tmp_path):
    world = EventWorld(tmp_path, impression_topic=None, conversion_topic=None)
    world.send([click(NOON, "a")])
    world.wait(4 * DAY)
    assert (await ledgers(world.driver)).keys() == {"ledger"}
    assert await read_converted(world.driver, (await days(world.driver))["days"]) is None

    world.restart(impression_topic="events", conversion_topic="events")
    later = NOON + 4 * DAY
    world.send([impression(NOON), conversion(NOON + 5, "a"), click(later, "b"), click(later - DAY, "c")])
    world.send([impression(later)])
    world.wait(4 * DAY)
    world.restart(impression_topic=None)

    by_day = await counts(world.driver, by=["day"])
    found = {row["day"]: row["impressions"] for row in by_day["counts"]}
    assert found == {"2020-08-15": None, "2020-08-18": 0, "2020-08-19": 1}
    assert by_day["notes"] == ["No impressions can be given for 2020-08-15, since none are known."]
    assert [row["impressions"] for row in (await counts(world.driver, by=["ad"]))["counts"]] == [None]
    assert (await ledgers(world.driver))["impressions"]["rejected"] == 1
    assert await world.converted() == [(NOON, "u", "1", True, 5)]


async def test_a_conversion_outlives_the_day_that_it_counts_on_and_then_goes(tmp_path):
    world = EventWorld(tmp_path, NOON + DAY, history_days=10)
    world.send([conversion(NOON + 1, "a")])
    world.wait(8 * DAY)
    world.send([click(NOON, "a"), impression(NOON)])
    world.wait(9 * DAY)
    assert await world.converted() == [(NOON, "u", "1", True, 1)]

    world.wait(DAY)
    [row] = (await conversions(world.driver))["conversions"]
    assert (row["conversions"], row["no_click"]) == (1, None)
    world.wait(2 * HOUR)
    assert not any(map(world.rows, ["conversions", "impressions", "ad_impressions", "impression_days"]))


@pytest.mark.parametrize("kind", STAGES)
def test_each_input_of_a_shared_topic_needs_its_condition(kind):
    with pytest.raises(UserError, match=f"share the topic events.*ADFLOW_{kind.upper()}_WHERE"):
        build(Settings(_env_file=None, **SHARED | {f"{kind}_where": None}))


@pytest.mark.parametrize(
    ("schema", "settings", "value", "expected"),
    [
        (IMPRESSION, {}, f"{NOON},7", (NOON, "7", "unknown")),
        (IMPRESSION, {}, f"{NOON}\t7\t-", (NOON, "7", "unknown")),
        (
            IMPRESSION,
            {},
            {"timestamp": NOON, "ad_id": 7, "publisher": "p", "event": "view"},
            (NOON, "7", "p"),
        ),
        (IMPRESSION, {}, {"time": NOON, "ad": 7, "type": "click"}, "ambiguous"),
        (
            IMPRESSION,
            {"impression_format": "combined", "impression_fields": "ad=request?ad,publisher=request?site"},
            '1.2.3.4 - - [15/Aug/2020:12:00:00 +0000] "GET /i?ad=7&site=a%20b HTTP/1.1" 200 43 "-" "-"',
            (NOON, "7", "a b"),
        ),
        (CONVERSION, {}, {"time": NOON, "click_id": 12, "event": "signup"}, (NOON, "12")),
        (CONVERSION, {}, {"time": NOON, "click": "c", "event": "purchase"}, (NOON, "c")),
        (CONVERSION, {}, {"time": NOON, "click_id": "c", "event": "click"}, "ambiguous"),
        (CONVERSION, {}, {"time": NOON}, "missing_field"),
        # What `feed impressions` sends, to a topic that conversions share.
        (
            CONVERSION,
            {"conversion_unwrap": "payload", "conversion_where": "payload.event=conversion"},
            {"time": NOON, "ad": "7", "publisher": "p"},
            "skipped",
        ),
    ],
)
def test_a_record_is_read(schema, settings, value, expected):
    value = (value if isinstance(value, str) else json.dumps(value)).encode()
    chunk = Layout(schema, Settings(_env_file=None, **settings)).parse("topic", 0, [0], [value], NOON)
    outcomes = [*map(tuple, chunk.rows), *(reason for _, reason, _ in chunk.rejects)] or ["skipped"]
    assert outcomes == [expected]
