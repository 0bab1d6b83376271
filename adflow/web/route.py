"""A route is declared once. Its checks and its entry in the OpenAPI document both come from that."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError

from adflow.errors import UserError
from adflow.formats.objects import parse_json
from adflow.runtime.node import Node
from adflow.web.cluster import Workers
from adflow.web.peers import Peers
from adflow.web.responses import json_response

M = TypeVar("M", bound=BaseModel)


class Parameters(BaseModel):
    """A request's path parts, with its query (GET) or its JSON body (POST)."""

    model_config = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class Route(Generic[M]):
    method: Literal["GET", "POST"]
    path: str
    # For the OpenAPI document. A route with none is not listed.
    summary: str
    parameters: type[M]
    # May raise UserError (400), UnavailableError (503) or one of aiohttp's HTTP errors.
    answer: Callable[[Workers, M], Awaitable[dict[str, Any]]]


async def serve(route: Route[Any], node: Node, peers: Peers, request: web.Request) -> web.Response:
    given = await _read_body(request) if route.method == "POST" else _read_query(request)
    cluster = Workers(node, peers)
    parameters = _check(route.parameters, given | dict(request.match_info), cluster)
    answer = await route.answer(cluster, parameters)
    return json_response({**answer, "timezone": node.settings.timezone})


def _read_query(request: web.Request) -> dict[str, Any]:
    for name in request.query:
        if len(request.query.getall(name)) > 1:
            raise UserError(f"{name}: given more than once")
    # An empty value is what a form sends for a field left blank.
    return {name: value for name, value in request.query.items() if value}


async def _read_body(request: web.Request) -> dict[str, Any]:
    """JSON whatever the content type says, since `curl -d` calls everything a form."""
    if (request.content_length or 0) > request.client_max_size:
        raise web.HTTPRequestEntityTooLarge(request.client_max_size, request.content_length or 0)
    try:
        body = parse_json((await request.read()).decode("utf-8-sig").strip() or "{}")
    except UnicodeDecodeError:
        raise UserError("The request's body is not UTF-8 text") from None
    except ValueError as error:
        raise UserError(f"The request's body is unusable: {error}") from None
    if not isinstance(body, dict):
        raise UserError("The request's body must be a JSON object")
    return _read_query(request) | body


def _check(model: type[M], given: dict[str, Any], cluster: Workers) -> M:
    try:
        return model.model_validate(given, context=cluster)
    except ValidationError as error:
        problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        known = ", ".join(field.alias or name for name, field in model.model_fields.items())
        message = f"no such parameter; this route takes {known or 'none'}"
    name = ".".join(map(str, problem["loc"]))[:100]
    raise UserError(f"{name}: {message}" if name else message)
