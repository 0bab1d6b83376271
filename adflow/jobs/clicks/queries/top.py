"""The top ads of each day, by area or by province."""

from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, AnyOf, Cursor, Days, Id, Limit, about
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.errors import UserError
from adflow.jobs.clicks.areas import areas_of
from adflow.jobs.clicks.queries.days import days, require_unexpired
from adflow.jobs.clicks.queries.filters import (
    NO_FILTERS,
    AreaFilter,
    Filters,
    ProvinceFilter,
    wanted_provinces,
)
from adflow.jobs.clicks.tables import TOP_ADS


async def top_ads(
    cluster: Cluster,
    *,
    day: Days = (),
    area: AreaFilter = (),
    province: ProvinceFilter = (),
    ad: Annotated[AnyOf[Id], about("Only the rankings that hold one of these ads.")] = (),
    by: Annotated[
        Literal["area", "province"] | None, about("By default area, unless a province is named.")
    ] = None,
    limit: Limit = DEFAULT_LIMIT,
    cursor: Cursor = None,
) -> Answer:
    """The rankings are ordered by day, and then by their area or province."""
    page, only = Page(limit, cursor), Filters(areas=area, provinces=province, ads=ad)
    if province and by == "area":
        raise UserError("by: must be province when a province is named")
    level = by or ("province" if province else "area")
    covered = await days(cluster, day=day)
    final = {row["day"]: row["final"] for row in covered["days"]}
    parts = await cluster.gather(rankings_part, list(final), level, only, page.after, page.fetch)
    await require_unexpired(cluster, final)
    rows, next_ = page.cut(parts)
    return {"top": [row | {"final": final[row["day"]]} for _, row in rows], **covered, "next": next_}


def rankings_part(
    view: View, days: list[str], by: str, only: Filters, after: str, limit: int
) -> list[tuple[str, dict[str, Any]]]:
    return list(islice(read_rankings(view, days, by, only, after), limit))


def read_rankings(
    view: View, days: list[str], by: str, only: Filters = NO_FILTERS, after: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    """This shard's rankings beyond `after`, each with its key."""
    areas, table, wanted_ads = areas_of(view), view.rows(TOP_ADS), set(only["ads"])
    regions = (only["areas"] or None) if by == "area" else wanted_provinces(view, only)
    for day in days:
        keys = [join_key(day, by, region) for region in regions or ()]
        for key, ads in table.scan(day, by, after=after) if regions is None else table.load(keys).items():
            if key > after and any(ad in wanted_ads or not wanted_ads for ad, _ in ads):
                _, _, region = split_key(key)
                names = (
                    {"area": region} if by == "area" else {"area": areas.area_of(region), "province": region}
                )
                yield key, {"day": day, **names, "ads": name_ranking(ads)}


def name_ranking(ads: list[Any]) -> list[dict[str, Any]]:
    return [{"ad": ad, "clicks": clicks} for ad, clicks in ads]
