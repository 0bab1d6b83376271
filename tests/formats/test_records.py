import json

import pytest

from adflow.errors import UserError
from adflow.formats.records import Layout
from adflow.formats.rejects import mostly_rejected
from adflow.settings import Settings
from tests.formats.samples import CLICKS, EVENTS, NOTES, NOW, ORDERS, T, parse

ROW = (T, "北京", "朝阳", "007", "Ad")


@pytest.mark.parametrize(
    "value",
    [
        f"{T},北京,朝阳,007,Ad",
        f"{T};北京;朝阳;007;Ad",
        f"{T}\x01北京\x01朝阳\x01007\x01Ad\x01a,b",
        f"{T},北京,朝阳,007,Ad,".encode() + b"\xc5land",
        f"{T}\t北京\t朝阳\t007\tAd\tfurther, columns",
        f"  {T}  北京 朝阳   007 Ad ",
        f"\ufeff{T}, 北京\u3000,\xa0朝阳,007 ,Ad\r\n",
        f'"{T}","北京", "朝阳","007","Ad"',
        f'{T};北京;朝阳;007;Ad;"a,b"',
        "2020-08-15 09:30:00 北京 朝阳 007 Ad",
        "8/15/2020 5:30 PM +08:00 北京 朝阳 007 Ad",
        f'{{"time":{T},"province":"北京","city":"朝阳","user":"007","ad":"Ad"}}',
        ' {"AdID":" Ad","user_id":"007","x":[{}],"city":"朝阳","province":"北京",'
        '"timestamp":"2020-08-15 9:30"}',
    ],
)
def test_forms_of_one_click(value):
    assert parse(value) == ROW


def test_ids_stay_as_they_are():
    assert parse(f'{T},,,"a,""b""",a_b|c=𠮷👍') == (T, "unknown", "unknown", 'a,"b"', "a_b|c=𠮷👍")
    assert parse(f'{T}\tp\tc\t"tea" cups\tNull')[3:] == ('"tea" cups', "Null")
    assert parse(f'{{"time":{T},"user":{10**30 + 1},"ad":-7}}')[3:] == (str(10**30 + 1), "-7")
    assert parse(f"{T},p,c,12e34,{'字' * 255}")[3:] == ("12e34", "字" * 255)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (None, "empty"),
        (" \n", "empty"),
        (f"{T},p,c,u", "missing_field"),
        (f"{T},p,c, ,a", "missing_field"),
        (f"{T},北京,c,u,a".encode("gbk"), "bad_encoding"),
        pytest.param(f"{T},p,c,u,a," + "x" * 900_000, "too_large", id="900 kB"),
        (f"{T},p,c,u,{'a' * 256}", "bad_id"),
        (f"{T},p,c,u\x00,a", "bad_id"),
        (f"{T},p,c,u\x85,a", "bad_id"),
        (f"{T},p,c,1.2E+11,a", "ambiguous"),
        (f'{T},"p,c,u,a', "bad_columns"),
        (f'{{"time":{T},"user":"a\\tb","ad":1}}', "bad_id"),
        (f'{{"time":{T},"user":"\\ud800","ad":1}}', "bad_id"),
        (f'{{"time":{T},"user":1.5,"ad":1}}', "bad_id"),
        (f'{{"time":{T},"user":true,"ad":1}}', "bad_id"),
        (f'{{"time":{T},"user":null,"ad":1}}', "missing_field"),
        ('{"time":Infinity,"user":1,"ad":1}', "bad_time"),
        ('{"time":1', "bad_json"),
        pytest.param('{"time":' + "9" * 5000 + "}", "too_large", id="long integer"),
        pytest.param('{"x":' + "[" * 100_000, "too_large", id="deep"),
    ],
)
def test_rejects(value, reason):
    assert parse(value) == reason


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (r'"27\" monitor"', '27" monitor'),
        (r'"a\",b\\"', 'a",b\\'),
        (r'"\"tea\""', '"tea"'),
        (r'"C:\dir\"', "C:\\dir\\"),
    ],
)
def test_sparks_escapes_are_read_unless_the_line_is_proper_csv(cell, text):
    assert parse(f"{T},\\N,c,{cell},a")[1:] == ("unknown", "c", text, "a")


def test_half_a_gbk_character_is_no_separator():
    line = f"{T}|東|u|a".encode("gbk")
    assert line.count(b"|") == 4
    assert parse(line, separator="|", click_fields="time,_,_,user,ad") == "bad_encoding"


@pytest.mark.parametrize("null", ["\\N", "NULL", "null", "None", "undefined", "NaN"])
def test_spellings_of_a_missing_value(null):
    assert parse(f"{T},p,c,{null},a") == parse({"time": T, "user": "u", "ad": null}) == "missing_field"
    assert parse(f"{T},{null},NA,u,a") == (T, "unknown", "NA", "u", "a")
    keyword = None if null in ("\\N", "NULL", "null") else null
    assert parse(f"7\t{T}\t{null}\t{null}\t1,{null}\t{null}", ORDERS) == ("7", T, keyword, None, ["1"], None)
    assert parse(f"{T},-,c,{null},a", nulls="-") == (T, "unknown", "c", null, "a")


def test_ids_that_pandas_wrote_as_floats():
    assert parse({"time": T, "user": 1001.0, "ad": 7, "city": float("nan")})[2:] == ("unknown", "1001", "7")
    assert parse({"time": T, "user": 1e17, "ad": 7}) == "bad_id"
    assert parse({"time": T, "user": 7, "bought": [3.0, -1.0]}, ORDERS)[3] == ["3"]


@pytest.mark.parametrize(
    "cell",
    ["[3, 12]", "['3', '12']", '["3",null,"12"]', "[ 3 12]", "{3,12}", "WrappedArray(3, 12)", "3\x0212"],
)
def test_lists_as_programs_write_them_into_a_cell(cell):
    assert parse(f"7\t{T}\t\t{cell}\t[]", ORDERS)[3:5] == (["3", "12"], None)


def test_the_limit_on_nesting_counts_depth_and_not_brackets():
    def click(extra):
        return parse(f'{{"time":{T},"user":1,"ad":2,"x":{extra}}}')

    row = (T, "unknown", "unknown", "1", "2")
    assert click("[" * 31 + "]" * 31) == click("[" + "[]," * 99 + "0]") == click(f'"{"[" * 99}"') == row
    assert click("[" * 32 + "]" * 32) == "too_large"


def test_a_chunk_accounts_for_every_record():
    values = [f"{T},p,c,u,a".encode(), b"soon,p,c,u,a", f"{T} p c v a".encode()]
    chunk = Layout(CLICKS, Settings()).parse("clicks", 3, [10, 11, 14], values, NOW)
    assert (list(chunk.accepted), [row[3] for row in chunk.rows]) == ([0, 2], ["u", "v"])
    [(index, reason, detail)] = chunk.rejects
    assert (index, reason) == (1, "bad_time")
    assert detail.startswith("time: 'soon'")


def test_mappings_and_separators():
    assert parse(f"u,a,x,{T}", click_fields="userid, ad,_,time") == (T, "unknown", "unknown", "u", "a")
    by_name = {"click_fields": "user=ip,ad=app,time=at"}
    assert parse(f'{{"ip":1,"app":2,"at":{T},"city":"c","user":9}}', **by_name) == (
        T,
        "unknown",
        "c",
        "1",
        "2",
    )
    assert parse(f"{T},p,c,u,a", **by_name) == "bad_columns"
    for given, separator in [("|", "|"), ("||", "||"), ("，", "，"), ("\\t", "\t"), ("\\x01", "\x01")]:
        assert parse(separator.join([str(T), "p,q", "c", "u", "a"]), separator=given)[1] == "p,q"
    assert parse("15 08 20 09h30 p c u a", time_format="%d %m %y %Hh%M") == (T, "p", "c", "u", "a")


@pytest.mark.parametrize("fields", [None, "user,ad,time", "user=ip,ad=app", "user=ad,ad=user,province=city"])
def test_what_feed_sends_is_read_whatever_the_settings(fields):
    value = '{"time":1597420799999,"province":"p","city":"c","user":"u","ad":"a"}'
    row = parse(value, click_fields=fields, separator="|", time_format="%y%m%d%H%M%S%f")
    assert row == (1597420799999, "p", "c", "u", "a")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"click_fields": "time,usr,ad"}, "ADFLOW_CLICK_FIELDS.*'usr' is not one of"),
        ({"click_fields": "time,user"}, "no column is given for ad"),
        ({"click_fields": "time,user,userid,ad"}, "user is given twice"),
        ({"click_fields": "time,user=ip,ad"}, "not both"),
        ({"time_format": "yyyy-MM-dd"}, "ADFLOW_TIME_FORMAT"),
        ({"time_format": "%Y %Y"}, "ADFLOW_TIME_FORMAT"),
        ({"time_format": "%Y %Q"}, "ADFLOW_TIME_FORMAT"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        Layout(CLICKS, Settings(**settings))


def test_an_optional_time_is_the_kafka_records_or_now():
    assert parse(f"k,-95,{T}", EVENTS, timestamp=T + 5) == ("k", -95, T)
    assert parse("k,-95.5", EVENTS, timestamp=T + 5) == ("k", -95.5, T + 5)
    assert parse("k", EVENTS) == ("k", None, NOW)
    assert parse("k", EVENTS, timestamp=NOW * 2) == "too_far_ahead"


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("-95,5", -95.5),
        ("−95", -95),
        ("1e3", 1000.0),
        ("9" * 30, 1e30),
        ("1,234", "ambiguous"),
        ("nan", None),
        ("1e999", "bad_number"),
        ("1_0", "bad_number"),
    ],
)
def test_numbers(cell, expected):
    assert parse(f"k\t{cell}", EVENTS) in (expected, ("k", expected, NOW))


@pytest.mark.parametrize(
    "value",
    [
        f"7_{T}_null_1,2_-1_30",
        f"7\x01{T}\x01\\N\x011,2\x01\x0130",
        f'7,{T},,"1, 2",null,30,a_b',
        f"7;{T};;1,2,-1;;30",
        f'{{"user":7,"time":{T},"keyword":null,"bought":[1,"2"],"paid":-1,"age":30}}',
    ],
)
def test_a_schemas_own_separators_and_missing_values(value):
    assert parse(value, ORDERS) == ("7", T, None, ["1", "2"], None, 30)


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("-95", -95),
        ("0,5", 0.5),
        ("-9.55E+01", -95.5),
        ("007", "007"),
        ("1" * 16, "1" * 16),
        ("12e3", "12e3"),
        ("1,234", "1,234"),
    ],
)
def test_a_value_is_a_number_only_where_that_loses_nothing(cell, value):
    row = ("k", value, "true")
    assert parse(f"k\t{cell}\ttrue", NOTES) == row
    assert parse(json.dumps({"key": "k", "value": value, "text": True}), NOTES) == row


def test_standard_json_keeps_its_optional_fields_under_a_mapping():
    assert parse(f'{{"key":1,"time":{T},"x":2}}', EVENTS, measurement_fields="time=at") == ("1", None, T)


def test_an_underscore_in_a_value_shifts_no_column():
    assert parse(f"7_{T}_hot_pot_1_2_30", ORDERS) == "ambiguous"


def test_the_loud_warning_has_an_example_and_the_setting():
    first = (b"u,a,\x1b[2J", "bad_time", "time: 'u' is not a time")
    assert mostly_rejected(CLICKS, "ad-clicks", 10, 5, first) is None
    warning = mostly_rejected(CLICKS, "ad-clicks", 10, 6, first)
    assert all(part in warning for part in ("6 of 10", "u,a,", "ADFLOW_CLICK_FIELDS"))
    assert warning.isprintable()
