"""A token for each answer, which changes when the answer may have.

No query declares anything. Its local queries' reads are recorded by table and day, and the token names those
parts, with a digest of when each shard last wrote to them. Checking a token therefore reads no row.
"""

import asyncio
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any, NamedTuple, cast

import orjson
from aiohttp import web
from pydantic import TypeAdapter

from adflow.engine.days.dates import day_of
from adflow.engine.intake import REPLAYED
from adflow.engine.rejects import INTAKE, RECENT_REJECTS
from adflow.engine.state.shard import Shard, View
from adflow.engine.state.store import Store
from adflow.engine.state.table import DECLARED
from adflow.errors import UnavailableError, UserError
from adflow.runtime.worker import Worker
from adflow.runtime.write_times import TimedStore, date_length
from adflow.web.peers import Peers
from adflow.web.responses import json_response, read_body

HEADER = "Change-Token"
WRITES_PATH = "/internal/writes"

_PEER_TIMEOUT_S = 3
_MAX_CALL_BYTES = 1 << 20
# It sorts after every day.
_END = "~"

# A table's code, and the days that were read of it: start <= day < stop.
Part = tuple[str, str, str]
_ALL_INTAKE = (INTAKE.code, "", _END)


class Basis(NamedTuple):
    """What an answer rests on."""

    parts: list[Part]
    shards: list[int]
    follows_clock: bool


class ReadLog:
    """What one call of a local query reads, on the worker that runs it."""

    def __init__(self) -> None:
        self._began_ns = time.monotonic_ns()
        self._parts: set[Part] = set()

    def watch(self, view: View) -> View:
        return replace(view, shard=Shard(view.shard.index, _WatchedStore(view.shard.store, self._parts)))

    def report(self) -> dict[str, Any]:
        return {"began_ns": self._began_ns, "parts": list(self._parts)}


class _WatchedStore:
    def __init__(self, store: Store, parts: set[Part]) -> None:
        self._store = store
        self._parts = parts

    def get_many(self, keys: list[bytes]) -> Sequence[bytes | None]:
        if keys:
            self._note(min(keys), max(keys) + _END.encode())
        return self._store.get_many(keys)

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        self._note(start, stop)
        return self._store.scan(start, stop, limit)

    def write(self, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        self._store.write(keys, values)

    def _note(self, start: bytes, stop: bytes) -> None:
        code = chr(start[0])
        if length := date_length(code):
            # One more character of the stop tells whether its own day is included.
            first, last = start[1 : 1 + length].decode("latin-1"), stop[1 : 2 + length].decode("latin-1")
            self._parts.add((code, first, min(last, _END)))
        else:
            self._parts.add((code, "", _END))


class Reads:
    """What one request has read, on all workers."""

    def __init__(self) -> None:
        self._parts: set[Part] = set()
        self._began_ns: dict[int, int] = {}

    def add(self, shards: Collection[int], report: Mapping[str, Any]) -> None:
        self._parts.update(map(tuple, report["parts"]))
        for shard in shards:
            self._began_ns[shard] = min(report["began_ns"], self._began_ns.get(shard, report["began_ns"]))

    async def token(
        self, worker: Worker, peers: Peers, given: Mapping[str, Any], follows_clock: bool
    ) -> str | None:
        """None if the answer rests on no table, or a shard has just gone. `given` are the parameters."""
        if not self._parts:
            return None
        basis = Basis(self._spans(given), sorted(self._began_ns), follows_clock)
        try:
            written_ns = await _last_writes(worker, peers, basis)
        except UnavailableError:
            return None
        # A write during the query may have been missed. The token is then one that no check will give.
        return _spell(worker, basis, {s: min(ns, self._began_ns[s]) for s, ns in written_ns.items()})

    def _spans(self, given: Mapping[str, Any]) -> list[Part]:
        """One part for each table, from its first day that was read to its last."""
        first, last = _period_of(given)
        parts = self._parts
        if (first or last) and _ALL_INTAKE in parts:
            # Every record moves these counts, but an answer about some days can use only those of rejects.
            parts = parts - {_ALL_INTAKE} | {(table.code, "", _END) for table in (RECENT_REJECTS, REPLAYED)}
        spans: dict[str, Part] = {}
        for code, start, stop in parts:
            # A query lists all of a table with one row a day, and then keeps the days that it was asked for.
            if stop == _END and DECLARED[code].key == ("day",):
                start, stop = max(start, first), last + _END
            _, other_start, other_stop = spans.get(code, (code, start, stop))
            spans[code] = (code, min(start, other_start), max(stop, other_stop))
        return sorted(spans.values())


def _period_of(given: Mapping[str, Any]) -> tuple[str, str]:
    """The first and last day or month that a request names, with "" for an open end."""
    named = given.get("day") or given.get("month") or []
    periods = [named] if isinstance(named, str) else named
    ends = (min(periods), max(periods)) if periods else (given.get("from_"), given.get("to"))
    return ends[0] or "", ends[1] or ""


async def current_token(worker: Worker, peers: Peers, token: str) -> str:
    """The token that the same answer would have now, unless it would read other parts."""
    try:
        basis = TypeAdapter(Basis).validate_json(urlsafe_b64decode(token.partition(".")[0]))
    except ValueError:
        raise UserError(f"tokens: each must be the {HEADER} header of an answer") from None
    return _spell(worker, basis, await _last_writes(worker, peers, basis))


def _spell(worker: Worker, basis: Basis, written_ns: Mapping[int, int]) -> str:
    now_ms = time.time_ns() // 1_000_000
    # Any answer may depend on which day is today.
    clock = now_ms // 60_000 if basis.follows_clock else day_of(now_ms, worker.settings.zone)
    digest = blake2b(orjson.dumps([clock, sorted(written_ns.items())]), digest_size=8).hexdigest()
    return f"{urlsafe_b64encode(orjson.dumps(tuple(basis))).decode()}.{digest}"


async def _last_writes(worker: Worker, peers: Peers, basis: Basis) -> dict[int, int]:
    """By shard, when it last wrote to any of the parts."""
    by_owner: defaultdict[str | None, list[int]] = defaultdict(list)
    for shard, url in worker.owners().items():
        if shard in basis.shards:
            by_owner[url].append(shard)

    async def ask(url: str | None, shards: list[int]) -> Any:
        if url is None:
            return _own_writes(worker, shards, basis.parts)
        return await peers.post(url, WRITES_PATH, [shards, basis.parts], _PEER_TIMEOUT_S)

    replies = await asyncio.gather(*(ask(url, shards) for url, shards in by_owner.items()))
    return {shard: ns for reply in replies for shard, ns in reply}


def _own_writes(worker: Worker, shards: Sequence[int], parts: Sequence[Part]) -> list[tuple[int, int]]:
    written = []
    for shard in shards:
        store = cast(TimedStore, worker.view(shard).shard.store)
        written.append((shard, max((store.last_write_ns(*part) for part in parts), default=0)))
    return written


async def serve_last_writes(worker: Worker, request: web.Request) -> web.Response:
    shards, parts = orjson.loads(await read_body(request, _MAX_CALL_BYTES))
    return json_response(_own_writes(worker, shards, parts))
