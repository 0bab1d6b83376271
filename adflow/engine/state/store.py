"""The storage of a shard's committed rows: RocksDB, or memory in a run with no server while they are few."""

import resource
import shutil
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, Protocol, cast

import rocksdict

from adflow.engine.state.table import DECLARED
from adflow.errors import UserError

_MIB = 1 << 20
_MAX_STALL_S = 60
_FAILED_STALL_S = 2
_STALL_POLL_S = 0.01

_DATE_LENGTHS = {"day": len("2020-08-15"), "month": len("2020-08")}

_SPILL_CACHE_MB = 128
# What a row may take on average before the rows count as more than they are.
_ROW_BYTES = 4000


class Store(Protocol):
    """Sorted bytes. Any thread may read while one writes."""

    def get_many(self, keys: list[bytes]) -> Sequence[bytes | None]: ...

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        """The first `limit` rows with start <= key < stop, in key order."""

    def write(self, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        """Apply all or nothing. None deletes."""


@cache
def _shared_memory(cache_mb: int) -> tuple[rocksdict.Cache, rocksdict.WriteBufferManager]:
    # One budget for every shard of the process: a quarter for reading, and a quarter for writing. The rest is
    # for what RocksDB does not count: its filters, indexes and compactions, and the gaps that malloc leaves.
    quarter = cache_mb * _MIB // 4
    return rocksdict.Cache(quarter), rocksdict.WriteBufferManager(quarter, False)


def _raise_open_file_limit() -> None:
    """Even an empty shard keeps six files open, and the soft limit is often 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _options(cache_mb: int) -> rocksdict.Options:
    block_cache, write_buffers = _shared_memory(cache_mb)
    table = rocksdict.BlockBasedOptions()
    table.set_block_cache(block_cache)
    # Most look-ups are for a user and ad not seen before, which a filter answers without reading.
    table.set_bloom_filter(10, False)
    table.set_data_block_index_type(rocksdict.DataBlockIndexType.binary_and_hash())
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_write_buffer_manager(write_buffers)
    options.set_write_buffer_size(16 * _MIB)
    options.set_memtable_whole_key_filtering(True)
    options.set_memtable_prefix_bloom_ratio(0.05)
    options.set_compression_type(rocksdict.DBCompressionType.lz4())
    # New keys fall all over the range, so each compaction rewrites the whole next level. The default is 4.
    options.set_level_zero_file_num_compaction_trigger(8)
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(_MIB)
    return options


def _batch(keys: Sequence[bytes], values: Sequence[bytes | None], order: list[int]) -> rocksdict.WriteBatch:
    batch = rocksdict.WriteBatch(raw_mode=True)
    put = batch.put
    for index in order:
        if (value := values[index]) is None:
            batch.delete(keys[index])
        else:
            put(keys[index], value)
    return batch


def _write_options(*, may_wait: bool) -> rocksdict.WriteOptions:
    options: Any = rocksdict.WriteOptions()
    options.disable_wal = True
    options.no_slowdown = not may_wait
    return cast("rocksdict.WriteOptions", options)


def date_length(code: str) -> int:
    """How many characters after the table's code name the day or month of a row."""
    table = DECLARED.get(code)
    return _DATE_LENGTHS.get(table.key[0], 0) if table and table.key else 0


def _parts(keys: Sequence[bytes], order: list[int]) -> Iterator[str]:
    """Each code and date that begins one of the keys, which `order` sorts."""
    at = 0
    while at < len(order):
        key = keys[order[at]]
        length = 1 + date_length(chr(key[0]))
        yield key[:length].decode("latin-1")
        at = bisect_right(order, key[:length], at, key=lambda index: keys[index][:length])


class RocksStore:
    """RocksDB with no write-ahead log: the changelog is the log, and a crash loses only whole writes.

    It remembers when it last wrote to each table, and to each day or month of a table whose key starts with
    one. That tells cheaply whether an answer may have changed. The times are of the monotonic clock.
    """

    def __init__(self, path: Path, cache_mb: int, *, read_only: bool = False) -> None:
        _raise_open_file_limit()
        access = rocksdict.AccessType.read_only() if read_only else rocksdict.AccessType.read_write()
        options = _options(cache_mb)
        # For a column family that is not named here, rocksdict takes the options that were saved in the
        # folder. Those have no filter and no shared cache, and after `close` they have no compaction.
        families = {"default": options}
        self._db: Any = rocksdict.Rdict(str(path), options, column_families=families, access_type=access)
        self._opened_ns = time.monotonic_ns()
        self._written_ns: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def get_many(self, keys: list[bytes]) -> Sequence[bytes | None]:
        values: list[bytes | None] = self._db.get(keys)
        return values

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        # No iterator outlives the call: one would keep the database locked after close().
        rows: list[tuple[bytes, bytes]] = []
        cursor = self._db.iter()
        cursor.seek(start)
        while len(rows) < limit and cursor.valid() and (key := cursor.key()) < stop:
            rows.append((key, cursor.value()))
            cursor.next()
        cursor.status()
        return rows

    def write(self, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        # RocksDB takes keys that come in order in well under half the time.
        order = sorted(range(len(keys)), key=keys.__getitem__)
        self._write(partial(_batch, keys, values, order))
        # The time is taken after the write, so it is later than the start of any read that missed the write.
        now_ns = time.monotonic_ns()
        for part in _parts(keys, order):
            self._written_ns[part[0]][part[1:]] = now_ns

    def last_write_ns(self, code: str, start: str, stop: str) -> int:
        """Of the table's days with start <= day < stop. With no write yet, it is when the store opened."""
        written = list(self._written_ns.get(code, {}).items())
        times = (ns for day, ns in written if start[: len(day)] <= day < stop)
        return max(times, default=self._opened_ns)

    def _write(self, make_batch: Callable[[], rocksdict.WriteBatch]) -> None:
        """When its buffers are full, RocksDB would wait for a flush while it holds the GIL.

        On a full disk that wait never ends. So RocksDB is told to refuse the write, and the wait is here.
        """
        began, may_wait = time.monotonic(), False
        while True:
            try:
                self._db.write(make_batch(), _write_options(may_wait=may_wait))
                return
            except Exception as error:  # rocksdict has no narrower class
                if "Write stall" not in str(error):
                    raise
                # After a failed flush, the next try raises that error. A failed compaction is only counted.
                failed = self._property("background-errors")
                if time.monotonic() - began > (_FAILED_STALL_S if failed else _MAX_STALL_S):
                    cause = "cannot compact its files" if failed else f"took no write for {_MAX_STALL_S} s"
                    free_mib = shutil.disk_usage(self._db.path()).free // _MIB
                    raise type(error)(f"it {cause}; space left on device: {free_mib:,} MiB") from None
            time.sleep(_STALL_POLL_S)
            # A healthy database that only throttles its writes waits for a bounded time.
            throttled = self._property("actual-delayed-write-rate") and not self._property("is-write-stopped")
            may_wait = bool(throttled) and not failed

    def size_bytes(self) -> int:
        return self._property("live-sst-files-size") + self._property("cur-size-all-mem-tables")

    def close(self) -> None:
        # Closing flushes, and a flush first waits for overdue compactions, which never end on a full disk.
        # The option takes effect even if RocksDB then fails to save it.
        with suppress(Exception):
            self._db.set_options({"disable_auto_compactions": "true"})
        self._db.close()

    def _property(self, name: str) -> int:
        return self._db.property_int_value(f"rocksdb.{name}") or 0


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
