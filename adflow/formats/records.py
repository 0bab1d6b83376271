"""Runs of records to chunks of rows."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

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
_SLICE = 1024


class Layout:
    """How the records of one topic or file are laid out. Raises UserError on a bad setting."""

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.schema = schema
        self.parser = RecordParser(schema, settings)
        self._warnings = RecordWarnings(self.parser)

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
        timestamps = timestamps or [NO_TIMESTAMP] * len(objects)
        values = _AsJson(objects) if values is None else values
        rows = self._parse_in_bulk(objects, now_ms, timestamps)
        chunk = Chunk(source, partition, offsets, values, rows, range(len(rows)))
        is_complete = all(rows)
        # The fast path gives no row for a value of several lines, so only those without one can need this.
        if not is_complete and partition is not None and (split := _split_values(objects, rows)):
            origins = [at for at in range(len(rows)) for _ in split.get(at, [None])]
            chunk.lines = [line for at in range(len(rows)) for line in range(len(split.get(at, [None])))]
            objects = [record for at, whole in enumerate(objects) for record in split.get(at, [whole])]
            pairs = zip(origins, objects, strict=True)
            chunk.values = [record if isinstance(record, bytes) else values[at] for at, record in pairs]
            chunk.offsets = [offsets[at] for at in origins]
            timestamps = [timestamps[at] for at in origins]
            chunk.rows = self._parse_in_bulk(objects, now_ms, timestamps)
        if not is_complete or SKIPPED in chunk.rows:
            self._parse_the_rest(chunk, objects, now_ms, timestamps)
        chunk.records = objects
        self._warnings.look_at(chunk, objects)
        return chunk

    def needed_keys(self, names: Iterable[str]) -> list[str]:
        """Those of the top-level names that are worth reading, so that a columnar file can skip the rest."""
        names = list(names)
        if FEED_MARK in names:
            return names
        return [name for name in names if self.parser.mapping.may_read(name) or names_kind_of_event(name)]

    def warnings(self) -> list[str]:
        """What looks wrong in all the records so far, although each had one reading. Each is a sentence."""
        return self._warnings.sentences()

    def _parse_in_bulk(self, records: Sequence[Record], now_ms: int, timestamps: Sequence[int]) -> list[Row]:
        rows: list[Row] = []
        for start in range(0, len(records), _SLICE):
            part = slice(start, start + _SLICE)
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


def _split_values(records: Sequence[Record], rows: list[Row]) -> dict[int, Sequence[Record]]:
    """The records in each value that has several lines, by the value's index."""
    split: dict[int, Sequence[Record]] = {}
    for index, (value, row) in enumerate(zip(records, rows, strict=True)):
        if not row and isinstance(value, bytes):
            try:
                if (lines := split_lines(value)) != [value]:
                    split[index] = lines
            except RejectError as error:
                split[index] = [error]
    return split


class _AsJson(Sequence[bytes | None]):
    """The records as bytes. An object is written as JSON only when it is asked for, which few are."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> bytes | None: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[bytes | None]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _AsJson(self._records[index])
        record = self._records[index]
        if isinstance(record, dict):
            return dump_json(record)
        return record if isinstance(record, bytes) else None
