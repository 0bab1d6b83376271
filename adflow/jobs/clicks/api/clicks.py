"""Single clicks with their verdicts and prices: a page at a time, or all of them as Parquet."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from datetime import date
from decimal import Decimal
from itertools import chain
from typing import Annotated, Unpack

from pydantic import ConfigDict, Field

from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.paging import Page, bad_cursor, cursor_after
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Cursor, Limit
from adflow.errors import UserError
from adflow.jobs.clicks.adjustments import Corrections
from adflow.jobs.clicks.api.days import days
from adflow.jobs.clicks.api.filters import ClickFilter, checked
from adflow.jobs.clicks.api.scan import Day, fields_of, not_kept, scan, scan_day
from adflow.jobs.clicks.api.shared import (
    ROUTES,
    DayFilter,
    DetailGone,
    FirstDay,
    LastDay,
    Month,
    PageOfDays,
    day_range,
)
from adflow.jobs.clicks.click import as_money_texts
from adflow.jobs.clicks.history import DayHistory, history_of
from adflow.jobs.clicks.store import FIRST_COLUMNS, LAST_COLUMNS, as_listed
from adflow.jobs.clicks.wording import OF_BILLS
from adflow.lazy import pl
from adflow.web.route import EXPORTS, Route, Shape

# A search for a few clicks in many days gives a shorter page after this long.
_PAGE_MS = 5000

_MONEY = ("price", "billed")


class SingleClick(Shape):
    """The further fields of the answer's `fields` come before `valid`, each as text or null."""

    model_config = ConfigDict(extra="allow")

    time_ms: int
    day: date
    user: str | None
    """Null for one who has been forgotten."""
    ad: str
    province: str
    city: str
    valid: bool
    reason: str | None
    marked_by: list[str]
    """Every rule that marks it, in shadow too, and `blacklist` if its user is banned."""
    price: Decimal | None
    """Its cost, or else its ad's newest price for that day. An invalid click has one too."""
    credited: bool
    billed: Decimal | None
    """Its price before any reprice, as `amount` and `waived` count it."""
    name: str | None
    campaign: str | None
    advertiser: str


class SingleClicks(PageOfDays, DetailGone):
    clicks: list[SingleClick]
    fields: list[str]


@ROUTES.get("/api/clicks", "Single clicks with their verdicts", SingleClicks)
async def single_clicks(
    cluster: Cluster,
    *,
    day: DayFilter = (),
    month: Month = None,
    from_: FirstDay = None,
    to: LastDay = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
    **only: Unpack[ClickFilter],
) -> Answer:
    """By day, and within a day as they are stored. A page may be short though more follow."""
    about, histories = await _read_days(cluster, day, month, from_, to)
    only, columns = await checked(cluster, only), _columns(about["fields"])
    frames, next_ = await _read_page(cluster, histories, only, columns, Page(limit, cursor))

    def describe(clicks: pl.DataFrame) -> list[Answer]:
        money = [as_money_texts(pl.col(name)) for name in _MONEY]
        return as_listed(clicks.with_columns(money), *OF_BILLS).to_dicts()

    return {"clicks": await off_loop(lambda: list(chain(*map(describe, frames)))), **about, "next": next_}


async def _read_days(
    cluster: Cluster, day: DayFilter, month: str | None, from_: str | None, to: str | None
) -> tuple[Answer, dict[str, DayHistory]]:
    """What an answer says of its days, and where the clicks lie of those that have them."""
    from_, to = day_range(month, from_, to)
    covered = await days(cluster, day=day, from_=from_, to=to)
    histories = await history_of(cluster, [row["day"] for row in covered["days"]])
    gone = [name for name, history in histories.items() if history.state == "not kept"]
    note = f"Left out, since {not_kept(gone)}." if gone else None
    about = {
        "fields": await fields_of(cluster, covered["days"]),
        **covered,
        "detail_gone": gone,
        "note": note,
    }
    return about, {name: history for name, history in histories.items() if name not in gone}


def _columns(fields: Sequence[str]) -> list[str]:
    return ["time", *FIRST_COLUMNS[1:], *fields, *LAST_COLUMNS[1:], *OF_BILLS]


async def _read_page(
    cluster: Cluster, histories: dict[str, DayHistory], only: ClickFilter, columns: list[str], page: Page
) -> tuple[list[pl.DataFrame], str | None]:
    """A cursor is a day, its state, and the block and row of the next click."""
    try:
        first_day, state, *numbers = page.after.split() if page.after else ("", "", "0", "0")
        block, row = map(int, numbers)
    except ValueError:
        raise bad_cursor() from None
    if (block or row) and (first_day not in histories or histories[first_day].state != state):
        raise UserError(f"cursor: {first_day} has closed or expired since the page before; start again")
    corrections, deadline_ms = await Corrections.read(cluster, histories), cluster.now_ms() + _PAGE_MS
    found, room = list[pl.DataFrame](), page.limit
    for index, name in enumerate(name for name in histories if name >= first_day):
        history = histories[name]
        if index and cluster.now_ms() > deadline_ms:
            return found, cursor_after(f"{name} {history.state} 0 0")
        day = Day(cluster, name, corrections)
        start = (block, row) if name == first_day else (0, 0)
        frames = scan_day(cluster, day, history, only, [*columns, "block", "row"], start, room + 1)
        async with aclosing(frames):
            async for clicks in frames:
                found.append(clicks.head(room))
                if len(clicks) > room:
                    position = f"{clicks['block'][room]} {clicks['row'][room]}"
                    return found, cursor_after(f"{name} {history.state} {position}")
                room -= len(clicks)
    return found, None


async def typed_clicks(
    cluster: Cluster,
    *,
    day: DayFilter = (),
    month: Month = None,
    from_: FirstDay = None,
    to: LastDay = None,
    first: Annotated[int | None, Field(ge=1)] = None,
    **only: Unpack[ClickFilter],
) -> Answer:
    """The clicks of `single_clicks`, or the `first` of them, as `frames` with the types of a warehouse."""
    about, histories = await _read_days(cluster, day, month, from_, to)
    only, columns = await checked(cluster, only), _columns(about["fields"])
    millionth = pl.lit("0.000001").cast(pl.Decimal(18, 6))

    def with_types(clicks: pl.DataFrame) -> pl.DataFrame:
        time = (
            pl.col("time_ms").cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(cluster.settings.timezone)
        )
        money = [
            (pl.col(name).cast(pl.Decimal(18, 0)) * millionth).cast(pl.Decimal(18, 6)) for name in _MONEY
        ]
        money += [pl.col("cost").cast(pl.Decimal(18, 6))] if "cost" in clicks else []
        listed = as_listed(clicks, *OF_BILLS).with_columns(*money, pl.col("day").first().str.to_date())
        return listed.select(time.alias("time"), pl.all())

    async def frames() -> AsyncIterator[pl.DataFrame]:
        types = dict.fromkeys(("time", *_MONEY), pl.Int64()) | {"credited": pl.Boolean()}
        yield with_types(pl.DataFrame(schema={name: types.get(name, pl.String()) for name in columns}))
        room = first or sys.maxsize
        async for clicks in scan(
            cluster, [row for row in about["days"] if row["day"] in histories], only, columns
        ):
            yield await off_loop(with_types, clicks.head(min(room, len(clicks))))
            if (room := room - len(clicks)) <= 0:
                return

    return about | {"frames": frames()}


EXPORTS["/api/clicks", "clicks"] = Route("GET", "/api/clicks", "", typed_clicks, SingleClicks)
