"""Every route of the API: those that the jobs declare, and those that all jobs share."""

from datetime import date
from itertools import chain
from typing import Annotated, Any

from pydantic import Field

from adflow.engine.channel import CLOSE_THROUGH
from adflow.engine.days.dates import day_of
from adflow.engine.queries import builtin
from adflow.engine.queries.builtin import closed_through
from adflow.engine.queries.parameters import Answer, AnyOf, Day, about
from adflow.errors import UserError
from adflow.registry import declared
from adflow.web import access, status
from adflow.web.change_tokens import basis_of
from adflow.web.changes import OptionalReason, comes_true, origin
from adflow.web.cluster import WorkerCluster
from adflow.web.route import LOOKUPS, ConcurrencyLimit, Route, Routes, Shape

ROUTES = Routes(chain(*declared("routes", "ROUTES").values(), status.ROUTES, access.ROUTES))

# Closing days waits this long for them to be final, and then says which jobs are still closing.
_WAIT_S = 20
_CLOSINGS = ConcurrencyLimit("commands", running=8, waiting=0, scans=False)


class Reject(Shape):
    job: str
    stage: str
    time_ms: int
    reason: str
    detail: str
    topic: str
    """The topic, or the name of a resource file."""
    partition: int | None
    offset: int
    index: int | None = None
    """The line within a Kafka value that has several."""
    generation: int | None = None
    """Tells apart records at the same offset, after Kafka has replaced or shortened a partition."""
    timestamp_ms: int | None = None
    line: int | None = None
    value: str | None
    base64: bool = False
    truncated: bool = False
    replayed: bool


class RejectReason(Shape):
    job: str
    reason: str
    count: int


class Intake(Shape):
    job: str
    read: int
    rejected: int
    skipped: int
    """Records that are not this job's, such as those that its `where` setting leaves out."""
    replayed: int
    lost: int
    """Records that Kafka deleted before they were read."""
    truncated: int
    """Offsets that were counted, and that Kafka then lost from the end of a partition."""


class Rejects(Shape):
    rejects: list[Reject]
    reasons: list[RejectReason]
    intake: list[Intake]


class TableInfo(Shape):
    name: str
    job: str
    key: list[str]
    kept: str
    help: str


class Tables(Shape):
    tables: list[TableInfo]


class TableRow(Shape):
    shard: int
    key: dict[str, str]
    value: Any
    """The stored value. Its form may change between releases."""


class TableRows(Shape):
    table: str
    rows: list[TableRow]
    next: str | None = None


class TableSize(Shape):
    name: str
    rows: int
    bytes: int
    shards: dict[str, int]


class TableStats(Shape):
    stats: list[TableSize]


# The engine's queries, which also read a stopped worker's folder.
ROUTES += [
    Route(
        "GET",
        "/api/rejects",
        "The newest rejects, and their counts by reason",
        builtin.rejects,
        Rejects,
        limit=LOOKUPS,
    ),
    Route("GET", "/api/tables", "The stored tables", builtin.list_tables, Tables, limit=LOOKUPS),
    Route("GET", "/api/tables/{name}", "A table's rows in key order", builtin.table_scan, TableRows),
    Route("GET", "/api/tables/{name}/row", "One row of a table", builtin.table_get, TableRows, limit=LOOKUPS),
    Route("GET", "/api/tables/{name}/stats", "A table's exact size", builtin.table_stats, TableStats),
]


class ChangeTokens(Shape):
    tokens: list[str]


@ROUTES.post(
    "/api/change-tokens", "What some answers' change tokens are now", ChangeTokens, limit=LOOKUPS, role="read"
)
async def current_tokens(
    cluster: WorkerCluster,
    *,
    tokens: Annotated[list[str], Field(max_length=1000), about("The Change-Token headers of some answers.")],
) -> Answer:
    return {"tokens": [await cluster.token_of(basis_of(token)) for token in tokens]}


class JobClosing(Shape):
    job: str
    final: bool
    """False while the job still reads what was in Kafka, or closes its open days. A repeat is harmless."""


class Closed(Shape):
    through: date
    jobs: list[JobClosing]


@ROUTES.post(
    "/api/days/close",
    "Make every day through a given one final, for good",
    Closed,
    under="closed",
    limit=_CLOSINGS,
)
async def close_days(
    cluster: WorkerCluster,
    *,
    through: Annotated[Day, about("The last day to close. It must be over.")],
    job: Annotated[AnyOf[str], about("Only these jobs. By default, all that run.")] = (),
    reason: OptionalReason = None,
) -> Answer:
    running = cluster.settings.jobs
    if through >= (today := day_of(cluster.now_ms(), cluster.settings.zone)):
        raise UserError(f"through: {through} is not over; today is {today}")
    if not set(job) <= set(running):
        raise UserError(f"job: the jobs that run are {', '.join(running)}")
    jobs = [name for name in running if name in job or not job]
    asked = origin(cluster, reason)
    await cluster.worker.send(CLOSE_THROUGH, 0, [(name, asked) for name in jobs], through)
    final = dict.fromkeys(jobs, False)

    async def are_final() -> bool:
        for name in jobs:
            final[name] = await closed_through(cluster, name) >= through
        return all(final.values())

    await comes_true(are_final, _WAIT_S)
    return {"through": through, "jobs": [{"job": name, "final": final[name]} for name in jobs]}
