"""Clicks, money, impressions and conversions, summed by any of a click's fields under any filter."""

from __future__ import annotations

import asyncio
import secrets
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, NamedTuple, Unpack

from pydantic import BeforeValidator, ConfigDict, Field

from adflow.engine.frames import concat
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.groups import KEY, leading_rows
from adflow.engine.queries.paging import (
    Offset,
    Order,
    Page,
    Sort,
    bad_cursor,
    check_paging,
    cursor_after,
    order_by,
)
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Cursor, Limit, about
from adflow.errors import UserError
from adflow.jobs.clicks.api.days import days, require_unexpired
from adflow.jobs.clicks.api.filters import ClickFilter, checked, names_of_ads
from adflow.jobs.clicks.api.shared import (
    ROUTES,
    DayFilter,
    EmptyDays,
    FirstDay,
    LastDay,
    Month,
    PageOfDays,
    day_range,
)
from adflow.jobs.clicks.api.summing import Question, Summing, plan_days, with_ratios
from adflow.jobs.clicks.click import as_money_texts
from adflow.jobs.clicks.rules.conditions import not_one_of
from adflow.jobs.clicks.trend import name_minute
from adflow.jobs.clicks.wording import COUNTED_BY, MAX_TOP, MONEY, SHARES, columns_of, split_commas
from adflow.lazy import pl
from adflow.web.route import Shape

# So many listings wait for their next page, each for so long.
_MOST_PAUSED, _PAUSE_S = 8, 120


class Figures(Shape):
    """A figure that cannot be known is null. With `brief` there are only the numbers of clicks."""

    gross: int | None
    valid: int
    invalid: int | None
    amount: Decimal | None = None
    """The price of the valid clicks, before any adjustment."""
    waived: Decimal | None = None
    """The price of the invalid clicks."""
    impressions: int | None = None
    ctr: float | None = None
    """Valid clicks over impressions."""
    conversions: int | None = None
    """The valid clicks that are converted."""
    cvr: float | None = None
    """Conversions over valid clicks."""


class Count(Figures):
    """It has the fields that it is summed by, which include any x_ field, each as text or null."""

    model_config = ConfigDict(extra="allow")

    day: date | None = None
    hour: datetime | None = None
    advertiser: str | None = None
    campaign: str | None = None
    ad: str | None = None
    name: str | None = None
    """By ad: its name."""
    publisher: str | None = None
    reason: str | None = None
    """Null for the valid clicks."""
    area: str | None = None
    province: str | None = None
    city: str | None = None
    user: str | None = None
    """Null for those who have been forgotten."""
    ip: str | None = None
    subnet: str | None = None
    agent: str | None = None
    invalid_share: float | None = None
    """By publisher: the invalid clicks as a part of the gross ones, from 0 to 1."""
    invalid_bound: float | None = None
    """The lower end of that share's 95% Wilson interval. It is low where clicks are few, so rank by it."""
    final: bool


class Counts(PageOfDays):
    counts: list[Count]
    empty_days: list[EmptyDays]
    final: bool
    """Whether nothing can change the numbers of the days asked for."""
    valid_only: list[date] | None = None
    """By hour: the days that release 1 stored, which have no gross or invalid clicks by hour."""
    total: int | None = None
    """With `sort` or `top`: the rows of all pages. `more` counts those to come, and `totals` sums all."""
    more: int | None = None
    totals: Figures | None = None
    detail_gone: list[date]
    """The final days that are left out, since the question needs their clicks and those were not kept."""
    notes: list[str]
    """What some of the days cannot give, and why."""


@ROUTES.get("/api/counts", "Clicks, money, impressions and conversions, by any fields", Counts)
async def counts(
    cluster: Cluster,
    *,
    day: DayFilter = (),
    month: Month = None,
    from_: FirstDay = None,
    to: LastDay = None,
    by: Annotated[
        tuple[str, ...],
        BeforeValidator(split_commas),
        about(f"What to sum by: any of {', '.join(COUNTED_BY)} and x_…. A comma list works too."),
    ] = (),
    top: Annotated[
        int | None, Field(ge=1, le=MAX_TOP, description="Only so many rows, those with most clicks first.")
    ] = None,
    brief: Annotated[bool, about("Give only the numbers of clicks, which is often far quicker.")] = False,
    sort: Sort = None,
    offset: Offset = 0,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
    **only: Unpack[ClickFilter],
) -> Answer:
    """A row is final when every day that it covers is, and that includes the days with no clicks.

    Money, advertisers and campaigns are as they were billed, before any adjustment. With `top` and no `sort`,
    all the rows come in one page.
    """
    for name in by:
        if name not in COUNTED_BY and not name.startswith("x_"):
            raise UserError(f"by: {not_one_of(name, 'a field to sum by', COUNTED_BY)}")
    check_paging(sort, offset, cursor)
    period, page = (day, *day_range(month, from_, to)), Page(limit, cursor)
    question = Question(columns_of(by), await checked(cluster, only), brief, period)
    order = order_by(sort, question.columns, question.figures, offset, limit) if sort else None
    if order or top:
        summing = Summing(cluster, question, await plan_days(cluster, question), in_order=False)
        rows, paging = await _sorted_rows(summing, order, top)
    else:
        summing, first_rows = await _resume_or_start(cluster, question, page.after)
        rows, paging = await _rows_by_key(summing, first_rows, limit)
    await require_unexpired(cluster, [row["day"] for row in summing.about["days"]])
    return {"counts": await _describe(summing, rows), **summing.about, **paging}


class _Paused(NamedTuple):
    """A listing between two pages."""

    summing: Summing
    last_key: str
    # The rows that were taken for the last page, and did not fit.
    unused: pl.DataFrame


# A cursor is a token of this dict and the last key of its page. With the paused listing, ten pages cost no
# more than one. Without it, as on another worker, the next page sums again from that key on.
_paused: dict[str, _Paused] = {}


async def _resume_or_start(
    cluster: Cluster, question: Question, position: str
) -> tuple[Summing, pl.DataFrame | None]:
    """The listing from a cursor's position on, and its first rows."""
    token, has_key, last_key = position.partition("\n")
    if position and (not has_key or last_key.count("\t") != len(question.columns) - 1):
        raise bad_cursor()
    paused = _paused.pop(token, None)
    if paused and (paused.summing.question, paused.last_key) == (question, last_key):
        # Its plans hold only while no day has come, closed or expired.
        day, from_, to = question.period
        if _finality(await days(cluster, day=day, from_=from_, to=to)) == _finality(paused.summing.about):
            paused.summing.cluster = cluster
            return paused.summing, paused.unused
    after = last_key if position else None
    summing = Summing(cluster, question, await plan_days(cluster, question), in_order=True, after=after)
    return summing, await summing.take()


def _finality(answer: Answer) -> dict[str, bool]:
    return {row["day"]: row["final"] for row in answer["days"]}


async def _rows_by_key(
    summing: Summing, rows: pl.DataFrame | None, room: int
) -> tuple[list[pl.DataFrame], Answer]:
    found = list[pl.DataFrame]()
    while rows is not None:
        found += [rows.head(room)] if room else []
        if len(rows) > room:
            last_key = found[-1][KEY][-1]
            token = _pause(_Paused(summing, last_key, rows.slice(room)))
            return found, {"next": cursor_after(f"{token}\n{last_key}")}
        room -= len(rows)
        rows = await summing.take()
    return found, {"next": None}


def _pause(listing: _Paused) -> str:
    _paused[token := secrets.token_hex(8)] = listing
    if len(_paused) > _MOST_PAUSED:
        del _paused[next(iter(_paused))]
    asyncio.get_running_loop().call_later(_PAUSE_S, _paused.pop, token, None)
    return token


async def _sorted_rows(
    summing: Summing, order: Order | None, top: int | None
) -> tuple[list[pl.DataFrame], Answer]:
    """With `top`, the order and the totals are of those rows alone."""
    question = summing.question
    kept = Order(sort="-gross", ties=question.columns, offset=0, limit=top) if top else order
    assert kept
    leaders, totals = list[pl.DataFrame](), _Totals(question.figures)

    def keep(rows: pl.DataFrame) -> None:
        totals.add(rows)
        leaders[:] = [leading_rows(concat([*leaders, leading_rows(rows, kept)]), kept)]

    while (rows := await summing.take()) is not None:
        await off_loop(keep, rows)
    if top and leaders:
        totals = _Totals(question.figures)
        totals.add(leaders[0])
        leaders = [await off_loop(leading_rows, leaders[0], order)] if order else leaders
    paging = {"total": totals.rows, "more": totals.rows - sum(map(len, leaders)), "totals": totals.describe()}
    return [rows.slice(order["offset"] if order else 0) for rows in leaders], paging | {"next": None}


class _Totals:
    """The figures of all the rows together. One that is unknown in any row is unknown in all."""

    def __init__(self, figures: list[str]) -> None:
        self.rows = 0
        self._figures = [name for name in figures if name not in SHARES]
        self._sums: dict[str, int | None] = dict.fromkeys(
            ("valid", "invalid", *MONEY, "impressions", "conversions"), 0
        )

    def add(self, rows: pl.DataFrame) -> None:
        self.rows += len(rows)
        for name, total in self._sums.items():
            self._sums[name] = (
                None if total is None or rows[name].has_nulls() else total + int(rows[name].sum())
            )

    def describe(self) -> Answer:
        sums = self._sums if self.rows else self._sums | {"impressions": None, "conversions": None}
        row = with_ratios(pl.DataFrame([sums], dict.fromkeys(sums, pl.Int128)))
        return _with_money(row.select(self._figures)).to_dicts()[0]


def _with_money(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(as_money_texts(pl.col(name)) for name in MONEY if name in rows)


async def _describe(summing: Summing, frames: list[pl.DataFrame]) -> list[Answer]:
    if not frames:
        return []
    rows, columns, figures = concat(frames), list(summing.question.columns), summing.question.figures
    if "hour" in columns:
        zone = summing.cluster.settings.zone
        rows = rows.with_columns(
            pl.col("hour").replace({h: name_minute(int(h), zone) for h in rows["hour"].unique()})
        )
    if "ad" in columns:
        covered = rows["day"].unique().to_list() if "day" in columns else [plan.day for plan in summing.plans]
        names = await names_of_ads(summing.cluster, rows["ad"].unique().to_list(), covered)
        rows = rows.with_columns(name=pl.Series(map(names.get, rows["ad"]), dtype=pl.String))
        columns.insert(columns.index("ad") + 1, "name")
    return await off_loop(lambda: _with_money(rows.select(*columns, *figures, "final")).to_dicts())
