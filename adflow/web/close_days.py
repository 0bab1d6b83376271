"""The route that closes every day through a given one."""

import asyncio
from contextlib import suppress
from datetime import date
from time import monotonic
from typing import Annotated

from adflow.engine.channel import CLOSE_THROUGH
from adflow.engine.days.dates import day_of
from adflow.engine.queries.builtin import closed_through
from adflow.engine.queries.parameters import Answer, AnyOf, Day, about
from adflow.errors import UnavailableError, UserError
from adflow.web.changes import Reason, origin
from adflow.web.cluster import WorkerCluster
from adflow.web.limits import ConcurrencyLimit
from adflow.web.route import Route, Shape

# The answer waits this long for the days to be final, and then says which jobs are still closing.
_WAIT_S = 20
_POLL_S = 0.2


class JobClosing(Shape):
    job: str
    final: bool
    """False while the job still reads what was in Kafka, or closes its open days. A repeat is harmless."""


class Closed(Shape):
    through: date
    jobs: list[JobClosing]


async def close_days(
    cluster: WorkerCluster,
    *,
    through: Annotated[Day, about("The last day to close. It must be over.")],
    job: Annotated[AnyOf[str], about("Only these jobs. By default, all that run.")] = (),
    reason: Reason = None,
) -> Answer:
    running = cluster.settings.jobs
    if through >= (today := day_of(cluster.now_ms(), cluster.settings.zone)):
        raise UserError(f"through: {through} is not over; today is {today}")
    if not set(job) <= set(running):
        raise UserError(f"job: the jobs that run are {', '.join(running)}")
    jobs = [name for name in running if name in job or not job]
    asked = origin(cluster, reason)
    await cluster.worker.send(CLOSE_THROUGH, 0, [(name, asked) for name in jobs], through)
    final, deadline = dict.fromkeys(jobs, False), monotonic() + _WAIT_S
    while not all(final.values()) and monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
        # The command survives a rebalance, so the wait goes on through one.
        with suppress(UnavailableError):
            for name in jobs:
                final[name] = await closed_through(cluster, name) >= through
    return {"through": through, "jobs": [{"job": name, "final": final[name]} for name in jobs]}


ROUTE = Route(
    "POST",
    "/api/days/close",
    "Make every day through a given one final, for good",
    close_days,
    Closed,
    under="closed",
    limit=ConcurrencyLimit("commands", running=8, waiting=0, scans=False),
    writes=True,
)
