"""An output that holds results which the app did not make is left alone until an operator says so."""

import json
import shutil

import pytest

from adflow.admin.check import run_checks
from adflow.admin.verify import resync, verify
from adflow.outputs.sink import AHEAD_FOR_GOOD, OffsetKey, Ownership
from tests.outputs.contents import both_catch_up, in_mysql, in_redis, now_ms, send, sink_state
from tests.recount.clicks import Recount
from tests.support import until, until_equal

OURS, EARLIER, NEIGHBOUR = ("app", "now"), ("app", "before"), ("neighbour", "now")


@pytest.mark.parametrize(
    ("writers", "sharing", "cause"),
    [
        ([], False, None),
        ([OURS], False, None),
        # Release 1 let these write side by side, so they go on.
        ([OURS, EARLIER, NEIGHBOUR], False, None),
        ([EARLIER], False, "another state"),
        ([NEIGHBOUR], False, "the app neighbour"),
        # A shared output was emptied, and the neighbour was the first to fill it again.
        ([NEIGHBOUR], True, None),
        ([EARLIER, NEIGHBOUR], True, "another state"),
    ],
)
def test_who_may_write(writers, sharing, cause):
    offsets = {OffsetKey(*writer, "results", 0): 0 for writer in writers}
    found = Ownership(None, *OURS, offsets).foreign(sharing=sharing)
    assert found is None if cause is None else cause in found


def lose_kafka_and_the_folders(app):
    for worker in app.workers:
        worker.kill()
        shutil.rmtree(worker.datadir)
    app.topics.delete([topic for topic in app.topics.names() if app.id in topic])
    until(lambda: not [topic for topic in app.topics.names() if app.id in topic])


def both_refuse(worker, cause):
    for name in ("redis", "mysql"):
        until(lambda name=name: cause in (sink_state(worker, name).get("error") or ""))
        assert sink_state(worker, name)["state"] == "failing"


def lasting(app):
    """What both outputs hold, less the last hour, which a sink that is not refused moves on."""
    return in_mysql(app), {key: value for key, value in in_redis(app).items() if "hour" not in key}


@pytest.fixture
def recount():
    return Recount(threshold=5)


@pytest.fixture
def app(make_app, recount):
    """Its worker has written one click to both outputs."""
    app = make_app(jobs="clicks", ban_threshold=5, partitions=2)
    send(app, recount, [f"{now_ms()},p,c,u,0"])
    app.worker()
    both_catch_up(app, recount)
    return app


async def test_the_results_of_a_lost_state_stay_until_an_operator_replaces_them(app, recount):
    [worker], time_ms = app.workers, now_ms()
    lines = [f"{time_ms},p,c,u{n},1" for n in range(900)] + [f"{time_ms},p,c,bot,2"] * 6
    send(app, recount, lines)
    both_catch_up(app, recount)
    before = lasting(app)
    lose_kafka_and_the_folders(app)

    send(app, recount := Recount(threshold=5), [f"{time_ms},p,c,u,1"])
    worker.start()
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["valid"], 1)
    both_refuse(worker, "another state")
    assert worker.log.count("another state") == 2
    failures = [each for each in await run_checks(app.settings()) if each.level == "failure"]
    assert [(each.subject, "adflow resync" in each.text) for each in failures] == [
        ("Redis results", True),
        ("MySQL results", True),
    ]
    assert all(
        "another state" in each.problem for each in await verify(app.settings(), print, with_recount=False)
    )
    refused = app.run("resync", "--json", stdin="y\ny\n", check=False)
    _, mysql = json.loads(refused.stdout)["checks"]
    assert refused.returncode == 1 and "1 from black_list" in mysql["problem"] and "--yes" in mysql["problem"]
    assert lasting(app) == before
    assert app.sql("SELECT click_count FROM ad_stat WHERE ad_id = '1'") == [(900,)]

    assert "Passed." in app.run("resync", "--yes").stdout
    both_catch_up(app, recount)
    assert app.sql("SELECT COUNT(DISTINCT epoch) FROM adflow_places") == [(1,)]


async def test_an_output_that_is_ahead_of_kafka_stays_refused_when_the_log_grows_past_it(app, recount):
    [worker], offsets_key = app.workers, f"{app.redis_prefix}adflow:places"
    worker.stop()
    # As if Kafka had been restored from a backup that lacks the last ten records of each log.
    app.sql("UPDATE adflow_places SET next_offset = next_offset + 10")
    for field, text in app.redis.hgetall(offsets_key).items():
        app.redis.hset(offsets_key, field, f"{int(text.split()[0]) + 10} stamp")
    before = lasting(app)
    checks = await verify(app.settings(), print, with_recount=False)
    assert all("newer results than Kafka" in check.problem for check in checks)

    worker.start()
    both_refuse(worker, "newer results than Kafka")
    send(app, recount, [f"{now_ms()},p,c,u{n},ad{n}" for n in range(200)])
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["valid"], 201)
    assert app.sql("SELECT DISTINCT next_offset FROM adflow_places") == [(AHEAD_FOR_GOOD,)]
    assert not any(check.passed for check in await resync(app.settings(), print))
    both_refuse(worker, "newer results than Kafka")
    assert lasting(app) == before

    assert all(check.passed for check in await resync(app.settings(), print, confirm=print))
    both_catch_up(app, recount)


async def test_beside_an_earlier_state_the_app_writes_on_and_resync_asks_before_it_deletes(app, recount):
    """Release 1 wrote over another state's results, and left the offsets of both."""
    app.sql("INSERT INTO adflow_places VALUES (%s, 'earlier', 'results', 0, 900, 'stamp')", [app.id])
    app.sql("INSERT INTO black_list (userid, source) VALUES ('old bot', 'adflow')")
    app.sql("UPDATE adflow_places SET stamp = 'reconnect'")
    send(app, recount, [f"{now_ms()},p,c,u,new"])
    until(lambda: app.sql("SELECT 1 FROM ad_stat WHERE ad_id = 'new'"))
    redis, mysql = await resync(app.settings(), print)
    assert redis.passed and "another state" in mysql.problem

    app.sql("DELETE FROM adflow_places WHERE epoch = 'earlier'")
    _, mysql = await resync(app.settings(redis_url=None), print)
    assert "would empty black_list" in mysql.problem
    assert app.sql("SELECT * FROM black_list") == [("old bot",)]
    await resync(app.settings(redis_url=None), print, confirm=print)
    both_catch_up(app, recount)


def test_a_second_app_leaves_the_first_ones_outputs_alone(app, recount, make_app):
    shared = {name: app.values[name] for name in ("redis_prefix", "mysql_url")}
    second = make_app(jobs="clicks", partitions=1, mysql_url=None)
    second.send("click", [f"{now_ms()},p,c,u,1"] * 3)
    both_refuse(second.worker(**shared), f"the results of the app {app.id}")
    both_catch_up(app, recount)
