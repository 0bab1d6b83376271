"""Who is banned, and from which day."""

from collections.abc import Iterator
from heapq import nsmallest
from itertools import islice
from typing import Annotated, Any, Literal

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Cursor, Limit, about
from adflow.engine.queries.sorting import (
    Leaders,
    Offset,
    Order,
    Sort,
    check_paging,
    leaders,
    order_by,
    sorted_page,
)
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.tables import OFFENCES, RULE_OFFENCES, USERS
from adflow.jobs.clicks.verdict import is_shared

_END_OF_TIME_MS = 10**15 - 1


def banned_part(view: View, after: str, limit: int) -> list[tuple[str, dict[str, Any]]]:
    return [(user, _describe(view, user, row)) for user, row in islice(_banned(view, after), limit)]


def newest_bans_part(view: View, after: str, limit: int) -> dict[str, Any]:
    total = 0

    def newest_first() -> Iterator[tuple[str, str, Any]]:
        nonlocal total
        for user, row in _banned(view, ""):
            total += 1
            if (key := join_key(f"{_END_OF_TIME_MS - row['changed_ms']:015}", user)) > after:
                yield key, user, row

    rows = [(key, _describe(view, user, row)) for key, user, row in nsmallest(limit, newest_first())]
    return {"rows": rows, "total": total}


def sorted_bans_part(view: View, order: Order) -> Leaders:
    bans = (
        {"user": user, "day": row["banned_from"], "changed_ms": row["changed_ms"], "row": row}
        for user, row in _banned(view, "")
    )
    found = leaders(bans, order)
    return Leaders(
        rows=[_describe(view, ban["user"], ban["row"]) for ban in found["rows"]], total=found["total"]
    )


async def blacklist(
    cluster: Cluster,
    *,
    order: Annotated[Literal["user", "newest"], about("By user, or the newest bans first.")] = "user",
    sort: Sort = None,
    offset: Offset = 0,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Answer:
    """By user, or else `newest` first or by `sort`, which read the whole list and so give its `total`."""
    check_paging(sort, offset, cursor)
    if sort:
        by_column = order_by(sort, ["user"], ["day", "changed_ms"], offset, limit)
        bans, paging = sorted_page(await cluster.gather(sorted_bans_part, by_column), by_column)
        return {"blacklist": bans, **paging, "next": None}
    page, extra = Page(limit, cursor), {}
    if order == "user":
        rows, next_ = page.cut(await cluster.gather(banned_part, page.after, page.fetch))
    else:
        parts = await cluster.gather(newest_bans_part, page.after, page.fetch)
        rows, next_ = page.cut(part["rows"] for part in parts)
        extra["total"] = sum(part["total"] for part in parts)
    return {"blacklist": [row for _, row in rows], **extra, "next": next_}


def _banned(view: View, after: str) -> Iterator[tuple[str, Any]]:
    return ((user, row) for user, row in view.rows(USERS).scan(after=after) if row["banned_from"])


def _describe(view: View, user: str, row: dict[str, Any]) -> dict[str, Any]:
    day = row["banned_from"]
    can_offend = day > row["forgiven_through"] and not is_shared(user)
    offence_key = next((key for key, _ in view.rows(OFFENCES).scan(user, day)), None) if can_offend else None
    broken = next(view.rows(RULE_OFFENCES).scan(user, day), None) if can_offend and not offence_key else None
    return {
        "user": user,
        "day": day,
        "cause": "offence" if offence_key or broken else "manual",
        "ad": split_key(offence_key)[-1] if offence_key else None,
        "rule": broken[1]["rule"] if broken else None,
        "changed_ms": row["changed_ms"],
    }
