"""Session tasks. One runs on the worker asked; its progress and answer go through Kafka to a table."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

from aiohttp import web

from adflow.engine.channel import Channel, Item
from adflow.engine.queries.builtin import expired_days
from adflow.engine.queries.parameters import about
from adflow.engine.state.table import shard_of
from adflow.errors import UnavailableError, UserError
from adflow.jobs.sessions import results
from adflow.jobs.sessions.answer import run_task
from adflow.jobs.sessions.tables import ANSWER_PARTS, TASK_NEWS
from adflow.jobs.sessions.task import Task, check_task, has_day
from adflow.web.cluster import WorkerCluster
from adflow.web.route import LOOKUPS, ConcurrencyLimit, Route, Shape

_log = logging.getLogger(__name__)

MAX_TASKS = 2

_WAIT_S = 30
_POLL_S = 0.1
NEWS_EVERY_S = 0.5

# `_launch` limits the tasks themselves, because a task may outlive its request.
_REQUESTS = ConcurrencyLimit("session tasks", running=32, waiting=0, scans=True)
_running: set[asyncio.Task[Any]] = set()


class TopSession(Shape):
    session: str
    user: str
    clicks: int


class Category(Shape):
    category: str
    clicks: int
    orders: int
    payments: int
    sessions: list[TopSession]


class SampledSession(Shape):
    session: str
    user: str
    start_time: datetime
    seconds: int
    steps: int
    search_keywords: list[str]
    click_category_ids: list[str]
    truncated: bool


class SessionTask(Shape):
    """A running task has its progress, a failed one its error, and a finished one its statistics."""

    task_id: UUID
    state: Literal["running", "failed", "done"] = "done"
    progress: float | None = None
    error: str | None = None
    task: Task | None = None
    sessions: int | None = None
    visit_length: dict[str, int] | None = None
    visit_length_ratio: dict[str, float] | None = None
    step_length: dict[str, int] | None = None
    step_length_ratio: dict[str, float] | None = None
    categories: list[Category] | None = None
    sample: list[SampledSession] | None = None
    expired: list[date] | None = None
    """The days within the task's dates whose sessions are gone, if there are any."""


class PastTask(Shape):
    task_id: UUID
    time_ms: int
    state: Literal["running", "failed", "done"]
    task: Task | None
    sessions: int | None
    newer_records: int | None
    """The records that it would read and that came after it began. Null if that is not known."""


class PastTasks(Shape):
    tasks: list[PastTask]
    total: int
    more: int


class _Run:
    """One run of a task. Raises UserError for a bad one."""

    def __init__(self, cluster: WorkerCluster, body: Mapping[str, Any]) -> None:
        self.id = str(uuid4())
        self._task: Task = check_task(body)
        self._cluster = cluster
        self._shard = shard_of(self.id, cluster.settings.partitions)
        self._next_news_s = 0.0
        self._taken = 0

    async def answer(self) -> dict[str, Any]:
        """Run the task, and send its answer to be stored."""
        self._taken = results.records_read_by(self._task, await self._cluster.gather(results.taken_here))
        await self._tell_progress(0)
        answer = await run_task(self._cluster, self.id, self._task, self._tell_progress)
        expired = await expired_days(self._cluster, "sessions")
        if gone := [day for day in expired if has_day(self._task, day)]:
            answer["expired"] = gone
        await self._send(ANSWER_PARTS, results.split_answer(answer))
        return answer

    async def answer_unwatched(self) -> None:
        try:
            await self.answer()
        except UserError as error:
            await self._tell_failure(str(error))
        except Exception:
            _log.exception("The session task %s failed", self.id)
            await self._tell_failure("The task failed; the worker's log has the cause")

    async def wait_until(self, *states: str) -> None:
        """Wait until the stored task is in one of these states."""
        lookups = WorkerCluster(self._cluster.worker, self._cluster.peers, scans=False)
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_S):
                while True:
                    state = await lookups.ask(self._shard, results.task_state, self.id)
                    if state and state["state"] in states:
                        return
                    await asyncio.sleep(_POLL_S)
        raise UnavailableError("The workers are too far behind to take a task; try again")

    async def _tell_progress(self, done: float) -> None:
        if time.monotonic() >= self._next_news_s:
            state = {"state": "running", "progress": round(done, 3), "taken": self._taken}
            await self._send(TASK_NEWS, [(self.id, state)])
            self._next_news_s = time.monotonic() + NEWS_EVERY_S

    async def _tell_failure(self, error: str) -> None:
        # If Kafka is away too, readers report the task as failed once it has been silent for long enough.
        with suppress(UnavailableError):
            await self._send(TASK_NEWS, [(self.id, {"state": "failed", "error": error})])

    async def _send(self, channel: Channel[Item], items: Sequence[Item]) -> None:
        try:
            async with asyncio.timeout(_WAIT_S):
                await self._cluster.worker.send(channel, self._shard, items)
        except TimeoutError:
            raise UnavailableError("Kafka does not answer, so the task cannot be stored; try again") from None


def _launch(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    if len(_running) >= MAX_TASKS:
        work.close()
        raise web.HTTPTooManyRequests(
            text=f"This worker already runs {MAX_TASKS} session tasks, its limit; try again when one ends"
        )
    running = asyncio.create_task(work)
    _running.add(running)
    running.add_done_callback(_running.discard)
    return running


async def _run(cluster: WorkerCluster, body: Mapping[str, Any]) -> dict[str, Any]:
    run = _Run(cluster, body)
    answer: dict[str, Any] = await _launch(run.answer())
    # The answer is safe in Kafka, so a slow table must not cost the caller the whole run.
    with suppress(UnavailableError):
        await run.wait_until("done")
    return answer


async def _start(cluster: WorkerCluster, body: Mapping[str, Any]) -> dict[str, Any]:
    run = _Run(cluster, body)
    running = _launch(run.answer_unwatched())
    try:
        await run.wait_until("running", "failed", "done")
    except UnavailableError:
        running.cancel()
        raise
    return {"task_id": run.id, "state": "running", "progress": 0}


async def _read(
    cluster: WorkerCluster,
    *,
    task_id: Annotated[UUID, about("The id that starting the task gave.")],
    category: Annotated[str | None, about("Only this one of the top categories.")] = None,
) -> dict[str, Any]:
    if task := await results.read_task(cluster, str(task_id)):
        if category and "categories" in task:
            task["categories"] = [each for each in task["categories"] if each["category"] == category]
        return task
    raise web.HTTPNotFound(text=f"There is no task {task_id}; an answer stays for ADFLOW_HISTORY_DAYS")


ROUTES = [
    Route(
        "GET",
        "/api/sessions",
        "The tasks that have been run, newest first",
        results.tasks,
        PastTasks,
        follows_clock=True,
    ),
    Route(
        "POST",
        "/api/sessions",
        "Run a session task, and wait for its statistics",
        _run,
        SessionTask,
        body=Task,
        limit=_REQUESTS,
        role="read",
    ),
    Route(
        "POST",
        "/api/sessions/start",
        "Start a session task, and get its task_id",
        _start,
        SessionTask,
        body=Task,
        limit=_REQUESTS,
        role="read",
        writes=True,
    ),
    Route(
        "GET",
        "/api/sessions/{task_id}",
        "A task's state, and then its statistics",
        _read,
        SessionTask,
        limit=LOOKUPS,
        follows_clock=True,
    ),
]
