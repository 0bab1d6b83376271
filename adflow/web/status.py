"""The state of every worker. It needs no shard, so it answers when nothing else can."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from typing import Any, Literal

from aiohttp import web

from adflow.engine.days.dates import DAY_MS
from adflow.engine.queries.builtin import rejects
from adflow.engine.queries.parameters import Answer
from adflow.errors import UnavailableError
from adflow.runtime.worker import Worker
from adflow.web.cluster import STATUS_PATH, Peers, WorkerCluster
from adflow.web.responses import json_response
from adflow.web.route import LOOKUPS, ConcurrencyLimit, Routes, Shape

ROUTES = Routes()

_LOOK_EVERY_S = 0.5
_SILENT_S = 2

_PEER_TIMEOUT_S = 3
_LOST_TIMEOUT_S = 1


# These wait for no other worker, so they must not queue behind requests that do.
_HEARTBEATS = ConcurrencyLimit("requests", running=8, waiting=256, scans=False)


class Departures:
    """The workers that have left or have not answered, so that a failure leaves a trace once it is mended.

    Each worker keeps its own lists in memory, of what it saw while it ran.
    """

    def __init__(self) -> None:
        self._present: set[str] = set()
        self._left_ms: dict[str, int] = {}
        self._answering: set[str] = set()
        self._absences: dict[str, dict[str, Any]] = {}

    def see(self, urls: Collection[str], now_ms: int) -> None:
        """Take in who holds partitions now."""
        left_ms = dict.fromkeys(self._present, now_ms) | self._left_ms
        self._left_ms = {url: ms for url, ms in left_ms.items() if url not in urls and now_ms - ms < DAY_MS}
        self._present = set(urls)

    def listed(self) -> list[dict[str, Any]]:
        """Those who left in the last 24 hours, the newest first."""
        return [{"url": url, "left_ms": ms} for url, ms in self._left_ms.items()]

    def absences(self, members: Collection[str]) -> list[dict[str, Any]]:
        """Each worker's last time of not answering, if that began in the last 24 hours."""
        return [
            {"url": url, **absence, "in_group": url in members}
            for url, absence in self._absences.items()
            if _now_ms() - absence["since_ms"] < DAY_MS
        ]

    async def _ping(self, peers: Peers, url: str) -> None:
        asked_ms = _now_ms()
        try:
            await peers.post(url, STATUS_PATH, {}, _SILENT_S)
        except UnavailableError:
            # A worker that is only joining may refuse too, so it must have answered before.
            if url in self._answering:
                self._answering.remove(url)
                self._absences[url] = {"since_ms": asked_ms, "back_ms": None}
            return
        if url in self._absences and url not in self._answering:
            self._absences[url]["back_ms"] = _now_ms()
        self._answering.add(url)

    async def watch(self, worker: Worker, peers: Peers, web_app: web.Application) -> AsyncIterator[None]:
        """For aiohttp's `cleanup_ctx`."""

        async def look() -> None:
            while True:
                with suppress(UnavailableError):
                    self.see(other_workers(worker), _now_ms())
                await asyncio.gather(*(self._ping(peers, url) for url in worker.others()))
                await asyncio.sleep(_LOOK_EVERY_S)

        task = asyncio.create_task(look())
        yield
        task.cancel()


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def other_workers(worker: Worker) -> list[str]:
    """The addresses of the others that hold a partition. Raises UnavailableError during a rebalance."""
    return sorted(set(filter(None, worker.owners().values())))


DEPARTURES = Departures()


class WorkerReport(Shape):
    """A worker that cannot be reached has only the first three keys."""

    url: str | None
    """Null for the worker that was asked."""
    phase: Literal["connecting", "rebalancing", "restoring", "running", "stopping", "unreachable"]
    problem: str | None
    failure: str | None = None
    restarts: int = 0
    to_restore: int = 0
    copies: dict[str, int] | None = None
    """By partition that it keeps a copy of, the offsets that the copy lacks."""
    lag: dict[str, int] | None = None
    paused: dict[str, str] | None = None
    warnings: dict[str, str] | None = None
    caught_up_ms: int | None = None
    last_commit_ms: int | None = None
    rounds: int = 0
    round_seconds: float = 0
    last_round_seconds: float = 0
    notes: dict[str, Any] | None = None
    shards: list[int] | None = None
    state_bytes: int = 0


class Departure(Shape):
    url: str
    left_ms: int


class Status(Shape):
    ready: bool
    problems: list[str]
    workers: list[WorkerReport]
    left: list[Departure]
    """The workers whose partitions moved away in the last 24 hours, while the one that was asked ran."""
    lost: dict[str, int] | None
    """By job, the records that Kafka deleted before they were read."""


async def serve_own_status(worker: Worker, request: web.Request) -> web.Response:
    return json_response(own_status(worker))


def own_status(worker: Worker) -> dict[str, Any]:
    return {**worker.status(), "problem": worker.problem("ready")}


@ROUTES.get(
    "/api/status",
    "Each worker's lag, recovery and outputs",
    Status,
    under="status",
    limit=LOOKUPS,
    is_live=True,
)
async def cluster_status(cluster: WorkerCluster) -> dict[str, Any]:
    """The worker that was asked comes first, with no `url`. Then those with a partition or a copy."""
    try:
        owners, problems = set(cluster.worker.owners().values()), []
        DEPARTURES.see(other_workers(cluster.worker), cluster.now_ms())
    except UnavailableError as error:
        owners, problems = set(), [str(error)]
    # The workers are asked last, so that one that has just stopped is not reported as it was before.
    lost = None if problems else await _lost_records(cluster)
    others = await asyncio.gather(*(_peer_status(cluster, url) for url in cluster.worker.others()))
    workers = [{"url": None, **own_status(cluster.worker)}, *others]
    # A worker that only keeps copies holds no answer back.
    needed = [worker for worker in workers if worker["url"] in {None, *owners}]
    for worker in needed:
        if worker.get("shards") != []:
            cluster.note_freshness(worker.get("caught_up_ms"))
    problems += [worker["problem"] for worker in needed if worker["problem"]]
    return {
        "ready": not problems,
        "problems": list(dict.fromkeys(problems)),
        "workers": workers,
        "left": DEPARTURES.listed(),
        "lost": None if problems else lost,
    }


async def _lost_records(cluster: WorkerCluster) -> dict[str, int] | None:
    """By job, the records that Kafka deleted before they were read. Only the shards know."""
    try:
        async with asyncio.timeout(_LOST_TIMEOUT_S):
            intake = (await rejects(cluster, limit=1))["intake"]
    except (UnavailableError, TimeoutError):
        return None
    return {row["job"]: row["lost"] for row in intake if row["lost"]}


async def _peer_status(cluster: WorkerCluster, url: str) -> dict[str, Any]:
    try:
        return {"url": url, **await cluster.peers.post(url, STATUS_PATH, {}, _PEER_TIMEOUT_S)}
    except UnavailableError as error:
        return {"url": url, "phase": "unreachable", "problem": str(error)}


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


@ROUTES.get(
    "/api/app",
    "The jobs that run, and the workers that have not answered",
    App,
    under="app",
    limit=_HEARTBEATS,
)
async def describe_app(cluster: WorkerCluster) -> Answer:
    return {"jobs": cluster.settings.jobs, "absences": DEPARTURES.absences(cluster.worker.others())}
