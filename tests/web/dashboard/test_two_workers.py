"""Two workers on the day on which Berlin's clocks go back, outages, and an empty or expired app."""

import re
import signal
import time
from datetime import datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import orjson
import pytest
from playwright.sync_api import expect

from adflow.engine.state.table import shard_of
from tests.cli.console import Console
from tests.recount.clicks import Recount
from tests.support import until, until_equal
from tests.web.browser import column, download, figure, panel, press, rows, visit
from tests.web.traffic import AREAS, THRESHOLD

ZONE, EVE, DAY = "Europe/Berlin", "2020-10-24", "2020-10-25"


def at(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


def clicks(times, when, user, ad, province="北京"):
    return [(at(when), province, province, user, str(ad))] * times


@pytest.fixture(scope="module")
def traffic(make_traffic):
    traffic = make_traffic(timezone=ZONE, jobs="clicks")
    traffic.recount = Recount(THRESHOLD, ZONE, AREAS)
    sent = clicks(3, f"{EVE}T23:59+02:00", "late", 1) + clicks(25, f"{EVE}T12:00+02:00", "old bot", 1)
    sent += clicks(2, f"{DAY}T00:00+02:00", "early", 1) + clicks(4, f"{DAY}T02:10+02:00", "summer", 1)
    sent += clicks(5, f"{DAY}T02:10+01:00", "winter", 1) + clicks(30, f"{DAY}T02:20+01:00", "bot", 2)
    sent += clicks(1, f"{DAY}T12:00+01:00", "old bot", 1) + clicks(1, f"{DAY}T12:00+01:00", "u", "=1+1")
    sent += clicks(1, f"{DAY}T12:00+01:00", "u", 7, "江苏")
    for ad in range(1, 162):
        sent += clicks(11 + ad % 7 if ad <= 111 else 1, f"{DAY}T12:00+01:00", f"near{ad}", ad)
    traffic.send(sent)
    return traffic


@pytest.fixture(scope="module")
def pair(traffic):
    return [traffic.app.worker(wait=False) for _ in range(2)]


@pytest.fixture
def workers(pair, traffic):
    """Both run and hold partitions, whatever an earlier test did to them."""

    def is_shared(worker):
        status = worker.wait_ready().get("/api/status")["status"]
        return status["ready"] and [bool(each["shards"]) for each in status["workers"]] == [True, True]

    for worker in pair:
        worker.signal(signal.SIGCONT)
        if not worker.running:
            worker.start(wait=False)
    until(lambda: all(map(is_shared, pair)))
    traffic.settle(pair[0])
    return pair


@pytest.fixture
def worker(workers):
    return workers[0]


@pytest.fixture
def page(stranger):
    return stranger


def test_a_listing_has_a_total_sorts_pages_both_ways_and_downloads_its_rows(page, worker, traffic):
    counts = traffic.recount.counts("day", "province", "ad")
    valid = {ad: n for (day, place, ad), (_, n) in counts.items() if (day, place) == (DAY, "北京")}
    ads = sorted(valid, key=lambda ad: (-valid[ad], len(ad), ad))
    visit(page, worker, page="counts", province="北京")
    listing = panel(page, "Counts")

    def expect_ads(expected):
        until_equal(lambda: [row[0] for row in rows(listing)], expected)

    expect(listing.locator(".listing").get_by_role("status")).to_have_text("1 to 100 of 162 rows")
    expect(listing.locator("tfoot [data-label=Valid]")).to_have_text(f"{sum(valid.values()):,}")
    expect_ads(ads[:100])
    listing.get_by_role("link", name="Next").press("Enter")
    expect_ads(ads[100:])
    expect(listing.get_by_role("link", name="Next")).to_be_focused()
    expect(listing.locator(".listing").get_by_role("status")).to_be_in_viewport()
    saved = [(row["ad"], int(row["valid"])) for row in download(listing)]
    assert saved == [(ad.replace("=", "'="), valid[ad]) for ad in ads]
    listing.get_by_role("link", name="Previous").click()
    expect_ads(ads[:100])
    listing.get_by_role("link", name="Ad", exact=True).click()
    expect_ads([str(ad) for ad in range(1, 101)])
    listing.get_by_role("link", name="Next").click()
    listing.get_by_label("Ad", exact=True).fill("7")
    listing.get_by_role("link", name="Only valid").click(delay=100)
    until_equal(lambda: column(listing, "Ad", "Valid"), [("7", "11")])

    visit(page, worker, page="blacklist")
    near = panel(page, "Near the limit")
    expect(near.get_by_role("status")).to_have_text("1 to 50 of 111 rows")
    assert [row["clicks"] for row in download(near)] == sorted(str(11 + n % 7) for n in range(1, 112))[::-1]


def test_the_day_has_25_hours_and_each_opens_in_the_trend(page, worker):
    visit(page, worker)
    day, trend = panel(page, "The day"), panel(page, "Trend")
    expect(day.locator(".hours > *")).to_have_count(25)
    day.get_by_role("link", name="02:00 UTC+2: 4 valid, 0 invalid").click()
    expect(trend).to_contain_text(f"{DAY} 02:00 UTC+2 to 02:59 UTC+2")
    expect(trend.locator(".chip")).to_have_text(["Ad 14"])
    day.get_by_role("link", name="02:00 UTC+1: 5 valid, 30 invalid").click()
    expect(trend.locator(".chip")).to_have_text(["Ad 15"])
    hours = [(row["hour"][11:], row["valid"], row["invalid"]) for row in download(day)]
    assert hours[1:3] == [("02:00:00+02:00", "4", "0"), ("02:00:00+01:00", "5", "30")]

    day.get_by_role("link", name="00:00: 2 valid").click()
    expect(trend).to_contain_text(f"{DAY} 00:00 to 00:59")
    trend.get_by_role("link", name="The hour before").click()
    expect(trend.locator(".chip")).to_have_text(["Ad 13"])
    expect(page.get_by_label("Day", exact=True)).to_have_value(EVE)
    expect(day.locator(".hours > *")).to_have_count(24)


def test_at_midnight_the_trend_stays_on_the_day_that_is_named(page, worker):
    clock = ["Sun, 25 Oct 2020 22:59:30 GMT"]

    def with_the_clock(route):
        response = route.fetch()
        route.fulfill(response=response, headers=response.headers | {"date": clock[0]})

    page.route("**/api/**", with_the_clock)
    visit(page, worker, day=DAY)
    expect(panel(page, "Trend")).to_contain_text("No valid clicks in this hour")
    clock[0] = "Sun, 25 Oct 2020 23:00:05 GMT"
    # The worker's own clock has not moved, so its tokens must be made to.
    page.route(
        "**/api/change-tokens*",
        lambda route: route.fulfill(json={"tokens": [], "timezone": ZONE}, headers={"date": clock[0]}),
    )
    expect(panel(page, "Trend")).to_contain_text(f"{DAY} 11:01 to 12:00")


def test_an_outage_comes_before_a_warning_and_durations_keep_their_minutes(page, worker):
    def with_an_outage(route):
        answer = route.fetch().json()
        redis = {"state": "failing", "error": "Redis is down", "behind": 1, "delay_s": 9480}
        answer["status"]["workers"][0] |= {
            "warnings": {"a": "one", "b": "two"},
            "notes": {"sinks": {"redis": redis}},
        }
        route.fulfill(json=answer)

    page.route("**/api/status*", with_an_outage)
    visit(page, worker, page="health")
    expect(page.locator("#alarm p")).to_contain_text(["Redis is down", "more, under Health"])
    expect(panel(page, "Workers")).to_contain_text("2 h 38 min")

    def with_a_frozen_worker(route):
        response = route.fetch()
        answer, url = response.json(), "http://frozen.example"
        absence = {"url": url, "since_ms": time.time() * 1000, "back_ms": None, "in_group": False}
        answer["app"]["absences"] = [absence]
        route.fulfill(response=response, json=answer)

    page.route("**/api/app?*", with_a_frozen_worker)
    expect(page.locator("#alarm")).to_contain_text("It may be held up by the worker at http://frozen.example")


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


def test_the_tabs_are_grouped_and_a_job_that_is_off_has_no_page(page, worker):
    visit(page, worker, page="counts")
    expect(page.locator("#groups a")).to_have_text(["Overview", "Billing", "Fraud", "Explore", "System"])
    expect(page.locator("#tabs a")).to_have_text(["Counts", "Clicks"])
    press(page, "Overview")
    expect(panel(page, "Top ads")).to_be_visible()
    expect(panel(page, "Top keywords")).to_have_count(0)


@pytest.mark.parametrize(
    "path", ["/api/days?day={}", "/api/counts?day={}&by=user", "/api/bill?from={0}&to={0}"]
)
def test_a_change_token_is_the_same_on_every_worker_and_moves_only_with_its_days(workers, traffic, path):
    def token(worker, day):
        return worker.request("GET", path.format(day)).headers["Change-Token"]

    def now(worker, tokens):
        return worker.post("/api/change-tokens", {"tokens": tokens})["tokens"]

    def is_steady():
        before[:] = [token(workers[0], day) for day in (EVE, DAY)]
        return now(workers[1], before) == before == [token(workers[1], day) for day in (EVE, DAY)]

    before = []
    # The first click of a day on a shard also enters it in the calendar, which every answer reads.
    traffic.send(clicks(1, f"{EVE}T04:00+02:00", "one more", 1))
    traffic.settle(workers[0])
    until(is_steady)
    traffic.send(clicks(1, f"{EVE}T05:00+02:00", "one more", 1))
    traffic.settle(workers[0])
    eve, day = now(workers[1], before)
    assert eve != before[0] and day == before[1]
    assert "Change-Token" not in workers[0].request("GET", "/api/status").headers
    assert workers[0].request("POST", "/api/change-tokens", {"tokens": ["x"]}).status == 400


def test_a_frozen_worker_is_named_and_so_is_the_pages_own(page, workers):
    worker, other = workers
    visit(page, worker, page="health")
    pulse, health = page.locator("#pulse"), panel(page, "Workers")
    expect(pulse).to_contain_text("Live")
    other.signal(signal.SIGSTOP)
    expect(page.locator("#alarm p").first).to_contain_text(f":{other.port} has not answered since")
    expect(health.locator("tr", has_text=f":{other.port}").first).to_contain_text("silent since")
    other.signal(signal.SIGCONT)
    expect(health).to_contain_text(f":{other.port} did not answer from")
    expect(pulse).to_contain_text("Live")
    worker.signal(signal.SIGSTOP)
    expect(pulse).to_have_text("Offline")
    expect(page.locator("#alarm")).to_contain_text(f"serves this page, 127.0.0.1:{worker.port}")
    worker.signal(signal.SIGCONT)
    expect(health).to_contain_text("The worker that serves this page did not answer from")


@pytest.mark.slow
def test_a_killed_worker_is_named_after_a_reload_and_leaves_a_trace_when_it_is_back(page, workers):
    worker, other = workers
    visit(page, worker)
    expect(panel(page, "Top ads")).to_contain_text(DAY)
    other.kill()
    expect(page.locator("#alarm")).to_contain_text(f":{other.port} has not answered since")
    page.reload()
    expect(page.locator("main").get_by_role("alert").first).to_contain_text(f":{other.port}")
    assert "No clicks" not in page.locator("body").inner_text()
    other.start()
    expect(panel(page, "Top ads")).to_contain_text(DAY)
    visit(page, worker, page="health")
    expect(panel(page, "Workers").locator("tr", has_text=f":{other.port}").first).to_contain_text(
        "Silent from"
    )


@pytest.mark.slow
def test_a_command_for_a_frozen_workers_user_is_confirmed_once_its_partitions_move(page, workers, traffic):
    worker, other = workers
    shards = other.get("/api/status")["status"]["workers"][0]["shards"]
    count = sum(len(each["shards"]) for each in worker.get("/api/status")["status"]["workers"])
    user = next(f"near{n}" for n in range(1, 99) if shard_of(f"near{n}", count) in shards)
    visit(page, worker, page="health", user=user)
    drawer, health = page.get_by_role("dialog"), page.locator("[aria-label=Workers]")
    drawer.get_by_label("Reason").fill("a test")
    other.signal(signal.SIGSTOP)
    press(drawer, "Ban")
    expect(drawer).to_contain_text("Not confirmed")
    expect(health).to_contain_text("Partial: the outputs and the lag leave out")
    expect(health.locator("td[data-label='Records to read']").first).to_have_text(re.compile("unknown|≥"))
    other.kill()
    expect(drawer.locator(".success")).to_contain_text(f"{user} is banned from")
    expect(health.locator("tr", has_text=f":{other.port}")).to_contain_text(re.compile(r"left at \d\d:\d\d"))
    expect(health).not_to_contain_text("Partial")
    expect(health).to_contain_text(f":{other.port} left at")


def test_an_empty_app_skipped_records_an_expired_day_and_a_lost_worker_are_each_called_so(page, make_traffic):
    a_second = 1 / 86_400
    app = make_traffic(keep_days=a_second, history_days=a_second, click_where="kind=click").app
    for kind in ("click", "search", "action"):
        app.topics.create(app.topic(kind), 1)
    worker = app.worker()
    visit(page, worker)
    expect(panel(page, "Top ads")).to_contain_text("No clicks yet")
    expect(figure(page, "Read")).to_have_text("0")

    time_ms, console = at(f"{DAY}T12:00+08:00"), Console(app.env(url=worker.url))
    click = {"time": time_ms, "province": "北京", "city": "北京", "user": "1", "ad": "1"}
    app.send("click", [orjson.dumps(click | {"kind": kind}) for kind in ("click", "view", "view")])
    app.send("search", [f"{DAY}\t火锅\t1\t北京"])
    app.send(
        "action", [orjson.dumps({"session_id": "s", "action_time": time_ms, "user_id": 1, "page_id": 1})]
    )
    for route in ("trend", "keywords"):
        until_equal(lambda route=route: worker.get(f"/api/{route}", day=DAY)["expired"], [DAY])
        assert f"The detail of {DAY} is gone." in console.text(route, "--day", DAY)
    task = until(lambda: (answer := worker.post("/api/sessions")).get("expired") == [DAY] and answer)
    assert "expired" not in worker.post("/api/sessions", {"endDate": EVE})
    assert f"left out: {DAY}" in console.text("sessions", "--id", task["task_id"])
    metrics = worker.request("GET", "/metrics").body.decode()
    assert sum(map(float, re.findall(r"^adflow_records_skipped_total\S+ (\S+)", metrics, re.M))) == 2

    gone = f"The detail of {DAY} has expired"
    visit(page, worker, page="sessions", task=task["task_id"])
    expect(panel(page, "Session statistics")).to_contain_text(gone)
    visit(page, worker, day=DAY)
    expect(figure(panel(page, "Ledger"), "Skipped")).to_have_text("2")
    for title in ("Trend", "Top keywords"):
        expect(panel(page, title)).to_contain_text(gone)

    worker.kill()
    expect(page.locator("#pulse")).to_have_text("Offline")
    expect(panel(page, "Ledger").get_by_role("alert")).to_contain_text("Not updated since")
    visit(page, worker, page="blacklist")
    expect(panel(page, "Blacklist")).to_contain_text("The worker cannot be reached")
    expect(panel(page, "Blacklist")).not_to_contain_text("Nobody")
