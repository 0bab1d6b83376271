"""The `Cluster` of running workers. A local query runs here for our shards, and over HTTP for the others."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import orjson

from adflow.engine.queries.cluster import LocalQuery, P, T
from adflow.engine.state.table import Table
from adflow.runtime.worker import Worker
from adflow.web.change_tokens import Reads
from adflow.web.local_queries import QueryCall, run_locally
from adflow.web.peers import LOCAL_QUERY_PATH, Peers
from adflow.web.roles import ANYONE, Caller

# How long another worker may take over one call. A scan may have to wait there for other scans.
_LOOKUP_TIMEOUT_S = 10
_SCAN_TIMEOUT_S = 30


class WorkerCluster:
    """One is made for each request, because it records how fresh the rows that it has read are."""

    def __init__(self, worker: Worker, peers: Peers, *, scans: bool, caller: Caller = ANYONE) -> None:
        self.worker = worker
        self.peers = peers
        self.caller = caller
        self.settings = worker.settings
        self.topology = worker.topology
        self.actor = caller.name
        self.reads = Reads()
        self._scans = scans
        # For each call to a worker: it had read all that was in Kafka at this time, or 0 if it never had.
        self._caught_up_ms: set[int] = set()

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def as_of(self) -> str | None:
        if oldest_ms := min(self._caught_up_ms, default=0):
            return datetime.fromtimestamp(oldest_ms // 1000, self.settings.zone).isoformat()
        return None

    def note_freshness(self, caught_up_ms: int | None) -> None:
        self._caught_up_ms.add(caught_up_ms or 0)

    async def gather(self, query: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return await self._run(range(self.settings.partitions), query.__name__, args, kwargs)

    async def ask(self, shard: int, query: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = (await self._run([shard], query.__name__, args, kwargs))[0]
        return result

    async def fetch(self, table: Table, shard: int, key: str, offset: int | None) -> bytes | None:
        return await self.worker.fetch(table, shard, key, offset)

    async def _run(
        self, shards: Sequence[int], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        owners = self.worker.owners()
        by_owner: defaultdict[str | None, list[int]] = defaultdict(list)
        for shard in shards:
            by_owner[owners[shard]].append(shard)
        calls = {
            url: QueryCall(app_id=self.settings.app_id, probe=name, shards=owned, args=args, kwargs=kwargs)
            for url, owned in by_owner.items()
        }
        tasks = [asyncio.create_task(self._run_on(url, call)) for url, call in calls.items()]
        try:
            parts = await asyncio.gather(*tasks)
        finally:
            # When one worker fails, nobody needs the work of the others.
            for task in tasks:
                task.cancel()
        results = {shard: result for part in parts for shard, result in part}
        return [results[shard] for shard in shards]

    async def _run_on(self, url: str | None, call: QueryCall) -> Iterable[tuple[int, Any]]:
        if url is None:
            # Through JSON, so that a local query takes and gives the same types wherever it runs.
            reply = _through_json(await run_locally(self.worker, _through_json(call), scans=self._scans))
        elif self._scans:
            reply = await self.peers.post(url, f"{LOCAL_QUERY_PATH}?scans", call, _SCAN_TIMEOUT_S)
        else:
            reply = await self.peers.post(url, LOCAL_QUERY_PATH, call, _LOOKUP_TIMEOUT_S)
        self.note_freshness(reply["caught_up_ms"])
        self.reads.add(call["shards"], reply["reads"])
        return zip(call["shards"], reply["results"], strict=True)


def _through_json(value: Any) -> Any:
    return orjson.loads(orjson.dumps(value))
