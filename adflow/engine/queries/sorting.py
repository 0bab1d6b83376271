"""Pages of a listing that is sorted by any column. Each page reads all the rows, and so knows their total.

Rows that are sorted by a number move while clicks arrive. To get each row once, use `paging.py`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from itertools import count
from typing import Annotated, Any, TypedDict

from pydantic import Field

from adflow.engine.queries.parameters import Answer, about
from adflow.engine.ranking import id_order
from adflow.errors import UserError
from adflow.formats.rejects import quote

Sort = Annotated[str | None, about("The column to sort by. A minus before it puts the largest first.")]
Offset = Annotated[int, Field(ge=0, le=100_000, description="How many sorted rows to skip.")]


class Order(TypedDict):
    """What a local query needs to know of a sorted page."""

    sort: str
    # The columns that tell rows apart, and order those with an equal value.
    ties: Sequence[str]
    offset: int
    limit: int


class Leaders(TypedDict):
    """The rows up to the end of a page, and how many rows there are in all."""

    rows: list[Answer]
    total: int


def check_paging(sort: str | None, offset: int, cursor: str | None) -> None:
    """For a listing that can be paged in both ways."""
    if cursor if sort else offset:
        raise UserError("offset: a listing with sort is paged by offset, and one without by cursor")


def order_by(sort: str, ties: Sequence[str], others: Sequence[str], offset: int, limit: int) -> Order:
    """Raises UserError unless `sort` names one of `ties` or `others`."""
    if sort.removeprefix("-") not in (*ties, *others):
        raise UserError(f"sort: {quote(sort)} is not one of {', '.join([*ties, *others])}")
    return Order(sort=sort, ties=ties, offset=offset, limit=limit)


def leaders(rows: Iterable[Answer], order: Order) -> Leaders:
    """For a local query. It holds no more rows than it gives."""
    column, descending = order["sort"].removeprefix("-"), order["sort"].startswith("-")

    def key(row: Answer) -> list[Any]:
        value = row[column]
        return [value is None, _rank(value, descending), *(_rank(row[name], False) for name in order["ties"])]

    numbers = count()
    counted = (row for row, _ in zip(rows, numbers, strict=False))
    return Leaders(rows=nsmallest(order["offset"] + order["limit"], counted, key=key), total=next(numbers))


def sorted_page(parts: Sequence[Leaders], order: Order) -> tuple[list[Answer], Answer]:
    """The page's rows, and the answer's `total` and `more`. No row may be in two of the parts."""
    rows = leaders((row for part in parts for row in part["rows"]), order)["rows"]
    total = sum(part["total"] for part in parts)
    return rows[order["offset"] :], {"total": total, "more": total - len(rows)}


@dataclass(frozen=True)
class _Reversed:
    rank: Any

    def __lt__(self, other: "_Reversed") -> bool:
        return bool(other.rank < self.rank)


def _rank(value: Any, descending: bool) -> Any:
    if isinstance(value, str):
        return _Reversed(id_order(value)) if descending else id_order(value)
    return -(value or 0) if descending else value or 0
