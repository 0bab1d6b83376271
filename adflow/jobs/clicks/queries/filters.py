"""Filters by area, province, ad, publisher and reason."""

from collections.abc import Iterator, Sequence
from typing import Annotated, NotRequired, TypedDict

from adflow.engine.queries.parameters import AnyOf, Id, about
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.areas import areas_of
from adflow.jobs.clicks.tables import PROVINCE_ADS

AreaFilter = Annotated[AnyOf[Id], about("Only these areas.")]
ProvinceFilter = Annotated[AnyOf[Id], about("Only these provinces.")]
AdFilter = Annotated[AnyOf[Id], about("Only these ads.")]
PublisherFilter = Annotated[AnyOf[Id], about("Only these publishers. A click with none has `unknown`.")]
ReasonFilter = Annotated[
    AnyOf[Id], about("Only the clicks that are invalid for these rules, or `blacklist`.")
]


class Filters(TypedDict):
    """A row must pass every one. Each is sorted, and an empty or absent one passes every row."""

    areas: Sequence[str]
    provinces: Sequence[str]
    ads: Sequence[str]
    publishers: NotRequired[Sequence[str]]
    reasons: NotRequired[Sequence[str]]


NO_FILTERS = Filters(areas=(), provinces=(), ads=())


def needs_reasons(only: Filters, by: Sequence[str]) -> bool:
    """Whether counts must come from the tables by publisher and reason, which know no place and no hour."""
    return bool(only.get("publishers") or only.get("reasons") or {"publisher", "reason"} & set(by))


def wanted_provinces(view: View, only: Filters) -> list[str] | None:
    """The provinces that pass the filters, sorted, or None if all do."""
    if not only["areas"]:
        return list(only["provinces"]) or None
    areas = areas_of(view)
    members = {province for area in only["areas"] for province in areas.provinces_of(area)}
    return sorted(members.intersection(only["provinces"] or members))


def provinces_on(view: View, day: str, first: str = "") -> Iterator[str]:
    """The provinces from `first` on where this shard's ads were clicked. It skips over their ads' rows."""
    after = first and join_key(day, first)
    while row := next(view.rows(PROVINCE_ADS).scan(day, after=after), None):
        _, province, _ = split_key(row[0])
        yield province
        after = join_key(day, province) + "\n"
