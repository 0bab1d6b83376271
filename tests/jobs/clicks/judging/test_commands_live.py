"""The rules' commands as an analyst types them, against two workers."""

import json
import random
import time
from ipaddress import IPv4Address

from tests.chaos.traffic import midday_zone
from tests.cli.console import Console
from tests.jobs.clicks.judging.generate import FURTHER, random_clicks
from tests.recount.clicks import Recount
from tests.support import until, until_equal

MORE_RULES = """
[rules.hosting]
kind = "match"
where.ip.in_ranges = "hosting.txt"

[rules.spread]
kind = "limit"
by = ["user"]
over = 25
per = "day"
void = "ban"
"""


def test_a_file_is_tried_applied_changed_and_kept_by_a_final_day(make_app, tmp_path):
    rng, zone, now_ms = random.Random(1), midday_zone(), int(time.time() * 1000)
    fields = ",".join(f"{name}={name}" for name in FURTHER if name != "agent")
    app = make_app(timezone=zone, jobs="clicks", click_fields=fields, redis_url=None, mysql_url=None)
    names = ("time", "province", "city", "user", "ad")
    rows = random_clicks(rng, 600, now_ms - 86_400_000 - 3_600_000, now_ms)
    records = [dict(zip(names, own, strict=True)) | further | {"agent": None} for *own, further in rows]
    recount = Recount(timezone=zone).add(lines := list(map(json.dumps, records)))
    yesterday, today = recount.open_days()
    app.send_lines("click", lines)
    first, second = app.worker(), app.worker()
    until(lambda: [bool(w["shards"]) for w in first.get("/api/status")["status"]["workers"]] == [True, True])
    until_equal(lambda: second.get("/api/ledger")["ledger"], recount.ledger())
    console, file = Console(app.env(url=second.url)), tmp_path / "rules.toml"
    assert "No rules have been applied" in console.text("rules", "show")

    # None of these can be merged, and only the last two hold a click.
    ranges = [str(IPv4Address(number * 2)) for number in rng.sample(range(1 << 27, 1 << 30), 500_000)]
    hosting = {"hosting.txt": ["10.0.0.8/31", "2001:db8:0:1::/64"]}
    (tmp_path / "hosting.txt").write_text("\r\n".join(ranges + hosting["hosting.txt"]))
    file.write_text(text := console.run("rules", "init").stdout + MORE_RULES)
    before = recount.rule_figures()
    recount.apply(text, hosting)
    result = console.run("rules", "apply", file, "--reason", "the first")
    assert "Version 1 is in force." in result.stdout
    assert "crawlers needs agent, which ADFLOW_CLICK_FIELDS does not name" in result.stderr
    until_equal(lambda: first.get("/api/ledger")["ledger"], recount.ledger())
    assert console.json("rules", "show")["rules"] == recount.rule_figures() != before
    assert console.run("rules", "show", "--toml").stdout == text
    assert first.get("/api/rules/file")["lists"][0]["items"] == 500_002
    assert "broke the rule spread" in console.text("blacklist", "why", min(recount.blacklist()))
    again = first.post("/api/rules", {"text": text, "reason": "again"})
    assert (again["version"], again["changed"], again["judged"]) == (1, False, True)

    console.run("days", "close", "--through", yesterday, "--yes")
    recount.close(yesterday)
    closed, before = recount.rule_figures([yesterday]), recount.rule_figures()
    (tmp_path / "hosting.txt").write_text("192.0.2.0/24")
    file.write_text(text := text.replace("rules.burst", "rules.flood").replace('"10s"', '"1h"'))
    recount.apply(text, {"hosting.txt": ["192.0.2.0/24"]})
    tried = console.json("what-if", "--rules", file)
    assert (tried["rules"], tried["rules_now"]) == (recount.rule_figures(), before)
    assert "burst removed" in console.text("what-if", "--rules", file, "--day", today)
    assert console.json("rules", "show")["rules"] == before

    request = {"text": text, "lists": {"hosting.txt": "192.0.2.0/24"}, "reason": "=tighter", "id": "x"}
    answers = [worker.post("/api/rules", request) for worker in (first, second)]
    assert [(answer["version"], answer["changed"]) for answer in answers] == [(2, True)] * 2
    assert first.request("POST", "/api/rules", request | {"text": ""}).status == 400
    until_equal(lambda: console.json("rules", "show")["rules"], recount.rule_figures())
    final = console.json("rules", "show", "--day", yesterday)
    assert (final["version"], final["days"][0]["rules_version"], final["rules"]) == (2, 1, closed)
    [_, row] = console.csv("rules", "history")
    assert row["changes"] == "added flood; changed double_click, hosting; removed burst"
    assert row["reason"] == "'=tighter"

    first_text = console.run("rules", "show", "--toml", "--version", 1, "--lists", tmp_path / "old").stdout
    assert "rules.burst" in first_text
    assert (tmp_path / "old/hosting.txt").read_text().split() == ranges + hosting["hosting.txt"]
    assert "+[rules.flood]" in console.error("rules", "apply", file, "--reason", "r", "--from-version", 1)

    file.write_text('[rules.a]\nkind = "match"\nmood = "shadow"')
    assert "rules.toml, line 3: " in console.error("rules", "apply", file, "--reason", "r")
    console.run("what-if", "--rules", file, "--threshold", 5, code=2)
