"""The tasks that have been run, and whether their answers still hold."""

from typing import Annotated
from uuid import UUID

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Limit, about
from adflow.engine.queries.rejects import rejects
from adflow.engine.queries.sorting import Leaders, Offset, Order, leaders, order_by, sorted_page
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key
from adflow.jobs.sessions.results import task_days, task_state
from adflow.jobs.sessions.tables import SUMMARY, TASK_RESULTS, TASK_STATES


async def records_taken(cluster: Cluster) -> int:
    """The actions and profiles that the job has taken in, over all time."""
    [intake] = (await rejects(cluster, job=("sessions",), limit=1))["intake"]
    return int(intake["read"] - intake["rejected"] - intake["skipped"])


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
    taken = await records_taken(cluster)
    for row in rows:
        before = row.pop("records")
        row["newer_records"] = None if before is None else taken - before
    return {"tasks": rows, **paging}


def newest_tasks(view: View, only: str, order: Order) -> Leaders:
    rows = (
        {"task_id": task_id, "time_ms": state["heard_ms"], "day": day, "records": state.get("records")}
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
