"""A store for runs with no server: in memory while it is small, then on RocksDB in a scratch folder."""

from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from adflow.engine.store import RocksStore

_SPILL_CACHE_MB = 128


class MemoryStore:
    def __init__(self, limit_rows: int) -> None:
        self._limit_rows = limit_rows
        self._rows: dict[bytes, bytes | None] = {}
        # The keys that each write added, sorted. A scan looks into each, which is cheaper than merging them.
        self._runs: list[list[bytes]] = []
        self._folder: TemporaryDirectory[str] | None = None
        self._disk: RocksStore | None = None

    def get_many(self, keys: list[bytes]) -> Sequence[bytes | None]:
        return self._disk.get_many(keys) if self._disk else list(map(self._rows.get, keys))

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        if self._disk:
            return self._disk.scan(start, stop, limit)
        found: list[tuple[bytes, bytes]] = []
        while len(found) < limit:
            keys = []
            for run in self._runs:
                first = bisect_left(run, start)
                keys += run[first : bisect_left(run, stop, first, min(first + limit, len(run)))]
            if not keys:
                break
            keys = sorted(keys)[:limit]
            found += [(key, value) for key in keys if (value := self._rows[key]) is not None]
            start = keys[-1] + b"\0"
        return found[:limit]

    def write(self, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        if self._disk:
            self._disk.write(keys, values)
            return
        if added := sorted(key for key in keys if key not in self._rows):
            self._runs.append(added)
        self._rows.update(zip(keys, values, strict=True))
        if len(self._rows) > self._limit_rows:
            self._spill()

    def close(self) -> None:
        if self._disk and self._folder:
            self._disk.close()
            self._folder.cleanup()

    def _spill(self) -> None:
        self._folder = TemporaryDirectory(prefix="adflow-")
        self._disk = RocksStore(Path(self._folder.name), _SPILL_CACHE_MB)
        while self._runs:
            run = self._runs.pop()
            self._disk.write(run, [self._rows.pop(key) for key in run])
        self._rows = {}
