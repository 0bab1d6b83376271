"""Gross, valid and invalid clicks: down to the city, or summed by day, ad or province."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from adflow.engine.days.dates import day_of
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import PAGE_ROWS, Page, bad_cursor
from adflow.engine.queries.parameters import Answer, check_choice, check_day
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.queries.days import days, tally
from adflow.jobs.clicks.queries.places import narrowing, provinces_on, wanted_provinces
from adflow.jobs.clicks.tables import COUNTS, PROVINCE_ADS

# In the order that they sort a listing.
_GROUPS = ("day", "ad", "province")


async def counts(
    cluster: Cluster,
    *,
    day: str | None = None,
    area: str | None = None,
    province: str | None = None,
    ad: str | None = None,
    from_: str | None = None,
    to: str | None = None,
    by: str | None = None,
    limit: int | str = PAGE_ROWS,
    cursor: str | None = None,
) -> Answer:
    """`by` is a comma list of what to keep apart. A row is final when every day that it covers is."""
    page, only = Page(limit, cursor), narrowing(area, province, ad)
    asked = {check_choice("by", name.strip(), _GROUPS) for name in by.split(",")} if by else set()
    columns = [name for name in _GROUPS if name in asked] or list(COUNTS.key)
    if page.after and len(split_key(page.after)) != len(columns):
        raise bad_cursor()
    covered = await days(cluster, day=day, from_=from_, to=to)
    final = {row["day"]: row["final"] for row in covered["days"]}
    parts: Sequence[Iterable[Any]]
    if not asked:
        parts = await cluster.gather(counts_part, list(final), only, page.after, page.fetch)
    elif columns == ["day"] and not any(only.values()):
        parts = [[(d["day"], d["gross"], d["invalid"]) for d in covered["days"] if d["day"] > page.after]]
    else:
        parts = [_add(await cluster.gather(sums_part, list(final), only, columns, page.after, page.fetch))]
    rows, next_ = page.cut(parts)
    # A day that has not ended may have no click yet.
    ended = not to or check_day("to", to) < day_of(cluster.now_ms(), cluster.settings.zone)
    all_final = ended and bool(final) and all(final.values())
    listed = []
    for key, gross, invalid in rows:
        where = dict(zip(columns, split_key(key), strict=True))
        listed.append({**where, **tally(gross, invalid), "final": final.get(where.get("day"), all_final)})
    return {"counts": listed, **covered, "final": all_final, "next": next_}


def counts_part(
    view: View, days: list[str], only: dict[str, str | None], after: str, limit: int
) -> list[tuple[str, int, int]]:
    provinces = wanted_provinces(view, only["area"], only["province"])

    def rows() -> Iterator[tuple[str, Any]]:
        table = view.rows(COUNTS)
        for day in days:
            if provinces is None:
                yield from table.scan(day, *filter(None, [only["ad"]]), after=after)
            elif day >= split_key(after)[0]:
                for ad, province in _first_pairs(view, day, provinces, only["ad"], after, limit):
                    yield from table.scan(day, ad, province, after=after)

    return [(key, gross, invalid) for key, (gross, invalid) in islice(rows(), limit)]


def sums_part(
    view: View, days: list[str], only: dict[str, str | None], by: list[str], after: str, limit: int
) -> list[tuple[str, int, int]]:
    """The first `limit` groups beyond `after`. It holds a few pages of sums, however many ads there are."""
    provinces = wanted_provinces(view, only["area"], only["province"])
    start = dict(zip(by, split_key(after), strict=False))
    sums: dict[str, list[int]] = {}
    last = None
    for day in (day for day in days if day >= start.get("day", "")):
        first_ad = start.get("ad", "") if start.get("day", day) == day else ""
        for province in provinces_on(view, day) if provinces is None else provinces:
            where = {"day": day, "province": province}
            for where["ad"], (gross, invalid) in _ads(view, day, province, only["ad"], first_ad):
                group = "\t".join([where[name] for name in by])
                if last is not None and group > last:
                    break  # groups only rise within a province's ads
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


def _ads(view: View, day: str, province: str, ad: str | None, first_ad: str) -> Iterator[tuple[str, Any]]:
    """A province's rows by ad: that of `ad`, or all from `first_ad` on."""
    table, prefix = view.rows(PROVINCE_ADS), join_key(day, province, "")
    for key, row in table.load([prefix + (ad or first_ad)]).items():
        yield key.removeprefix(prefix), row
    if ad is None:
        for key, row in table.scan(day, province, after=prefix + first_ad):
            yield key.removeprefix(prefix), row


def _first_pairs(
    view: View, day: str, provinces: list[str], ad: str | None, after: str, limit: int
) -> list[tuple[str, str]]:
    """Enough of the day's (ad, province) pairs to fill a page, which spares a walk over other provinces."""
    first_ad = split_key(after)[1] if after.startswith(day) else ""
    return sorted(
        (found, province)
        for province in provinces
        for found, _ in islice(_ads(view, day, province, ad, first_ad), limit + 1)
    )


def _add(parts: Iterable[Iterable[tuple[str, int, int]]]) -> list[tuple[str, int, int]]:
    sums: dict[str, tuple[str, int, int]] = {}
    for group, gross, invalid in (row for part in parts for row in part):
        _, old_gross, old_invalid = sums.get(group, (group, 0, 0))
        sums[group] = (group, old_gross + gross, old_invalid + invalid)
    return list(sums.values())
