"""How long counting pauses when workers change."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.harness.drain import drain
from benchmarks.harness.latency import probe_click, send_steadily
from benchmarks.harness.rig import Figures, Rig
from benchmarks.inputs import Clicks
from benchmarks.scenarios.compare import compare_clicks
from benchmarks.scenarios.workers import Workers
from tests.support import App, Worker, until, until_equal

_PER_S = 1000
_PROBE_EVERY = 25
_STRETCH_S = 5
_WARM_UP_LIMIT_S = 900
# A copy that lacks fewer offsets than this is keeping up with the steady clicks.
_LEVEL_OFFSETS = 5000


class _Traffic:
    """Steady clicks, each by a new user. A pause is the longest time that a probe takes to reach Redis."""

    def __init__(self, rig: Rig, app: App) -> None:
        self.sent = 0
        self._rig = rig
        self._app = app

    def during(self, name: str, change: Callable[[], object]) -> Figures:
        def timed() -> float:
            time.sleep(1)
            began = time.monotonic()
            change()
            return time.monotonic() - began

        with ThreadPoolExecutor(1) as pool:
            changing, delays_s = pool.submit(timed), []
            while not changing.done():
                delays_s += self.stretch()
        return {f"{name}_s": changing.result(), f"{name}_pause_s": max(delays_s + self.stretch())}

    def stretch(self) -> list[float]:
        numbers = range(self.sent, self.sent + _STRETCH_S * _PER_S)
        self.sent = numbers.stop
        clicks = [f"省0,市0,visitor{n},steady" if n % _PROBE_EVERY else probe_click(n) for n in numbers]
        return send_steadily(self._rig, self._app.topic("click"), clicks, _PER_S, self._in_redis)[1]

    def _in_redis(self, ads: Collection[str]) -> list[str]:
        key = f"{self._app.redis_prefix}last:ads:hour:count"
        hours = self._app.redis.hmget(key, list(ads)) if ads else []
        return [ad for ad, hour in zip(ads, hours, strict=True) if hour]


def handover_pauses(rig: Rig, clicks: Clicks) -> Figures:
    """On one state: a second worker joins, it restarts on its folder, and the first is killed."""
    with rig.app(sinks=True, ban_threshold=clicks.threshold) as app:
        engine = Workers(app, "click", compare_clicks)
        figures = {"worker_peak_mib": drain(rig, engine, clicks)["peak_mib"]}
        figures |= {"pairs": clicks.expected.pairs, "state_mib": engine.state_mib()}
        traffic, first = _Traffic(rig, app), engine.first
        traffic.stretch()
        figures |= traffic.during("join", lambda: _wait_for_shards(app.worker(wait=False)))
        second = app.workers[1]
        figures |= traffic.during("restart", lambda: _restart(second))

        second.env["ADFLOW_STANDBYS"] = "1"
        _restart(second)
        until(lambda: _has_level_copies(second), _WARM_UP_LIMIT_S)
        figures |= traffic.during("kill", first.kill)

        ledger = clicks.expected.ledger()
        ledger |= {key: ledger[key] + traffic.sent for key in ("read", "valid")}
        until_equal(lambda: second.get("/api/ledger")["ledger"], ledger)
        return figures


def _status(worker: Worker) -> Any:
    return worker.get("/api/status")["status"]["workers"][0]


def _wait_for_shards(worker: Worker) -> None:
    until(lambda: worker.is_ready() and _status(worker)["shards"], _WARM_UP_LIMIT_S)


def _restart(worker: Worker) -> None:
    worker.stop()
    _wait_for_shards(worker.start(wait=False))


def _has_level_copies(worker: Worker) -> bool:
    copies = _status(worker)["copies"]
    return bool(copies) and max(copies.values()) < _LEVEL_OFFSETS
