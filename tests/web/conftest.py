import pytest

from tests.web.browser import checked_page, chromium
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
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with checked_page(browser) as page:
        yield page
