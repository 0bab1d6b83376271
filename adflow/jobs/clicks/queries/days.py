"""The days that have clicks: their totals, whether they are final, and when they close."""

from collections.abc import Collection, Iterator
from datetime import date, timedelta
from typing import Annotated, Any

from adflow.engine.days.dates import day_of, next_day
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.calendar import day_deadlines, expired_days
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Day, Days, about
from adflow.engine.state.shard import View
from adflow.errors import UnavailableError, UserError
from adflow.formats.times import EARLIEST_MS
from adflow.jobs.clicks.tables import DAY_TOTALS

FirstDay = Annotated[Day | None, about("The first day.")]
LastDay = Annotated[Day | None, about("The last day, which is included.")]


def day_totals_part(view: View) -> dict[str, Any]:
    # An expired day's rows are deleted a page at a time, so those that are left must not be shown.
    expired = [day for day, state in read_day_states(view, "count").items() if state == "expired"]
    return {"totals": dict(view.rows(DAY_TOTALS).scan()), "expired": expired}


async def days(cluster: Cluster, *, day: Days = (), from_: FirstDay = None, to: LastDay = None) -> Answer:
    """The oldest day comes first."""
    if day and (from_ or to):
        raise UserError("day: give either day, or from and to")
    if from_ and to and from_ > to:
        raise UserError(f"from: {from_} is after to, {to}")

    def is_wanted(name: str) -> bool:
        return name in day if day else (from_ or name) <= name <= (to or name)

    parts = await cluster.gather(day_totals_part)
    deadlines = await day_deadlines(cluster, "clicks")
    expired = {name for part in parts for name in part["expired"]}
    rows = []
    for name, totals in sorted(row for part in parts for row in part["totals"].items()):
        if is_wanted(name) and name not in expired:
            closes_ms, expires_ms = deadlines.get(name, (None, None))
            rows.append(
                {
                    "day": name,
                    **tally(totals["gross"], totals["invalid"]),
                    "final": totals["final"],
                    "closes_ms": closes_ms,
                    "expires_ms": expires_ms,
                    **({"rules_version": totals["rules"]} if "rules" in totals else {}),
                }
            )
    return {"days": rows, "expired": sorted(filter(is_wanted, expired))}


async def require_unexpired(cluster: Cluster, days_read: Collection[str]) -> None:
    """Call it after reading the days' rows. A day that expired meanwhile may have given only a part."""
    for day in await expired_days(cluster, "clicks"):
        if day in days_read:
            raise UnavailableError(f"The results of {day} expired while they were read; try again")


def tally(gross: int, invalid: int) -> dict[str, int]:
    return {"gross": gross, "valid": gross - invalid, "invalid": invalid}


def open_days_of(view: View) -> list[str]:
    """The days whose per-user detail on this shard is whole, oldest first."""
    return [day for day, state in read_day_states(view, "screen").items() if state == "open"]


def describe_range(
    cluster: Cluster, covered: Answer, closed_through: str, *, day: Days, from_: str | None, to: str | None
) -> Answer:
    """The days asked for that have no clicks, and whether the numbers of all the days asked for are final.

    `covered` is the answer of `days`. A day with no clicks takes a late one until an operator closes it.
    """
    known = sorted([row["day"] for row in covered["days"]] + covered["expired"])
    # adflow takes no click from before the earliest day.
    earliest, today = (day_of(ms, cluster.settings.zone) for ms in (EARLIEST_MS, cluster.now_ms()))
    spans = [(each, each) for each in day] or ([(from_ or earliest, to or today)] if from_ or to else [])
    empty = [
        {"first": start, "last": end, "final": end <= closed_through}
        for first, last in spans
        for gap in _gaps(max(first, earliest), last, known)
        for start, end in _split_after(closed_through, *gap)
    ]
    # With no last day the range takes in every new day, and with only expired days it has no numbers.
    may_be_final = bool(day or to) and bool(covered["days"] or not covered["expired"])
    return {
        "empty_days": empty,
        "final": may_be_final and all(row["final"] for row in covered["days"] + empty),
    }


def _gaps(first: str, last: str, known: list[str]) -> Iterator[tuple[str, str]]:
    """The first and last day of each run of days from `first` to `last` that are not known."""
    for day in known:
        if first <= day <= last:
            if first < day:
                yield first, (date.fromisoformat(day) - timedelta(days=1)).isoformat()
            first = next_day(day)
    if first <= last:
        yield first, last


def _split_after(day: str, first: str, last: str) -> list[tuple[str, str]]:
    return [(first, day), (next_day(day), last)] if first <= day < last else [(first, last)]
