"""A file gives the records, rejects and warnings that it gives when each record is read by itself."""

import json
import random
from datetime import UTC, datetime
from decimal import Decimal
from unittest.mock import patch

import polars as pl
import pyarrow
import pyarrow.parquet
import pytest

from adflow.formats import records
from adflow.formats.files import lines, read_file
from adflow.formats.record import RecordParser
from adflow.jobs.clicks.click import CLICK
from adflow.settings import Settings
from tests.formats.samples import NOW, T

CSV = [f"{T + at},省,市{at % 7},{at},a" for at in range(4000)]
JSON = [json.dumps({"time": T + at, "user": at, "ad": "省"}, ensure_ascii=False) for at in range(4000)]
HEADER = "time,province,city,user,ad"
ODD_LINES = {
    "nothing": [],
    "empty rows": ["", ",,,,", " "],
    "bad lines": ["x^garbage", f"{T},p", '{"time":', f"{T},p,c,null,a", f"{T * 2},p,c,u,a"],
    "bad bytes": [f"{T},p,c,\udcff,a"],
    "a quoted cell": [f'{T},"p, q",c,u,a'],
    "a quoted line break": [f'{T},p,c,u,a,"one\n{T},p,c,u,a\ntwo"'],
    "the header again": ["\ufeff" + HEADER, HEADER],
    "another header": ["time,user,city,province,ad"],
    "wide lines": [f"{T},p,Washington, DC,u,a", f"{T},p,c,u,a,more"],
    "a long line": [f"{T},p,c,u,a,{'x' * 100_000}"],
    "joined objects": [JSON[0] + JSON[1]],
    "a doubtful date": ["03/04/2020,p,c,u,a", "25/04/2020,p,c,u,a"],
}


def check_against_definition(path, caplog, encoding="utf-8", **settings):
    """Gives how many records took the fast path."""
    outcomes = []
    for first_block, min_records in (10**6, 10**6), (15_000, records.MIN_RECORDS):
        caplog.clear()
        with (
            patch.multiple(
                lines, _FIRST_BLOCK_CHARACTERS=first_block, BLOCK_CHARACTERS=max(first_block, 60_000)
            ),
            patch.object(records, "MIN_RECORDS", min_records),
            patch.object(RecordParser, "parse", autospec=True, side_effect=RecordParser.parse) as parse,
        ):
            chunks = list(read_file(path, CLICK, Settings(**settings), encoding=encoding, now_ms=NOW))
        outcomes.append(
            {
                "rows": pl.concat([chunk.frame for chunk in chunks], how="diagonal").rows(),
                "lines": [chunk.offsets[at] for chunk in chunks for at in chunk.accepted],
                "rejects": [(c.offsets[at], c.values[at], *why) for c in chunks for at, *why in c.rejects],
                "skipped": sum(chunk.skipped for chunk in chunks),
                "warnings": sorted(caplog.messages),
            }
        )
    assert outcomes[1] == outcomes[0]
    return sum(len(chunk.values) for chunk in chunks) - parse.call_count


@pytest.mark.parametrize("odd", ODD_LINES)
@pytest.mark.parametrize("usual", [CSV, [HEADER, *CSV], JSON], ids=["lines", "header", "json"])
def test_text_with_odd_lines(tmp_path, caplog, usual, odd):
    text = "\r\n".join([*usual[:2500], *ODD_LINES[odd], *usual[2500:]])
    (tmp_path / "clicks").write_bytes(text.encode(errors="surrogateescape"))
    assert check_against_definition(tmp_path / "clicks", caplog) > 1000


def test_doubtful_dates_take_the_fast_path_and_a_wide_line_is_found_among_padded_ones(tmp_path, caplog):
    rows = [f"{1 + at // 200:02}/04/2020 09:{at % 60:02},p,c,{at},a,," for at in range(4000)]
    rows[3000] = "20/04/2020 09:00,p,c,d,u,a,"
    (tmp_path / "clicks").write_text("\n".join(rows))
    assert check_against_definition(tmp_path / "clicks", caplog) > 3900
    assert ["line 3001 has 6 columns" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-8-sig"])
def test_other_encodings(tmp_path, caplog, encoding):
    (tmp_path / "clicks").write_text("\n".join(CSV), encoding)
    assert check_against_definition(tmp_path / "clicks", caplog, encoding.removesuffix("-sig")) > 3000


@pytest.mark.parametrize("costs", [("1.200", "2.5"), ("1.200", "2,5"), ("1.200", "3")])
def test_a_late_amount_shows_what_a_point_means(tmp_path, caplog, costs):
    rows = [f"{T};{at}.0;a;{costs[at == 3000] if at else 3}" for at in range(4000)]
    (tmp_path / "clicks").write_text("\n".join(["time;user;ad;cost", *rows]))
    check_against_definition(tmp_path / "clicks", caplog, click_fields="cost=cost")
    assert any("saved as a number" in message for message in caplog.messages)


@pytest.mark.parametrize(
    "settings",
    [
        {"click_fields": "city=geo.city,cost=price", "click_where": "kind=click"},
        {"click_fields": "time=local,user=whole,cost=exact,id=tags.0,ip=tags"},
        {"click_unwrap": "geo", "click_fields": "user=city,ad=city", "click_where": "geo.city=a"},
    ],
)
def test_parquet(tmp_path, caplog, settings):
    rng = random.Random(1)

    def column(usual, odd, kind=None):
        return pyarrow.array([rng.choice(odd if rng.random() < 0.02 else usual) for _ in range(3000)], kind)

    table = {
        "time": column([T], [None, 5], pyarrow.timestamp("ms", "Asia/Shanghai")),
        "local": column([datetime.fromtimestamp(T // 1000, UTC).replace(tzinfo=None)], [None]),
        "user": column(["1", "用户"], [None, " 1", "null", "a\n"]),
        "ad": column([1, 2], [None, 2**64 - 1], pyarrow.uint64()),
        "kind": column(["click", "view"], [None]).dictionary_encode(),
        "geo": column([{"city": city, "time": T} for city in "ab"], [None, {"city": None}]),
        "price": column([0.4, 2.0], [None, float("nan"), -1.0], pyarrow.float32()),
        "whole": column([7.0], [None, 0.5]),
        "exact": column([Decimal("1.200")], [None]),
        "tags": column([["192.0.2.1"]], [None, []]),
    }
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "clicks")
    assert check_against_definition(tmp_path / "clicks", caplog, **settings) > 2000 or "ip=tags" in str(
        settings
    )
