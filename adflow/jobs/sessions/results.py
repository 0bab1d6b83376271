"""Keeps each task's progress and answer under its id, where any worker can read them, and lists the tasks."""

from itertools import islice
from typing import Annotated, Any
from uuid import UUID

from adflow.engine.batch import Batch
from adflow.engine.days.dates import day_of
from adflow.engine.days.day_state import admit, read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Leaders, Offset, Order, leaders, order_by, sorted_page
from adflow.engine.queries.parameters import Answer, Limit, about
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.jobs.sessions.tables import (
    OF_PROFILES,
    RECORDS_TAKEN,
    SUMMARY,
    TASK_NEWS,
    TASK_RESULTS,
    TASK_STATES,
)
from adflow.jobs.sessions.task import PROFILE_KEYS, Task, has_day

# A running task that has been silent for so long has lost its worker.
SILENCE_MS = 60_000

_PAGE_ROWS = 1000


def split_answer(answer: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """The answer as items of `ANSWER_PARTS`. The summary comes last, so an answer that has one is whole."""
    task_id = answer["task_id"]
    parts = [(task_id, f"{position:06}", entry) for position, entry in enumerate(answer["sample"], 1)]
    return [*parts, (task_id, SUMMARY, {key: value for key, value in answer.items() if key != "sample"})]


def file_task(batch: Batch, task_id: str) -> str:
    """The task's key. A new task is filed under today, so that it expires with that day's history."""
    if key := _find_task(batch, task_id):
        return key
    today = day_of(batch.now_ms, batch.settings.zone)
    admit(batch, today)
    key = join_key(today, task_id)
    batch.rows(TASK_STATES).put(key, {"state": "running", "progress": 1, "heard_ms": batch.now_ms})
    return key


def task_days(view: View) -> list[str]:
    """The days under which tasks are still filed."""
    states = read_day_states(view, TASK_NEWS.stage)
    return [day for day, mark in states.items() if mark != "expired"]


def _find_task(view: View, task_id: str) -> str | None:
    days = task_days(view)
    return next(iter(view.rows(TASK_STATES).load([join_key(day, task_id) for day in days])), None)


def task_state(view: View, task_id: str) -> dict[str, Any] | None:
    """Running with its progress, failed with its error, or done. None for an unknown task."""
    key = _find_task(view, task_id)
    if key is None:
        return None
    if view.rows(TASK_RESULTS).get(join_key(key, SUMMARY)):
        return {"state": "done"}
    state = view.rows(TASK_STATES).get(key)
    if view.now_ms - state["heard_ms"] > SILENCE_MS and state["state"] == "running":
        return {"state": "failed", "error": "The worker that ran the task has stopped; run the task again"}
    return {name: state[name] for name in ("state", "progress", "error") if name in state}


def stored_parts(view: View, task_id: str, after: str) -> dict[str, Any]:
    """The next page of an answer's parts."""
    key = _find_task(view, task_id)
    rows = view.rows(TASK_RESULTS).scan(key, after=join_key(key, after)) if key else ()
    return {split_key(key)[2]: value for key, value in islice(rows, _PAGE_ROWS)}


async def read_task(cluster: Cluster, task_id: str) -> dict[str, Any] | None:
    """The task's state and, once it is done, its answer. None if it is unknown or has expired."""
    shard = shard_of(task_id, cluster.settings.partitions)
    state = await cluster.ask(shard, task_state, task_id)
    if state is None or state["state"] != "done":
        return state and {"task_id": task_id, **state}
    parts: dict[str, Any] = {}
    while SUMMARY not in parts:
        page = await cluster.ask(shard, stored_parts, task_id, next(reversed(parts), ""))
        if not page:
            return None
        parts |= page
    return {**state, **parts.pop(SUMMARY), "sample": list(parts.values())}


def taken_here(view: View) -> dict[str, int]:
    return dict(view.rows(RECORDS_TAKEN).scan())


def records_read_by(task: Task, taken: list[dict[str, int]]) -> int:
    """How many records a task reads: the actions within its dates, and the profiles if it filters by them."""

    def is_read(day: str) -> bool:
        return not PROFILE_KEYS.isdisjoint(task) if day == OF_PROFILES else has_day(task, day)

    return sum(records for part in taken for day, records in part.items() if is_read(day))


async def tasks(
    cluster: Cluster,
    *,
    task_id: Annotated[UUID | None, about("Only this task.")] = None,
    offset: Offset = 0,
    limit: Limit = 100,
) -> Answer:
    """The newest task comes first."""
    order = order_by("-time_ms", ["task_id"], ["time_ms"], offset, limit)
    rows, paging = sorted_page(await cluster.gather(newest_tasks, str(task_id or ""), order), order)
    taken = await cluster.gather(taken_here)
    for row in rows:
        before, task = row.pop("taken"), row["task"]
        row["newer_records"] = None if before is None or not task else records_read_by(task, taken) - before
    return {"tasks": rows, **paging}


def newest_tasks(view: View, only: str, order: Order) -> Leaders:
    rows = (
        {"task_id": task_id, "time_ms": state["heard_ms"], "day": day, "taken": state.get("taken")}
        for day in task_days(view)
        for key, state in view.rows(TASK_STATES).scan(day)
        if (task_id := key.partition("\t")[2]) == only or not only
    )
    newest = leaders(rows, order)
    for row in newest["rows"]:
        summary = view.rows(TASK_RESULTS).get(join_key(row.pop("day"), row["task_id"], SUMMARY), {})
        row["state"] = "done" if summary else (task_state(view, row["task_id"]) or {}).get("state", "failed")
        row |= {name: summary.get(name) for name in ("task", "sessions")}
    return newest
