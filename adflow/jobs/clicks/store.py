"""A day's clicks on one shard: compressed blocks of columns, and beside them the marks of each click.

A click has a number, `n`, that counts from 0 in the order of arrival and never changes. Everything else that
the agents know of a day can be made again by showing its blocks to the rules.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import cramjam

from adflow.engine.batch import Batch
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.frames import concat, cut, pack_to_fit, take_rows, unpack
from adflow.engine.state.shard import Shard, View
from adflow.engine.state.table import Retention, Table, join_key, split_key
from adflow.errors import UnavailableError
from adflow.jobs.clicks.click import further_fields, pick, spread
from adflow.jobs.clicks.rules.versions import Marking, Versions
from adflow.jobs.clicks.tables import CLICK_BLOCKS, CLICK_MARKS, CLICK_SPANS
from adflow.lazy import np, pl

BLOCK_ROWS = 32_000
# So many small blocks are merged into one.
_MERGED_BLOCKS = 16
# A shard keeps its newest blocks in memory, up to so many rows times columns.
_CACHED_CELLS = 2_000_000
# One row of `click_marks` holds the marks of so many clicks.
PAGE_CLICKS = 8192
_FIRST_PAIRS, _MOST_PAIRS = 16_000, 500_000
_HOLD_MS, _HELD_ROWS = 10_000, 100_000

Listed = dict[str, Any]
# The further fields come between these.
FIRST_COLUMNS = ("time_ms", "day", "user", "ad", "province", "city")
LAST_COLUMNS = ("valid", "reason", "marked_by")
VERDICT_COLUMNS = ("reason", "marked_by", "standing")


class Span(NamedTuple):
    """What is known of a block without reading it."""

    first: int
    end: int
    earliest_ms: int
    latest_ms: int
    columns: Sequence[str]
    # A bit for each minute from the earliest on, set if the block has a row in it. Several input partitions
    # are read at their own pace, so a block often has a few minutes that lie far apart.
    minutes: int


def span_of(key: str, row: Sequence[Any]) -> Span:
    first = int(split_key(key)[-1])
    return Span(first, first + row[0], row[1], row[2], row[3], int(row[4], 16))


def as_bits(flags: np.ndarray) -> int:
    """A number whose bit N is set if item N is."""
    return int.from_bytes(np.packbits(flags > 0, bitorder="little").tobytes(), "little")


class Blocks:
    """Rows with a `time`, which are only ever appended. A query's may be read while the agents go on."""

    def __init__(self, shard: Shard, spans: Table, blocks: Table, *prefix: str) -> None:
        self._span_rows, self._block_rows = shard.rows(spans), shard.rows(blocks)
        self._prefix = prefix
        self._cache = _cache_of(shard)
        self.spans = self._load_spans()
        self.columns = list(dict.fromkeys(column for span in self.spans for column in span.columns))

    @property
    def rows(self) -> int:
        return self.spans[-1].end if self.spans else 0

    def append(self, frame: pl.DataFrame) -> None:
        """Small rounds are stored as they come. They are merged once that makes a far larger block."""
        self.columns = list(dict.fromkeys([*self.columns, *frame.columns]))
        self._write(self.rows, frame)
        last = self.spans[-_MERGED_BLOCKS:]
        first, size = last[0].first, last[-1].end - last[0].first
        if len(last) == _MERGED_BLOCKS and (last[0].end - first) * 8 <= size <= BLOCK_ROWS:
            merged = concat([self._block_at(span.first, None)[1] for span in last])
            self.drop_last(_MERGED_BLOCKS)
            self._write(first, merged)

    def clear(self) -> None:
        self.drop_last(len(self.spans))

    def read(
        self, columns: Sequence[str] | None, start: int = 0, end: int | None = None
    ) -> Iterator[pl.DataFrame]:
        """These rows, a block at a time, with `n` and the columns, or with all that a block has."""
        end = self.rows if end is None else min(end, self.rows)
        start = max(start, self.spans[0].first if self.spans else end)
        while start < end:
            first, block = self._block_at(start, columns)
            part = block.slice(start - first, end - start)
            yield part.hstack([pl.Series("n", np.arange(start, start + len(part)))])
            start += len(part)

    def read_whole(self, columns: Sequence[str] | None, start: int, end: int) -> pl.DataFrame:
        """As `read`, in one frame. There must be such rows."""
        return concat(list(self.read(columns, start, end)))

    def take(self, numbers: np.ndarray, columns: Sequence[str] | None) -> pl.DataFrame:
        """The rows with these sorted numbers, of which there must be some."""
        parts, done = [], 0
        while done < len(numbers):
            first, block = self._block_at(int(numbers[done]), columns)
            end = int(numbers.searchsorted(first + len(block)))
            parts.append(take_rows(block, numbers[done:end] - first))
            done = end
        return concat(parts).hstack([pl.Series("n", numbers, pl.Int64)])

    def packed_at(self, number: int) -> tuple[Span, bytes]:
        """The block that holds this row, as it is stored."""
        for attempt in count():
            at = bisect_right(self.spans, number, key=attrgetter("first")) - 1
            if at < 0 or number >= self.spans[at].end or attempt > _MERGED_BLOCKS:
                break
            span, key = self.spans[at], self._key(self.spans[at].first)
            packed = self._block_rows.get(key)
            # If the block has been merged meanwhile, its span has changed too.
            if packed and self._span_rows.get(key, [0])[0] == span.end - span.first:
                return span, packed
            self.spans = self._load_spans()
        raise UnavailableError(f"{self._prefix[0]} is closing or being cleared; ask again soon")

    def _block_at(self, number: int, columns: Sequence[str] | None) -> tuple[int, pl.DataFrame]:
        at = bisect_right(self.spans, number, key=attrgetter("first")) - 1
        if at >= 0 and (cached := self._cache.get((self._prefix, self.spans[at].first))) is not None:
            return self.spans[at].first, cached if columns is None else pick(cached, *columns)
        span, packed = self.packed_at(number)
        if columns is None:
            return span.first, unpack(packed)
        stored = [name for name in columns if name in span.columns] or ["time"]
        return span.first, pick(unpack(packed, stored), *columns)

    def _write(self, first: int, frame: pl.DataFrame) -> None:
        for part in cut(frame, BLOCK_ROWS):
            for block, packed in pack_to_fit(part):
                times = block["time"].to_numpy()
                minutes = as_bits(np.bincount(times // MINUTE_MS - times.min() // MINUTE_MS))
                row = [len(block), int(times.min()), int(times.max()), block.columns, f"{minutes:x}"]
                self.spans.append(span := span_of(self._key(first), row))
                self._span_rows.put(self._key(first), row)
                self._block_rows.put(self._key(first), packed)
                self._cache[self._prefix, first] = block
                first = span.end

    def drop_last(self, blocks: int) -> None:
        for _ in range(blocks):
            first = self.spans.pop().first
            self._span_rows.delete(self._key(first))
            self._block_rows.delete(self._key(first))
            self._cache.pop((self._prefix, first), None)

    def _load_spans(self) -> list[Span]:
        return [span_of(key, row) for key, row in self._span_rows.scan(*self._prefix)]

    def _key(self, first: int) -> str:
        return join_key(*self._prefix, f"{first:012}")


def _cache_of(shard: Shard) -> dict[tuple[Sequence[str], int], pl.DataFrame]:
    """The blocks that were written last, oldest first. Most rules look no further back."""
    return shard.remember("newest blocks", dict)


def trim_cache(shard: Shard) -> None:
    """Call it at the end of a batch."""
    cache = _cache_of(shard)
    surplus = sum(block.height * block.width for block in cache.values()) - _CACHED_CELLS
    while surplus > 0:
        block = cache.pop(next(iter(cache)))
        surplus -= block.height * block.width


class HeldFrames:
    """Frames that wait in a table. They are stored as they came, so a crash loses none.

    A key is the day, any further parts, and a running number.
    """

    def __init__(self, shard: Shard, table: Table) -> None:
        self._rows, self._since_ms = shard.rows(table), 0
        # The oldest comes first.
        self.keys = sorted((key for key, _ in self._rows.scan()), key=lambda key: split_key(key)[-1])

    def under(self, *prefix: str) -> list[str]:
        start = join_key(*prefix, "")
        return [key for key in self.keys if key.startswith(start)]

    def is_due(self, batch: Batch) -> bool:
        """Under a backlog they gather for some seconds, and then stay due until none is left."""
        if not self.keys:
            self._since_ms = batch.now_ms
        return not (batch.shard.is_backlogged and 0 <= batch.now_ms - self._since_ms < _HOLD_MS)

    def add(self, frame: pl.DataFrame, *prefix: str) -> None:
        for part in cut(frame, _HELD_ROWS):
            for _, packed in pack_to_fit(part):
                number = int(split_key(self.keys[-1])[-1]) + 1 if self.keys else 0
                self.keys.append(join_key(*prefix, f"{number:012}"))
                self._rows.put(self.keys[-1], packed)

    def take(self, rows: int, *prefix: str) -> dict[str, pl.DataFrame]:
        """Remove the oldest frames until they have so many rows, and give them by day."""
        by_day = defaultdict(list)
        for key in self.under(*prefix):
            if rows <= 0:
                break
            by_day[split_key(key)[0]].append(frame := unpack(self._rows.get(key)))
            self._rows.delete(key)
            self.keys.remove(key)
            rows -= len(frame)
        return {day: concat(frames) for day, frames in by_day.items()}


def held_in(batch: Batch, table: Table) -> HeldFrames:
    return batch.remember(table.name, lambda: HeldFrames(batch.shard, table))


def by_page(numbers: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Each page of marks that these sorted numbers lie in, with its part of them."""
    pages = numbers // PAGE_CLICKS
    starts = [0, *(np.flatnonzero(pages[1:] != pages[:-1]) + 1).tolist()] if len(numbers) else []
    for start, end in zip(starts, [*starts[1:], len(numbers)], strict=False):
        yield int(pages[start]), slice(start, end)


class Clicks(Blocks):
    """One day's clicks with their marks. A page of marks names the version that its clicks are counted by."""

    def __init__(self, shard: Shard, day: str) -> None:
        super().__init__(shard, CLICK_SPANS, CLICK_BLOCKS, day)
        self.day = day
        self.versions = Versions(shard)
        self._mark_rows = shard.rows(CLICK_MARKS)

    def page(self, index: int) -> tuple[int, np.ndarray]:
        """The version, and the bits of each click. A page with no bit set has no row."""
        if (row := self._mark_rows.get(self._key(index * PAGE_CLICKS))) is None:
            return 0, np.zeros(PAGE_CLICKS, np.int64)
        return int.from_bytes(row[:4]), np.frombuffer(bytes(cramjam.zstd.decompress(row[4:])), "<i8")

    def put_page(self, index: int, version: int, bits: np.ndarray) -> None:
        row = version.to_bytes(4) + bytes(cramjam.zstd.compress(bits.astype("<i8").tobytes(), 1))
        self._mark_rows.put(self._key(index * PAGE_CLICKS), row if bits.any() else None)

    def append_marked(self, clicks: pl.DataFrame, version: int, bits: np.ndarray) -> None:
        """Store clicks that have been counted already, by the version that the last page has."""
        numbers = np.arange(self.rows, self.rows + len(clicks))
        self.append(clicks)
        for index, part in by_page(numbers):
            page = self.page(index)[1].copy()
            page[numbers[part] % PAGE_CLICKS] = bits[part]
            self.put_page(index, version, page)

    def bits_of(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The version and the bits of each of these sorted numbers."""
        versions, bits = np.zeros((2, len(numbers)), np.int64)
        for index, part in by_page(numbers):
            versions[part], page = self.page(index)
            bits[part] = page[numbers[part] % PAGE_CLICKS]
        return versions, bits

    def markings_of(self, numbers: np.ndarray) -> tuple[list[Marking], np.ndarray]:
        """The different markings of these sorted numbers, and which of them each click has."""
        return self.versions.markings(*self.bits_of(numbers))

    def tally(
        self, clicks: pl.DataFrame, *by: str | pl.Expr
    ) -> Iterator[tuple[tuple[str, ...], Marking, int]]:
        """How many of these clicks have each marking, by some columns."""
        markings, which = self.markings_of(clicks["n"].to_numpy())
        for *values, at, size in (
            clicks.with_columns(marking=which).group_by(*by, "marking").len().iter_rows()
        ):
            yield tuple(values), markings[at], size

    def of_users(
        self, users: Collection[str], columns: Sequence[str], start: int = 0, end: int | None = None
    ) -> Iterator[pl.DataFrame]:
        """These users' clicks among the rows from `start` to `end`. It reads the `user` of every such row."""
        end, wanted = self.rows if end is None else end, pl.Series(list(users), dtype=pl.String).implode()
        # To open a block again costs more than to read a few further columns of it.
        names = ["user", *(name for name in columns if name != "user")] if len(columns) <= 4 else ["user"]
        # Polars makes a set of the users in each call, so a call is given many blocks.
        for first in range(start, end, 8 * BLOCK_ROWS):
            if blocks := list(self.read(names, first, min(end, first + 8 * BLOCK_ROWS))):
                found = pl.concat(blocks).filter(pl.col("user").is_in(wanted))
                if len(found):
                    yield found if set(columns) <= set(names) else self.take(found["n"].to_numpy(), columns)


def stored_days(view: View, table: Table = CLICK_SPANS, first: str = "", last: str = "") -> Iterator[str]:
    """The days or months that have rows of the table here, oldest first. By default, days with blocks."""
    after = first
    while row := next(view.rows(table).scan(after=after, before=last and last + "\n"), None):
        yield (day := split_key(row[0])[0])
        after = day + "\n"


def _user_ads(view: View, prefix: Sequence[str], after: str) -> Iterator[tuple[str, list[int]]]:
    """Each page of pairs reads its day once, so the pages grow."""
    for day in stored_days(view):
        if day == (*prefix, day)[0] and day >= after[: len(day)]:
            clicks, last, size = Clicks(view.shard, day), after, _FIRST_PAIRS
            while page := _first_pairs(clicks, prefix, last, size):
                yield from ((key, [total]) for key, total in page)
                if len(page) < size:
                    break
                last, size = page[-1][0], min(4 * size, _MOST_PAIRS)


def _first_pairs(clicks: Clicks, prefix: Sequence[str], after: str, size: int) -> list[tuple[str, int]]:
    blocks = clicks.of_users(prefix[1:2], ["user", "ad"]) if prefix[1:] else clicks.read(["user", "ad"])
    sums, is_wanted = pl.DataFrame(schema={"key": pl.String, "len": pl.Int64}), pl.col("key") > after
    for block in blocks:
        found = count_pairs(clicks.day, block.filter(ad=prefix[2]) if prefix[2:] else block)
        sums = pl.concat([sums, found.filter(is_wanted)])
        if len(sums) > 2 * size and len(sums := sums.group_by("key").sum().bottom_k(size, by="key")) == size:
            is_wanted = (pl.col("key") > after) & (pl.col("key") <= sums["key"].max())
    return sums.group_by("key").sum().sort("key").head(size).rows()


def count_pairs(day: str, clicks: pl.DataFrame) -> pl.DataFrame:
    """The `key` of each user and ad in `user_ads`, and its clicks as `len`."""
    key = pl.concat_str(pl.lit(day), "user", "ad", separator="\t").alias("key")
    return clicks.group_by(key).agg(pl.len().cast(pl.Int64))


# Its rows are also stored, but only as the source of MySQL's tmp_advclick_count.
USER_ADS = Table(
    "user_ads",
    "U",
    ("day", "user", "ad"),
    "[clicks], counted from `click_blocks`.",
    Retention.OPEN,
    sharded_by="user",
    derive=_user_ads,
)


def with_verdicts(stored: Clicks, clicks: pl.DataFrame) -> pl.DataFrame:
    """Some of the stored clicks, in order, with the columns of their verdicts as a kept block has them."""
    markings, which = stored.markings_of(clicks["n"].to_numpy())
    reasons = spread("reason", [marking.verdict.reason for marking in markings], which)
    marks = spread("marked_by", [",".join(marking.verdict.marked) for marking in markings], which)
    standings = spread("standing", [marking.standing for marking in markings], which)
    return clicks.hstack([reasons, marks, standings])


def as_listed(clicks: pl.DataFrame, *others: str) -> pl.DataFrame:
    """Clicks with their day and verdict, in the columns that users see."""
    is_valid, marks = pl.col("reason") == "", pl.col("marked_by")
    return clicks.select(
        pl.col("time").alias("time_ms"),
        *FIRST_COLUMNS[1:],
        *further_fields(clicks.columns),
        is_valid.alias("valid"),
        pl.when(~is_valid).then("reason"),
        pl.when(marks != "").then(marks.str.split(",")).otherwise([]),
        *others,
    )


def listed_clicks(stored: Clicks, clicks: pl.DataFrame) -> list[Listed]:
    """`clicks` are some of the stored ones, in order, with all their columns."""
    return as_listed(with_verdicts(stored, clicks).with_columns(day=pl.lit(stored.day))).to_dicts()
