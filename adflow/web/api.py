"""Every route of the API."""

from typing import Any

from adflow.jobs.clicks.answers.ledger import ledger
from adflow.web import sessions
from adflow.web.cluster import PROBE_PATH, ProbeOrder, Workers, run_here
from adflow.web.route import Parameters, Route
from adflow.web.status import STATUS_PATH, cluster_status, own_status


async def _ledger(cluster: Workers, _: Parameters) -> dict[str, Any]:
    return {"ledger": await ledger(cluster)}


async def _status(cluster: Workers, _: Parameters) -> dict[str, Any]:
    return {"status": await cluster_status(cluster)}


async def _own_status(cluster: Workers, _: Parameters) -> dict[str, Any]:
    return {"worker": own_status(cluster.node)}


ROUTES: list[Route[Any]] = [
    Route("GET", "/api/ledger", "Where every click that was read now stands", Parameters, _ledger),
    Route("GET", "/api/status", "Each worker's lag, recovery and outputs", Parameters, _status),
    *sessions.ROUTES,
    Route("POST", PROBE_PATH, "", ProbeOrder, lambda cluster, order: run_here(cluster.node, order)),
    Route("POST", STATUS_PATH, "", Parameters, _own_status),
]
