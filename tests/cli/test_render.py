"""Users' text stays text in a terminal and in a spreadsheet."""

import pytest

from adflow.cli.render import print_csv, print_table
from tests.cli.console import read_csv


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *((text, text) for text in ("北京", "𠮷", "42", "2020-08-15", 'a "b", c', "a\nb", "e", "May")),
        *((text, f"'{text}") for text in ("=1+1", "+1", "-2+3", "@SUM(A1)", " =1", "＝1", "\t=1", "\r=1")),
        *(
            (text, f"\t{text}")
            for text in ("007", "123456789012", "1e5", "1.10", "3-4", "1/2", "MAR1", "TRUE")
        ),
        (-3, "-3"),
        (None, ""),
        (True, "true"),
        (["=1"], '["=1"]'),
    ],
)
def test_a_csv_cell_is_neither_run_nor_changed_by_a_spreadsheet(capsysbinary, value, cell):
    print_csv([{"a": value, "b": 1}], ["a", "b"])
    assert read_csv(capsysbinary.readouterr().out) == [{"a": cell, "b": "1"}]


def test_an_empty_csv_has_its_header(capsysbinary):
    print_csv([], ["a", "b"])
    assert capsysbinary.readouterr().out == b'\xef\xbb\xbf"a","b"\r\n'


def test_a_table_aligns_wide_characters_and_disarms_control_codes(capsys):
    print_table(
        [{"ad": "北京", "clicks": 1234}, {"ad": "\x1b[2J", "clicks": 5}, {"ad": "[red]", "clicks": 0}]
    )
    assert capsys.readouterr().out.splitlines() == [
        "ad       clicks",
        "───────  ──────",
        "北京      1,234",
        r"\x1b[2J       5",
        "[red]         0",
    ]
