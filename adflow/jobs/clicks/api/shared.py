"""What the subjects of the API share: filters, as parameters and as flags, and ways to read the shards."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, Protocol, TypedDict, TypeVar

from adflow.cli.listing import Form, filter_option
from adflow.cli.render import show, warn
from adflow.engine.days.dates import name_days
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import AnyOf, Day, Id, about
from adflow.engine.state.shard import View
from adflow.errors import UnavailableError
from adflow.jobs.clicks.top import areas_of

if TYPE_CHECKING:
    from adflow.runtime.worker import Worker

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

POLL_S = 0.1

# It is whole once `adflow.jobs.clicks.api` has been imported.
LOCAL_QUERIES: list[Callable[..., Any]] = []

FirstDay = Annotated[Day | None, about("The first day.")]
LastDay = Annotated[Day | None, about("The last day, which is included.")]

AreaFilter = Annotated[AnyOf[Id], about("Only these areas.")]
ProvinceFilter = Annotated[AnyOf[Id], about("Only these provinces.")]
AdFilter = Annotated[AnyOf[Id], about("Only these ads.")]
PublisherFilter = Annotated[AnyOf[Id], about("Only these publishers. A click with none has `unknown`.")]
ReasonFilter = Annotated[
    AnyOf[Id], about("Only the clicks that are invalid for these rules, or `blacklist`.")
]

area_option = filter_option("--area", "Only this area.")
province_option = filter_option("--province", "Only this province.")
ad_option = filter_option("--ad", "Only this ad.")
publisher_option = filter_option("--publisher", "Only this publisher.")
reason_option = filter_option("--reason", "Only the clicks that are invalid for this rule, or blacklist.")


class Filters(TypedDict):
    """A row must pass every one. Each is sorted, and an empty or absent one passes every row."""

    areas: Sequence[str]
    provinces: Sequence[str]
    ads: Sequence[str]
    publishers: NotRequired[Sequence[str]]
    reasons: NotRequired[Sequence[str]]


NO_FILTERS = Filters(areas=(), provinces=(), ads=())


def wanted_provinces(view: View, only: Filters) -> list[str] | None:
    """The provinces that pass the filters, sorted, or None if all do."""
    if not only["areas"]:
        return list(only["provinces"]) or None
    areas = areas_of(view)
    members = {province for area in only["areas"] for province in areas.provinces_of(area)}
    return sorted(members.intersection(only["provinces"] or members))


def tally(gross: int, invalid: int) -> dict[str, int]:
    return {"gross": gross, "valid": gross - invalid, "invalid": invalid}


def open_days_of(view: View) -> list[str]:
    """The days whose per-user detail on this shard is whole, oldest first."""
    return [day for day, state in read_day_states(view, "screen").items() if state == "open"]


def detail_gone(days: Sequence[str], consequence: str) -> dict[str, Any]:
    """The keys by which an answer names the final or expired days that it could not look at."""
    note = f"The per-user detail of final days is gone, so {consequence}: {name_days(days)}."
    return {"detail_gone": days, "note": note if days else None}


def local_query(function: F) -> F:
    """Let a query run this function on the shards of any worker."""
    LOCAL_QUERIES.append(function)
    return function


async def pages(cluster: Cluster, query: Callable[..., Any], *args: Any, start: Any) -> AsyncIterator[Any]:
    """Each page of a long pass over the shards, so that no single call outlasts the timeout between workers.

    The local query takes its position last, and gives the next one as `after`, or None at a shard's end.
    """
    for shard in range(cluster.settings.partitions):
        after = start
        while after is not None:
            page = await cluster.ask(shard, query, *args, after)
            yield page
            after = page["after"]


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


class LiveCluster(Cluster, Protocol):
    """The shards as a running worker sees them. A query that changes something sends through that worker."""

    @property
    def worker(self) -> "Worker": ...
