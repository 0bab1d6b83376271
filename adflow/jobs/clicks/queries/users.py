"""Finding users: by a part of their id, or those whom an operator has allowed."""

from collections.abc import Iterator
from heapq import merge
from itertools import groupby, islice
from operator import itemgetter
from typing import Annotated

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Id, Limit, about
from adflow.engine.queries.sorting import Leaders, Offset, Order, Sort, leaders, order_by, sorted_page
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.errors import UserError
from adflow.jobs.clicks.queries.days import open_days_of
from adflow.jobs.clicks.tables import USER_ADS, USERS
from adflow.jobs.clicks.user_ads import CLICKS

_LOAD_ROWS = 1000


async def users(
    cluster: Cluster,
    *,
    contains: Annotated[Id | None, about("A part of the id, in any letter case.")] = None,
    allowed: Annotated[bool, about("Only the users whom an operator has allowed.")] = False,
    sort: Sort = None,
    offset: Offset = 0,
    limit: Limit = DEFAULT_LIMIT,
) -> Answer:
    """Among those with a click on an open day, an offence or a command. `contains` reads every open row."""
    if not (contains or allowed):
        raise UserError("contains: give a part of an id, or allowed=true")
    order = order_by(sort or "-clicks", ["user"], ["state", "clicks"], offset, limit)
    parts = await cluster.gather(found_users_part, (contains or "").casefold(), allowed, order)
    rows, paging = sorted_page(parts, order)
    return {"users": rows, **paging}


def found_users_part(view: View, text: str, allowed: bool, order: Order) -> Leaders:
    return leaders(_described(view, _allowed(view, text) if allowed else _matching(view, text)), order)


def _allowed(view: View, text: str) -> Iterator[tuple[str, int]]:
    days, table = open_days_of(view), view.rows(USER_ADS)
    for user, state in view.rows(USERS).scan():
        if state.get("allowed") and text in user.casefold():
            yield user, sum(row[CLICKS] or 0 for day in days for _, row in table.scan(day, user))


def _matching(view: View, text: str) -> Iterator[tuple[str, int]]:
    """Each user, with their clicks on the open days."""

    def on(day: str) -> Iterator[tuple[str, int]]:
        for key, row in view.rows(USER_ADS).scan(day):
            if text in (user := split_key(key)[1]).casefold():
                yield user, row[CLICKS] or 0

    known = ((user, 0) for user, _ in view.rows(USERS).scan() if text in user.casefold())
    for user, rows in groupby(merge(known, *map(on, open_days_of(view)), key=itemgetter(0)), itemgetter(0)):
        yield user, sum(clicks for _, clicks in rows)


def _described(view: View, found: Iterator[tuple[str, int]]) -> Iterator[Answer]:
    while some := dict(islice(found, _LOAD_ROWS)):
        states = view.rows(USERS).load(some)
        for user, clicks in some.items():
            row = states.get(user, {})
            state = "banned" if row.get("banned_from") else "allowed" if row.get("allowed") else "clear"
            yield {"user": user, "state": state, "clicks": clicks}
