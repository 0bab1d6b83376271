"""Frames and JSON values as they are stored and sent, many at a time.

A frame's columns are text, or 64-bit integers with no nulls.

One call for many JSON values takes less time and memory than a call each. What `orjson.dumps` returns
holds at least 4 KiB, however short it is. So do not keep many of those.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from typing import Any
from zlib import crc32

import orjson

from adflow.lazy import np, pl

# A Kafka record holds about 1 MB.
_MAX_BYTES = 800_000
# Parquet costs a millisecond and some kilobytes however few the rows are, so up to this many are JSON.
_JSON_ROWS = 200

_LINE_BREAK = orjson.Fragment(b"\n")


def pack(frame: pl.DataFrame) -> bytes:
    if len(frame) <= _JSON_ROWS:
        # What orjson returns holds at least 4 KiB, so it is copied.
        return bytes(memoryview(orjson.dumps(frame.to_dict(as_series=False))))
    frame.write_parquet(file := BytesIO(), compression="zstd", compression_level=1, statistics=False)
    return file.getvalue()


def pack_to_fit(frame: pl.DataFrame, most_bytes: int = _MAX_BYTES) -> Iterator[tuple[pl.DataFrame, bytes]]:
    """The frame in order, in parts that each fit into a Kafka record, with the bytes of each."""
    packed = pack(frame)
    if len(packed) <= most_bytes or len(frame) == 1:
        yield frame, packed
        return
    for part in cut(frame, len(frame) * most_bytes * 4 // (5 * len(packed)) + 1):
        yield from pack_to_fit(part, most_bytes)


def cut(frame: pl.DataFrame, most_rows: int) -> Iterator[pl.DataFrame]:
    """As few parts as will do, of about equal length."""
    parts = -(-len(frame) // most_rows)
    return frame.iter_slices(-(-len(frame) // parts)) if parts else iter(())


def unpack(packed: bytes, columns: Sequence[str] | None = None) -> pl.DataFrame:
    if not packed.startswith(b"{"):
        return pl.read_parquet(packed, columns=None if columns is None else list(columns))
    values = orjson.loads(packed)
    return pl.DataFrame(
        [
            pl.Series(name, values[name], pl.Int64 if type(values[name][0]) is int else pl.String)
            for name in columns or values
        ]
    )


def concat(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """A column that some of the frames lack is null in their rows."""
    return frames[0] if len(frames) == 1 else pl.concat(frames, how="diagonal", rechunk=False)


def sum_by(frame: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """The sums of the other columns. The streaming engine is twice as fast, but takes longer to start."""
    if len(frame) < 10_000:
        return frame.group_by(keys).sum()
    return frame.lazy().group_by(keys).sum().collect(engine="streaming")


def by_shard(frame: pl.DataFrame, ids: pl.Series, shards: int) -> Iterator[tuple[int, pl.DataFrame]]:
    """The rows for each shard, as `shard_of` places their ids. They keep their order."""
    if shards == 1:
        return iter([(0, frame)])
    # Where ids recur much, as ads do, each is looked at only once.
    if len(ids) > 2000 and ids.head(1000).n_unique() < 500:
        distinct = ids.unique()
        return by_value(frame, ids.replace_strict(distinct, _shards_of(distinct, shards)).to_numpy())
    return by_value(frame, _shards_of(ids, shards))


def by_value(frame: pl.DataFrame, values: np.ndarray) -> Iterator[tuple[int, pl.DataFrame]]:
    """The rows for each of these small whole numbers, in order."""
    sizes, first = np.bincount(values).tolist(), 0
    if max(sizes, default=0) < len(frame):
        order = values.astype(np.min_scalar_type(len(sizes))).argsort(kind="stable")
        # Taking every row from several chunks costs four times as much as joining the chunks first.
        frame = take_rows(frame.rechunk(), order)
    for value, size in enumerate(sizes):
        if size:
            yield value, frame.slice(first, size)
        first += size


def take_rows(frame: pl.DataFrame, indexes: np.ndarray) -> pl.DataFrame:
    """Polars takes a tenth of a millisecond to check indexes of any other type."""
    return frame[pl.Series(indexes.astype(np.uint32))]


def repeated(name: str, value: str | int, rows: int) -> pl.Series:
    """This costs far less than an expression does."""
    return pl.Series(name, [value]).new_from_index(0, rows)


def _shards_of(ids: pl.Series, shards: int) -> np.ndarray:
    return np.fromiter(map(crc32, ids.cast(pl.Binary).to_list()), np.uint32, len(ids)) % shards


def dump_all(values: Sequence[Any]) -> list[bytes]:
    """Compact JSON has a line break nowhere, so one is put between each two values, to cut there."""
    if not values:
        return []
    spaced: list[Any] = [_LINE_BREAK] * (2 * len(values) - 1)
    spaced[::2] = values
    return orjson.dumps(spaced)[1:-1].split(b",\n,")


def load_all(texts: Iterable[bytes]) -> list[Any]:
    """Decode texts that are known to be JSON values. A broken one could be misread with its neighbours."""
    values: list[Any] = orjson.loads(b"[%b]" % b",".join(texts))
    return values
