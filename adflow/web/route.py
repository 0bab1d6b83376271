"""A route is declared once. Its checks and its entry in the OpenAPI document both come from that."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, get_origin

import orjson
from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError

from adflow.errors import UserError
from adflow.formats.objects import parse_json
from adflow.runtime.worker import Worker
from adflow.web.cluster import WorkerCluster
from adflow.web.peers import Peers
from adflow.web.responses import json_response, read_body

M = TypeVar("M", bound=BaseModel)

_MAX_BODY_BYTES = 1 << 20


class Parameters(BaseModel):
    """A request's path parts and query and, for a POST, its JSON body."""

    model_config = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class Route(Generic[M]):
    method: Literal["GET", "POST"]
    path: str
    summary: str
    parameters: type[M]
    # May raise UserError (400), NotFoundError (404), UnavailableError (503) or one of aiohttp's HTTP errors.
    answer: Callable[[WorkerCluster, M], Awaitable[dict[str, Any]]]


async def serve(route: Route[Any], worker: Worker, peers: Peers, request: web.Request) -> web.Response:
    given = _read_query(request, route.parameters)
    if route.method == "POST":
        given |= _parse_body(await read_body(request, _MAX_BODY_BYTES))
    cluster = WorkerCluster(worker, peers)
    answer = await route.answer(cluster, _check(route.parameters, given | dict(request.match_info)))
    return json_response({**answer, "timezone": worker.settings.timezone, "as_of": cluster.as_of()})


def _read_query(request: web.Request, model: type[BaseModel]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name in request.query:
        values, field = request.query.getall(name), model.model_fields.get(name)
        if field and get_origin(field.annotation) in (list, Sequence):
            given[name] = values
        elif len(values) > 1:
            raise UserError(f"{name}: given more than once")
        elif values[0]:  # a form sends an empty value for a field left blank
            given[name] = values[0]
    return given


def _parse_body(data: bytes) -> dict[str, Any]:
    """JSON whatever the content type says, since `curl -d` calls everything a form."""
    try:
        body = parse_json(data.decode("utf-8-sig").strip() or "{}")
        # Fails on what no record could hold: half a surrogate pair, or an integer past 64 bits.
        orjson.dumps(body)
    except UnicodeDecodeError:
        raise UserError("body: not UTF-8 text") from None
    except (ValueError, orjson.JSONEncodeError) as error:
        raise UserError(f"body: {error}") from None
    if not isinstance(body, dict):
        raise UserError('body: must be a JSON object, such as {"reason": "a bot"}')
    return body


def _check(model: type[M], given: dict[str, Any]) -> M:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        # A misspelt name also leaves the right one missing, and the misspelling is the better clue.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    message = problem["msg"]
    if problem["type"] == "extra_forbidden":
        known = ", ".join(field.alias or name for name, field in model.model_fields.items())
        message = f"no such parameter; this route takes {known or 'none'}"
    elif problem["type"] == "missing":
        message = "required"
    raise UserError(f"{problem['loc'][0]!s:.100}: {message}")
