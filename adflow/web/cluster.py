"""The `Cluster` of running workers: probes run here on our shards, and over HTTP on the others."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import orjson
from pydantic import BaseModel
from rocksdict import DbClosedError

from adflow.engine.cluster import P, Probe, T
from adflow.errors import UnavailableError
from adflow.runtime.node import Node
from adflow.web.peers import Peers

PROBE_PATH = "/internal/probe"


class ProbeOrder(BaseModel):
    """What one worker asks of another."""

    app_id: str
    probe: str
    shards: list[int]
    args: list[Any]
    kwargs: dict[str, Any]


class Workers:
    """Made for one request, as it notes how fresh all that it has read is."""

    def __init__(self, node: Node, peers: Peers) -> None:
        self.node = node
        self.peers = peers
        self.settings = node.settings
        # How long another worker may take over one probe.
        self.timeout_s = 10.0
        # The state of each worker that was read, by URL.
        self.freshness: dict[str | None, dict[str, Any]] = {}

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    async def gather(self, probe: Probe[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return await self._run(range(self.settings.partitions), probe.__name__, args, kwargs)

    async def ask(self, shard: int, probe: Probe[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = (await self._run([shard], probe.__name__, args, kwargs))[0]
        return result

    async def _run(
        self, shards: Sequence[int], probe: str, args: Iterable[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        owners = self.node.owners()
        by_owner: defaultdict[str | None, list[int]] = defaultdict(list)
        for shard in shards:
            if shard not in owners:
                raise UnavailableError(f"Partition {shard} has no worker yet; try again")
            by_owner[owners[shard]].append(shard)
        order = {"app_id": self.settings.app_id, "probe": probe, "args": args, "kwargs": kwargs}
        parts = await asyncio.gather(
            *(self._run_on(url, order | {"shards": owned}) for url, owned in by_owner.items())
        )
        results = {shard: result for part in parts for shard, result in part}
        return [results[shard] for shard in shards]

    async def _run_on(self, url: str | None, order: dict[str, Any]) -> Iterable[tuple[int, Any]]:
        if url:
            answer = await self.peers.post(url, PROBE_PATH, order, self.timeout_s)
        else:
            # Through JSON both ways, so that a probe sees and gives the same wherever it runs.
            local = ProbeOrder(**orjson.loads(orjson.dumps(order)))
            answer = orjson.loads(orjson.dumps(await run_here(self.node, local)))
        self.freshness[url] = answer["freshness"]
        return zip(order["shards"], answer["results"], strict=True)


async def run_here(node: Node, order: ProbeOrder) -> dict[str, Any]:
    if order.app_id != node.settings.app_id:
        raise UnavailableError(f"this port now belongs to the app {node.settings.app_id}")
    if order.probe not in node.topology.probes:
        raise UnavailableError("it runs another version of adflow; finish the upgrade")
    # Taken first, so the rows are at least this fresh.
    status = node.status()
    freshness = {"caught_up_ms": status.get("caught_up_ms")}
    return {"results": await asyncio.to_thread(_probe_shards, node, order), "freshness": freshness}


def _probe_shards(node: Node, order: ProbeOrder) -> list[Any]:
    probe = node.topology.probes[order.probe]
    try:
        return [probe(node.view(shard), *order.args, **order.kwargs) for shard in order.shards]
    except DbClosedError:
        raise UnavailableError("A partition moved to another worker while it was read; try again") from None
