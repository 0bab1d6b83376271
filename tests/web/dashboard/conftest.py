"""One app and one browser for the dashboard's tests, which may run in any order.

No test changes the figures of August. One that needs other clicks sends them on a day of its own, and one
that applies rules or prices, or makes an adjustment, takes a fixture that puts things back.
"""

import json
from contextlib import ExitStack

import pytest

from tests.recount import bills
from tests.support import App
from tests.web.browser import checked_page, chromium
from tests.web.dashboard.data import CLOSED_THROUGH, FINAL_DAYS, TOKEN, more_clicks, other_inputs
from tests.web.month import ADS, FIELDS, RULES, Month
from tests.web.traffic import BAD_LINES, settings


class Site(Month):
    def send(self, clicks):
        lines = [json.dumps(click) for click in clicks]
        self.app.send("click", lines)
        self.recount.add(lines)
        self.settle()

    def command(self, user, action):
        answer = self.worker.post("/api/blacklist", {"users": [user], "action": action, "reason": "a test"})
        self.recount.command(user, action, answer["commands"][0]["time_ms"])
        self.settle()

    def apply(self, path, text):
        return self.worker.post(f"/api/{path}", {"text": text, "reason": "a test"})["version"]

    def in_force(self, path):
        return self.worker.get(f"/api/{path}/file")


@pytest.fixture(scope="package")
def site(kafka, programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    own = {
        "jobs": "clicks,searches,enrichment,sessions",
        "api_token": TOKEN,
        "click_fields": f"{FIELDS},x_app=x_app",
    }
    with ExitStack() as stack:

        def make_app(**values):
            app = stack.enter_context(App(folder / "app", kafka, **values))
            app.bin = programs
            for kind, records in other_inputs().items():
                app.values[f"{kind}_topic"] = f"in.{app.id}.{kind}"
                app.send(kind, records)
            return app

        site = Site(make_app, folder, more_clicks(), **settings(folder), **own)
        site.app.send("click", BAD_LINES)
        site.rejected += len(BAD_LINES)
        site.app.run("days", "close", "--through", CLOSED_THROUGH, "--yes")
        for day in FINAL_DAYS:
            site.recount.close(day)
        site.settle()
        yield site


@pytest.fixture
def worker(site):
    return site.worker


@pytest.fixture
def same_rules(site):
    yield
    site.apply("rules", RULES)
    site.recount.apply(RULES)
    site.settle()


@pytest.fixture
def same_prices(site):
    yield
    site.apply("ads", bills.as_csv(ADS))


@pytest.fixture
def no_adjustments(worker):
    yield
    for row in worker.get("/api/adjustments")["adjustments"]:
        if row["kind"] != "undo" and not row["undone_by"]:
            worker.post(f"/api/adjustments/{row['number']}/undo", {"reason": "a test"})


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It is signed in already."""
    with checked_page(browser, extra_http_headers={"Authorization": f"Bearer {TOKEN}"}) as page:
        yield page


@pytest.fixture
def stranger(browser):
    with checked_page(browser) as page:
        yield page
