"""A token for each answer, which changes when the answer may have.

No query declares anything. Its local queries' reads are recorded by table and day, and the token names those
parts, with a digest of when each shard last wrote to them. Checking a token therefore reads no row.
"""

import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from hashlib import blake2b
from threading import Event
from typing import Any, NamedTuple, cast
from zoneinfo import ZoneInfo

import orjson
from pydantic import TypeAdapter

from adflow.engine.days.dates import day_of
from adflow.engine.intake import REPLAYED
from adflow.engine.rejects import INTAKE, RECENT_REJECTS
from adflow.engine.state.shard import View
from adflow.engine.state.store import RocksStore, Store, date_length
from adflow.engine.state.table import DECLARED
from adflow.errors import UserError
from adflow.runtime.worker import Worker

HEADER = "Change-Token"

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


_BASIS = TypeAdapter(Basis)


class WatchedStore:
    """What a local query reads through. It notes the parts, and refuses to read once `cancelled` is set.

    A thread cannot be stopped from outside, but every long query keeps coming back for more rows.
    """

    def __init__(self, store: Store, parts: set[Part], cancelled: Event) -> None:
        self.inner = store
        self._parts = parts
        self._cancelled = cancelled

    def get_many(self, keys: list[bytes]) -> Sequence[bytes | None]:
        if keys:
            self._note(min(keys), max(keys) + _END.encode())
        return self.inner.get_many(keys)

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        self._note(start, stop)
        return self.inner.scan(start, stop, limit)

    def write(self, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        raise TypeError("a local query only reads")

    def _note(self, start: bytes, stop: bytes) -> None:
        if self._cancelled.is_set():
            raise CancelledError
        code = chr(start[0])
        if length := date_length(code):
            # The stop keeps one character after its day. It then sorts after that day if it lies within it.
            first, last = start[1 : 1 + length].decode("latin-1"), stop[1 : 2 + length].decode("latin-1")
            self._parts.add((code, first, min(last, _END)))
        else:
            self._parts.add((code, "", _END))


def last_write_part(view: View, parts: Sequence[Part]) -> int:
    """When the shard last wrote to any of the parts."""
    store = cast(RocksStore, cast(WatchedStore, view.shard.store).inner)
    return max((store.last_write_ns(*part) for part in parts), default=0)


class Reads:
    """What one request has read, on all workers."""

    def __init__(self, worker: Worker) -> None:
        self._parts: set[Part] = set()
        self._began_ns: dict[int, int] = {}
        self._troubles = _troubles_of(worker)

    def add(self, shards: Collection[int], parts: Iterable[Part], began_ns: int) -> None:
        self._parts.update((code, start, stop) for code, start, stop in parts)
        for shard in shards:
            self._began_ns[shard] = min(began_ns, self._began_ns.get(shard, began_ns))

    def basis(self, given: Mapping[str, Any], follows_clock: bool) -> Basis:
        """`given` are the request's parameters."""
        return Basis(self._spans(given), sorted(self._began_ns), follows_clock)

    def token(self, basis: Basis, written_ns: Sequence[int], zone: ZoneInfo) -> str:
        """`written_ns` is `last_write_part` of each of the basis's shards."""
        # The query may have missed a write that came after it began. Its token then has the time at which it
        # began, and a check has that of the write, so the two differ and the caller asks again.
        seen = [
            min(ns, self._began_ns.get(shard, ns)) for shard, ns in zip(basis.shards, written_ns, strict=True)
        ]
        now_ms = time.time_ns() // 1_000_000
        # Any answer may depend on which day is today.
        clock = now_ms // 60_000 if basis.follows_clock else day_of(now_ms, zone)
        digest = blake2b(orjson.dumps([clock, seen, self._troubles]), digest_size=8).hexdigest()
        return f"{urlsafe_b64encode(orjson.dumps(tuple(basis))).decode()}.{digest}"

    def _spans(self, given: Mapping[str, Any]) -> list[Part]:
        """One part for each table, from its first day that was read to its last."""
        first, last = _period_of(given)
        parts = self._parts
        if (first or last) and _ALL_INTAKE in parts:
            # Every record moves these counts, but an answer about some days can use only those of rejects.
            parts = parts - {_ALL_INTAKE} | {(table.code, "", _END) for table in (RECENT_REJECTS, REPLAYED)}
        spans: dict[str, Part] = {}
        for code, start, stop in parts:
            # A query that lists all of a table with one row a day keeps only the days that it was asked for.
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


def _troubles_of(worker: Worker) -> list[Any]:
    """An answer may say that a watched file is wrong or is being applied, which no table tells."""
    found = ((note.get("problem"), note.get("pending")) for note in list(worker.notes.values()))
    return [trouble for trouble in found if any(trouble)]


def basis_of(token: str) -> Basis:
    try:
        return _BASIS.validate_json(urlsafe_b64decode(token.partition(".")[0]))
    except ValueError:
        raise UserError(f"tokens: each must be the {HEADER} header of an answer") from None
