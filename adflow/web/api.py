"""Every route of the API."""

from typing import Any

from adflow.engine.queries import tables
from adflow.engine.queries.parameters import Answer, check_day
from adflow.engine.queries.rejects import rejects
from adflow.jobs.clicks.commands import command_many, command_one
from adflow.jobs.clicks.queries.blacklist import blacklist
from adflow.jobs.clicks.queries.counts import counts
from adflow.jobs.clicks.queries.days import days
from adflow.jobs.clicks.queries.ledger import ledger
from adflow.jobs.clicks.queries.near_limit import near_limit
from adflow.jobs.clicks.queries.top import top_ads
from adflow.jobs.clicks.queries.trend import trend
from adflow.jobs.clicks.queries.what_if import what_if
from adflow.jobs.clicks.queries.why import why
from adflow.jobs.enrichment.status import enrichment
from adflow.jobs.searches.report import keywords
from adflow.jobs.sessions import routes as sessions
from adflow.web.cluster import WorkerCluster
from adflow.web.route import Route
from adflow.web.signature import get, post
from adflow.web.status import cluster_status
from adflow.web.turns import one_at_a_time

_what_if = one_at_a_time(what_if, "what-if", wait_s=3)


async def _keywords(cluster: WorkerCluster, *, day: str | None = None) -> Answer:
    return await keywords(cluster, day and check_day("day", day))


async def _tables(cluster: WorkerCluster) -> Answer:
    return tables.list_tables(cluster.worker.topology)


ROUTES: list[Route[Any]] = [
    get("/api/ledger", "Where every click that was read now stands", ledger, under="ledger"),
    get("/api/days", "The days that have clicks, with their totals", days),
    get("/api/top-ads", "Each day's top ads, by area or by province", top_ads),
    get("/api/counts", "Clicks down to the city, or summed by day, ad or province", counts),
    get("/api/trend", "Valid clicks per ad in each minute of an hour", trend),
    get("/api/blacklist", "Who is banned, and from which day", blacklist),
    post("/api/blacklist", "Give one command for many users", command_many),
    get("/api/blacklist/{user}", "Why a user is banned or not: the evidence and the history", why),
    post("/api/blacklist/{user}/{action}", "Ban, unban or allow a user", command_one),
    get("/api/near-limit", "The users who are closest to a ban", near_limit),
    get("/api/what-if", "What another threshold would change on the open days", _what_if),
    get("/api/keywords", "Each day's top search keywords", _keywords),
    get("/api/enrichment", "Where the join's events and files stand", enrichment, under="enrichment"),
    *sessions.ROUTES,
    get("/api/rejects", "The newest rejects, and their counts by reason", rejects),
    get("/api/status", "Each worker's lag, recovery and outputs", cluster_status, under="status"),
    get("/api/tables", "The stored tables", _tables),
    get("/api/tables/{name}", "A table's rows in key order", tables.table_scan),
    get("/api/tables/{name}/row", "One row of a table", tables.table_get),
    get("/api/tables/{name}/stats", "A table's exact size", tables.table_stats),
]
