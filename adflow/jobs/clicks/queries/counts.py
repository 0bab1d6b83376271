"""Gross, valid and invalid clicks: down to the city, or summed by time, ad, publisher, reason or place."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import BeforeValidator

from adflow.engine.queries.calendar import closed_through
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page, bad_cursor
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Cursor, Days, Limit, about
from adflow.engine.queries.sorting import Offset, Order, Sort, order_by, sorted_page
from adflow.engine.state.table import split_key
from adflow.errors import UserError
from adflow.jobs.clicks.hours import name_minute
from adflow.jobs.clicks.queries.count_groups import (
    add_up,
    describe_group,
    groups_part,
    lacking_hours_part,
    leading_groups_part,
    rank_groups,
)
from adflow.jobs.clicks.queries.count_pages import city_counts_part, group_sums_part
from adflow.jobs.clicks.queries.days import FirstDay, LastDay, days, describe_range, require_unexpired, tally
from adflow.jobs.clicks.queries.filters import (
    AdFilter,
    AreaFilter,
    Filters,
    ProvinceFilter,
    PublisherFilter,
    ReasonFilter,
    needs_reasons,
)
from adflow.jobs.clicks.tables import COUNTS

# Unless it is sorted, a listing is in the order of these columns.
Column = Literal["day", "hour", "ad", "publisher", "reason", "province", "city"]
# An hour is within a day, and the name of a city is unique only within its province.
_IMPLIED = {"hour": "day", "city": "province"}


class _Question(NamedTuple):
    # The rows of `days`.
    days: list[Answer]
    only: Filters
    columns: list[str]
    # The days whose rows can give only their valid clicks.
    valid_only: list[str]

    @property
    def for_shards(self) -> tuple[list[str], Filters, list[str]]:
        return [row["day"] for row in self.days], self.only, self.columns


def split_commas(texts: Iterable[str]) -> list[str]:
    return [name.strip() for text in texts if text for name in text.split(",")]


def columns_of(by: Sequence[str]) -> list[str]:
    """The columns that tell the rows of a listing apart."""
    wanted = {*by, *(_IMPLIED.get(name, name) for name in by)}
    return [name for name in get_args(Column) if name in wanted] or list(COUNTS.key)


async def counts(
    cluster: Cluster,
    *,
    day: Days = (),
    area: AreaFilter = (),
    province: ProvinceFilter = (),
    ad: AdFilter = (),
    publisher: PublisherFilter = (),
    reason: ReasonFilter = (),
    from_: FirstDay = None,
    to: LastDay = None,
    by: Annotated[
        tuple[Column, ...], BeforeValidator(split_commas), about("What to sum by. A comma list works too.")
    ] = (),
    sort: Sort = None,
    offset: Offset = 0,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Answer:
    """A row is final when every day that it covers is, and that includes the days with no clicks."""
    columns = columns_of(by)
    if "hour" in columns and (area or province or "province" in columns):
        raise UserError(
            "by: hours are counted by ad and not by place, so leave out areas, provinces and cities"
        )
    only = Filters(areas=area, provinces=province, ads=ad, publishers=publisher, reasons=reason)
    if needs_reasons(only, columns) and (area or province or {"province", "hour"} & set(columns)):
        raise UserError("by: publishers and reasons are counted by day and ad, and not by hour or place")
    if cursor if sort else offset:
        raise UserError("offset: a listing with sort is paged by offset, and one without by cursor")
    # Finality is read before the numbers, so that a day cannot change and then close between the two.
    closed = await closed_through(cluster, "clicks")
    covered = await days(cluster, day=day, from_=from_, to=to)
    whole = describe_range(cluster, covered, closed, day=day, from_=from_, to=to)
    final = {row["day"]: row["final"] for row in covered["days"]}
    if "hour" in columns:
        whole["valid_only"] = sorted(set(chain(*await cluster.gather(lacking_hours_part, list(final)))))
    question = _Question(covered["days"], only, columns, whole.get("valid_only", []))
    if sort:
        numbers = ("gross", "valid", "invalid", *(["invalid_share"] if "publisher" in columns else []))
        order = order_by(sort, columns, numbers, offset, limit)
        rows, paging = await _sorted_rows(cluster, question, order)
    else:
        rows, paging = await _rows_by_key(cluster, question, Page(limit, cursor))
    await require_unexpired(cluster, final)
    for row in rows:
        row["final"] = final.get(row.get("day"), whole["final"])
        if "hour" in row:
            row["hour"] = name_minute(int(row["hour"]), cluster.settings.zone)
    return {"counts": rows, **covered, **whole, **paging}


async def _rows_by_key(cluster: Cluster, question: _Question, page: Page) -> tuple[list[Answer], Answer]:
    if page.after and len(split_key(page.after)) != len(question.columns):
        raise bad_cursor()
    rows, next_ = page.cut([await _sums(cluster, question, page.after, page.fetch)])
    return [describe_group(row, question.columns, question.valid_only) for row in rows], {"next": next_}


async def _sorted_rows(cluster: Cluster, question: _Question, order: Order) -> tuple[list[Answer], Answer]:
    parts: list[Any]
    if "ad" in question.columns:
        parts = await cluster.gather(leading_groups_part, *question.for_shards, order, question.valid_only)
    else:
        sums = await _sums(cluster, question, "", None)
        parts = [rank_groups(sums, question.columns, order, question.valid_only)]
    rows, paging = sorted_page(parts, order)
    totals: Answer = tally(sum(part["gross"] for part in parts), sum(part["invalid"] for part in parts))
    if question.valid_only:
        totals |= {"gross": None, "invalid": None}
    return rows, {**paging, "totals": totals, "next": None}


async def _sums(cluster: Cluster, question: _Question, after: str, limit: int | None) -> list[Any]:
    """At least the first `limit` groups beyond `after`, from the cheapest source that has them."""
    names, only, columns = question.for_shards
    if columns == ["day"] and not any(only.values()):
        return [(row["day"], row["gross"], row["invalid"]) for row in question.days if row["day"] > after]
    if limit and columns == list(COUNTS.key):
        parts = await cluster.gather(city_counts_part, names, only, after, limit)
    elif limit and set(columns) <= {"day", "ad", "province"} and not needs_reasons(only, columns):
        parts = await cluster.gather(group_sums_part, names, only, columns, after, limit)
    else:
        parts = await cluster.gather(groups_part, names, only, columns, after, limit)
    return add_up(chain(*parts))
