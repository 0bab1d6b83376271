"""What `adflow check` says about a sample of a topic."""

import json
import shlex
from types import SimpleNamespace

from adflow.admin.check_inputs import judge_records
from adflow.jobs.clicks.click import CLICK
from adflow.settings import Settings
from tests.formats.samples import T

EVENTS = [
    {"event": kind, "data": {"ts": T, "user": {"id": "u7"}, "ad_id": 9}} for kind in ("click", "view", "view")
]


async def judge(**settings):
    records = [
        SimpleNamespace(offset=0, headers=(), timestamp=T, value=json.dumps(each).encode()) for each in EVENTS
    ]
    return await judge_records("topic", CLICK, {0: records[:1], 1: records[1:]}, Settings(**settings))


async def test_the_suggested_settings_read_the_sample():
    finding = await judge()
    assert finding.level == "failure"
    assert "data.user.id = 'u7'" in finding.text
    pairs = (word.split("=", 1) for word in shlex.split(finding.text.rpartition(": ")[2]))
    finding = await judge(**{name.removeprefix("ADFLOW_").lower(): value for name, value in pairs})
    assert finding.level == "ok"
    assert "2 of 3 sampled records are skipped" in finding.text
    assert "user=u7 ad=9" in finding.text


async def test_views_and_a_condition_that_nothing_meets_are_named():
    fields = "time=data.ts,user=data.user.id,ad=data.ad_id"
    for where, level, words in [(None, "failure", "event=click"), ("event=Click", "warning", "skips all 3")]:
        finding = await judge(click_fields=fields, click_where=where)
        assert (finding.level, words in finding.text) == (level, True)


async def test_further_fields_are_shown_if_they_are_mapped_and_offered_if_not():
    click = {"time": T, "province": "p", "city": "c", "user": "u", "ad": 7, "id": "k", "from": "192.0.2.1"}
    records = {0: [SimpleNamespace(offset=0, headers=(), timestamp=T, value=json.dumps(click).encode())]}
    finding = await judge_records("topic", CLICK, records, Settings(click_fields="id=id"))
    assert finding.level == "ok"
    assert finding.text.endswith("ad=7 id=k. These are read only if ADFLOW_CLICK_FIELDS names them: ip=from")
