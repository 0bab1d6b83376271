"""Workers with both outputs, under steady traffic and under none."""

import time
from collections.abc import Iterator
from itertools import count, cycle
from typing import Any

from benchmarks.harness.drain import drain, settle
from benchmarks.harness.engine import require_equal
from benchmarks.harness.kafka import create_topics
from benchmarks.harness.rig import Figures, Rig
from benchmarks.harness.traffic import PER_S, Traffic, percentiles
from benchmarks.harness.watch import Watch, usage
from benchmarks.inputs import Cache, Clicks, read_lines
from benchmarks.recount import recount
from benchmarks.scenarios.workers import ClickWorkers
from benchmarks.spellings import LINES
from benchmarks.workloads import TWO_RULES, mixed
from tests.support import Worker, until, until_equal

_TRAFFIC_S = 30
_THRESHOLD = 100
_WARM_UP_S = 2
# Two turns of a worker's slowest routine check.
_IDLE_S = 20
_JOIN_LIMIT_S = 900
# A copy that lacks fewer offsets than this is keeping up with the steady clicks.
_LEVEL_OFFSETS = 5000


def prepare_traffic(cache: Cache) -> tuple[list[str], float]:
    """Clicks less their time, and for how many seconds to measure."""
    measured = cache.scaled(_TRAFFIC_S * PER_S)
    lines = read_lines(cache.text(cache.table(mixed, 3 * measured), LINES))
    return [line.partition(",")[2] for line in lines], measured / PER_S


def latency(rig: Rig, prepared: tuple[list[str], float]) -> Iterator[Figures]:
    """On one worker, which a second then joins."""
    clicks, seconds = prepared
    with rig.app(redis=True, mysql=True, ban_threshold=_THRESHOLD) as app:
        engine = ClickWorkers(rig, app, rules=TWO_RULES)
        create_topics(rig.servers.kafka, [engine.input_topic])
        engine.launch()
        engine.wait_ready()
        traffic = Traffic(rig, app, cycle(clicks))
        traffic.send(_WARM_UP_S)
        watch = Watch(engine.pids())
        delays_s = traffic.send(seconds)
        figures = percentiles("latency", delays_s, (50, 99)) | _load(watch)
        figures |= traffic.during("join", lambda: _wait_for_shards(app.worker(wait=False)))
        settle(engine, recount(lambda: traffic.sent, _THRESHOLD, TWO_RULES))
        yield {"records": round(seconds * PER_S)} | figures


def idle(rig: Rig, clicks: Clicks) -> Iterator[Figures]:
    resources = rig.folder / "resources"
    resources.mkdir(parents=True)
    with rig.app(redis=True, mysql=True, resource_dir=resources, **clicks.settings) as app:
        engine = ClickWorkers(rig, app)
        drain(rig, engine, clicks)
        time.sleep(_WARM_UP_S)
        watch = Watch(engine.pids())
        time.sleep(_IDLE_S)
        figures = _load(watch)
        # A worker that has stopped working would be cheap too.
        status = engine.status()
        require_equal("problems", [*status["problems"], *status["workers"][0]["paused"]], [])
        settle(engine, clicks.expected)
        yield {"records": clicks.records} | figures


def handover(rig: Rig, clicks: Clicks) -> Iterator[Figures]:
    """On a large state: a second worker joins, it restarts on its folder, and the first is killed."""
    with rig.app(redis=True, mysql=True, **clicks.settings) as app:
        engine = ClickWorkers(rig, app)
        yield drain(rig, engine, clicks)
        traffic, first = Traffic(rig, app, (f"省0,市0,visitor{n},steady" for n in count())), engine.first
        traffic.send(_WARM_UP_S)
        figures = traffic.during("join", lambda: _wait_for_shards(app.worker(wait=False)))
        second = app.workers[1]
        figures |= traffic.during("restart", lambda: _restart(second))

        second.env["ADFLOW_STANDBYS"] = "1"
        _restart(second)
        until(lambda: _has_level_copies(second), _JOIN_LIMIT_S)
        figures |= traffic.during("kill", first.kill)

        due = clicks.expected.ledger()
        due |= {key: due[key] + len(traffic.sent) for key in ("read", "valid")}
        until_equal(lambda: {key: second.get("/api/ledger")["ledger"][key] for key in due}, due)
        yield figures


def _load(watch: Watch) -> Figures:
    used = usage(watch.samples[0], watch.sample())
    return {"core_percent": 100 * used["cpu_s"] / used["seconds"]} | used


def _status(worker: Worker) -> Any:
    return worker.get("/api/status")["status"]["workers"][0]


def _wait_for_shards(worker: Worker) -> None:
    until(lambda: worker.is_ready() and _status(worker)["shards"], _JOIN_LIMIT_S)


def _restart(worker: Worker) -> None:
    worker.stop()
    _wait_for_shards(worker.start(wait=False))


def _has_level_copies(worker: Worker) -> bool:
    copies = _status(worker)["copies"]
    return bool(copies) and max(copies.values()) < _LEVEL_OFFSETS
