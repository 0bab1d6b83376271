"""What the subjects of the API share: parameters, parts of answers, and ways to read the shards."""

import re
from calendar import monthrange
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from datetime import date
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator

from adflow.engine.days.dates import name_days
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries import parameters
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import AnyOf, Day, Id, about, read_day
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, join_key, shard_of
from adflow.errors import UserError
from adflow.formats.rejects import quote
from adflow.web.route import Routes, Shape

F = TypeVar("F", bound=Callable[..., Any])

# What a local query gives to `pages`.
Paged = tuple[Any, Any]


# Both are whole once `adflow.jobs.clicks.api` has been imported.
LOCAL_QUERIES: list[Callable[..., Any]] = []
ROUTES = Routes()

FirstDay = Annotated[Day | None, about("The first day.")]
LastDay = Annotated[Day | None, about("The last day, which is included.")]


def _read_month(text: str) -> str:
    if not re.fullmatch(r"\d{4}[-/](0?[1-9]|1[0-2])", text.strip(), re.ASCII):
        raise ValueError(f"{quote(text)} is not a month; write one such as 2020-08")
    return read_day(f"{text.strip()}-01")[:7]


Month = Annotated[Annotated[str, AfterValidator(_read_month)] | None, about("Such as 2020-08.")]

DayFilter = parameters.Days
AreaFilter = Annotated[AnyOf[Id], about("Only these areas.")]
ProvinceFilter = Annotated[AnyOf[Id], about("Only these provinces.")]
AdFilter = Annotated[AnyOf[Id], about("Only these ads, by their ids or their names.")]


class Tally(Shape):
    gross: int
    valid: int
    invalid: int


class RankedAd(Shape):
    ad: str
    clicks: int


class DayTotals(Tally):
    is_on_every_page = True

    day: date
    final: bool
    closes_ms: int | None
    expires_ms: int | None
    rules_version: int | None = None
    """On a final day that closed under rules, their version."""


class Days(Shape):
    days: list[DayTotals]
    """The days with clicks that the answer covers."""
    expired: list[date]
    """The days that it would cover, but whose results are gone."""


class PageOfDays(Days):
    next: str | None
    """The cursor of the next page, or null on the last."""


class EmptyDays(Shape):
    """Consecutive days with no clicks."""

    is_on_every_page = True

    first: date
    last: date
    final: bool
    """Whether a click for these days would be rejected as late."""


class DetailGone(Shape):
    detail_gone: list[date]
    """The days that are left out, since what the answer needs of them is not kept."""
    note: str | None


class Moved(Shape):
    """The clicks that became invalid and valid, with their price."""

    taken_back: int
    taken_back_amount: str
    restored: int
    restored_amount: str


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
    if not parts:
        yield from view.inspect(table, prefix, after)
    elif len(table.key) == len(prefix) + 1:
        keys = [key for part in parts if (key := join_key(*prefix, part)) > after]
        yield from view.rows(table).load(keys).items()
    else:
        for part in parts:
            if table.shard_for([*prefix, part], view.settings.partitions) in (None, view.shard.index):
                yield from view.rows(table).scan(*prefix, part, after=after)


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
