"""Impressions and conversions on real workers: in one topic through a kill, and loaded wrongly."""

import json
import random
import time

import pytest

from tests.chaos.comparisons import differences
from tests.jobs.clicks.event_answers import in_events
from tests.jobs.clicks.test_events import STAGES, click, conversion, impression, random_events, tell
from tests.jobs.clicks.world import DAY, HOUR, NOON
from tests.recount.clicks import Recount
from tests.recount.events import EventRecount
from tests.support import until, until_equal

ZONE = "Asia/Kolkata"


@pytest.mark.slow
def test_a_shared_topic_is_counted_exactly_through_a_kill(make_app, tmp_path):
    wheres = {f"{kind}_where": f"event={kind}" for kind in STAGES}
    app = make_app(jobs="clicks", timezone=ZONE, click_fields="id=id,publisher=publisher", **wheres)
    app.values |= dict.fromkeys(["impression_topic", "conversion_topic"], app.topic("click"))
    rng, first_ms = random.Random(1), int(time.time() * 1000) - 8 * DAY
    records = random_events(rng, 3000, first_ms, first_ms + 3 * DAY)
    rng.shuffle(records)
    events = EventRecount(Recount(timezone=ZONE))
    for record in records:
        tell(events, record)
    lines = list(map(json.dumps, records))
    # This impression is rejected until the workers are given the pattern of its time.
    odd = impression("03/04/2020 05:06")
    app.send_lines("click", [json.dumps(odd), *lines[:8000]], partitions=3)

    worker = app.worker(restart_wait=0)
    until(lambda: worker.get("/api/ledger")["impressions"]["read"])
    app.send_lines("click", lines[8000:])
    worker.kill()
    worker = app.worker(restart_wait=0, time_format="%d/%m/%Y %H:%M")

    # What `feed` sends has no key that the conditions could look at.
    (seen := tmp_path / "seen.csv").write_text(f"time,ad,publisher\n{first_ms},fed,a\n")
    (made := tmp_path / "made.csv").write_text(f"click_id,time\nid1,{first_ms + 3 * DAY}\n")
    app.run("feed", "impressions", seen, impression_where="")
    app.run("feed", "conversions", made, conversion_where="")
    tell(events, impression(first_ms, "fed", "a"))
    tell(events, conversion(first_ms + 3 * DAY, "id1"))
    until_equal(lambda: differences(in_events(app, worker, events)), [])

    total, answer = len(records) + 3, json.loads(app.run("ledger", "--json").stdout)
    assert [answer[name]["read"] for name in ("ledger", "impressions", "conversions")] == [total] * 3
    assert [answer[name]["rejected"] for name in ("ledger", "impressions", "conversions")] == [0, 1, 0]
    assert not json.loads(app.run("rejects", "--job", "clicks", "--json").stdout)["rejects"]
    assert "Taken in: 0." in app.run("rejects", "replay", "--job", "clicks").stdout
    assert "Taken in: 1." in app.run("rejects", "replay", "--job", "impressions").stdout
    tell(events, odd | {"time": 1585870560000})
    until_equal(lambda: differences(in_events(app, worker, events)), [])

    assert f"topic {app.topic('click')}, conversions" in app.run("check", time_format="%d/%m/%Y %H:%M").stdout
    app.run("verify")


def test_wrong_loads_of_impressions_and_conversions_are_replaced(make_app):
    app = make_app(jobs="clicks", timezone=ZONE, click_fields="id=id,publisher=publisher")
    app.values |= {f"{kind}_topic": f"in.{app.id}.{kind}" for kind in ("impression", "conversion")}
    events = EventRecount(Recount(timezone=ZONE))

    def send(*records):
        for record in records:
            tell(events, record)
        app.send_lines(records[0]["event"], list(map(json.dumps, records)), partitions=3)

    send(click(NOON, "a", "ana"), click(NOON, "b", "bo"))
    send(impression(NOON), impression(NOON - HOUR), impression(NOON, "wrong"), impression(NOON - DAY))
    send(conversion(NOON + 1, "a"), conversion(NOON + 1, "b"))
    worker = app.worker()
    until_equal(lambda: differences(in_events(app, worker, events)), [])

    for name, records in (("impressions", 3), ("conversions", 2)):
        done = app.run("days", "clear", "2020-08-15", "--input", name, "--reason", "wrong", stdin="y\n")
        assert f"counted on 2020-08-15: {records}." in done.stdout and f"removed: {records}." in done.stdout
        getattr(events, f"clear_{name}")("2020-08-15")
    send(*[impression(NOON)] * 8)
    send(conversion(NOON + 2, "a"))
    until_equal(lambda: differences(in_events(app, worker, events)), [])
    [row] = worker.get("/api/counts", by="day", day="2020-08-15")["counts"]
    assert (row["ctr"], row["cvr"]) == (0.25, 0.5)
    app.run("verify")
