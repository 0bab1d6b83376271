"""The overview, counts, single clicks, keywords and sessions, and what holds on every page."""

import re
from collections import Counter
from decimal import Decimal
from urllib.parse import parse_qs, urlsplit

import pyarrow.parquet
import pytest
from playwright.sync_api import expect

from tests.support import until, until_equal
from tests.web.browser import column, download, enter, figure, panel, press, requests_to, rows, settle, visit
from tests.web.dashboard.data import (
    CONVERSIONS,
    DAY,
    IMPRESSIONS,
    LAST_MS,
    LONG_ID,
    PLAIN_DAY,
    STRAY_CONVERSIONS,
    action,
    click,
)
from tests.web.month import BOT, DAYS
from tests.web.traffic import MARKUP, THRESHOLD, at

PAGES = ["overview", "bill", "revenue", "prices", "adjustments", "suspects", "rules", "blacklist", "what-if"]
PAGES += ["counts", "clicks", "keywords", "sessions", "health", "audit"]


def tiles(page):
    read = """tiles => tiles.map((tile) => [tile.querySelector("h3 bdi").textContent,
        [...tile.querySelectorAll("li")].map((row) =>
            [[...row.querySelectorAll("bdi")].at(-1).textContent, +row.lastChild.textContent])])"""
    found = panel(page, "Top ads").locator(".tile").evaluate_all(read)
    return {region: list(map(tuple, ads)) for region, ads in found}


def top_on(site, day, by="area"):
    return {region: ads for (each, region), ads in site.recount.top(by).items() if each == day}


def chips(trend):
    read = """chips => chips.map((chip) =>
        [[...chip.querySelectorAll("bdi")].at(-1).textContent, +chip.querySelector("b").textContent])"""
    return dict(trend.locator(".chip:has(b)").evaluate_all(read))


def hour_of(site, end_ms):
    return {ad: sum(counts) for ad, counts in site.recount.trend(end_ms).items()}


def test_the_first_screen_has_the_money_what_needs_a_person_and_the_days_figures(page, site):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    visit(page, site.worker, day=DAY)
    [total] = site.bill(()).values()
    for label, name in (("Earned", "amount"), ("Waived", "waived")):
        expect(figure(panel(page, "The month"), label)).to_be_in_viewport()
        assert Decimal(figure(page, label).inner_text().replace(",", "")) == total[name]
    expect(panel(page, "Needs you")).to_contain_text(f"{total['unpriced']} valid clicks with no price")
    expect(panel(page, "Needs you")).to_be_in_viewport()
    for name, value in site.recount.ledger(site.rejected).items():
        expect(figure(panel(page, "Ledger"), name.replace("_", " ").capitalize())).to_have_text(f"{value:,}")
    until_equal(lambda: tiles(page), top_on(site, DAY))
    page.get_by_label("Day", exact=True).select_option(PLAIN_DAY)
    until_equal(
        lambda: column(panel(page, "Near the limit"), "User", "Clicks"), [("keen", f"18 / {THRESHOLD}")]
    )
    expect(panel(page, "Top keywords").locator("li")).to_have_text(["火锅2", f"{MARKUP}1"])
    expect(page.locator("#pulse")).to_contain_text("Asia/Shanghai")
    assert [url for url in asked if not url.startswith(site.worker.url)] == []


def test_the_trend_shows_any_hour_and_choosing_an_ad_keeps_the_hour(page, site):
    visit(page, site.worker, day=PLAIN_DAY)
    trend = panel(page, "Trend")
    until_equal(lambda: chips(trend), hour_of(site, LAST_MS))
    # This ad's own last hour ends at 09:00.
    trend.get_by_role("link", name="Offer 101").click()
    until_equal(lambda: chips(trend), {"101": 1})
    expect(trend).to_contain_text(f"{PLAIN_DAY} 08:31 to 09:30")
    trend.get_by_label("Ad", exact=True).fill("Summer shoes")
    trend.get_by_role("link", name="The hour before").click(delay=100)
    until_equal(lambda: chips(trend), {"1": hour_of(site, LAST_MS - 3_600_000)["1"]})
    trend.get_by_label("Hour ending").fill(f"{PLAIN_DAY}T09:30")
    expect(trend).to_contain_text("08:31 to 09:30")
    plot = trend.locator(".u-over")
    plot.hover(position={"x": plot.bounding_box()["width"] - 2, "y": 20})
    expect(trend.locator(".tip")).to_have_text(f"09:30Summer shoes (1){site.recount.trend(LAST_MS)['1'][-1]}")
    press(trend, "Go live")
    expect(trend).to_contain_text("No valid clicks in this hour")


def test_an_area_opens_down_to_the_city_and_the_link_can_be_shared(page, site):
    visit(page, site.worker, day=PLAIN_DAY)
    press(page, "华北")
    provinces = top_on(site, PLAIN_DAY, "province")
    until_equal(lambda: tiles(page), {name: provinces[name] for name in ("河北", "北京")})
    press(page, "北京")
    counts = site.recount.counts().items()
    expected = sorted(
        (city, str(gross)) for (*where, city, _), (gross, _) in counts if where == [PLAIN_DAY, "北京"]
    )
    other = page.context.new_page()
    until_equal(lambda: sorted(column(panel(page, "Counts"), "City", "Gross")), expected)
    other.goto(page.url)
    until_equal(lambda: sorted(column(panel(other, "Counts"), "City", "Gross")), expected)


def test_counts_sum_by_any_field_with_rates_and_lead_to_their_clicks(page, site):
    visit(page, site.worker, page="counts", day=PLAIN_DAY, ad=1)
    counts = panel(page, "Counts")
    valid = [each for each in site.recount.verdicts([PLAIN_DAY]) if each["ad"] == "1" and each["valid"]]
    converted = sum(each.get("id") in {f"plain{n}" for n in range(CONVERSIONS)} for each in valid)
    rates = (f"{len(valid) / IMPRESSIONS:.2%}", f"{converted / len(valid):.2%}")
    until_equal(lambda: column(counts, "CTR", "Conversion rate"), [rates])
    until_equal(lambda: column(panel(page, "Conversions"), "With no click"), [str(STRAY_CONVERSIONS)])
    counts.get_by_label("By", exact=True).select_option("x_app")
    counts.get_by_label("And by").select_option("advertiser")
    expected = {(app, "Acme", str(n)) for app, n in Counter(each["x_app"] for each in valid).items()}
    until_equal(lambda: set(column(counts, "x_app", "Advertiser", "Valid")), expected)

    visit(page, site.worker, page="counts", day=DAY, by="ip")
    ip, invalid = until(
        lambda: next(
            (
                row
                for row in column(counts, "IP", "Invalid")
                if row[0] and row[0][0].isdigit() and row[1] != "0"
            ),
            None,
        )
    )
    counts.locator("tr", has=page.get_by_text(ip, exact=True)).locator("[data-label=Invalid] a").click()
    assert int(invalid) == len(site.clicks([DAY], ip=ip, valid=False))
    until_equal(lambda: column(panel(page, "Single clicks"), "IP"), [ip] * int(invalid))


@pytest.mark.slow
def test_single_clicks_are_filtered_paged_and_saved_as_csv_and_parquet(page, site):
    visit(page, site.worker, page="clicks", day=DAY)
    clicks, verdicts = panel(page, "Single clicks"), site.recount.verdicts([DAY])
    expect(clicks).to_contain_text(f"1 to 100 of {len(verdicts)} clicks")
    press(clicks, "Next")
    expect(clicks).to_contain_text(f"101 to 200 of {len(verdicts)} clicks")
    saved = Counter((int(row["time_ms"]), row["user"], row["reason"] or None) for row in download(clicks))
    assert saved == Counter((each["time_ms"], each["user"], each["reason"]) for each in verdicts)
    with page.expect_download() as started:
        press(clicks, "Parquet")
    assert started.value.suggested_filename.endswith(".parquet")
    users = pyarrow.parquet.read_table(started.value.path())["user"].to_pylist()
    assert Counter(users) == Counter(each["user"] for each in verdicts)
    for label, name, value in [
        ("User", "user", BOT),
        ("Publisher", "publisher", MARKUP),
        ("Marked by", "rule", "hosting"),
    ]:
        enter(clicks, label, value)
        until_equal(lambda: len(rows(clicks)), len(site.clicks([DAY], **{name: value})))
        clicks.get_by_title("Drop this filter").click()
        expect(clicks).to_contain_text("1 to 100")


def test_a_search_goes_on_through_empty_pages_and_is_not_repeated(page, site):
    held = []

    def slowly(route):
        """The first page is empty and the second short, as on a large day. The third waits."""
        asked = parse_qs(urlsplit(route.request.url).query)
        if "cursor" not in asked:
            response = route.fetch()
            return route.fulfill(response=response, json=response.json() | {"clicks": [], "next": "empty"})
        if asked["cursor"] == ["empty"]:
            url = route.request.url.replace("cursor=empty", "").replace("limit=100", "limit=3")
            return route.fulfill(response=route.fetch(url=url))
        return held.append(route)

    page.route("**/api/clicks?*", slowly)
    asked = requests_to(page, "/api/clicks")
    visit(page, site.worker, page="clicks", day=DAY, of=BOT)
    clicks = panel(page, "Single clicks")
    expect(clicks).to_contain_text("Still searching: 3 clicks found so far")
    until_equal(lambda: (len(rows(clicks)), len(held)), (3, 1))
    held.pop().continue_()
    until_equal(lambda: len(set(column(clicks, "Time"))), len(site.clicks([DAY], user=BOT)))
    page.wait_for_event("response", lambda response: "/api/change-tokens" in response.url)
    assert len(asked) == 3 and "Still searching" not in clicks.inner_text()


@pytest.mark.parametrize(
    ("name", "title", "label", "text", "key"),
    [
        ("counts", "Counts", "Ad", "4", "ad"),
        ("clicks", "Single clicks", "Publisher", "games", "publisher"),
        ("bill", "Bill", "Advertiser", "Borealis", "advertiser"),
        ("prices", "Prices", "Ad", "3", "ad"),
    ],
)
def test_a_filter_that_was_just_typed_holds_for_the_download(page, worker, name, title, label, text, key):
    visit(page, worker, page=name, day=DAY)
    settle(page)
    panel(page, title).get_by_label(label, exact=True).fill(text)
    assert {row[key] for row in download(panel(page, title))} == {text}


@pytest.mark.slow
def test_an_ad_has_the_name_of_its_day_on_screen_and_in_every_download(page, worker):
    for day, name in ((DAYS[1], "Spring shoes"), (DAY, "Summer shoes")):
        visit(page, worker, page="counts", day=day)
        expect(panel(page, "Counts")).to_contain_text(f"{name} (1)")
        assert ("1", name) in [(row["ad"], row["name"]) for row in download(panel(page, "Counts"))]
    visit(page, worker, day=PLAIN_DAY)
    assert ("1", "Summer shoes") in [(row["ad"], row["name"]) for row in download(panel(page, "Top ads"))]
    assert [row["name"] for row in download(panel(page, "Near the limit"))] == [MARKUP]
    visit(page, worker, page="blacklist")
    assert (BOT, "Summer shoes") in [(row["user"], row["name"]) for row in download(panel(page, "Blacklist"))]


def test_names_work_in_filters_with_suggestions_and_a_misspelt_one_is_no_empty_answer(page, site):
    visit(page, site.worker, page="bill", month="2020-08")
    bill = panel(page, "Bill")
    advertiser = bill.get_by_label("Advertiser", exact=True)
    advertiser.fill("acm")
    until_equal(
        lambda: advertiser.evaluate("(input) => [...input.list.options].map((each) => each.value)"), ["Acme"]
    )
    enter(bill, "Advertiser", "acme")
    expect(bill).to_contain_text("Acme")
    expect(bill).not_to_contain_text("No clicks.")
    enter(bill, "Advertiser", "Acne")
    expect(bill.get_by_role("alert")).to_contain_text(re.compile("^Advertiser: .*Acme"))
    expect(figure(bill, "Amount")).to_have_count(0)

    visit(page, site.worker, page="clicks", day=DAY)
    clicks = panel(page, "Single clicks")
    enter(clicks, "Ad", "Samples")
    until_equal(lambda: column(clicks, "Ad"), ["Samples (7)"] * len(site.clicks([DAY], ad="7")))
    enter(clicks, "Marked by", "hostign")
    expect(clicks.get_by_role("alert")).to_contain_text(re.compile("^Marked by: .*hosting"))
    visit(page, site.worker, page="audit", actor="ADFLOW_API_TOKN")
    expect(panel(page, "Audit").get_by_role("alert")).to_contain_text(re.compile("^Who: .*ADFLOW_API_TOKEN"))


def test_a_wrong_value_gets_a_plain_message_which_goes_when_it_is_mended(page, worker):
    for choices, message in [
        ({"page": "clicks", "day": DAY, "ip": "nowhere"}, "^IP: 'nowhere' is not"),
        ({"page": "what-if", "threshold": "many"}, "^Threshold: 'many' is not a whole number$"),
        ({"page": "sessions", "task": "x"}, "^'x' is not an id that adflow gave$"),
    ]:
        visit(page, worker, **choices)
        expect(page.locator("main").get_by_role("alert")).to_have_text(re.compile(message))
    page.route("**/api/counts?*csv=*", lambda route: route.fulfill(status=503, json={"error": "Busy"}))
    visit(page, worker, page="counts", day=DAY)
    counts = panel(page, "Counts")
    press(counts, "Download CSV")
    expect(counts.get_by_role("alert")).to_have_text("Nothing was saved. Busy")
    enter(counts, "Ad", "1")
    expect(counts.get_by_role("alert")).to_have_count(0)


@pytest.mark.slow
def test_it_follows_a_new_day_on_its_first_page_and_keeps_typed_text(page, site):
    day = "2020-10-01"
    site.send([click(at(f"{day} 12:00"), f"new{ad}", ad) for ad in range(100, 220)])
    visit(page, site.worker, page="counts")
    counts, typing = panel(page, "Counts"), page.context.new_page()
    press(counts, "Next")
    expect(counts).to_contain_text("101 to 120 of 120 rows")
    copied = until(lambda: f"day={day}" in page.evaluate("location.href") and page.evaluate("location.href"))
    visit(typing, site.worker, page="counts")
    typing.get_by_label("Publisher", exact=True).fill("half a nam")
    site.send([click(at("2020-10-02 12:00"), "newer", 4)])
    until_equal(lambda: column(counts, "Ad"), ["4"])
    until_equal(lambda: column(panel(typing, "Counts"), "Ad"), ["4"])
    expect(typing.get_by_label("Publisher", exact=True)).to_have_value("half a nam")
    later = page.context.new_page()
    later.goto(copied)
    expect(panel(later, "Counts")).to_contain_text("101 to 120 of 120 rows")
    visit(later, site.worker, page="counts", day="2020-10-02", **{"counts.page": 9})
    until_equal(lambda: column(panel(later, "Counts"), "Ad"), ["4"])


def test_a_session_task_saves_a_categorys_rows_and_is_stale_only_for_its_own_dates(page, site):
    dates = {"startDate": PLAIN_DAY, "endDate": PLAIN_DAY}
    until(lambda: site.worker.post("/api/sessions", dates)["categories"][0]["clicks"] == 3)
    visit(page, site.worker, page="sessions")
    form, results = panel(page, "Session task"), panel(page, "Session statistics")
    form.get_by_label("Youngest").fill("50")
    enter(form, "Oldest", "20")
    expect(form.get_by_role("alert")).to_have_text("Youngest (50) is past Oldest (20); swap them")
    for label, value in {"Youngest": "", "Oldest": "", "First day": PLAIN_DAY, "Last day": PLAIN_DAY}.items():
        form.get_by_label(label).fill(value)
    expect(form.get_by_role("alert")).to_have_count(0)
    enter(form, "Clicked categories", "5, 8")
    expect(results).to_contain_text("3 sessions")
    page.reload()
    expect(form.get_by_label("Clicked categories")).to_have_value("5, 8")
    assert rows(results)[:3] == [["5", "3", "0", "0"], ["7", "1", "0", "0"], ["8", "1", "0", "0"]]
    saved = download(results.locator(".stack", has_text="Top sessions of category"))
    assert [(row["category"], row["session"], row["clicks"]) for row in saved] == [
        ("5", "s1", "2"),
        ("5", "s2", "1"),
    ]
    assert not {"orders", "payments"} & saved[0].keys()

    site.app.send("action", [action("outside", at("2020-09-20 12:00"))])
    until(lambda: site.worker.post("/api/sessions", {"startDate": "2020-09-20"})["sessions"] == 1)
    page.reload()
    expect(results).to_contain_text(", run at")
    expect(results).not_to_contain_text("Stale")
    site.app.send("action", [action("inside", LAST_MS)])
    expect(results).to_contain_text("Stale: 1 record came in")


def test_one_reasons_rejects_one_days_keywords_and_the_parts_of_enrichment(page, worker):
    visit(page, worker, page="health")
    for name in ("Read", "Rejected"):
        expect(figure(panel(page, "Enrichment"), name)).to_have_text("1")
    panel(page, "Rejects").locator("li", has_text="enrichment").get_by_role("link").click()
    expect(panel(page, "Rejects").locator(".listing tbody tr")).to_have_text([re.compile("{no event")])
    visit(page, worker, page="keywords")
    assert [row["keyword"] for row in download(panel(page, "Keywords"))] == ["火锅", MARKUP]
    page.get_by_label("Only this day").fill(DAY)
    expect(panel(page, "Keywords")).to_contain_text(f"No searches on {DAY}")


# The least ratio of any text's colour to what lies behind it, by the formula of WCAG.
CONTRAST = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const light = (colours) => {
        for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
            .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (element) =>
        element ? [...behind(element.parentElement), getComputedStyle(element).backgroundColor] : [];
    const hasText = (element) =>
        [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
    return [...document.querySelectorAll("body *:not(option)")].filter(hasText).map((element) => {
        const pair = [light(behind(element)), light([getComputedStyle(element).color])];
        return [Math.max(...pair) / Math.min(...pair), element.outerHTML.slice(0, 100)];
    }).sort((a, b) => a[0] - b[0])[0];
}"""
OVERFLOWS = """() => [...document.querySelectorAll("html, .scroll, .panel")]
    .filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.outerHTML.slice(0, 200))"""


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_legible_fits_any_screen_and_reads_no_id_as_markup(page, worker, name):
    own = {"rules": {"rule": "double_click"}, "what-if": {"threshold": 0}, "bill": {"by": "ad"}}
    own |= {"counts": {"by": "ad,publisher"}, "clicks": {"of": LONG_ID}}
    visit(page, worker, page=name, day=PLAIN_DAY, **own.get(name, {}))
    settle(page)
    assert page.locator("main :is(img, script, .problem)").all_text_contents() == []
    for scheme, width in (("light", 1280), ("dark", 360)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 740})
        until_equal(lambda: page.evaluate(OVERFLOWS), [])
        ratio, element = page.evaluate(CONTRAST)
        assert ratio >= 4.5, element
