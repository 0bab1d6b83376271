"""Lists, bots and prices through `adflow report clicks`, each with the value that a person works out."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from adflow.cli.main import main


@pytest.fixture
def report(monkeypatch):
    monkeypatch.chdir(Path(__file__).with_name("files"))
    return lambda line: CliRunner().invoke(main, f"report clicks {line} --json", catch_exceptions=False)


@pytest.mark.parametrize(
    ("line", "user"),
    [
        ("real-phone-a.csv --fields agent=ua --rules bots-a.toml", "u4"),
        ("clicks-a.csv --fields publisher=site --rules hosts-list-a.toml", "u1"),
        *(
            (f"clicks-a.csv --fields ip=ip --rules range-{kind}-a.toml", "u1")
            for kind in ("cut", "comment", "json", "columns")
        ),
    ],
)
def test_only_one_click_is_invalid(report, tmp_path, line, user):
    assert report(f"{line} --verdicts {tmp_path}/verdicts").exit_code == 0
    clicks = map(json.loads, (tmp_path / "verdicts").read_text().splitlines())
    assert [click["user"] for click in clicks if not click["valid"]] == [user]


@pytest.mark.parametrize(
    ("options", "bill"),
    [
        ("dot-thousands-a.csv", [("7", "2400.00", 0), ("8", "950.50", 0)]),
        ("price-end-a.csv", [("7", "0.40", 1), ("8", "1.00", 0)]),
        ("price-format-a.csv", [("7", "0.80", 0), ("8", "1250.55", 0)]),
        ("price-date-a.csv --time-format %d/%m/%Y", [("7", "0.90", 0), ("8", "1.00", 0)]),
    ],
)
def test_the_bill(report, options, bill):
    lines = json.loads(report(f"clicks-a.csv --ads {options}").stdout)["bill"]
    assert [(line["ad"], line["amount"], line["unpriced"]) for line in lines] == bill


def test_two_currencies_make_no_bill(report):
    result = report("clicks-a.csv --ads price-unit-a.csv")
    assert result.exit_code
    assert "line 3: currency: the currency is 'JPY' here and 'USD' before" in result.stderr
