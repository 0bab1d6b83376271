"""Times an engine through a backlog, from its release until the last right result is committed."""

import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness.backlog import WARM_UP_LINES, Backlog
from benchmarks.harness.engine import Engine
from benchmarks.harness.kafka import create_topics
from benchmarks.harness.rig import Figures, Rig
from benchmarks.harness.watch import Sample, Watch, usage
from benchmarks.inputs import Input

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
    return release(engine, backlog, given)


def load(rig: Rig, engine: Engine, given: Input) -> Backlog:
    backlog = Backlog(rig.servers.kafka, engine.input_topic, given.batches)
    backlog.load()
    return backlog


def release(engine: Engine, backlog: Backlog, given: Input) -> Figures:
    settle(engine, given.warm)
    watch = Watch(engine.pids())
    backlog.release()
    end = engine.wait(given.expected, watch)
    return rates(given.records - WARM_UP_LINES, usage(watch.samples[0], end))


def settle(engine: Engine, expected: Any) -> None:
    """Wait for these results. Raises AssertionError if the engine comes to rest on others."""
    engine.wait(expected, Watch(engine.pids()))


def rates(records: int, used: Figures) -> Figures:
    return {
        "records": records,
        "per_s": records / used["seconds"],
        "cpu_s_per_million": used["cpu_s"] / records * 1e6,
        **used,
    }


def wait_at_rest(rig: Rig, engine: Any, watch: Watch, check: Callable[[], None]) -> Sample:
    """For an engine that cannot say when it is done: its last commit counts, once `check` passes after it.

    `engine.progress()` must change with each commit, and be cheap.
    """
    watch.progress = engine.progress
    checked, checked_at_s = None, 0.0
    with watch:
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
                check()
                break
            except AssertionError:
                if silent_s > rig.patience_s:
                    raise
                checked, checked_at_s = change, time.monotonic()
    return watch.last_change()
