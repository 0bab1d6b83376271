"""Frames hold what the rows of the same records do."""

import json
import random
import subprocess
import sys
from types import SimpleNamespace

import polars as pl
import pytest

from adflow.engine.job import Source
from adflow.formats import frames, shapes
from adflow.formats.frames import FrameLayout, frame_of
from adflow.formats.records import Layout
from adflow.jobs.clicks.click import CLICK
from adflow.runtime.context import WorkerStatus
from adflow.runtime.inputs import Fetched, SourceDecoder
from adflow.settings import Settings
from tests.formats.samples import NOW, T
from tests.formats.test_fuzz import (
    CASES,
    DECODED,
    LOGGED,
    NESTED,
    ODD_JSON,
    ODD_TEXT,
    WRAPPED,
    make_event,
    make_records,
    spoil,
)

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


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(frames, "MIN_RECORDS", 1)
    monkeypatch.setattr(shapes, "_MIN_LINES_OF_SHAPE", 0)


def check_equal(chunk, rows):
    assert (chunk.rejects, chunk.skipped) == (rows.rejects, rows.skipped)
    for name in "offsets", "values", "accepted", "lines":
        assert list(getattr(chunk, name)) == list(getattr(rows, name))
    found, expected = frame_of(CLICK, chunk), frame_of(CLICK, rows)
    assert (found.schema, found.rows()) == (expected.schema, expected.rows())


def check_against_rows(settings, first, runs):
    """Read `first` and then each run, as rows and in frames. Gives the chunks that have frames."""
    layouts, chunks = [kind(CLICK, Settings(**settings)) for kind in (Layout, FrameLayout)], []
    for records in [first, *runs]:
        values = None if dict in map(type, records) else records
        offsets = range(5, 5 + len(records))
        rows, chunk = [each.parse_objects("t", 0, offsets, records, NOW, None, values) for each in layouts]
        check_equal(chunk, rows)
        chunks += [chunk] * (chunk.frame is not None)
    return chunks


def test_a_frame_has_each_further_field_that_any_record_was_read_with():
    fed = b'{"time":1600000000001,"province":"p","city":"c","user":"v","ad":"b","x_a":"1","adflow_feed":true}'
    layout = Layout(CLICK, Settings(click_fields="time,province,city,user,ad,cost"))
    chunk = layout.parse("clicks", 0, range(3), [b"1600000000,,c,u,a,0.50", b"bad", fed], NOW)
    frame = frame_of(CLICK, chunk)
    assert frame.columns == ["time", "province", "city", "user", "ad", "cost", "x_a"]
    assert frame.dtypes == [pl.Int64, *[pl.String] * 6]
    assert frame.rows() == [
        (1600000000000, "unknown", "c", "u", "a", "0.5", None),
        (1600000000001, "p", "c", "v", "b", None, "1"),
    ]


@pytest.mark.parametrize("settings", [settings for schema, settings in CASES if schema.prefix == "click"])
def test_frames_equal_rows_in_any_layout(any_size, settings):
    layout = Layout(CLICK, Settings(**settings))
    for seed in range(4):
        # The seed decides the format, so that each run is like the first records.
        first, *runs = [make_records(random.Random(seed), layout, oddness) for oddness in (0, 0.02, 0.1, 0.3)]
        check_against_rows(settings, first * (1 + 600 // len(first)), [run + first for run in runs])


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
def test_each_odd_cell_is_read_as_in_a_row(any_size, separator, more):
    rng = random.Random(1)

    def line(**odd):
        return separator.join(map(str, (click(rng) | odd).values())).encode(errors="surrogatepass")

    settings = EVERY_FIELD | more | ({"separator": "|"} if separator == "|" else {})
    run = [line(**{name: cell}) for name in click(rng) for cell in ODD_CELLS]
    [chunk] = check_against_rows(settings, [line() for _ in range(600)], [run])
    assert len(chunk.odd) < len(run) * 0.6 and len(chunk.rejects) > 100


@pytest.mark.parametrize(
    "fields", ["id=id,ip=ip,agent=agent,publisher=publisher,cost=cost", "user=id,id=user.id,ip=ip.0"]
)
@pytest.mark.parametrize("where", ["", "city=a|1|"])
def test_each_odd_json_value_is_read_as_in_a_row(any_size, fields, where):
    rng = random.Random(2)

    def line(name=None, text=""):
        return json.dumps(click(rng) | ({name: "@"} if name else {})).replace('"@"', text).encode()

    odd = ODD_JSON_TEXT + [json.dumps(cell) for cell in ODD_CELLS if '"' not in cell]
    # Each odd value comes by itself, to be the common shape, and then among all others.
    runs = [[line(name, text)] * 2 for name in ("time", "user", "ip", "cost") for text in ODD_JSON_TEXT]
    runs += [[line(name, text) for name in click(rng) for text in odd]]
    chunks = check_against_rows(
        {"click_fields": fields, "click_where": where}, [line() for _ in range(600)], runs
    )
    assert len(chunks[-1].odd) < len(runs[-1]) * 0.6


@pytest.mark.parametrize(
    "settings",
    [
        NESTED | {"click_where": "event.name=click"},
        NESTED,
        WRAPPED,
        {"click_unwrap": "log.payload"},
        LOGGED | {"click_where": "status=200"},
        LOGGED | {"click_unwrap": "log.payload"},
    ],
)
@pytest.mark.parametrize("is_decoded", [False, True])
def test_paths_envelopes_and_decoded_objects_are_read_as_in_rows(any_size, settings, is_decoded):
    rng = random.Random(3)

    def record(oddness):
        event = spoil(rng, make_event(rng, settings), oddness, ODD_TEXT + ODD_JSON + DECODED * is_decoded)
        if is_decoded and isinstance(event, dict):
            return event
        return (event if isinstance(event, str) else json.dumps(event, default=str)).encode(
            errors="surrogatepass"
        )

    runs = [[record(oddness) for _ in range(200)] for oddness in (0, 0.01, 0.1, 0.3)]
    runs += [[record(0.1)] * 2 for _ in range(50)]
    assert len(check_against_rows(settings, [record(0) for _ in range(2000)], runs)) > 4


@pytest.mark.parametrize(
    "line",
    [
        f"{T},省,市,1,2",
        f"{T // 1000} 省 市 1 2",
        "2020/8/15 9:30\t省\t\t1\t2\r\n",
        '"2020-08-15T09:30:00Z","省","市, 区","1","2"',
        f'{{"time":{T},"user":1,"ad":"2"}}',
        f'{{"time": {T}, "user": "\\u5317", "ad": "2", "page": {{"tags": ["a"], "size": [1, 2]}}}}',
    ],
)
def test_a_bad_record_costs_only_itself_the_fast_path(line):
    values = [line.encode()] * 2000
    values[7:11] = [None, b"\xff", b"{", line.encode() + b"\nbad"]
    [chunk] = check_against_rows({}, values[20:], [values])
    assert (chunk.odd, chunk.rows, len(chunk.frame)) == ([7, 8, 9, 11], [], 1997)


def test_a_few_values_of_many_lines_become_a_frame():
    value = b"\n".join(b"%d,p,c,%d,a" % (T, user) for user in range(500))
    [chunk] = check_against_rows({}, [value], [[value, None, value, value + b"\nbad"]])
    assert (chunk.odd, len(chunk.frame)) == ([500, 1501], 1500)


def test_frames_give_the_warnings_of_rows(monkeypatch):
    monkeypatch.setattr("adflow.formats.records._ONE_IN", 5)
    fields = {"click_fields": "ip=ip,cost=price"}
    event = {"time": T, "user": 1, "ad": 2, "ip": "192.0.2.1", "meta": {"type": "click"}}
    later = event | {"ip": "a host", "meta": {"type": "impression"}}
    layouts = [kind(CLICK, Settings(**fields)) for kind in (Layout, FrameLayout)]
    for layout in layouts:
        for record, count in (event, 200), (later, 2000):
            layout.parse("t", 0, range(count), [json.dumps(record).encode()] * count, NOW)
    assert layouts[0].warnings() == layouts[1].warnings() and len(layouts[0].warnings()) == 4


def test_help_imports_no_polars():
    code = "import sys; from adflow.cli.main import main\n"
    code += "main(['--help'], standalone_mode=False); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "adflow.cli.main" in imported and "polars" not in imported.split()


def test_a_worker_reads_only_its_first_records_as_rows():
    source = Source("clicks", CLICK, in_frames=True)
    decoder, fetched = SourceDecoder("clicks", source, Settings(), WorkerStatus()), Fetched(source)
    offsets = [*range(3000), *range(3001, 9000)]
    fetched.extend([SimpleNamespace(offset=at, value=b"%d,p,c,%d,a" % (T, at), headers=[]) for at in offsets])
    first, second = decoder.decode(0, 0, fetched, NOW)
    assert (len(first.rows), second.rows, [*first.offsets, *second.offsets]) == (2048, [], offsets)
    assert frame_of(CLICK, second)["user"].cast(int).to_list() == offsets[2048:]
