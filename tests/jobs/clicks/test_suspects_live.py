"""The demo's traffic on a real worker: the command, its credits, the metrics and the log."""

import re
import shlex
import time
from datetime import UTC, datetime, timedelta

import pytest

from adflow.jobs.clicks.rules.file import starting_rules
from adflow.local.traffic import Traffic, demo_settings
from adflow.settings import Settings
from tests.support import until

FINDINGS = {
    "never_converts": "example-publisher",
    "converts_at_once": "toolbar.example",
    "too_many_clicks": "popups.example",
    "one_source": "mirror.example",
    "crowd": "198.51.100.66",
    "metronome": "8000000",
    "keeps_returning": "9000000",
}


@pytest.mark.slow
def test_the_demo_has_a_case_of_each_finding_and_the_worker_tells_of_them(make_app, tmp_path):
    demo, start_s = demo_settings(Settings(_env_file=None), tmp_path), int(time.time())
    app = make_app(jobs="clicks", ads=demo.ads, click_fields=demo.click_fields)
    app.values |= {f"{kind}_topic": f"{app.topic('click')}-{kind}" for kind in ("impression", "conversion")}
    worker, traffic = app.worker(), Traffic(0, start_s, 100)
    worker.post("/api/rules", {"text": starting_rules(), "reason": "a test"})
    records = [*traffic.earlier_days()]
    records += [record for time_s in range(start_s - 3600, start_s + 20) for record in traffic.second(time_s)]
    sent = {
        kind: [value for topic, value in records if topic == f"{kind}_topic"]
        for kind in ("click", "impression", "conversion")
    }
    for kind, values in sent.items():
        app.send(kind, values)
    counts = {kind: sum(value.count(b"\n") + 1 for value in values) for kind, values in sent.items()}

    def is_counted():
        ledgers = worker.get("/api/ledger")
        found = [
            (ledgers[name]["read"], ledgers[name]["in_flight"])
            for name in ("ledger", "impressions", "conversions")
        ]
        return found == [(count, 0) for count in counts.values()]

    until(is_counted, 180)
    two_days_ago = str((datetime.fromtimestamp(start_s, UTC) - timedelta(days=2)).date())
    app.run("days", "close", "--through", two_days_ago, "--yes")
    until(lambda: sum(row["final"] for row in worker.get("/api/days")["days"]) == 13)
    found = worker.get("/api/suspects")["suspects"]
    named = {(row["finding"], row["value"]) for row in found}
    # The data centre buys nothing either.
    assert named - {("never_converts", "mirror.example")} == set(FINDINGS.items())

    table = app.run("suspects").stdout
    print(table, app.run("suspects", "--csv").stdout)
    [command] = re.findall(r"^  adflow (adjust credit .*)", table, re.MULTILINE)
    app.run(*shlex.split(command), "--yes")
    [rival] = [row for row in worker.get("/api/suspects")["suspects"] if row["finding"] == "keeps_returning"]
    assert (rival["clicks"], rival["credited"]) == (15, 13)

    def metric(name):
        text = worker.request("GET", "/metrics").body.decode()
        return sum(map(float, re.findall(rf"^{name}\S* (\S+)$", text, re.MULTILINE)))

    until(lambda: metric("adflow_suspects") == len(found))
    assert metric('adflow_records_read_total{input="clicks"') == counts["click"]
    assert metric('adflow_records_read_total{input="impressions"') == counts["impression"]
    assert (metric("adflow_unpriced_clicks"), metric("adflow_ads_file_wrong")) == (0, 0)
    app.send("click", [f"{start_s}000\tp\tc\tu\t1\tid\t\t\t\t"])
    demo.ads.write_text("ad,cpc\n1,free\n")
    until(lambda: (metric("adflow_unpriced_clicks"), metric("adflow_ads_file_wrong")) == (1, 1))

    app.run("blacklist", "ban", "someone", "--reason", "a test")
    app.run("blacklist", "ban", "someone", "--reason", "once more")
    banned = len(worker.get("/api/blacklist")["blacklist"])
    assert worker.log.count("Banned for an offence") == banned - 1 >= 3
    assert worker.log.count("Banned by an operator") == 1
    assert worker.log.count(": user someone\n") == 1
