"""A restore or a reset changes only what the operator has been told of."""

import json
import time

import pytest

from tests.outputs.contents import in_mysql, in_redis, sink_state
from tests.runtime.clicks import clicks, expect, wait_until_level
from tests.support import until, until_equal

DAY_MS = 86_400_000
AUGUST_15 = 1_597_492_800_000


def gross_by_day(app):
    return {str(day): gross for day, gross in app.sql("SELECT date, gross FROM ad_day")}


def delete_topic(app, topic):
    app.topics.delete([topic])
    until(lambda: topic not in app.topics.names())


@pytest.mark.slow
def test_a_trial_restore_and_its_reset_leave_the_live_app_alone(make_app, tmp_path):
    live = make_app(partitions=1, jobs="clicks,enrichment", join_wait=0, ban_threshold=2)
    live.send("click", clicks(3, user="bot", time_ms=AUGUST_15))
    live.send("measurement", ["1,-80"])
    worker = live.worker()
    until(lambda: gross_by_day(live) and live.topics.read(live.topic("enriched")))
    live.run("backup", tmp_path / "backup")
    live.send("click", clicks(2, time_ms=AUGUST_15))
    live.send("measurement", ["2,-80"])
    until_equal(lambda: gross_by_day(live), {"2020-08-15": 5})
    until(lambda: "area:ads:count2020-08-15" in in_redis(live))
    until_equal(lambda: len(live.topics.read(live.topic("enriched"))), 2)
    worker.stop()
    # As if the live app ran an earlier release, which lacks this table.
    live.sql("DROP TABLE ad_publisher")

    def outputs():
        tables = {name: live.sql(f"SELECT * FROM {name}") for (name,) in live.sql("SHOW TABLES")}
        return (
            tables,
            in_redis(live),
            live.topics.read(live.topic("enriched")),
            [*worker.datadir.glob("*/*/*")],
        )

    before = outputs()
    trial = make_app(mysql_url=None, redis_url=None)
    trial.values = live.values | {"app_id": trial.id}
    trial.run("restore", tmp_path / "backup", "--yes")
    trial.run("reset", "--yes", "--datadir", live.folder)
    assert outputs() == before

    trial.run("restore", tmp_path / "backup", "--yes")
    tried = trial.worker()
    expect(tried, 2, invalid=3)
    for name in ("redis", "mysql"):
        until(lambda name=name: f"the app {live.id}" in (sink_state(tried, name).get("error") or ""))
    assert live.topic("enriched") in tried.log
    tried.stop()
    trial.run("reset", "--yes", "--datadir", live.folder)
    assert outputs() == before


@pytest.mark.slow
def test_reset_keeps_the_days_that_only_mysql_holds(make_app):
    app = make_app(partitions=1, jobs="clicks", redis_url=None, keep_days=1e-6, history_days=3 / 86_400)
    tomorrow_ms = int(time.time() * 1000) + 600_000
    app.send("click", clicks(101, user="bot", time_ms=AUGUST_15) + clicks(2, time_ms=tomorrow_ms))
    worker = app.worker()
    until(lambda: worker.get("/api/counts")["expired"] and len(gross_by_day(app)) == 2)
    until(lambda: app.sql("SELECT 1 FROM ad_day WHERE final"))
    worker.stop()
    history = app.sql("SELECT * FROM ad_stat WHERE date = '2020-08-15'")

    assert "2020-08-15" in app.run("reset", "--yes", "--datadir", ".").stderr
    assert gross_by_day(app) == {"2020-08-15": 101}
    assert (app.sql("SELECT * FROM ad_stat"), app.sql("SELECT * FROM black_list")) == (history, [])

    # Kafka has only one stray click of that day left, which must not replace its count.
    delete_topic(app, app.topic("click"))
    app.send("click", clicks(1, time_ms=AUGUST_15) + clicks(4, time_ms=tomorrow_ms))
    worker.env = app.env(history_days=90)
    worker.start()
    until_equal(lambda: sorted(gross_by_day(app).values()), [4, 101])
    app.run("resync")
    assert app.sql("SELECT * FROM ad_stat WHERE date = '2020-08-15'") == history

    # With no app in Kafka, MySQL is the only copy of every day.
    worker.stop()
    delete_topic(app, f"{app.id}-settings")
    before = in_mysql(app)
    app.run("reset", "--yes")
    assert in_mysql(app) == before


@pytest.mark.slow
def test_the_days_that_a_reset_keeps_have_their_adjustments(make_app):
    app = make_app(partitions=1, jobs="clicks", redis_url=None, keep_days=1e-6, history_days=3 / 86_400)
    app.send("click", clicks(10, time_ms=AUGUST_15))
    worker = app.worker()

    def reprice(cpc):
        until(lambda: worker.get("/api/counts")["expired"])
        app.run("ads", "apply", "-", "--reason", "r", stdin=f"ad,advertiser,cpc\n1,Acme,{cpc}\n")
        app.run("adjust", "reprice", "--month", "2020-08", "--reason", "r", "--yes")

    def net():
        return sum(
            amount for t in ("ad_bill", "ad_adjustment") for (amount,) in app.sql(f"SELECT amount FROM {t}")
        )

    def reset():
        worker.stop()
        app.run("reset", "--yes", "--datadir", ".")

    reprice(2)
    app.run("backup", "backup")
    reprice(3)
    until_equal(net, 30)
    reset()
    assert net() == 30

    # The restored app takes its adjustments back as the backup has them, and can make more.
    app.run("restore", "backup", "--yes")
    worker.start()
    until_equal(net, 20)
    reprice(5)
    until_equal(net, 50)
    reset()

    # Another app has one stray click of that day, and numbers its own adjustments from 1.
    delete_topic(app, app.topic("click"))
    app.send("click", clicks(1, time_ms=AUGUST_15))
    worker.start()
    reprice(7)
    app.run("resync")
    assert net() == 50
    reset()
    assert net() == 50


@pytest.fixture
def app(make_app):
    return make_app(partitions=2, jobs="clicks", redis_url=None, mysql_url=None)


@pytest.mark.slow
def test_going_back_names_the_days_closed_since_and_keeps_the_earlier_rejects(app):
    app.values["api_token"] = "the workers' own token"
    app.send("click", [*clicks(1, time_ms=AUGUST_15 - DAY_MS), "15~08~2020,p,c,before,1"])
    app.send("click", clicks(1, time_ms=AUGUST_15))
    worker = app.worker()
    worker.post("/api/days/close", {"through": "2020-08-14"})
    for name in ("kept", "leaked"):
        app.run("token", "create", name, "--role", "read")
    app.run("backup", "backup")
    app.run("token", "revoke", "leaked")
    app.send("click", ["15~08~2020,p,c,after,1", *clicks(1, time_ms=AUGUST_15 + DAY_MS)])
    worker.post("/api/days/close", {"through": "2020-08-16"})
    expect(worker, 3, rejected=2)
    worker.stop()

    closed = "clicks: 2020-08-15, 2020-08-16"
    assert closed in app.run("restore", "backup", check=False).stderr
    app.run("reset", "--yes", "--datadir", ".")
    declined = app.run("restore", "backup", stdin="n\n", check=False)
    assert declined.returncode == 1 and closed in declined.stdout
    app.run("restore", "backup", "--yes")

    # The later click is read again and is usable now, so its old reject must not count it twice.
    worker.env["ADFLOW_TIME_FORMAT"] = "%d~%m~%Y"
    expect(worker.start(), 4, rejected=1)
    app.run("rejects", "replay")
    expect(worker, 5)
    assert len(app.topics.read(f"{app.id}-rejects")) == 1
    assert [token["name"] for token in worker.get("/api/tokens")["tokens"]] == ["kept"]
    app.run("verify", time_format="%d~%m~%Y")


def reject_values(app):
    return sorted(json.loads(line)["value"] or "" for line in app.topics.read(f"{app.id}-rejects"))


@pytest.mark.slow
@pytest.mark.parametrize("partitions", [2, 3])
def test_going_back_forgets_again_whoever_was_forgotten_since(make_app, partitions):
    app = make_app(partitions=2, jobs="clicks,sessions", redis_url=None, mysql_url=None)

    def introduce(*users):
        app.send("user", [f"{user},a,b,30,p,c,male" for user in users])
        app.send("click", [f"15~08~2020,p,c,{user},1" for user in users])

    def stored():
        table = app.run("table", "scan", "profiles").stdout
        return [user for user in ("early", "late", "kept") if user in table], set(reject_values(app))

    def line(user):
        return f"15~08~2020,p,c,{user},1"

    introduce("early", "kept")
    expect(worker := app.worker(), 0, rejected=2)
    until_equal(lambda: stored()[0], ["early", "kept"])
    app.run("backup", "backup")
    # The backup lacks this user, whose records are read again.
    introduce("late")
    expect(worker, 0, rejected=3)
    until_equal(lambda: stored()[0], ["early", "late", "kept"])
    for user in ("early", "late"):
        assert worker.post(f"/api/users/{user}/forget")["forgotten"]["done"]
    worker.stop()

    app.run("reset", "--yes", "--datadir", ".")
    app.values["partitions"] = partitions
    app.run("restore", "backup", "--yes")
    assert reject_values(app) == ["", line("kept")]
    # The profiles wait, as behind a long backlog, until the first erasing is over.
    worker.env = app.env(jobs="clicks")
    expect(worker.start(), 0, rejected=3)
    until_equal(lambda: stored()[0], ["kept"])
    worker.stop()
    worker.env = app.env()
    wait_until_level(worker.start())
    until(lambda: "late" not in app.run("table", "scan", "to_forget_again").stdout)
    until_equal(stored, (["kept"], {"", line("kept")}))
    assert app.run("audit").stdout.count("forget") == 2


@pytest.mark.slow
def test_the_rejects_move_with_a_backup(app, make_app):
    lines = [f"15~08~2020,p,c,{user},1" for user in ("ann", "bob", "gone")]
    app.send("click", lines, partitions=2)
    expect(worker := app.worker(), 0, rejected=3)
    assert worker.post("/api/users/gone/forget")["forgotten"]["done"]
    worker.stop()
    app.run("backup", "backup")

    moved = make_app(redis_url=None, mysql_url=None)
    moved.values = app.values | {"app_id": moved.id, "partitions": 1, "time_format": "%d~%m~%Y"}
    for _ in range(2):
        moved.run("restore", app.folder / "backup", "--yes")
        assert reject_values(moved) == ["", *lines[:2]]
    worker = moved.worker()
    moved.run("rejects", "replay")
    expect(worker, 2, rejected=1)


def test_a_fresh_start_after_a_reset_has_none_of_the_old_rejects(app):
    app.send("click", ["15~08~2020,p,c,u,1"])
    expect(worker := app.worker(), 0, rejected=1)
    worker.stop()
    app.run("reset", "--yes", "--datadir", ".")
    worker.env |= {"ADFLOW_TIME_FORMAT": "%d~%m~%Y", "ADFLOW_PARTITIONS": "3"}
    expect(worker.start(), 1)
    assert app.topics.read(f"{app.id}-rejects") == []


@pytest.mark.parametrize("is_renamed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_mirror_with_other_offsets_needs_a_start(app, is_renamed):
    app.values["start_from"] = "earliest"
    counted = [line for user in "abc" for line in clicks(1, user=user, time_ms=AUGUST_15)]
    app.send("click", counted)
    expect(worker := app.worker(), 3)
    worker.stop()
    app.run("backup", "backup")
    app.run("reset", "--yes", "--datadir", ".")

    delete_topic(app, app.topic("click"))
    if is_renamed:
        app.values["click_topic"] = f"east.{app.topic('click')}"
    app.topics.create(app.topic("click"), 3)
    app.topics.send(app.topic("click"), counted[1:], partition=0, timestamp_ms=AUGUST_15)
    app.topics.send(app.topic("click"), clicks(1, time_ms=AUGUST_15), 2, timestamp_ms=AUGUST_15 + 60_000)
    refused = app.run("restore", "backup", "--yes", check=False)
    assert refused.returncode == 1 and "--start-from" in refused.stderr
    assert not [topic for topic in app.topics.names() if topic.startswith(app.id)]

    # The start holds whatever the workers' own is.
    start = "2020-08-15T12:00:30"
    if is_renamed:
        app.run("restore", "backup", "--yes", "--start-from", start, partitions=3)
    else:
        app.run("restore", "backup", "--yes", start_from=start, partitions=3)
    worker.env = app.env(partitions=3)
    expect(worker.start(), 4)
    app.run("verify")
