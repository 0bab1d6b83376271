"""The `Cluster` of running workers. A local query runs here for our shards, and over HTTP for the others.

Requests to other workers carry this one's key, and never a token.

Local queries run in two threads, one for scans and one for look-ups. So a look-up never waits for a scan, and
however many requests there are, the rounds and the heartbeat share the interpreter with only these two.
"""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from io import BytesIO
from threading import Event
from typing import Any, TypedDict, cast

import aiohttp
import orjson
from aiohttp import web
from rocksdict import DbClosedError

from adflow.engine.access.tokens import ANYONE, CALLER_HEADER, WORKER_KEY_HEADER, Caller
from adflow.engine.queries.cluster import LocalQuery, P, T
from adflow.engine.queries.paging import LEFT_OUT_HEADER
from adflow.engine.queries.parameters import Answer
from adflow.engine.state.shard import Shard, View
from adflow.engine.state.table import Table
from adflow.errors import UnavailableError, UserError
from adflow.runtime.worker import Worker
from adflow.web.change_tokens import Basis, Part, Reads, WatchedStore, last_write_part
from adflow.web.responses import json_response, read_body, unless_abandoned

LOCAL_QUERY_PATH = "/internal/probe"
STATUS_PATH = "/internal/status"
NOT_A_WORKER = "Only the workers of this app may use this route"

_CONNECT_TIMEOUT_S = 3
_PASSED_HEADERS = (
    "Cache-Control",
    "Change-Token",
    "Content-Disposition",
    "Content-Type",
    "Retry-After",
    LEFT_OUT_HEADER,
)

# How long another worker may take over one call. A scan may have to wait there for other scans.
_LOOKUP_TIMEOUT_S = 10
_SCAN_TIMEOUT_S = 30

# A what-if hands the changes that it found on one shard to the others.
_MAX_CALL_BYTES = 64 << 20

_SCAN_THREAD = ThreadPoolExecutor(1, "adflow-scans")
_LOOKUP_THREAD = ThreadPoolExecutor(1, "adflow-lookups")


class QueryCall(TypedDict):
    """A local query, by its name, for some shards."""

    app_id: str
    query: str
    shards: list[int]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Peers:
    def __init__(self, key: str) -> None:
        self._key = key
        self._session: aiohttp.ClientSession | None = None

    async def post(self, url: str, path: str, body: Any, timeout_s: float) -> Any:
        """The peer's answer. Raises UserError for its 400, and UnavailableError for any other failure."""
        try:
            async with await self._request("POST", url, path, orjson.dumps(body), timeout_s) as response:
                answer = await response.json(loads=orjson.loads)
        except TimeoutError:
            raise UnavailableError(f"The worker at {url} did not answer in time; try again") from None
        except (aiohttp.ClientError, ValueError):
            raise _unreachable(url) from None
        if response.status == 200:
            return answer
        if response.status == 400:
            raise UserError(answer["error"])
        if response.status == 403 and answer.get("error") == NOT_A_WORKER:
            raise UnavailableError(f"The worker at {url} is not yet in the same group as this one; try again")
        raise UnavailableError(f"The worker at {url} says: {answer.get('error', response.reason)}")

    async def pass_on(
        self, url: str, request: web.Request, body: bytes, caller: Caller
    ) -> web.StreamResponse:
        """Have another worker answer a caller that this one has let in."""
        try:
            answer = await self._request(request.method, url, request.rel_url.raw_path_qs, body, None, caller)
        except aiohttp.ClientError:
            raise _unreachable(url) from None
        async with answer:
            headers = {name: answer.headers[name] for name in _PASSED_HEADERS if name in answer.headers}
            response = web.StreamResponse(status=answer.status, headers=headers)
            try:
                await response.prepare(request)
                async for data in answer.content.iter_any():
                    await response.write(data)
            except (aiohttp.ClientError, ConnectionError):
                # An answer that was broken off must not reach the caller as a whole one.
                if request.transport:
                    request.transport.close()
        return response

    async def _request(
        self,
        method: str,
        url: str,
        path: str,
        body: bytes,
        timeout_s: float | None,
        caller: Caller | None = None,
    ) -> aiohttp.ClientResponse:
        # The session is made on first use, since it belongs to the web server's loop.
        self._session = self._session or aiohttp.ClientSession(headers={WORKER_KEY_HEADER: self._key})
        return await self._session.request(
            method,
            url.rstrip("/") + path,
            data=BytesIO(body),
            headers={CALLER_HEADER: json.dumps(caller)} if caller else None,
            timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=_CONNECT_TIMEOUT_S),
            allow_redirects=False,
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None


def _unreachable(url: str) -> UnavailableError:
    return UnavailableError(
        f"The worker at {url} cannot be reached; if it is down, its partitions will soon move"
    )


class WorkerCluster:
    """One is made for each request, because it records how fresh the rows that it has read are."""

    def __init__(self, worker: Worker, peers: Peers, *, scans: bool, caller: Caller = ANYONE) -> None:
        self.worker = worker
        self.peers = peers
        self.caller = caller
        self.settings = worker.settings
        self.topology = worker.topology
        self.actor = caller.name
        self._reads = Reads(worker)
        self._scans = scans
        # For each call to a worker: it had read all that was in Kafka at this time, or 0 if it never had.
        self._caught_up_ms: set[int] = set()

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def stamp(self, answer: Answer) -> Answer:
        """The answer with the keys that all have: its time zone, and how fresh the rows were that it read."""
        oldest_s = min(self._caught_up_ms, default=0) // 1000
        as_of = datetime.fromtimestamp(oldest_s, self.settings.zone).isoformat() if oldest_s else None
        return {**answer, "timezone": self.settings.timezone, "as_of": as_of}

    async def change_token(self, given: Mapping[str, Any], follows_clock: bool) -> str | None:
        """Of what has been read. None if that is no table, or a shard has just gone."""
        basis = self._reads.basis(given, follows_clock)
        with suppress(UnavailableError):
            return await self.token_of(basis) if basis.parts else None
        return None

    async def token_of(self, basis: Basis) -> str:
        # A token may be from before a repartition.
        basis = basis._replace(shards=[n for n in basis.shards if 0 <= n < self.settings.partitions])
        # A look-up of its own neither waits for a scan nor adds to what this request has read.
        asker = WorkerCluster(self.worker, self.peers, scans=False)
        written_ns = await asker._run(basis.shards, last_write_part.__name__, [basis.parts], {})
        return self._reads.token(basis, written_ns, self.settings.zone)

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
            url: QueryCall(app_id=self.settings.app_id, query=name, shards=owned, args=args, kwargs=kwargs)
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
            reply = through_json(await _run_locally(self.worker, through_json(call), scans=self._scans))
        elif self._scans:
            reply = await self.peers.post(url, f"{LOCAL_QUERY_PATH}?scans", call, _SCAN_TIMEOUT_S)
        else:
            reply = await self.peers.post(url, LOCAL_QUERY_PATH, call, _LOOKUP_TIMEOUT_S)
        self.note_freshness(reply["caught_up_ms"])
        self._reads.add(call["shards"], reply["parts"], reply["began_ns"])
        return zip(call["shards"], reply["results"], strict=True)


def through_json(value: Any) -> Any:
    return orjson.loads(orjson.dumps(value))


async def serve_local_query(worker: Worker, request: web.Request) -> web.Response:
    try:
        call = orjson.loads(await read_body(request, _MAX_CALL_BYTES))
    except orjson.JSONDecodeError:
        call = None
    if not isinstance(call, dict) or call.keys() != QueryCall.__required_keys__:
        raise UserError("body: not a call from another worker; this route is not part of the API")
    work = _run_locally(worker, cast(QueryCall, call), scans="scans" in request.query)
    return json_response(await unless_abandoned(request, work))


async def _run_locally(worker: Worker, call: QueryCall, *, scans: bool) -> dict[str, Any]:
    if call["app_id"] != worker.settings.app_id:
        raise UnavailableError(f"this port now belongs to the app {worker.settings.app_id}")
    is_own = call["query"] == last_write_part.__name__
    if not (query := last_write_part if is_own else worker.topology.local_queries.get(call["query"])):
        raise UnavailableError("it runs another version of adflow; finish the upgrade")
    # These are read before the rows, so the rows are at least this fresh.
    caught_up_ms, began_ns = worker.status()["caught_up_ms"], time.monotonic_ns()
    parts: set[Part] = set()

    def read(view: View) -> Any:
        return query(view, *call["args"], **call["kwargs"])

    try:
        results = [await read_shard(worker, shard, read, parts, scans=scans) for shard in call["shards"]]
    except DbClosedError:
        raise UnavailableError("A partition moved to another worker while it was read; try again") from None
    return {"results": results, "caught_up_ms": caught_up_ms, "began_ns": began_ns, "parts": list(parts)}


async def read_shard(
    worker: Worker, shard: int, read: Callable[[View], T], parts: set[Part], *, scans: bool
) -> T:
    """Run `read` in a query thread, and add to `parts` what it reads. It stops if the caller is cancelled."""
    cancelled = Event()

    def run() -> T:
        view = worker.view(shard)
        return read(replace(view, shard=Shard(shard, WatchedStore(view.shard.store, parts, cancelled))))

    try:
        return await asyncio.wrap_future((_SCAN_THREAD if scans else _LOOKUP_THREAD).submit(run))
    finally:
        cancelled.set()
