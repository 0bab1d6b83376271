"""Narrowing an answer to an area, a province or an ad."""

from collections.abc import Iterator

from adflow.engine.queries.parameters import optional_id
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.areas import Areas
from adflow.jobs.clicks.tables import JUDGED_BY, PROVINCE_ADS


def narrowing(area: str | None, province: str | None, ad: str | None) -> dict[str, str | None]:
    asked = {"area": area, "province": province, "ad": ad}
    return {name: optional_id(name, text) for name, text in asked.items()}


def areas_of(view: View) -> Areas:
    """The map that the open days are ranked by."""
    return Areas(view.rows(JUDGED_BY).get("count", {}).get("areas", {}))


def wanted_provinces(view: View, area: str | None, province: str | None) -> list[str] | None:
    """None stands for all."""
    if area is None:
        return None if province is None else [province]
    return [member for member in areas_of(view).provinces_of(area) if province in (None, member)]


def provinces_on(view: View, day: str) -> Iterator[str]:
    """The provinces where this shard's ads were clicked, found by skipping from one to the next."""
    after = ""
    while row := next(view.rows(PROVINCE_ADS).scan(day, after=after), None):
        province = split_key(row[0])[1]
        yield province
        after = join_key(day, province) + "\n"
