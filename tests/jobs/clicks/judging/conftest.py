import pytest

from tests.jobs.clicks.judging.world import RuledWorld


@pytest.fixture
def make_world(tmp_path):
    return lambda **settings: RuledWorld(tmp_path, **settings)
