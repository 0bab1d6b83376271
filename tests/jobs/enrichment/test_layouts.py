"""Remapped columns, and the report over files."""

import json

import pytest

from adflow.errors import UserError
from adflow.formats.files import read_file
from adflow.jobs.enrichment.folder import list_files
from adflow.jobs.enrichment.layouts import measurement_schema, resource_schema
from adflow.jobs.enrichment.report import enrich_report
from adflow.settings import Settings
from tests.jobs.enrichment.rig import DAY_MS, START_MS, WAIT_MS, Rig, ms, topology
from tests.jobs.enrichment.workload import as_rejoin, measurements, rejoin, resource_files, write_file

CLICKS = {"measurement_fields": "time,province,city,user,key", "resource_fields": "key,campaign,time"}
NOON_MS = ms("2020-08-15 12:00")


def test_own_columns_add_campaign_names_to_clicks():
    with Rig(**CLICKS) as rig:
        rig.load("campaigns.csv", "12,Summer sale,2020-08-15")
        rig.events(f"{NOON_MS},河北,,007,12", json.dumps({"time": NOON_MS, "user": 8, "key": 13}))
        rig.advance(WAIT_MS)
        common = {"rsrp": None, "enodeb_id": None, "mro_timestamp": NOON_MS, "city": None}
        assert list(map(json.loads, rig.records)) == [
            common
            | {"int_id": "12", "res_timestamp": START_MS, "province": "河北", "user": "007"}
            | {"campaign": "Summer sale"},
            common | {"int_id": "13", "res_timestamp": None, "province": None, "user": "8", "campaign": None},
        ]


@pytest.mark.parametrize(("cell", "value"), [("u1", "u1"), ("007", "007"), ("42", 42), ("-8.5", -8.5)])
def test_the_standard_value_columns_take_any_value(cell, value):
    with Rig(measurement_fields="time,_,_,rsrp,int_id", resource_fields="time,enodeb_id,int_id") as rig:
        rig.load("campaigns.csv", "2020-08-15,Summer sale,12")
        rig.events(f"{NOON_MS},河北,石家庄,{cell},12")
        [record] = map(json.loads, rig.records)
        assert (record["rsrp"], record["enodeb_id"]) == (value, "Summer sale")


@pytest.mark.parametrize("waits", [False, True])
def test_text_that_json_must_escape_comes_out_as_it_went_in(waits):
    text = '}a"\\ 𠮷\u2028{'
    with Rig(
        measurement_fields="key=k,rsrp=v,time=t,user=v", resource_fields="key=k,value=v,time=t,ad=v"
    ) as rig:
        line = json.dumps({"k": text, "v": text, "t": NOON_MS})
        steps = [lambda: rig.load("a.json", line), lambda: rig.events(line)]
        for step in reversed(steps) if waits else steps:
            step()
        texts = dict.fromkeys(["int_id", "rsrp", "enodeb_id", "user", "ad"], text)
        assert list(map(json.loads, rig.records)) == [
            texts | {"mro_timestamp": NOON_MS, "res_timestamp": NOON_MS}
        ]


def test_what_is_stored_keeps_its_names_when_the_layout_changes():
    with Rig(**CLICKS) as rig:
        rig.load("campaigns.csv", "12,Summer sale,2020-08-15")
        rig.events(f"{NOON_MS},河北,石家庄,7,13")
        rig.restart(topology(measurement_fields="key,user,time", resource_fields="key,owner,time"))
        rig.events(f"12,8,{NOON_MS}")
        rig.advance(WAIT_MS)
        new, old = map(json.loads, rig.records)
        assert (new["user"], new["campaign"], new["owner"]) == ("8", "Summer sale", None)
        assert (old["user"], old["province"], old["owner"]) == ("7", "河北", None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"measurement_fields": "key,city,time", "resource_fields": "key,City,time"}, "other side.*'City'"),
        ({"measurement_fields": "key,enodeb_id"}, "ADFLOW_MEASUREMENT_FIELDS.*'enodeb_id'"),
        ({"resource_fields": "key,time," + ",".join(f"c{n}" for n in range(17))}, "at most 16"),
        ({"resource_fields": "key,campaign"}, "ADFLOW_RESOURCE_FIELDS.*no column is given for time"),
        ({"enriched_topic": "measurements"}, "ADFLOW_ENRICHED_TOPIC"),
    ],
)
def test_a_bad_setting_is_refused_at_the_start(settings, message):
    with pytest.raises(UserError, match=message):
        topology(**settings)


def test_the_report_equals_a_rejoin_and_keeps_the_order_of_the_events(tmp_path):
    files, events = (
        resource_files(3, 2000, START_MS, keys=300),
        list(measurements(3, 3000, START_MS, keys=330)),
    )
    folder = tmp_path / "resources"
    (folder / "subfolder").mkdir(parents=True)
    decoy = [f"{key},0,2020-08-15 01:02:03" for key in range(330)]
    for name, lines in (files | {".hidden": decoy, "z.tmp": decoy}).items():
        write_file(folder, name, lines)
    write_file(tmp_path, "events.csv", events)
    settings, now_ms = Settings(), START_MS + 10 * DAY_MS

    def read(paths, schema):
        return (chunk for path in paths for chunk in read_file(path, schema, settings, now_ms=now_ms))

    rows = read(list_files(folder), resource_schema(settings))
    runs = enrich_report(
        settings, rows, read([tmp_path / "events.csv"], measurement_schema(settings)), now_ms
    )
    records = [record for run in runs for record in run]
    assert as_rejoin(records) == rejoin(events, files)
    assert [json.loads(r)["mro_timestamp"] for r in records] == [int(line.split(",")[2]) for line in events]


@pytest.mark.parametrize("name", ["a\tb.csv", "a\nb.csv"])
def test_the_report_takes_a_file_with_a_tab_or_line_break_in_its_name(tmp_path, name):
    write_file(tmp_path, name, [f"7,500,{START_MS}"])
    write_file(tmp_path, "events.csv", [f"7,-85,{NOON_MS}"])
    settings, now_ms = Settings(), START_MS + DAY_MS
    rows = read_file(tmp_path / name, resource_schema(settings), settings, now_ms=now_ms)
    events = read_file(tmp_path / "events.csv", measurement_schema(settings), settings, now_ms=now_ms)
    [[record]] = enrich_report(settings, rows, events, now_ms)
    assert json.loads(record)["enodeb_id"] == "500"
