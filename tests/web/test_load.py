"""Requests that pile up and hang up. The web server is real, and its shards are the in-process driver's."""

import asyncio
import threading
from dataclasses import replace

import aiohttp
import orjson
import pytest
from aiohttp import web

from adflow.engine.access.tokens import WorkerKeys
from adflow.engine.state.shard import Shard
from adflow.errors import BusyError
from adflow.jobs.clicks.tables import TREND
from adflow.runtime.context import WorkerStatus
from adflow.web.route import ConcurrencyLimit
from adflow.web.server import install
from tests.jobs.clicks.world import World, clicks
from tests.support.waiting import TIMEOUT_S

# The concurrency limits belong to the first event loop that waits for them.
pytestmark = pytest.mark.asyncio(loop_scope="module")


# All the workers here share one key.
_KEYS = WorkerKeys()
_KEYS.member_hashes = [_KEYS.own_hash]


class EndlessTrend:
    """A store whose trend never ends, so a query over it stops only if it is cancelled."""

    def __init__(self, store, readers):
        self.get_many, self._store, self._readers = store.get_many, store, readers

    def last_write_ns(self, *part):
        return 0

    def scan(self, start, stop, limit):
        if not start.startswith(TREND.code.encode()) or self._readers.stopped:
            return self._store.scan(start, stop, limit)
        self._readers.threads.add(threading.current_thread())
        prefix, _, ad = start.rstrip(b"\0").rpartition(b"\t")
        first, no_clicks = int(ad or 0) + 1, orjson.dumps([0] * 60)
        return [(b"%s\t%012d" % (prefix, number), no_clicks) for number in range(first, first + limit)]


class Readers:
    def __init__(self):
        self.threads, self.stopped = set(), False


class DriverWorker:
    """What the web server needs of a worker. It holds every shard, or none if `owner` is another's URL."""

    def __init__(self, driver, readers, owner=None):
        self.settings, self.topology = driver.settings, driver.topology
        self._driver, self._readers, self._owner = driver, readers, owner
        self.keys, self.stands_by, self.notes = _KEYS, False, {}

    def owners(self):
        return dict.fromkeys(self._driver.shards, self._owner)

    def others(self):
        return [self._owner] if self._owner else []

    def view(self, shard):
        view = self._driver.view(shard)
        return replace(view, shard=Shard(shard, EndlessTrend(view.shard.store, self._readers)))

    def status(self):
        return vars(WorkerStatus()) | {"shards": [] if self._owner else [0, 1], "state_bytes": 0}

    def problem(self, probe):
        return None


async def serve(worker, runners):
    """Served as Faust serves it: aiohttp's own test server would cancel the handlers by itself."""
    app = web.Application()
    install(app, worker, "127.0.0.1")
    runners.append(runner := web.AppRunner(app))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=256).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}"


@pytest.mark.parametrize("shards_are", ["here", "on a peer"])
async def test_200_trend_requests_neither_delay_the_ledger_nor_outlive_their_callers(tmp_path, shards_are):
    world, readers, runners = World(tmp_path, partitions=2), Readers(), []
    world.feed(clicks(3))
    world.driver.settle()
    url = await serve(DriverWorker(world.driver, readers), runners)
    if shards_are == "on a peer":
        url = await serve(DriverWorker(world.driver, readers, owner=url), runners)
    try:
        connector = aiohttp.TCPConnector(limit=0)
        async with asyncio.timeout(TIMEOUT_S), aiohttp.ClientSession(url, connector=connector) as client:
            trends = [asyncio.ensure_future(client.get("/api/trend")) for _ in range(200)]
            # Two may run and 64 may wait.
            while sum(each.done() for each in trends) < 134 or not readers.threads:
                await asyncio.sleep(0.01)
            assert (await (await client.get("/api/ledger")).json())["ledger"]["valid"] == 3
            for path in ("/healthz", "/readyz", "/metrics", "/api/status", "/api/days"):
                assert (await client.get(path)).status == 200, path
            refused = [each.result() for each in trends if each.done()]
            assert [(each.status, each.headers["Retry-After"]) for each in refused] == [(429, "1")] * 134

            for each in trends:
                each.cancel()
            # This listing needs the thread that the trends had, so it is answered only if all have stopped.
            while (response := await client.get("/api/counts")).status == 429:
                await asyncio.sleep(0.01)
            assert [row["valid"] for row in (await response.json())["counts"]] == [3]
        assert len(readers.threads) == 1
    finally:
        readers.stopped = True
        for runner in reversed(runners):
            await runner.cleanup()


async def test_a_request_that_waits_too_long_is_refused_and_leaves_its_room():
    limit = ConcurrencyLimit("what-ifs", running=1, waiting=1, scans=True, wait_s=0.01)
    for _ in range(3):
        async with limit.slot():
            with pytest.raises(BusyError):
                async with limit.slot():
                    pytest.fail("two ran at once")
