"""What every exchange has in common: a bounded body, the shape of an error, and security headers."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import Any, TypeVar

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from rocksdict import DbClosedError

from adflow.engine.queries.parameters import NotFoundError
from adflow.errors import ConflictError, UnavailableError, UserError

_log = logging.getLogger(__name__)

T = TypeVar("T")

_HANG_UP_POLL_S = 0.05

_KEPT_HEADERS = ("Allow", "Retry-After", "WWW-Authenticate")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; object-src 'none'; require-trusted-types-for 'script'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


async def read_body(request: web.Request, limit_bytes: int) -> bytes:
    """Refuses a body that is declared too long unread, and any other as soon as it passes the limit."""
    try:
        if (request.content_length or 0) <= limit_bytes:
            return await request.clone(client_max_size=limit_bytes).read()
    except (ConnectionError, web.RequestPayloadError):
        raise UserError("body: cut short or badly encoded") from None
    except web.HTTPRequestEntityTooLarge:
        pass
    raise web.HTTPRequestEntityTooLarge(limit_bytes, text=f"body: over the limit of {limit_bytes >> 20} MiB")


async def unless_abandoned(request: web.Request, work: Awaitable[T]) -> T:
    """Cancel the work if the caller hangs up. Faust starts aiohttp without its own option for that."""
    task = asyncio.ensure_future(work)
    try:
        while request.transport is not None:
            if (await asyncio.wait([task], timeout=_HANG_UP_POLL_S))[0]:
                return task.result()
        raise UnavailableError("The caller hung up")
    finally:
        task.cancel()


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(
        body=orjson.dumps(value),
        status=status,
        content_type="application/json",
        charset="utf-8",
        headers={"Cache-Control": "no-store", **(headers or {})},
    )


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    # The dashboard's files are checked at each load, so an upgrade never mixes old and new.
    response.headers.setdefault("Cache-Control", "no-cache")


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except UnavailableError as error:
        return _error(503, str(error), {"Retry-After": "1"})
    except DbClosedError:
        return _error(503, "A partition is moving to another worker; try again", {"Retry-After": "1"})
    except NotFoundError as error:
        return _error(404, str(error))
    except ConflictError as error:
        details = {"version": error.version, "difference": error.difference}
        return json_response({"error": str(error), **details}, 409)
    except UserError as error:
        return _error(400, str(error))
    except web.HTTPError as error:
        kept = {name: error.headers[name] for name in _KEPT_HEADERS if name in error.headers}
        if request.match_info.http_exception is error:
            return _error(error.status, f"{error.reason}: /api/openapi.json lists the routes", kept)
        return _error(error.status, error.text or error.reason, kept)
    except Exception:
        _log.exception("Failed to answer %s %s", request.method, request.rel_url.raw_path)
        return _error(500, "The worker failed to answer; its log has the cause")


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    # A message may quote the request, whose bytes need not be UTF-8.
    return json_response({"error": message.encode(errors="replace").decode()}, status, headers)
