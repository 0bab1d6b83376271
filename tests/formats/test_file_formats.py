"""Every format of file gives the same rows, within limits, and a damaged one gives a message."""

import gzip
import io
import pickle
import random
import sqlite3
import sys
import tarfile
import zlib
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow
import pyarrow.orc
import pytest

from adflow.errors import UserError
from adflow.formats.files import lines, opening, read_areas, read_ban_list, read_file
from adflow.jobs.clicks.click import CLICK
from adflow.settings import Settings
from tests.formats.samples import CLICKS, NOW, T
from tests.formats.saving import (
    FORMATS,
    as_avro,
    as_csv,
    as_json,
    as_parquet,
    as_workbook,
    as_zip,
    clicks,
    read,
    save,
    zstd,
)

pytestmark = pytest.mark.usefixtures("adflow")

RECORDS, ROWS = clicks(5)
MOMENT = datetime.fromtimestamp(T // 1000, UTC)
NOWHERE = (T, "unknown", "unknown")


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_the_same_rows_from_a_file_and_a_pipe(monkeypatch, caplog, name):
    records, rows = clicks(1200)
    content = FORMATS[name](records)
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", 10_000)
    progress = []
    chunks = list(read_file(save(content), CLICKS, Settings(), now_ms=NOW, on_progress=progress.append))
    assert [row for chunk in chunks for row in chunk.rows] == rows
    assert (sum(len(chunk.values) for chunk in chunks), progress[-1]) == (1200, 1)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert read("-") == (rows, [])
    assert not caplog.text


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_file_gives_rows_or_a_message(name):
    rng, whole, messages = random.Random(name), FORMATS[name](RECORDS), 0
    for _ in range(40):
        content = bytearray(whole)
        for _ in range(rng.choice([1, 1, 4])):
            at = rng.randrange(len(content))
            content[at : at + rng.choice([0, 1, 1, 9])] = rng.choice([b"", b"\xff" * 9, rng.randbytes(1)])
        try:
            _, rejects = read(save(bytes(content[: rng.choice([None, None, at])])))
            messages += bool(rejects)
        except UserError:
            messages += 1
    assert messages


@pytest.mark.parametrize("name", [name for name in FORMATS if "lines" not in name and "utf-16 b" not in name])
def test_an_unfinished_file_is_never_taken_as_whole(name):
    content = FORMATS[name](RECORDS)
    for end in (len(content) - 1, len(content) - 12):
        try:
            assert read(save(content[:end]))[1]
        except UserError as error:
            assert "input" in str(error)


@pytest.mark.parametrize("name", ["json array", "joined objects", "avro deflate", "parquet", "gzip"])
def test_rows_come_long_before_the_file_is_read(monkeypatch, name):
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", 50_000)
    rng, progress = random.Random(1), []
    path = save(FORMATS[name]([RECORDS[1] | {"city": rng.randbytes(120).hex()} for _ in range(10_000)]))
    first = next(read_file(path, CLICKS, Settings(), now_ms=NOW, on_progress=progress.append))
    assert 0 < len(first.rows) < 1000
    assert progress[-1] < 0.5


def test_parquet_types():
    table = pyarrow.table(
        {
            "context": pyarrow.array(
                [{"at": T * 10**6 + 7, "ids": [Decimal(42)]}],
                pyarrow.struct(
                    {"at": pyarrow.timestamp("ns", "Asia/Tokyo"), "ids": pyarrow.list_(pyarrow.decimal128(9))}
                ),
            ),
            "tags": pyarrow.array([[("ad", b"x")]], pyarrow.map_(pyarrow.string(), pyarrow.binary())),
        }
    )
    fields = "time=context.at,user=context.ids.0,ad=tags.ad"
    assert read(save(as_parquet(table)), click_fields=fields) == ([(*NOWHERE, "42", "x")], [])


def test_only_a_time_without_a_zone_is_in_the_input_zone():
    record = {"time": MOMENT.replace(tzinfo=None), "user": 1, "ad": 2}
    assert read(save(as_parquet([record])), input_timezone="Asia/Shanghai")[0][0][0] == T - 8 * 3_600_000
    assert read(save(FORMATS["parquet from Spark"](RECORDS)), input_timezone="Asia/Shanghai") == (ROWS, [])


def test_a_workbooks_cells():
    rows = [
        ["Date", "Time", "User", "Note", "Ad"],
        [date(2020, 8, 15), MOMENT.time(), 1001.0, "two\nlines\tand a tab", 7],
        [date(2020, 8, 15), MOMENT.time(), 1.2345678901234567e18, None, 7],
    ]
    assert read(save(as_workbook(Sheet=rows))) == ([(*NOWHERE, "1001", "7")], [(3, "ambiguous")])


def test_a_workbooks_sheets(caplog):
    may, june = ([["time", "user", "ad"], [MOMENT, user, 7]] for user in "ab")
    path = save(as_workbook(Summary=[["ad", "clicks"], [7, 2]], May=may, Empty=[], June=june))
    assert read(path) == ([(*NOWHERE, "a", "7"), (*NOWHERE, "b", "7")], [])
    assert "reading the sheets 'May', 'June'; not 'Summary'" in caplog.text


def test_small_files_take_the_same_formats():
    assert read_areas(save(as_workbook(Areas=[["Hong Kong", "South"]]))) == {"Hong Kong": "South"}
    assert list(read_ban_list(save(as_parquet([{"n": 1, "user_id": 42}])))) == ["42"]


def test_a_broken_object_costs_only_itself():
    objects = [as_json(record, indent=1) for record in RECORDS]
    objects[1] = objects[1][:50]
    for content in (b"\n".join(objects), b"[" + b",\n".join(objects) + b"]"):
        assert read(save(content)) == (ROWS[:1] + ROWS[2:], [(8, "bad_json")])


def test_a_broken_first_object_among_joined_ones():
    objects = list(map(as_json, RECORDS))
    assert read(save(objects[0][:50] + b"".join(objects[1:]))) == (ROWS[1:], [(1, "bad_json")])


def test_a_bomb_is_refused_before_any_of_it_is_parsed(monkeypatch):
    monkeypatch.setattr(opening, "_FREE_BYTES", 8 * opening.MIB)
    with pytest.raises(UserError, match="times its size"):
        next(read_file(save(zstd(f"{T},p,c,u,a\n".encode() * 500_000)), CLICKS, Settings(), now_ms=NOW))


def write(folder, parts):
    for name, content in parts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.mark.parametrize(
    "part",
    [
        as_parquet([{"time": MOMENT, "user": "u"}]),
        gzip.compress(as_json({"time": T, "user": "u"})),
        f"user,time\nu,{T}\n",
        f"{T}\x01u\n",
    ],
    ids=["parquet", "json", "csv", "hive text"],
)
@pytest.mark.parametrize("is_zipped", [False, True])
def test_folders_give_their_values_to_the_records(tmp_path, part, is_zipped, caplog):
    parts = {
        "_SUCCESS": "",
        "kind=click/province=New%20York/city=__HIVE_DEFAULT_PARTITION__/ad=007/part-0": part,
        "kind=click/province=Ohio/city=Akron/ad=8/.part-0.crc": "crc\x00",
        "kind=click/province=Ohio/city=Akron/ad=8/part-0": "",
        "kind=click/province=Ohio/city=Akron/ad=8/part-1": part,
        "kind=view/province=Ohio/city=Akron/ad=9/part-0": part,
    }
    path = save(as_zip(parts)) if is_zipped else write(tmp_path / "out", parts)
    rows = [(T, "New York", "unknown", "u", "007"), (T, "Ohio", "Akron", "u", "8")]
    assert read(path, click_where="kind=click") == (rows, [])


def test_a_records_own_value_wins_over_its_folders(tmp_path):
    parts = {"city=x/a": f"{T},p,c,u,a", "city=x/b": as_csv(RECORDS), "city=x/c": as_json(RECORDS)}
    assert read(write(tmp_path, parts)) == ([(T, "p", "c", "u", "a"), *ROWS, *ROWS], [])


@pytest.mark.parametrize(
    "costs", [{"a": "$1", "b": "€1"}, {"currency=EUR/a": "1", "currency=USD/a": "1"}], ids=["sign", "folder"]
)
def test_the_parts_of_a_folder_have_one_currency(tmp_path, costs):
    parts = {name: f"time,user,ad,cost\n{T},u,7,{cost}\n" for name, cost in costs.items()}
    rows, rejects = read(write(tmp_path, parts), CLICK, click_fields="cost=cost")
    assert (len(rows), rejects) == (1, [(2, "ambiguous")])


def test_unfinished_parts_are_left_out_aloud(tmp_path, caplog):
    assert read(write(tmp_path, {"a": as_csv(RECORDS), "_temporary/0/b": as_csv(RECORDS)})) == (ROWS, [])
    assert "'_temporary' is still being written" in caplog.text


def test_folders_that_would_count_twice_are_refused(tmp_path):
    with pytest.raises(UserError, match="Delta Lake table"):
        read(write(tmp_path / "delta", {"_delta_log/0.json": "{}", "a": as_parquet(RECORDS)}))
    (write(tmp_path / "loop", {"a": as_csv(RECORDS)}) / "again").symlink_to(".")
    with pytest.raises(UserError, match="does a link lead back"):
        read(tmp_path / "loop")


def test_a_foreign_file_is_named_for_what_it_is(tmp_path):
    database, tar, orc = sqlite3.connect(":memory:"), io.BytesIO(), io.BytesIO()
    database.execute("create table clicks (user)")
    with tarfile.open(fileobj=tar, mode="w:gz") as archive:
        archive.add(save(as_csv(RECORDS)))
    pyarrow.orc.write_table(pyarrow.Table.from_pylist([{"user": "a", "ad": 1}]), orc)
    for content, kind in [
        (b"%PDF-1.7\n", "a PDF"),
        (b"\x89PNG\r\n\x1a\n", "an image"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "an old .xls"),
        (b"<!DOCTYPE html>\n<title>403</title>", "an HTML"),
        (database.serialize(), "an SQLite"),
        (tar.getvalue(), "a tar archive"),
        (orc.getvalue(), "an ORC"),
        (zlib.compress(as_csv(RECORDS)), "compressed with Hadoop's deflate"),
        (pickle.dumps(RECORDS), "a Python pickle"),
        (as_zip({"[Content_Types].xml": "<a/>", "word/document.xml": "<a/>"}), "an Office file"),
        (random.Random(1).randbytes(3000), "binary data"),
        (as_csv(RECORDS).decode().encode("utf-16-le"), "binary data.*--encoding utf-16-le"),
    ]:
        with pytest.raises(UserError, match=f"input is {kind}"):
            read(save(content))


@pytest.mark.parametrize(("name", "library"), [("parquet", "pyarrow"), ("xlsx", "openpyxl")])
def test_a_missing_library_is_named(monkeypatch, name, library):
    path = save(FORMATS[name](RECORDS))
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UserError, match=rf"needs {library}.*pip install '\.\[all\]'"):
        read(path)


def avro_with(kind, value):
    schema = {"type": "record", "name": "Link", "fields": [{"name": "next", "type": kind}]}
    return as_avro([{"next": value}], schema, codec="deflate")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: zstd(b"\n" * 9_000_000), "over 1,100 times its size"),
        (lambda: as_zip({"a": b"\n" * 3_000_000}), "over 200 times its size"),
        (lambda: as_zip(dict.fromkeys(map(str, range(10_001)), "")), "over 10,000 files"),
        (lambda: gzip.compress(as_zip({"a": zstd(gzip.compress(b"a"))})), "packed over 3 times"),
        (lambda: FORMATS["xlsx"](RECORDS), "MiB of texts"),
        (lambda: avro_with({"type": "array", "items": "null"}, [None]), "array of nothing"),
        (lambda: avro_with("bytes", bytes(65 * opening.MIB)), "block of over 64 MiB"),
        (lambda: as_json({"data": RECORDS * 3000}, indent=1), r"over 1 MiB.*jq -c"),
        (lambda: b"[" * 100_000 + b"1", "expected a JSON object"),
    ],
)
def test_what_expands_past_a_limit_is_refused(monkeypatch, make, message):
    monkeypatch.setattr(opening, "_FREE_BYTES", 2 * opening.MIB)
    monkeypatch.setattr("adflow.formats.files.tables._MAX_HELD_BYTES", 1000)
    with pytest.raises(UserError, match=message):
        read(save(make()))
