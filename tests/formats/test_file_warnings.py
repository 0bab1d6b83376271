"""What the rules can read, but a person may not have meant, is never read in silence."""

import pytest

from adflow.formats.files import lines, read_ban_list, read_file
from adflow.settings import Settings
from tests.formats.samples import CLICKS, EVENTS, NOTES, NOW, T

GOOD = f"{T},p,c,1001,7\n" * 3


@pytest.fixture
def warnings(tmp_path, caplog):
    def warnings(content, schema=CLICKS, **settings):
        path = tmp_path / "input"
        path.write_text(content)
        if callable(schema):
            schema(path)
        else:
            list(read_file(path, schema, Settings(**settings), now_ms=NOW))
        return [message.removeprefix(f"{path}: ") for message in caplog.messages]

    return warnings


@pytest.mark.parametrize(
    ("content", "schema", "start"),
    [
        (GOOD.replace("1001", "1001.0"), CLICKS, "user '1001.0' looks like an id that was saved as a number"),
        (GOOD + f'{T},p,c,"1,002",7', CLICKS, "user '1,002' looks like an id"),
        ("1.001\n999\n", read_ban_list, "user '1.001' looks like an id"),
        ("a,-95\nb,NaN\nc,-80", NOTES, "value 'NaN' is not a plain number, and stays text"),
        ("a,(95.5)\nb,(80)", NOTES, "value '(95.5)' is not a plain number"),
        ("用户\n1001\n1002", read_ban_list, "line 1, '用户', looks like a title or a header"),
        ("Export 2020\n1,-95\n2,-80", EVENTS, "line 1, 'Export 2020', looks like a title"),
        ("时间,省,市,人,广告\n" + GOOD, CLICKS, "line 1, '时间,省,市,人,广告', names no known column"),
        (
            "time,province,city,user,spot\n" + GOOD,
            CLICKS,
            "its header names no ad, so 'spot' is read as that",
        ),
        (GOOD + f"{T},p,c,1001,7,more", CLICKS, "line 4 has 6 columns where most have 5"),
        (f"1,-95,{T}\nTotal,-95,", EVENTS, "line 2 has no time"),
        (f'{{"time":{T},"user":"Al","user_id":1,"ad":2}}', CLICKS, "'user' and 'user_id' both fit user"),
        ('{"data": [{"ad": 1}, {"ad": 2}]}', NOTES, "it is read as one record; if the records are the 2"),
        ("key,time\na,\nb,", EVENTS, "line 2 has no time"),
        (GOOD + f"{T},p,c,1,７", CLICKS, "ad '７' is not in the digits 0 to 9"),
        (
            GOOD + "ts,prov,town,uid,creative\n" + GOOD,
            CLICKS,
            "line 4, 'ts,prov,town,uid,creative', looks like",
        ),
        ("1001 bot\n1002 bot", read_ban_list, "'1001 bot' is read as one id"),
    ],
)
def test_a_warning_is_told_once(warnings, content, schema, start):
    [warning] = warnings(content, schema)
    assert warning.startswith(start)


@pytest.mark.parametrize(
    ("content", "schema"),
    [
        (GOOD.replace("1001", "192.168.100.200"), CLICKS),
        (GOOD.replace("1001", "v2") + f"{T},p,c,1.0,7", CLICKS),
        (GOOD + f'{T},p,"Washington, DC",1001,7,,\n{T}\tp\ta,b,c,d,e,f\t1\t7', CLICKS),
        (GOOD + f'{{"time":{T},"user":1,"ad":2,"x":[1,2,3,4,5]}}', CLICKS),
        ("2020-08-15 09:30 p c 1 7\n" * 3, CLICKS),
        ("1\n2\n3,-70", EVENTS),
        ("a,spring sale\nb,007\nc,summer", NOTES),
        ("alice\nbob\n42\n", read_ban_list),
    ],
)
def test_an_ordinary_file_raises_none(warnings, content, schema):
    assert warnings(content, schema) == []


def test_positions_that_contradict_a_header(warnings):
    content = "#Fields: date time c-ip cs-uri-stem\n2020-08-15\t09:30:00\t192.0.2.1\t/7"
    [warning] = warnings(content, click_fields="time,_,user,ad")
    assert warning.startswith("its header has time in column 2, but ADFLOW_CLICK_FIELDS")


def test_a_wide_line_is_found_in_any_block(warnings, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", 100)
    [warning] = warnings((GOOD * 10 + f"{T},p,c,d,1001,7\n") * 2)
    assert warning.startswith("line 31 has 6 columns")
