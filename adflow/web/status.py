"""The state of every worker. It needs no shard, so it answers when nothing else can."""

import asyncio
from typing import Any, Literal

from aiohttp import web

from adflow.engine.queries.builtin import rejects
from adflow.errors import UnavailableError
from adflow.runtime.worker import Worker
from adflow.web.cluster import WorkerCluster
from adflow.web.departures import DEPARTURES, other_workers
from adflow.web.peers import STATUS_PATH
from adflow.web.responses import json_response
from adflow.web.route import Shape

_PEER_TIMEOUT_S = 3
_LOST_TIMEOUT_S = 1


class WorkerReport(Shape):
    """A worker that cannot be reached has only the first three keys."""

    url: str | None
    """Null for the worker that was asked."""
    phase: Literal["connecting", "rebalancing", "restoring", "running", "stopping", "unreachable"]
    problem: str | None
    failure: str | None = None
    restarts: int = 0
    to_restore: int = 0
    copies: dict[str, int] | None = None
    """By partition that it keeps a copy of, the offsets that the copy lacks."""
    lag: dict[str, int] | None = None
    paused: dict[str, str] | None = None
    warnings: dict[str, str] | None = None
    caught_up_ms: int | None = None
    last_commit_ms: int | None = None
    rounds: int = 0
    round_seconds: float = 0
    last_round_seconds: float = 0
    notes: dict[str, Any] | None = None
    shards: list[int] | None = None
    state_bytes: int = 0


class Departure(Shape):
    url: str
    left_ms: int


class Status(Shape):
    ready: bool
    problems: list[str]
    workers: list[WorkerReport]
    left: list[Departure]
    """The workers whose partitions moved away in the last 24 hours, while the one that was asked ran."""
    lost: dict[str, int] | None
    """By job, the records that Kafka deleted before they were read."""


async def serve_own_status(worker: Worker, request: web.Request) -> web.Response:
    return json_response(own_status(worker))


def own_status(worker: Worker) -> dict[str, Any]:
    return {**worker.status(), "problem": worker.problem("ready")}


async def cluster_status(cluster: WorkerCluster) -> dict[str, Any]:
    """The worker that was asked comes first, with no `url`. Then those with a partition or a copy."""
    try:
        owners, problems = set(cluster.worker.owners().values()), []
        DEPARTURES.see(other_workers(cluster.worker), cluster.now_ms())
    except UnavailableError as error:
        owners, problems = set(), [str(error)]
    # The workers are asked last, so that one that has just stopped is not reported as it was before.
    lost = None if problems else await _lost_records(cluster)
    others = await asyncio.gather(*(_peer_status(cluster, url) for url in cluster.worker.others()))
    workers = [{"url": None, **own_status(cluster.worker)}, *others]
    # A worker that only keeps copies holds no answer back.
    needed = [worker for worker in workers if worker["url"] in {None, *owners}]
    for worker in needed:
        if worker.get("shards") != []:
            cluster.note_freshness(worker.get("caught_up_ms"))
    problems += [worker["problem"] for worker in needed if worker["problem"]]
    return {
        "ready": not problems,
        "problems": list(dict.fromkeys(problems)),
        "workers": workers,
        "left": DEPARTURES.listed(),
        "lost": None if problems else lost,
    }


async def _lost_records(cluster: WorkerCluster) -> dict[str, int] | None:
    """By job, the records that Kafka deleted before they were read. Only the shards know."""
    try:
        async with asyncio.timeout(_LOST_TIMEOUT_S):
            intake = (await rejects(cluster, limit=1))["intake"]
    except (UnavailableError, TimeoutError):
        return None
    return {row["job"]: row["lost"] for row in intake if row["lost"]}


async def _peer_status(cluster: WorkerCluster, url: str) -> dict[str, Any]:
    try:
        return {"url": url, **await cluster.peers.post(url, STATUS_PATH, {}, _PEER_TIMEOUT_S)}
    except UnavailableError as error:
        return {"url": url, "phase": "unreachable", "problem": str(error)}
