import pytest

from tests.jobs.clicks.world import World


@pytest.fixture
def make_world(tmp_path):
    return lambda **settings: World(tmp_path, **settings)


@pytest.fixture
def small_pages(monkeypatch):
    """Cuts all long work into pages of a few rows."""

    def set_size(rows):
        monkeypatch.setattr("adflow.engine.batch.ROUND_ROWS", rows)
        monkeypatch.setattr("adflow.jobs.clicks.queries.what_if._STEP_ROWS", rows)
        monkeypatch.setattr("adflow.engine.queries.tables._SIZE_STEP_ROWS", rows)

    return set_size
