"""The analyst's commands, against two workers with Redis and MySQL.

All but the restart share one app. Each acts on users of its own, and tells the recount what it did.
"""

import json
import shutil
import subprocess
import time
from datetime import UTC, datetime

import pytest

from tests.cli.console import Console
from tests.recount.clicks import Recount
from tests.support import until, until_equal

DAY_MS = 86_400_000
NOW_MS = int(time.time() * 1000)
# A zone where it is about noon, so that no day ends during the tests.
ZONE = f"Etc/GMT{datetime.now(UTC).hour - 12:+}"
LONG_ID = "12345678901234567890"
AWKWARD_USERS = ["<script>", "a/b", "'; --", "..", "a?b#%2F", "{用户}"]


class Live:
    def __init__(self, app):
        self.app = app
        self.recount = Recount(threshold=10, timezone=ZONE)
        self.rejected = 0
        self.today, self.yesterday = self.recount.day_of(NOW_MS), self.recount.day_of(NOW_MS - DAY_MS)
        workers = [app.worker(wait=False) for _ in range(2)]
        self.consoles = [Console(app.env(url=worker.url)) for worker in workers]
        self.console = self.consoles[0]
        self.wait_for_workers()

    def wait_for_workers(self):
        for worker in self.app.workers:
            worker.wait_ready()
        until_equal(
            lambda: [len(w.get("shards", [])) for w in self.console.json("status")["status"]["workers"]],
            [2, 2],
        )

    def click(self, times, user, ad, province="北京", time_ms=NOW_MS):
        lines = [f"{time_ms},{province},{province},{user},{ad}"] * times
        self.recount.add(lines)
        self.app.send("click", lines, partitions=3)

    def command(self, action, user, *options, day=None):
        self.recount.command(user, action, NOW_MS, day)
        text = self.console.text("blacklist", action, user, *options, *(["--day", day] if day else []))
        return text.splitlines()[0]

    def check(self):
        """Wait until both workers' answers equal the recount."""
        for console in self.consoles:
            until(lambda console=console: self._agrees(console))

    def _agrees(self, console):
        recount = self.recount
        assert console.json("ledger")["ledger"] == recount.ledger(self.rejected)
        assert {
            r["user"]: r["day"] for r in console.json("blacklist", "list")["blacklist"]
        } == recount.blacklist()
        rows = console.json("counts")["counts"]
        assert {
            (r["day"], r["province"], r["city"], r["ad"]): (r["gross"], r["valid"]) for r in rows
        } == recount.counts()
        top = console.json("top-ads")["top"]
        assert {
            (r["day"], r["area"]): [(e["ad"], e["clicks"]) for e in r["ads"]] for r in top
        } == recount.top()
        assert console.json("trend", "--end", NOW_MS)["trend"]["ads"] == recount.trend(NOW_MS)
        return True


def start(make_app):
    made = Live(make_app(timezone=ZONE, ban_threshold=10))
    made.click(11, "bot", "7")
    made.click(8, "near", "8", "天津")
    for ad in ("007", "=1+1", LONG_ID, "广告"):
        made.click(2, "buyer", ad, "上海", NOW_MS - DAY_MS)
    made.app.send("search", [f"{made.today}\t火锅\t{user}\t北京" for user in "aab"])
    made.app.send("click", ["\x1b[2Jsoon,p,c,u,1"])
    made.rejected += 1
    made.check()
    until(lambda: "火锅 2" in made.console.text("keywords"))
    return made


@pytest.fixture(scope="module")
def live(make_module_app):
    return start(make_module_app)


@pytest.mark.parametrize(
    ("command", "key", "line", "cells"),
    [
        ("status", "status", "Ready.", {"phase": "running"}),
        (
            "ledger",
            "ledger",
            "read valid invalid rejected skipped duplicate removed in flight",
            {"in_flight": "0"},
        ),
        ("top-ads --area 上海", "top", "上海 1 007 2 no", {"area": "上海", "position": "3"}),
        ("top-ads --province 上海", "top", "上海 上海 3 =1+1 2 no", {"province": "上海", "clicks": "2"}),
        ("counts --ad 广告", "counts", "上海 上海 2 2 0 0.00 0.00 no", {"city": "上海", "valid": "2"}),
        (f"trend --ad 广告 --end {NOW_MS - DAY_MS}", "trend", "广告 2 2 ····", {"ad": "广告", "clicks": "2"}),
        ("keywords", "days", "2 1 火锅 2 no", {"keyword": "火锅", "users": "2"}),
        ("what-if --threshold 1", "what_if", "buyer banned 2", {"user": "buyer", "valid_change": "-8"}),
        ("blacklist list", "blacklist", "offence 7", {"user": "bot", "cause": "offence"}),
        ("blacklist why bot", "offences", "11 clicks on ad 7 that day", {"ad": "7", "invalid": "11"}),
        ("rejects", "rejects", r"← \x1b[2Jsoon,p,c,u,1", {"job": "clicks", "reason": "bad_time"}),
        ("table list", "tables", "counts clicks day, ad, province, city", {"name": "counts"}),
        ("table stats top_keywords", "stats", "top_keywords 1 ", {"name": "top_keywords", "rows": "1"}),
        ("table get users bot", "rows", '"allowed":false', {"user": "bot"}),
        ("table scan offences bot", "rows", '"threshold":', {"user": "bot", "ad": "7"}),
    ],
    # Without the time, which differs between the processes that collect the tests.
    ids=lambda value: value.partition(" --end")[0] if isinstance(value, str) else None,
)
def test_every_listing_is_a_table_json_or_csv(live, command, key, line, cells):
    console, arguments = live.consoles[1], command.split()
    assert line in console.text(*arguments)
    assert console.json(*arguments)[key]
    assert any(cells.items() <= row.items() for row in console.csv(*arguments))


def test_a_bill_keeps_ids_as_text_and_names_the_open_days(live, monkeypatch):
    monkeypatch.setattr("adflow.cli.client.MAX_LIMIT", 3)
    bill = ["counts", "--from", live.yesterday, "--to", live.yesterday, "--by", "ad", "--brief"]
    assert live.console.csv(*bill) == [
        {"ad": ad, "gross": "2", "valid": "2", "invalid": "0", "final": "false", "name": ""}
        for ad in ("\t007", f"\t{LONG_ID}", "'=1+1", "广告")
    ]
    assert [row["ad"] for row in live.console.json(*bill)["counts"]] == ["007", LONG_ID, "=1+1", "广告"]
    assert (
        f"Still open, so the numbers may change: {live.yesterday}" in live.console.run(*bill, "--csv").stderr
    )


def test_a_filter_that_is_given_twice_gives_both(live):
    def column(name, *command):
        return {row[name] for row in live.console.csv(*command)}

    assert column("ad", "counts", "--ad", "7", "--ad", "8") == {"7", "8"}
    assert column("ad", "trend", "--end", NOW_MS - DAY_MS, "--ad", "007", "--ad", "广告") == {"\t007", "广告"}
    for option in ("--area", "--province"):
        assert column("area", "top-ads", option, "上海", option, "天津") == {"上海", "天津"}
    both_days = ["--day", live.yesterday, "--day", live.today]
    assert column("day", "counts", "--by", "day", "--by", "ad", *both_days) == {live.yesterday, live.today}
    assert column("day", "keywords", *both_days[2:], *both_days[:2]) == {live.today}


def test_an_unban_returns_the_clicks_everywhere(live):
    app = live.app

    def outputs():
        ranked = app.redis.hget(f"{app.redis_prefix}area:ads:count{live.today}", "河北")
        return (
            app.redis.sismember(f"{app.redis_prefix}ads:blacklist", "eager"),
            ranked and json.loads(ranked),
            app.sql("SELECT click_count, invalid_count FROM ad_stat WHERE province = '河北'"),
        )

    live.click(6, "eager", "9", "河北")
    until(lambda: "eager" in live.console.text("blacklist", "near"))
    live.click(6, "eager", "9", "河北")
    until_equal(outputs, (True, None, [(0, 12)]))
    assert live.command("unban", "eager", "--reason", "误判") == "eager is not banned."
    until_equal(outputs, (False, [{"9": 12}], [(12, 0)]))
    live.check()
    evidence = live.consoles[1].text("blacklist", "why", "eager")
    assert "an operator forgave every offence" in evidence and "unban not banned 0 12 误判" in evidence


def test_any_id_can_be_banned_explained_and_allowed(live):
    for user in AWKWARD_USERS:
        assert (
            live.command("ban", user, "--reason", "a", day=live.yesterday)
            == f"{user} is banned from {live.yesterday}."
        )
    live.check()
    for user in AWKWARD_USERS:
        assert live.command("allow", user, "--reason", "b") == f"{user} is allowed."
        answer = live.consoles[1].json("blacklist", "why", user)
        assert (answer["user"], [row["reason"] for row in answer["history"]]) == (user, ["a", "b"])


def test_a_list_is_imported_as_saved_and_only_once(live, tmp_path, monkeypatch):
    monkeypatch.setattr("adflow.jobs.clicks.commands.bans._IMPORT_USERS", 2)
    file = tmp_path / "list.csv"
    file.write_bytes("Vendor list\r\nname;User\r\n甲;0042\r\n\r\n乙;bot\r\n丙;用户\r\n".encode("gbk"))
    command = ["blacklist", "import", file, "--reason", "vendor"]
    assert "--encoding" in live.console.error(*command)
    assert live.console.text(*command, "--encoding", "gbk").startswith("Banned: 2. Already banned: 1.\n")
    assert live.console.text(*command, "--encoding", "gbk").startswith("Banned: 0. Already banned: 3.\n")
    for user in ("0042", "用户"):
        live.recount.command(user, "ban", NOW_MS)
    live.check()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("counts --day 15/08/2020 --csv", "day: '15/08/2020' is not a day"),
        ("counts --by users --json", "by: 'users' is not a field to sum by; did you mean user?"),
        ("trend --end soon", "end: 'soon' is not a time"),
        ("blacklist ban u --reason r --day 2999-01-01", "is after today"),
        ("blacklist import missing.txt --reason r", "cannot read missing.txt"),
        ("table scan nope", "there is no table 'nope'"),
        ("table get users nobody", "users has no row for 'nobody'"),
        ("table list --datadir missing", "missing holds no tables"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(live, command, words):
    [line] = live.console.error(*command.split()).splitlines()
    assert words in line


def faust(live, *arguments):
    command = [live.app.bin / "faust", "-A", "adflow", *arguments]
    return subprocess.run(command, env=live.console.env, capture_output=True, text=True, check=False)


def test_faust_inspects_tables_beside_the_worker_that_holds_the_folder(live):
    done = faust(live, "--datadir", live.app.workers[0].datadir, "--json", "table", "get", "users", "bot")
    assert json.loads(done.stdout)["rows"][0]["value"]["banned_from"] == live.today, done.stderr


def test_a_restart_judges_again_as_foretold_and_lets_rejects_in_once(make_app):
    live = start(make_app)
    console, workers, recount = live.console, live.app.workers, live.recount
    for action in ("ban", "unban", "ban"):
        live.command(action, "flip", "--reason", action)
    # The long one is cut short in the rejects topic, so a replay must fetch it from the input.
    unread = f"{live.today.replace('-', '~')},山西,山西,late,5"
    live.app.send("click", [unread, unread, f"{unread},{'x' * 70_000}", None])
    live.rejected += 4
    live.check()
    foretold = console.json("what-if", "--threshold", 7)["what_if"]
    assert [(row["user"], row["change"]) for row in foretold["users"]] == [("near", "banned")]
    live.check()
    stored = console.json("table", "scan", "counts")["rows"]

    for worker in workers:
        worker.process.terminate()
    assert [worker.wait() for worker in workers] == [0, 0]
    assert "cannot reach a worker" in console.error("ledger")
    saved = [
        row
        for w in workers
        for row in console.json("table", "scan", "counts", "--datadir", w.datadir)["rows"]
    ]
    assert all(row in saved for row in stored)
    notice = console.run("table", "list", "--datadir", workers[0].datadir).stderr
    assert f"last saved change in {ZONE}: " in notice and f"({live.today} " in notice
    missing = faust(live, "--datadir", workers[0].datadir, "table", "get", "users", "nobody")
    assert (
        missing.returncode == 1 and "users has no row" in missing.stderr and "Traceback" not in missing.stderr
    )

    areas = live.app.folder / "areas.csv"
    areas.write_text("北京,华北\n山西,华北\n", "utf-8")
    recount.threshold, recount.areas = 7, {"北京": "华北", "山西": "华北"}
    for worker in workers:
        shutil.rmtree(worker.datadir)
        worker.env |= {
            "ADFLOW_BAN_THRESHOLD": "7",
            "ADFLOW_AREAS": str(areas),
            "ADFLOW_TIME_FORMAT": "%Y~%m~%d",
        }
        worker.start(wait=False)
    live.wait_for_workers()
    live.check()
    assert {"near", "flip"} <= recount.blacklist().keys()
    days = console.json("counts", "--by", "day")["counts"]
    assert [day["valid"] for day in days] == [day["valid_after"] for day in foretold["days"]]

    replay = {"found": 5, "taken_in": 3, "unchanged": 1, "skipped": {"a record with no value": 1}}
    assert console.json("rejects", "replay") == {"replay": replay}
    assert "Taken in: 0." in console.text("rejects", "replay")
    midnight_ms = int(datetime.fromisoformat(live.today).replace(tzinfo=recount.zone).timestamp()) * 1000
    recount.add([f"{midnight_ms},山西,山西,late,5"] * 3)
    live.rejected -= 3
    live.check()
    assert sum(row["replayed"] for row in console.json("rejects")["rejects"]) == 3
