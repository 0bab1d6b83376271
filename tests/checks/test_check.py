import json
import threading
from datetime import UTC, datetime

import pytest
from aiokafka.protocol.api import Request

from adflow.admin.check import run_checks
from tests.support import free_port, until, until_equal
from tests.support.app import run_sql

CLICK = "2020-08-15 09:00:00,河北,唐山,7,42"


def check(app, **settings):
    """The exit code, and "level: text" by subject."""
    done = app.run("check", "--json", check=False, **settings)
    assert "Traceback" not in done.stderr
    found = {}
    for finding in json.loads(done.stdout)["checks"]:
        subject = finding["subject"].replace(f"in.{app.id}.", "").replace(f"{app.id}-", "")
        found[subject] = f"{finding['level']}: {finding['text']}"
    return done.returncode, found


def test_a_new_app_passes_and_nothing_is_created(app):
    app.send("click", [CLICK] * 3, partitions=5)
    app.send("search", ["2020-08-15\t火锅\t1\t北京"] * 3 + ["\x1b[2Jbroken"])
    code, found = check(app, colour="red")
    assert code == 0
    assert found["topic click"] == (
        "ok: all 3 sampled records can be used, such as "
        "time=2020-08-15T09:00:00+00:00 province=河北 city=唐山 user=7 ad=42"
    )
    assert found["topic search"].startswith("warning: 1 of 4 sampled records would be rejected")
    assert found["topic action"].startswith("warning: missing")
    assert found["topic changelog"] == "ok: a worker will create it"
    assert found["settings"] == "warning: ADFLOW_COLOUR is no setting, and is ignored"
    assert all(found[name].startswith("ok") for name in ("transactions", "Redis", "Redis keys", "MySQL"))
    assert "\x1b" not in app.run("check").stdout
    assert len([topic for topic in app.topics.names() if app.id in topic]) == 2
    assert (app.sql("SHOW TABLES"), app.redis.keys(f"{app.redis_prefix}*")) == ([], [])


def test_each_fault_is_named_with_its_fix(app):
    app.send("click", ["7,42,河北,唐山,2020-08-15 09:00:00"])
    app.topics.create(f"{app.id}-changelog", 4)
    app.topics.create(app.topic("search"), 1, {"cleanup.policy": "compact"})
    app.topics.create(app.topic("enriched"), 1, {"max.message.bytes": "262144"})
    app.redis.hset(f"{app.redis_prefix}area:ads:count{datetime.now(UTC).date()}", "华北", "[]")
    app.sql("CREATE TABLE ad_stat (n INT)")
    (app.folder / "cells").mkdir()
    (app.folder / "cells" / "today.csv").write_bytes("1,基站,2020-08-15 00:00:00\n".encode("gbk"))
    code, found = check(app, replication=9, resource_dir="cells")
    assert code == 1
    for subject, level, fix in [
        ("topic click", "failure", "ADFLOW_CLICK_FIELDS"),
        ("topic changelog", "failure", "set cleanup.policy=compact"),
        ("topic results", "failure", "lower ADFLOW_REPLICATION"),
        ("topic search", "warning", "set cleanup.policy=delete"),
        ("topic enriched", "warning", "set max.message.bytes"),
        ("file today.csv", "failure", "ADFLOW_RESOURCE_ENCODING"),
        ("Redis keys", "warning", "ADFLOW_REDIS_PREFIX"),
        ("MySQL", "failure", "use another database"),
    ]:
        assert found[subject].startswith(level) and fix in found[subject], found[subject]


@pytest.mark.parametrize(("key", "name"), [(65, "DescribeTransactions"), (61, "DescribeProducers")])
async def test_a_service_that_lacks_a_request_of_the_workers_fails(make_app, monkeypatch, key, name):
    app, prepare = make_app(redis_url=None, mysql_url=None), Request.prepare
    # The broker's list of the requests that it takes, less one.
    monkeypatch.setattr(
        Request, "prepare", lambda self, known: prepare(self, {k: v for k, v in known.items() if k != key})
    )
    [failure] = [each for each in await run_checks(app.settings()) if each.level == "failure"]
    assert failure.subject == "transactions" and f"lacks {name}" in failure.text


def test_every_unreachable_server_is_named_and_no_password_is(app):
    nowhere = f"127.0.0.1:{free_port()}"
    urls = {"redis_url": f"redis://:s3cret@{nowhere}", "mysql_url": f"mysql://me:s3cret@{nowhere}/db"}
    code, found = check(app, kafka=nowhere, **urls)
    assert code == 1
    for server in ("Kafka", "Redis", "MySQL"):
        assert found[server].startswith(f"failure: cannot reach {server} at {nowhere}")
    assert "s3cret" not in str(found)


def test_missing_mysql_rights_are_listed(app, mysql_url):
    account = f"{app.id}@'127.0.0.1'"
    run_sql(mysql_url, f"CREATE USER {account} IDENTIFIED BY 'word'")
    try:
        run_sql(mysql_url, f"GRANT SELECT, INSERT, ALTER, DROP ON {app.id}.* TO {account}")
        _, found = check(app, mysql_url=f"mysql://{app.id}:word@{app.mysql_url.partition('@')[2]}")
    finally:
        run_sql(mysql_url, f"DROP USER {account}")
    assert found["MySQL"] == f"failure: refused; grant UPDATE, DELETE, CREATE on the database {app.id}"


@pytest.mark.parametrize("has_rival", [False, True])
@pytest.mark.slow
def test_beside_a_busy_worker_only_another_programs_writes_are_reported(make_app, has_rival):
    app = make_app(jobs="clicks", mysql_url=None)
    worker, stop, sent = app.worker(), threading.Event(), []

    def write():
        while not stop.wait(0.2):
            app.send("click", [f"{datetime.now(UTC).isoformat()},河北,唐山,{len(sent)},42"])
            sent.append(1)
            if has_rival:
                app.redis.hset(f"{app.redis_prefix}last:ads:hour:count", "9", "[]")

    writer = threading.Thread(target=write)
    writer.start()
    try:
        until(lambda: app.redis.hexists(f"{app.redis_prefix}last:ads:hour:count", "42"))
        code, found = check(app, timezone="Asia/Shanghai" if has_rival else None)
    finally:
        stop.set()
        writer.join()
    if has_rival:
        assert found["Redis keys"].startswith("warning: another program is writing")
        assert found["Kafka"].startswith("failure: ADFLOW_TIMEZONE is 'Asia/Shanghai'")
    else:
        assert code == 0 and all(text.startswith("ok") for text in found.values()), found
    until_equal(lambda: worker.get("/api/ledger")["ledger"]["valid"], len(sent))
    assert "Restarting" not in worker.log
