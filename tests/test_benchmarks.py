"""The benchmark on a tiny input: that it runs and judges, never how fast."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.figures.page import rewrite_page
from benchmarks.figures.tables import table
from benchmarks.harness.drain import drain, settle
from benchmarks.harness.rig import Rig
from benchmarks.inputs import WARM_UP_LINES, Cache
from benchmarks.recount import recount
from benchmarks.results import read_results
from benchmarks.run import take_turns
from benchmarks.scenarios import Scenario, Side
from benchmarks.scenarios.compare import compare_clicks
from benchmarks.scenarios.workers import Workers
from benchmarks.workloads import mixed
from tests.support.waiting import TIMEOUT_S

ROOT = Path(__file__).parents[1]


def swap_two(values):
    """The same total, with two different values in each other's place."""
    low, high = min(values, key=values.get), max(values, key=values.get)
    return values | {low: values[high], high: values[low]}


def test_a_worker_is_timed_on_right_results_and_refused_on_wrong_ones(servers, tmp_path):
    rig = Rig(servers, tmp_path, tmp_path, patience_s=TIMEOUT_S)
    clicks = Cache(tmp_path).clicks(mixed, 6000)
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


def test_sides_run_in_turns_and_a_failed_one_has_no_figures(tmp_path):
    order = []

    def side(name, *rates):
        def run(_, left):
            order.append(name)
            rate = next(left)
            assert rate
            return {"per_s": rate}

        return Side(1, lambda _: iter(rates), run)

    sides = {"a": side("a", 100, 400, 200), "b": side("b", 300, 400, 500), "c": side("c", 900, 0)}
    scenario = Scenario("Three sides", sides)
    *_, runs = take_turns(scenario, Cache(tmp_path), Rig(None, tmp_path, tmp_path), slack=1)
    assert "".join(order) == "abcabcab"
    assert table(scenario, runs).splitlines()[2:] == [
        "| Records a second | 200 (100 to 400) | 400 (300 to 500) |  |",
        "| Speed, against the first column |  | **2.50 ×** (1.00 to 3.00) |  |",
        "| Failed |  |  | check failed |",
    ]


def test_the_recount_marks_repeats_and_bursts_at_their_edges():
    lines = [f"{time_ms},P,repeats,u,1" for time_ms in (0, 10_000, 20_001)]
    lines += [f"{ad},P,{clicks},{clicks},{ad}" for clicks in (20, 21) for ad in range(clicks)]
    counts = recount(lambda: lines, 100, ("repeat", "burst")).counts
    valid = [sum(n for key, (_, n) in counts.items() if key[2] == city) for city in ("repeats", "20", "21")]
    assert valid == [2, 20, 0]


def test_the_page_shows_the_stored_results(tmp_path):
    page = ROOT / "docs" / "reference" / "performance.md"
    copy = shutil.copy(page, tmp_path / page.name)
    rewrite_page(copy, read_results(ROOT / "benchmarks" / "results.json"))
    assert copy.read_text("utf-8") == page.read_text("utf-8"), 'run: make bench ARGS="--publish"'
