"""Which row an event takes, how long it waits, and how long rows stay."""

import json
from random import Random

import pytest

from adflow.engine.batch import ROUND_ROWS
from adflow.jobs.enrichment.loading import SILENCE_MS
from tests.jobs.enrichment.rig import DAY_MS, START_MS, WAIT_MS, Rig, ms, topology
from tests.jobs.enrichment.workload import as_rejoin, measurements, rejoin, resource_files

ROW = "7,500,2020-08-15 06:00:00"
EVENT = "7,-85,2020-08-15 12:00:00"


def test_the_record():
    with Rig() as rig:
        rig.load("a.csv", ROW)
        rig.queue_events(["7,-85", "7", "007,-85.5"], timestamps=[ms("2020-08-15 12:00")] * 3)
        rig.settle()
        rig.advance(WAIT_MS)
        matched = {"int_id": "7", "enodeb_id": "500", "res_timestamp": ms("2020-08-15 06:00")}
        unmatched = {"int_id": "007", "enodeb_id": None, "res_timestamp": None}
        assert list(map(json.loads, rig.records)) == [
            record | {"rsrp": rsrp, "mro_timestamp": ms("2020-08-15 12:00")}
            for record, rsrp in [(matched, -85), (matched, None), (unmatched, -85.5)]
        ]


@pytest.mark.parametrize(
    ("after_ms", "expected"), [(-1, None), (0, "500"), (DAY_MS - 1, "500"), (DAY_MS, None)]
)
def test_a_row_serves_for_24_hours_from_its_time(after_ms, expected):
    with Rig(join_wait=0) as rig:
        rig.load("a.csv", ROW)
        rig.events(f"7,-85,{ms('2020-08-15 06:00') + after_ms}")
        assert rig.take() == [expected]


@pytest.mark.parametrize("closed", [False, True])
def test_a_row_serves_across_a_day_of_23_hours(closed):
    with Rig(join_wait=0, timezone="Europe/Berlin") as rig:
        rig.load("a.csv", "7,500,2020-03-28 23:30:00")
        rig.advance(3 * DAY_MS if closed else 0)
        rig.events("7,-85,2020-03-30 00:29:59", "7,-85,2020-03-30 00:30:00")
        assert rig.take() == ["500", None]


@pytest.mark.parametrize("order", ["eab", "eba", "abe", "bae"])
def test_an_event_before_or_after_two_files_gives_the_same_single_row(order):
    with Rig() as rig:
        files = {"a": [ROW], "b": ["7,501,2020-08-15 06:00:00", "7,502,2020-08-15 06:00:00"]}
        sends = [rig.messages(name, files[name], page_lines=1) for name in order.replace("e", "")]
        if order[0] == "e":
            rig.events(EVENT)
        for message in [send[0] for send in sends] + [message for send in sends for message in send[1:]]:
            rig.post(message)
            rig.settle()
        if order[-1] == "e":
            rig.events(EVENT)
        assert rig.take() == ["502"]
        rig.advance(2 * WAIT_MS)
        assert rig.take() == []


def test_the_wait_counts_from_first_sight_across_restarts_and_what_left_is_not_revised():
    with Rig(partitions=1) as rig:
        rig.events(EVENT)
        rig.advance(1000)
        rig.events("7,-86,2020-08-15 12:00:00")
        rig.load("other.csv", "8,1,2020-08-15 06:00:00")
        rig.restart()
        rig.advance(WAIT_MS - 1001)
        assert rig.take() == []
        rig.advance(1)
        assert rig.take() == [None]
        assert rig.status()["events"] == {
            "read": 2,
            "rejected": 0,
            "matched": 0,
            "unmatched": 1,
            "skipped": 0,
            "waiting": 1,
        }
        rig.load("a.csv", ROW)
        assert rig.take("rsrp") == [-86]
        assert rig.stored("waiting_events") == []


@pytest.mark.parametrize("join_wait", [0, 60, 10_000])
def test_no_event_leaves_while_the_job_is_paused_and_none_is_lost(join_wait):
    with Rig(partitions=1, join_wait=join_wait) as rig:
        rig.shards[0].paused_jobs = {"enrichment"}
        rig.load("a.csv", ROW)
        rig.events(EVENT, "8,-85,2020-08-15 12:00:00")
        rig.advance(100_000)
        assert rig.take() == []
        rig.shards[0].paused_jobs = set()
        rig.advance(5000)
        assert rig.take() == (["500", None] if join_wait < 100 else ["500"])


def test_a_shorter_wait_applies_to_the_events_that_wait():
    with Rig() as rig:
        rig.events(EVENT)
        rig.restart(topology(join_wait=1))
        rig.advance(1000)
        assert rig.take() == [None]


def test_no_event_takes_a_row_from_half_a_file():
    with Rig() as rig:
        rig.events(EVENT)
        begin, first, second, end = rig.messages("a.csv", [ROW, "7,501,2020-08-15 06:00:00"], page_lines=1)
        rig.post(begin, first)
        rig.settle()
        rig.advance(SILENCE_MS - 1)
        rig.restart()
        rig.advance(SILENCE_MS)
        rig.events(EVENT)
        assert rig.take() == []
        rig.post(second, end)
        rig.settle()
        assert rig.take() == ["501", "501"]


def test_events_stop_waiting_for_a_sender_that_has_gone():
    with Rig() as rig:
        rig.post(*rig.messages("a.csv", [ROW, "8,1,2020-08-15 06:00:00"], page_lines=1)[:2])
        rig.events(EVENT)
        rig.advance(SILENCE_MS)
        assert rig.take() == ["500"]
        assert rig.status()["files"] == [{"file": "a.csv", "state": "stopped", "rows": 1, "rejected": 0}]


def test_a_day_closes_only_when_its_events_have_left():
    with Rig() as rig:
        rig.load("a.csv", ROW)
        rig.advance(3 * DAY_MS - 1000)
        rig.events("8,-85,2020-08-15 12:00:00")
        rig.post(rig.messages("b.csv", ["9,1,2020-08-20 06:00:00"])[0])
        rig.events(EVENT)  # held by that file
        rig.advance(2000)
        rig.events(EVENT)
        assert (rig.take(), [reject["reason"] for reject in rig.rejects]) == ([], ["late"])
        rig.advance(SILENCE_MS)
        rig.advance(WAIT_MS)
        assert rig.take() == ["500", None]
        assert not [key for key, _ in rig.stored("resources") if key.startswith("2020-08-15")]


def test_rows_serve_the_next_day_while_it_is_open_and_then_all_are_gone():
    files = resource_files(1, 3 * ROUND_ROWS // 2, START_MS, files=1, days=1, keys=50, step_s=1)
    events = list(measurements(1, 200, START_MS + DAY_MS, days=1, keys=60))
    with Rig(START_MS + DAY_MS * 2, join_wait=0, partitions=2) as rig:
        rig.load("part-0.csv", *files["part-0.csv"])
        rig.advance(3 * DAY_MS)
        assert rig.stored("resources") == []
        assert len(rig.stored("last_resources")) == 50
        rig.events(*events)
        assert as_rejoin(rig.records) == rejoin(events, files)
        rig.advance(90 * DAY_MS)
        assert rig.stored("resources") + rig.stored("last_resources") == []


def test_a_closing_day_hands_its_last_rows_to_the_next_if_that_is_open():
    with Rig(START_MS + DAY_MS, join_wait=0) as rig:
        rig.load("a.csv", "7,500,2020-08-15 20:00:00", "7,501,2020-08-16 00:30:00")
        rig.advance(3 * DAY_MS)
        assert {key[:10] for key, _ in rig.stored("resources")} == {"2020-08-16"}
        assert rig.stored("last_resources") == []
        rig.events("7,-85,2020-08-16 00:10:00")
        assert rig.take() == ["500"]


def test_events_find_their_rows_while_the_day_before_is_being_deleted():
    rows = [f"{key},{key},2020-08-15 06:00:00" for key in range(2 * ROUND_ROWS + 1)]
    events = [f"{key},1,{ms('2020-08-16 05:00')}" for key in range(0, len(rows), 1000)]
    with Rig(join_wait=0, partitions=1, keep_days=0.001) as rig:
        rig.load("a.csv", *rows)
        rig._now_ms += 100_000
        for _ in range(20):
            rig.queue_events(events)
            rig.step()
        assert as_rejoin(rig.records) == rejoin(events * 20, {"a.csv": rows})
        assert {key[:10] for key, _ in rig.stored("resources")} == {"2020-08-16"}


def test_a_key_with_very_many_rows_keeps_them_small():
    random = Random(1)
    times = [START_MS + int(random.random() ** 8 * DAY_MS) for _ in range(8000)]
    files = {"a.csv": [f"7,{'𠮷' * 240}{number},{time}" for number, time in enumerate(times)]}
    events = [f"7,1,{time + random.choice([-1, 0, 1])}" for time in times[:300]]
    with Rig(join_wait=0) as rig:
        rig.load("a.csv", *files["a.csv"])
        rig.events(*events)
        assert as_rejoin(rig.records) == rejoin(events, files)
        assert max(row["bytes"] for _, row in rig.stored("resource_blocks")) < 40_000


@pytest.mark.parametrize("by_file", [True, False])
def test_many_waiting_events_leave_a_page_at_a_time(by_file):
    with Rig(partitions=1) as rig:
        rig.events(*[f"7,1,{START_MS + DAY_MS // 2}"] * (3 * ROUND_ROWS))
        if by_file:
            rig.post(*rig.messages("a.csv", [ROW]))
        else:
            rig._now_ms += WAIT_MS
        rig.step()
        assert len(rig.records) == ROUND_ROWS
        rig.restart()
        rig.settle()
        assert rig.take() == ["500" if by_file else None] * 3 * ROUND_ROWS


@pytest.mark.parametrize("seed", range(30))
def test_order_batches_partitions_repeats_and_restarts_change_nothing(seed):
    random = Random(seed)
    keys, shards = random.choice([2, 60]), random.randint(1, 5)
    files = resource_files(seed, 300, START_MS, keys=keys, step_s=random.choice([60, 3600, 43_200]))
    events = list(measurements(seed, 1000, START_MS, days=4, keys=keys + 1))
    zone = random.choice(["UTC", "Asia/Shanghai"])
    with Rig(partitions=shards, timezone=zone, input_timezone="UTC") as rig:
        # Each file has a sender that dies part-way, and one that starts again and cuts it differently.
        sends = [rig.messages(name, lines, random.randint(20, 99)) for name, lines in files.items()]
        begins = [[send.pop(0) for send in sends]]
        sends += [rig.messages(name, lines, 70)[: random.randint(1, 5)] for name, lines in files.items()]
        left = events.copy()
        while left or any(sends):
            if random.random() < 0.5:
                size = random.choice([1, 20, 200])
                rig.queue_events(left[:size], random.randrange(7))
                del left[:size]
            elif send := random.choice(sends):
                rig.post(*(begins.pop() if begins else []), *[send.pop(0)] * random.randint(1, 2))
            rig.step(only=random.sample(range(shards), random.randint(1, shards)))
            if random.random() < 0.1:
                rig.restart()
        rig.settle()
        expected = rejoin(events, files)
        assert as_rejoin(rig.records) == {record: n for record, n in expected.items() if record[2]}
        rig.advance(WAIT_MS)
        assert as_rejoin(rig.records) == expected
        assert rig.status()["events"]["waiting"] == 0


def test_carrying_rows_over_does_not_close_a_day_that_had_no_record():
    with Rig(partitions=3) as rig:
        rig.load("a.csv", "7,500,2020-08-15 20:00:00")
        for _ in range(7):
            rig.advance(DAY_MS)
        rig.events("7,-85,2020-08-16 09:00:00", "7,-85,2020-08-15 21:00:00")
        assert rig.take() == ["500"]
        assert [reject["detail"] for reject in rig.rejects] == ["2020-08-15 is final"]
        rig.advance(90 * DAY_MS)
        assert rig.stored("last_resources") == []
