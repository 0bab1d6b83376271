"""Every route of the API: those that the jobs declare, and those that all jobs share."""

from itertools import chain
from typing import Annotated, Any

from pydantic import Field

from adflow.engine.queries import builtin
from adflow.engine.queries.builtin import rejects
from adflow.engine.queries.parameters import Answer, about
from adflow.registry import declared
from adflow.web import audit_routes, close_days, token_routes
from adflow.web.change_tokens import current_token
from adflow.web.cluster import WorkerCluster
from adflow.web.departures import DEPARTURES
from adflow.web.limits import LOOKUPS, ConcurrencyLimit
from adflow.web.route import Route, Shape
from adflow.web.status import Status, cluster_status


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


class Absence(Shape):
    url: str
    since_ms: int
    back_ms: int | None
    in_group: bool
    """Whether partitions or copies are still assigned to it."""


class App(Shape):
    jobs: list[str]
    absences: list[Absence]
    """Each other worker's last time of not answering, within 24 hours."""


class ChangeTokens(Shape):
    tokens: list[str]


async def describe_app(cluster: WorkerCluster) -> Answer:
    return {"jobs": cluster.settings.jobs, "absences": DEPARTURES.absences(cluster.worker.others())}


async def current_tokens(
    cluster: WorkerCluster,
    *,
    tokens: Annotated[list[str], Field(max_length=1000), about("The Change-Token headers of some answers.")],
) -> Answer:
    return {"tokens": [await current_token(cluster.worker, cluster.peers, token) for token in tokens]}


# These wait for no other worker, so they must not queue behind requests that do.
_HEARTBEATS = ConcurrencyLimit("requests", running=8, waiting=256, scans=False)

ROUTES = [
    *chain.from_iterable(declared("routes", "ROUTES").values()),
    Route(
        "GET",
        "/api/rejects",
        "The newest rejects, and their counts by reason",
        rejects,
        Rejects,
        limit=LOOKUPS,
    ),
    Route(
        "GET",
        "/api/status",
        "Each worker's lag, recovery and outputs",
        cluster_status,
        Status,
        under="status",
        limit=LOOKUPS,
        is_live=True,
    ),
    Route(
        "GET",
        "/api/app",
        "The jobs that run, and the workers that have not answered",
        describe_app,
        App,
        under="app",
        limit=_HEARTBEATS,
    ),
    Route(
        "POST",
        "/api/change-tokens",
        "What some answers' change tokens are now",
        current_tokens,
        ChangeTokens,
        limit=LOOKUPS,
        role="read",
    ),
    close_days.ROUTE,
    *audit_routes.ROUTES,
    *token_routes.ROUTES,
    Route("GET", "/api/tables", "The stored tables", builtin.list_tables, Tables, limit=LOOKUPS),
    Route("GET", "/api/tables/{name}", "A table's rows in key order", builtin.table_scan, TableRows),
    Route("GET", "/api/tables/{name}/row", "One row of a table", builtin.table_get, TableRows, limit=LOOKUPS),
    Route("GET", "/api/tables/{name}/stats", "A table's exact size", builtin.table_stats, TableStats),
]
