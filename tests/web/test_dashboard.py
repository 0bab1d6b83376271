"""The dashboard in Chromium, on a real worker."""

import re
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import orjson
import pytest
from playwright.sync_api import expect

from tests.cli.console import Console
from tests.support import until, until_equal
from tests.web.browser import download, figure, panel, rows, visit
from tests.web.traffic import DAYS, LAST_MS, MARKUP, ODD_IDS, THRESHOLD

PAGES = ["overview", "counts", "blacklist", "what-if", "keywords", "sessions", "health"]
TOKEN = "a-token-for-the-test"


@pytest.fixture(scope="module")
def traffic(make_traffic):
    traffic = make_traffic()
    traffic.send_two_days()
    searches = [("火锅", "1"), ("火锅", "2"), ("火锅", "2"), (MARKUP, "1")]
    traffic.app.send("search", [f"{DAYS[1]}\t{keyword}\t{user}\t北京" for keyword, user in searches])
    actions = [("s1", 0, "5"), ("s1", 2, "5"), ("s1", 3, "7"), ("s2", 0, "5"), (MARKUP, 0, "8")]
    names = ("session_id", "action_time", "click_category_id", "user_id", "page_id")
    rows = [(session, LAST_MS + 1000 * after_s, category, 1, 1) for session, after_s, category in actions]
    traffic.app.send("action", [orjson.dumps(dict(zip(names, row, strict=True))) for row in rows])
    return traffic


@pytest.fixture(scope="module")
def worker(traffic, empty_worker):
    worker = traffic.app.worker()
    traffic.settle(worker)
    return worker


@pytest.fixture(scope="module")
def empty_worker(make_traffic):
    """Starts beside the other."""
    return make_traffic(api_token=TOKEN).app.worker(wait=False)


def tiles(page):
    read = """tiles => tiles.map((tile) => [
        tile.querySelector("h3 bdi").textContent,
        [...tile.querySelectorAll("li")].map(
            (row) => [row.querySelector("bdi").textContent, +row.lastChild.textContent]),
    ])"""
    found = panel(page, "Top ads").locator(".tile").evaluate_all(read)
    return {region: list(map(tuple, ads)) for region, ads in found}


def top_on(traffic, day, by="area"):
    return {region: ads for (each, region), ads in traffic.recount.top(by).items() if each == day}


def expect_hour(page, traffic, end_ms):
    totals = {ad: sum(counts) for ad, counts in traffic.recount.trend(end_ms).items()}
    chips = panel(page, "Trend").locator(".chip")
    until_equal(lambda: set(chips.all_text_contents()), {f"Ad {ad}{total}" for ad, total in totals.items()})


def test_it_opens_on_the_newest_day_with_a_recounts_numbers_and_asks_only_the_worker(page, worker, traffic):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    visit(page, worker)
    for name, value in traffic.ledger().items():
        expect(figure(panel(page, "Ledger"), name.replace("_", " ").capitalize())).to_have_text(f"{value:,}")
    until_equal(lambda: tiles(page), top_on(traffic, DAYS[1]))
    until_equal(lambda: rows(panel(page, "Near the limit")), [["eager", "2", f"18 / {THRESHOLD}"]])
    expect(panel(page, "Top keywords").locator("li")).to_have_text(["火锅2", f"{MARKUP}1"])
    expect(page.locator("#pulse")).to_contain_text("Asia/Shanghai")
    assert [url for url in asked if not url.startswith(worker.url)] == []


def test_the_trend_shows_any_hour_in_the_apps_zone(page, worker, traffic):
    visit(page, worker)
    trend = panel(page, "Trend")
    expect(trend).to_contain_text("2020-08-15 08:31 to 09:30")
    expect_hour(page, traffic, LAST_MS)
    trend.get_by_role("link", name="The hour before").click()
    expect_hour(page, traffic, LAST_MS - 3_600_000)
    trend.get_by_label("Hour ending").fill("2020-08-15T09:30")
    trend.get_by_role("link", name=re.compile("^Ad 2")).click()
    expect(trend.get_by_role("link", name="Show the busiest ads")).to_be_visible()
    page.screenshot(full_page=True)  # squeezes the chart to nothing for a moment, which it must survive
    plot = trend.locator(".u-over")
    plot.hover(position={"x": plot.bounding_box()["width"] - 2, "y": 20})
    expect(trend.locator(".tip")).to_have_text(f"09:30Ad 2{traffic.recount.trend(LAST_MS)['2'][-1]}")
    trend.get_by_role("link", name="Go live").click()
    expect(trend).to_contain_text("No valid clicks in this hour on ad 2")


def test_an_area_opens_down_to_the_city_and_the_link_can_be_shared(page, worker, traffic):
    visit(page, worker)
    page.get_by_label("Day", exact=True).select_option(DAYS[0])
    until_equal(lambda: tiles(page), top_on(traffic, DAYS[0]))
    page.get_by_role("link", name="华北").click()
    provinces = top_on(traffic, DAYS[0], "province")
    until_equal(lambda: tiles(page), {name: provinces[name] for name in ("河北", "北京")})
    page.get_by_role("link", name="河北").click()
    expected = sorted(
        [ad, province, city, str(gross), str(valid), "0"]
        for (day, province, city, ad), (gross, valid) in traffic.recount.counts().items()
        if (day, province) == (DAYS[0], "河北")
    )
    until_equal(lambda: sorted(rows(panel(page, "Counts"))), expected)
    other = page.context.new_page()
    other.goto(page.url)
    until_equal(lambda: sorted(rows(panel(other, "Counts"))), expected)


def test_what_if_names_who_would_be_freed(page, worker):
    visit(page, worker, page="what-if")
    expect(panel(page, "What-if")).to_contain_text(f"The limit is now {THRESHOLD}")
    page.get_by_label("Threshold").fill("70")
    page.get_by_role("button", name="Try it").click()
    expect(figure(page, "Valid clicks")).to_have_text("+72")
    assert rows(page)[0] == ["bot", "freed", "70", "+72"]
    expect(page.get_by_role("row").filter(has_text="华北")).to_contain_text("Ad 9 70")


def test_a_session_task_runs_from_the_form_and_its_result_states_its_filters_and_age(page, worker, traffic):
    until(lambda: worker.post("/api/sessions")["step_length"]["1_3"] == 3)
    until(lambda: worker.post("/api/sessions")["categories"][0]["clicks"] == 3)
    visit(page, worker, page="sessions")
    page.get_by_label("Youngest").fill("50")
    page.get_by_label("Oldest").fill("20")
    page.get_by_role("button", name="Run the task").click()
    expect(panel(page, "Session task").get_by_role("alert")).to_have_text(
        "Youngest (50) is past Oldest (20); swap them"
    )
    for label, value in {"Youngest": "", "Oldest": "", "Clicked categories": "5, 8"}.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Run the task").click()
    results = panel(page, "Session statistics")
    expect(results).to_contain_text("3 sessions")
    page.reload()
    expect(page.get_by_label("Clicked categories")).to_have_value("5, 8")
    assert rows(results)[:5] == [
        ["5", "3", "0", "0"],
        ["7", "1", "0", "0"],
        ["8", "1", "0", "0"],
        ["s1", "2"],
        ["s2", "1"],
    ]
    expect(results.locator(".ranking li").first).to_have_text("0s66.7%2")
    expect(results).to_contain_text(MARKUP)

    page.get_by_label("Clicked categories").fill("7")
    page.get_by_role("button", name="Run the task").click()
    expect(results).to_contain_text("1 session · Clicked categories: 7")
    assert [row["session"] for row in download(results.locator(".stack", has_text="Random sample"))] == ["s1"]
    expect(panel(page, "Earlier tasks").locator("tbody tr").nth(1)).to_contain_text(
        "Clicked categories: 5, 8"
    )
    page.go_back()
    expect(results).to_contain_text("3 sessions · Clicked categories: 5, 8")
    expect(page.get_by_label("Clicked categories")).to_have_value("5, 8")
    expect(results).not_to_contain_text("Stale")
    action = {"session_id": "s9", "action_time": LAST_MS, "user_id": 1, "page_id": 1}
    traffic.app.send("action", [orjson.dumps(action)])
    expect(results).to_contain_text("Stale: 1 record came in")


def test_no_page_is_wider_than_a_phone_or_reads_an_id_as_markup(page, worker):
    page.set_viewport_size({"width": 360, "height": 740})
    for name in PAGES:
        visit(page, worker, page=name, threshold=0)
        expect(page.locator("#tabs [aria-current]")).to_have_text(name.capitalize())
        expect(page.locator("[aria-busy]")).to_have_count(0)
        if name not in ("blacklist", "sessions"):
            expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main :is(img, script, .problem:visible)").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360, name
        hidden = "cells => cells.filter((cell) => cell.getBoundingClientRect().right > 360).length"
        assert page.locator("td").evaluate_all(hidden) == 0, name


def test_any_id_can_be_looked_up(page, worker):
    visit(page, worker, page="blacklist")
    for user in ODD_IDS:
        page.get_by_label("Any user's id").fill(user)
        page.keyboard.press("Enter")
        drawer = page.get_by_role("dialog")
        expect(drawer.locator(".heading h2")).to_have_text(f"User {user}")
        expect(figure(drawer, "Clicks")).to_have_text("1")
        page.keyboard.press("Escape")
        expect(page).not_to_have_url(re.compile("user="))


def test_users_are_found_by_a_part_of_their_id_and_an_unknown_id_is_called_so(page, worker, traffic):
    visit(page, worker, page="blacklist")
    expect(page.get_by_label("Day", exact=True)).to_be_hidden()
    page.get_by_label("Any user's id").fill("U29")
    page.get_by_role("button", name="Search").click()
    found = panel(page, "Find a user")
    expected = {user: str(n) for (user,), (n, _) in traffic.recount.counts("user").items() if "u29" in user}
    until_equal(lambda: {row[0]: row[2] for row in rows(found)}, expected)
    found.get_by_role("link", name="u290").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("Not banned")
    page.keyboard.press("Escape")
    expect(found.get_by_role("link", name="u290")).to_be_focused()
    page.get_by_role("button", name="Look up").click()
    expect(page.get_by_role("dialog")).to_contain_text("This id was never seen.")


def test_typed_text_and_the_click_that_follows_it_both_hold(page, worker, traffic):
    visit(page, worker)
    trend = panel(page, "Trend")
    expect(trend).to_contain_text("08:31 to 09:30")
    trend.get_by_label("Ad", exact=True).fill("2")
    trend.get_by_role("link", name="The hour before").click(delay=100)
    expect(trend).to_contain_text("07:31 to 08:30")
    total = sum(traffic.recount.trend(LAST_MS - 3_600_000)["2"])
    expect(trend.locator(".chip")).to_have_text([f"Ad 2{total}", "Show the busiest ads"])
    trend.get_by_label("Ad", exact=True).fill("3")
    page.get_by_role("navigation").get_by_role("link", name="Counts").click(delay=100)
    until_equal(lambda: [row[0] for row in rows(panel(page, "Counts"))], ["3"])


def test_another_sites_page_cannot_ban_read_or_frame(page, worker, tmp_path):
    script = """async (url) => {
        const ban = { method: "POST", mode: "no-cors", body: '{"reason": "a"}' };
        await fetch(`${url}/api/blacklist/victim/ban`, ban).catch(() => {});
        const frame = Object.assign(document.createElement("iframe"), { src: url });
        await new Promise((done) => (frame.onload = done) && document.body.append(frame));
        return fetch(`${url}/api/ledger`).then((response) => response.text(), () => "refused");
    }"""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        Thread(target=site.serve_forever, args=(0.05,), daemon=True).start()
        with page.context.new_page() as other:
            other.goto(f"http://127.0.0.1:{site.server_port}/")
            assert other.evaluate(script, worker.url) == "refused"
            assert other.frames[1].url != f"{worker.url}/"
        site.shutdown()
    assert worker.get("/api/blacklist/victim")["history"] == []


def test_a_ban_opens_to_its_evidence_and_can_be_undone(page, worker, traffic):
    visit(page, worker)
    panel(page, "Recent bans").get_by_role("link", name="bot").click()
    drawer = page.get_by_role("dialog")
    expect(drawer).to_contain_text(f"70 clicks on ad 9 that day, over the limit of {THRESHOLD}")
    expect(drawer.locator("canvas")).to_be_visible()
    assert rows(drawer) == [[DAYS[1], "9", "70", "0", "70"], [DAYS[1], "1", "2", "0", "2"]]
    expect(drawer).to_contain_text("UnbanForgives every offence up to today. Restores 72 clicks.")
    drawer.get_by_role("button", name="Unban").click()
    expect(drawer.get_by_label("Reason")).to_be_focused()
    drawer.get_by_label("Reason").fill(f"误封 {MARKUP}")
    drawer.get_by_role("button", name="Unban").click()
    expect(drawer.get_by_role("row").filter(has_text="unban")).to_contain_text(f"误封 {MARKUP}")
    drawer.get_by_label("Reason").fill("our own monitor")
    drawer.get_by_role("button", name="Allow").click()
    expect(drawer).to_contain_text("an operator has allowed this user")
    drawer.get_by_role("button", name="Close").click()
    traffic.recount.command("bot", "allow", int(time.time() * 1000))
    assert top_on(traffic, DAYS[1])["华北"][0] == ("9", 70)
    until_equal(lambda: tiles(page), top_on(traffic, DAYS[1]))
    expect(panel(page, "Recent bans")).to_contain_text("Nobody is banned")


def test_it_follows_a_new_day_with_no_reload(page, worker, traffic):
    visit(page, worker)
    until_equal(lambda: tiles(page), top_on(traffic, DAYS[1]))
    traffic.send([(LAST_MS + 86_400_000, "江苏", "南京", "u1", "4")] * 3)
    until_equal(lambda: tiles(page), {"华东": [("4", 3)]})


def test_skipped_records_and_an_expired_day_are_named_in_json_in_commands_and_on_the_page(page, make_traffic):
    a_second = 1 / 86_400
    app = make_traffic(keep_days=a_second, history_days=a_second, click_where="kind=click").app
    click = {"time": LAST_MS, "province": "北京", "city": "北京", "user": "1", "ad": "1"}
    app.send("click", [orjson.dumps(click | {"kind": kind}) for kind in ("click", "view", "view")])
    app.send("search", [f"{DAYS[1]}\t火锅\t1\t北京"])
    action = {"session_id": "s", "action_time": LAST_MS, "user_id": 1, "page_id": 1}
    app.send("action", [orjson.dumps(action)])
    worker = app.worker()
    console = Console(app.env(url=worker.url))

    for route in ("trend", "keywords"):
        until_equal(lambda route=route: worker.get(f"/api/{route}", day=DAYS[1])["expired"], [DAYS[1]])
        assert f"The detail of {DAYS[1]} is gone." in console.text(route, "--day", DAYS[1])
    task = until(lambda: (answer := worker.post("/api/sessions")).get("expired") == [DAYS[1]] and answer)
    assert "expired" not in worker.post("/api/sessions", {"endDate": DAYS[0]})
    assert f"left out: {DAYS[1]}" in console.text("sessions", "--id", task["task_id"])
    assert "3 1 0 0 2 0" in console.text("ledger")
    assert worker.get("/api/rejects", job="clicks")["intake"][0]["skipped"] == 2
    metrics = worker.request("GET", "/metrics").body.decode()
    assert sum(map(float, re.findall(r"^adflow_records_skipped_total\S+ (\S+)", metrics, re.M))) == 2

    gone = f"The detail of {DAYS[1]} has expired"
    visit(page, worker, day=DAYS[1])
    expect(figure(panel(page, "Ledger"), "Skipped")).to_have_text("2")
    for title in ("Trend", "Top keywords"):
        expect(panel(page, title)).to_contain_text(gone)
    expect(panel(page, "The day")).to_contain_text("have expired")
    visit(page, worker, page="sessions", task=task["task_id"])
    expect(panel(page, "Session statistics")).to_contain_text(gone)
    worker.stop()


def test_it_asks_for_the_token_and_is_honest_when_empty_or_cut_off(page, empty_worker):
    visit(page, empty_worker.wait_ready())
    page.get_by_label("Token", exact=True).fill("x" * 9000)
    page.keyboard.press("Enter")
    expect(page.get_by_text("too long for a token")).to_be_visible()
    for token in ("wrong", TOKEN):
        page.get_by_label("Token", exact=True).fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_text("That token was refused")).to_be_visible(visible=token != TOKEN)
    expect(panel(page, "Top ads")).to_contain_text("No clicks yet")
    expect(figure(page, "Read")).to_have_text("0")
    assert TOKEN not in page.url

    empty_worker.kill()
    expect(page.locator("#pulse")).to_have_text("Offline")
    expect(panel(page, "Ledger").get_by_role("alert")).to_contain_text("Not updated since")
    page.get_by_role("navigation").get_by_role("link", name="Blacklist").click()
    expect(panel(page, "Blacklist")).to_contain_text("The worker cannot be reached")
    expect(panel(page, "Blacklist")).not_to_contain_text("Nobody")
