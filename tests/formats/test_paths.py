"""Paths, URL parameters, envelopes, conditions, log lines, and values that are not one flat record."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pytest

from adflow.errors import UserError
from adflow.formats.decoder import decoder_for
from adflow.formats.records import Layout
from adflow.formats.rejects import RejectError
from adflow.formats.schema import Field, Schema
from adflow.settings import Settings
from tests.formats.samples import CLICKS, EVENTS, LOG_LINE, NOW, T, parse, read

ROW = (T, "unknown", "unknown", "u", "7")
ISO = "2020-08-15T09:30:00Z"
FROM_FEED = {"time": T, "province": "p", "city": "c", "user": "u", "ad": "7"}


@pytest.mark.parametrize(
    ("path", "record"),
    [
        ("a.b.id", {"a": {"b": {"id": 7}}}),
        ("a.1.id", {"a": [{"id": 6}, {"id": 7}]}),
        ("a.0", {"a": {"0": 7}}),
        ("a.b.id", {"a.b.id": 7, "a": {"b": {"id": 6}}}),
        ("a.b.id", {"a": {"b.id": 7, "b": {"id": 6}}}),
        ("a.id", {"a": '{"id": 7}'}),
        ("a+b?", {"a+b?": 7}),
        ("url?ad", {"url": "https://example.com/c?bad=5&ad=%37#ad=6"}),
        ("url?ad", {"url": "/c?next=/d?ad=6&ad=7"}),
        ("page.query?ad", {"page": {"query": "ad=7&next=/d?ad=6"}}),
        ("request?ad[0]", {"request": "GET /c?ad%5B0%5D=7 HTTP/1.1"}),
        ("Banner", {"banner": 7}),
    ],
)
def test_a_path_finds_its_value(path, record):
    assert parse({"time": ISO, "user": "u"} | record, click_fields=f"ad={path}") == ROW


def test_a_parameter_is_decoded_and_never_garbled():
    settings = {"click_fields": "ad=url?ad"}
    assert parse({"time": T, "user": "u", "url": "/?ad=a+b%2B%E5%8C%97"}, **settings)[4] == "a b+北"
    assert parse({"time": T, "user": "u", "url": "/?ad=%B1%B1"}, **settings) == "bad_id"


@pytest.mark.parametrize(
    "record",
    [
        {"time": ISO, "user": "other", "ad": 7},
        {"time": T // 1000, "user": "other", "ad": 7},
        {"time": T, "user_id": "other", "ad": 7},
        {"time": T, "User": "other", "ad": 7},
        {"time": T, "device_id": "other", "ad": 7},
        {"time": T, "device": "other", "ad": 7},
    ],
)
def test_a_mapped_field_is_never_taken_from_another_key(record):
    layout, chunk = read([record], click_fields="user=device.id")
    assert chunk.rejects == [(0, "missing_field", "user: no value at 'device.id'")]
    assert layout.warnings() == ["no record has 'device.id', which ADFLOW_CLICK_FIELDS (--fields) names"]


def test_an_optional_mapped_field_is_named_until_a_record_has_it():
    record = {"time": ISO, "user": "u", "ad": 7, "city": "other"}
    layout, chunk = read([record], click_fields="city=geo.city")
    assert (chunk.rows, len(layout.warnings())) == ([ROW], 1)
    layout.parse("topic", 0, [1], [json.dumps(record | {"geo": {"city": "c"}}).encode()], NOW)
    assert layout.warnings() == []


def test_standard_json_is_accepted_under_a_mapping_unless_the_mapping_fits():
    record = {"time": T, "user": "u", "ad": 7, "x": 1}
    assert parse(record, click_fields="user=device") == parse(record, click_fields="user=user.id") == ROW
    assert parse(record | {"device": "d"}, click_fields="user=device")[3] == "d"
    assert parse(record | {"device": None}, click_fields="user=device") == "missing_field"
    assert "no record has 'device'" in read([record], click_fields="user=device")[0].warnings()[0]


def test_only_what_feed_sends_passes_conditions_and_envelopes():
    settings = {"click_where": "op=c,ad=8", "click_unwrap": "after", "click_fields": "user=id"}
    layout, chunk = read([FROM_FEED, FROM_FEED | {"x": 1}, FROM_FEED | {"time": ISO}], **settings)
    assert (chunk.rows, chunk.skipped) == ([tuple(FROM_FEED.values())], 2)
    assert layout.parse("file", None, [1], [FROM_FEED], NOW).skipped == 1
    assert read([FROM_FEED], **settings)[0].warnings() == []
    assert "is not filtered" in read([FROM_FEED], click_where="ad=8")[0].warnings()[0]


@pytest.mark.parametrize(
    ("fields", "record"),
    [
        ("time=day+at.clock", {"day": "2020-08-15", "at": {"clock": "09:30:00"}}),
        (None, {"Date": "15/08/2020", "Time": "9:30 AM"}),
        (None, {"date": "1999-01-01", "time": ISO}),
    ],
)
def test_date_and_time_apart(fields, record):
    assert parse({"user": "u", "ad": 7} | record, click_fields=fields) == ROW


@pytest.mark.parametrize("separator", ", \t")
@pytest.mark.parametrize("fields", ["user=c-ip,ad=query?ad", "time=date+time,user=c-ip,ad=query?ad"])
def test_a_header_names_the_columns_for_paths_and_conditions(fields, separator):
    lines = [separator.join(["2020-08-15", "09:30:00", "u", "ad=7", status]) for status in ("200", "404")]
    _, chunk = read(
        lines, header="date time c-ip query status", click_fields=fields, click_where="status=200"
    )
    assert (chunk.rows, chunk.skipped) == ([ROW], 1)


def test_positions_can_name_the_date_and_a_column_for_a_condition():
    lines = [f"2020-08-15 09:30:00 {event} u 7" for event in ("view", "click")]
    _, chunk = read(lines, click_fields="date,time,event,user,ad", click_where="event=click")
    assert (chunk.rows, chunk.skipped) == ([ROW], 1)


def test_a_condition_on_a_column_that_is_not_there_skips_nothing():
    assert parse(f"{T},,,u,7", click_where="event=click") == "bad_columns"
    with pytest.raises(UserError, match="no column is called 'event'"):
        read([], header="time user ad", click_where="event=click")


def test_every_condition_must_hold_on_the_envelope():
    after = {"time": T * 1000, "user": "u", "ad": 7}
    changes = [{"op": op, "source": {"live": live}, "after": after} for op in "cru" for live in (True, False)]
    values = [*changes, {"op": "d", "after": None}, None, changes[0] | {"after": None}, "{"]
    _, chunk = read(values, click_unwrap="after", click_where="op=c|r,source.live=true")
    assert (chunk.rows, list(chunk.accepted), chunk.skipped) == ([ROW, ROW], [0, 2], 6)
    assert [reject[:2] for reject in chunk.rejects] == [(8, "missing_field"), (9, "bad_json")]


@pytest.mark.parametrize(
    ("inside", "result"),
    [
        (f"{T},,,u,7\n", ROW),
        (json.dumps({"time": T, "user": "u", "ad": 7}), ROW),
        (f"{T},,,u,7,x\n{T},,,v,7,x", "bad_columns"),
        ('{"time":', "bad_json"),
        (5, "missing_field"),
    ],
)
def test_an_envelope_may_hold_text(inside, result):
    assert parse({"log": {"message": inside}}, click_unwrap="log.message") == result


def test_web_server_logs_alone_and_in_an_envelope():
    settings = {"click_format": "combined", "click_fields": "user=ip,ad=request?ad,city=agent"}
    row = (T, "unknown", 'Bot \\"1\\"', "192.0.2.1", "7")
    lines = [LOG_LINE, LOG_LINE.replace("/click", "/view"), "noise"]
    _, alone = read(lines, **settings, click_where="path=/click")
    shipped = [{"message": line} for line in lines]
    _, wrapped = read(shipped, **settings, click_unwrap="message", click_where="message.path=/click")
    for chunk in (alone, wrapped):
        assert (chunk.rows, chunk.skipped, chunk.rejects[0][:2]) == ([row], 1, (2, "bad_columns"))
    assert parse(LOG_LINE.partition(' "http')[0], **settings)[2] == "unknown"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"click_where": "click"}, "ADFLOW_CLICK_WHERE.*not name=value"),
        ({"click_where": "event!=view"}, "not name=value"),
        ({"click_where": "event==click"}, "not name=value"),
        ({"click_where": "event=a,event=b"}, "given twice"),
        ({"click_format": "combined"}, "ADFLOW_CLICK_FORMAT.*user=ip"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        Layout(CLICKS, Settings(**settings))


async def test_a_schema_whose_prefix_has_no_settings_is_read():
    decoder = decoder_for(Schema("installs", (Field("app"),), prefix="install"), Settings(click_where="a=b"))
    await decoder.prepare([b"chess"])
    assert decoder.decode("installs", 0, [0], [b"chess"], NOW).rows == [("chess",)]


def test_json_in_a_registrys_framing_needs_no_registry_and_other_bodies_name_it():
    frame = b"\0\0\0\0\n"
    _, chunk = read([frame + json.dumps(FROM_FEED).encode(), frame + b"\x02u\n\x027"])
    [(index, reason, detail)] = chunk.rejects
    assert (len(chunk.rows), index, reason) == (1, 1, "unknown_schema")
    assert "schema 10" in detail
    assert "ADFLOW_SCHEMA_REGISTRY" in detail


def test_each_line_of_a_value_is_a_record_with_the_values_offset_and_timestamp():
    values = [b"a", b"b,1\r\n\r\nc,x\nd,2\n", b'{"key":"e"}\n{"key":"f"}', b'{\n "key": "g"\n}']
    chunk = Layout(EVENTS, Settings()).parse("topic", 0, [5, 7, 8, 9], values, NOW, [T, T + 1, T + 2, T + 3])
    assert [(key, time - T) for key, _, time in chunk.rows] == list(
        zip("abdefg", [0, 1, 1, 2, 2, 3], strict=True)
    )
    assert (chunk.offsets, chunk.lines) == ([5, 7, 7, 7, 8, 8, 9], [0, 0, 1, 2, 0, 1, 0])
    assert [chunk.values[index] for index, _, _ in chunk.rejects] == [b"c,x"]


@pytest.mark.parametrize(
    ("value", "rows", "reasons"),
    [
        (f'{T},,,u,7,"a\nb"\n{T},,,u,7', 2, []),
        (f"{T},,,u,7\n" * 10_000, 10_000, []),
        ("a\n" * 50_001, 0, ["too_large"]),
        ('{\n "time": 1,\n "user"', 0, ["bad_json"]),
        (f'{{"time":\n{json.dumps(FROM_FEED)}', 1, ["bad_json"]),
        (json.dumps([FROM_FEED] * 2, indent=1), 0, ["bad_json"]),
    ],
    ids=["quoted break", "over a record's limit", "too many", "cut JSON", "one cut line", "array"],
)
def test_where_a_value_is_split(value, rows, reasons):
    _, chunk = read([value])
    assert (len(chunk.rows), [reason for _, reason, _ in chunk.rejects]) == (rows, reasons)


def test_decoded_objects_keep_the_meaning_of_their_types():
    layout = Layout(CLICKS, Settings(input_timezone="Asia/Shanghai"))
    objects = [
        {"time": datetime(2020, 8, 15, 9, 30, tzinfo=UTC), "user": b"u", "ad": Decimal("7.00")},
        {"time": datetime(2020, 8, 15, 17, 30), "user": "u", "ad": 7.0},
        {"date": date(2020, 8, 15), "time": time(17, 30), "user": UUID(int=1), "ad": 7},
        {"time": date(2020, 8, 15), "user": "u"},
        RejectError("bad_body", "cut short"),
        f"{T},,,u,7".encode(),
    ]
    chunk = layout.parse("file", None, range(6), objects, NOW)
    assert chunk.rows == [ROW, ROW, (*ROW[:3], "00000000-0000-0000-0000-000000000001", "7"), ROW]
    assert [reject[:2] for reject in chunk.rejects] == [(3, "missing_field"), (4, "bad_body")]
    assert json.loads(chunk.values[3]) == {"time": "2020-08-15", "user": "u"}


def test_the_keys_that_a_columnar_file_has_to_read():
    layout = Layout(CLICKS, Settings(click_fields="user=context.id,ad=url?ad", click_where="live=true"))
    needed = ["Timestamp", "context", "url", "live", "City"]
    assert layout.parser.mapping.needed_keys(["agent", *needed, "price"]) == needed
