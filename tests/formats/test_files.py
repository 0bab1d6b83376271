import gzip
import io
import json

import pytest

from adflow.errors import UserError
from adflow.formats import lines
from adflow.formats.files import read_areas, read_file, read_ids, read_text
from adflow.settings import Settings
from tests.formats.samples import CLICKS, EVENTS, NOW, T

ROWS = [(T, "北京", "朝阳", "007", "1"), (T + 1000, "上海", "浦东", "ad", "user")]
CLEAN = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
HEADER = "time,province,city,user,ad\n"
JSON_LINES = "".join(json.dumps(dict(zip(HEADER[:-1].split(","), row, strict=True))) + "\n" for row in ROWS)


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def read(path, schema=CLICKS, encoding="utf-8", **settings):
    """The rows, and the line and reason of each reject."""
    chunks = list(read_file(path, schema, Settings(**settings), encoding=encoding, now_ms=NOW))
    rejects = [(chunk.offsets[index], reason) for chunk in chunks for index, reason, _ in chunk.rejects]
    return [row for chunk in chunks for row in chunk.rows], rejects


SAVED = {
    "clean": CLEAN,
    "no final newline": CLEAN[:-1],
    "windows": "\ufeff" + (HEADER + CLEAN).replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + (HEADER + CLEAN).replace(",", ";"),
    "a hint for Excel": "sep=|\n" + CLEAN.replace(",", "|"),
    "tabs": (HEADER + CLEAN).replace(",", "\t"),
    "blanks": (HEADER + CLEAN).replace(",", "   "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in (HEADER + CLEAN).split()),
    "title": "Ad clicks by user,,,,\nExported,2020-08-16\n\n" + HEADER + CLEAN,
    "empty rows": "\n,,,,\n" + CLEAN.replace("\n", '\n \n"","";\n'),
    "other order": "Ad ID,..Note,USER_ID, City,Province,Timestamp\n"
    + "".join(f"{ad},x,{user},{city},{province},{time}\n" for time, province, city, user, ad in ROWS),
    "line break in a cell": HEADER + CLEAN.replace("\n", ',"two\n\nlines, ""quoted"""\n'),
    "joined files": "".join("\ufeff" + HEADER + line for line in CLEAN.splitlines(keepends=True)),
    "header after a record": CLEAN.replace("\n", "\n" + HEADER, 1),
    "json lines": JSON_LINES,
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(save, name, caplog):
    assert read(save(SAVED[name])) == (ROWS, [])
    assert not caplog.text


@pytest.mark.parametrize("size", [1, 7, 40])
def test_blocks_end_anywhere(save, monkeypatch, size):
    monkeypatch.setattr(lines, "_BLOCK_CHARACTERS", size)
    content = CLEAN.replace("\n", ',"a\nb"\r\n') + "\nbad\n" + CLEAN
    assert read(save(content)) == (ROWS * 2, [(6, "bad_time")])


def test_standard_input_and_progress(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(SAVED["gzip"])))
    progress = []
    [chunk] = read_file("-", CLICKS, Settings(), now_ms=NOW, on_progress=progress.append)
    assert (chunk.source, chunk.rows, progress[-1]) == ("standard input", ROWS, len(SAVED["gzip"]))


def test_encodings(save):
    assert read(save(CLEAN.encode("gbk")), encoding="gbk") == (ROWS, [])
    assert read(save(CLEAN.encode("utf-16")), encoding="utf-16") == (ROWS, [])
    assert read(save(CLEAN.encode("gbk"))) == ([], [(1, "bad_encoding"), (2, "bad_encoding")])


def test_a_huge_line_is_one_reject_and_is_not_held_whole(save):
    path = save(CLEAN + "x" * 9_000_000 + "\n" + CLEAN)
    assert read(path) == (ROWS * 2, [(3, "too_large")])
    chunks = read_file(path, CLICKS, Settings(), now_ms=NOW)
    assert max(len(value) for chunk in chunks for value in chunk.values) < 3_000_000


def test_a_stray_quote_swallows_no_other_line(save):
    assert read(save(f'{T},"p,c,u,a\n' + CLEAN)) == (ROWS, [(1, "bad_columns")])


def test_headers_and_mappings(save, caplog):
    path = save(f"..ip,app,os,click_time\n1,2,3,{T}\n")
    expected = ([(T, "unknown", "unknown", "1", "2")], [])
    assert read(path, click_fields="user=ip,ad=app,time=click_time") == expected
    assert read(path, click_fields="user,ad,_,time") == (expected[0], [(1, "bad_time")])
    assert read(save(f"time,prov,town,uid,ad\n{T},p,c,u,a")) == ([(T, "p", "c", "u", "a")], [])
    assert read(save("Levels\nLevel;Key\n-95,5;k"), EVENTS) == ([("k", -95.5, NOW)], [])
    assert not caplog.text
    assert read(save(HEADER + CLEAN), click_fields="user,ad,province,city,time") == (ROWS, [])
    assert "contradicts ADFLOW_CLICK_FIELDS" in caplog.text
    assert read(save(f"time,prov,user,ad\n{T},p,1,2")) == expected
    assert "names no province or city" in caplog.text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("uid,ad,time\n1,2,3", {}, "has no column user; map its columns with .*--fields"),
        (HEADER + CLEAN, {"click_fields": "city=town"}, "has no column town"),
        (CLEAN, {"click_fields": "user=ip"}, "has no header with ip"),
        (SAVED["gzip"][:-9], {}, "unfinished gzip"),
        ('[{"user": 1}, {"user": 2}]', {}, "JSON array"),
        ('[\n  {"user": 1}\n]', {}, "JSON array"),
        ('{\n  "user": 1\n}', {}, "indented JSON"),
        (b"PK\x03\x04", {}, "workbook"),
        (CLEAN, {"encoding": "klingon"}, "no text encoding"),
        (CLEAN, {"encoding": "utf-16"}, "--encoding"),
    ],
)
def test_a_fault_of_the_whole_file_is_named(save, content, options, message):
    with pytest.raises(UserError, match=message):
        read(save(content), **options)


@pytest.mark.parametrize("odd", ["{", "[", "[1,2]", '[{"user":1}]'])
def test_one_odd_line_of_json_spoils_no_file(save, odd):
    rows, rejects = read(save(f"{odd}\n{CLEAN}"))
    assert (rows, [line for line, _ in rejects]) == (ROWS, [1])


def test_decimal_commas_do_not_hide_semicolons(save):
    assert read(save("k;-95,5\nm;-80\n"), EVENTS) == ([("k", -95.5, NOW), ("m", -80, NOW)], [])
    assert read(save("a;b,-95\nm,-80\n"), EVENTS) == ([("a;b", -95, NOW), ("m", -80, NOW)], [])


def test_a_missing_file_and_a_folder(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(UserError, match="cannot read"):
            read(path)


def test_areas(save):
    areas = {"北京": "华北", "Hong Kong": "华南"}
    assert read_areas(save("北京 华北\nHong Kong,华南\n北京\t华北")) == areas
    assert read_areas(save("\ufeffAreas\r\nArea;Province\r\n华北;北京\r\n;\r\n华南;Hong Kong")) == areas
    for content, message in [
        ("a,x\nb\n", "line 2: area"),
        ("a,x\n\na,y", "line 3: 'a' is in both"),
        ("北京,华北".encode("gbk"), "UTF-8"),
    ]:
        with pytest.raises(UserError, match=message):
            read_areas(save(content))


def test_ids(save):
    assert read_ids(save("007\nLi Lei\n\n 7 \n007\n")) == ["007", "Li Lei", "7"]
    assert read_ids(save("Bots of May\nday,User ID\n2020-08-15,42\n")) == ["42"]
    with pytest.raises(UserError, match=r"line 2.*spreadsheet"):
        read_ids(save("1\n1.2E+11"))


def test_text(save):
    assert read_text(save('\ufeff{"cities": "北京"}')) == '{"cities": "北京"}'
    for content, message in [("北京".encode("gbk"), "--encoding"), (" " * 200_000, "over 128 KiB")]:
        with pytest.raises(UserError, match=message):
            read_text(save(content))
