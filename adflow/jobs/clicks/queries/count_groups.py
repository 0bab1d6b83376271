"""One shard's sums for any grouping of counts, in the order of their keys, and the local queries on them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import merge
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from adflow.engine.queries.parameters import Answer
from adflow.engine.queries.sorting import Order, leaders
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, join_key, split_key
from adflow.jobs.clicks.bills.pricing import REASONS
from adflow.jobs.clicks.hours import DAY_HOURS, INVALID_HOURS, hours_of
from adflow.jobs.clicks.queries.count_pages import Sum, city_rows
from adflow.jobs.clicks.queries.days import tally
from adflow.jobs.clicks.queries.filters import Filters, needs_reasons
from adflow.jobs.clicks.queries.trend import read_series
from adflow.jobs.clicks.tables import AD_DAYS, AD_PUBLISHERS, COUNTS, PUBLISHER_DAYS
from adflow.jobs.clicks.trend import lacks_hours

# In a group's key, the reason of the valid clicks.
_NO_REASON = " "


def groups_part(
    view: View, days: list[str], only: Filters, by: list[str], after: str, limit: int | None
) -> list[Sum]:
    """The first `limit` groups beyond `after`, or all of them."""
    return list(islice((row for row in _groups(view, days, only, by, after) if row[0] > after), limit))


def leading_groups_part(
    view: View, days: list[str], only: Filters, by: list[str], order: Order, valid_only: list[str]
) -> Answer:
    """For a grouping by ad, in which each group is whole on one shard."""
    return rank_groups(_groups(view, days, only, by, ""), by, order, valid_only)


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
            of_day = _reasons if needs_reasons(only, by) else _places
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
