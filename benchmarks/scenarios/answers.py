"""How long the API takes, on an idle worker and on one with a backlog."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.backlog import Backlog
from benchmarks.harness.drain import drain, settle
from benchmarks.harness.engine import require_equal
from benchmarks.harness.rig import Figures, Rig
from benchmarks.harness.traffic import percentiles
from benchmarks.inputs import Cache, Clicks
from benchmarks.recount import MINUTE_MS, Recount
from benchmarks.scenarios.compare import compare_top
from benchmarks.scenarios.workers import ClickWorkers
from benchmarks.workloads import mixed
from tests.support import Worker

_IDLE_TURNS = 20
_PAUSE_S = 0.05


class Prepared(NamedTuple):
    stored: Clicks
    more: Path
    both: Recount


class _Questions:
    def __init__(self, worker: Worker, stored: Recount) -> None:
        self.bot = min(stored.bans)
        self._worker = worker
        self._paths = {
            "top_ads": "/api/top-ads",
            "trend": f"/api/trend?end={stored.last_minute * MINUTE_MS}",
            "evidence": f"/api/blacklist/{self.bot}",
        }
        self.last: dict[str, Any] = {}

    def time(self, label: str, go_on: Callable[[int], bool]) -> Figures:
        """Ask each in turn, for as long as `go_on` says after so many turns."""
        delays_s: defaultdict[str, list[float]] = defaultdict(list)
        turns = 0
        while turns < 2 or go_on(turns):
            turns += 1
            for name, path in self._paths.items():
                time.sleep(_PAUSE_S)
                asked_s = time.monotonic()
                response = self._worker.request("GET", path)
                delays_s[name].append(time.monotonic() - asked_s)
                require_equal(f"status of {path}", response.status, 200)
                self.last[name] = response
        figures = {f"{label}_turns": turns}
        for name, delays in delays_s.items():
            figures |= percentiles(f"{label}_{name}", delays, (50, 95))
        return figures


def prepare_answers(cache: Cache) -> Prepared:
    stored, more = cache.clicks(mixed, 2_000_000), cache.table(mixed, cache.scaled(2_000_000), seed=2)
    return Prepared(stored, cache.batches(more), cache.recount([stored.table, more], stored.threshold, {}))


def answer_times(rig: Rig, prepared: Prepared) -> Iterator[Figures]:
    stored, more, both = prepared
    with rig.app(ban_threshold=stored.threshold) as app:
        engine = ClickWorkers(rig, app)
        foreign_cores = drain(rig, engine, stored)["foreign_cores"]
        questions = _Questions(engine.first, stored.expected)
        idle = questions.time("idle", lambda turns: turns < _IDLE_TURNS)
        _compare(questions, stored.expected)

        backlog = Backlog(rig.servers.kafka, engine.input_topic, more, warm_up_lines=0)
        backlog.load()
        backlog.release()
        total = both.ledger()["read"]
        busy = questions.time("backlog", lambda _: engine.first.get("/api/ledger")["ledger"]["read"] < total)
        settle(engine, both)
        yield {"records": stored.records, "foreign_cores": foreign_cores} | idle | busy


def _compare(questions: _Questions, expected: Recount) -> None:
    answers = {name: response.json() for name, response in questions.last.items()}
    compare_top(answers["top_ads"], expected)
    require_equal("trend", answers["trend"]["trend"]["ads"], expected.hour(expected.last_minute))
    require_equal("evidence", answers["evidence"]["totals"]["invalid"], expected.bot_clicks[questions.bot])
