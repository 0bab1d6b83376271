"""Stores a task's answer under its id, and reads it back."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.cluster import Cluster
from adflow.engine.days import day_of
from adflow.engine.marks import admit, read_marks
from adflow.engine.shard import View
from adflow.engine.table import join_key, shard_of, split_key
from adflow.jobs.sessions.tables import SUMMARY, TASK_RESULTS

STAGE = "keep_results"
KIND = "parts"

_PAGE_ROWS = 1000


def split_answer(answer: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """The items of the message that stores it. The summary comes last, so it marks a whole answer."""
    task_id = answer["task_id"]
    parts = [(task_id, f"{position:06}", entry) for position, entry in enumerate(answer["sample"], 1)]
    return [*parts, (task_id, SUMMARY, {key: value for key, value in answer.items() if key != "sample"})]


def keep_results(batch: Batch) -> None:
    """A message that comes twice changes nothing."""
    for parts in batch.received(KIND).values():
        today = day_of(batch.now_ms, batch.settings.zone)
        # The calendar then expires the answer with that day's history.
        admit(batch, today)
        days = {task_id: _day_of(batch, task_id) or today for task_id in {part[0] for part in parts}}
        batch.rows(TASK_RESULTS).update(
            {join_key(days[task_id], task_id, part): value for task_id, part, value in parts}
        )


def stored_parts(view: View, task_id: str, after: str) -> dict[str, Any]:
    """The next page of an answer's parts."""
    day = _day_of(view, task_id)
    page = islice(_scan(view, day, task_id, after), _PAGE_ROWS) if day else ()
    return {split_key(key)[2]: value for key, value in page}


async def stored_answer(cluster: Cluster, task_id: str) -> dict[str, Any] | None:
    """None unless the whole of it is stored."""
    shard = shard_of(task_id, cluster.settings.partitions)
    parts: dict[str, Any] = {}
    while SUMMARY not in parts:
        page = await cluster.ask(shard, stored_parts, task_id, next(reversed(parts), ""))
        if not page:
            return None
        parts |= page
    summary = parts.pop(SUMMARY)
    return {**summary, "sample": list(parts.values())}


def _day_of(view: View, task_id: str) -> str | None:
    days = (day for day, mark in read_marks(view, STAGE).items() if mark != "expired")
    return next((day for day in days if any(_scan(view, day, task_id))), None)


def _scan(view: View, day: str, task_id: str, after: str = "") -> Iterator[tuple[str, Any]]:
    return view.rows(TASK_RESULTS).scan(day, task_id, after=join_key(day, task_id, after))
