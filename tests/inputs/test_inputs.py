"""Small files as they really arrive, each with the value that a person works out from reading it."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from adflow.cli.main import main
from adflow.errors import UserError
from adflow.formats.files import read_ban_list

FILES = Path(__file__).with_name("files")
JUNE, FEBRUARY = "2021-06-01", "2021-02-03"
NOWHERE = ("unknown", "unknown")
DOVER, LOGGED = ("2026-03-13", "Kent", "Dover", "7"), ("2026-03-13", *NOWHERE, "7")
LOG = "--format combined --fields user=ip,ad=request?ad"
W3C = "user=c-ip,ad=cs-uri-query?ad"


@pytest.fixture
def report(monkeypatch, caplog):
    """Gives a command's exit status, its lines of JSON, and all that it said besides."""
    monkeypatch.chdir(FILES)

    def run(line):
        result = CliRunner().invoke(main, f"report {line} --json", catch_exceptions=False)
        return (
            result.exit_code,
            list(map(json.loads, result.stdout.splitlines())),
            result.stderr + caplog.text,
        )

    return run


def wuhan(clicks):
    return {(JUNE, "Hubei", "Wuhan", "9"): clicks}


ENVELOPE_FIELDS = ",".join(f"{name}=payload.{name}" for name in ("time", "province", "city", "user", "ad"))
# The command; valid clicks by day, province, city and ad; then the ledger's other numbers, and the banned.
CLICKS = [
    ("mapping-ignored-a.jsonl --fields user=device_id --threshold 2", {}, {"invalid": 3, "banned": ["d1"]}),
    (
        "nested-optional-a.jsonl --fields province=geo.region,city=geo.city",
        {(JUNE, "Ontario", "Ottawa", "5"): 2, (JUNE, "Quebec", "Laval", "6"): 1},
        {},
    ),
    ("null-user-a.tsv --threshold 2", {("2020-08-15", *NOWHERE, "7"): 1}, {"rejected": 3}),
    (
        "placeholder-user-a.csv --fields user=idfa --threshold 2",
        {
            ("2021-05-04", "Ohio", "Akron", "31"): 2,
            ("2021-05-04", "Texas", "Waco", "31"): 1,
            ("2021-05-04", "Utah", "Provo", "31"): 1,
        },
        {},
    ),
    (
        "second-header-a.csv",
        {(FEBRUARY, "Hebei", "Baoding", "7"): 1, ("2021-02-04", "Hebei", "Baoding", "7"): 2},
        {},
    ),
    (
        "two-columns-a.csv --threshold 2 --fields 'ad=Ad ID'",
        {(FEBRUARY, "Ohio", "Akron", ad): 1 for ad in ("901", "902", "903")},
        {},
    ),
    (
        "event-kind-a.csv --threshold 2 --where event=click",
        {(FEBRUARY, "Hebei", "Baoding", "7"): 1},
        {"skipped": 3},
    ),
    (f"envelope-a.jsonl --fields {ENVELOPE_FIELDS}", wuhan(2), {}),
    ("envelope-a.jsonl --unwrap payload", wuhan(2), {}),
    ("shipper-a.jsonl --unwrap message", {(JUNE, "Hebei", "Baoding", "7"): 2}, {}),
    ("micros-a.jsonl --fields time=event_timestamp,user=user_pseudo_id", {(JUNE, *NOWHERE, "x"): 2}, {}),
    (
        "split-time-a.log --fields user=c-ip,ad=cs-uri-stem --timezone Asia/Shanghai",
        {
            ("2021-04-01", *NOWHERE, "/c/7"): 1,
            ("2021-04-02", *NOWHERE, "/c/7"): 1,
            ("2021-04-02", *NOWHERE, "/c/8"): 1,
        },
        {},
    ),
    ("json-float-id-a.jsonl", {(JUNE, *NOWHERE, "7"): 2}, {"rejected": 1}),
    ("tsv-line-break-a.tsv", {(FEBRUARY, "Kent", "Dover", "4"): 2}, {}),
    ("json-document-a.json", wuhan(2), {}),
    ("json-joined-a.json", wuhan(3), {}),
    ("workbook-a.xlsx", {("2020-08-15", "Hebei", "Baoding", "7"): 2}, {}),
    ("packed-a.csv.bz2", wuhan(2), {}),
    (
        "day-first-a.csv",
        {
            ("2016-05-30", *NOWHERE, "2"): 1,
            ("2016-05-31", *NOWHERE, "2"): 1,
            ("2016-06-01", *NOWHERE, "2"): 1,
            ("2016-06-02", *NOWHERE, "9"): 1,
        },
        {},
    ),
    ("utf16-a.txt", {("2020-08-15", "河北", "保定", "7"): 2}, {}),
    ("ctrl-a-a.txt", wuhan(2), {}),
    ("hive-header-a.tsv", {(FEBRUARY, "Kent", "Dover", "4"): 2}, {}),
    ("spark-folder-a", wuhan(2), {}),
    ("short-line-a.log", wuhan(2), {"rejected": 1}),
    ("event-kind-a.csv --threshold 2", {(FEBRUARY, "Hebei", "Baoding", "7"): 1}, {"rejected": 3}),
    (f"utc-log-a.log --fields {W3C} --timezone America/New_York", {("2026-03-31", *NOWHERE, "7"): 1}, {}),
    ("ip-port-a.csv --fields ip=ip --rules hosting-a.toml", {DOVER: 4}, {"invalid": 2}),
    ("ip-list-a.csv --fields ip=xff --rules hosting-a.toml", {DOVER: 3}, {"invalid": 1}),
    ("zero-ip-a.csv --fields ip=ip --rules zero-ip-a.toml", {DOVER: 4}, {}),
    (f"proxy-log-a.log {LOG} --threshold 2", {LOGGED: 3}, {}),
    (f"vhost-log-a.log {LOG} --threshold 2", {LOGGED: 3}, {}),
    (f"head-request-a.log {LOG}", {LOGGED: 1}, {"skipped": 1}),
    (f"head-request-a.log {LOG} --where method=GET", {LOGGED: 1}, {"skipped": 1}),
    (
        f"encoded-agent-a.log --fields '{W3C},agent=cs(User-Agent)' --rules bots-a.toml",
        {LOGGED: 1},
        {"invalid": 1},
    ),
]


@pytest.mark.parametrize(("line", "valid", "others"), CLICKS, ids=[case[0][:50] for case in CLICKS])
def test_clicks(report, line, valid, others):
    status, [answer], _ = report(f"clicks {line}")
    counts = {(row["day"], row["province"], row["city"], row["ad"]): row["valid"] for row in answer["counts"]}
    assert (status, {key: clicks for key, clicks in counts.items() if clicks}) == (0, valid)
    found = {name: answer["ledger"][name] for name in ("invalid", "rejected")}
    found |= {"skipped": answer["skipped"], "banned": [row["user"] for row in answer["blacklist"]]}
    assert {name: value for name, value in found.items() if value} == others


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("clicks mapping-ignored-a.jsonl --fields user=device --threshold 2", ["device_id", "'device'"]),
        ("enrich unnamed-time-a.jsonl --resources support/cells", ["no record has a time"]),
        ("clicks wrong-pattern-a.csv --time-format '%d/%m/%Y %H:%M:%S'", ["8/13/2020", "--time-format"]),
        ("clicks short-line-a.log", ["line 2"]),
        ("clicks two-columns-a.csv --threshold 2", ["'Ad' and 'Ad ID' both fit"]),
        ("clicks event-kind-a.csv --threshold 2", ["--where", "event=click"]),
        ("clicks envelope-a.jsonl", ["payload.user", "--unwrap payload"]),
        ("clicks shipper-a.jsonl", ["--unwrap message"]),
    ],
)
def test_what_cannot_be_known_is_said(report, line, words):
    said = report(line)[2]
    assert [word for word in words if word not in said] == [], said


@pytest.mark.parametrize(
    ("name", "day", "keywords"),
    [
        ("spark-quote-a.csv", FEBRUARY, {'27" monitor': 2, "mouse": 1}),
        ("unused-cell-a.tsv", FEBRUARY, {"cake": 2}),
        ("time-spelling-a.tsv", "2011-12-30", {"冬瓜": 2}),
    ],
)
def test_searches(report, name, day, keywords):
    _, [answer], said = report(f"searches {name}")
    days = {
        each["day"]: {row["keyword"]: row["users"] for row in each["keywords"]} for each in answer["days"]
    }
    assert (days, said) == ({day: keywords}, "")


@pytest.mark.parametrize(
    ("flags", "categories"),
    [
        ("null-category-a.tsv", {"3": (1, 0, 0)}),
        ("list-cell-a.csv", {"3": (1, 1, 1), "12": (0, 1, 0)}),
        ("support/action.jsonl --users support/user.csv --task course-task-a.json", {}),
    ],
)
def test_sessions(report, flags, categories):
    _, [answer], _ = report(f"sessions --actions {flags}")
    found = {row["category"]: (row["clicks"], row["orders"], row["payments"]) for row in answer["categories"]}
    assert (answer["sessions"], found) == (1, categories)


def test_micros_are_billed_as_units(report):
    _, [answer], _ = report("clicks micros-a.csv --fields cost=cost_micros")
    assert [row["amount"] for row in answer["bill"]] == ["1.59"]


def test_a_named_time_is_joined_by(report):
    _, events, _ = report("enrich unnamed-time-a.jsonl --resources support/cells --fields time=event_time")
    assert [event["enodeb_id"] for event in events] == ["500", "501"]


def test_ban_lists():
    assert read_ban_list(FILES / "ban-export-a.csv") == {"-Xk3f": JUNE}
    assert list(read_ban_list(FILES / "ban-column-a.csv", column="ip")) == ["198.51.100.7", "198.51.100.8"]
    for name in ("ban-column-a.csv", "ban-list-a.txt"):
        with pytest.raises(UserError, match="--column"):
            read_ban_list(FILES / name)
