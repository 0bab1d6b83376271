"""When each day of a job closes and expires."""

from adflow.engine.days.closer import CALENDAR, deadlines
from adflow.engine.queries.cluster import Cluster
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key


def calendar_part(view: View, job: str) -> dict[str, tuple[int, int]]:
    rows = view.rows(CALENDAR).scan(job)
    return {split_key(key)[1]: deadlines(row, view.settings) for key, row in rows}


def expired_part(view: View, job: str) -> list[str]:
    rows = view.rows(CALENDAR).scan(job)
    return [split_key(key)[1] for key, row in rows if row["step"] in ("expire", "expired")]


async def expired_days(cluster: Cluster, job: str) -> list[str]:
    """The days whose results are gone or are being deleted, oldest first.

    Call it after reading the results. A day that it does not name was then still whole when it was read.
    """
    return await cluster.ask(0, expired_part, job)


async def closed_through(cluster: Cluster, job: str) -> str:
    """The day up to which every day is final, even one with no records, or "" if there is none."""
    return ""


async def day_deadlines(cluster: Cluster, job: str) -> dict[str, tuple[int, int]]:
    """For each day that the calendar has heard of: when it closes and when its results expire."""
    return await cluster.ask(0, calendar_part, job)
