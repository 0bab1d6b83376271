"""Times an engine through a backlog, from its release until the last right result is committed."""

import time
from typing import Any

from benchmarks.harness.backlog import Backlog
from benchmarks.harness.engine import Engine
from benchmarks.harness.kafka import create_topics
from benchmarks.harness.rig import Figures, Rig
from benchmarks.harness.watch import Watch, usage
from benchmarks.inputs import WARM_UP_LINES, Input

# A check takes CPU, so it waits until the engine commits nothing and is not busy, or has long been silent.
_QUIET_SAMPLES = 5
_BUSY_CORES = 0.8
_SILENT_S = 10
_RECHECK_S = 3


def drain(rig: Rig, engine: Engine, given: Input) -> Figures:
    """Launches the engine, and leaves it running with everything counted."""
    create_topics(rig.servers.kafka, [engine.input_topic])
    engine.launch()
    backlog = load(rig, engine, given)
    engine.wait_ready()
    return release(rig, engine, backlog, given)


def load(rig: Rig, engine: Engine, given: Input) -> Backlog:
    create_topics(rig.servers.kafka, [engine.input_topic])
    backlog = Backlog(rig.servers.kafka, engine.input_topic, given.file)
    backlog.load()
    return backlog


def release(rig: Rig, engine: Engine, backlog: Backlog, given: Input) -> Figures:
    settle(rig, engine, given.warm)
    with Watch(engine.pids(), engine.progress) as watch:
        backlog.release()
        _wait_until_right(rig, engine, given.expected, watch)
    return rates(given.records - WARM_UP_LINES, usage(watch.samples[0], watch.last_change()))


def settle(rig: Rig, engine: Engine, expected: Any) -> None:
    """Wait for these results. Raises AssertionError if the engine comes to rest on others."""
    with Watch(engine.pids(), engine.progress) as watch:
        _wait_until_right(rig, engine, expected, watch)


def rates(records: int, used: Figures) -> Figures:
    return used | {
        "records": records,
        "per_s": records / used["seconds"],
        "per_cpu_s": records / used["cpu_s"],
        "cpu_s_per_million": used["cpu_s"] / records * 1e6,
        "server_cpu_s_per_million": used["server_cpu_s"] / records * 1e6,
    }


def _wait_until_right(rig: Rig, engine: Engine, expected: Any, watch: Watch) -> None:
    checked, checked_at_s = None, 0.0
    while True:
        time.sleep(0.05)
        engine.pids()
        watch.check()
        change, recent = watch.last_change(), watch.samples[-1 - _QUIET_SAMPLES :]
        if len(recent) <= _QUIET_SAMPLES or change.at_s > recent[0].at_s:
            continue
        silent_s, used = recent[-1].at_s - change.at_s, usage(recent[0], recent[-1])
        if used["cpu_s"] > _BUSY_CORES * used["seconds"] and silent_s < _SILENT_S:
            continue
        if change is checked and time.monotonic() - checked_at_s < _RECHECK_S:
            continue
        try:
            return engine.check(expected)
        except AssertionError:
            if silent_s > rig.patience_s:
                raise
            checked, checked_at_s = change, time.monotonic()
