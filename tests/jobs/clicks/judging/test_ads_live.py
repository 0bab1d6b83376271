"""ADFLOW_ADS and the `ads` commands, against two workers."""

import json
import time
from decimal import Decimal

import pytest

from tests.chaos.traffic import midday_zone
from tests.cli.console import Console
from tests.recount.clicks import Recount
from tests.support import until, until_equal

PRICES = "# Our prices\r\nad,advertiser,cpc\r\n1,Acme,{}\r\n".format
PAYOUTS = """
SELECT publisher, SUM((click_count - own_cost_count) * IFNULL(cpc, 0) + own_cost)
FROM ad_publisher JOIN ad_bill USING (`date`, ad_id) GROUP BY 1 ORDER BY 1"""


@pytest.mark.slow
def test_the_file_is_applied_when_it_changes_and_a_wrong_one_holds_the_closing(make_app, tmp_path):
    zone, file, time_ms = midday_zone(), tmp_path / "ads.csv", int(time.time() * 1000) - 86_400_000
    day = Recount(timezone=zone).day_of(time_ms)
    file.write_bytes(PRICES("1").encode())
    fields = "publisher=publisher,cost=cost"
    app = make_app(timezone=zone, jobs="clicks", click_fields=fields, redis_url=None, ads=file)
    click = {"time": time_ms, "province": "p", "city": "c", "ad": "1", "publisher": "a"}
    clicks = [
        click | {"user": "u1"},
        click | {"user": "u2", "publisher": "b"},
        click | {"user": "u3", "cost": "0.5"},
    ]
    app.send_lines("click", list(map(json.dumps, clicks)))
    first, second = app.worker(), app.worker(ads=None)
    until(lambda: [bool(w["shards"]) for w in first.get("/api/status")["status"]["workers"]] == [True, True])
    console = Console(app.env(url=second.url))

    def amount():
        return first.get("/api/bill", **{"from": day, "to": day})["total"]["amount"]

    until_equal(amount, "2.50")
    file.write_bytes(PRICES("2").encode())
    until_equal(amount, "4.50")
    by_hand = console.run("ads", "apply", "-", "--reason", "r", "--from-version", 2, stdin=PRICES("3"))
    assert "changed by 2.00" in by_hand.stdout
    assert "+1,Acme,3" in console.error("ads", "apply", file, "--reason", "r", "--from-version", 2)
    assert console.run("ads", "show", "--version", 1).stdout_bytes == PRICES("1").encode()

    # Neither saving the same content nor a restart replaces what was applied by hand.
    file.write_bytes(PRICES("2").encode())
    first.stop()
    first.start()
    until(
        lambda: (
            first.get("/api/status")["status"]["workers"][0]["notes"].get("ads", {}).get("pending") is False
        )
    )
    until_equal(amount, "6.50")

    file.write_bytes(PRICES("much").encode())
    until(lambda: "ads.csv, line 3: cpc" in console.text("status"))
    assert first.post("/api/days/close", {"through": day})["closed"]["jobs"] == [
        {"job": "clicks", "final": False}
    ]
    assert amount() == "6.50"
    file.write_bytes(PRICES("4").encode())
    until(lambda: first.get("/api/bill", **{"from": day, "to": day})["final"])
    assert "ADFLOW_ADS" not in console.text("status")
    versions = console.csv("ads", "history")
    assert [(row["clicks"], row["amount"]) for row in versions[1:]] == [("2", "2.00")] * 3
    lines = console.csv("bill", "--from", day, "--to", day, "--by", "publisher")
    assert [(line["publisher"], line["net"], line["prices"]) for line in lines] == [
        ("a", "4.50", "4.00; own cost"),
        ("b", "4.00", "4.00"),
    ]
    until_equal(lambda: app.sql(PAYOUTS), [("a", Decimal("4.5")), ("b", Decimal(4))])
