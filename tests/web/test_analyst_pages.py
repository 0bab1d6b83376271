"""The pages of bills, single clicks and rules, in a browser. The tests share one app, and go in order."""

import io
import re
from collections import Counter
from decimal import Decimal
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect
from pypdf import PdfReader

from tests.recount import bills
from tests.support import until_equal
from tests.web.browser import download, figure, panel, rows, visit
from tests.web.month import BOT, DAY_BEFORE, DAYS, RULES, Month
from tests.web.traffic import MARKUP, at

DAY = DAYS[2]
NUMBERS = ("gross", "invalid", "valid", "unpriced", "waived", "amount")


@pytest.fixture(scope="module")
def month(make_module_app, tmp_path_factory):
    return Month(make_module_app, tmp_path_factory.mktemp("month"), redis_url=None, mysql_url=None)


def press(within, name):
    within.get_by_role("link", name=name, exact=True).first.click()


def exact(text):
    return Decimal(text.replace(",", ""))


def lines_of(bill):
    """Each line's last name, and its figures."""
    return [(row[-7], [*map(exact, row[-6:])]) for row in rows(bill.locator("div.on-screen"))]


def largest_first(lines):
    ranked = sorted(lines.items(), key=lambda item: -item[1]["amount"])
    return [(key[-1], [line[name] for name in NUMBERS]) for key, line in ranked]


def requests_to(page, path):
    seen = []
    page.on("request", lambda request: urlsplit(request.url).path == path and seen.append(request.url))
    return seen


def test_a_bill_opens_from_the_advertisers_down_to_single_clicks(page, month):
    visit(page, month.worker, page="bill")
    bill = panel(page, "Bill")
    until_equal(lambda: lines_of(bill), largest_first(month.bill(["advertiser"])))
    [total] = month.bill(()).values()
    assert exact(figure(bill, "Amount").inner_text()) == total["amount"]
    expect(bill).to_contain_text(
        f"Still open, so clicks, bans, rules and prices may change the bill: {DAYS[0]}"
    )
    expect(bill).to_contain_text(f"{total['unpriced']} valid clicks have no cost")
    assert {row[0]: (int(row[1]), exact(row[2])) for row in rows(bill.locator(".stack"))} == {
        reason: (line["invalid"], line["waived"])
        for (reason,), line in month.bill(["reason"]).items()
        if reason
    }

    press(bill, "Borealis")
    dearest = ["A jet (6)", "A yacht (5)", "=Rain coats (3)", "4", "Samples (7)"]
    until_equal(lambda: [name for name, _ in lines_of(bill)], dearest)
    assert "month=2020-08" in page.url
    press(bill, "Amount")
    until_equal(lambda: [name for name, _ in lines_of(bill)], dearest[::-1])
    assert bills.comparable(download(bill), ["advertiser", "ad"]) == {
        key: line for key, line in month.bill(["advertiser", "ad"]).items() if key[0] == "Borealis"
    }

    press(bill, "=Rain coats (3)")
    line = month.bill(["ad", "day"])["3", DAYS[3]]
    until_equal(lambda: lines_of(bill), [(DAYS[3], [line[name] for name in NUMBERS])])
    bill.locator("div.on-screen td[data-label=Invalid] a").click()
    expected = [c for c in month.recount.verdicts([DAYS[3]]) if c["ad"] == "3" and not c["valid"]]
    until_equal(
        lambda: [row[2] for row in rows(panel(page, "Single clicks"))],
        [click["user"] for click in sorted(expected, key=lambda click: click["time_ms"])],
    )


def test_a_printed_bill_has_every_line_and_no_controls(page, month):
    visit(page, month.worker, page="bill", month="2020-08", advertiser="Acme", **{"bill.page": 2})
    lines = {key: line for key, line in month.bill().items() if key[0] == "Acme"}
    expect(panel(page, "Bill")).to_contain_text(f"101 to {len(lines)} of {len(lines)} lines")
    sheets = [sheet.extract_text() for sheet in PdfReader(io.BytesIO(page.pdf(format="A4"))).pages]
    text = " ".join(" ".join(sheets).split())
    for (*_, ad, _), line in lines.items():
        figures = [f"{line[name]}" for name in NUMBERS[:4]] + [f"{line[name]:,.6f}" for name in NUMBERS[4:]]
        assert text.count(" ".join([f"({ad})", *figures])) == 1
    assert "Acme" in text and "2020-08-01 to 2020-08-31 not final" in text and "double_click" in text
    assert len(sheets) > 1 and all("Unpriced" in sheet for sheet in sheets[:-1])
    assert not re.search("Download|Refresh|Overview|Previous|All advertisers", text)


def test_single_clicks_are_filtered_paged_and_saved(page, month):
    visit(page, month.worker, page="clicks", day=DAY)
    clicks, verdicts = panel(page, "Single clicks"), month.recount.verdicts([DAY])
    expect(clicks).to_contain_text(f"1 to 100 of {len(verdicts)} clicks")
    first = rows(clicks)
    press(clicks, "Next")
    expect(clicks).to_contain_text(f"101 to 200 of {len(verdicts)} clicks")
    saved = Counter((int(row["time_ms"]), row["user"], row["reason"] or None) for row in download(clicks))
    assert saved == Counter((click["time_ms"], click["user"], click["reason"]) for click in verdicts)
    press(clicks, "Previous")
    until_equal(lambda: [row[:3] for row in rows(clicks)], [row[:3] for row in first])

    for label, name, value in [
        ("Ad", "ad", "2"),
        ("User", "user", BOT),
        ("Publisher", "publisher", MARKUP),
        ("IP", "ip", "203.0.113.7"),
        ("Reason", "reason", "double_click"),
        ("Marked by", "rule", "hosting"),
    ]:
        clicks.get_by_label(label, exact=True).fill(value)
        page.keyboard.press("Enter")
        until_equal(lambda: len(rows(clicks)), len(month.clicks([DAY], **{name: value})))
        assert len(download(clicks)) == len(rows(clicks)) > 0
        clicks.get_by_title("Drop this filter").click()
        expect(clicks).to_contain_text("1 to 100")
    visit(page, month.worker, page="clicks", to=DAY, rule="hosting")
    marked = month.clicks([DAY_BEFORE, *DAYS[:3]], rule="hosting")
    expect(clicks).to_contain_text(f"1 to 100 of {len(marked)} clicks")
    clicks.get_by_label("IP", exact=True).fill("nowhere")
    page.keyboard.press("Enter")
    expect(clicks.get_by_role("alert")).to_have_text("IP: 'nowhere' is not an IP address")


def test_a_search_goes_on_through_empty_pages_and_is_not_repeated(page, month):
    held = []

    def slowly(route):
        """The first page is empty and the second short, as on a large day. The third waits."""
        asked = parse_qs(urlsplit(route.request.url).query)
        if "cursor" not in asked:
            return route.fulfill(json=route.fetch().json() | {"clicks": [], "next": "empty"})
        if asked["cursor"] == ["empty"]:
            url = route.request.url.replace("cursor=empty", "").replace("limit=100", "limit=3")
            return route.fulfill(response=route.fetch(url=url))
        return held.append(route)

    page.route("**/api/clicks?*", slowly)
    asked = requests_to(page, "/api/clicks")
    visit(page, month.worker, page="clicks", day=DAY, of=BOT)
    clicks = panel(page, "Single clicks")
    expect(clicks).to_contain_text("Still searching: 3 clicks found so far")
    until_equal(lambda: (len(rows(clicks)), len(held)), (3, 1))
    held.pop().continue_()
    until_equal(lambda: len({row[0] for row in rows(clicks)}), len(month.clicks([DAY], user=BOT)))
    page.wait_for_event("response", lambda response: "/api/days?day=" in response.url)
    assert len(asked) == 3 and "Still searching" not in clicks.inner_text()


def test_an_ad_has_the_name_of_the_day_that_is_shown(page, month):
    asked = requests_to(page, "/api/ads")
    visit(page, month.worker, page="counts", day=DAYS[1])
    expect(panel(page, "Counts")).to_contain_text("Spring shoes (1)")
    expect(panel(page, "Counts")).to_contain_text(f"{MARKUP} (2)")
    assert len(asked) == 1
    visit(page, month.worker, day=DAY, end=at(f"{DAY} 12:30"))
    for title in ("Top ads", "Trend"):
        expect(panel(page, title)).to_contain_text("A jet (6)")
    visit(page, month.worker, page="what-if", threshold=1000)
    expect(panel(page, "What-if")).to_contain_text("A yacht (5)")
    visit(page, month.worker, page="audit", user=BOT)
    expect(page.get_by_role("dialog").locator("tbody").first).to_contain_text("Summer shoes (1)")
    page.get_by_role("dialog").locator("td[data-label=Clicks] a").click()
    until_equal(lambda: len(rows(panel(page, "Single clicks"))), len(month.clicks([DAY], user=BOT)))
    assert month.worker.request("GET", "/api/ads?" + "&".join(f"ad={n}" for n in range(101))).status == 400


def test_the_rules_page_leads_from_each_rule_and_publisher_to_its_clicks(page, month):
    visit(page, month.worker, page="rules", day=DAY)
    rules, top, publishers = (panel(page, title) for title in ("Rules", "Marked most", "Publishers"))
    until_equal(
        lambda: rows(rules),
        [
            [row["rule"], row["mode"].replace("enforce", "enforced"), str(row["marked"]), str(row["invalid"])]
            for row in month.recount.rule_figures([DAY])
        ],
    )
    expect(rules.get_by_role("img")).to_be_visible()
    shares = {name or "unknown": line for (name,), line in month.bill(["publisher"], [DAY]).items()}
    until_equal(
        lambda: rows(publishers),
        [
            [name, str(gross), str(invalid), f"{invalid / gross:.1%}" + "*" * (gross < 100)]
            for name, line in sorted(shares.items(), key=lambda item: -item[1]["invalid"] / item[1]["gross"])
            for gross, invalid in [(line["gross"], line["invalid"])]
        ],
    )

    press(rules, "hosting")
    ips = Counter(click["ip"] for click, marks, _ in month.recount.marks([DAY]) if "hosting" in marks)
    ranking = top.locator(".stack", has=page.get_by_role("heading", name="IPs"))
    expect(ranking).to_contain_text(f"1 to 10 of {len(ips)} IPs")
    assert [int(clicks) for _, clicks in rows(ranking)] == sorted(ips.values(), reverse=True)[:10]
    assert {row["value"].strip(): int(row["marked"]) for row in download(top) if row["field"] == "ip"} == ips
    ip = rows(ranking)[0][0]
    ranking.locator("tbody a").first.click()
    until_equal(lambda: len(rows(panel(page, "Single clicks"))), ips[ip])

    visit(page, month.worker, page="rules", day=DAY)
    press(publishers, "news")
    reasons = Counter(c["reason"] for c in month.recount.verdicts([DAY]) if c.get("publisher") == "news")
    counts = panel(page, "Counts")
    until_equal(
        lambda: {row[0]: int(row[1]) for row in rows(counts)},
        {reason or "valid": clicks for reason, clicks in reasons.items()},
    )
    counts.locator("tr", has_text="double_click").locator("td[data-label=Invalid] a").click()
    until_equal(lambda: len(rows(panel(page, "Single clicks"))), reasons["double_click"])


@pytest.mark.parametrize("choices", [{"page": "bill", "by": "day"}, {"page": "clicks"}, {"page": "rules"}])
def test_nothing_is_off_a_phones_screen(page, month, choices):
    page.set_viewport_size({"width": 375, "height": 700})
    visit(page, month.worker, day=DAY, rule="hosting", **choices)
    expect(page.get_by_text("Read at")).to_be_visible()
    overflows = (
        "(all) => all.filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.outerHTML)"
    )
    assert page.locator("html, .scroll").evaluate_all(overflows) == []


def test_a_changed_file_is_tried_and_applied_and_an_open_bill_turns_stale(page, month):
    other = page.context.new_page()
    asked = requests_to(other, "/api/bill")
    visit(other, month.worker, page="bill", month="2020-08")
    expect(other.get_by_text("Read at")).to_be_visible()

    visit(page, month.worker, page="rules", day=DAY)
    editor = panel(page, "Change the rules")
    area, try_ = editor.get_by_label("Rules file", exact=True), editor.get_by_role("button", name="Try")
    expect(area).to_have_value(RULES)
    area.fill(wrong := RULES.replace('"10s"', '"soon"'))
    press(page, "Audit")
    page.go_back()
    page.reload()
    expect(area).to_have_value(wrong)
    try_.click()
    expect(editor.get_by_role("alert")).to_contain_text("line 4")
    assert area.evaluate("(a) => a.value.slice(a.selectionStart, a.selectionEnd)") == 'within = "soon"'

    area.fill(text := RULES.replace('["203.0.113.0/24"]\nmode = "shadow"', '"lists/hosting.txt"'))
    file = {"name": "hosting.txt", "mimeType": "text/plain", "buffer": "192.0.2.0/29".encode("utf-16")}
    editor.get_by_label("Add lists").set_input_files(file)
    expect(editor.get_by_role("alert")).to_contain_text("hosting.txt is not UTF-8")
    editor.get_by_label("Add lists").set_input_files(file | {"buffer": b"\xef\xbb\xbf192.0.2.0/29\r\n"})
    expect(editor.get_by_role("button", name="Drop hosting.txt")).to_be_visible()
    try_.click()
    before = month.recount.ledger()
    month.recount.apply(text, {"lists/hosting.txt": ["192.0.2.0/29"]})
    expect(figure(editor, "Invalid clicks")).to_have_text(
        f"+{month.recount.ledger()['invalid'] - before['invalid']}"
    )
    assert [[cell.split(" → ")[-1] for cell in row[2:]] for row in rows(editor)] == [
        [str(row["marked"]), str(row["invalid"])] for row in month.recount.rule_figures()
    ]
    assert month.worker.get("/api/ledger")["ledger"] == before
    area.fill(text + "# A note.\n")
    expect(editor).to_contain_text("Stale: the file has changed")

    # The first answer is lost on its way back.
    page.route("**/api/rules", lambda route: (route.fetch(), route.abort()), times=1)
    editor.get_by_label("Reason").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(editor).to_contain_text("Not confirmed")
    expect(editor).to_contain_text("Version 2 is in force.")
    month.settle()
    expect(editor).to_contain_text("The list lists/hosting.txt stays as it is, with 1 item.")
    expect(panel(page, "Versions").locator("tbody tr")).to_contain_text(
        [f"{MARKUP}Changed: hosting", "the first"]
    )

    expect(other.get_by_text("These days have changed since")).to_be_visible()
    assert len(asked) == 1
    other.get_by_role("button", name="Refresh").click()
    until_equal(lambda: lines_of(panel(other, "Bill")), largest_first(month.bill(["advertiser"])))
    expect(other.get_by_text("Stale")).to_be_hidden()


def test_evidence_names_the_rule_that_bans_and_leads_to_its_clicks(page, month):
    text = '[rules.spread]\nkind = "limit"\nby = ["user"]\nover = 30\nper = "1h"\nvoid = "ban"'
    month.worker.post("/api/rules", {"text": RULES + text, "reason": "a ban"})
    month.recount.apply(RULES + text)
    month.settle()
    assert month.recount.rule_offences() == {(BOT, DAY, "spread")}
    visit(page, month.worker, page="audit", user=BOT)
    drawer, marked = page.get_by_role("dialog"), len(month.clicks([DAY], rule="spread"))
    until_equal(lambda: rows(drawer)[:1], [[DAY, "spread", "Over 30 clicks in 1 h", f"{DAY} 12:00:00"]])
    expect(drawer).to_contain_text(f"Invalid by reason: spread {marked}")
    press(drawer, "spread")
    until_equal(lambda: len(rows(panel(page, "Single clicks"))), marked)


def test_a_final_day_says_that_its_single_clicks_are_gone(page, month):
    month.worker.post("/api/days/close", {"through": DAY_BEFORE})
    until_equal(lambda: month.worker.get("/api/days")["days"][0]["final"], True)
    gone = f"are gone, unless ADFLOW_KEEP_CLICKS was on: {DAY_BEFORE}."
    visit(page, month.worker, page="clicks", to=DAYS[0])
    clicks = panel(page, "Single clicks")
    expect(clicks).to_contain_text(gone)
    expect(clicks).to_contain_text(f"1 to 100 of {len(month.clicks(DAYS[:1]))} clicks")
    visit(page, month.worker, page="clicks", day=DAY_BEFORE)
    expect(clicks).to_contain_text("Their counts by reason are kept.")
    visit(page, month.worker, page="rules", day=DAY_BEFORE, rule="hosting")
    expect(panel(page, "Marked most")).to_contain_text("cannot be ranked")
    visit(page, month.worker, page="bill", month="2020-07")
    expect(page.locator(".bill-heading p")).to_have_text("2020-07-01 to 2020-07-31 final")
