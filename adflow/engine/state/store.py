"""Where a shard's committed rows lie."""

from collections.abc import Sequence
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any, Protocol

import rocksdict

_MIB = 1 << 20


class Store(Protocol):
    """Sorted bytes. Any thread may read while one writes."""

    def get_many(self, keys: list[bytes]) -> Sequence[bytes | None]: ...

    def scan(self, start: bytes, stop: bytes, limit: int) -> list[tuple[bytes, bytes]]:
        """The first `limit` rows with start <= key < stop, in key order."""

    def write(self, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        """Apply all or nothing. None deletes."""


@cache
def _shared_memory(cache_mb: int) -> tuple[rocksdict.Cache, rocksdict.WriteBufferManager]:
    # One budget for every shard of the process: half for reading, half for writing.
    half = cache_mb * _MIB // 2
    return rocksdict.Cache(half), rocksdict.WriteBufferManager(half, False)


def _options(cache_mb: int) -> rocksdict.Options:
    block_cache, write_buffers = _shared_memory(cache_mb)
    table = rocksdict.BlockBasedOptions()
    table.set_block_cache(block_cache)
    # Most look-ups are for a user and ad not seen before, which a filter answers without reading.
    table.set_bloom_filter(10, False)
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_write_buffer_manager(write_buffers)
    options.set_write_buffer_size(16 * _MIB)
    options.set_memtable_whole_key_filtering(True)
    options.set_memtable_prefix_bloom_ratio(0.05)
    options.set_compression_type(rocksdict.DBCompressionType.lz4())
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(_MIB)
    return options


def _order(keys: Sequence[bytes]) -> list[int]:
    """The keys' indexes, in key order, in which RocksDB reads and writes them in well under half the time."""
    return sorted(range(len(keys)), key=keys.__getitem__)


class RocksStore:
    """RocksDB with no write-ahead log: the changelog is the log, and a crash loses only whole writes."""

    def __init__(self, path: Path, cache_mb: int, *, read_only: bool = False) -> None:
        access = rocksdict.AccessType.read_only() if read_only else rocksdict.AccessType.read_write()
        self._db: Any = rocksdict.Rdict(str(path), _options(cache_mb), access_type=access)
        self._unlogged = rocksdict.WriteOptions()
        self._unlogged.disable_wal = True  # type: ignore[method-assign,assignment]

    def get_many(self, keys: list[bytes]) -> Sequence[bytes | None]:
        order = _order(keys)
        found = self._db.get(list(map(keys.__getitem__, order)))
        values: list[bytes | None] = [None] * len(keys)
        for index, value in compress(zip(order, found, strict=True), found):
            values[index] = value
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
        batch = rocksdict.WriteBatch(raw_mode=True)
        put = batch.put
        for index in _order(keys):
            if (value := values[index]) is None:
                batch.delete(keys[index])
            else:
                put(keys[index], value)
        self._db.write(batch, self._unlogged)

    def size_bytes(self) -> int:
        properties = ("rocksdb.live-sst-files-size", "rocksdb.cur-size-all-mem-tables")
        return sum(self._db.property_int_value(name) or 0 for name in properties)

    def close(self) -> None:
        self._db.close()
