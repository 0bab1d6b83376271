"""What the subjects of the API share: filters, as parameters and as flags, and ways to read the shards."""

import asyncio
import re
from calendar import monthrange
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeVar

import click
from pydantic import AfterValidator

from adflow.cli.client import Client
from adflow.cli.listing import Form, day_filter, filter_option, from_option, to_option
from adflow.cli.render import Row, print_json, show, warn
from adflow.engine.days.dates import name_days
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, AnyOf, Day, Id, about, read_day
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, shard_of
from adflow.errors import UnavailableError, UserError
from adflow.formats.rejects import quote

if TYPE_CHECKING:
    from adflow.runtime.worker import Worker

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# What a local query gives to `pages`.
Paged = tuple[Any, Any]

POLL_S = 0.1

# It is whole once `adflow.jobs.clicks.api` has been imported.
LOCAL_QUERIES: list[Callable[..., Any]] = []

FirstDay = Annotated[Day | None, about("The first day.")]
LastDay = Annotated[Day | None, about("The last day, which is included.")]


def _read_month(text: str) -> str:
    if not re.fullmatch(r"\d{4}[-/](0?[1-9]|1[0-2])", text.strip(), re.ASCII):
        raise ValueError(f"{quote(text)} is not a month; write one such as 2020-08")
    return read_day(f"{text.strip()}-01")[:7]


Month = Annotated[Annotated[str, AfterValidator(_read_month)] | None, about("Such as 2020-08.")]

AreaFilter = Annotated[AnyOf[Id], about("Only these areas.")]
ProvinceFilter = Annotated[AnyOf[Id], about("Only these provinces.")]
AdFilter = Annotated[AnyOf[Id], about("Only these ads, by their ids or their names.")]

ad_option = filter_option("--ad", "Only this ad.")


def day_range(month: str | None, from_: str | None, to: str | None) -> tuple[str | None, str | None]:
    """The first and the last day, if they are named, by themselves or by their month."""
    if not month:
        return from_, to
    if from_ or to:
        raise UserError("month: give either a month, or from and to")
    return f"{month}-01", f"{month}-{monthrange(*map(int, month.split('-')))[1]}"


def whole_range(month: str | None, from_: str | None, to: str | None) -> tuple[str, str]:
    """As `day_range`, where both ends must be named."""
    first, last = day_range(month, from_, to)
    if not (first and last):
        raise UserError("month: give either a month, or from and to")
    return first, last


def wanted_days(day: Sequence[str], from_: str | None, to: str | None) -> Callable[[str], bool]:
    """Whether a day is named, by itself or in the range. If none is named, all are."""
    if day and (from_ or to):
        raise UserError("day: give either day, or from and to")
    if from_ and to and from_ > to:
        raise UserError(f"from: {from_} is after to, {to}")
    return lambda name: name in day if day else (from_ or name) <= name <= (to or name)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several options of a command as one decorator, in this order."""

    def add_options(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


days_or_range = together(day_filter, from_option, to_option)
month_or_range = together(
    click.option("--month", metavar="MONTH", help="Such as 2020-08."), from_option, to_option
)


def tally(gross: int, invalid: int) -> dict[str, int]:
    return {"gross": gross, "valid": gross - invalid, "invalid": invalid}


def name_some(names: Sequence[str], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def open_days_of(view: View) -> list[str]:
    """The days whose per-user detail on this shard is whole, oldest first."""
    return [day for day, state in read_day_states(view, "screen").items() if state == "open"]


def rows_under(
    view: View, table: Table, prefix: list[str], parts: Sequence[str], after: str = ""
) -> Iterator[tuple[str, Any]]:
    """The rows whose key goes on from the prefix with one of these sorted parts, or by default with any."""
    for start in [[*prefix, part] for part in parts] or [prefix]:
        yield from view.inspect(table, start, after)


def detail_gone(days: Sequence[str], consequence: str) -> dict[str, Any]:
    """The keys by which an answer names the final or expired days that it could not look at."""
    note = f"The per-user detail of final days is gone, so {consequence}: {name_days(days)}."
    return {"detail_gone": days, "note": note if days else None}


def local_query(function: F) -> F:
    """Let a query run this function on the shards of any worker."""
    LOCAL_QUERIES.append(function)
    return function


async def pages(
    cluster: Cluster, query: Callable[..., Any], *args: Any, start: Any = "", ads: Collection[str] = ()
) -> AsyncIterator[Any]:
    """Each page of a long pass over the shards, so that no single call outlasts the timeout between workers.

    The local query takes its position last. It gives a page and the next position, or None at a shard's end.
    With `ads`, only their shards are asked.
    """
    count = cluster.settings.partitions
    for shard in sorted({shard_of(ad, count) for ad in ads} or range(count)):
        after = start
        while after is not None:
            page, after = await cluster.ask(shard, query, *args, after)
            yield page


async def wait_for(read: Callable[[], Awaitable[T | None]]) -> T:
    """Ask until the result is not None. A change survives a rebalance, so the wait goes on through one."""
    while True:
        with suppress(UnavailableError):
            if (result := await read()) is not None:
                return result
        await asyncio.sleep(POLL_S)


def remark(form: Form, line: str) -> None:
    """Print a line under a table, or on standard error beside CSV."""
    if form == "table":
        show(line)
    else:
        warn(line)


def post(client: Client, path: str, body: Row) -> Answer:
    """For a route whose answer has `warnings`, which go to standard error."""
    answer = client.post(path, body)
    for warning in answer["warnings"]:
        warn(warning)
    return answer


def print_summary(answer: Answer, as_json: bool) -> None:
    """What a change has done."""
    if as_json:
        print_json(answer)
    else:
        for line in answer["summary"]:
            show(line)


class LiveCluster(Cluster, Protocol):
    """The shards as a running worker sees them. A query that changes something sends through that worker."""

    @property
    def worker(self) -> "Worker": ...
