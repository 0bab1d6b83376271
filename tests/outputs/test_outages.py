"""Servers of the tests' own, which they stop, empty and cut off. MySQL is Latin-1 and drops idle clients."""

from contextlib import suppress

import pymysql
import pytest

from adflow.admin.verify import verify
from tests.outputs.contents import (
    both_catch_up,
    clicks,
    in_redis,
    mysql_catches_up,
    now_ms,
    pairs_text,
    redis_catches_up,
    send,
    sink_state,
)
from tests.recount.clicks import Recount
from tests.support import own_mysql, own_redis, until, until_equal


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with own_redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def mysql(tmp_path_factory):
    options = ["--character-set-server=latin1", "--wait-timeout=2", "--sql-mode=ANSI,NO_BACKSLASH_ESCAPES"]
    with own_mysql(tmp_path_factory.mktemp("mysql"), options) as server:
        yield server


@pytest.fixture(scope="module")
def recount():
    return Recount(threshold=5, top_n=6)


@pytest.fixture(scope="module")
def app(redis, mysql, make_module_app, recount):
    app = make_module_app(redis_url=redis.url, mysql_url=mysql.url, ban_threshold=5, top_n=6, tidy=False)
    send(app, recount, clicks(1, 300))
    app.worker()
    both_catch_up(app, recount)
    return app


def test_keywords_stay_intact_and_apart_on_a_latin1_server(app, recount):
    keywords, time_ms = ["北京", "𠮷", "👍", "🎉", "Ad", "ad"], now_ms()
    app.send("search", [f"{time_ms}\t{keyword}\tu1\t北京" for keyword in keywords])
    ranked = [(keyword, 1) for keyword in sorted(keywords)]
    until_equal(lambda: app.sql("SELECT keyword, uv FROM search_top3 ORDER BY position"), ranked)
    assert app.sql("SELECT keyword FROM search_top3 WHERE keyword IN ('ad', '👍') ORDER BY 1") == [
        ("ad",),
        ("👍",),
    ]
    until_equal(lambda: in_redis(app).get(f"search:top:{recount.day_of(time_ms)}"), pairs_text(ranked))


def test_a_connection_that_the_server_has_dropped_is_replaced(app, recount):
    ours = "SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND id != CONNECTION_ID()"
    for (connection,) in until(lambda: app.sql(ours)):
        with suppress(pymysql.OperationalError):  # one of the test's own, which was closing
            app.sql(f"KILL {connection}")
    assert app.redis.client_kill_filter(_type="normal", skipme=True)
    send(app, recount, clicks(2, 1))
    both_catch_up(app, recount)


async def test_a_dead_mysql_delays_only_itself(app, recount, mysql):
    [worker] = app.workers
    mysql.stop()
    send(app, recount, clicks(3, 200))
    redis_catches_up(app, recount)
    until(lambda: (state := sink_state(worker, "mysql"))["state"] == "failing" and state["behind"])
    assert "ADFLOW_MYSQL_URL" in sink_state(worker, "mysql")["error"]
    until(worker.is_ready)
    in_redis_, in_mysql_ = await verify(app.settings(), print, with_recount=False)
    assert in_redis_.passed
    assert "cannot reach MySQL" in in_mysql_.problem

    mysql.start()
    mysql_catches_up(app, recount)
    until(lambda: sink_state(worker, "mysql")["state"] == "ok")
    assert "Traceback" not in worker.log
    assert mysql.url.partition("@")[0].rpartition(":")[2] not in worker.log


def test_a_dead_redis_delays_only_itself(app, recount, redis):
    redis.kill()
    send(app, recount, clicks(4, 200))
    mysql_catches_up(app, recount)
    redis.start()
    app.redis.connection_pool.disconnect()
    redis_catches_up(app, recount)


def test_emptied_servers_are_filled_again_with_no_traffic(app, recount):
    app.redis.flushall()
    app.sql(f"DROP DATABASE {app.id}")

    def database_is_back():
        with suppress(pymysql.OperationalError):
            return app.sql("SELECT 1")

    until(database_is_back)
    both_catch_up(app, recount)


def test_a_write_that_is_done_again_counts_once(app, recount):
    """As if the worker had died between writing the rows and noting that it had."""
    places, [worker] = f"{app.redis_prefix}adflow:places", app.workers
    redis_places, mysql_places = (
        app.redis.hgetall(places),
        app.sql("SELECT next_offset, shard FROM adflow_places"),
    )
    send(app, recount, [f"{now_ms()},x,y,user{n},again" for n in range(10)])
    both_catch_up(app, recount)
    worker.stop()
    app.redis.hset(places, mapping=redis_places)
    for place in mysql_places:
        app.sql("UPDATE adflow_places SET next_offset = %s WHERE shard = %s", place)
    worker.start()
    for name in ("redis", "mysql"):
        until(lambda name=name: (state := sink_state(worker, name)).get("state") == "ok" and state["rows"])
    assert app.sql("SELECT SUM(click_count) FROM ad_stat WHERE ad_id = 'again'") == [(10,)]
    both_catch_up(app, recount)
