"""A route is declared once. Its checks and its entry in the OpenAPI document both come from that."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, get_origin

import orjson
from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer
from adflow.errors import UserError
from adflow.formats.objects import parse_json
from adflow.formats.rejects import quote
from adflow.runtime.worker import Worker
from adflow.web.change_tokens import HEADER
from adflow.web.cluster import WorkerCluster
from adflow.web.guard import CALLER
from adflow.web.limits import LISTINGS, ConcurrencyLimit
from adflow.web.peers import Peers
from adflow.web.responses import json_response, read_body, unless_abandoned
from adflow.web.roles import Role

_MAX_BODY_BYTES = 1 << 20
# A request that may have a larger body waits here before it is read, so that only a few are in memory.
_UPLOADS = ConcurrencyLimit("uploads", running=2, waiting=16, scans=False)

# By the start of the type of Pydantic's error, what was expected. Its own words describe its parser.
_EXPECTED = {
    "date_": "a day such as 2020-08-15",
    "datetime_": "a time such as 2020-08-15T09:30",
    "int_": "a whole number",
    "float_": "a number",
    "decimal_parsing": "a number",
    "bool_": "true or false",
    "uuid_": "an id that adflow gave",
    "string_pattern": "of the form that this route takes",
}


class Shape(BaseModel):
    """Describes an answer, or a part of one, in the OpenAPI document. A key with a default may be absent."""

    model_config = ConfigDict(defer_build=True, use_attribute_docstrings=True)


class _Parameters(BaseModel):
    # A parameter whose name is taken in Python ends in an underscore, such as `from_`.
    model_config = ConfigDict(extra="forbid", alias_generator=lambda name: name.removesuffix("_"))


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST"]
    path: str
    summary: str
    # Takes the cluster. Its keyword-only parameters are the route's, and arrive checked against their types.
    # It may raise UserError (400), NotFoundError (404), UnavailableError (503) or an HTTP error of aiohttp.
    query: Callable[..., Awaitable[Any]]
    # What the query returns.
    shape: type[Shape]
    _: KW_ONLY
    # The key of the answer that holds the query's result. With none, the result is the answer.
    under: str | None = None
    limit: ConcurrencyLimit = LISTINGS
    # Describes a body that the query checks by itself. The query then takes that body after the cluster.
    body: type | None = None
    # Whether the query is finished even if its caller hangs up. One that changes something must be.
    writes: bool = False
    # The least role that may call it. By default a GET needs `read`, and anything else needs `operate`.
    role: Role | None = None
    max_body_bytes: int = _MAX_BODY_BYTES
    # Whether the answer can change from one minute to the next with no table changing.
    follows_clock: bool = False
    # Whether it can change at any moment with no table changing. Its answer then has no change token.
    is_live: bool = False

    @property
    def least_role(self) -> Role:
        return self.role or ("read" if self.method == "GET" and not self.writes else "operate")

    @cached_property
    def parameters(self) -> type[BaseModel]:
        fields: dict[str, Any] = {
            name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
            for name, parameter in inspect.signature(self.query, eval_str=True).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        return create_model(f"{self.query.__name__}_parameters", __base__=_Parameters, **fields)

    async def answer(self, cluster: Cluster, given: Mapping[str, Any]) -> Answer:
        """Check the parameters, wait for a free slot, and run the query."""
        arguments, keywords = ([given], {}) if self.body else ([], dict(_check(self.parameters, given)))
        async with self.limit.slot():
            result: Answer = await self.query(cluster, *arguments, **keywords)
        return {self.under: result} if self.under else result


async def serve(route: Route, worker: Worker, peers: Peers, request: web.Request) -> web.Response:
    async with _UPLOADS.slot() if route.max_body_bytes > _MAX_BODY_BYTES else nullcontext():
        return await _respond(route, worker, peers, request)


async def _respond(route: Route, worker: Worker, peers: Peers, request: web.Request) -> web.Response:
    given = _read_query_string(request, route.parameters)
    if route.method == "POST":
        data = await read_body(request, route.max_body_bytes)
        body = (
            await asyncio.to_thread(_parse_body, data) if len(data) > _MAX_BODY_BYTES else _parse_body(data)
        )
        given = _merge(given, body)
    cluster = WorkerCluster(worker, peers, scans=route.limit.scans, caller=request[CALLER])
    given = _merge(given, request.match_info)
    work = route.answer(cluster, given)
    answer = await (work if route.writes else unless_abandoned(request, work))
    response = json_response({**answer, "timezone": worker.settings.timezone, "as_of": cluster.as_of()})
    if not (route.writes or route.is_live):
        checked = {} if route.body else dict(_check(route.parameters, given))
        if token := await cluster.reads.token(worker, peers, checked, route.follows_clock):
            response.headers[HEADER] = token
    return response


def _merge(given: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    for name in given.keys() & more.keys():
        if given[name] != more[name]:
            raise UserError(f"{name:.100}: given more than once")
    return {**given, **more}


def _read_query_string(request: web.Request, model: type[BaseModel]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name in request.query:
        values, field = request.query.getall(name), model.model_fields.get(name)
        if field and get_origin(field.annotation) in (list, tuple, Sequence):
            given[name] = values
        elif len(values) > 1:
            raise UserError(f"{name}: given more than once")
        elif values[0]:  # A form sends an empty value for a field that was left blank.
            given[name] = values[0]
    return given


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


def _check(model: type[BaseModel], given: Mapping[str, Any]) -> BaseModel:
    """Raises a UserError that starts with the name of the parameter at fault."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        # A misspelt name also leaves the right one missing, and the misspelling is the better clue.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        known = ", ".join(field.alias or name for name, field in model.model_fields.items())
        message = f"no such parameter; this route takes {known or 'none'}"
    elif problem["type"] == "missing":
        message = "required"
    elif isinstance(problem["input"], str):
        text = quote(problem["input"])
        message = message.replace("Input should", f"{text} should").replace("String should", f"{text} should")
        for kind, expected in _EXPECTED.items():
            if problem["type"].startswith(kind):
                message = f"{text} is not {expected}"
    raise UserError(f"{problem['loc'][0] if problem['loc'] else 'parameters'!s:.100}: {message}")
