"""`verify` recounts the rules: beside traffic, on final days, and over tables that are wrong."""

import json
import threading
from base64 import b64encode
from contextlib import contextmanager
from random import Random

import pytest

from adflow.engine.rejects import INTAKE
from adflow.jobs.clicks.adjustments import ADJUSTMENT_PARTS, ADJUSTMENTS
from adflow.jobs.clicks.tables import AD_DAYS, AD_PUBLISHERS, DAY_TOTALS, RULE_OFFENCES
from tests.chaos.comparisons import table
from tests.chaos.traffic import CLICK_FIELDS, click_record, midday_zone
from tests.jobs.clicks.judging.generate import as_toml
from tests.jobs.clicks.judging.planted import HOUR, RULES, Planter
from tests.outputs.contents import DAY_MS, now_ms
from tests.outputs.test_verify import forge, recounted
from tests.recount.clicks import Recount
from tests.support import until, until_equal

pytestmark = pytest.mark.slow

_SECOND_RULES = {"excess": {"kind": "limit", "by": ["ip"], "over": 30, "per": "1h", "void": "excess"}} | RULES
_HOUR_MS = now_ms() // HOUR * HOUR - 3 * HOUR


class Scene:
    """Two days ago was read with no further fields, yesterday closed under version 1, and today is open."""

    def __init__(self, make_app):
        self.recount = Recount(timezone=(zone := midday_zone()))
        self.days = [self.recount.day_of(_HOUR_MS - age * DAY_MS) for age in range(3)]
        self.app = make_app(jobs="clicks", timezone=zone, redis_url=None, mysql_url=None)
        self.app.values["ads"] = self.app.folder / "ads.csv"
        self.app.values["ads"].write_text("ad,advertiser,cpc\n1,A,0.25\n")
        self._planter = Planter(Random(1))

    def play(self):
        app, worker = self.app, self.app.worker()
        app.send(
            "click", [click_record(_HOUR_MS - 2 * DAY_MS, "p,c", "u", 1, id="a", publisher="pub666")] * 2
        )
        self.recount.add([f"{_HOUR_MS - 2 * DAY_MS},p,c,u,1"] * 2)
        self.catch_up()
        worker.stop()
        app.values["click_fields"] = CLICK_FIELDS
        self.worker = app.worker()
        self.apply(RULES)
        self.send(_HOUR_MS - DAY_MS)
        self.command(
            next(click["user"] for click in self.recount.verdicts() if click["reason"] == "burst"), "allow"
        )
        self.catch_up()
        self.worker.post("/api/days/close", {"through": self.days[1]})
        until_equal(lambda: [row["final"] for row in self.worker.get("/api/days")["days"]], [True, True])
        for day in self.days[1:]:
            self.recount.close(day)
        self.command(*self.recount.allowed(), "ban")
        self.apply(_SECOND_RULES)
        self.send(_HOUR_MS, self._planter.fraud[:3])
        self.worker.post("/api/days/clear", {"day": self.days[0], "reason": "a test"})
        self.recount.clear(self.days[0])
        self.send(_HOUR_MS)
        self.catch_up()

    def apply(self, rules):
        self.app.workers[-1].post("/api/rules", {"text": as_toml(rules), "reason": "a test"})
        self.recount.apply(as_toml(rules))

    def command(self, user, action):
        self.worker.post(f"/api/blacklist/{user}/{action}", {"reason": "a test"})
        self.recount.command(user, action, now_ms())

    def send(self, hour_ms, patterns=None):
        made = (
            click
            for each in patterns or self._planter.honest + self._planter.fraud
            for click in each(hour_ms)
        )
        lines = [click_record(time_ms, "p,c", user, ad, **further) for time_ms, user, ad, further, _ in made]
        self.app.send_lines("click", lines, partitions=3)
        self.recount.add(lines)

    def catch_up(self):
        until_equal(lambda: self.app.workers[-1].get("/api/ledger")["ledger"], self.recount.ledger())

    @contextmanager
    def traffic(self):
        def flow():
            while not done.wait(0.1):
                self.send(_HOUR_MS, Random(len(self.recount.clicks)).sample(self._planter.fraud, 2))

        done, sender = threading.Event(), threading.Thread(target=flow)
        sender.start()
        try:
            yield
        finally:
            done.set()
            sender.join()


async def right_tables_pass_at_rest_and_beside_traffic(scene):
    check = await recounted(scene.app)
    assert (check.passed, check.differences) == (True, [])
    [note] = check.notes
    assert f"clicks of {scene.days[2]} were not read by this command's ADFLOW_CLICK_FIELDS" in note

    other = scene.app.worker()
    until(lambda: len(other.get("/api/status")["status"]["workers"]) == 2)
    with scene.traffic():
        check = await recounted(scene.app)
    assert (check.passed, check.differences) == (True, [])
    assert any("were changing" in note for note in check.notes)


async def a_wrong_amount_and_a_credit_of_other_clicks_are_found(scene):
    app, yesterday = scene.app, scene.days[1]
    request = {"from": yesterday, "to": yesterday, "reason": "a test"}
    scene.worker.post("/api/adjustments/credit", request | {"ad": ["1"]})
    scene.worker.post("/api/ads", {"text": "ad,advertiser,cpc\n1,B,0.25\n2,B,0.75\n", "reason": "a test"})
    scene.worker.post("/api/adjustments/reprice", request)
    scene.worker.post("/api/adjustments/1/undo", {"reason": "a test"})
    assert (await recounted(app)).differences == []

    [(number, row), *_] = table(scene.worker, "adjustments").items()
    key, text = next(row for row in table(scene.worker, "adjustment_parts").items() if row[0][2] == "clicks")
    other_clicks = b64encode(json.dumps({"block": [0, 0], "row": [0, 0]}).encode()).decode()
    # The id "4" lives in shard 0.
    await forge(app, ADJUSTMENTS, *number, "4", row | {"amount": "-0.01"})
    await forge(app, ADJUSTMENT_PARTS, "\t".join(key), "4", other_clicks)
    found = {(each.where, *each.expected) for each in (await recounted(app)).differences}
    assert found >= {
        ("adjustments", "amount"),
        *(("adjustment_parts", n) for n in ("clicks", "credited twice")),
    }
    await forge(app, ADJUSTMENTS, *number, "4", row)
    await forge(app, ADJUSTMENT_PARTS, "\t".join(key), "4", text)


async def wrong_reasons_amounts_offences_resends_and_versions_are_found(scene):
    scene.catch_up()
    app, (today, yesterday, _) = scene.app, scene.days
    key, reasons = next(row for row in table(scene.worker, "ad_publishers").items() if "burst" in row[1])
    offence = next(key for key in table(scene.worker, "rule_offences") if key[1] == today)
    totals = table(scene.worker, "day_totals")[yesterday,]
    sums, terms = table(scene.worker, "ad_days")[today, "1"]
    for worker in app.workers[1:]:
        worker.stop()

    async def found_with(*forgery):
        await forge(app, *forgery)
        return (await recounted(app)).differences

    swapped = reasons | {"burst": reasons.get("crawlers", 0), "crawlers": reasons["burst"]}
    found = await found_with(AD_PUBLISHERS, "\t".join(key), key[1], swapped)
    assert {(each.where, each.row["reason"]) for each in found} == {
        ("ad_publishers", r) for r in ("burst", "crawlers")
    }
    await forge(app, AD_PUBLISHERS, "\t".join(key), key[1], reasons)

    clicks, priced, cost = sums[""]
    dearer = [sums | {"": [clicks, priced, str(int(cost) + 1)]}, [*terms[:3], "0.26"]]
    found = await found_with(AD_DAYS, f"{today}\t1", "1", dearer)
    assert [(each.where, *each.expected) for each in found[:2]] == [
        ("ad_days", "cost in millionths"),
        ("ad_days", "terms"),
    ]
    assert [each.where for each in found[2:]] == ["ad_months"]
    await forge(app, AD_DAYS, f"{today}\t1", "1", [sums, terms])

    found = await found_with(RULE_OFFENCES, "\t".join(offence), offence[0], None)
    assert [(each.where, each.row["user"]) for each in found] == [
        ("rule_offences", offence[0]),
        ("users", offence[0]),
    ]

    found = await found_with(DAY_TOTALS, yesterday, yesterday, totals | {"rules": 2})
    assert ("day_totals", {"day": yesterday}) in [(each.where, each.row) for each in found]
    await forge(app, DAY_TOTALS, yesterday, yesterday, totals)

    found = await found_with(INTAKE, "route", "a", {"duplicate": -(10**6)})
    # The day with no further fields has a record that would have been a resend.
    resends = scene.recount.duplicates
    assert [each.expected for each in found if each.where == "intake"] == [
        {"duplicate": f"{resends} to {resends + 1}"},
        {"removed": scene.recount.removed},
    ]


async def test_right_tables_pass_and_each_kind_of_wrong_row_is_found(make_app):
    scene = Scene(make_app)
    scene.play()
    await right_tables_pass_at_rest_and_beside_traffic(scene)
    await a_wrong_amount_and_a_credit_of_other_clicks_are_found(scene)
    await wrong_reasons_amounts_offences_resends_and_versions_are_found(scene)
