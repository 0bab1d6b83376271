import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.waiting import TIMEOUT_S
from tests.web.traffic import Traffic, settings


@pytest.fixture(scope="module")
def make_traffic(make_module_app, tmp_path_factory):
    """Gives the Traffic of a new app, which has no outputs unless they are named."""

    def make(**more):
        folder = tmp_path_factory.mktemp("areas")
        return Traffic(make_module_app(**{"redis_url": None, "mysql_url": None} | settings(folder) | more))

    return make


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need Chromium on the PATH; `make test` installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """Far from the app's time zone. A script's error, or a breach of the page's policy, fails the test."""
    with browser.new_context(timezone_id="America/Lima", viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(TIMEOUT_S * 1000)
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        yield page
        assert errors == []
