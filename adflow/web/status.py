"""The state of every worker. It needs no shard, so it answers when nothing else can."""

import asyncio
from typing import Any

from adflow.engine.queries.rejects import rejects
from adflow.errors import UnavailableError
from adflow.runtime.worker import Worker
from adflow.web.cluster import WorkerCluster
from adflow.web.peers import STATUS_PATH

_PEER_TIMEOUT_S = 3


def own_status(worker: Worker) -> dict[str, Any]:
    return {**worker.status(), "problem": worker.problem("ready")}


async def cluster_status(cluster: WorkerCluster) -> dict[str, Any]:
    """The worker that was asked comes first, with no `url`. Then those that hold a partition."""
    try:
        urls, problems = sorted(set(filter(None, cluster.worker.owners().values()))), []
    except UnavailableError as error:
        urls, problems = [], [str(error)]
    others = await asyncio.gather(*(_peer_status(cluster, url) for url in urls))
    workers = [{"url": None, **own_status(cluster.worker)}, *others]
    for worker in workers:
        if worker.get("shards") != []:
            cluster.note_freshness(worker.get("caught_up_ms"))
    problems += [worker["problem"] for worker in workers if worker["problem"]]
    return {
        "ready": not problems,
        "problems": list(dict.fromkeys(problems)),
        "workers": workers,
        "lost": None if problems else await _lost_records(cluster),
    }


async def _lost_records(cluster: WorkerCluster) -> dict[str, int] | None:
    """By job, the records that Kafka deleted before they were read. Only the shards know."""
    try:
        intake = (await rejects(cluster, cluster.worker.topology, limit=1))["intake"]
    except UnavailableError:
        return None
    return {row["job"]: row["lost"] for row in intake if row["lost"]}


async def _peer_status(cluster: WorkerCluster, url: str) -> dict[str, Any]:
    try:
        return {"url": url, **await cluster.peers.post(url, STATUS_PATH, {}, _PEER_TIMEOUT_S)}
    except UnavailableError as error:
        return {"url": url, "phase": "unreachable", "problem": str(error)}
