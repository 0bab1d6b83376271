"""The routes of the audit and of forgetting a user."""

from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from time import monotonic
from typing import Annotated, Any
from uuid import uuid4

from adflow.engine.access.audit import Action
from adflow.engine.access.audit_query import audit
from adflow.engine.access.forget import (
    REQUESTS,
    Request,
    forget_progress_part,
    rejects_forgotten_part,
    remains_part,
)
from adflow.engine.queries.builtin import day_deadlines
from adflow.engine.queries.parameters import Answer, Id, about
from adflow.engine.state.table import shard_of
from adflow.settings import Settings
from adflow.web.changes import CHANGES, Reason, confirmed, origin, wait_for
from adflow.web.cluster import WorkerCluster
from adflow.web.route import Route, Shape

# An answer waits this long for the deleting to end, and then gives the figures so far.
_SETTLE_S = 20


class AuditEntry(Shape):
    time_ms: int
    actor: str | None
    """The name of the token. Null if none was needed, or the release stored none."""
    reason: str | None
    action: Action
    target: str
    """The user, the day, the version, the adjustment's number or the token's name."""
    detail: str
    taken_back: int | None
    """The clicks that it made invalid. Null if it moves no clicks, or the release did not count them."""
    restored: int | None
    clicks: int | None
    """The clicks whose verdict, price or net it changed."""
    amount: Decimal | None
    """The change in money that it made."""
    settled: bool
    """False while its work goes on."""


class Audit(Shape):
    audit: list[AuditEntry]
    next: str | None


class Remaining(Shape):
    what: str
    until: str


class Forgotten(Shape):
    user: str
    done: bool
    """False while the deleting goes on by itself."""
    deleted: dict[str, int]
    blanked: int
    """The clicks of final days that lost the user's fields."""
    remains: list[Remaining]


async def forget_user(
    cluster: WorkerCluster, *, user: Annotated[Id, about("The user's id.")], reason: Reason = None
) -> Answer:
    shard, deadline = shard_of(user, cluster.settings.partitions), monotonic() + _SETTLE_S
    request = Request(id=uuid4().hex, user=user, origin=origin(cluster, reason))

    async def outcome() -> Answer | None:
        progress = await cluster.ask(shard, forget_progress_part, request)
        if not progress:
            return None
        has_rejects = not all(
            await cluster.gather(rejects_forgotten_part, user, request["origin"]["time_ms"])
        )
        progress["done"] &= not has_rejects
        if not progress["done"] and monotonic() < deadline:
            return None
        remains = [await _describe(cluster, each) for each in await cluster.ask(shard, remains_part, user)]
        remains += [{"what": what, "until": until} for what, until in _copies(cluster.settings)]
        if has_rejects:
            until = "until a worker has rewritten that topic; its log says if it cannot"
            remains.append({"what": "The user's records in the rejects topic", "until": until})
        return {"user": user, **progress, "remains": remains}

    async with confirmed("The user may still be forgotten; a repeat is harmless"):
        await cluster.worker.send(REQUESTS, shard, [request])
        return await wait_for(outcome)


async def _describe(cluster: WorkerCluster, remnant: dict[str, Any]) -> dict[str, str]:
    if not remnant["open_days"]:
        return {"what": remnant["what"], "until": remnant["until"]}
    days = await day_deadlines(cluster, remnant["job"])
    closes_ms, last = max((days.get(day, (0, 0))[0], day) for day in remnant["open_days"])
    when = f", at {datetime.fromtimestamp(closes_ms // 1000, cluster.settings.zone):%Y-%m-%d %H:%M}"
    return {"what": remnant["what"], "until": f"until {last} closes{when if closes_ms else ''}"}


def _copies(settings: Settings) -> Iterator[tuple[str, str]]:
    """Where a user may be found that no job's tables tell of."""
    yield "The user's id in the audit", "for good"
    yield (
        f"The deleted rows in Kafka's {settings.app_id}-changelog and -results",
        "until compaction: about a day",
    )
    yield "The deleted rows in the workers' folders", "until RocksDB compacts its files"
    yield (
        "In the rejects topic, any record in which the user cannot be told; no replay takes the user in",
        f"for about {settings.history_days:g} days",
    )
    yield (
        "The user's records in the input topics",
        "for as long as those topics keep them",
    )
    yield "Backups that were taken earlier", "until you delete them"


ROUTES = [
    Route("GET", "/api/audit", "Who changed what, newest first", audit, Audit),
    Route(
        "POST",
        "/api/users/{user}/forget",
        "Delete a user's profile, sessions, evidence and rejects",
        forget_user,
        Forgotten,
        under="forgotten",
        limit=CHANGES,
        writes=True,
    ),
]
