"""Runs of records to chunks of rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from adflow.formats.bulk import parse_in_bulk
from adflow.formats.further import FEED_MARK
from adflow.formats.objects import dump_json
from adflow.formats.record import SKIPPED, Record, RecordParser
from adflow.formats.record_warnings import RecordWarnings
from adflow.formats.rejects import RejectError
from adflow.formats.schema import Chunk, Row, Schema
from adflow.formats.suggest import names_kind_of_event
from adflow.formats.times import NO_TIMESTAMP
from adflow.formats.values import split_lines
from adflow.settings import Settings

# Few enough that a slice's cells stay in the processor's cache.
SLICE = 1024


class Layout:
    """How the records of one topic or file are laid out. Raises UserError on a bad setting."""

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.schema = schema
        self.parser = RecordParser(schema, settings)
        self.watcher = RecordWarnings(self.parser)

    def parse(
        self,
        source: str,
        partition: int | None,
        offsets: Sequence[int],
        values: Sequence[bytes | None],
        now_ms: int,
        timestamps: Sequence[int] | None = None,
    ) -> Chunk:
        """Give a row, a reject or a skip for each record. Never raises. Rows may share their lists of ids.

        A Kafka value of several lines is several records. A file, which has no partition, comes already cut
        into records. An optional time that is missing is the entry in `timestamps`, or else `now_ms`.
        """
        return self.parse_objects(source, partition, offsets, values, now_ms, timestamps, values)

    def parse_objects(
        self,
        source: str,
        partition: int | None,
        offsets: Sequence[int],
        objects: Sequence[Record],
        now_ms: int,
        timestamps: Sequence[int] | None = None,
        values: Sequence[bytes | None] | None = None,
    ) -> Chunk:
        """Like `parse`, for objects that a library has decoded. Raw values and RejectErrors may be mixed in.

        `values` are the bytes that the objects came from. Without them, a reject shows its object as JSON.
        """
        chunk = Chunk(
            source, partition, offsets, as_json(objects) if values is None else values, records=objects
        )
        self._fill(
            chunk, now_ms, timestamps or [NO_TIMESTAMP] * len(objects), may_split=partition is not None
        )
        return chunk

    def needed_keys(self, names: Iterable[str]) -> list[str]:
        """Those of the top-level names that are worth reading, so that a columnar file can skip the rest."""
        names = list(names)
        if FEED_MARK in names:
            return names
        return [name for name in names if self.parser.mapping.may_read(name) or names_kind_of_event(name)]

    def warnings(self) -> list[str]:
        """What looks wrong in all the records so far, although each had one reading. Each is a sentence."""
        return self.watcher.sentences()

    def _fill(self, chunk: Chunk, now_ms: int, timestamps: Sequence[int], *, may_split: bool) -> None:
        """Give rows, rejects and skips to a chunk that has only its offsets, values and records."""
        chunk.rows = self._parse_in_bulk(chunk.records, now_ms, timestamps)
        chunk.accepted = range(len(chunk.rows))
        is_complete = all(chunk.rows)
        if may_split and not is_complete:
            # The fast path gives no row for a value of several lines, so only those without one need this.
            left = [index for index, row in enumerate(chunk.rows) if not row]
            if parts := split_values(chunk.records, left):
                timestamps = [timestamps[at] for at in chunk.split(parts)]
                chunk.rows = self._parse_in_bulk(chunk.records, now_ms, timestamps)
        if not is_complete or SKIPPED in chunk.rows:
            self._parse_the_rest(chunk, chunk.records, now_ms, timestamps)
        self.watcher.look_at(chunk, chunk.records)

    def _parse_in_bulk(self, records: Sequence[Record], now_ms: int, timestamps: Sequence[int]) -> list[Row]:
        rows: list[Row] = []
        for start in range(0, len(records), SLICE):
            part = slice(start, start + SLICE)
            rows += parse_in_bulk(self.parser, records[part], now_ms, timestamps[part])
        return rows

    def _parse_the_rest(
        self, chunk: Chunk, records: Sequence[Record], now_ms: int, timestamps: Sequence[int]
    ) -> None:
        """Parse one by one the records that have no row yet, and leave only real rows in the chunk."""
        rows = chunk.rows
        for index in [index for index, row in enumerate(rows) if not row]:
            try:
                rows[index] = self.parser.parse(records[index], now_ms, timestamps[index])
            except RejectError as error:
                chunk.rejects.append((index, error.reason, str(error)))
        chunk.accepted = [index for index, row in enumerate(rows) if row and row is not SKIPPED]
        chunk.rows = [rows[index] for index in chunk.accepted]
        chunk.skipped = len(rows) - len(chunk.rows) - len(chunk.rejects)


def split_values(records: Sequence[Record], indexes: Iterable[int]) -> dict[int, Sequence[Record]]:
    """The records in each of these values that has several lines, by the value's index."""
    split: dict[int, Sequence[Record]] = {}
    for index in indexes:
        if isinstance(value := records[index], bytes):
            try:
                if (lines := split_lines(value)) != [value]:
                    split[index] = lines
            except RejectError as error:
                split[index] = [error]
    return split


def as_json(records: Sequence[Record]) -> Sequence[bytes | None]:
    """The records as bytes. An object is written as JSON only when it is asked for, which few are."""

    def write(record: Record) -> bytes | None:
        if isinstance(record, dict):
            return dump_json(record)
        return record if isinstance(record, bytes) else None

    return OnDemand(write, records)


class OnDemand(Sequence[Any]):
    """What a function gives for each of some items. It is called each time that one is asked for."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self._function = function
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return map(self._function, self._items)

    def __getitem__(self, index: Any) -> Any:
        found = self._items[index]
        return OnDemand(self._function, found) if isinstance(index, slice) else self._function(found)
