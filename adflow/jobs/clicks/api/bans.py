"""Who is banned and from which day, who is close to a ban, and the search for users."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import date
from heapq import nsmallest
from itertools import islice
from typing import Annotated, Any, Literal

from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.groups import leading_rows
from adflow.engine.queries.paging import (
    Leaders,
    Offset,
    Order,
    Page,
    Sort,
    check_paging,
    leaders,
    order_by,
    sorted_page,
)
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Cursor, Id, Limit, about
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.errors import UserError
from adflow.jobs.clicks.api.shared import (
    ROUTES,
    DayFilter,
    DetailGone,
    detail_gone,
    local_query,
    open_days_of,
)
from adflow.jobs.clicks.store import BLOCK_ROWS, Clicks
from adflow.jobs.clicks.tables import OFFENCES, RULE_OFFENCES, USERS, WATCHED
from adflow.jobs.clicks.verdict import BanState, is_offence, is_shared, is_valid, watched_from
from adflow.lazy import pl
from adflow.web.route import Shape

User = Annotated[Id, about("The user's id, percent-encoded.")]

_END_OF_TIME_MS = 10**15 - 1

_LOAD_ROWS = 1000


@local_query
def banned_part(view: View, after: str, limit: int) -> list[tuple[str, dict[str, Any]]]:
    return [(user, _describe(view, user, row)) for user, row in islice(_banned(view, after), limit)]


@local_query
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


@local_query
def sorted_bans_part(view: View, order: Order) -> Leaders:
    bans = (
        {"user": user, "day": row["banned_from"], "changed_ms": row["changed_ms"], "row": row}
        for user, row in _banned(view, "")
    )
    found = leaders(bans, order)
    return Leaders(
        rows=[_describe(view, ban["user"], ban["row"]) for ban in found["rows"]], total=found["total"]
    )


class Ban(Shape):
    user: str
    day: date
    cause: Literal["offence", "manual"]
    ad: str | None
    rule: str | None
    """The rule that the user broke on that day, if it was not the threshold."""
    changed_ms: int


class Blacklist(Shape):
    blacklist: list[Ban]
    total: int | None = None
    more: int | None = None
    next: str | None


@ROUTES.get("/api/blacklist", "Who is banned, and from which day", Blacklist)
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


class NearUser(Shape):
    user: str
    day: date
    ad: str
    clicks: int
    left: int


class NearLimit(DetailGone):
    near_limit: list[NearUser]
    total: int
    more: int
    threshold: int


@ROUTES.get("/api/near-limit", "The users who are closest to a ban", NearLimit)
async def near_limit(
    cluster: Cluster, *, day: DayFilter = (), sort: Sort = None, offset: Offset = 0, limit: Limit = 100
) -> Answer:
    """Most clicks first: those past half the threshold on an ad, whom more clicks there would ban."""
    order = order_by(sort or "-clicks", ["user", "day", "ad"], ["clicks"], offset, limit)
    parts = await cluster.gather(leading_near_users_part, day, order)
    rows, paging = sorted_page([near for near, _ in parts], order)
    gone = sorted({name for _, names in parts for name in names})
    return {
        "near_limit": rows,
        **paging,
        "threshold": cluster.settings.ban_threshold,
        **detail_gone(gone, "adflow cannot tell who was near the limit then"),
    }


@local_query
def leading_near_users_part(view: View, days: Sequence[str], order: Order) -> tuple[Leaders, list[str]]:
    """It also gives the days whose detail is gone."""
    states = {
        name: state for name, state in read_day_states(view, "screen").items() if name in days or not days
    }
    rows = (row for name, state in states.items() if state == "open" for row in _near(view, name))
    return leaders(rows, order), [name for name, state in states.items() if state != "open"]


def _near(view: View, day: str) -> Iterator[dict[str, Any]]:
    threshold = view.settings.ban_threshold
    watched = view.rows(WATCHED).scan(day)
    while page := dict(islice(watched, _LOAD_ROWS)):
        ban_states = view.rows(USERS).load({split_key(key)[1] for key in page})
        for key, (clicks, _) in page.items():
            _, user, ad = split_key(key)
            ban_state = BanState(**ban_states.get(user, {}))
            can_offend = is_offence(user, threshold + 1, threshold) and ban_state.ban_day([day]) == day
            if (
                can_offend
                and is_valid(day, ban_state.banned_from)
                and watched_from(threshold) <= clicks <= threshold
            ):
                yield {"user": user, "day": day, "ad": ad, "clicks": clicks, "left": threshold - clicks}


class FoundUser(Shape):
    user: str
    state: Literal["banned", "allowed", "clear"]
    clicks: int
    """On the open days."""


class FoundUsers(Shape):
    users: list[FoundUser]
    total: int
    more: int


@ROUTES.get("/api/users", "Users by a part of their id, or the allowed ones", FoundUsers)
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


@local_query
def found_users_part(view: View, text: str, allowed: bool, order: Order) -> Leaders:
    states = {
        user: "banned" if row.get("banned_from") else "allowed" if row.get("allowed") else "clear"
        for user, row in view.rows(USERS).scan()
        if text in user.casefold() and (row.get("allowed") or not allowed)
    }
    known = pl.DataFrame([list(states), list(states.values())], {"user": pl.String, "state": pl.String})
    sums = _clicks_by_user(
        view, pl.col("user").is_in(known["user"].implode()) if allowed else _contains(text)
    )
    rows = known.join(sums, on="user", how="full", coalesce=True)
    rows = rows.with_columns(pl.col("state").fill_null("clear"), pl.col("clicks").fill_null(0))
    return Leaders(rows=leading_rows(rows, order).to_dicts(), total=len(rows))


def _clicks_by_user(view: View, is_wanted: pl.Expr) -> pl.DataFrame:
    parts = [pl.DataFrame(schema={"user": pl.String, "clicks": pl.UInt32})]
    for day in open_days_of(view):
        stored = Clicks(view.shard, day)
        for first in range(0, stored.rows, 8 * BLOCK_ROWS):
            if blocks := list(stored.read(["user"], first, first + 8 * BLOCK_ROWS)):
                parts.append(pl.concat(blocks).filter(is_wanted).group_by("user").len("clicks"))
            if sum(map(len, parts)) > 2 * len(parts[0]):
                parts = [pl.concat(parts).group_by("user").sum()]
    return pl.concat(parts).group_by("user").sum()


def _contains(text: str) -> pl.Expr:
    """Polars knows only lower case, which for some letters outside ASCII is not their folded case."""
    if text.isascii() and not any(map(str.isalpha, text)):
        return pl.col("user").str.contains(text, literal=True)

    def test(users: pl.Series) -> pl.Series:
        found = users.str.contains_any([text], ascii_case_insensitive=True)
        if len(at := users.str.contains(r"[^\x00-\x7f]").arg_true()):
            found.scatter(at, [text in user.casefold() for user in users.gather(at).to_list()])
        return found

    return pl.col("user").map_batches(test, pl.Boolean)
