"""`adflow feed`, into a real Kafka and on through a worker."""

import json
import os
import signal

import pytest

from adflow.cli import feed
from adflow.formats.files import lines
from tests.formats.saving import as_parquet
from tests.formats.tables import MORNING, SAVED, TABLES, files, milliseconds
from tests.support.servers import free_port
from tests.support.waiting import until_equal

CLICK = f"{milliseconds(MORNING)},p,c,{{}},1\n"


@pytest.fixture
def app(make_app):
    return make_app(redis_url=None, mysql_url=None)


def sent(app, kind="click"):
    return [json.loads(value) for value in app.topics.read(app.topic(kind))]


def test_a_worker_reads_what_was_fed_whatever_its_own_layout(adflow, app):
    for kind in ("clicks", "searches", "measurements", "actions", "users"):
        result = adflow(f"feed {kind} {kind} --json", files(SAVED["other header"]), env=app.env())
        assert json.loads(result.stdout).items() >= {"sent": len(TABLES[kind]) - 1, "rejected": 0}.items()
    worker = app.worker(
        ban_threshold=2,
        click_fields="ad,user,time",
        search_fields="user=keyword,keyword=user",
        measurement_fields="time,int_id",
        separator="|",
        time_format="%y%m%d%H%M%S%f",
        join_wait=0,
    )

    def ledger():
        return [worker.get("/api/ledger")["ledger"][name] for name in ("valid", "invalid", "rejected")]

    until_equal(ledger, [2, 3, 0])
    until_equal(
        lambda: [day["keywords"] for day in worker.get("/api/keywords")["days"]],
        [[{"keyword": "火锅", "users": 2}, {"keyword": 'tea, "green"', "users": 1}]],
    )
    until_equal(lambda: {row["int_id"]: row["rsrp"] for row in sent(app, "enriched")}, {"1": -95.5, "2": -80})
    until_equal(
        lambda: [row["category"] for row in worker.post("/api/sessions", {"cities": "北京"})["categories"]],
        ["7", "8"],
    )


def test_records_go_as_standard_json_and_rejects_stay_behind(adflow, app):
    app.topics.create(app.topic("click"), 5)
    content = "007,广告,2020-08-15 17:30\n8,1,soon\n".encode("gbk")
    flags = "--fields user,ad,time --encoding gbk --input-timezone Asia/Shanghai"
    result = adflow(f"feed clicks - {flags}", stdin=content, env=app.env())
    assert result.stdout == f"Sent 1 clicks to {app.topic('click')}; 1 rejected.\n"
    assert "line 2: time: 'soon'" in result.stderr
    assert sent(app) == [
        {"time": milliseconds(MORNING), "province": "unknown", "city": "unknown", "user": "007", "ad": "广告"}
    ]


def test_mapped_further_fields_are_passed_on(adflow, app):
    content = f"time,user,ad,id,addr,price\n{milliseconds(MORNING)},u,7,k,::ffff:192.0.2.1,\n"
    adflow("feed clicks f --fields ip=addr,cost=price", {"f": content}, env=app.env())
    [record] = sent(app)
    assert list(record.items())[5:] == [("ip", "192.0.2.1"), ("cost", None), ("adflow_feed", True)]


def test_parquet_is_fed_without_its_skipped_records(adflow, app):
    records = [{"event": kind, "time": MORNING, "user": 1, "ad": {"id": 2}} for kind in ("view", "click")]
    line = "feed clicks f --where event=click --fields ad=ad.id --json"
    result = adflow(line, {"f": as_parquet(records)}, env=app.env(areas="only-the-workers-have-it.csv"))
    assert json.loads(result.stdout) == {"topic": app.topic("click"), "sent": 1, "rejected": 0, "skipped": 1}
    assert [(row["time"], row["user"], row["ad"]) for row in sent(app)] == [(milliseconds(MORNING), "1", "2")]


def test_more_than_a_batch_arrives_once_and_a_users_profiles_stay_in_order(adflow, app):
    app.topics.create(app.topic("user"), 2)
    content = "".join(f"{age % 7},{'x' * 250},n,{age}\n" for age in range(7000))
    adflow("feed users f", {"f": content}, env=app.env())
    profiles = sent(app, "user")
    for user in range(7):
        assert [row["age"] for row in profiles if row["user_id"] == str(user)] == list(range(user, 7000, 7))


def test_a_failure_says_how_much_was_sent(adflow, app):
    saved = {"good": CLICK.format(1) + CLICK.format(2), "bad": b"PK\x03\x04"}
    result = adflow("feed clicks good bad", saved, env=app.env(), status=1)
    assert "2 records were sent, through line 2 of good" in result.stderr
    assert len(sent(app)) == 2


def test_ctrl_c_stops_at_a_known_line(adflow, app, monkeypatch):
    spread = feed._Sender._spread

    def interrupt(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        return spread(*arguments)

    monkeypatch.setattr(feed._Sender, "_spread", interrupt)
    monkeypatch.setattr(lines, "_BLOCK_LINES", 10)
    # A shell ignores the signal in what it runs in the background.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = adflow(
            "feed clicks f", {"f": "".join(map(CLICK.format, range(30)))}, env=app.env(), status=1
        )
    finally:
        signal.signal(signal.SIGINT, usual)
    assert result.stderr == "Error: interrupted. 10 records were sent, through line 10 of f\n"
    assert sorted(int(row["user"]) for row in sent(app)) == list(range(10))


def test_no_broker_is_one_line(adflow, caplog):
    address = f"127.0.0.1:{free_port()}"
    result = adflow("feed clicks clicks", files(), env={"ADFLOW_KAFKA": address}, status=1)
    assert result.stderr.startswith(f"Error: cannot reach Kafka at {address}")
    assert not caplog.text
