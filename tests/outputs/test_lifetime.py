"""A day from open to expired, and an app from a wrong first setting to a reset."""

import json

import pytest

from adflow.admin.verify import resync, verify
from adflow.engine.state.store import RocksStore
from adflow.runtime.state_directory import Checkpoint
from tests.outputs.contents import both_catch_up, in_mysql, in_redis, send
from tests.recount.clicks import Recount
from tests.support import until, until_equal

# The last moment of August 14 in Shanghai, and the first of August 15: one day in UTC.
BEFORE_MS, AFTER_MS = 1597420799999, 1597420800000
A_MOMENT = 1e-6


@pytest.mark.slow
async def test_redis_lets_an_expired_day_go_and_mysql_keeps_it(make_app):
    app, recount = make_app(ban_threshold=2, mysql_user_counts=True), Recount(threshold=2)
    send(app, recount, [f"{AFTER_MS},p,c,{user},1" for user in ("a", "b", "bot", "bot", "bot")])
    app.send("search", [f"{AFTER_MS}\t火锅\ta\t北京"])
    worker = app.worker(keep_days=A_MOMENT)
    recount.close("2020-08-14")
    both_catch_up(app, recount)
    until(lambda: "search:top:2020-08-14" in in_redis(app) and app.sql("SELECT * FROM search_top3"))

    # Neither a late click nor an unban changes a final day, and the recount knows.
    app.send("click", [f"{AFTER_MS},p,c,late,1"])
    worker.post("/api/blacklist/bot/unban", {"reason": "too late"})
    until(lambda: worker.get("/api/ledger")["ledger"]["rejected"] and not app.sql("SELECT * FROM black_list"))
    checks = await verify(app.settings(), print)
    assert [(check.passed, bool(check.compared)) for check in checks] == [(True, True)] * 3

    kept = in_mysql(app)
    worker.stop()
    worker.env["ADFLOW_HISTORY_DAYS"] = str(A_MOMENT)
    app.run("days", "shorten", "--history-days", A_MOMENT, "--yes")
    worker.start()
    until_equal(lambda: in_redis(app), {})
    assert all(check.passed for check in await resync(app.settings(), print))
    assert in_mysql(app) == kept
    assert app.sql("SELECT keyword FROM search_top3") == [("火锅",)]
    assert in_redis(app) == {}


def test_reset_asks_and_clears_only_the_apps_own_things(app):
    lines = [f"{time_ms},p,c,u,1" for time_ms in (BEFORE_MS, AFTER_MS)]
    send(app, wrong := Recount(), lines)
    worker = app.worker()
    both_catch_up(app, wrong)
    refused = app.run("reset", "--yes", check=False)
    assert refused.returncode == 1 and "stop them first" in refused.stderr
    worker.stop()

    app.topics.create(f"{app.id}-other-results")
    app.sql("CREATE TABLE invoices (n INT)")
    others = {"area:ads:count2001-01-01": {"p": "[]"}, "v2:area:ads:count2020-08-14": {"p": "[]"}}
    for key, fields in others.items():
        app.redis.hset(app.redis_prefix + key, mapping=fields)
    foreign = app.folder / "worker-9" / "v1" / "tables" / "shard-0"
    foreign.parent.mkdir(parents=True)
    Checkpoint("another app's", {}, 0).write(store := RocksStore(foreign, 16), [], [])
    store.close()

    def topics():
        return {topic for topic in app.topics.names() if app.id in topic}

    before = topics()
    declined = app.run("reset", "--datadir", ".", stdin="n\n", check=False)
    assert declined.returncode == 1 and f"{app.id}-changelog" in declined.stderr
    assert topics() == before
    both = in_mysql(app), in_redis(app)
    assert both[0]["ad_day"] and both[1].keys() > others.keys()

    done = app.run("reset", "--datadir", ".", "--json", stdin="y\n", timezone="Asia/Shanghai", partitions=2)
    assert "adflow_places" in json.loads(done.stdout)["deleted"]["MySQL"]
    kinds = ("settings", "shuffle", "changelog", "results", "archive", "rejects")
    assert topics() == before - {f"{app.id}-{kind}" for kind in kinds}
    assert (app.sql("SHOW TABLES"), in_redis(app)) == ([("invoices",)], others)
    assert app.id not in [
        group for group, *_ in app.topics.admin(lambda client: client.list_consumer_groups())
    ]
    assert list(app.folder.glob("*/v1/tables/shard-*")) == [foreign]

    app.redis.delete(*(app.redis_prefix + key for key in others))
    worker.env |= {"ADFLOW_TIMEZONE": "Asia/Shanghai", "ADFLOW_PARTITIONS": "2"}
    worker.start()
    both_catch_up(app, Recount(timezone="Asia/Shanghai").add(lines))
    assert len(app.sql("SELECT * FROM ad_day")) == 2
