"""Keywords, enrichment and sessions, each on one worker, against the recounts that their tests use."""

import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.backlog import WARM_UP_LINES
from benchmarks.harness.drain import drain, load, release
from benchmarks.harness.engine import require_equal
from benchmarks.harness.kafka import PARTITIONS, create_topics
from benchmarks.harness.rig import Figures, Rig
from benchmarks.harness.watch import Watch
from benchmarks.inputs import Cache, Input, read_lines, warm_up_lines
from benchmarks.scenarios.workers import JobWorker, records_read
from benchmarks.workloads import START_MS
from tests.jobs.enrichment.workload import as_rejoin, measurements, rejoin, resource_files
from tests.jobs.searches import workload as keywords
from tests.jobs.sessions import generate
from tests.jobs.sessions import recount as sessions
from tests.support import Worker, until

_MILLION = 1_000_000
_HOUR_MS = 3_600_000
_RESOURCE_FILE = "part-0.csv"
_TASKS = {"all": {}, "filtered": {"startAge": 20, "sex": "female", "categoryIds": ["1", "2", "3", "7"]}}


class Expected(NamedTuple):
    read: int
    results: Any


def _input(cache: Cache, file: Path, count: int, recount: Callable[[Any], Any]) -> Input:
    warm, whole = cache.value(file.stem, lambda: (recount(warm_up_lines(file)), recount(read_lines(file))))
    return Input(cache.batches_of(file), count, Expected(WARM_UP_LINES, warm), Expected(count, whole))


def prepare_searches(cache: Cache) -> Input:
    count = cache.scaled(_MILLION)
    lines = keywords.searches(1, count, START_MS, days=1, users=_MILLION, keywords=10_000)
    return _input(cache, cache.file(f"searches-{count}", lambda: lines), count, keywords.recount)


def search_rate(rig: Rig, searches: Input) -> Iterator[Figures]:
    def compare(worker: Worker, expected: Expected) -> None:
        require_equal("searches read", records_read(worker), expected.read)
        require_equal("keywords", keywords.as_recount(worker.get("/api/keywords")), expected.results)

    with rig.app() as app:
        yield drain(rig, JobWorker(rig, app, "search", compare), searches)


def prepare_enrichment(cache: Cache) -> tuple[Path, Input]:
    """About four rows a key in six hours, and events in the hours after, of which 3% match nothing."""
    count = cache.scaled(_MILLION)
    keys = count // 4
    rows = cache.file(
        f"resources-{count}",
        lambda: resource_files(1, count, START_MS, files=1, days=0.25, keys=keys)[_RESOURCE_FILE],
    )
    events = measurements(1, count, START_MS + 6 * _HOUR_MS, days=0.5, keys=keys + keys // 50)
    file = cache.file(f"measurements-{count}", lambda: events)
    return rows, _input(cache, file, count, lambda lines: rejoin(lines, {_RESOURCE_FILE: read_lines(rows)}))


def enrichment_rate(rig: Rig, prepared: tuple[Path, Input]) -> Iterator[Figures]:
    rows, events = prepared
    folder = rig.folder / "resources"
    folder.mkdir(parents=True)
    draft = shutil.copy(rows, folder / "draft.tmp")
    with rig.app(resource_dir=folder, join_wait=0) as app:

        def compare(worker: Worker, expected: Expected) -> None:
            left = worker.get("/api/enrichment")["enrichment"]["events"]
            require_equal("events that have left", left["matched"] + left["unmatched"], expected.read)
            require_equal("enriched", as_rejoin(app.topics.read(app.topic("enriched"))), expected.results)

        engine = JobWorker(rig, app, "measurement", compare)
        create_topics(rig.servers.kafka, [engine.input_topic])
        engine.launch()
        engine.wait_ready()
        loaded = [{"file": _RESOURCE_FILE, "state": "loaded", "rows": events.records, "rejected": 0}]
        put_s = time.monotonic()
        Path(draft).rename(folder / _RESOURCE_FILE)
        until(lambda: engine.first.get("/api/enrichment")["enrichment"]["files"] == loaded, what="the file")
        file_s = time.monotonic() - put_s
        yield release(engine, load(rig, engine, events), events) | {"file_s": file_s}


def prepare_sessions(cache: Cache) -> tuple[Input, list[str], dict[str, Any]]:
    count = cache.scaled(_MILLION)
    users = count // 10
    profiles = generate.profiles(1, users)

    def actions() -> Any:
        return generate.actions(1, count, users=users, steps=(1, 2, 3))

    def recount() -> tuple[int, dict[str, Any]]:
        every = list(actions())
        return len(every), {name: sessions.recount(every, profiles, task) for name, task in _TASKS.items()}

    file = cache.file(f"actions-{count}", lambda: (action.line() for action in actions()))
    records, answers = cache.value(file.stem, recount)
    given = Input(cache.batches_of(file), records, WARM_UP_LINES + len(profiles), records + len(profiles))
    return given, [profile.line() for profile in profiles], answers


def session_rate(rig: Rig, prepared: tuple[Input, list[str], dict[str, Any]]) -> Iterator[Figures]:
    """The tasks' answers are what checks the stored sessions."""
    actions, profiles, answers = prepared

    def compare(worker: Worker, read: int) -> None:
        require_equal("records read", records_read(worker), read)

    with rig.app() as app:
        app.send_lines("user", profiles, PARTITIONS)
        engine = JobWorker(rig, app, "action", compare)
        figures = drain(rig, engine, actions) | {"sessions": answers["all"]["sessions"]}
        with Watch(engine.pids()) as watch:
            for name, task in _TASKS.items():
                asked_s = time.monotonic()
                answer = engine.first.post("/api/sessions", task)
                figures[f"{name}_task_s"] = time.monotonic() - asked_s
                require_equal(f"the task over {name} sessions", sessions.counted(answer), answers[name])
        yield figures | {"peak_mib": watch.samples[-1].peak_mib}
