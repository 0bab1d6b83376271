"""Clicks, money, impressions and conversions, summed by any of a click's fields under any filter."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Annotated, Any, NamedTuple, Unpack

import click
from pydantic import BeforeValidator, Field

from adflow.cli.client import Client, connect
from adflow.cli.listing import Form, day_filter, form_options, print_footer, print_listing
from adflow.cli.rows import with_amounts
from adflow.engine.frames import concat
from adflow.engine.queries.builtin import closed_through
from adflow.engine.queries.cluster import Cluster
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
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Cursor, Days, Limit, about
from adflow.errors import UserError
from adflow.jobs.clicks.api import summing
from adflow.jobs.clicks.api.days import read_range, require_unexpired
from adflow.jobs.clicks.api.events import days_with, lack_publishers
from adflow.jobs.clicks.api.filters import (
    ClickFilter,
    checked,
    filter_options,
    filter_parameters,
    names_of_ads,
)
from adflow.jobs.clicks.api.scan import off_loop
from adflow.jobs.clicks.api.shared import FirstDay, LastDay, Month, day_range, month_or_range
from adflow.jobs.clicks.click import as_money_texts
from adflow.jobs.clicks.events import AD_IMPRESSIONS
from adflow.jobs.clicks.rules.conditions import not_one_of
from adflow.jobs.clicks.trend import name_minute
from adflow.lazy import pl

# An hour is within a day, and the name of a city is unique only within its province.
_IMPLIED = {"hour": "day", "city": "province"}

MAX_TOP = 100_000
# So many listings wait for their next page, each for so long.
_MOST_PAUSED, _PAUSE_S = 8, 120


def split_commas(texts: Iterable[str]) -> list[str]:
    return [name for text in texts for name in map(str.strip, text.split(",")) if name]


def columns_of(by: Sequence[str]) -> list[str]:
    """The columns that tell the rows of a listing apart."""
    for name in by:
        if name not in summing.COLUMNS and not name.startswith("x_"):
            raise UserError(f"by: {not_one_of(name, 'a field to sum by', summing.COLUMNS)}")
    wanted = {*by, *(_IMPLIED.get(name, name) for name in by)} or {"day", "ad", "province", "city"}
    return [name for name in summing.COLUMNS if name in wanted] + sorted(wanted.difference(summing.COLUMNS))


@filter_parameters()
async def counts(
    cluster: Cluster,
    *,
    day: Days = (),
    month: Month = None,
    from_: FirstDay = None,
    to: LastDay = None,
    by: Annotated[
        tuple[str, ...],
        BeforeValidator(split_commas),
        about(f"What to sum by: any of {', '.join(summing.COLUMNS)} and x_…. A comma list works too."),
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
    columns, (from_, to) = columns_of(by), day_range(month, from_, to)
    check_paging(sort, offset, cursor)
    covered, whole = await read_range(cluster, day, from_, to)
    question = summing.Question(
        cluster, columns, await checked(cluster, only), brief, covered["days"], whole["final"]
    )
    order = order_by(sort, columns, question.figures, offset, limit) if sort else None
    page = Page(limit, cursor)
    paused = _resume(question, page.after)
    limits = await summing.plan_days(question, covered["expired"], paused.question.plans if paused else [])
    if question.has_impressions:
        closed, known = await closed_through(cluster, "clicks"), {row["day"] for row in covered["days"]}
        seen = await days_with(cluster, AD_IMPRESSIONS, day, from_, to)
        for name in set(seen).difference(known, covered["expired"]):
            question.plans.append(summing.Plan(name, name <= closed))
    question.plans.sort(key=lambda plan: plan.day)
    if question.has_impressions and ("publisher" in columns or only.get("publisher")):
        question.lacks_publishers = await lack_publishers(cluster, [plan.day for plan in question.plans])
        if question.lacks_publishers:
            question.notes.append("No impressions can be given, since none of them has a publisher.")
    if covered["expired"] and not covered["days"] and question.plans:
        # The sums of expired days answer, and those are final.
        question.is_final = bool(day or to) and all(run["final"] for run in whole["empty_days"])
    if order or top:
        rows, paging = await _sorted_rows(question, order, top)
    else:
        rows, paging = await _rows_by_key(question, page, paused and paused.sums)
    await require_unexpired(cluster, [row["day"] for row in covered["days"]])
    limits |= {"final": question.is_final, "notes": question.notes}
    return {"counts": await _describe(question, rows), **covered, **whole, **limits, **paging}


class _Paused(NamedTuple):
    """A listing between two pages."""

    question: summing.Question
    last_key: str
    sums: summing.Sums


# By the token in a cursor. With these, ten pages cost no more than one. Without them, as on another worker,
# the next page sums again from its key on.
_paused: dict[str, _Paused] = {}


def _resume(question: summing.Question, position: str) -> _Paused | None:
    def asks(each: summing.Question) -> tuple[Any, ...]:
        return each.columns, each.only, each.is_brief, [row["day"] for row in each.days]

    token, _, after = position.partition("\n")
    paused = _paused.pop(token, None)
    return paused if paused and (asks(paused.question), paused.last_key) == (asks(question), after) else None


async def _rows_by_key(
    question: summing.Question, page: Page, paused: summing.Sums | None
) -> tuple[list[pl.DataFrame], Answer]:
    after = page.after.partition("\n")[2]
    if page.after and (not page.after.count("\n") or after.count("\t") != len(question.columns) - 1):
        raise bad_cursor()
    found, room = list[pl.DataFrame](), page.limit
    for span in question.spans(paused.first_day if paused else after):
        sums, paused = paused or await summing.sum_days(question, span, after), None
        while (rows := await off_loop(summing.take_groups, question, sums, True)) is not None:
            found += [rows.head(room)] if room else []
            if len(rows) > room:
                sums.unused, last = rows.slice(room), found[-1][KEY][-1]
                return found, {"next": cursor_after(f"{_pause(_Paused(question, last, sums))}\n{last}")}
            room -= len(rows)
    return found, {"next": None}


def _pause(listing: _Paused) -> str:
    _paused[token := secrets.token_hex(8)] = listing
    if len(_paused) > _MOST_PAUSED:
        del _paused[next(iter(_paused))]
    asyncio.get_running_loop().call_later(_PAUSE_S, _paused.pop, token, None)
    return token


async def _sorted_rows(
    question: summing.Question, order: Order | None, top: int | None
) -> tuple[list[pl.DataFrame], Answer]:
    kept = Order(sort="-gross", ties=question.columns, offset=0, limit=top) if top else order
    assert kept
    leaders, totals = list[pl.DataFrame](), _Totals(question.figures)

    def keep(rows: pl.DataFrame) -> None:
        totals.add(rows)
        leaders[:] = [leading_rows(concat([*leaders, leading_rows(rows, kept)]), kept)]

    for span in question.spans():
        sums = await summing.sum_days(question, span)
        while (rows := await off_loop(summing.take_groups, question, sums, False)) is not None:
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
        self._figures = [name for name in figures if name not in summing.SHARES]
        self._sums: dict[str, int | None] = dict.fromkeys(
            ("valid", "invalid", *summing.MONEY, "impressions", "conversions"), 0
        )

    def add(self, rows: pl.DataFrame) -> None:
        self.rows += len(rows)
        for name, total in self._sums.items():
            self._sums[name] = (
                None if total is None or rows[name].has_nulls() else total + int(rows[name].sum())
            )

    def describe(self) -> Answer:
        sums = self._sums if self.rows else self._sums | {"impressions": None, "conversions": None}
        row = summing.with_ratios(pl.DataFrame([sums], dict.fromkeys(sums, pl.Int128)))
        return _with_money(row.select(self._figures)).to_dicts()[0]


def _with_money(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(as_money_texts(pl.col(name)) for name in summing.MONEY if name in rows)


async def _describe(question: summing.Question, frames: list[pl.DataFrame]) -> list[Answer]:
    if not frames:
        return []
    rows, columns = concat(frames), list(question.columns)
    if "hour" in columns:
        zone = question.cluster.settings.zone
        rows = rows.with_columns(
            pl.col("hour").replace({h: name_minute(int(h), zone) for h in rows["hour"].unique()})
        )
    if "ad" in columns:
        days = rows["day"].unique().to_list() if "day" in columns else [plan.day for plan in question.plans]
        names = await names_of_ads(question.cluster, rows["ad"].unique().to_list(), days)
        rows = rows.with_columns(name=pl.Series(map(names.get, rows["ad"]), dtype=pl.String))
        columns.insert(columns.index("ad") + 1, "name")
    return await off_loop(lambda: _with_money(rows.select(*columns, *question.figures, "final")).to_dicts())


@click.command("counts")
@connect
@click.option(
    "--by",
    metavar="NAMES",
    multiple=True,
    help=f"Sum by a comma list of any of {', '.join(summing.COLUMNS)} and x_….",
)
@click.option("--top", metavar="N", type=click.IntRange(1, MAX_TOP), help="Only the N rows with most clicks.")
@day_filter
@month_or_range
@filter_options()
@click.option("--brief", is_flag=True, help="Only the numbers of clicks, which is often far quicker.")
@form_options
def counts_command(client: Client, form: Form, **query: Any) -> None:
    """Show clicks, money, impressions and conversions, summed by any fields.

    \b
    A month's clicks for each ad:
      adflow counts --month 2020-08 --by ad --csv
    Where do a publisher's clicks come from?
      adflow counts --month 2020-08 --publisher p7 --by subnet,agent --top 20
    """
    keys = columns_of(split_commas(query["by"]))
    pages = client.pages("/api/counts", **query)
    first = next(pages)
    further = ["name"] * ("ad" in keys) + ([] if query["brief"] else [*summing.MONEY, *summing.EVENTS])
    columns = [*keys, *summing.CLICKS, "final", *further]
    if form == "table":
        # A table leaves out what its first page cannot give at all.
        known = [name for name in further if any(row[name] is not None for row in first["counts"])]
        columns = list(
            dict.fromkeys([*keys, *{"name"}.intersection(known), *summing.CLICKS, *known, "final"])
        )
    pages = chain([first], pages)
    print_footer(
        form, print_listing(form, pages, "counts", columns, flatten=with_amounts, empty="No clicks.")
    )
