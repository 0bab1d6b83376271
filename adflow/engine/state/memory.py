"""A store for runs with no server: in memory while it is small, then on RocksDB in a scratch folder."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from adflow.engine.state.store import RocksStore
from adflow.errors import UserError

_SPILL_CACHE_MB = 128
# What a row may take on average before the rows count as more than they are.
_ROW_BYTES = 4000


@contextmanager
def writing_scratch() -> Iterator[None]:
    """Turn a failure to write a report's scratch files into an error that names the fix."""
    try:
        yield
    except Exception as error:  # RocksDB's errors have no type of their own
        raise UserError(
            f"cannot write scratch files in {gettempdir()} ({error}); make room, or set TMPDIR"
        ) from None


class MemoryStore:
    def __init__(self, limit_rows: int) -> None:
        self._limit_rows = limit_rows
        self._written_bytes = 0
        self._rows: dict[bytes, bytes] = {}
        # The keys in order; None after a write, until a scan needs them.
        self._sorted: list[bytes] | None = None
        self._folder: TemporaryDirectory[str] | None = None
        self._disk: RocksStore | None = None

    def get_many(self, keys: list[bytes]) -> Sequence[bytes | None]:
        return self._disk.get_many(keys) if self._disk else list(map(self._rows.get, keys))

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        if self._disk:
            return self._disk.scan(start, stop, limit)
        keys = self._sorted = self._sorted or sorted(self._rows)
        first = bisect_left(keys, start)
        return [(key, self._rows[key]) for key in keys[first : min(bisect_left(keys, stop), first + limit)]]

    def write(self, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        if not self._disk:
            self._written_bytes += sum(map(len, filter(None, values)))
            if max(len(self._rows) + len(keys), self._written_bytes // _ROW_BYTES) > self._limit_rows:
                self._spill()
        if self._disk:
            with writing_scratch():
                self._disk.write(keys, values)
            return
        for key, value in zip(keys, values, strict=True):
            self._sorted = None
            if value is None:
                self._rows.pop(key, None)
            else:
                self._rows[key] = value

    def close(self) -> None:
        if self._disk:
            with suppress(Exception):  # The last flush fails on a full disk, and is not needed.
                self._disk.close()
        if self._folder:
            self._folder.cleanup()

    @writing_scratch()
    def _spill(self) -> None:
        self._folder = TemporaryDirectory(prefix="adflow-")
        self._disk = RocksStore(Path(self._folder.name), _SPILL_CACHE_MB)
        self._disk.write(list(self._rows), list(self._rows.values()))
        self._rows, self._sorted = {}, None
