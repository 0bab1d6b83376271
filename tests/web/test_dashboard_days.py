"""An analyst's work on the dashboard, with two workers, on the day on which Berlin's clocks go back."""

import re
import signal
from datetime import datetime

import orjson
import pytest
from playwright.sync_api import expect

from adflow.engine.state.table import shard_of
from tests.recount.clicks import Recount
from tests.support import until, until_equal
from tests.web.browser import download, figure, panel, rows, visit
from tests.web.traffic import AREAS, THRESHOLD

ZONE, EVE, DAY = "Europe/Berlin", "2020-10-24", "2020-10-25"


def at(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


def clicks(times, time, user, ad, province="北京"):
    return [(at(time), province, province, user, str(ad))] * times


@pytest.fixture(scope="module")
def traffic(make_traffic):
    traffic = make_traffic(timezone=ZONE)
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
def workers(traffic):
    workers = [traffic.app.worker(wait=False) for _ in range(2)]

    def is_shared(worker):
        status = worker.wait_ready().get("/api/status")["status"]
        return status["ready"] and [bool(each["shards"]) for each in status["workers"]] == [True, True]

    until(lambda: all(map(is_shared, workers)))
    traffic.settle(workers[0])
    return workers


@pytest.fixture
def worker(workers):
    return workers[0]


def test_a_listing_has_a_total_sorts_pages_both_ways_and_downloads_its_rows(page, worker, traffic):
    counts = traffic.recount.counts("day", "province", "ad")
    valid = {ad: n for (day, place, ad), (_, n) in counts.items() if (day, place) == (DAY, "北京")}
    ads = sorted(valid, key=lambda ad: (-valid[ad], len(ad), ad))
    visit(page, worker, page="counts", province="北京")
    listing = panel(page, "Counts")

    def expect_ads(expected):
        until_equal(lambda: [row[0] for row in rows(listing)], expected)

    expect(listing.get_by_role("status")).to_have_text("1 to 100 of 162 rows")
    expect(listing.locator("tfoot [data-label=Valid]")).to_have_text(f"{sum(valid.values()):,}")
    expect_ads(ads[:100])
    listing.get_by_role("link", name="Next").press("Enter")
    expect_ads(ads[100:])
    expect(listing.get_by_role("link", name="Next")).to_be_focused()
    expect(listing.get_by_role("status")).to_be_in_viewport()
    saved = [(row["ad"], int(row["valid"])) for row in download(listing)]
    assert saved == [(ad.replace("=", "'="), valid[ad]) for ad in ads]
    listing.get_by_role("link", name="Previous").click()
    expect_ads(ads[:100])
    listing.get_by_role("link", name="Ad", exact=True).click()
    expect_ads([str(ad) for ad in range(1, 101)])
    listing.get_by_role("link", name="Next").click()
    listing.get_by_label("Ad", exact=True).fill("7")
    listing.get_by_role("link", name="By city").click(delay=100)
    until_equal(lambda: rows(listing), [["北京", "北京", "11", "11", "0"]])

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


def test_a_command_says_what_it_would_do_and_a_what_if_goes_stale(page, worker, traffic):
    visit(page, worker, page="what-if", threshold=27)
    panel(page, "What-if").get_by_role("link", name="old bot").click()
    drawer = page.get_by_role("dialog")
    expect(drawer).to_contain_text("next ban or unban. Restores 26 clicks.")
    drawer.get_by_label("Reason").fill("our monitor")
    drawer.get_by_role("button", name="Allow").click()
    expect(drawer).to_contain_text(f"Bans from {EVE}, not from today")
    expect(drawer).to_contain_text("Takes back 26 clicks.")
    drawer.get_by_role("button", name="Close").click()
    expect(panel(page, "What-if")).to_contain_text("Stale: a user was banned, unbanned or allowed")
    page.get_by_role("button", name="Try it").click()
    expect(panel(page, "What-if")).to_contain_text("No ban would change")
    expect(panel(page, "What-if")).not_to_contain_text("Stale")

    visit(page, worker, page="blacklist")
    until_equal(lambda: rows(panel(page, "Allowed")), [["old bot", "26"]])
    panel(page, "Allowed").get_by_role("link", name="old bot").click()

    def lose_the_answer(route):
        route.fetch()
        route.fulfill(status=503, json={"error": "Kafka has not confirmed the command"})

    page.route("**/ban", lose_the_answer)
    drawer.get_by_label("Reason").fill("not ours after all")
    drawer.get_by_role("button", name="Ban", exact=True).click()
    expect(drawer).to_contain_text("Not confirmed: the command may still take effect")
    drawer.get_by_role("button", name="Close").click()
    expect(page.locator("#notices")).to_contain_text("Ban old bot: Not confirmed")
    page.unroute_all(behavior="wait")
    expect(page.locator("#notices")).to_contain_text(
        f"is banned from {EVE}. This ends the allow. Clicks taken back: 26"
    )
    assert [row["action"] for row in worker.get("/api/blacklist/old%20bot")["history"]] == ["allow", "ban"]
    traffic.settle(worker)


def test_a_new_day_keeps_typed_text_and_a_copied_address_keeps_its_view(page, worker, traffic):
    visit(page, worker, ad=1)
    expect(panel(page, "Trend")).to_contain_text(f"{DAY} 11:01 to 12:00")
    copied, typing = page.url, page.context.new_page()
    visit(typing, worker, page="blacklist")
    typing.get_by_label("Any user's id").fill("half an i")
    panel(typing, "Blacklist").get_by_role("heading").click()

    with typing.expect_response(lambda response: "/days" in response.url and "2020-10-26" in response.text()):
        traffic.send(clicks(1, "2020-10-26T00:00+01:00", "first", 1))
    expect(panel(page, "Trend")).to_contain_text(f"{DAY} 23:01 to 00:00")
    expect(typing.locator("#day option").first).to_have_text("Newest: 2020-10-26")
    expect(typing.get_by_label("Any user's id")).to_have_value("half an i")
    later = page.context.new_page()
    later.goto(copied)
    expect(panel(later, "Trend")).to_contain_text(f"{DAY} 11:01 to 12:00")
    expect(panel(later, "The day")).to_contain_text(DAY)


def test_at_midnight_the_trend_stays_on_the_day_that_is_named(page, worker):
    clock = ["Sun, 25 Oct 2020 22:59:30 GMT"]

    def with_the_clock(route):
        response = route.fetch()
        route.fulfill(response=response, headers=response.headers | {"date": clock[0]})

    page.route("**/api/**", with_the_clock)
    visit(page, worker, day=DAY)
    expect(panel(page, "Trend")).to_contain_text("No valid clicks in this hour")
    clock[0] = "Sun, 25 Oct 2020 23:00:05 GMT"
    expect(panel(page, "Trend")).to_contain_text(f"{DAY} 11:01 to 12:00")
    page.unroute_all(behavior="ignoreErrors")


def test_one_reasons_rejects_one_days_keywords_and_the_parts_of_enrichment(page, worker, traffic):
    good = {"time": at(f"{DAY}T12:00+01:00"), "province": "a", "city": "a", "user": "a", "ad": "a"}
    traffic.app.send("click", [orjson.dumps(good | {"user": "never" * 99}), *["no click"] * 300])
    traffic.app.send("search", [f"{day}\tword of {day}\t1\t北京" for day in (EVE, DAY)])
    traffic.app.send("measurement", ["{no event"])
    visit(page, worker, page="health")
    rejects = panel(page, "Rejects")
    expect(rejects).to_contain_text("The newest 100 of 302")
    window = r"SINCE \S+ \d\d:\d\d:\d\d WAS REJECTED: (\d+) of"
    expect(page.locator("#alarm")).to_contain_text(re.compile(window))
    rejects.get_by_role("link", name="bad_id").click()
    expect(rejects.locator(".listing tbody tr")).to_have_text([re.compile("never")])
    traffic.app.send("click", ["no click"] * 5)
    until_equal(lambda: sum(map(int, re.findall(window, panel(page, "Workers").text_content()))), 306)
    for name in ("Read", "Rejected"):
        expect(figure(panel(page, "Enrichment"), name)).to_have_text("1")

    visit(page, worker, page="keywords")
    expect(panel(page, "Keywords").locator("li")).to_have_count(2)
    page.get_by_label("Only this day").fill(EVE)
    expect(panel(page, "Keywords").locator("li")).to_have_text([f"word of {EVE}1"])
    assert [(row["day"], row["keyword"]) for row in download(panel(page, "Keywords"))] == [
        (EVE, f"word of {EVE}")
    ]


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
    expect(page.locator("#alarm p")).to_contain_text(["Redis is down", "One", "more, under Health"])
    expect(panel(page, "Workers")).to_contain_text("2 h 38 min")
    page.unroute_all(behavior="ignoreErrors")


def test_a_final_day_keeps_its_hours_and_no_command_promises_to_change_it(page, worker):
    until(
        lambda: all(
            row["final"] for row in worker.post("/api/days/close", {"through": EVE})["closed"]["jobs"]
        )
    )
    visit(page, worker, day=EVE)
    day = panel(page, "The day")
    expect(day).to_contain_text(f"{EVE} final")
    expect(day.get_by_role("link", name="12:00: 0 valid, 25 invalid")).to_be_visible()
    expect(panel(page, "Near the limit")).to_contain_text("detail of final days is gone")
    panel(page, "Recent bans").get_by_role("link", name="old bot").click()
    expect(page.get_by_role("dialog")).to_contain_text(
        f"Restores 1 click. Final days stay as they are: {EVE}."
    )


@pytest.mark.slow
def test_a_worker_that_stops_is_named_and_a_command_for_its_user_is_confirmed_later(page, workers):
    worker, other = workers
    shards = other.get("/api/status")["status"]["workers"][0]["shards"]
    count = sum(len(each["shards"]) for each in worker.get("/api/status")["status"]["workers"])
    user = next(f"near{n}" for n in range(1, 99) if shard_of(f"near{n}", count) in shards)
    visit(page, worker, page="health", user=user)
    drawer, health = page.get_by_role("dialog"), page.locator("[aria-label=Workers]")
    drawer.get_by_label("Reason").fill("a test")
    other.signal(signal.SIGSTOP)
    drawer.get_by_role("button", name="Ban", exact=True).click()
    expect(drawer).to_contain_text("Not confirmed")
    expect(health).to_contain_text("Partial: the outputs and the lag leave out")
    expect(health.locator("td[data-label='Records to read']").first).to_have_text(re.compile("unknown|≥"))
    other.kill()
    expect(drawer.locator(".success")).to_contain_text(f"{user} is banned from")
    expect(health.locator("tr", has_text=f":{other.port}")).to_contain_text(re.compile(r"left at \d\d:\d\d"))
    expect(health).not_to_contain_text("Partial")
    expect(page.locator("#alarm")).to_contain_text(f":{other.port} left at")
