"""Runs local queries on this worker's shards, for its own requests and for the other workers'.

They run in two threads, one for scans and one for look-ups. A look-up therefore never waits for a scan, and
however many requests there are, the rounds and the heartbeat share the interpreter with only these two.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from threading import Event
from typing import Any, TypedDict, TypeVar, cast

import orjson
from aiohttp import web
from rocksdict import DbClosedError

from adflow.engine.state.shard import Shard, View
from adflow.engine.state.store import Store
from adflow.errors import UnavailableError, UserError
from adflow.runtime.worker import Worker
from adflow.web.change_tokens import ReadLog
from adflow.web.responses import json_response, read_body, unless_abandoned

T = TypeVar("T")

# A what-if hands the changes that it found on one shard to the others.
_MAX_CALL_BYTES = 64 << 20

_SCAN_THREAD = ThreadPoolExecutor(1, "adflow-scans")
_LOOKUP_THREAD = ThreadPoolExecutor(1, "adflow-lookups")


class QueryCall(TypedDict):
    """A local query for some shards. Workers of different releases exchange these keys, so keep them."""

    app_id: str
    # The name of the local query.
    probe: str
    shards: list[int]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


async def serve_local_query(worker: Worker, request: web.Request) -> web.Response:
    try:
        call = orjson.loads(await read_body(request, _MAX_CALL_BYTES))
    except orjson.JSONDecodeError:
        call = None
    if not isinstance(call, dict) or call.keys() != QueryCall.__required_keys__:
        raise UserError("body: not a call from another worker; this route is not part of the API")
    work = run_locally(worker, cast(QueryCall, call), scans="scans" in request.query)
    return json_response(await unless_abandoned(request, work))


async def run_locally(worker: Worker, call: QueryCall, *, scans: bool) -> dict[str, Any]:
    if call["app_id"] != worker.settings.app_id:
        raise UnavailableError(f"this port now belongs to the app {worker.settings.app_id}")
    if not (query := worker.topology.local_queries.get(call["probe"])):
        raise UnavailableError("it runs another version of adflow; finish the upgrade")
    # This is read before the rows, so they are at least this fresh.
    caught_up_ms = worker.status()["caught_up_ms"]
    reads = ReadLog()

    def read(view: View) -> Any:
        return query(reads.watch(view), *call["args"], **call["kwargs"])

    try:
        results = [await read_shard(worker, shard, read, scans) for shard in call["shards"]]
    except DbClosedError:
        raise UnavailableError("A partition moved to another worker while it was read; try again") from None
    return {"results": results, "caught_up_ms": caught_up_ms, "reads": reads.report()}


async def read_shard(worker: Worker, shard: int, read: Callable[[View], T], scans: bool) -> T:
    """Run `read` in a query thread. If the caller is cancelled, it stops before it reads more rows."""
    cancelled = Event()

    def run() -> T:
        view = worker.view(shard)
        return read(replace(view, shard=Shard(shard, _CancellableStore(view.shard.store, cancelled))))

    try:
        return await asyncio.wrap_future((_SCAN_THREAD if scans else _LOOKUP_THREAD).submit(run))
    finally:
        cancelled.set()


class _CancellableStore:
    """A thread cannot be stopped from outside, but every long query keeps coming back for more rows."""

    def __init__(self, store: Store, cancelled: Event) -> None:
        self._store = store
        self._cancelled = cancelled

    def get_many(self, keys: list[bytes]) -> Sequence[bytes | None]:
        return self._unless_cancelled().get_many(keys)

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        return self._unless_cancelled().scan(start, stop, limit)

    def write(self, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        raise TypeError("a local query only reads")

    def _unless_cancelled(self) -> Store:
        if self._cancelled.is_set():
            raise CancelledError
        return self._store
