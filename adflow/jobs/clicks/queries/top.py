"""The top ads of each day, by area or by province."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import PAGE_ROWS, Page
from adflow.engine.queries.parameters import Answer, check_choice
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.queries.days import days
from adflow.jobs.clicks.queries.places import areas_of, narrowing, wanted_provinces
from adflow.jobs.clicks.tables import TOP_ADS


def top_ads_part(
    view: View, days: list[str], by: str, only: dict[str, str | None], after: str, limit: int
) -> list[tuple[str, dict[str, Any]]]:
    areas, table = areas_of(view), view.rows(TOP_ADS)
    if by == "area":
        places = [only["area"]] if only["area"] else None
    else:
        places = wanted_provinces(view, only["area"], only["province"])

    def rankings() -> Iterator[tuple[str, Any]]:
        for day in days:
            if places is None:
                yield from table.scan(day, by, after=after)
            else:
                yield from sorted(table.load([join_key(day, by, place) for place in places]).items())

    def describe(key: str, ads: list[Any]) -> dict[str, Any]:
        day, _, place = split_key(key)
        where = {"area": place} if by == "area" else {"area": areas.area_of(place), "province": place}
        return {"day": day, **where, "ads": name_ranking(ads)}

    found = (
        (key, describe(key, ads))
        for key, ads in rankings()
        if key > after and any(only["ad"] in (None, ad) for ad, _ in ads)
    )
    return list(islice(found, limit))


async def top_ads(
    cluster: Cluster,
    *,
    day: str | None = None,
    area: str | None = None,
    province: str | None = None,
    ad: str | None = None,
    by: str | None = None,
    limit: int | str = PAGE_ROWS,
    cursor: str | None = None,
) -> Answer:
    """By day, then place. `by` is area unless a province is named. `ad` keeps the places it ranks in."""
    page, only = Page(limit, cursor), narrowing(area, province, ad)
    kinds = ("province",) if province else ("area", "province")
    by = check_choice("by", by or kinds[0], kinds)
    covered = await days(cluster, day=day)
    final = {row["day"]: row["final"] for row in covered["days"]}
    rows, next_ = page.cut(await cluster.gather(top_ads_part, list(final), by, only, page.after, page.fetch))
    return {"top": [row | {"final": final[row["day"]]} for _, row in rows], **covered, "next": next_}


def name_ranking(ads: list[Any]) -> list[dict[str, Any]]:
    return [{"ad": ad, "clicks": clicks} for ad, clicks in ads]
