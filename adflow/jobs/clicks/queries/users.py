"""Finding users: by a part of their id, or those whom an operator has allowed."""

from __future__ import annotations

from typing import Annotated, Any

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Id, Limit, about
from adflow.engine.queries.sorting import Leaders, Offset, Order, Sort, leaders, order_by, sorted_page
from adflow.engine.state.shard import View
from adflow.errors import UserError
from adflow.jobs.clicks.queries.days import open_days_of
from adflow.jobs.clicks.store import BLOCK_ROWS, Clicks
from adflow.jobs.clicks.tables import USERS
from adflow.lazy import pl


async def users(
    cluster: Cluster,
    *,
    contains: Annotated[Id | None, about("A part of the id, in any letter case.")] = None,
    allowed: Annotated[bool, about("Only the users whom an operator has allowed.")] = False,
    sort: Sort = None,
    offset: Offset = 0,
    limit: Limit = DEFAULT_LIMIT,
) -> Answer:
    """Among those with a click on an open day, an offence or a command. `contains` reads every open click."""
    if not (contains or allowed):
        raise UserError("contains: give a part of an id, or allowed=true")
    order = order_by(sort or "-clicks", ["user"], ["state", "clicks"], offset, limit)
    parts = await cluster.gather(found_users_part, (contains or "").casefold(), allowed, order)
    rows, paging = sorted_page(parts, order)
    return {"users": rows, **paging}


def found_users_part(view: View, text: str, allowed: bool, order: Order) -> Leaders:
    states = {
        user: "banned" if row.get("banned_from") else "allowed" if row.get("allowed") else "clear"
        for user, row in view.rows(USERS).scan()
        if text in user.casefold() and (row.get("allowed") or not allowed)
    }
    is_known = pl.col("user").is_in(pl.Series(list(states), dtype=pl.String).implode())
    sums = _clicks_by_user(view, is_known if allowed else _contains(text))
    others = sums.filter(~is_known)
    first = others.bottom_k(order["offset"] + order["limit"], **_sorted_by(order["sort"]))
    clicks = dict.fromkeys(states, 0) | dict(sums.filter(is_known).vstack(first).iter_rows())
    rows = ({"user": user, "state": states.get(user, "clear"), "clicks": n} for user, n in clicks.items())
    return Leaders(rows=leaders(rows, order)["rows"], total=len(states) + len(others))


def _clicks_by_user(view: View, is_wanted: pl.Expr) -> pl.DataFrame:
    parts = [pl.DataFrame(schema={"user": pl.String, "clicks": pl.UInt32})]
    for day in open_days_of(view):
        stored = Clicks(view.shard, day)
        for first in range(0, stored.rows, 8 * BLOCK_ROWS):
            for clicks in stored.read(["user"], first, first + 8 * BLOCK_ROWS):
                parts.append(clicks.filter(is_wanted).group_by("user").len("clicks"))
            if sum(map(len, parts)) > 2 * len(parts[0]):
                parts = [pl.concat(parts).group_by("user").sum()]
    return pl.concat(parts).group_by("user").sum()


def _contains(text: str) -> pl.Expr:
    """Polars knows only lower case, which for some letters outside ASCII is not their folded case."""

    def test(users: pl.Series) -> pl.Series:
        found = users.str.contains_any([text], ascii_case_insensitive=True)
        if len(at := users.str.contains(r"[^\x00-\x7f]").arg_true()):
            found.scatter(at, [text in user.casefold() for user in users.gather(at).to_list()])
        return found

    return pl.col("user").map_batches(test, pl.Boolean)


def _sorted_by(sort: str) -> dict[str, Any]:
    """The order of `leaders`, for users whose state is clear. Ids of digits come first, by value."""
    is_number, digits = pl.col("user").str.contains("^[0-9]+$"), pl.col("user").str.strip_chars_start("0")
    value = pl.when(is_number).then(digits).otherwise(pl.lit(""))
    by_user = [~is_number, value.str.len_bytes(), value, pl.col("user")]
    if sort.endswith("clicks"):
        return {"by": [pl.col("clicks"), *by_user], "reverse": [sort == "-clicks", *[False] * len(by_user)]}
    return {"by": by_user, "reverse": sort == "-user"}
