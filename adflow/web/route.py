"""A route is declared once. Its checks and its entry in the OpenAPI document both come from that.

This module imports no server, since `adflow report` runs the same queries without one.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, TypeVar, Unpack, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from adflow.engine.access.tokens import Role
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer
from adflow.errors import BusyError, UserError
from adflow.formats.rejects import quote

Query = TypeVar("Query", bound=Callable[..., Awaitable[Any]])

MAX_BODY_BYTES = 1 << 20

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


class ConcurrencyLimit:
    """Lets `running` requests work at once and `waiting` more queue behind them. Any other gets a 429.

    `scans` says that their local queries may read many rows. Those run in a thread of their own.
    """

    def __init__(
        self, noun: str, *, running: int, waiting: int, scans: bool, wait_s: float | None = None
    ) -> None:
        self.scans = scans
        self._refusal = f"This worker is busy with as many {noun} as it may take; try again"
        self._slots = asyncio.Semaphore(running)
        self._room = running + waiting
        self._wait_s = wait_s

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        if not self._room:
            raise BusyError(self._refusal)
        self._room -= 1
        try:
            try:
                async with asyncio.timeout(self._wait_s):
                    await self._slots.acquire()
            except TimeoutError:
                raise BusyError(self._refusal) from None
            try:
                yield
            finally:
                self._slots.release()
        finally:
            self._room += 1


# For a query that reads a few rows of each shard, however large the tables are.
LOOKUPS = ConcurrencyLimit("requests", running=32, waiting=256, scans=False)
# For a query whose cost grows with its page or with a table.
LISTINGS = ConcurrencyLimit("listings", running=2, waiting=64, scans=True)
# A change holds its slot until a worker has applied it, so changes must not take the slots of look-ups.
CHANGES = ConcurrencyLimit("commands", running=8, waiting=64, scans=False)


class Shape(BaseModel):
    """Describes an answer, or a part of one, in the OpenAPI document. A key with a default may be absent."""

    model_config = ConfigDict(defer_build=True, use_attribute_docstrings=True)

    # Whether every page of an answer has the whole list of such rows, so that a download needs only one.
    is_on_every_page: ClassVar[bool] = False


class _Parameters(BaseModel):
    # A parameter whose name is taken in Python ends in an underscore, such as `from_`.
    model_config = ConfigDict(extra="forbid", alias_generator=lambda name: name.removesuffix("_"))


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST"]
    path: str
    summary: str
    # Takes the cluster. Its keyword-only parameters are the route's, and arrive checked against their types.
    # It may raise UserError (400), NotFoundError (404), BusyError (429) or UnavailableError (503).
    query: Callable[..., Awaitable[Any]]
    # What the query returns.
    shape: type[Shape]
    _: KW_ONLY
    # The key of the answer that holds the query's result. With none, the result is the answer.
    under: str | None = None
    limit: ConcurrencyLimit = LISTINGS
    # Describes a body that the query checks by itself. The query then takes that body after the cluster.
    body: type | None = None
    # Whether it changes something. It is then finished even if its caller hangs up, unless it is a `dry_run`.
    writes: bool = False
    # The least role that may call it. By default a GET needs `read`, and anything else needs `operate`.
    role: Role | None = None
    max_body_bytes: int = MAX_BODY_BYTES
    # Whether the answer can change from one minute to the next with no table changing.
    follows_clock: bool = False
    # Whether it can change at any moment with no table changing. Its answer then has no change token.
    is_live: bool = False
    # An empty filter usually keeps every row. Where money is at stake, a caller's unset variable must not.
    refuses_empty_filters: bool = False

    @property
    def least_role(self) -> Role:
        return self.role or ("read" if self.method == "GET" and not self.writes else "operate")

    @cached_property
    def parameters(self) -> type[BaseModel]:
        """Those of `**filters: Unpack[SomeTypedDict]` are each a flag or a list, and are empty by default."""
        fields: dict[str, Any] = {}
        for name, each in inspect.signature(self.query, eval_str=True).parameters.items():
            if each.kind is each.KEYWORD_ONLY:
                fields[name] = (each.annotation, ... if each.default is each.empty else each.default)
            elif get_origin(each.annotation) is Unpack:
                for part, kind in get_type_hints(get_args(each.annotation)[0], include_extras=True).items():
                    fields[part] = (kind, False if get_args(kind)[0] is bool else ())
        return create_model(f"{self.query.__name__}_parameters", __base__=_Parameters, **fields)

    def check(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The query's keyword arguments. Raises UserError."""
        checked = {} if self.body else dict(_check(self.parameters, given))
        for name, value in given.items() if self.refuses_empty_filters else ():
            if checked.get(name) == () or (isinstance(value, list | tuple) and "" in value):
                raise UserError(f"{name}: it is empty; give it a value, or leave it out to take all")
        return checked

    async def answer(self, cluster: Cluster, given: Mapping[str, Any]) -> Answer:
        """Check the parameters, wait for a free slot, and run the query."""
        keywords = self.check(given)
        async with self.limit.slot():
            result: Answer = await self.query(cluster, *([given] if self.body else []), **keywords)
        return {self.under: result} if self.under else result


class Routes(list[Route]):
    """Its decorators add a query's route, and take the keywords of `Route`."""

    def get(self, path: str, summary: str, shape: type[Shape], **how: Any) -> Callable[[Query], Query]:
        return partial(self._add, partial(Route, "GET", path, summary, shape=shape, **how))

    def post(self, path: str, summary: str, shape: type[Shape], **how: Any) -> Callable[[Query], Query]:
        """It `writes`, unless the role `read` may call it."""
        how = {"limit": CHANGES, "writes": how.get("role") != "read"} | how
        return partial(self._add, partial(Route, "POST", path, summary, shape=shape, **how))

    def _add(self, make: Callable[[Query], Route], query: Query) -> Query:
        self.append(make(query))
        return query


# Jobs add to these two, for downloads. By a column of ids: what gives their names on some days, or on any.
NAMERS: dict[str, Callable[[Cluster, Sequence[str], Sequence[str]], Awaitable[Mapping[str, str]]]] = {}
# By a route's path and list: a query that is far quicker than its pages are for Parquet. Its answer says
# which days are left out as the route's does, and has the rows as an async iterator of `frames`.
EXPORTS: dict[tuple[str, str], Route] = {}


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
