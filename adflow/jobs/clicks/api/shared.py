"""What the subjects of the API share: filters, as parameters and as flags, and ways to read the shards."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, Protocol, TypedDict, TypeVar

from adflow.cli.listing import filter_option
from adflow.engine.days.dates import name_days
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import AnyOf, Day, Id, about
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.tables import PROVINCE_ADS
from adflow.jobs.clicks.top import areas_of

if TYPE_CHECKING:
    from adflow.runtime.worker import Worker

F = TypeVar("F", bound=Callable[..., Any])

# It is whole once `adflow.jobs.clicks.api` has been imported.
LOCAL_QUERIES: list[Callable[..., Any]] = []

FirstDay = Annotated[Day | None, about("The first day.")]
LastDay = Annotated[Day | None, about("The last day, which is included.")]

AreaFilter = Annotated[AnyOf[Id], about("Only these areas.")]
ProvinceFilter = Annotated[AnyOf[Id], about("Only these provinces.")]
AdFilter = Annotated[AnyOf[Id], about("Only these ads.")]
PublisherFilter = Annotated[AnyOf[Id], about("Only these publishers. A click with none has `unknown`.")]
ReasonFilter = Annotated[
    AnyOf[Id], about("Only the clicks that are invalid for these rules, or `blacklist`.")
]

area_option = filter_option("--area", "Only this area.")
province_option = filter_option("--province", "Only this province.")
ad_option = filter_option("--ad", "Only this ad.")
publisher_option = filter_option("--publisher", "Only this publisher.")
reason_option = filter_option("--reason", "Only the clicks that are invalid for this rule, or blacklist.")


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


def tally(gross: int, invalid: int) -> dict[str, int]:
    return {"gross": gross, "valid": gross - invalid, "invalid": invalid}


def open_days_of(view: View) -> list[str]:
    """The days whose per-user detail on this shard is whole, oldest first."""
    return [day for day, state in read_day_states(view, "screen").items() if state == "open"]


def detail_gone(days: Sequence[str], consequence: str) -> dict[str, Any]:
    """The keys by which an answer names the final or expired days that it could not look at."""
    note = f"The per-user detail of final days is gone, so {consequence}: {name_days(days)}."
    return {"detail_gone": days, "note": note if days else None}


def local_query(function: F) -> F:
    """Let a query run this function on the shards of any worker."""
    LOCAL_QUERIES.append(function)
    return function


class LiveCluster(Cluster, Protocol):
    """The shards as a running worker sees them. A query that changes something sends through that worker."""

    @property
    def worker(self) -> "Worker": ...
