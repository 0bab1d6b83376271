"""The bill, revenue by publisher, prices, adjustments and suspects."""

import io
import re
from decimal import Decimal

import pytest
from playwright.sync_api import expect
from pypdf import PdfReader

from tests.recount import bills
from tests.support import until_equal
from tests.web.browser import column, download, enter, figure, panel, press, requests_to, rows, visit
from tests.web.dashboard.data import FINAL_DAYS, click
from tests.web.month import ADS, DAYS, RULES
from tests.web.traffic import at

NUMBERS = ("gross", "invalid", "valid", "waived", "amount")
JULY = {"from": FINAL_DAYS[0], "to": FINAL_DAYS[-1]}
CORRECTED = [(*row[:4], "0.7", None) if row[0] == "4" else row for row in ADS]


def exact(text):
    return Decimal(text.replace(",", "").replace("−", "-"))


def lines_of(bill, label):
    found = column(bill.locator(".lines"), label, *map(str.capitalize, NUMBERS))
    return [(name, [*map(exact, figures)]) for name, *figures in found]


def largest_first(lines):
    ranked = sorted(lines.items(), key=lambda item: -item[1]["amount"])
    return [(key[-1] or "unknown", [line[name] for name in NUMBERS]) for key, line in ranked]


def shown(bill, label):
    return exact(figure(bill, label).inner_text())


def printed(page):
    sheets = [sheet.extract_text() for sheet in PdfReader(io.BytesIO(page.pdf(format="A4"))).pages]
    return " ".join(" ".join(sheets).split())


def test_a_bill_opens_from_the_advertisers_down_to_single_clicks(page, site):
    visit(page, site.worker, page="bill", day=DAYS[0])
    bill = panel(page, "Bill")
    until_equal(lambda: lines_of(bill, "Advertiser"), largest_first(site.bill(["advertiser"])))
    assert {row[0]: (int(row[1]), exact(row[2])) for row in rows(bill.locator(".stack"))} == {
        reason: (line["invalid"], line["waived"])
        for (reason,), line in site.bill(["reason"]).items()
        if reason
    }
    press(bill, "Borealis")
    dearest = ["A jet (6)", "A yacht (5)", "=Rain coats (3)", "4", "Samples (7)"]
    until_equal(lambda: column(bill, "Ad"), dearest)
    press(bill, "Amount")
    until_equal(lambda: column(bill, "Ad"), dearest[::-1])
    saved = download(bill)
    assert {row["final"].lower() for row in saved} == {"false"}
    assert bills.comparable(saved, ["advertiser", "ad"]) == {
        key: line for key, line in site.bill(["advertiser", "ad"]).items() if key[0] == "Borealis"
    }
    press(bill, "=Rain coats (3)")
    until_equal(lambda: column(bill, "Day"), [DAYS[3]])
    bill.locator(".lines td[data-label=Invalid] a").click()
    expected = [each for each in site.recount.verdicts([DAYS[3]]) if each["ad"] == "3" and not each["valid"]]
    users = [each["user"] for each in sorted(expected, key=lambda each: each["time_ms"])]
    until_equal(lambda: column(panel(page, "Single clicks"), "User"), users)


def test_revenue_by_publisher_equals_the_recount(page, site):
    visit(page, site.worker, page="bill", month="2020-08")
    press(page, "Publishers")
    revenue = panel(page, "Revenue by publisher")
    until_equal(lambda: lines_of(revenue, "Publisher"), largest_first(site.bill(["publisher"])))


def test_a_printed_bill_has_every_line_and_no_controls(page, site):
    visit(page, site.worker, page="bill", month="2020-08", advertiser="Acme", **{"bill.page": 2})
    lines = {key: line for key, line in site.bill().items() if key[0] == "Acme"}
    expect(panel(page, "Bill")).to_contain_text(f"101 to {len(lines)} of {len(lines)} lines")
    text = printed(page)
    for (*_, ad, _), line in lines.items():
        figures = [f"{line[name]}" for name in NUMBERS[:3]] + [f"{line[name]:,.6f}" for name in NUMBERS[3:]]
        assert re.search(rf"\({ad}\) [^()]*{' '.join(figures)}", text), ad
    assert "Acme" in text and "2020-08-01 to 2020-08-31 not final" in text and "double_click" in text
    assert not re.search("Download|Refresh|Overview|Previous|All advertisers", text)


def test_a_corrected_price_reaches_an_open_bill_and_an_earlier_version_can_be_restored(
    page, site, same_prices
):
    other, before = page.context.new_page(), site.in_force("ads")["version"]
    visit(other, site.worker, page="bill", month="2020-08", ad=4)
    [old], [new] = (
        bills.bill(
            [each for each in site.recount.verdicts(DAYS) if each["ad"] == "4"], lambda _, ads=ads: ads, ()
        ).values()
        for ads in (ADS, CORRECTED)
    )
    until_equal(lambda: shown(other, "Amount"), old["amount"])

    visit(page, site.worker, page="prices", ad=4)
    editor = panel(page, "Change the prices")
    editor.get_by_label("prices file").fill(bills.as_csv(CORRECTED))
    enter(editor, "Reason", "a missing digit")
    expect(page.get_by_role("dialog").locator(".difference .good")).to_have_text(["+4,,,Borealis,0.7,"])
    press(page, "Yes, apply")
    expect(panel(page, "Versions").locator("tbody tr").first).to_contain_text("a missing digit")
    until_equal(lambda: column(panel(page, "Prices"), "Ad", "Price"), [("4", "0.70")])

    def is_renewed():
        if other.get_by_text("Stale").count():
            press(other, "Refresh")
        return shown(other, "Amount")

    until_equal(is_renewed, new["amount"])
    press(panel(page, "Versions"), f"Version {before}")
    press(page, "Restore as a draft")
    expect(editor.get_by_label("prices file")).to_have_value(bills.as_csv(ADS))


@pytest.mark.slow
def test_a_dear_bill_is_marked_stale_on_screen_and_on_paper_only_when_its_own_days_change(page, site):
    def slowly(route):
        response = route.fetch()
        page.wait_for_timeout(1600)
        route.fulfill(response=response)

    site.send(click(at(f"2020-09-{day} 11:00"), "first", 1) for day in ("09", "10", "11"))
    page.route("**/api/bill?*", slowly)
    asked = requests_to(page, "/api/bill")
    visit(page, site.worker, page="bill", **{"from": "2020-09-10", "to": "2020-09-10"})
    bill = panel(page, "Bill")
    expect(figure(bill, "Amount")).to_have_text("0.55")
    site.send(click(at(f"{day} 12:00"), "first", 1) for day in ("2020-09-09", "2020-09-11"))
    for _ in range(2):
        page.wait_for_event("response", lambda response: "/api/change-tokens" in response.url)
    page.wait_for_timeout(2100)
    expect(bill).not_to_contain_text("Stale", timeout=1)
    site.send([click(at("2020-09-10 13:00"), "second", 1)])
    expect(bill).to_contain_text("Stale")
    assert "Stale" in printed(page) and len(asked) == 1
    press(bill, "Refresh")
    expect(figure(bill, "Amount")).to_have_text("1.10")
    expect(bill).not_to_contain_text("Stale")


def test_closing_a_bills_empty_days_shows_on_it(page, site):
    visit(page, site.worker, page="bill", **{"from": FINAL_DAYS[0], "to": "2020-07-20"})
    state = page.locator(".bill-heading .badge")
    expect(state).to_have_text("not final")
    site.worker.post("/api/days/close", {"through": "2020-07-20"})
    expect(state.get_by_text("final", exact=True).or_(page.get_by_text("Stale"))).to_be_visible()


def test_a_suspect_leads_to_its_clicks_and_a_credit_which_is_on_the_bill_until_undone(
    page, site, no_adjustments
):
    own = [each for each in site.recount.verdicts(FINAL_DAYS) if each["user"] == "clockwork"]
    worth = len(own) * Decimal("0.4")
    visit(page, site.worker, page="suspects", **JULY)
    finding = page.get_by_role("article", name="metronome clockwork")
    expect(finding).to_contain_text(f"{worth:.2f} for {len(own)} valid clicks")
    expect(finding.get_by_role("img").locator(".pairs > div")).to_have_count(len(FINAL_DAYS))
    press(finding, "Show its clicks")
    until_equal(lambda: column(panel(page, "Single clicks"), "User"), ["clockwork"] * len(own))
    page.go_back()
    press(finding, "Prepare a credit")
    press(page, "Preview")
    question = page.get_by_role("dialog")
    until_equal(lambda: rows(question), [["Acme", str(len(own)), f"−{worth:.2f}"]])
    expect(question.get_by_label("Reason")).to_have_value("Suspect: metronome")
    press(question, "Yes, make it")
    until_equal(lambda: column(panel(page, "Adjustments"), "Amount")[:1], [f"−{worth:.2f}"])

    visit(page, site.worker, page="bill", **JULY)
    bill, amount = panel(page, "Bill"), site.bill(["advertiser"], FINAL_DAYS)[("Acme",)]["amount"]
    line = (f"{amount:.2f}", f"−{worth:.2f}", f"{amount - worth:.2f}")
    until_equal(lambda: column(bill, "Amount", "Adjusted", "Net")[:1], [line])
    assert " ".join(line) in printed(page)
    [saved] = [row for row in download(bill) if row["advertiser"] == "Acme"]
    assert (exact(saved["adjusted"]), exact(saved["net"]), saved["final"].lower()) == (
        -worth,
        amount - worth,
        "true",
    )

    visit(page, site.worker, page="adjustments")
    page.get_by_role("button", name="Undo").first.click()
    question.get_by_label("Reason").fill("our own monitor")
    press(question, "Yes, make it")
    until_equal(lambda: column(panel(page, "Adjustments"), "Amount")[:2], [f"{worth:.2f}", f"−{worth:.2f}"])


def test_a_reprice_shows_its_money_first(page, site, same_prices, no_adjustments):
    site.apply("ads", bills.as_csv(CORRECTED))
    valid = site.bill(["ad"], FINAL_DAYS)[("4",)]["valid"]
    before = site.worker.get("/api/adjustments")["adjustments"]
    visit(page, site.worker, page="adjustments", kind="reprice", **JULY)
    enter(page, "Ad", "4")
    question = page.get_by_role("dialog")
    until_equal(lambda: rows(question), [["Borealis", str(valid), f"{valid * Decimal('0.63'):.2f}"]])
    press(question, "Cancel")
    assert site.worker.get("/api/adjustments")["adjustments"] == before


def test_a_suspect_on_open_days_leads_to_a_prepared_rule(page, site):
    days = {"from": "2020-09-15", "to": "2020-09-15"}
    site.send(click(at("2020-09-15 03:00") + 61_300 * n, "ticker", 1 + n % 4) for n in range(60))
    visit(page, site.worker, page="suspects", **days)
    press(page.get_by_role("article", name="metronome ticker"), "Prepare a rule")
    editor = panel(page, "Change the rules")
    expect(editor.get_by_label("rules file")).to_have_value(RULES)
    press(editor, "Add it to the draft")
    press(editor, "Try")
    expect(figure(editor, "Invalid clicks")).to_have_text("+60")
