"""No input raises, and the fast path gives what the definition gives."""

import json
import random
import unicodedata
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from unittest.mock import patch
from urllib.parse import quote_plus
from uuid import UUID

import orjson
import pytest

from adflow.errors import UserError
from adflow.formats.adviser import advice
from adflow.formats.files import read_file
from adflow.formats.further import FEED_MARK
from adflow.formats.record import SKIPPED
from adflow.formats.records import Layout
from adflow.formats.rejects import RejectError
from adflow.formats.values import split_lines
from adflow.jobs.clicks.click import CLICK
from adflow.settings import Settings
from tests.formats.samples import CLICKS, EVENTS, NOTES, NOW, ORDERS, T

CASES = [
    (CLICKS, {}),
    (CLICKS, {"input_timezone": "Australia/Lord_Howe"}),
    (CLICKS, {"click_fields": "user,_,ad,time"}),
    (CLICKS, {"click_fields": "user=ad,ad=city"}),
    (CLICKS, {"time_format": "%Y-%d-%m %H:%M:%S"}),
    (CLICKS, {"time_format": "%y%m%d%H%M"}),
    *((CLICKS, {"separator": separator}) for separator in (" ", ",", "||", "，", ":", '"', "\n")),
    (CLICKS, {"click_where": "city=a|北京,ad=a|"}),
    (CLICKS, {"nulls": "a,-1"}),
    (CLICK, {}),
    (CLICK, {"click_fields": "time,province,city,user,ad,id,ip,agent,publisher,cost,x_a"}),
    (CLICK, {"click_fields": "user=ad,ip=ip,cost=cost,agent=agent,x_a=city.a", "click_where": "city=a|北京"}),
    (CLICK, {"click_fields": "ip=ip,cost=cost,agent=agent", "nulls": "2,0.5,::1,192.0.2.1,a b"}),
    (EVENTS, {}),
    (NOTES, {}),
    (ORDERS, {}),
    (ORDERS, {"nulls": "02"}),
]
ODD_TEXT = [
    *' \t\r\n,;_"{}[]:+-/.\\\x00\x01\x1f\x85\xa0\u3000\u2028\ufeff\ufffd\ud800０²',
    *("", "  ", "null", "-1", "\\N", "1.2E+11", "x" * 256, "9" * 25, "007", "1,2", "09:30", "PM", "Z", "0"),
    *("20200815", "03/04/2020", "2020-02-30", "2020-08-15T24:00", "2020-08-15 09:30+08:75", str(NOW * 2)),
    *("None", "NaN", '\\"', "[1, 2]", '{"id":', "?ad=%ff", "\0\0\0\0\n", "8/13/2020", "20200815093000"),
]
ODD_JSON = [
    None,
    True,
    1,
    1.0,
    -1,
    -0.0,
    10**30,
    2**63,
    float("nan"),
    1e300,
    [],
    [1, None, "a"],
    [[1]],
    {},
    T,
]
TIME_STYLES = [
    lambda time: round(time.timestamp() * 1000),
    lambda time: int(time.timestamp()),
    lambda time: time.timestamp(),
    lambda time: int(time.timestamp() * 1e6),
    lambda time: int(time.timestamp() * 1e9),
    lambda time: time.isoformat(),
    lambda time: f"{time:%Y-%m-%d}",
    lambda time: f"{time:%Y-%m-%d %H:%M:%S}",
    lambda time: f"{time:%Y-%m-%dT%H:%M:%S.%f}123-0330",
    lambda time: f"{time.year}/{time.month}/{time.day} {time.hour}:{time:%M}",
]


def make_records(rng, layout, oddness):
    style = rng.choice(TIME_STYLES)
    separator = rng.choice(layout.parser.splitter.options)
    form = rng.choice(["plain", "plain", "quoted", "json"])
    is_mixed, is_fed = rng.random() < 0.5, layout.schema.further and rng.random() < 0.3
    good = {
        "id": lambda: rng.choice([rng.randrange(1000), "北京", "a"]),
        "text": lambda: rng.choice(["a", 7]),
        "value": lambda: rng.choice([-95, 1e-7, "007"]),
        "ids": lambda: rng.choice(["1", "1,02", "null", 7]),
        "number": lambda: rng.choice([-95, 0.5]),
        "amount": lambda: rng.choice([2, 2.0, 0.5, 1e-6, None, *["0.50"] * is_mixed]),
        "address": lambda: rng.choice(["192.0.2.1", "::1", "::FFFF:192.0.2.1", "2001:db8:0::1"]),
        "note": lambda: rng.choice(["a b", "a b", "b" * 999 + " c"]),
        "time": lambda: style(datetime.fromtimestamp(rng.uniform(1.58e9, 1.62e9), UTC)),
    }

    def cell(field):
        value = good[field.kind]()
        if rng.random() >= oddness:
            return value
        odd = rng.choice(ODD_TEXT)
        return rng.choice([odd, f"{value}{odd}", f"{odd}{value}", rng.choice(ODD_JSON)])

    def record():
        fields = layout.schema.fields + layout.schema.further
        if form != "json" and layout.parser.mapping.by_position and not layout.schema.further:
            fields = [fields[3], fields[1], fields[4], fields[0]]
        cells = {field.name: cell(field) for field in fields if rng.random() >= oddness / 2}
        if form == "json" or rng.random() < oddness / 2:
            text = json.dumps(cells | ({FEED_MARK: True} if is_fed else {}), ensure_ascii=rng.random() < 0.5)
        else:
            text = separator.join(f'"{c}"' if form == "quoted" else str(c) for c in cells.values())
        if rng.random() < oddness:
            at = rng.choice([0, len(text), rng.randint(0, len(text))])
            text = text[:at] + rng.choice(ODD_TEXT) + text[at + rng.randrange(2) :]
        return (
            rng.choice([None, rng.randbytes(9)])
            if rng.random() < oddness / 9
            else text.encode(errors="surrogatepass")
        )

    return [record() for _ in range(rng.choice([1, 5, 60]))]


def parse_counting(layout, values):
    """The chunk, and the records that the fast path left to the definition."""
    with patch.object(layout.parser, "parse", wraps=layout.parser.parse) as parse:
        chunk = layout.parse("topic", 0, range(len(values)), values, NOW)
    return chunk, [call.args[0] for call in parse.call_args_list]


def check_against_definition(layout, values, timestamps):
    """Gives the chunk, once it is known to equal what one record at a time gives."""
    rows, accepted, rejects, offsets = [], [], [], []
    for offset, (value, timestamp) in enumerate(zip(values, timestamps, strict=True)):
        for record in split_lines(value) if isinstance(value, bytes) else [value]:
            try:
                if (row := layout.parser.parse(record, NOW, timestamp)) is not SKIPPED:
                    rows.append(row)
                    accepted.append(len(offsets))
            except RejectError as error:
                rejects.append((len(offsets), error.reason, str(error)))
            offsets.append(offset)
    chunk = layout.parse("topic", 0, range(len(values)), values, NOW, timestamps)
    # Only the other lines show that a line has lost a cell.
    chunk_rejects = {index: (index, reason, detail) for index, reason, detail in chunk.rejects}
    for index in [index for index, _, detail in chunk.rejects if "and a gap" in detail]:
        del rows[accepted.index(index)]
        accepted.remove(index)
        rejects = sorted([*rejects, chunk_rejects[index]])
    assert (list(chunk.accepted), chunk.rejects, list(chunk.offsets)) == (accepted, rejects, offsets)
    assert chunk.skipped == len(list(chunk.values)) - len(rows) - len(rejects)
    # A frame has every further field that any of its records has.
    names = chunk.frame.columns[len(layout.schema.fields) :]
    assert set(names) >= {name for row in rows if isinstance(row[-1], dict) for name in row[-1]}
    if names:
        width = len(layout.schema.fields)
        rows = [(*row[:width], dict.fromkeys(names) | dict(*row[width:])) for row in rows]
    # As JSON, so that 1 is not 1.0, and nothing is unfit to store.
    assert orjson.dumps([chunk.rows, chunk.rejects]) == orjson.dumps([rows, rejects])
    flat = [[*row, *row[-1].values()] if isinstance(row[-1], dict) else row for row in rows]
    texts = "".join(value for row in flat for value in row if isinstance(value, str))
    assert "Cc" not in map(unicodedata.category, texts)
    assert all(map(str.isprintable, layout.warnings()))
    return chunk


@pytest.mark.parametrize(("schema", "settings"), CASES)
def test_the_fast_path_equals_the_definition(cutter, schema, settings):
    rng = random.Random(1)
    layout = Layout(schema, Settings(**settings))
    for _ in range(50):
        values = make_records(rng, layout, rng.choice([0, 0.02, 0.2]))
        check_against_definition(layout, values, [rng.choice([-1, T, T, T + 1, 5]) for _ in values])


DECODED = [
    *(Decimal(text) for text in ("7", "7.50", "NaN", "sNaN", "1e999999", "1597483800.25")),
    *(datetime.min, datetime.max.replace(tzinfo=UTC), datetime(2020, 8, 15), date(2020, 8, 15)),
    *(datetime.min.time(), timedelta(1), UUID(int=7), b"7", b"\xff", (1, 2), {1: b"\xff"}),
]
NESTED = {"click_fields": "time=date+clock,user=context.user.id,ad=items.0.url?ad,city=geo.city"}
WRAPPED = {"click_unwrap": "log.payload", "click_where": "op=c|1,log.payload.city=a|"}
LOGGED = {"click_format": "combined", "click_fields": "user=ip,ad=request?ad"}


def spoil(rng, value, oddness, odd_values):
    """A copy of a nested value in which some parts are dropped, replaced, or written another way."""
    if rng.random() < oddness:
        return rng.choice(odd_values)
    if isinstance(value, list):
        return [spoil(rng, item, oddness, odd_values) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {
        key: spoil(rng, item, oddness, odd_values) for key, item in value.items() if rng.random() >= oddness
    }
    if rng.random() < oddness:
        copy[rng.choice(["user.id", "context.user", "geo.city", "log.payload", "Op", "x"])] = rng.choice("a1")
    return json.dumps(copy, default=str) if rng.random() < oddness else copy


def make_event(rng, settings):
    user, ad, moment = rng.randrange(99), rng.choice(["7", "a b"]), datetime.fromtimestamp(T // 1000, UTC)
    flat = {"time": rng.choice([T, moment]), "city": rng.choice("aab"), "user": user, "ad": ad}
    status = rng.choice([200, 404])
    line = f'{user} - - [{moment:%d/%b/%Y:%X %z}] "GET /?ad={quote_plus(ad)} HTTP/1.1" {status} 5'
    if rng.random() < 0.1:
        return flat | rng.choice([{}, {"province": "p"}, {"context": {}, "items": [], "date": 1, "clock": 1}])
    if "click_unwrap" in settings:
        inside = rng.choice([flat, flat, f"{T},p,a,{user},{ad}"])
        return {
            "op": rng.choice(["c", 1, "d"]),
            "log": {"payload": line if "click_format" in settings else inside},
        }
    if "click_format" in settings:
        return line
    return {
        "event": {"name": rng.choice(["click", "view"])},
        "date": "2020-08-15",
        "clock": "09:30",
        "context": {"user": {"id": user}},
        "items": [{"url": f"/c?x=1&ad={quote_plus(ad)}"}],
        "geo": {"city": "a"},
    }


@pytest.mark.parametrize(
    "settings",
    [
        NESTED,
        NESTED | {"click_where": "event.name=click"},
        WRAPPED,
        {"click_unwrap": "log.payload"},
        LOGGED | {"click_where": "status=200"},
        LOGGED | {"click_unwrap": "log.payload", "click_where": "log.payload.status=200"},
    ],
)
def test_paths_envelopes_and_decoded_objects_equal_the_definition(cutter, settings):
    rng, layout = random.Random(3), Layout(CLICKS, Settings(**settings))
    accepted = rejected = skipped = 0

    def record(oddness, is_decoded):
        event = spoil(rng, make_event(rng, settings), oddness, ODD_TEXT + ODD_JSON + DECODED * is_decoded)
        if is_decoded and isinstance(event, dict):
            return event
        text = event if isinstance(event, str) else json.dumps(event, default=str)
        frame = b"\0\0\0\0\n" if rng.random() < oddness else b""
        return frame + text.encode(errors="surrogatepass")

    for _ in range(100):
        oddness, is_decoded = rng.choice([0, 0.01, 0.1]), rng.random() < 0.5
        records = [record(oddness, is_decoded) for _ in range(rng.choice([1, 5, 60]))]
        chunk = check_against_definition(layout, records, [T] * len(records))
        assert advice(CLICKS, records[:5], is_file=True).replace("\n", "").isprintable()
        accepted, rejected, skipped = (
            accepted + len(chunk.rows),
            rejected + len(chunk.rejects),
            skipped + chunk.skipped,
        )
    assert (accepted > 300, rejected > 20, skipped > 100) == (True, True, "click_where" in settings)


@pytest.mark.parametrize("settings", [NESTED | {"click_where": "event.name=click"}, WRAPPED, LOGGED])
def test_ordinary_nested_records_all_take_the_fast_path(cutter, settings):
    rng = random.Random(4)
    events = [make_event(rng, settings) for _ in range(300)]
    events = [event for event in events if "user" not in event]
    values = [(e if isinstance(e, str) else json.dumps(e, default=str)).encode() for e in events]
    assert parse_counting(Layout(CLICKS, Settings(**settings)), values)[1] == []


@pytest.mark.parametrize(
    "line",
    [
        f"{T},省,市,1,2",
        f"{T // 1000} 省 市 1 2",
        "2020/8/15 9:30\t省\t\t1\t2\r\n",
        '"2020-08-15T09:30:00Z","省","市","1","2"',
        f'{{"time":{T},"user":1,"ad":"2"}}',
        f'{{ "time" : {T}, "user" : 1, "ad" : "2", "size" : [ 1, 2 ] }}',
    ],
)
def test_a_bad_record_costs_only_itself_the_fast_path(cutter, line):
    values = [line.encode()] * 300
    values[7:12] = [None, b"\xff", b"{", b"soon,p,c,u,a", b"a\nb"]
    chunk, left = parse_counting(Layout(CLICKS, Settings()), values)
    assert (left, len(chunk.frame)) == ([*values[7:11], b"a", b"b"], 295)


def test_any_file_gives_chunks_or_a_message(tmp_path):
    rng, path, outcomes = random.Random(2), tmp_path / "fuzz", set()
    cases = [(schema, Settings(**settings)) for schema, settings in CASES]
    for _ in range(200):
        schema, settings = rng.choice(cases)
        lines = [value or b"" for value in make_records(rng, Layout(schema, settings), 0.2)]
        names = [field.name for field in rng.sample(schema.fields, rng.randint(1, len(schema.fields)))]
        if rng.random() < 0.5:
            lines.insert(rng.randrange(3), ",".join(names).encode())
        path.write_bytes(rng.choice([b"", b"", b"", b"\x1f\x8b"]) + b"\n".join(lines))
        encoding = rng.choice(["utf-8", "utf-8", "gbk", "utf-16"])
        try:
            for chunk in read_file(path, schema, settings, encoding=encoding, now_ms=NOW):
                assert (
                    len(chunk.rows) + len(chunk.rejects) + chunk.skipped
                    == len(chunk.values)
                    == len(chunk.offsets)
                )
                outcomes.add("chunks")
        except UserError:
            outcomes.add("message")
    assert outcomes == {"chunks", "message"}
