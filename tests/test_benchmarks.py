"""The benchmark on a tiny input: that it runs and judges, never how fast."""

import shutil
from dataclasses import replace

import pytest

from benchmarks.harness.backlog import WARM_UP_LINES, Backlog
from benchmarks.harness.drain import drain, settle
from benchmarks.harness.kafka import create_topics
from benchmarks.harness.rig import ROOT, Rig
from benchmarks.inputs import Cache, read_lines
from benchmarks.recount import recount
from benchmarks.results import measure, read_results, result_text, rewrite_page
from benchmarks.run import take_turns
from benchmarks.scenarios import SCENARIOS, Row, Scenario, Side
from benchmarks.scenarios.report import duckdb_report, prepare_file
from benchmarks.scenarios.workers import ClickWorkers
from benchmarks.spellings import BAD_JSON, JSON
from benchmarks.workloads import FIVE_RULES, TWO_RULES, mixed
from tests.support.waiting import TIMEOUT_S, until_equal

PAGE = ROOT / "docs" / "reference" / "performance.md"


def swap_two(values):
    """The same total, with two different values in each other's place."""
    low, high = min(values, key=values.get), max(values, key=values.get)
    return values | {low: values[high], high: values[low]}


def test_a_worker_is_timed_on_right_results_and_refused_on_wrong_ones(servers, tmp_path):
    rig = Rig(servers, tmp_path, patience_s=TIMEOUT_S)
    clicks = Cache(tmp_path).clicks(mixed, 6000, FIVE_RULES, BAD_JSON, shuffled=True)
    right = clicks.expected
    assert right.bans
    assert right.rejected == 60
    with rig.app(**clicks.settings) as app:
        figures = drain(rig, ClickWorkers(rig, app, rules=FIVE_RULES), clicks)
        assert figures["records"] == 6000 - WARM_UP_LINES
        assert figures["cpu_s"] > 0

        for name, wrong in {
            "ledger": clicks.warm,
            "rules": replace(right, rules=swap_two(right.rules)),
            "blacklist": replace(right, bans=right.bans | {"innocent": "2026-09-21"}),
            "counts": replace(right, counts=swap_two(right.counts)),
            "trend": replace(right, minutes=swap_two(right.minutes)),
        }.items():
            with pytest.raises(AssertionError, match=f"^{name}"):
                settle(ClickWorkers(replace(rig, patience_s=0), app), wrong)


def test_a_backlog_holds_every_record_and_shows_only_the_warm_up_until_its_release(servers, tmp_path):
    cache = Cache(tmp_path)
    table = cache.table(mixed, 9002)
    lines = [line.encode() for line in read_lines(cache.text(table, JSON))]
    with Rig(servers, tmp_path).app() as app:
        topic = app.topic("click")
        create_topics(servers.kafka, [topic])
        backlog = Backlog(servers.kafka, topic, cache.batches(table, JSON))
        backlog.load()
        assert sorted(app.topics.read(topic)) == lines[:WARM_UP_LINES]
        backlog.release()
        until_equal(lambda: sorted(app.topics.read(topic)), lines)


def test_sides_run_in_turns_and_a_ratio_is_taken_within_each(tmp_path):
    order = []

    def side(name, *rates):
        def run(_, left):
            order.append(name)
            rate = next(left)
            assert rate
            yield {"records": 1, "per_s": rate}

        return Side(1, lambda _: iter(rates), run)

    sides = {"a": side("a", 100, 400, 200), "b": side("b", 300, 400, 500), "c": side("c", 900, 0)}
    good, failed = (Row("", "per_s", side=name, over="a") for name in "bc")
    scenario = Scenario(sides, [good, failed], turns=3)
    *_, runs = take_turns(scenario, Cache(tmp_path), Rig(None, tmp_path), slack=1)
    assert "".join(order) == "abcabcab"
    assert result_text(good, measure(good, runs)) == "2.5 × (1.0–3.0)"
    assert measure(failed, runs) is None


def test_the_recount_marks_repeats_and_bursts_at_their_edges():
    lines = [f"{time_ms},P,repeats,u,1" for time_ms in (0, 10_000, 20_001)]
    lines += [f"{ad},P,{clicks},{clicks},{ad}" for clicks in (20, 21) for ad in range(clicks)]
    counts = recount(lambda: lines, 100, TWO_RULES).counts
    valid = [sum(n for key, (_, n) in counts.items() if key[2] == city) for city in ("repeats", "20", "21")]
    assert valid == [2, 20, 0]


@pytest.mark.parametrize("with_rules", [False, True])
def test_the_query_that_a_report_is_raced_against_gives_the_recount(tmp_path, with_rules):
    file = prepare_file(Cache(tmp_path), 6000, with_rules=with_rules)
    [figures] = duckdb_report(Rig(None, tmp_path), file)
    assert figures["records"] == 6000


def test_the_page_shows_a_figure_only_for_what_was_measured(tmp_path):
    page = shutil.copy(PAGE, tmp_path / PAGE.name)
    alone = {"adflow": [{"records": 2_000_000, "per_s": 123_456, "cpu_s_per_million": 12.5}]}
    measured = {"per_s of adflow": measure(SCENARIOS["daily"].rows[0], alone)}
    measured["per_s of adflow"] |= {"machine": "a laptop", "commit": "abc1234"}
    rewrite_page(page, {"daily": measured})
    rows = [line for line in page.read_text("utf-8").splitlines() if line.count("|") == 6][2:]
    assert rows[0].endswith("|123,456 a second|2|1|abc1234|")
    assert all("|Not measured|" in row for row in rows[1:])


def test_the_page_shows_the_stored_results(tmp_path):
    copy = shutil.copy(PAGE, tmp_path / PAGE.name)
    rewrite_page(copy, read_results(ROOT / "benchmarks" / "results.json"))
    assert copy.read_text("utf-8") == PAGE.read_text("utf-8"), 'run: make bench ARGS="--publish"'
