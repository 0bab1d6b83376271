"""What needs a real worker: its refusals, MySQL's rows, `verify`, and the CSV files that programs read."""

import json
import time

import pytest

from tests.chaos.traffic import midday_zone
from tests.cli.console import Console, read_csv
from tests.support import until, until_equal

NO_AGENT = '[rules.no_agent]\nkind = "match"\nwhere.agent.missing = true\n'
SPREAD = '[rules.spread]\nkind = "limit"\nby = ["user"]\nover = 5\nper = "day"\nvoid = "ban"\n'
ADDRESSES = ["192.168.100.200", "10.0.0.1", "::1", "1::2"]


@pytest.fixture(scope="module")
def app(make_module_app):
    app = make_module_app(
        timezone=midday_zone(),
        jobs="clicks",
        click_fields="id=id,ip=ip,agent=agent,cost=cost",
        redis_url=None,
    )
    click = {"time": int(time.time()) * 1000 - 5000, "ad": "1", "agent": "=Mozilla", "cost": "0.5"}
    clicks = [click | {"user": "retrier", "id": "a", "ip": ip} for ip in ADDRESSES]
    clicks += [clicks[0] | {"time": click["time"] + 1}]
    clicks += [click | {"user": "tester", "ip": ip} for ip in ADDRESSES]
    clicks += [click | {"user": "zealot"}] * 6
    app.send("click", map(json.dumps, clicks))
    worker = app.worker()
    worker.post("/api/rules", {"text": NO_AGENT + SPREAD, "reason": "a test"})
    worker.post("/api/blacklist/tester/allow", {"reason": "ours"})
    ledger = {"valid": 5, "invalid": 7, "duplicate": 3, "in_flight": 0}
    until(lambda: worker.get("/api/ledger")["ledger"].items() >= ledger.items())
    return app


@pytest.fixture
def console(app):
    return Console(app.env(url=app.workers[0].url))


def test_a_csv_has_addresses_and_costs_as_they_are_and_no_formula(app, console):
    downloaded = app.workers[0].request("GET", "/api/clicks?user=tester&csv=clicks").body
    for rows in (console.csv("clicks", "--user", "tester"), read_csv(downloaded)):
        assert sorted(row["ip"] for row in rows) == sorted(ADDRESSES)
        assert {(row["cost"], row["agent"]) for row in rows} == {("0.5", "'=Mozilla")}


def test_verify_agrees_on_copies_that_differ(app):
    until(lambda: app.run("verify", check=False).returncode == 0)


def test_no_bulk_source_ends_an_allow(app, console):
    worker = app.workers[0]
    printed = console.run("blacklist", "import", "-", "--reason", "a list", stdin="tester\nlisted\n").stdout
    assert "Skipped, as they are allowed: tester." in printed
    until(lambda: app.sql("SELECT 1 FROM black_list WHERE userid = 'listed'"))
    app.sql("INSERT INTO black_list VALUES ('tester')")
    until_equal(
        lambda: [(row["source"], row["skipped"]) for row in worker.get("/api/blacklist/tester")["history"]],
        [("operator", None), ("operator", "allowed"), ("mysql", "allowed")],
    )
    assert worker.get("/api/blacklist/tester")["allowed"]
    assert "A row in black_list bans nobody" in worker.log
    [newest, *_] = worker.get("/api/audit", target="tester")["audit"]
    assert newest["detail"] == "Skipped, as the id is allowed. Inserted into MySQL's black_list."


def test_a_blacklist_downloads_whole_when_its_first_ban_by_a_rule_is_on_the_second_page(app):
    worker = app.workers[0]
    worker.post("/api/blacklist", {"users": [f"a{n}" for n in range(10_000)], "reason": "a list"})
    rows = read_csv(worker.request("GET", "/api/blacklist?csv=blacklist").body)
    assert len(rows) > 10_000
    assert (rows[-1]["user"], rows[-1]["rule"]) == ("zealot", "spread")


def test_rules_that_need_an_unmapped_field_are_refused(console, tmp_path):
    (file := tmp_path / "rules.toml").write_text(NO_AGENT.replace("where.agent", "where.publisher"))
    for command in (("rules", "apply", file, "--reason", "a test"), ("what-if", "--rules", file)):
        assert "the rule no_agent tests publisher" in console.error(*command)


def test_a_restart_that_unmaps_a_field_of_the_rules_is_refused(app):
    first = app.workers[0]
    before = first.get("/api/ledger")["ledger"]
    assert first.stop() == 0
    app.send("click", [json.dumps({"time": int(time.time()), "user": "ann", "ad": "1", "agent": "Mozilla"})])
    unmapped = app.worker(wait=False, click_fields="id=id")
    assert unmapped.wait() != 0
    assert "the rule no_agent tests agent, which ADFLOW_CLICK_FIELDS" in unmapped.log
    first.start()
    until_equal(lambda: first.get("/api/ledger")["ledger"]["valid"], before["valid"] + 1)
