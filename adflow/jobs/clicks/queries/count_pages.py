"""Pages of counts that read little more than their own rows: by city, or summed by day, ad or province."""

from collections.abc import Iterable, Iterator, Sequence
from heapq import merge
from itertools import chain, islice
from typing import Any

from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.queries.filters import Filters, provinces_on, wanted_provinces
from adflow.jobs.clicks.tables import COUNTS, PROVINCE_ADS

# The key of a row or of a group of rows, with its gross and invalid clicks.
Sum = tuple[str, int, int]

# Starting a scan costs about as much as reading this many rows.
_ROWS_PER_LOOKUP = 16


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
    """The day's rows of ad, province and [gross, invalid], in runs within which the groups never fall."""
    first_ad, first_province = resume_at.get("ad", ""), resume_at.get("province", "")
    if not by_ad:
        found = provinces_on(view, day, first_province) if provinces is None else provinces
        return [chain.from_iterable(_ads_in(view, day, p, ads, "") for p in found if p >= first_province)]
    if provinces is None:
        # Each province is one run, and costs a look-up for every page. Past a few, the cities cost less.
        most = limit // _ROWS_PER_LOOKUP
        provinces = list(islice(provinces_on(view, day), most + 1))
        if len(provinces) > most:
            return [_cities(view, day, ads, first_ad)]
    return (_ads_in(view, day, province, ads, first_ad) for province in provinces)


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
