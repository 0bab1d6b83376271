"""A day is final for good, so nothing but its deadline or an operator may close it."""

import json
import sys

import pytest
from aiokafka.admin import NewPartitions

from tests.chaos.comparisons import table
from tests.runtime.clicks import NOW_MS, clicks, expect, status, wait_until_level
from tests.support import until, until_equal
from tests.support.servers import own_kafka

DAY_S = 86_400
DAY, DAY_MS = "2020-08-15", 1_597_492_800_000
# The worker's clock is ahead by the seconds in the file `ahead`.
SKEWED = """
import pathlib, time
time.time = lambda real=time.time: real() + float(pathlib.Path("ahead").read_text() or 0)
from faust.cli.faust import cli
cli()
"""


def step(worker):
    return table(worker, "calendar").get(("clicks", DAY), {}).get("step")


@pytest.mark.parametrize("by_command", [True, False])
def test_the_clicks_of_a_new_input_partition_count_before_their_day_closes(click_app, by_command):
    app = click_app(partitions=2, keep_days=3 if by_command else 4 / DAY_S)
    topic = app.topic("click")
    app.topics.create(topic)
    worker = app.worker()
    app.send("click", clicks(1, time_ms=DAY_MS))
    app.topics.admin(lambda admin: admin.create_partitions({topic: NewPartitions(3)}))
    for partition in (1, 2):
        app.topics.send(topic, clicks(3, time_ms=DAY_MS), partition)
    if by_command:
        worker.post("/api/days/close", {"through": DAY})
    until_equal(lambda: step(worker), "final")
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["read"], 7)
    assert worker.get("/api/ledger")["ledger"]["valid"] == 7


def test_lower_keep_days_or_history_days_take_a_command(click_app):
    app = click_app(partitions=1)
    app.send("click", clicks(2, time_ms=DAY_MS))
    worker = app.worker()
    until_equal(lambda: step(worker), "open")
    worker.stop()
    worker.env["ADFLOW_KEEP_DAYS"] = "1e-6"
    assert worker.start(wait=False).wait(30) == 1
    assert "adflow days shorten --keep-days 1e-06" in worker.log
    assert "--history-days 89" in app.run("check", "--json", history_days=89, check=False).stdout

    declined = app.run("days", "shorten", "--keep-days", "1e-6", stdin="n\n", check=False)
    assert declined.returncode == 1 and f"clicks: {DAY} would become final at once" in declined.stdout
    app.run("days", "shorten", "--keep-days", "1e-6", "--yes")
    worker.start()
    until_equal(lambda: step(worker), "final")
    expect(worker, 2)


@pytest.mark.slow
def test_a_worker_that_stood_by_with_fewer_days_never_takes_over_and_a_rolling_change_does(click_app):
    app = click_app(partitions=1, restart_wait=0)
    first = app.worker()
    longer, usual = app.worker(history_days=400), app.worker()
    first.stop()
    until(lambda: any("ADFLOW_HISTORY_DAYS" in text for text in status(usual)["warnings"].values()))
    app.send("click", clicks(1, time_ms=DAY_MS))
    expect(longer, 1)
    longer.stop()
    assert usual.wait() == 1
    assert "adflow days shorten --history-days 90" in usual.log

    longer.start()
    app.run("days", "shorten", "--history-days", 90, "--yes")
    usual.start()
    longer.stop()
    app.send("click", clicks(1, time_ms=DAY_MS))
    expect(usual, 2)


@pytest.mark.slow
def test_no_day_closes_or_expires_on_a_clock_that_is_days_ahead(click_app, tmp_path):
    # Before version 4, Kafka takes a record of any time.
    with own_kafka(tmp_path, properties={"log.message.timestamp.after.max.ms": 2**63 - 1}) as kafka:
        app = click_app(kafka=kafka.address, partitions=1, tidy=False)
        app.faust, ahead = [sys.executable, "-c", SKEWED, "-A", "adflow"], app.folder / "ahead"
        ahead.write_text("0")
        app.send("click", clicks(1, time_ms=DAY_MS))
        worker = app.worker()
        until_equal(lambda: step(worker), "open")

        # The clock jumps while the worker runs, and is still wrong at its next start.
        ahead.write_text(str(100 * DAY_S))
        for count in (2, 3):
            until(lambda: (status(worker)["caught_up_ms"] or 0) > NOW_MS + 99 * DAY_S * 1000)
            app.send("click", clicks(1, time_ms=DAY_MS))
            until_equal(lambda: worker.get("/api/ledger")["ledger"]["read"], count)
            until(lambda: "ahead of Kafka's" in status(worker)["warnings"].get("clock", ""))
            assert step(worker) == "open"
            worker.stop()
            worker.start()

        ahead.write_text("0")
        until(lambda: status(worker)["restarts"] and "clock" not in status(worker)["warnings"])
        wait_until_level(worker)
        assert until(lambda: worker.post("/api/days/close", {"through": DAY}))["closed"]["jobs"][0]["final"]
        expect(worker, 3)
        worker.kill()


def test_feed_keeps_back_the_records_of_final_days_and_fails(click_app):
    app = click_app(partitions=1)
    worker = app.worker()
    lines = [f"2020-08-{day} 09:00,p,c,u,1\n" for day in (10, 15, 15, 16)]
    assert app.run("feed", "clicks", "-", stdin=lines[1]).stdout.endswith("; 0 rejected.\n")
    worker.post("/api/days/close", {"through": DAY})
    worker.stop()

    fed = app.run("feed", "clicks", "-", "--json", "--rejects", "late", stdin="".join(lines), check=False)
    assert json.loads(fed.stdout).items() >= {"sent": 1, "rejected": 3}.items()
    assert fed.returncode == 1 and f"2020-08-10, {DAY}" in fed.stderr.splitlines()[-1]
    rejects = map(json.loads, (app.folder / "late").read_text().splitlines())
    assert [(each["line"], each["reason"]) for each in rejects] == [(1, "late"), (2, "late"), (3, "late")]
    assert len(app.topics.read(app.topic("click"))) == 2
