"""Copies of a click, and ids that stand for many people, as `report clicks` gives them."""

import json
import re

import pytest
import re2

from adflow.jobs.clicks.verdict import SHARED_ID
from tests.cli.console import Console
from tests.jobs.clicks.world import DAY, NOON, ZERO_ID
from tests.recount.rules import stands_for_many
from tests.support.app import clean_environment

SHARED = [
    *(ZERO_ID, "0" * 32, "-", "unknown", "{gaid}", "${ID}", "[ID]", "__IDFA__", "{{user.id}}", "{aff_sub2}"),
    *("${DEVICE-ID}", "[object Object]", "__IMEI_MD5__"),
]
OWN = [
    *(
        "0",
        "0" * 31,
        "--",
        "-1",
        "unknown1",
        "{}",
        "[]",
        "____",
        "__a",
        "a{gaid}",
        "{gaid}a",
        "[12345]",
        "$ID",
    ),
    *("{A50E8400-E29B-41D4-A716-446655440000}", "[2001:db8::1]", '{"id":1}'),
]
BY_USER = '[rules.burst]\nkind = "limit"\nby = ["user"]\nover = 2\nper = "1m"\nvoid = "ban"\n'


def click(after_ms=0, user="u", ad="1", **further):
    return {"time": NOON + after_ms, "user": user, "ad": ad, **further}


@pytest.fixture
def console():
    return Console(clean_environment())


@pytest.fixture
def report(console, tmp_path):
    def run(clicks, *flags, rules=None):
        (tmp_path / "clicks.json").write_text("\n".join(map(json.dumps, clicks)))
        if rules:
            (tmp_path / "rules.toml").write_text(rules)
            flags += ("--rules", tmp_path / "rules.toml")
        return console.json("report", "clicks", tmp_path / "clicks.json", *flags)

    return run


def counted(answer):
    return tuple(answer["ledger"][name] for name in ("valid", "invalid", "duplicate"))


def reasons(answer):
    return [(row["rule"], row["marked"], row["invalid"]) for row in answer["rules"]]


@pytest.mark.parametrize("flags", [(), ("--no-retract",)])
def test_a_click_is_billed_once_however_it_is_retried(report, flags):
    clicks = [click(id="a", ip=f"192.0.2.{n}", cost="0.5") for n in range(200)]
    clicks += [click(ms, id="a", cost="0.5") for ms in (1, 3_600_000)]
    answer = report(clicks, "--fields", "id=id,ip=ip,cost=cost", *flags)
    assert counted(answer) == (1, 2, 199)
    assert reasons(answer) == [("resent", 2, 2), ("blacklist", 0, 0)]
    assert [(line["amount"], line["waived"]) for line in answer["bill"]] == [("0.50", "1.00")]
    assert answer["blacklist"] == []


def test_an_id_tells_copies_only_for_one_user_ad_and_day(report):
    clicks = [click(id="a"), click(id="a", user="v"), click(id="a", ad="2"), click(DAY, id="a")]
    assert counted(report(clicks, "--fields", "id=id")) == (4, 0, 0)


def test_a_rule_of_the_file_comes_before_resent_and_the_blacklist_after_it(report):
    rules = '[rules.twice]\nkind = "repeat"\nby = ["user"]\nwithin = "1s"\n'
    clicks = [click(ms, id="a") for ms in (5000, 1, 0)]
    answer = report(clicks, "--fields", "id=id", "--threshold", 2, rules=rules)
    assert reasons(answer) == [("twice", 1, 1), ("resent", 2, 1), ("blacklist", 3, 1)]


def test_a_click_of_many_peoples_id_is_billed_once_too(report):
    clicks = [click(ms, user="-", id="a") for ms in (0, 0, 9)]
    assert counted(report(clicks, "--fields", "id=id")) == (1, 1, 1)


def test_an_unfilled_macro_is_no_click_id(report):
    clicks = [click(ms, id="__CLICKID__") for ms in (0, 0, 9)]
    assert counted(report(clicks, "--fields", "id=id")) == (3, 0, 0)


def test_ids_may_begin_in_the_middle_of_the_input(console, tmp_path, monkeypatch):
    monkeypatch.setattr("adflow.jobs.clicks.report._ROUND_RECORDS", 1)
    plain, with_ids = tmp_path / "plain.json", tmp_path / "with-ids.json"
    plain.write_text("\n".join(map(json.dumps, [click(), click(), click(user="v")])))
    copies = [click(click_id="a"), *(click(ms, "w", click_id="b") for ms in (0, 0, 1))]
    with_ids.write_text("\n".join(map(json.dumps, copies)))
    answer = console.json("report", "clicks", plain, with_ids, "--threshold", 2)
    assert counted(answer) == (2, 4, 1)
    assert [row["user"] for row in answer["blacklist"]] == ["u"]
    assert sum(answer["trend"]["ads"]["1"]) == 2


def test_the_files_of_one_report_have_one_currency(console, tmp_path):
    for name, cost in {"a": "$1", "b": "€5", "c": "$2"}.items():
        (tmp_path / name).write_text(json.dumps(click(user=name, cost=cost)))
    files = [tmp_path / name for name in "abc"]
    ledger = console.json("report", "clicks", *files, "--fields", "cost=cost")["ledger"]
    assert (ledger["valid"], ledger["rejected"]) == (2, 1)


@pytest.mark.parametrize("rules", [None, BY_USER], ids=["threshold", "rule"])
def test_an_id_of_many_people_is_counted_and_never_banned(report, rules):
    clicks = [click(user=user) for user in SHARED + OWN] * 3
    answer = report(clicks, "--threshold", 100 if rules else 2, rules=rules)
    assert {row["user"] for row in answer["blacklist"]} == set(OWN)
    assert counted(answer) == (3 * len(SHARED), 3 * len(OWN), 0)


def test_a_web_logs_dash_is_counted_and_not_banned(console, tmp_path):
    lines = [f"2026-03-13 09:0{n}:00 192.0.2.{n} - ad=7" for n in (1, 2, 3)]
    (log := tmp_path / "a.log").write_text(
        "\n".join(["#Fields: date time c-ip cs-username cs-uri-query", *lines])
    )
    fields = "user=cs-username,ad=cs-uri-query?ad"
    answer = console.json("report", "clicks", log, "--fields", fields, "--threshold", 2)
    assert (counted(answer), answer["blacklist"]) == ((3, 0, 0), [])


def test_python_re2_and_the_recount_agree_on_the_ids_of_many_people():
    for is_shared in (re.compile(SHARED_ID).search, re2.compile(SHARED_ID).search, stands_for_many):
        assert list(filter(is_shared, SHARED + OWN)) == SHARED


@pytest.mark.parametrize(
    ("lines", "fields", "named"),
    [
        ("where.agent.missing = true", "ip=ip", "agent"),
        ('where.ad.in = ["1"]\nwhere.x_slot.missing = true', "ip=ip", "x_slot"),
        ('where.publisher.in = ["unknown"]', "ip=ip", "publisher"),
        ("where.city.missing = true", "time,user,ad", "city"),
        ('where.ad.in = ["1"]\nunless.subnet.in = ["192.0.2.0/24"]', "id=id", "ip"),
        ('where.ad.in = ["1"]\nunless.agent.missing = false', "id=id", "agent"),
    ],
)
def test_an_enforced_rule_that_an_unmapped_field_widens_is_refused(console, tmp_path, lines, fields, named):
    rules, clicks = tmp_path / "rules.toml", tmp_path / "clicks.txt"
    clicks.write_text(json.dumps(click(id="a", ip="192.0.2.1")) if "=" in fields else f"{NOON},u,1")
    command = ("report", "clicks", clicks, "--fields", fields, "--rules", rules)
    rules.write_text(f'[rules.wide]\nkind = "match"\n{lines}\n')
    assert f"the rule wide tests {named}, which ADFLOW_CLICK_FIELDS (--fields)" in console.error(*command)
    rules.write_text(f'[rules.wide]\nkind = "match"\n{lines}\nmode = "shadow"\n')
    assert counted(console.json(*command)) == (1, 0, 0)


def test_a_rule_that_an_unmapped_field_narrows_marks_nothing(report):
    rules = '[rules.bots]\nkind = "match"\nwhere.agent.known_bot = true\n'
    assert counted(report([click()], rules=rules)) == (1, 0, 0)
