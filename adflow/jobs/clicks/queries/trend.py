"""Valid clicks per ad in each minute of an hour."""

from datetime import datetime
from zoneinfo import ZoneInfo

from adflow.engine.days.dates import MINUTE_MS, day_of_minute, next_day, start_of
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import PAGE_ROWS, Page, bad_cursor
from adflow.engine.queries.parameters import Answer, check_day, check_number, optional_id
from adflow.engine.ranking import top
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.errors import UserError
from adflow.formats.rejects import quote
from adflow.formats.times import EARLIEST_MS, parse_time
from adflow.jobs.clicks.queries.days import days
from adflow.jobs.clicks.tables import TREND, hour_key
from adflow.jobs.clicks.trend import sliding_hour
from adflow.jobs.clicks.verdict import FIRST_DAY

_HOUR_MS = 60 * MINUTE_MS
# From 2000 to the start of 2100.
_MINUTES = range(EARLIEST_MS // MINUTE_MS, 4_102_444_800_000 // MINUTE_MS)


def trend_part(
    view: View, minute: int, ad: str | None, after: str, limit: int
) -> list[tuple[str, list[int]]]:
    # The key holds the minute, so that every page of a live trend is of the same hour.
    hour = sliding_hour(view, minute, [ad] if ad else None)
    rows = sorted((join_key(str(minute), ad), counts) for ad, counts in hour.items())
    return [row for row in rows if row[0] > after][:limit]


def busiest_part(view: View, minute: int, ad: str | None, size: int) -> dict[str, list[int]]:
    return _busiest(sliding_hour(view, minute, [ad] if ad else None), size)


def newest_minute_part(view: View, day: str, ad: str | None) -> int:
    """The day's last minute with a valid click on this shard, or 0."""
    table, zone = view.rows(TREND), view.settings.zone
    first, last = start_of(day, zone), start_of(next_day(day), zone) - 1
    for hour in reversed(range(first // _HOUR_MS, last // _HOUR_MS + 1)):
        prefix = (day, hour_key(hour))
        rows = table.load([join_key(*prefix, ad)]).items() if ad else table.scan(*prefix)
        clicked = [any(minute) for minute in zip(*(row for _, row in rows), strict=True)]
        if any(clicked):
            return hour * 60 + 59 - clicked[::-1].index(True)
    return 0


async def trend(
    cluster: Cluster,
    *,
    day: str | None = None,
    end: str | None = None,
    ad: str | None = None,
    busiest: int | str | None = None,
    limit: int | str = PAGE_ROWS,
    cursor: str | None = None,
) -> Answer:
    """The 60 minutes up to that of `end`, of the last valid click on `day`, or of now.

    `busiest` gives only that many ads, in rank order.
    """
    page, ad, zone = Page(limit, cursor), optional_id("ad", ad), cluster.settings.zone
    if day and end:
        raise UserError("day: give either day or end")
    if day and not page.after:
        minute = await _newest_minute(cluster, check_day("day", day), ad)
    else:
        minute = _last_minute(cluster, end, page.after)
    if busiest is None:
        rows, next_ = page.cut(await cluster.gather(trend_part, minute, ad, page.after, page.fetch))
        ads = {split_key(key)[1]: counts for key, counts in rows}
    else:
        size = check_number("busiest", busiest, 1, PAGE_ROWS)
        parts = await cluster.gather(busiest_part, minute, ad, size)
        ads, next_ = _busiest({ad: counts for part in parts for ad, counts in part.items()}, size), None
    covered = await days(cluster, from_=day_of_minute(minute - 59, zone), to=day_of_minute(minute, zone))
    return {"trend": describe_hour(minute, zone) | {"ads": ads}, **covered, "next": next_}


def describe_hour(last_minute: int, zone: ZoneInfo) -> Answer:
    start, end = name_minute(last_minute - 59, zone), name_minute(last_minute, zone)
    return {"start": start, "end": end, "end_ms": last_minute * MINUTE_MS}


def name_minute(minute: int, zone: ZoneInfo) -> str:
    return datetime.fromtimestamp(minute * 60, zone).isoformat()


def _busiest(hour: dict[str, list[int]], size: int) -> dict[str, list[int]]:
    return {ad: hour[ad] for ad, _ in top({ad: sum(counts) for ad, counts in hour.items()}, size)}


async def _newest_minute(cluster: Cluster, day: str, ad: str | None) -> int:
    if not FIRST_DAY <= day < "2100":
        raise UserError(f"day: {day} is not from 2000 to 2099")
    newest = max(await cluster.gather(newest_minute_part, day, ad))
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
