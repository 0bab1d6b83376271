"""Puts every route on the worker's aiohttp application."""

from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from aiohttp import web

from adflow.engine.access.tokens import WORKER_KEY_HEADER
from adflow.errors import UnavailableError
from adflow.runtime.worker import Worker
from adflow.web.api import ROUTES
from adflow.web.change_tokens import HEADER
from adflow.web.cluster import LOCAL_QUERY_PATH, STATUS_PATH, Peers, WorkerCluster, serve_local_query
from adflow.web.downloads import serve_download
from adflow.web.guard import CALLER, MONITORING_PATHS, Guard, KnownTokens, check_bind
from adflow.web.metrics import serve_metrics
from adflow.web.openapi import openapi_document
from adflow.web.responses import (
    add_headers,
    errors_as_json,
    json_response,
    read_body,
    read_parameters,
    unless_abandoned,
)
from adflow.web.route import MAX_BODY_BYTES, ConcurrencyLimit, Route
from adflow.web.status import DEPARTURES, other_workers, serve_own_status

_STATIC = Path(__file__).parent / "static"
# A request that may have a larger body waits here before it is read, so that only a few are in memory.
_UPLOADS = ConcurrencyLimit("uploads", running=2, waiting=16, scans=False)


def install(web_app: web.Application, worker: Worker, bind: str) -> None:
    """Call before the application starts. Raises UserError if `bind` needs a token and there is none."""
    check_bind(worker.settings, bind)
    peers = Peers(worker.keys.own)
    named_tokens = KnownTokens(worker, peers)
    guard = Guard(worker, named_tokens)
    if worker.settings.api_token:
        web_app.cleanup_ctx.append(named_tokens.keep_fresh)
    web_app.cleanup_ctx.append(partial(DEPARTURES.watch, worker, peers))
    web_app.middlewares.extend([errors_as_json, guard.middleware])
    web_app.on_response_prepare.append(add_headers)
    web_app.on_cleanup.append(lambda _: peers.close())

    router = web_app.router
    guard.public |= {
        router.add_get("/healthz", partial(_health_probe, worker, "health")).resource,
        router.add_get("/readyz", partial(_health_probe, worker, "ready")).resource,
        router.add_get("/", _dashboard).resource,
        router.add_static("/static", _STATIC),
    }
    guard.allow(router.add_get("/metrics", partial(serve_metrics, worker)), "metrics")
    guard.allow(router.add_get("/api/openapi.json", _openapi), "read")
    router.add_post(LOCAL_QUERY_PATH, partial(serve_local_query, worker))
    router.add_post(STATUS_PATH, partial(serve_own_status, worker))
    for route in ROUTES:
        # aiohttp's own pattern for a path's part refuses braces, which an id may hold.
        path = route.path.replace("}", ":[^/]+}")
        guard.allow(
            router.add_route(route.method, path, partial(_serve, route, worker, peers)),
            route.least_role,
        )


async def _serve(route: Route, worker: Worker, peers: Peers, request: web.Request) -> web.StreamResponse:
    if worker.stands_by and route.path not in MONITORING_PATHS:
        return await _pass_on(route, worker, peers, request)
    cluster = WorkerCluster(worker, peers, scans=route.limit.scans, caller=request[CALLER])
    if route.method == "GET" and (request.query.get("csv") or request.query.get("parquet")):
        return await serve_download(route, cluster, request)
    async with _UPLOADS.slot() if route.max_body_bytes > MAX_BODY_BYTES else nullcontext():
        given = await read_parameters(request, route)
        checked, work = route.check(given), route.answer(cluster, given)
        must_finish = route.writes and not checked.get("dry_run")
        answer = await (work if must_finish else unless_abandoned(request, work))
    response = json_response(cluster.stamp(answer))
    has_token = not (route.writes or route.is_live)
    if has_token and (token := await cluster.change_token(checked, route.follows_clock)):
        response.headers[HEADER] = token
    return response


async def _pass_on(route: Route, worker: Worker, peers: Peers, request: web.Request) -> web.StreamResponse:
    """A worker that stands by would apply its own settings to an answer, so it lets an active one give it."""
    active = other_workers(worker)
    if not active or WORKER_KEY_HEADER in request.headers:
        raise UnavailableError("The partitions are moving to other workers; try again")
    body = await read_body(request, route.max_body_bytes)
    return await unless_abandoned(request, peers.pass_on(active[0], request, body, request[CALLER]))


async def _health_probe(
    worker: Worker, kind: Literal["health", "ready"], request: web.Request
) -> web.Response:
    problem = worker.problem(kind)
    return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)


async def _dashboard(request: web.Request) -> web.FileResponse:
    return web.FileResponse(_STATIC / "index.html")


@cache
def _document() -> dict[str, Any]:
    return openapi_document(ROUTES)


async def _openapi(request: web.Request) -> web.Response:
    return json_response(_document())
