import gzip
import json

import pytest

from adflow.errors import UserError
from adflow.formats.files import lines, read_areas, read_file, read_text
from adflow.settings import Settings
from tests.formats.samples import CLICKS, EVENTS, NOW, T
from tests.formats.saving import read, save

pytestmark = pytest.mark.usefixtures("adflow")

ROWS = [(T, "北京", "朝阳", "007", "1"), (T + 1000, "上海", "浦东", "ad", "user")]
CLEAN = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
HEADER = "time,province,city,user,ad\n"
JSON_LINES = "".join(json.dumps(dict(zip(HEADER[:-1].split(","), row, strict=True))) + "\n" for row in ROWS)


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
    "line break in a cell, after a blank": HEADER + CLEAN.replace("\n", ', "two\nlines"\n'),
    "joined files": "".join("\ufeff" + HEADER + line for line in CLEAN.splitlines(keepends=True)),
    "header after a record": CLEAN.replace("\n", "\n" + HEADER, 1),
    "json lines": JSON_LINES,
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(name, caplog):
    assert read(save(SAVED[name])) == (ROWS, [])
    assert not caplog.text


@pytest.mark.parametrize("size", [1, 7, 40])
def test_blocks_end_anywhere(monkeypatch, size):
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", size)
    content = CLEAN.replace("\n", ',"a\nb"\r\n') + "\nbad\n" + CLEAN
    assert read(save(content)) == (ROWS * 2, [(6, "bad_time")])


def test_encodings():
    assert read(save(CLEAN.encode("gbk")), encoding="gbk") == (ROWS, [])
    assert read(save(CLEAN.encode("utf-16")), encoding="utf-16") == (ROWS, [])
    assert read(save(CLEAN.encode("utf-32")), encoding="utf-32") == (ROWS, [])
    assert read(save(CLEAN.encode("utf-8-sig")), encoding="gbk") == (ROWS, [])
    assert read(save(CLEAN.encode("gbk"))) == ([], [(1, "bad_encoding"), (2, "bad_encoding")])


def test_a_huge_line_is_one_reject_and_is_not_held_whole():
    path = save(CLEAN + "x" * 9_000_000 + "\n" + CLEAN)
    assert read(path) == (ROWS * 2, [(3, "too_large")])
    chunks = read_file(path, CLICKS, Settings(), now_ms=NOW)
    assert max(len(value) for chunk in chunks for value in chunk.values) < 3_000_000


def test_a_stray_quote_swallows_no_other_line():
    assert read(save(f'{T},"p,c,u,a\n' + CLEAN)) == (ROWS, [(1, "bad_columns")])


def test_headers_and_mappings(caplog):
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
        (b"PK\x03\x04", {}, "unfinished zip"),
        (CLEAN, {"encoding": "klingon"}, "no text encoding"),
        (CLEAN, {"encoding": "utf-16"}, "--encoding"),
    ],
)
def test_a_fault_of_the_whole_file_is_named(content, options, message):
    with pytest.raises(UserError, match=message):
        read(save(content), **options)


@pytest.mark.parametrize("odd", ["{", "[", "[1,2]", "[1],p,c,u,a", '[{"user":1}]'])
def test_one_odd_line_of_json_spoils_no_file(odd):
    rows, rejects = read(save(f"{odd}\n{CLEAN}"))
    assert (rows, [line for line, _ in rejects]) == (ROWS, [1])


def test_decimal_commas_do_not_hide_semicolons():
    assert read(save("k;-95,5\nm;-80\n"), EVENTS) == ([("k", -95.5, NOW), ("m", -80, NOW)], [])
    assert read(save("a;b,-95\nm,-80\n"), EVENTS) == ([("a;b", -95, NOW), ("m", -80, NOW)], [])


def test_a_missing_file(tmp_path):
    with pytest.raises(UserError, match="cannot read"):
        read(tmp_path / "absent")


def test_each_header_holds_for_the_lines_below_it():
    first = f"{T},p,c,u,a\n" * 30
    later = f"Ad;User;Time\nb;v;{T}\n{HEADER}{T},p,c,u,a\nAd;User;Time\nb;v;{T}\n"
    one, other = (T, "p", "c", "u", "a"), (T, "unknown", "unknown", "v", "b")
    for top in ("", HEADER):
        assert read(save(top + first + later)) == ([one] * 30 + [other, one, other], [])
    assert read(save(f"time,user,ad\n{T},v,b\n{HEADER}{T},p,c,u,a")) == ([other, one], [])
    assert read(save("key,level\na,1\nlevel,key\n2,b"), EVENTS) == ([("a", 1, NOW), ("b", 2, NOW)], [])
    with pytest.raises(UserError, match="'ad,uid,time' has no column user"):
        read(save(f"{HEADER}{first}ad,uid,time\nb,v,{T}"))


def test_a_w3c_log_may_change_its_fields():
    content = (
        "#Software: IIS\n#Date: 2020-08-15 09:30:00\n#Fields: date time c-ip cs-uri-query\n"
        "2020-08-15 09:30:00 192.0.2.1 ad=7\n"
        "#Date: 2020-08-15 09:30:00\n#Fields: cs-uri-query date time s-port c-ip\n"
        "x=1&ad=8 2020-08-15 09:30:00 80 192.0.2.2\n"
    )
    rows, rejects = read(save(content), click_fields="user=c-ip,ad=cs-uri-query?ad")
    assert ([(row[0], *row[3:]) for row in rows], rejects) == (
        [(T, "192.0.2.1", "7"), (T, "192.0.2.2", "8")],
        [],
    )


def test_hives_table_names_may_be_spelled_or_left_out():
    path = save(f"a.time,b.ip,b.ad\n{T},1,2")
    for fields in ("user=ip", "user=b.ip"):
        assert read(path, click_fields=fields) == ([(T, "unknown", "unknown", "1", "2")], [])


def test_hives_table_names_beside_plain_ones():
    row = (T, "unknown", "c", "1", "2")
    assert read(save(f"db.a.time,db.a.user,db.a.ad,city\n{T},1,2,c")) == ([row], [])
    assert read(save(f"time,user,ad,city,shop.province\n{T},1,2,c,p")) == ([row], [])


def test_a_quoted_cell_may_hold_tabs_and_line_breaks():
    rows, rejects = read(save(f'time\tuser\tnote\tad\n{T}\t1\t"a\tx\n\nb"\t7\n'))
    assert ([row[3:] for row in rows], rejects) == ([("1", "7")], [])


def test_stray_quotes_in_a_log_with_tabs_swallow_no_record():
    rows, _ = read(save(f'{T}\tp\t"a\t1\t7\n{T}\tp\tb"\t2\t7\n'))
    assert [row[2:4] for row in rows] == [('"a', "1"), ('b"', "2")]


@pytest.mark.parametrize(
    ("dates", "days"),
    [
        (["08/09/2020", "10/09/2020", "15/09/2020"], [24, 26, 31]),
        (["8/15/2020", "9/8/2020", "9/10/2020"], [0, 24, 26]),
        (["08/09/2020", "10/09/2020"], []),
        (["08/09/2020", "15/09/2020", "8/15/2020"], [31, 0]),
    ],
)
def test_a_files_other_dates_settle_the_order_of_day_and_month(monkeypatch, dates, days):
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", 1)
    rows, rejects = read(save("".join(f"{day} 09:30,p,c,u,a\n" for day in dates)))
    assert [(row[0] - T) / 86_400_000 for row in rows] == days
    assert [reason for _, reason in rejects] == ["ambiguous"] * (len(dates) - len(days))


def test_areas():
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


def test_text():
    assert read_text(save('\ufeff{"cities": "北京"}')) == '{"cities": "北京"}'
    for content, message in [("北京".encode("gbk"), "--encoding"), (" " * 200_000, "over 128 KiB")]:
        with pytest.raises(UserError, match=message):
            read_text(save(content))
