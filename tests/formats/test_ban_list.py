"""A list of users to ban: nobody is banned from a column that is in doubt."""

import click
import openpyxl
import pytest
from click.testing import CliRunner

from adflow.cli.render import print_csv
from adflow.errors import UserError
from adflow.formats.files import read_ban_list


@pytest.fixture
def users(tmp_path):
    def users(content, column=None):
        (tmp_path / "list").write_text(content)
        return list(read_ban_list(tmp_path / "list", column=column))

    return users


@pytest.mark.parametrize(
    ("content", "column", "expected"),
    [
        ("007\nLi Lei\n\n 7 \n007\n", None, ["007", "Li Lei", "7"]),
        ("Bots of May\nday,User ID\n2020-08-15,42\n", None, ["42"]),
        ("id,user_id,ip\n1,42,192.0.2.1\n", None, ["42"]),
        (",user\n0,42\n1,43\n", None, ["42", "43"]),
        ("id,reason\n42,bot\n", None, ["42"]),
        ("42,bot\n43,2020-08-15\n44,seen 3 times\n45,\n", None, ["42", "43", "44", "45"]),
        ('{"user": 42}\n{"n": 1, "user": "a"}', None, ["42", "a"]),
        ("[3001, 3002]", None, ["3001", "3002"]),
        ("al\nbo\nusers\ncy", None, ["al", "bo", "users", "cy"]),
        ("# Bots\n42 # since May\n// 43\n--Xk3f", None, ["42", "--Xk3f"]),
        ("n;Device ID\n1;a\n2;b\n", "device_id", ["a", "b"]),
        ("id,ip\n1,192.0.2.1\n", "2", ["192.0.2.1"]),
        ("n,ip\n1,192.0.2.1\n", "2", ["192.0.2.1"]),
        ("1,192.0.2.1\n2,192.0.2.2\n", "2", ["192.0.2.1", "192.0.2.2"]),
        ("ip\n192.0.2.1\n", "ip", ["192.0.2.1"]),
    ],
)
def test_the_column_of_users(users, content, column, expected):
    assert users(content, column) == expected


@pytest.mark.parametrize(
    "content",
    [
        "ID;device\n1;a\n",
        "user,user_id\nAl,42\n",
        "1\t192.0.2.1\tbot\n2\t192.0.2.2\tbot\n",
        "row,ip\n1,192.0.2.1\n2,192.0.2.2\n",
        "3001;3002\n3003;3004\n",
        "3001\n3002, 3003\n",
        "alice,bob,carol",
        "al,bo\ncy,di",
        "1,alice\n2,bob",
        '[{"id": 1, "ip": "192.0.2.1"}]',
    ],
)
def test_a_column_in_doubt_is_asked_for(users, content):
    with pytest.raises(UserError, match="--column"):
        users(content)


@pytest.mark.parametrize(
    ("content", "column", "message"),
    [
        ("1\n1.2E+11", None, "line 2.*spreadsheet"),
        ("user,reason\n,bot", None, "line 2: it has no user"),
        ("a,b\n1,2", "c", "has no column 'c'"),
        ("[3001, 3002", None, "broken JSON"),
        ("user,day\n42,soon", None, "line 2: the day 'soon' is not a date"),
        ("cause,day,user\nmanual,44058,42", None, "line 2: the day '44058' is not a date"),
        ("user,day\n42,2020-08-15\nTotal", None, "line 3: it has no day"),
    ],
)
def test_one_bad_line_bans_nobody(users, content, column, message):
    with pytest.raises(UserError, match=message):
        users(content, column)


def test_a_workbook_names_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Bots of May"], [], ["why", "User"], ["a, b", 42], [None, "Li, Lei"]):
        book.active.append(row)
    book.save(tmp_path / "list.xlsx")
    assert list(read_ban_list(tmp_path / "list.xlsx")) == ["42", "Li, Lei"]
    book.active.append(["Total", "1.2E+11"])
    book.save(tmp_path / "list.xlsx")
    with pytest.raises(UserError, match=r"line 6: .*spreadsheet rounded"):
        read_ban_list(tmp_path / "list.xlsx")


def test_an_export_comes_back_unchanged(tmp_path, caplog):
    ids = ["-Xk3f", "=1+1", "@a", "'a", "007", "1" * 19, "1/2", "a,b", 'a"b', "{a}", "user", "NULL", "北京"]
    days = {user: f"2021-06-{number:02}" for number, user in enumerate(ids, 1)}
    rows = [{"user": user, "day": day, "cause": "manual"} for user, day in days.items()]
    export = click.command()(lambda: print_csv(rows, ["user", "day", "cause", "ad", "changed"]))
    (tmp_path / "export").write_bytes(CliRunner().invoke(export).stdout_bytes)
    assert read_ban_list(tmp_path / "export") == days
    assert not caplog.text
