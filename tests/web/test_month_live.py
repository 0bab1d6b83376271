"""One month's bill from every source, and its clicks once its days are final."""

import csv
import json
from collections import Counter
from decimal import Decimal

import pytest
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from playwright.sync_api import expect

from tests.cli.console import Console
from tests.recount import bills
from tests.support import until, until_equal
from tests.web.browser import download, panel, visit
from tests.web.month import BOT, DAY_BEFORE, DAYS, FIELDS, FORGIVEN, Month, comparable
from tests.web.traffic import THRESHOLD, ZONE

pytestmark = pytest.mark.slow

FILTERS = [{}, {"ad": "3"}, {"user": BOT}, {"ip": "203.0.113.7"}, {"rule": "hosting", "publisher": "games"}]


@pytest.fixture(scope="module")
def month(make_module_app, tmp_path_factory):
    month = Month(make_module_app, tmp_path_factory.mktemp("month"), keep_clicks=True)
    before = month.bill()
    answer = month.worker.post(f"/api/blacklist/{FORGIVEN}/unban", {"reason": "a real customer"})
    month.recount.command(FORGIVEN, "unban", answer["command"]["time_ms"])
    month.settle()
    assert month.bill() != before and month.recount.duplicates and list(month.recount.blacklist()) == [BOT]
    return month


@pytest.fixture(scope="module")
def console(month):
    return Console(month.app.env(url=month.worker.url))


def from_spreadsheet(lines):
    """Excel is kept from running a name by an apostrophe before it."""
    assert any(line["name"] == "'=Rain coats" for line in lines)
    return bills.comparable([line | {"name": line["name"].removeprefix("'")} for line in lines])


def check_bill(month, console, page):
    expected = month.bill()
    assert bills.comparable(console.json("bill", "--month", "2020-08")["bill"]) == expected
    assert from_spreadsheet(console.csv("bill", "--month", "2020-08")) == expected
    visit(page, month.worker, page="bill", month="2020-08", by="ad")
    assert from_spreadsheet(download(panel(page, "Bill"))) == expected

    def sql(table, columns):
        return month.app.sql(f"SELECT {columns} FROM {table} WHERE `date` >= '2020-08-01'")

    by = ("day", "advertiser", "campaign", "ad", "name")
    names = (*by, "gross", "invalid", "valid", "amount", "waived", "unpriced")
    columns = ", ".join(names).replace("day", "CAST(`date` AS CHAR)").replace(" ad,", " ad_id,")
    until_equal(
        lambda: bills.comparable([dict(zip(names, row, strict=True)) for row in sql("ad_bill", columns)], by),
        month.bill(by),
    )
    reasons = month.bill(("day", "ad", "reason"))
    until_equal(
        lambda: set(sql("ad_reason", "CAST(`date` AS CHAR), ad_id, reason, invalid_count, waived")),
        {(*key, line["invalid"], line["waived"]) for key, line in reasons.items() if key[2]},
    )
    publishers = month.bill(("day", "ad", "publisher"))
    until_equal(
        lambda: set(
            sql("ad_publisher", "CAST(`date` AS CHAR), ad_id, publisher, click_count, invalid_count")
        ),
        {(day, ad, name or "unknown", n["valid"], n["invalid"]) for (day, ad, name), n in publishers.items()},
    )
    month.app.run("verify")


def listed(month, limit, **filters):
    clicks, cursor = [], ""
    while cursor is not None:
        answer = month.worker.get("/api/clicks", limit=limit, cursor=cursor, **filters)
        assert len(answer["clicks"]) <= limit and not answer["detail_gone"]
        clicks, cursor = clicks + answer["clicks"], answer["next"]
    return comparable(clicks)


def printed(console):
    """Each form of one listing. An open day and a final one have different orders."""
    arguments = ("clicks", "--from", DAYS[1], "--to", DAYS[2], "--invalid")
    table = [line.split() for line in console.run(*arguments).stdout.splitlines() if "河北" in line]
    rows = csv.reader(console.run(*arguments, "--csv").stdout.splitlines())
    return sorted(table), sorted(rows), comparable(console.json(*arguments)["clicks"])


def check_closing(month, console, page):
    before = printed(console)
    assert before[2] == month.clicks(DAYS[1:3], valid=False)
    assert len(before[0]) == len(before[1]) - 1 == len(before[2]) > 100

    console.run("days", "close", "--through", DAYS[2], "--yes")
    assert printed(console) == before
    everything = [DAY_BEFORE, *DAYS]
    for filters in FILTERS:
        expected = month.clicks(everything, **filters)
        assert listed(month, len(expected) // 4, **filters) == expected

    console.run("days", "close", "--through", DAYS[3], "--yes")
    written = month.app.topics.read(f"{month.app.id}-clicks")
    assert comparable(map(json.loads, written)) == month.clicks(everything)
    check_bill(month, console, page)
    expect(panel(page, "Bill").locator(".bill-heading .badge")).to_have_text("final")
    visit(page, month.worker, page="clicks", day=DAYS[2], of=BOT)
    assert Counter(row["reason"] for row in download(panel(page, "Single clicks"))) == {"blacklist": 40}


def check_a_trimmed_topic(month, console, page):
    topic = f"{month.app.id}-archive"
    # Kafka trims no topic that is only compacted.
    policy = ConfigResource(ConfigResourceType.TOPIC, topic, {"cleanup.policy": "compact,delete"})
    month.app.topics.admin(lambda admin: admin.alter_configs([policy]))
    [described] = month.app.topics.admin(lambda admin: admin.describe_topics([topic]))
    for partition in described["partitions"]:
        trim = {TopicPartition(topic, partition["partition"]): RecordsToDelete(-1)}
        month.app.topics.admin(lambda admin, trim=trim: admin.delete_records(trim))
    message = "Kafka has lost"
    until(lambda: message in console.error("clicks", "--day", DAYS[0]))
    visit(page, month.worker, page="clicks", day=DAYS[0])
    expect(panel(page, "Single clicks").get_by_role("alert")).to_contain_text(message)


def test_the_bill_of_the_files_equals_the_recount(month, console):
    # A report takes no commands, so a threshold between the two offenders stands for the unban.
    options = ["--threshold", THRESHOLD + 1, "--timezone", ZONE, "--fields", FIELDS, "--rules", month.rules]
    report = console.json("report", "clicks", month.file, "--ads", month.ads, *options)
    assert bills.comparable(report["bill"]) == month.bill(days=[DAY_BEFORE, *DAYS])
    assert sum(Decimal(line["amount"]) for line in report["bill"]) > 10**11


def test_closing_keeps_the_bill_and_each_click_and_their_loss_is_an_error(month, console, page):
    check_bill(month, console, page)
    expect(panel(page, "Bill")).to_contain_text("not final")
    check_closing(month, console, page)
    check_a_trimmed_topic(month, console, page)
