from datetime import UTC
from zoneinfo import ZoneInfo

import pytest

from adflow.formats.times import parse_time
from tests.formats.samples import NOW, T, parse, read

SHANGHAI = ZoneInfo("Asia/Shanghai")


@pytest.mark.parametrize(
    "text",
    [
        "1597483800",
        "1597483800000",
        "1597483800000999",
        "1597483800000999999",
        "202008151730",
        "20200815173000",
        "20200815173000000",
        "1597483800.0",
        "1597483800000.0",
        "2020-08-15T09:30:00Z",
        "2020-08-15T17:30:00+08:00",
        "2020-08-15 04:00:00-0530",
        "2020-08-15 09:30:00 UTC",
        "2020-08-15 17:30",
        "2020-8-15 17:30:0",
        "2020/08/15 17:30:00",
        "2020.08.15 17:30",
        "2020-08-15 17:30:00,000",
        "20200815T173000",
        "2020年8月15日 17时30分",
        "2020/8/15 下午5:30:00",
        "15.08.2020 17:30",
        "15/08/2020 17:30",
        "8/15/2020 5:30:00 PM",
        "15-Aug-2020 17:30",
        "August 15, 2020 5:30 pm",
        "Sat, 15 Aug 2020 09:30:00 GMT",
        "15/Aug/2020:17:30:00 +0800",
    ],
)
def test_spellings_of_one_moment(text):
    assert parse_time(text, SHANGHAI) == T
    assert parse(f"{text}\tp\tc\tu\ta", input_timezone="Asia/Shanghai")[0] == T


@pytest.mark.parametrize(
    ("text", "after_ms"),
    [
        ("2020-08-15", -34_200_000),
        ("20200815", -34_200_000),
        ("2020-08-14T24:00:00", -34_200_000),
        ("8/15/2020 12:00 AM", -34_200_000),
        ("8/15/2020 12:00 PM", 9_000_000),
        ("2020-08-15 09:30:00.9999", 999),
        ("1597483800.25", 250),
    ],
)
def test_midnight_noon_and_fractions(text, after_ms):
    assert parse_time(text, UTC) == T + after_ms


def test_a_local_time_that_occurs_twice_is_the_first():
    row = parse("2020-11-01 01:30:00,p,c,u,a", input_timezone="America/New_York", timezone="Asia/Shanghai")
    assert row[0] == parse_time("2020-11-01T01:30:00-04:00", UTC)


def test_the_pattern_is_tried_first_and_others_still_work():
    assert parse_time("2020-03-04", UTC, "%Y-%d-%m") == parse_time("2020-04-03", UTC)
    assert parse_time("20200815093000", UTC, "%Y%m%d%H%M%S") == T
    assert parse_time("1597420799999", UTC, "%Y%m%d%H%M%S") == 1597420799999


@pytest.mark.parametrize(
    ("pattern", "time"),
    [
        ("%d/%m/%Y %H:%M", "8/15/2020 09:30"),
        ("%d/%m/%Y %H:%M", "8/15/2020 9:30:00 AM"),
        ("%m/%d/%Y", "15/08/2020"),
        ("%Y-%d-%m", "2020-08-15"),
    ],
)
def test_a_time_with_day_and_month_against_the_pattern_is_rejected(pattern, time):
    layout, chunk = read([f"{time},p,c,u,a"], time_format=pattern)
    assert chunk.rejects[0][1] == "bad_time"
    assert "on wrong days" in layout.warnings()[0]


def test_any_other_time_that_misses_the_pattern_is_read_with_a_warning():
    layout, chunk = read(["2020-08-15 09:30,p,c,u,a"], time_format="%d/%m/%Y")
    assert chunk.rows[0][0] == T
    assert "'2020-08-15 09:30' does not fit ADFLOW_TIME_FORMAT" in layout.warnings()[0]


@pytest.mark.parametrize(
    ("time", "reason"),
    [
        ("03/04/2020", "ambiguous"),
        ("1.59748E+12", "ambiguous"),
        ("44058.39583", "ambiguous"),
        ('"1,597,483,800"', "bad_time"),
        ("2020-02-30", "bad_time"),
        ("2020-08-15 25:00", "bad_time"),
        ("15/08/20", "bad_time"),
        ("１５９７４８３８００", "bad_time"),
        ("1_597_483_800", "bad_time"),
        ("946684799", "too_old"),
        ("100000000000", "too_old"),
        ("0001-01-01 00:00+23:00", "too_old"),
        ("99999999999", "too_far_ahead"),
        (NOW + 3_600_001, "too_far_ahead"),
        ("9" * 19, "too_far_ahead"),
    ],
)
def test_unusable_times(time, reason):
    assert parse(f"{time},p,c,u,a") == reason


def test_the_ends_of_the_range_are_inside_it():
    assert parse("946684800,p,c,u,a")[0] == 946_684_800_000
    assert parse(f"{NOW + 3_600_000},p,c,u,a")[0] == NOW + 3_600_000
