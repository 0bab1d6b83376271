"""The days that have clicks: their totals, whether they are final, and when they close."""

from typing import Any

from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.calendar import day_deadlines
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, check_day
from adflow.engine.state.shard import View
from adflow.errors import UserError
from adflow.jobs.clicks.tables import DAY_TOTALS


def day_totals_part(view: View) -> dict[str, Any]:
    # An expired day is swept a page at a time, and what is left of it meanwhile is no answer.
    expired = [day for day, mark in read_day_states(view, "count").items() if mark == "expired"]
    return {"totals": dict(view.rows(DAY_TOTALS).scan()), "expired": expired}


async def days(
    cluster: Cluster, *, day: str | None = None, from_: str | None = None, to: str | None = None
) -> Answer:
    """Oldest first. `from` and `to` are inclusive."""
    first, last = _bounds(day, from_, to)
    parts = await cluster.gather(day_totals_part)
    deadlines = await day_deadlines(cluster, "clicks")
    expired = {name for part in parts for name in part["expired"]}
    rows = []
    for name, totals in sorted(row for part in parts for row in part["totals"].items()):
        if first <= name <= last and name not in expired:
            closes_ms, expires_ms = deadlines.get(name, (None, None))
            rows.append(
                {
                    "day": name,
                    **tally(totals["gross"], totals["invalid"]),
                    "final": totals["final"],
                    "closes_ms": closes_ms,
                    "expires_ms": expires_ms,
                }
            )
    return {"days": rows, "expired": sorted(name for name in expired if first <= name <= last)}


def tally(gross: int, invalid: int) -> dict[str, int]:
    return {"gross": gross, "valid": gross - invalid, "invalid": invalid}


def open_days_of(view: View) -> list[str]:
    """The days whose per-user detail on this shard is whole, oldest first."""
    return [day for day, mark in read_day_states(view, "screen").items() if mark == "open"]


def _bounds(day: str | None, from_: str | None, to: str | None) -> tuple[str, str]:
    if day:
        if from_ or to:
            raise UserError("day: give either day, or from and to")
        return check_day("day", day), check_day("day", day)
    first, last = check_day("from", from_ or "0001-01-01"), check_day("to", to or "9999-12-31")
    if first > last:
        raise UserError(f"from: {first} is after to, {last}")
    return first, last
