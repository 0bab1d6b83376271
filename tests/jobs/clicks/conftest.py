import pytest

from tests.jobs.clicks.world import World

_SMALL = {
    "store.BLOCK_ROWS": lambda rows: 4 * rows,
    "store._CACHED_CELLS": lambda rows: 50 * rows,
    "store._FIRST_PAIRS": lambda rows: 20 * rows,
    "screen._RUN_CLICKS": lambda rows: rows,
    "rules.counters._FIRST_CELLS": lambda rows: 1 << rows % 7,
    "rules.counters._RECENT_CODES": lambda rows: rows,
    "rules.counters._RECENT_ROUNDS": lambda rows: rows % 2,
    "rules.counters._JUDGED_ROWS": lambda rows: rows,
    "rules.counters._MOST_BROKEN": lambda rows: rows // 2,
    "rules.counters._MOST_CANDIDATES": lambda rows: 20 * rows,
    "rules.counters._WARM_ROWS": lambda rows: 3 * rows,
    "rules.counters._KEY_BITS": lambda rows: 3 if rows % 3 == 0 else 36,
    "screen._SHOWN_PAGES": lambda rows: 10,
    "rekeyed._SHOWN_PAGES": lambda rows: 5,
    "passes._READ_PAGES": lambda rows: 1,
    "count._FEW_ROWS": lambda rows: rows,
    "count._STEP_PAGES": lambda rows: 2,
}


@pytest.fixture(autouse=True)
def _small_pages_of_marks(request, monkeypatch):
    """Every other seed spreads a day's marks over many rows. That size is stored, so it is set only once."""
    if getattr(request.node, "callspec", None) and request.node.callspec.params.get("seed", 0) % 2:
        for module in ("store", "changes", "screen"):
            monkeypatch.setattr(f"adflow.jobs.clicks.{module}.PAGE_CLICKS", 16)


@pytest.fixture
def make_world(tmp_path):
    return lambda **settings: World(tmp_path, **settings)


@pytest.fixture
def small_pages(monkeypatch):
    """Cuts all long work into pages of a few rows, and makes blocks, counters and caches as small."""

    def set_size(rows):
        monkeypatch.setattr("adflow.engine.batch.ROUND_ROWS", rows)
        monkeypatch.setattr("adflow.jobs.clicks.api.what_if._STEP_ROWS", 20 * rows)
        monkeypatch.setattr("adflow.engine.queries.builtin._SIZE_STEP_ROWS", rows)
        if rows < 1000:
            for name, size in _SMALL.items():
                monkeypatch.setattr(f"adflow.jobs.clicks.{name}", size(rows))
            monkeypatch.setattr("adflow.engine.frames._JSON_ROWS", rows)

    return set_size
