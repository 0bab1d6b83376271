"""A worker with every job and both outputs, under steady traffic and under none."""

import time
from collections.abc import Collection

from benchmarks.harness.drain import drain, settle
from benchmarks.harness.engine import require_equal
from benchmarks.harness.kafka import create_topics
from benchmarks.harness.latency import percentiles, probe_click, send_steadily
from benchmarks.harness.rig import Figures, Rig
from benchmarks.harness.watch import Watch, usage
from benchmarks.inputs import Cache, Clicks, read_lines
from benchmarks.recount import recount
from benchmarks.scenarios.compare import compare_clicks
from benchmarks.scenarios.workers import Workers
from benchmarks.workloads import mixed

_PER_S = 1000
_PROBE_EVERY = 25
_TRAFFIC_S = 300
_RULES = ("repeat", "burst")
_WARM_UP_CLICKS = 2 * _PER_S
# Two turns of a worker's slowest routine check.
_IDLE_S = 20
_COOL_DOWN_S = 2


def prepare_traffic(cache: Cache) -> list[str]:
    """Clicks less their time."""
    lines = read_lines(cache.click_file(mixed, _WARM_UP_CLICKS + cache.scaled(_TRAFFIC_S * _PER_S)))
    return [line.partition(",")[2] if n % _PROBE_EVERY else probe_click(n) for n, line in enumerate(lines)]


def redis_latency(rig: Rig, clicks: list[str]) -> Figures:
    with rig.app(sinks=True) as app:
        engine = Workers(app, "click", compare_clicks, rules=_RULES)
        create_topics(rig.servers.kafka, [engine.input_topic])
        engine.launch()
        engine.wait_ready()

        def in_redis(ads: Collection[str]) -> list[str]:
            hours = app.redis.hmget(f"{app.redis_prefix}last:ads:hour:count", list(ads)) if ads else []
            return [ad for ad, hour in zip(ads, hours, strict=True) if hour]

        early, _ = send_steadily(rig, engine.input_topic, clicks[:_WARM_UP_CLICKS], _PER_S, in_redis)
        with Watch(engine.pids()) as watch:
            lines, delays_s = send_steadily(
                rig, engine.input_topic, clicks[_WARM_UP_CLICKS:], _PER_S, in_redis
            )
        settle(rig, engine, recount(lambda: early + lines, app.settings().ban_threshold, _RULES))
        return _load(watch) | percentiles("latency", delays_s, (50, 99))


def idle(rig: Rig, clicks: Clicks) -> Figures:
    resources = rig.folder / "resources"
    resources.mkdir(parents=True)
    with rig.app(sinks=True, ban_threshold=clicks.threshold, resource_dir=resources) as app:
        engine = Workers(app, "click", compare_clicks)
        drain(rig, engine, clicks)
        time.sleep(_COOL_DOWN_S)
        with Watch(engine.pids()) as watch:
            time.sleep(_IDLE_S)
        # A worker that has stopped working would be cheap too.
        status = engine.status()
        require_equal("problems", [*status["problems"], *status["workers"][0]["paused"]], [])
        engine.check(clicks.expected)
        return _load(watch)


def _load(watch: Watch) -> Figures:
    used = usage(watch.samples[0], watch.samples[-1])
    return used | {"core_percent": 100 * used["cpu_s"] / used["seconds"]}
