"""Puts every route on the worker's aiohttp application."""

from functools import partial
from pathlib import Path
from typing import Literal

from aiohttp import web

from adflow.runtime.worker import Worker
from adflow.web.api import ROUTES
from adflow.web.guard import Guard
from adflow.web.internal import serve_probe, serve_status
from adflow.web.metrics import serve_metrics
from adflow.web.openapi import openapi_document
from adflow.web.peers import PROBE_PATH, STATUS_PATH, Peers
from adflow.web.responses import add_headers, errors_as_json, json_response
from adflow.web.route import serve

_STATIC = Path(__file__).parent / "static"


def install(web_app: web.Application, worker: Worker, bind: str) -> None:
    """Call before the application starts. Raises UserError if `bind` needs a token and there is none."""
    guard = Guard(worker.settings, bind)
    peers = Peers(worker.settings)
    web_app.middlewares.extend([errors_as_json, guard.middleware])
    web_app.on_response_prepare.append(add_headers)
    web_app.on_cleanup.append(lambda _: peers.close())

    router = web_app.router
    guard.public |= {
        router.add_get("/healthz", partial(_probe, worker, "health")).resource,
        router.add_get("/readyz", partial(_probe, worker, "ready")).resource,
        router.add_get("/", _dashboard).resource,
        router.add_static("/static", _STATIC),
    }
    router.add_get("/metrics", partial(serve_metrics, worker))
    router.add_get("/api/openapi.json", _openapi)
    router.add_post(PROBE_PATH, partial(serve_probe, worker))
    router.add_post(STATUS_PATH, partial(serve_status, worker))
    for route in ROUTES:
        # aiohttp's own pattern for a path's part refuses braces, which an id may hold.
        router.add_route(
            route.method, route.path.replace("}", ":[^/]+}"), partial(serve, route, worker, peers)
        )


async def _probe(worker: Worker, kind: Literal["health", "ready"], request: web.Request) -> web.Response:
    problem = worker.problem(kind)
    return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)


async def _dashboard(request: web.Request) -> web.FileResponse:
    return web.FileResponse(_STATIC / "index.html")


async def _openapi(request: web.Request) -> web.Response:
    return json_response(openapi_document(ROUTES))
