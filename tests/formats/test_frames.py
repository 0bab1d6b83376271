"""Frames hold what one record at a time gives."""

import json
import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import polars as pl
import pytest

from adflow.formats.records import Layout
from adflow.jobs.clicks.click import CLICK
from adflow.settings import Settings
from tests.formats.samples import NOW, T
from tests.formats.test_fuzz import LOGGED, ODD_TEXT, check_against_definition, parse_counting

EVERY_FIELD = {"click_fields": "time,province,city,user,ad,id,ip,agent,publisher,cost"}
ODD_CELLS = [
    *ODD_TEXT,
    *(
        "x^a",
        "1.200",
        "1,5",
        "0.50",
        "00.5",
        "1e3",
        "1E+11",
        "a+11",
        "a+b",
        "0.0.0.0",
        "1.2.3.04",
        "1.2.3.4:80",
    ),
    *("-", "#N/A", "a%20b", "a+b c", "é" * 200, "a b" * 400, "😀", "true", '""', '"a,b"', '"a""b"', ' "a"'),
    *(f"+{T}", f"0{T}", f"{T}.0", f" {T}", "+999999999999", "999999999999", str(NOW + 3_600_001), "a\u200b"),
]
ODD_JSON_TEXT = [
    *(
        "true",
        "null",
        "1.0",
        "1.5",
        "-0",
        "-0.0",
        "1e2",
        "01",
        "1.",
        "1e999",
        "9" * 19,
        "9" * 20,
        "-" + "9" * 19,
    ),
    *(
        "0.1234567",
        "1.205",
        "NaN",
        "[]",
        "[1]",
        '["1.2.3.4"]',
        "{}",
        '"\\ud800"',
        '"\\ud83d\\ude00"',
        '"\\u0000"',
    ),
    *(
        '"\\u5317"',
        '"a\\/b"',
        '"a\\\\"',
        '"a\\"b"',
        '"\\x"',
        '"a\tb"',
        '"{\\"id\\":1}"',
        '"a","user":"b"',
        str(T // 1000),
    ),
]


def check_runs(settings, runs):
    """Read each run as the definition does. Gives the last chunk, and how many records the fast path left."""
    layout = Layout(CLICK, Settings(**settings))
    for run in runs:
        check_against_definition(layout, run, [-1] * len(run))
    chunk, left = parse_counting(layout, runs[-1])
    return chunk, len(left)


def test_a_frame_has_each_further_field_that_any_record_was_read_with():
    fed = b'{"time":1600000000001,"province":"p","city":"c","user":"v","ad":"b","x_a":"1","adflow_feed":true}'
    layout = Layout(CLICK, Settings(click_fields="time,province,city,user,ad,cost"))
    chunk = layout.parse("clicks", 0, range(3), [b"1600000000,,c,u,a,0.50", b"bad", fed], NOW)
    frame = chunk.frame
    assert frame.columns == ["time", "province", "city", "user", "ad", "cost", "x_a"]
    assert frame.dtypes == [pl.Int64, *[pl.String] * 6]
    assert frame.rows() == [
        (1600000000000, "unknown", "c", "u", "a", "0.5", None),
        (1600000000001, "p", "c", "v", "b", None, "1"),
    ]


def click(rng):
    return {
        "time": T + rng.randrange(1000),
        "province": "省",
        "city": rng.choice(["市", "a"]),
        "user": rng.randrange(10**6),
        "ad": f"ad{rng.randrange(9)}",
        "id": f"c{rng.random()}",
        "ip": f"192.0.2.{rng.randrange(256)}",
        "agent": "Mozilla/5.0",
        "publisher": "p",
        "cost": rng.choice([0.5, 2, 0.125]),
    }


@pytest.mark.parametrize("separator", ",;\t \x01|")
@pytest.mark.parametrize("more", [{}, {"click_where": "city=a|"}, {"nulls": "p,2,192.0.2.1"}])
def test_each_odd_cell_is_read_as_by_itself(cutter, separator, more):
    rng = random.Random(1)

    def line(**odd):
        return separator.join(map(str, (click(rng) | odd).values())).encode(errors="surrogatepass")

    settings = EVERY_FIELD | more | ({"separator": "|"} if separator == "|" else {})
    run = [line(**{name: cell}) for name in click(rng) for cell in ODD_CELLS]
    chunk, left = check_runs(settings, [[line() for _ in range(200)], run])
    assert left < len(run) * 0.6 and len(chunk.rejects) > 100


@pytest.mark.parametrize(
    "fields", ["id=id,ip=ip,agent=agent,publisher=publisher,cost=cost", "user=id,id=user.id,ip=ip.0"]
)
@pytest.mark.parametrize("where", ["", "city=a|1|"])
def test_each_odd_json_value_is_read_as_by_itself(cutter, fields, where):
    rng = random.Random(2)

    def line(name=None, text=""):
        return json.dumps(click(rng) | ({name: "@"} if name else {})).replace('"@"', text).encode()

    odd = ODD_JSON_TEXT + [json.dumps(cell) for cell in ODD_CELLS if '"' not in cell]
    # Each odd value comes by itself, to be the common shape, and then among all others.
    runs = [[line(name, text)] * 2 for name in ("time", "user", "ip", "cost") for text in ODD_JSON_TEXT]
    runs += [[line(name, text) for name in click(rng) for text in odd]]
    _, left = check_runs({"click_fields": fields, "click_where": where}, runs)
    assert left < len(runs[-1]) * 0.6


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Australia/Lord_Howe"])
@pytest.mark.parametrize(
    ("spelling", "settings"),
    [
        ("%Y-%m-%dT%H:%M:%S.%fZ", {}),
        ("%Y-%m-%d %H:%M", {}),
        ("%d/%b/%Y:%H:%M:%S +0800", {}),
        ("%b %d, %Y %I:%M:%S %p", {}),
        ("%Y%m%d%H%M%S", {}),
        ("%d/%m/%Y %H:%M:%S", {"time_format": "%d/%m/%Y %H:%M:%S"}),
        ("%s", {}),
        ("%s.25", {}),
        ("%s000.0", {}),
        ("%s000", {"click_fields": "time:local,user,ad"}),
    ],
)
def test_times_take_the_fast_path_also_where_the_clocks_change(zone, spelling, settings):
    starts = [datetime(2020, *day) for day in ((3, 8), (4, 5), (10, 4), (11, 1))]
    moments = [start + timedelta(seconds=61 * step) for start in starts for step in range(200)]
    values = [f"{moment:{spelling}}\tu\ta".encode() for moment in moments]
    layout = Layout(CLICK, Settings(**{"click_fields": "time,user,ad"} | settings, input_timezone=zone))
    assert len(check_against_definition(layout, values, [-1] * len(values)).frame) == 800
    with patch.object(layout.parser.cells, "read", wraps=layout.parser.cells.read) as read:
        layout.parse("topic", 0, range(800), values, NOW)
    assert read.call_count < 200


@pytest.mark.parametrize("pattern", ["%H:%M:%S,%d.%m.%Y", "%H:%M:%S.%Y%m%d", "%H:%M%d%m%Y"])
def test_a_date_right_after_the_clock_is_no_part_of_it(pattern):
    # The earliest and the latest minute are on one day, and a record between them is on the next.
    seconds = [1597482000 + 60 * (at % 60) + 86400 * (at == 30) for at in range(200)]
    values = [f"{datetime.fromtimestamp(each, UTC):{pattern}}\tu\ta".encode() for each in seconds]
    layout = Layout(CLICK, Settings(click_fields="time,user,ad", time_format=pattern, input_timezone="UTC"))
    chunk = layout.parse("topic", 0, range(200), values, NOW)
    assert chunk.frame["time"].to_list() == [each * 1000 for each in seconds]


@pytest.mark.parametrize(
    "settings",
    [
        {"click_fields": "user=ip,ad=request?ad,ip=ip,agent=agent,id=referrer,x_a=host,x_b=peer,x_c=path"},
        {"click_fields": "user=method,ad=referrer?ad", "click_where": "status=200,path=/c"},
    ],
)
def test_each_odd_log_line_is_read_as_by_itself(cutter, settings):
    usual = {
        "start": "10.0.0.6 - -",
        "time": "15/Aug/2020:17:30:00 +0800",
        "request": "GET /c?ad=7 HTTP/1.1",
        "figures": "200 5",
        "quoted": ' "https://example.com/?ad=6" "Mozilla/5.0 (X11)"',
        "rest": "",
    }
    requests = ["-", "GET /c", "HEAD /c?ad=7 HTTP/1.1", "POST /c?e=view&ad=7", "GET /c?ad=7&Type=click"]
    odd = {
        "start": ["::1 - jo", "1.2.3.4:80 - -", "a.example:443 10.0.0.6 - -", "10.0.0.6 - Jo Doe", "9 - -"],
        "time": ["-", "15/Aug/2020:17:30:00 ", "1597483800", "15/Aug"],
        "request": [*requests, "GET /c?ad=\\x22", 'GET /c?ad=\\"', "GET /c?ad=7\\\\", "get /c?ad=7"],
        "figures": ["404 -", "20 5"],
        "quoted": ["", ' "-" "-"', ' "" ""', ' "/?ad=6"', ' "/?ad=6" "a \\"b\\""'],
        "rest": [" ", ' "-"', ' "192.0.2.1, 10.0.0.5"', " 192.0.2.1", " 0.003", " rt=1 xff=2001:db8::1", "x"],
    }
    lines = [usual | {part: text} for part in odd for text in odd[part]] + [usual] * 30
    run = ['{start} [{time}] "{request}" {figures}{quoted}{rest}'.format(**each).encode() for each in lines]
    chunk, left = check_runs(LOGGED | settings, [run])
    assert left <= len(chunk.rejects) + 2 and len(chunk.frame) > 40


@pytest.mark.parametrize("name", ["ad", "ad[0]", "a&b"])
def test_each_odd_url_is_read_as_by_itself(cutter, name):
    rng = random.Random(5)
    starts = ["", "/c?", "GET /c?", "?", " ", "/c", "/a=b?", "/c#x?", "/c&?"]
    pairs = [
        f"{name}=7",
        f"{name}=",
        f"{name}=a+%37",
        "%61d=8",
        "bad=5",
        "ad",
        "u=/d?ad=6",
        "e=view",
        "b=a b",
    ]
    ends = ["", "", " HTTP/1.1", "#ad=9", "#?ad=9", " ", "\x1f", "&"]
    urls = [rng.choice(starts) + "&".join(rng.sample(pairs, 2)) + rng.choice(ends) for _ in range(1500)]
    run = [json.dumps({"time": T, "user": "u", "ad": "a", "url": url}).encode() for url in urls]
    chunk, _ = check_runs({"click_fields": f"id=url?{name}"}, [run])
    assert len(chunk.frame) > 1000 and ("7" in chunk.frame["id"]) == (name != "a&b")


@pytest.mark.parametrize("fields", ["", "time=date+time"])
def test_each_odd_date_and_time_is_read_as_by_itself(cutter, fields):
    dates = ["2020-08-15", "Aug 15, 2020", " 2020-08-15", "", "null", "2020年8月15日"]
    clocks = [
        "09:30",
        "9:30:05 PM",
        "09:30:05.250",
        " 09:30",
        "09:30Z",
        "",
        "25:00",
        str(T),
        "2020-08-15 09:30",
    ]

    def run(times):
        records = [{"date": date, "time": time, "user": "u", "ad": "a"} for date in dates for time in times]
        return [json.dumps(record).encode() for record in records]

    chunk, _ = check_runs({"click_fields": fields}, [run([T]), run(clocks[-2:]), run(clocks)])
    assert T in chunk.frame["time"]


def test_a_few_values_of_many_lines_take_the_fast_path():
    value = b"\n".join(b"%d,p,c,%d,a" % (T, user) for user in range(500))
    chunk, left = check_runs({}, [[value, None, value, value + b"\nbad"]])
    assert (left, len(chunk.frame)) == (2, 1500)


def test_records_after_the_first_ones_give_warnings_too(monkeypatch):
    monkeypatch.setattr("adflow.formats.adviser._ONE_IN", 5)
    event = {"time": T, "user": 1, "ad": 2, "ip": "192.0.2.1", "meta": {"type": "click"}}
    later = event | {"ip": "a host", "meta": {"type": "impression"}}
    layout = Layout(CLICK, Settings(click_fields="ip=ip,cost=price"))
    for record, count in (event, 200), (later, 2000):
        layout.parse("t", 0, range(count), [json.dumps(record).encode()] * count, NOW)
    expected = ["no record has 'price'", "no record has a province", "'impression'", "no IP address"]
    assert all(words in warning for words, warning in zip(expected, layout.warnings(), strict=True))


def test_help_imports_no_polars():
    code = "import sys; from adflow.cli.main import main\n"
    code += "main(['--help'], standalone_mode=False); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "adflow.cli.main" in imported and "polars" not in imported.split()
