"""The `Cluster` of running workers: probes run here on our shards, and over HTTP on the others."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypedDict

import orjson
from rocksdict import DbClosedError

from adflow.engine.queries.cluster import LocalQuery, P, T
from adflow.errors import UnavailableError
from adflow.runtime.worker import Worker
from adflow.web.peers import PROBE_PATH, Peers


class Order(TypedDict):
    """What one worker asks of another, or of itself."""

    app_id: str
    probe: str
    shards: list[int]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class WorkerCluster:
    """Made for one request, as it notes how fresh all that it has read is."""

    def __init__(self, worker: Worker, peers: Peers) -> None:
        self.worker = worker
        self.peers = peers
        self.settings = worker.settings
        # How long another worker may take over one probe.
        self.timeout_s = 10.0
        # For each reading of a worker: it had read all that was in Kafka at this time, or 0 if it never had.
        self._caught_up_ms: set[int] = set()

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def as_of(self) -> str | None:
        if oldest_ms := min(self._caught_up_ms, default=0):
            return datetime.fromtimestamp(oldest_ms // 1000, self.settings.zone).isoformat()
        return None

    def note_freshness(self, caught_up_ms: int | None) -> None:
        self._caught_up_ms.add(caught_up_ms or 0)

    async def gather(self, probe: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return await self._run(range(self.settings.partitions), probe.__name__, args, kwargs)

    async def ask(self, shard: int, probe: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = (await self._run([shard], probe.__name__, args, kwargs))[0]
        return result

    async def _run(
        self, shards: Sequence[int], probe: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        owners = self.worker.owners()
        by_owner: defaultdict[str | None, list[int]] = defaultdict(list)
        for shard in shards:
            by_owner[owners[shard]].append(shard)
        orders = {
            url: Order(app_id=self.settings.app_id, probe=probe, shards=owned, args=args, kwargs=kwargs)
            for url, owned in by_owner.items()
        }
        parts = await asyncio.gather(*(self._run_on(url, order) for url, order in orders.items()))
        results = {shard: result for part in parts for shard, result in part}
        return [results[shard] for shard in shards]

    async def _run_on(self, url: str | None, order: Order) -> Iterable[tuple[int, Any]]:
        if url:
            answer = await self.peers.post(url, PROBE_PATH, order, self.timeout_s)
        else:
            # So that a probe is given, and gives, the same wherever it runs.
            answer = _through_json(await run_here(self.worker, _through_json(order)))
        self.note_freshness(answer["caught_up_ms"])
        return zip(order["shards"], answer["results"], strict=True)


async def run_here(worker: Worker, order: Order) -> dict[str, Any]:
    if order["app_id"] != worker.settings.app_id:
        raise UnavailableError(f"this port now belongs to the app {worker.settings.app_id}")
    if order["probe"] not in worker.topology.probes:
        raise UnavailableError("it runs another version of adflow; finish the upgrade")
    return await asyncio.to_thread(_probe_shards, worker, order)


def _probe_shards(worker: Worker, order: Order) -> dict[str, Any]:
    probe = worker.topology.probes[order["probe"]]
    try:
        # Taken first, so the rows are at least this fresh.
        caught_up_ms = worker.status()["caught_up_ms"]
        results = [probe(worker.view(shard), *order["args"], **order["kwargs"]) for shard in order["shards"]]
    except DbClosedError:
        raise UnavailableError("A partition moved to another worker while it was read; try again") from None
    return {"results": results, "caught_up_ms": caught_up_ms}


def _through_json(value: Any) -> Any:
    return orjson.loads(orjson.dumps(value))
