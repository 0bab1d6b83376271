"""Pages of a listing that is spread over the shards: by cursor, or sorted by any column.

By cursor, a listing is ordered by a text key. Each shard gives its first `Page.fetch` rows beyond
`Page.after`, as [key, ...], so a row that arrives between two pages neither repeats nor hides another.

A sorted page reads all the rows, and so knows their total. Rows that are sorted by a number move while clicks
arrive, so page by cursor to get each row once.
"""

from base64 import b64decode, urlsafe_b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from itertools import chain, count
from operator import itemgetter
from typing import Annotated, Any, TypedDict

from pydantic import Field

from adflow.engine.queries.parameters import Answer, about
from adflow.engine.ranking import id_order
from adflow.errors import UserError
from adflow.formats.rejects import quote

_CURSOR_MARK = "after:"

# A download names the days that it lacks in this header. One that is broken off ends with this and the cause.
LEFT_OUT_HEADER = "Days-Left-Out"
INCOMPLETE = "INCOMPLETE, so download it again: "

Sort = Annotated[str | None, about("The column to sort by. A minus before it puts the largest first.")]
Offset = Annotated[int, Field(ge=0, le=100_000, description="How many sorted rows to skip.")]


class Page:
    def __init__(self, limit: int, cursor: str | None) -> None:
        self.limit = limit
        # One row more tells whether another page follows.
        self.fetch = self.limit + 1
        self.after = _read_cursor(cursor) if cursor else ""

    def cut(self, parts: Iterable[Iterable[Sequence[Any]]]) -> tuple[list[Sequence[Any]], str | None]:
        """This page's rows, and the cursor of the next page if there is one."""
        rows = sorted(chain.from_iterable(parts), key=itemgetter(0))
        if len(rows) <= self.limit:
            return rows, None
        return rows[: self.limit], cursor_after(rows[self.limit - 1][0])


def cursor_after(key: str) -> str:
    return urlsafe_b64encode((_CURSOR_MARK + key).encode()).decode().rstrip("=")


def require_same_days(first: Mapping[str, Any], page: Mapping[str, Any]) -> None:
    """For whoever joins the pages of a listing. Only its first page tells the reader which days it lacks."""
    for key, verb in (("expired", "expired"), ("detail_gone", "closed")):
        if page.get(key) != first.get(key):
            raise UserError(f"a day {verb} while it was listed")


def bad_cursor() -> UserError:
    return UserError("cursor: not one of this listing; pass on the `next` of the page before, unchanged")


def _read_cursor(cursor: str) -> str:
    try:
        text = b64decode(cursor + "=" * (-len(cursor) % 4), "-_", validate=True).decode()
    except ValueError:
        raise bad_cursor() from None
    if not text.startswith(_CURSOR_MARK):
        raise bad_cursor()
    return text.removeprefix(_CURSOR_MARK)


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
