"""Reading and working the dashboard in a browser. The fixture `page` is in conftest.py."""

import csv
from urllib.parse import urlencode

from playwright.sync_api import expect

from tests.support.waiting import TIMEOUT_S

expect.set_options(timeout=TIMEOUT_S * 1000)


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
