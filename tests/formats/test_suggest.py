"""The warnings about records that were read, and the settings that a sample suggests."""

import json

import pytest

from adflow.formats.adviser import advice, describe_sample
from tests.formats.samples import CLICKS, EVENTS, LOG_LINE, T, read

ISO = "2020-08-15T09:30:00Z"
CLICK = {"time": T, "user": "u", "ad": 7}
CHANGE = {"before": None, "source": {"ts_ms": T + 5}, "after": {"at": ISO, "user_id": "u", "ad_id": 7}}
TRACKED = {"sent": ISO, "context": {"user": {"id": "u"}, "region": "p"}, "page": "/a?ad=7&b=1"}


@pytest.mark.parametrize(
    ("records", "options"),
    [
        (
            [TRACKED | {"event": event} for event in ("Ad Clicked", "Ad Viewed")],
            {
                "fields": "time=sent,province=context.region,user=context.user.id,ad=page?ad",
                "where": "event=Ad Clicked",
            },
        ),
        (
            [{"schema": {"type": "struct"}, "payload": CHANGE | {"op": op}} for op in "cu"],
            {"unwrap": "payload.after", "fields": "time=at,user=user_id,ad=ad_id", "where": "payload.op=c|r"},
        ),
        ([{"@timestamp": ISO, "message": f"{T},p,c,u,7"}], {"unwrap": "message"}),
        ([{"@timestamp": ISO, "log": json.dumps(CLICK)}], {"unwrap": "log"}),
        ([LOG_LINE], {"format": "combined", "fields": "user=ip,ad=request?ad"}),
        (
            [{"@timestamp": ISO, "message": LOG_LINE}],
            {"unwrap": "message", "format": "combined", "fields": "user=ip,ad=request?ad"},
        ),
        (
            [{"day": "2020-08-15", "clock": "09:30", "uid": "u", "creative": 7}],
            {"fields": "time=day+clock,user=uid,ad=creative"},
        ),
    ],
)
def test_the_suggested_settings_read_the_sample(records, options):
    values = [(record if isinstance(record, str) else json.dumps(record)).encode() for record in records]
    assert describe_sample(CLICKS, values).options == options
    layout, chunk = read(values, **{f"click_{name}": value for name, value in options.items()})
    assert [(row[0], row[4]) for row in chunk.rows] == [(T, "7")]
    assert (chunk.rejects, layout.warnings()) == ([], [])


def test_advice_shows_examples_and_what_is_left_to_fill_in():
    text = advice(CLICKS, [{"at": ISO, "who": {"name": "\x1b[2J"}, "url": "/?ad=a+b"}], is_file=False)
    assert "who.name = '\\x1b[2J'" in text
    assert "url?ad = 'a b'" in text
    assert text.endswith("ADFLOW_CLICK_FIELDS='time=at,user=PATH,ad=url?ad'")
    assert advice(CLICKS, [f"u,7,{T}".encode()], is_file=True).endswith("--fields _,_,time")
    assert "and 10 more" in advice(CLICKS, [{f"k{n}": n for n in range(50)}], is_file=True)


def test_other_kinds_of_events_get_a_warning_until_they_are_skipped():
    records = [CLICK | {"province": "p", "city": "c", "meta": {"type": kind}} for kind in ("click", "hover")]
    [warning] = read(records)[0].warnings()
    assert "'hover' are counted as clicks" in warning
    assert warning.endswith("meta.type=click")
    assert read(records[:1])[0].warnings() == read(records, click_where="meta.type=click")[0].warnings() == []


def test_views_in_a_trackers_log_are_noticed_under_a_short_name():
    lines = [LOG_LINE.replace("?ad=7", f"?e={event}&ad=7").encode() for event in ("click", "view")]
    assert describe_sample(CLICKS, lines).options["where"] == "request?e=click"


def test_a_condition_or_an_envelope_that_no_record_has_is_named():
    assert "'event', which ADFLOW_CLICK_WHERE" in read([TRACKED], click_where="event=click")[0].warnings()[0]
    assert "'after', which ADFLOW_CLICK_UNWRAP" in read([TRACKED], click_unwrap="after")[0].warnings()[0]


def test_objects_with_no_time_get_a_warning_if_another_key_could_hold_it():
    assert "no record has a time" in read([{"key": 1, "event_time": ISO}], EVENTS)[0].warnings()[0]
    assert read([{"key": 1, "level": 2}], EVENTS)[0].warnings() == []


@pytest.mark.parametrize("short", [f"{T} p u 7 ios", f"{T},p,u,7,ios"])
def test_a_short_line_that_an_unused_column_fills_up_is_named(short):
    lines = [f"{T} p c u 7 ios".replace(" ", short[13])] * 1500
    assert read(lines)[0].warnings() == []
    lines[1234] = short
    assert "offset 1234 is short: it has 5 columns where most have 6" in read(lines)[0].warnings()[0]
