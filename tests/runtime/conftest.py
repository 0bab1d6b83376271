from functools import partial

import pytest


@pytest.fixture
def click_app(make_app):
    """Makes an app that counts clicks, with no output unless one is given."""
    return partial(make_app, jobs="clicks", redis_url=None, mysql_url=None)
