"""Valid clicks per ad in each minute of an hour."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from heapq import nsmallest
from itertools import chain, compress, islice
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import Field

from adflow.engine.days.dates import MINUTE_MS, day_of_minute, next_day, start_of
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page, bad_cursor
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Cursor, Day, Limit, about
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.errors import UserError
from adflow.formats.rejects import quote
from adflow.formats.times import EARLIEST_MS, parse_time
from adflow.jobs.clicks.api.days import days
from adflow.jobs.clicks.api.filters import ad_ids
from adflow.jobs.clicks.api.shared import ROUTES, AdFilter, PageOfDays, local_query
from adflow.jobs.clicks.trend import Series, hour_rows, name_minute, read_series
from adflow.jobs.clicks.verdict import FIRST_DAY
from adflow.web.route import Shape

_HOUR_MS = 60 * MINUTE_MS
# From 2000 to the start of 2100.
_MINUTES = range(EARLIEST_MS // MINUTE_MS, 4_102_444_800_000 // MINUTE_MS)


class Hour(Shape):
    start: datetime
    end: datetime
    end_ms: int
    ads: dict[str, list[int]]
    """By ad, the valid clicks in each of the 60 minutes."""


class Trend(PageOfDays):
    trend: Hour


@ROUTES.get("/api/trend", "Valid clicks per ad in each minute of an hour", Trend, follows_clock=True)
async def trend(
    cluster: Cluster,
    *,
    day: Annotated[Day | None, about("The hour that ends at this day's last valid click.")] = None,
    end: Annotated[
        str | None, about("The hour's last minute, such as 2020-08-15T09:30. By default now.")
    ] = None,
    ad: AdFilter = (),
    busiest: Annotated[
        int | None, Field(ge=1, le=DEFAULT_LIMIT, description="Only so many ads: those with the most clicks.")
    ] = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Answer:
    page, zone = Page(limit, cursor), cluster.settings.zone
    if day and end:
        raise UserError("day: give either day or end")
    ad = await ad_ids(cluster, ad)
    if day and not page.after:
        minute = await _newest_minute(cluster, day, ad)
    else:
        minute = _last_minute(cluster, end, page.after)
    if busiest is None:
        last_ad = page.after.partition("\t")[2]
        parts = await cluster.gather(series_part, minute, ad, last_ad, page.fetch)
        # The cursor holds the minute, so that every page of a live trend is of the same hour.
        rows, next_ = page.cut(
            [(join_key(str(minute), name), name, counts) for name, counts in part] for part in parts
        )
        ads = {name: counts for _, name, counts in rows}
    else:
        parts = await cluster.gather(busiest_series_part, minute, ad, busiest)
        ads, next_ = dict(_busiest(chain.from_iterable(parts), busiest)), None
    covered = await days(cluster, from_=day_of_minute(minute - 59, zone), to=day_of_minute(minute, zone))
    return {"trend": describe_hour(minute, zone) | {"ads": ads}, **covered, "next": next_}


@local_query
def series_part(view: View, minute: int, ads: Sequence[str], after: str, limit: int) -> list[Series]:
    return list(islice(read_series(view, minute, ads, after), limit))


@local_query
def busiest_series_part(view: View, minute: int, ads: Sequence[str], size: int) -> list[Series]:
    return _busiest(read_series(view, minute, ads), size)


@local_query
def last_click_minute_part(view: View, day: str, ads: Sequence[str]) -> int:
    """The day's last minute with a valid click on this shard, or 0."""
    zone = view.settings.zone
    first_ms, last_ms = start_of(day, zone), start_of(next_day(day), zone) - 1
    for hour in reversed(range(first_ms // _HOUR_MS, last_ms // _HOUR_MS + 1)):
        rows = hour_rows(view, day, hour, ads, "")
        clicked = {minute for _, _, counts in rows for minute in compress(range(60), counts)}
        if clicked:
            return hour * 60 + max(clicked)
    return 0


def describe_hour(last_minute: int, zone: ZoneInfo) -> Answer:
    start, end = name_minute(last_minute - 59, zone), name_minute(last_minute, zone)
    return {"start": start, "end": end, "end_ms": last_minute * MINUTE_MS}


def _busiest(ads: Iterable[Series], size: int) -> list[Series]:
    ranked = nsmallest(size, ((-sum(counts), id_order(ad), ad, counts) for ad, counts in ads))
    return [(ad, counts) for _, _, ad, counts in ranked]


async def _newest_minute(cluster: Cluster, day: str, ads: Sequence[str]) -> int:
    if not FIRST_DAY <= day < "2100":
        raise UserError(f"day: {day} is not from 2000 to 2099")
    newest = max(await cluster.gather(last_click_minute_part, day, ads))
    return newest or start_of(next_day(day), cluster.settings.zone) // MINUTE_MS - 1


def _last_minute(cluster: Cluster, end: str | None, after: str) -> int:
    if after:
        text = split_key(after)[0]
        if not (text.isdecimal() and len(text) < 10 and int(text) in _MINUTES):
            raise bad_cursor()
        return int(text)
    if not end:
        return cluster.now_ms() // MINUTE_MS
    try:
        minute = parse_time(end, cluster.settings.zone) // MINUTE_MS
    except ValueError:
        minute = 0
    if minute not in _MINUTES:
        raise UserError(
            f"end: {quote(end)} is not a time from 2000 to 2099; write one such as 2020-08-15T09:30"
        )
    return minute
