"""Gross, valid and invalid clicks: down to the city, or summed by time, ad, publisher, reason or place.

`_sums` picks one of three local queries. `city_counts_part` and `group_sums_part` read little more than their
page, and `groups_part` can sum by any columns.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import merge
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Annotated, Any, Literal, NamedTuple, get_args

import click
from pydantic import BeforeValidator

from adflow.cli.client import Client, connect
from adflow.cli.listing import (
    Form,
    day_filter,
    form_options,
    from_option,
    print_footer,
    print_listing,
    to_option,
)
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page, bad_cursor
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Cursor, Days, Limit, about
from adflow.engine.queries.sorting import Offset, Order, Sort, check_paging, leaders, order_by, sorted_page
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, join_key, split_key
from adflow.errors import UserError
from adflow.jobs.clicks.api.days import read_range, require_unexpired
from adflow.jobs.clicks.api.shared import (
    AdFilter,
    AreaFilter,
    Filters,
    FirstDay,
    LastDay,
    ProvinceFilter,
    PublisherFilter,
    ReasonFilter,
    ad_option,
    area_option,
    local_query,
    province_option,
    publisher_option,
    reason_option,
    tally,
    wanted_provinces,
)
from adflow.jobs.clicks.bills import REASONS
from adflow.jobs.clicks.tables import (
    AD_DAYS,
    AD_PUBLISHERS,
    COUNTS,
    DAY_HOURS,
    INVALID_HOURS,
    PROVINCE_ADS,
    PUBLISHER_DAYS,
)
from adflow.jobs.clicks.trend import hours_of, lacks_hours, name_minute, read_series

# Unless it is sorted, a listing is in the order of these columns.
Column = Literal["day", "hour", "ad", "publisher", "reason", "province", "city"]
# An hour is within a day, and the name of a city is unique only within its province.
_IMPLIED = {"hour": "day", "city": "province"}

_TALLY = ("gross", "valid", "invalid", "final")

# The key of a row or of a group of rows, with its gross and invalid clicks.
Sum = tuple[str, int, int]

# Starting a scan costs about as much as reading this many rows.
_ROWS_PER_LOOKUP = 16

# In a group's key, the reason of the valid clicks.
_NO_REASON = " "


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


def _needs_reasons(only: Filters, by: Sequence[str]) -> bool:
    """Whether counts must come from the tables by publisher and reason, which know no place and no hour."""
    return bool(only.get("publishers") or only.get("reasons") or {"publisher", "reason"} & set(by))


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
    if _needs_reasons(only, columns) and (area or province or {"province", "hour"} & set(columns)):
        raise UserError("by: publishers and reasons are counted by day and ad, and not by hour or place")
    check_paging(sort, offset, cursor)
    covered, whole = await read_range(cluster, day, from_, to)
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
    elif limit and set(columns) <= {"day", "ad", "province"} and not _needs_reasons(only, columns):
        parts = await cluster.gather(group_sums_part, names, only, columns, after, limit)
    else:
        parts = await cluster.gather(groups_part, names, only, columns, after, limit)
    return add_up(chain(*parts))


@click.command("counts")
@connect
@day_filter
@from_option
@to_option
@area_option
@province_option
@ad_option
@publisher_option
@reason_option
@click.option(
    "--by",
    metavar="NAMES",
    multiple=True,
    help="Sum by day, hour, ad, publisher, reason, province or city, or a comma list.",
)
@form_options
def counts_command(client: Client, form: Form, **query: Any) -> None:
    """Show gross, valid and invalid clicks, by city or summed.

    \b
    A month's clicks for each ad:
      adflow counts --from 2020-08-01 --to 2020-08-31 --by ad --csv
    """
    columns = [*columns_of(split_commas(query["by"])), *_TALLY]
    pages = client.pages("/api/counts", **query)
    print_footer(form, print_listing(form, pages, "counts", columns, empty="No clicks."))


@local_query
def city_counts_part(view: View, days: list[str], only: Filters, after: str, limit: int) -> list[Sum]:
    """The first `limit` rows beyond `after`."""
    return list(islice(city_rows(view, days, only, after), limit))


def city_rows(view: View, days: list[str], only: Filters, after: str) -> Iterator[Sum]:
    table, provinces = view.rows(COUNTS), wanted_provinces(view, only)
    first_day, first_ad = split_key(after)[:2] if after else ("", "")

    def prefixes(day: str) -> Iterable[Sequence[str]]:
        if provinces is None:
            return [[ad] for ad in only["ads"]] or [[]]
        # The index by province spares a walk over the rows of all the other provinces.
        return merge(*(clicked_ads(day, province) for province in provinces))

    def clicked_ads(day: str, province: str) -> Iterator[tuple[str, str]]:
        rows = _ads_in(view, day, province, only["ads"], first_ad if day == first_day else "")
        return ((ad, province) for ad, _, _ in rows)

    return (
        (key, gross, invalid)
        for day in days
        if day >= first_day
        for prefix in prefixes(day)
        for key, (gross, invalid) in table.scan(day, *prefix, after=after)
    )


@local_query
def group_sums_part(
    view: View, days: list[str], only: Filters, by: list[str], after: str, limit: int
) -> list[Sum]:
    """The first `limit` groups beyond `after`. It holds two pages of sums, however many ads there are."""
    start = dict(zip(by, split_key(after), strict=False))
    wanted = wanted_provinces(view, only)
    sums: dict[str, list[int]] = {}
    # Once a page of groups is known, no group beyond its last one can be on the page.
    last = None
    for day in (day for day in days if day >= start.get("day", "")):
        resume_at = start if start.get("day", day) == day else {}
        parts = {"day": day}
        for run in _runs(view, day, wanted, only["ads"], "ad" in by, resume_at, limit):
            for parts["ad"], parts["province"], (gross, invalid) in run:
                group = "\t".join([parts[name] for name in by])
                if last is not None and group > last:
                    break
                if group > after:
                    total = sums.setdefault(group, [0, 0])
                    total[0] += gross
                    total[1] += invalid
                    if len(sums) > 2 * limit:
                        sums = dict(sorted(sums.items())[:limit])
                        last = max(sums)
        if "day" in by and len(sums) >= limit:
            break
    return [(group, gross, invalid) for group, (gross, invalid) in sorted(sums.items())[:limit]]


def _runs(
    view: View,
    day: str,
    provinces: list[str] | None,
    ads: Sequence[str],
    by_ad: bool,
    resume_at: dict[str, str],
    limit: int,
) -> Iterable[Iterable[tuple[str, str, Any]]]:
    """The day's rows of ad, province and [gross, invalid], in runs.

    Each run is sorted by group, so the caller can leave it once a page is full.
    """
    first_ad, first_province = resume_at.get("ad", ""), resume_at.get("province", "")
    if not by_ad:
        found = _provinces_on(view, day, first_province) if provinces is None else provinces
        return [chain.from_iterable(_ads_in(view, day, p, ads, "") for p in found if p >= first_province)]
    if provinces is None:
        # Each province is one run, and costs a look-up for every page. Past a few, the cities cost less.
        most = limit // _ROWS_PER_LOOKUP
        provinces = list(islice(_provinces_on(view, day), most + 1))
        if len(provinces) > most:
            return [_cities(view, day, ads, first_ad)]
    return (_ads_in(view, day, province, ads, first_ad) for province in provinces)


def _provinces_on(view: View, day: str, first: str = "") -> Iterator[str]:
    """The provinces from `first` on where this shard's ads were clicked. It skips over their ads' rows."""
    after = first and join_key(day, first)
    while row := next(view.rows(PROVINCE_ADS).scan(day, after=after), None):
        _, province, _ = split_key(row[0])
        yield province
        after = join_key(day, province) + "\n"


def _cities(view: View, day: str, ads: Sequence[str], first_ad: str) -> Iterator[tuple[str, str, Any]]:
    for prefix in [[ad] for ad in ads] or [[]]:
        for key, row in view.rows(COUNTS).scan(day, *prefix, after=join_key(day, first_ad)):
            _, ad, province, _ = split_key(key)
            yield ad, province, row


def _ads_in(
    view: View, day: str, province: str, ads: Sequence[str], first: str
) -> Iterator[tuple[str, str, Any]]:
    """A province's rows from the ad `first` on: those of `ads`, or with none those of every ad."""
    table, prefix = view.rows(PROVINCE_ADS), join_key(day, province, "")
    for key, row in table.load([prefix + ad for ad in ads or [first] if ad >= first]).items():
        yield key.removeprefix(prefix), province, row
    if not ads:
        for key, row in table.scan(day, province, after=prefix + first):
            yield key.removeprefix(prefix), province, row


@local_query
def groups_part(
    view: View, days: list[str], only: Filters, by: list[str], after: str, limit: int | None
) -> list[Sum]:
    """The first `limit` groups beyond `after`, or all of them."""
    return list(islice((row for row in _groups(view, days, only, by, after) if row[0] > after), limit))


@local_query
def leading_groups_part(
    view: View, days: list[str], only: Filters, by: list[str], order: Order, valid_only: list[str]
) -> Answer:
    """For a grouping by ad, in which each group is whole on one shard."""
    return rank_groups(_groups(view, days, only, by, ""), by, order, valid_only)


@local_query
def lacking_hours_part(view: View, days: list[str]) -> list[str]:
    return [day for day in days if lacks_hours(view, day)]


def rank_groups(groups: Iterable[Sum], by: list[str], order: Order, valid_only: list[str]) -> Answer:
    """The leading rows and their `total`, with the `gross` and `invalid` clicks of all the groups."""
    sums = {"gross": 0, "invalid": 0}

    def rows() -> Iterator[Answer]:
        for group in groups:
            sums["gross"] += group[1]
            sums["invalid"] += group[2]
            yield describe_group(group, by, valid_only)

    return {**leaders(rows(), order), **sums}


def describe_group(group: Sequence[Any], by: list[str], valid_only: list[str]) -> Answer:
    key, gross, invalid = group
    row: Answer = {**dict(zip(by, split_key(key), strict=True)), **tally(gross, invalid)}
    if "publisher" in row:
        row["invalid_share"] = round(invalid / gross, 6) if gross else 0
    if row.get("reason") == _NO_REASON:
        row["reason"] = None
    return row | {"gross": None, "invalid": None} if row.get("day") in valid_only else row


def add_up(rows: Iterable[Sequence[Any]]) -> list[Sum]:
    """The sum of each key, in order."""
    sums: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
    for key, gross, invalid in rows:
        total = sums[key]
        total[0] += gross
        total[1] += invalid
    return [(key, gross, invalid) for key, (gross, invalid) in sorted(sums.items()) if gross or invalid]


def _groups(view: View, days: list[str], only: Filters, by: list[str], after: str) -> Iterator[Sum]:
    """It starts at or a little before `after`. By ad, it holds the groups of one ad at a time."""
    start = dict(zip(by, split_key(after), strict=False))
    spans = [[day] for day in days if day >= start.get("day", "")] if "day" in by else [days]
    for span in filter(None, spans):
        resume_at = start if start.get("day", span[0]) == span[0] else {}
        if "hour" in by:
            yield from _hours(view, span[0], only["ads"], "ad" in by, resume_at)
        else:
            of_day = _reasons if _needs_reasons(only, by) else _places
            yield from _add_days([of_day(view, day, only, by, resume_at.get("ad", "")) for day in span], by)


def _add_days(days: list[Iterator[tuple[str, Sum]]], by: list[str]) -> Iterator[Sum]:
    """Each day gives its rows after their ads, in the ads' order."""
    if "ad" not in by:
        yield from add_up(row for day in days for _, row in day)
        return
    for _, rows in groupby(merge(*days, key=itemgetter(0)), itemgetter(0)):
        yield from add_up(row for _, row in rows)


def _places(view: View, day: str, only: Filters, by: list[str], first_ad: str) -> Iterator[tuple[str, Sum]]:
    positions = [COUNTS.key.index(name) for name in by]
    for key, gross, invalid in city_rows(view, [day], only, join_key(day, first_ad)):
        parts = split_key(key)
        yield parts[1], ("\t".join([parts[at] for at in positions]), gross, invalid)


def _reasons(view: View, day: str, only: Filters, by: list[str], first_ad: str) -> Iterator[tuple[str, Sum]]:
    publishers, reasons = only.get("publishers"), only.get("reasons")
    has_ads = "ad" in by or only["ads"]
    table = (AD_PUBLISHERS if has_ads else PUBLISHER_DAYS) if publishers or "publisher" in by else AD_DAYS
    for key, row in _from_ad_on(view, table, day, only["ads"], first_ad):
        parts = dict(zip(table.key, split_key(key), strict=True))
        if publishers and parts["publisher"] not in publishers:
            continue
        counted = {reason: sums[0] for reason, sums in row[REASONS].items()} if table is AD_DAYS else row
        for reason, clicks in counted.items():
            if not reasons or reason in reasons:
                parts["reason"] = reason or _NO_REASON
                yield (
                    parts.get("ad", ""),
                    (join_key(*map(parts.__getitem__, by)), clicks, clicks * bool(reason)),
                )


def _from_ad_on(
    view: View, table: Table, day: str, ads: Sequence[str], first: str
) -> Iterator[tuple[str, Any]]:
    """The day's rows of these ads, or with none of every ad. A key may end with its ad, or go on."""
    rows = view.rows(table)
    for ad in (ad for ad in ads or [first] if ad and ad >= first):
        yield from rows.load([join_key(day, ad)]).items()
        yield from rows.scan(day, ad)
    if not ads:
        yield from rows.scan(day, after=first and join_key(day, first) + "\n")


def _hours(view: View, day: str, ads: Sequence[str], by_ad: bool, resume_at: dict[str, str]) -> Iterator[Sum]:
    if not (by_ad or ads or lacks_hours(view, day)):
        yield from ((key, gross, invalid) for key, (gross, invalid) in view.rows(DAY_HOURS).scan(day))
        return
    for hour, minutes in hours_of(day, view.settings.zone).items():
        if hour >= resume_at.get("hour", ""):
            after_ad = resume_at.get("ad", "") if hour == resume_at.get("hour") else ""
            prefix = join_key(day, hour, "")
            rows = _ads_in_hour(view, prefix, minutes, ads, after_ad)
            yield from rows if by_ad else add_up((prefix[:-1], gross, invalid) for _, gross, invalid in rows)


def _ads_in_hour(view: View, prefix: str, minutes: range, ads: Sequence[str], after_ad: str) -> Iterator[Sum]:
    table = view.rows(INVALID_HOURS)
    stored: Iterable[tuple[str, int]] = (
        table.load([prefix + ad for ad in ads if ad > after_ad]).items()
        if ads
        else table.scan(prefix[:-1], after=prefix + after_ad)
    )
    series = read_series(view, minutes[-1], ads, after_ad)
    valid = ((prefix + ad, sum(counts[-len(minutes) :]), 0) for ad, counts in series)
    invalid = ((key, clicks, clicks) for key, clicks in stored)
    for _, rows in groupby(merge(valid, invalid), itemgetter(0)):
        yield from add_up(rows)
