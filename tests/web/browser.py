"""Reading and working the dashboard in a browser. The fixture `page` is in conftest.py."""

import csv
import shutil
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.support.waiting import TIMEOUT_S

expect.set_options(timeout=TIMEOUT_S * 1000)


@contextmanager
def chromium():
    # The first has no windows and no toolbar, which the others build again for each test.
    program = next(
        filter(None, map(shutil.which, ("chromium-headless-shell", "chromium", "chromium-browser"))), None
    )
    assert program, "these tests need Chromium on the PATH; `make test` installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def checked_page(browser, **options):
    """Far from the app's time zone. A script's error, or a breach of the page's policy, fails the test."""
    size = {"width": 1280, "height": 900}
    with browser.new_context(timezone_id="America/Lima", viewport=size, **options) as context:
        context.set_default_timeout(TIMEOUT_S * 1000)
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        yield page
        page.unroute_all(behavior="ignoreErrors")
        assert errors == []


def visit(tab, worker, **choices):
    tab.goto(f"{worker.url}/#{urlencode(choices)}")


def panel(page, title):
    return page.get_by_role("region", name=title, exact=True)


def figure(within, label):
    return within.locator(f".figure:has(> .label:text-is('{label}')) > strong")


def rows(within):
    """The text of each row's cells, without those that are empty or hold a bar."""
    read = """rows => rows.map((row) => [...row.cells].filter((cell) => !cell.querySelector(".bar"))
        .map((cell) => cell.textContent.trim()).filter(Boolean))"""
    return within.locator("tbody tr").evaluate_all(read)


def download(within):
    """The rows of the file that the first download button saves."""
    with within.page.expect_download() as started:
        within.get_by_role("button", name="Download CSV").first.click()
    with started.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def press(within, name):
    """Follow the first link of this name, or press such a button."""
    link, button = (within.get_by_role(role, name=name, exact=True) for role in ("link", "button"))
    link.or_(button).first.click()


def enter(within, label, text):
    within.get_by_label(label, exact=True).fill(text)
    within.get_by_label(label, exact=True).press("Enter")


def column(within, *labels):
    """The text under these headings, for each row of the first table."""
    read = """(tables, labels) => [...(tables[0]?.tBodies[0].rows ?? [])].map((row) => labels.map(
        (label) => [...row.cells].find((cell) => cell.dataset.label === label)?.textContent.trim()))"""
    found = within.locator("table").evaluate_all(read, labels)
    return [row[0] if len(labels) == 1 else tuple(row) for row in found]


def requests_to(page, path):
    seen = []
    page.on("request", lambda request: urlsplit(request.url).path == path and seen.append(request.url))
    return seen


def settle(page):
    """Wait until every panel has its answer."""
    expect(page.locator("main .panel").first).to_be_visible()
    expect(page.locator("[aria-busy]")).to_have_count(0)
