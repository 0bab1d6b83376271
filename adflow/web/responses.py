"""What every exchange has in common: reading parameters, the shape of an error, and security headers."""

import asyncio
import logging
from collections.abc import Awaitable, Collection, Mapping, Sequence
from typing import Any, TypeVar, get_origin

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from rocksdict import DbClosedError

from adflow.engine.queries.parameters import NotFoundError
from adflow.errors import BusyError, ConflictError, UnavailableError, UserError
from adflow.formats.objects import parse_json
from adflow.web.route import MAX_BODY_BYTES, Route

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


async def read_parameters(request: web.Request, route: Route) -> dict[str, Any]:
    """Those of the query string, the path and the body, unchecked."""
    given = read_query_string(request, route)
    if route.method == "GET":
        return given
    data = await read_body(request, route.max_body_bytes)
    is_large = len(data) > MAX_BODY_BYTES
    return _merge(given, await asyncio.to_thread(_parse_body, data) if is_large else _parse_body(data))


def _merge(given: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    for name in given.keys() & more.keys():
        if given[name] != more[name]:
            raise UserError(f"{name:.100}: given more than once")
    return {**given, **more}


def read_query_string(request: web.Request, route: Route, without: Collection[str] = ()) -> dict[str, Any]:
    """The parameters of the query string and of the path."""
    given: dict[str, Any] = {}
    for name in (name for name in request.query if name not in without):
        values, field = request.query.getall(name), route.parameters.model_fields.get(name)
        if field and get_origin(field.annotation) in (list, tuple, Sequence):
            given[name] = values
        elif len(values) > 1:
            raise UserError(f"{name}: given more than once")
        elif values[0]:  # A form sends an empty value for a field that was left blank.
            given[name] = values[0]
    return _merge(given, request.match_info)


def _parse_body(data: bytes) -> dict[str, Any]:
    """The body is JSON whatever its content type says, since `curl -d` calls everything a form."""
    try:
        body = parse_json(data.decode("utf-8-sig").strip() or "{}")
        # This fails on what no record could hold: half a surrogate pair, or an integer past 64 bits.
        orjson.dumps(body)
    except UnicodeDecodeError:
        raise UserError("body: not UTF-8 text") from None
    except (ValueError, orjson.JSONEncodeError) as error:
        raise UserError(f"body: {error}") from None
    if not isinstance(body, dict):
        raise UserError('body: must be a JSON object, such as {"reason": "a bot"}')
    return body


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
        return _error(429 if isinstance(error, BusyError) else 503, str(error), {"Retry-After": "1"})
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
