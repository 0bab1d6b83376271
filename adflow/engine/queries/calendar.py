"""When each day of a job closes and expires."""

from adflow.engine.days.closer import CALENDAR, CLOSED_THROUGH, deadlines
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


def closed_through_part(view: View, job: str) -> str:
    commands = {split_key(key)[1]: row for key, row in view.rows(CLOSED_THROUGH).scan(job)}
    # A stage reports the days that it has opened before it confirms a command, so the calendar has them all.
    entries = view.rows(CALENDAR).scan(job) if commands else ()
    open_days = (
        split_key(key)[1] for key, row in entries if row["step"] not in ("final", "expire", "expired")
    )
    first_open = next(open_days, "9999")
    final = [day for day, row in commands.items() if not row["waiting"] and day < first_open]
    return max(final, default="")


async def closed_through(cluster: Cluster, job: str) -> str:
    """Every day through this one is final, with records or not; "" if there is no such day.

    Call it before reading the results. What is read afterwards for those days can no longer change.
    """
    return await cluster.ask(0, closed_through_part, job)


async def day_deadlines(cluster: Cluster, job: str) -> dict[str, tuple[int, int]]:
    """For each day that the calendar has heard of: when it closes and when its results expire."""
    return await cluster.ask(0, calendar_part, job)
