"""Runs of records to chunks. The fast path takes what it can, and `RecordParser` reads the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from adflow.formats.adviser import Watcher
from adflow.formats.frames import FrameReader
from adflow.formats.further import further_fields
from adflow.formats.objects import dump_json
from adflow.formats.record import SKIPPED, Record, RecordParser
from adflow.formats.rejects import RejectError
from adflow.formats.schema import ID_SEPARATOR, UNKNOWN_WIDTH, Chunk, Row, Schema, as_column
from adflow.formats.shapes import Columns
from adflow.formats.times import NO_TIMESTAMP
from adflow.formats.values import split_lines
from adflow.lazy import np, pl
from adflow.settings import Settings

# Fewer records are sooner read one by one.
MIN_RECORDS = 16


class Layout:
    """How the records of one topic or file are laid out. Raises UserError on a bad setting."""

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.schema = schema
        self.parser = RecordParser(schema, settings)
        self.watcher = Watcher(self.parser)

    def parse(
        self,
        source: str,
        partition: int | None,
        offsets: Sequence[int],
        records: Sequence[Record],
        now_ms: int,
        timestamps: Sequence[int] | None = None,
        *,
        values: Sequence[bytes | None] | None = None,
        columns: Iterable[Columns] = (),
    ) -> Chunk:
        """Accept, reject or skip each record. Never raises.

        A Kafka value of several lines is several records. A file, which has no partition, comes already cut
        into records. An optional time that is missing is the entry in `timestamps`, or else `now_ms`.

        Where a library has decoded the records, `values` are the bytes that they came from. Without those, a
        reject shows its object as JSON. `columns` are some of the records, already put in columns.
        """
        values = OnDemand(_as_bytes, records) if values is None else values
        new_chunk = partial(Chunk, self.schema, source, partition, offsets, values, records, pl.DataFrame())
        cells = self.parser.cells
        had_comma = "," in cells.marks_seen
        self._fill(chunk := new_chunk(), now_ms, timestamps or (), columns)
        if cells.saw_doubtful_amount and "," in cells.marks_seen and not had_comma:
            # A decimal comma puts an amount such as 1.200 in doubt, also one that came before it.
            self._fill(chunk := new_chunk(), now_ms, timestamps or (), ())
        self.watcher.look_at(chunk)
        return chunk

    def warnings(self) -> list[str]:
        """What looks wrong in all the records so far, although each had one reading. Each is a sentence."""
        return self.watcher.sentences()

    def _fill(self, chunk: Chunk, now_ms: int, timestamps: Sequence[int], columns: Iterable[Columns]) -> None:
        records = chunk.records
        reader = FrameReader(self.parser, now_ms, timestamps, len(records))
        if len(records) >= MIN_RECORDS:
            for each in columns:
                reader.read_columns(each)
            reader.read_left(records)
        left = {index: records[index] for index in reader.left().tolist()}
        # The fast path takes no value of several lines, so only those that it has left can be such.
        if chunk.partition is not None and not chunk.lines and (lines := _split_values(left)):
            origins = chunk.split(lines)
            self._fill(chunk, now_ms, [timestamps[at] for at in origins] if timestamps else (), ())
            return
        rows = {}
        for index, record in left.items():
            try:
                row = self.parser.parse(record, now_ms, timestamps[index] if timestamps else NO_TIMESTAMP)
            except RejectError as error:
                chunk.rejects.append((index, error.reason, str(error)))
                if error.time_ms is not None:
                    chunk.reject_times[index] = error.time_ms
            else:
                if row is not SKIPPED:
                    rows[index] = row
        parts = reader.parts
        if rows or not parts:
            parts.append((np.array(list(rows), np.int64), _from_rows(self.schema, list(rows.values()))))
        indexes, chunk.frame = _joined(self.schema, parts)
        chunk.accepted = range(len(records)) if len(indexes) == len(records) else indexes.tolist()
        chunk.skipped = len(records) - len(indexes) - len(chunk.rejects)
        chunk.widths = reader.widths
        chunk.widths[list(rows)] = UNKNOWN_WIDTH


def _from_rows(schema: Schema, rows: list[Row]) -> pl.DataFrame:
    columns = [as_column(field, [row[at] for row in rows]) for at, field in enumerate(schema.fields)]
    standard = len(schema.fields)
    further: list[dict[str, str | None]] = [row[standard] if len(row) > standard else {} for row in rows]
    for field in further_fields(schema, set().union(*further)):
        columns.append(as_column(field, [each.get(field.name) for each in further]))
    return pl.DataFrame(columns)


def _joined(schema: Schema, parts: list[tuple[np.ndarray, pl.DataFrame]]) -> tuple[np.ndarray, pl.DataFrame]:
    """The indexes of all the parts' records in order, and their frame as `Chunk` describes it."""
    indexes, frames = np.concatenate([indexes for indexes, _ in parts]), [frame for _, frame in parts]
    frame = pl.concat(frames, how="diagonal") if frames[1:] else frames[0]
    if (np.diff(indexes) < 0).any():
        order = indexes.argsort(kind="stable")
        indexes, frame = indexes[order], frame[order]
    columns = []
    for field in schema.fields + further_fields(schema, frame.columns):
        column = frame.get_column(field.name)
        columns.append(column.str.split(ID_SEPARATOR) if field.kind == "ids" else column)
    return indexes, pl.DataFrame(columns)


def _split_values(records: dict[int, Record]) -> dict[int, Sequence[Record]]:
    """The records in each of these values that has several lines, by the value's index."""
    split: dict[int, Sequence[Record]] = {}
    for index, value in records.items():
        try:
            if isinstance(value, bytes) and (lines := split_lines(value)) != [value]:
                split[index] = lines
        except RejectError as error:
            split[index] = [error]
    return split


def _as_bytes(record: Record) -> bytes | None:
    if isinstance(record, dict):
        return dump_json(record)
    return record if isinstance(record, bytes) else None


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
