import pytest

from tests.jobs.sessions.rig import Rig


@pytest.fixture
def rig():
    with Rig(partitions=3) as driver:
        yield driver


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr("adflow.jobs.sessions.store.SLICE_ENTRIES", 150)
    monkeypatch.setattr("adflow.jobs.sessions.store.MAX_SLICE_ENTRIES", 750)
    monkeypatch.setattr("adflow.jobs.sessions.store._NODE_ENTRIES", 60)
    monkeypatch.setattr("adflow.jobs.sessions.store._BLOCKS_AT_ONCE", 3)
