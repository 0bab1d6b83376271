"""Every route of the click job, for a worker's server; and the hourly check for suspects, which needs one."""

import asyncio
import logging
from collections.abc import Iterator
from functools import cache

from adflow.engine.queries.parameters import Answer
from adflow.errors import UserError
from adflow.jobs.clicks.api import closing
from adflow.jobs.clicks.api.days import days as days_with_clicks
from adflow.jobs.clicks.api.shared import ROUTES
from adflow.jobs.clicks.api.suspects import DEFAULT_DAYS, FINDINGS, SEARCHES, Summary, find_suspects
from adflow.runtime.worker import Worker
from adflow.web.changes import LiveCluster
from adflow.web.cluster import Peers, WorkerCluster
from adflow.web.route import LOOKUPS, Shape

# Importing `closing` adds its routes. It needs a Kafka client, which a report must not import.
__all__ = ["ROUTES", "closing", "hourly_check"]

log = logging.getLogger(__name__)

_CHECK_EVERY_MS, _RETRY_MS = 3_600_000, 60_000
# Nobody has asked for the hourly check, so it takes only as many of the newest days as cost little.
_CHECKED_DAY_CLICKS, _CHECKED_CLICKS = 2_000_000, 10_000_000


class HourlyCheck:
    """It runs only while its result is read, by a scrape or a page, and never makes the reader wait."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._task: asyncio.Task[None] | None = None
        # The pause doubles up to an hour, so that a new app soon shows what it has been fed.
        self._due_ms, self._pause_ms = 0, _RETRY_MS
        # The hashes of the suspects that any check has named.
        self._known: set[int] = set()
        self.latest: Answer = {"suspects": [], "checked_ms": None}
        # By finding: the suspects that no earlier check had named. The first check sets the starting point.
        self.new = dict.fromkeys((finding.name for finding in FINDINGS), 0)

    def start_if_due(self) -> None:
        cluster = WorkerCluster(self._worker, Peers(self._worker.keys.own), scans=True)
        # A worker that is behind has better things to do.
        has_caught_up = cluster.now_ms() - (self._worker.status()["caught_up_ms"] or 0) < _RETRY_MS
        if cluster.now_ms() >= self._due_ms and has_caught_up and (not self._task or self._task.done()):
            self._due_ms = cluster.now_ms() + _RETRY_MS
            self._task = asyncio.create_task(self._check(cluster))

    async def _check(self, cluster: WorkerCluster) -> None:
        try:
            async with SEARCHES.slot():
                days = list(_newest_that_fit((await days_with_clicks(cluster))["days"]))[::-1]
                found = (await find_suspects(cluster, days))["suspects"]
        except UserError as error:
            log.debug("The check for suspects will be tried again: %s", error)
            return
        finally:
            await cluster.peers.close()
        if days:
            self.note(found, cluster.now_ms())
            self._due_ms = cluster.now_ms() + self._pause_ms
            self._pause_ms = min(2 * self._pause_ms, _CHECK_EVERY_MS)

    def note(self, found: list[Answer], now_ms: int) -> None:
        """Keep the suspects that are not wholly credited.

        A user's or an address's value is left out, since `forget` cannot reach this memory.
        """
        kept = []
        for row in (row for row in found if row["credited"] < row["clicks"]):
            key = hash((row["finding"], row["value"]))
            self.new[row["finding"]] += key not in self._known and bool(self.latest["checked_ms"])
            self._known.add(key)
            value = row["value"] if row["field"] == "publisher" else None
            kept.append(
                {name: row[name] for name in ("finding", "field", "clicks", "amount")} | {"value": value}
            )
        self.latest = {"suspects": kept, "checked_ms": now_ms}


def _newest_that_fit(days: list[Answer]) -> Iterator[Answer]:
    clicks = 0
    for row in reversed(days[-DEFAULT_DAYS:]):
        if (clicks := clicks + row["valid"]) > _CHECKED_CLICKS or row["valid"] > _CHECKED_DAY_CLICKS:
            return
        yield row


hourly_check = cache(HourlyCheck)


class LatestSuspects(Shape):
    suspects: list[Summary]
    checked_ms: int | None
    """Null until a check has ended."""


@ROUTES.get(
    "/api/suspects/latest",
    "The suspects of the last background check that are not credited",
    LatestSuspects,
    limit=LOOKUPS,
)
async def latest_suspects(cluster: LiveCluster) -> Answer:
    """It answers at once, and starts another check if one is due."""
    check = hourly_check(cluster.worker)
    check.start_if_due()
    return check.latest
