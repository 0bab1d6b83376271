"""The benchmark on a tiny input: that it runs and judges, never how fast."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.figures.page import rewrite_page
from benchmarks.harness.drain import drain, settle
from benchmarks.harness.rig import Rig
from benchmarks.inputs import WARM_UP_LINES, Cache
from benchmarks.scenarios import SCENARIOS
from benchmarks.scenarios.compare import compare_clicks
from benchmarks.scenarios.workers import Workers
from tests.support.waiting import TIMEOUT_S

ROOT = Path(__file__).parents[1]


def swap_two(table):
    """The same total, with two different values in each other's place."""
    low, high = min(table, key=table.get), max(table, key=table.get)
    return table | {low: table[high], high: table[low]}


def test_a_worker_is_timed_on_right_results_and_refused_on_wrong_ones(servers, tmp_path):
    rig = Rig(servers, tmp_path, patience_s=TIMEOUT_S)
    clicks = SCENARIOS["adflow-1"].prepare(Cache(tmp_path, scale=0.003))
    right = clicks.expected
    assert right.bans
    with rig.app(ban_threshold=clicks.threshold) as app:
        engine = Workers(app, "click", compare_clicks)
        figures = drain(rig, engine, clicks)
        assert figures["records"] == 6000 - WARM_UP_LINES
        assert figures["per_s"] > 0

        for name, wrong in {
            "ledger": clicks.warm,
            "blacklist": replace(right, bans=right.bans | {"innocent": "2026-09-21"}),
            "counts": replace(right, counts=swap_two(right.counts)),
            "trend": replace(right, minutes=swap_two(right.minutes)),
        }.items():
            with pytest.raises(AssertionError, match=f"^{name}"):
                settle(replace(rig, patience_s=0), engine, wrong)


def test_a_verdict_follows_from_the_figures(tmp_path):
    page = shutil.copy(ROOT / "docs" / "reference" / "performance.md", tmp_path / "performance.md")
    run = {"date": "2026-01-01", "machine": "two cores"}
    latency = {"latency_p50_ms": 250, "latency_p99_ms": 1001}
    rewrite_page(page, {"latency": run | latency, "idle": run | {"failed": "error"}})
    text = page.read_text("utf-8")
    assert "| at most 250 ms | 250 ms | met |" in text
    assert "| at most 1,000 ms | 1,001 ms | **missed** |" in text
    assert "| at most 3.0% of a core |  | not measured |" in text
