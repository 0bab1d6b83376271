"""The fastest path: large runs of records go straight into Polars frames.

Like `bulk`, it gives for each record what `RecordParser` would, or leaves the record to it. A cell is taken
as it stands only if it is plainly in its one spelling. `ColumnReader` reads the distinct values of the rest.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from types import NoneType
from typing import Any

from adflow.formats.bulk import BulkReader
from adflow.formats.cells import MAX_ID_CHARACTERS
from adflow.formats.columns import UNUSABLE, ColumnReader, attempt
from adflow.formats.conditions import Condition
from adflow.formats.further import MAX_NOTE_CHARACTERS, PLAIN_ADDRESS, further_fields
from adflow.formats.mapping import Binding, Names
from adflow.formats.paths import Getter, Part, step_into
from adflow.formats.record import SKIPPED, Record, RecordParser
from adflow.formats.records import SLICE, Layout, split_values
from adflow.formats.schema import Chunk, Field, Row, Schema
from adflow.formats.shapes import Columns, cut_delimited, cut_json, text_lines
from adflow.formats.times import MAX_AHEAD_MS, NO_TIMESTAMP
from adflow.formats.values import MAX_RECORD_BYTES
from adflow.lazy import np, pl

# Fewer records are sooner read as rows, since each call to Polars has a fixed cost.
MIN_RECORDS = 1500

_INNER = r"[^\x00-\x1f\x7f-\x9f]"
_EDGE = r"[^\x00-\x1f\x7f-\x9f\s+]"
# By the field's kind: text that is its own value, unless it spells a missing one or is too long.
_PLAIN = {
    # A plus sign before two last digits may mean that a spreadsheet rounded the id.
    "id": rf"{_EDGE}|{_EDGE}(?:{_INNER}*[^\x00-\x1f\x7f-\x9f+]{_INNER}|{_INNER})?{_EDGE}",
    # An agent with no blank may have its blanks encoded.
    "note": rf"{_EDGE}{_INNER}* {_INNER}*{_EDGE}",
    "address": PLAIN_ADDRESS.pattern,
    # An amount such as 1.205 may have a thousands separator.
    "amount": r"0(?:\.[0-9]{0,5}[1-9])?|[1-9][0-9]{0,8}(?:\.(?:[0-9]?|[0-9]{3,5})[1-9])?",
}
_FIRST_OF_13_DIGITS = 10**12


def frame_of(schema: Schema, chunk: Chunk) -> pl.DataFrame:
    """The chunk's accepted records in their order: row i is the record `chunk.accepted[i]`.

    A time is in epoch milliseconds, and every other column is text. The schema's fields come first, and then
    each further field that any of the records was read with, which is null where it is empty.
    """
    return _from_rows(schema, chunk.rows) if chunk.frame is None else chunk.frame


def _from_rows(schema: Schema, rows: list[Row]) -> pl.DataFrame:
    columns = []
    for at, field in enumerate(schema.fields):
        columns.append(pl.Series(field.name, [row[at] for row in rows], _dtype(field)))
    standard = len(schema.fields)
    further: list[dict[str, str | None]] = [row[standard] if len(row) > standard else {} for row in rows]
    for field in further_fields(schema, set().union(*further)):
        columns.append(pl.Series(field.name, [each.get(field.name) for each in further], pl.String))
    return pl.DataFrame(columns)


def _dtype(field: Field) -> type[pl.DataType]:
    return pl.Int64 if field.kind == "time" else pl.String


class FrameLayout(Layout):
    """Gives a large run of records as a chunk with a frame and no rows. Its schema must require the time."""

    def takes(self, count: int) -> bool:
        """Whether so many records become a frame. The first never do, since the warnings learn from them."""
        return count >= MIN_RECORDS and self.watcher.has_seen_first_records

    def _parse(self, chunk: Chunk, now_ms: int, timestamps: Sequence[int] | None) -> Chunk:
        records, count = chunk.records, len(chunk.records)
        if count < MIN_RECORDS:  # A few values may hold many lines.
            count += sum(value.count(b"\n") for value in records if isinstance(value, bytes))
        if not self.takes(count):
            return super()._parse(chunk, now_ms, timestamps)
        return self.parse_chunk(chunk, now_ms, text_lines(records) if records is chunk.values else None)

    def parse_chunk(
        self, chunk: Chunk, now_ms: int, lines: pl.Series | None = None, decoded: Iterable[Columns] = ()
    ) -> Chunk:
        """Fill in a chunk that has only its offsets, values and records.

        `lines` are the records as text, and `decoded` are some of them that a library has put in columns.
        """
        reader = _FrameReader(self.parser, now_ms, len(chunk.records))
        separator, width = self.watcher.usual_shape
        if lines is not None and width:
            reader.read_delimited(lines, separator, width)
        if lines is not None and reader.count_left() >= MIN_RECORDS:
            decoded = cut_json(lines, self.needed_keys)
        for columns in decoded:
            reader.read_decoded(columns)
        chunk.odd = reader.left()
        reader.read_objects(chunk.odd, chunk.records)
        left = reader.left()
        if chunk.partition is not None and not chunk.lines and (parts := split_values(chunk.records, left)):
            chunk.split(parts)
            return self.parse_chunk(chunk, now_ms, text_lines(chunk.values))
        frames, chunk.skipped = reader.frames, reader.skipped
        for frame in frames:
            self.watcher.look_at_frame(frame, chunk.records)
        if left:
            rest = Chunk(chunk.source, chunk.partition, _picked(chunk.offsets, left), ())
            rest.records = _picked(chunk.records, left)
            self._fill(rest, now_ms, [NO_TIMESTAMP] * len(left), may_split=False)
            chunk.rejects = [(left[at], reason, detail) for at, reason, detail in rest.rejects]
            chunk.reject_times = {left[at]: time_ms for at, time_ms in rest.reject_times.items()}
            chunk.skipped += rest.skipped
            if rest.rows:
                indexes = pl.Series("index", _picked(left, rest.accepted), pl.UInt32)
                frames.append(_from_rows(self.schema, rest.rows).with_columns(indexes))
        if frames:
            frame = pl.concat(frames, how="diagonal")
            frame = frame if frame["index"].is_sorted() else frame.sort("index")
            fields = self.schema.fields + further_fields(self.schema, frame.columns)
            chunk.frame = pl.DataFrame([frame[field.name] for field in fields])
            is_whole = len(frame) == len(chunk.records)
            chunk.accepted = range(len(frame)) if is_whole else frame["index"].to_list()
        return chunk


def _picked(items: Sequence[Any], indexes: Sequence[int]) -> Sequence[Any]:
    return list(items) if len(indexes) == len(items) else [items[index] for index in indexes]


class _FrameReader(BulkReader):
    """Fills `frames`, each of which has a column `index` that says where its records are in the chunk."""

    def __init__(self, parser: RecordParser, now_ms: int, count: int) -> None:
        super().__init__(parser, now_ms, ())
        self.frames: list[pl.DataFrame] = []
        self.skipped = 0
        self._is_left = np.ones(count, bool)
        # What `BulkReader` has found in objects, by their fields: the indexes, and then each field's cells.
        self._gathered: dict[tuple[Field, ...], list[list[Any]]] = {}

    def left(self) -> list[int]:
        """The records that are neither in a frame nor skipped."""
        indexes: list[int] = np.flatnonzero(self._is_left).tolist()
        return indexes

    def count_left(self) -> int:
        return int(np.count_nonzero(self._is_left))

    def read_delimited(self, lines: pl.Series, separator: str, width: int) -> None:
        if columns := cut_delimited(self._parser, lines, separator, width):
            self._read_shape(self._parser.bind_line(separator), columns)

    def read_decoded(self, columns: Columns, *, is_unwrapped: bool = False) -> None:
        mapping = self._parser.mapping
        names = mapping.names_of(columns.sample) if columns.sample else Names.OTHER
        binding = mapping.bind_object(tuple(columns.cells), names, is_unwrapped=is_unwrapped)
        self._read_shape(binding, columns, is_unwrapped=is_unwrapped)

    def read_objects(self, indexes: list[int], records: Sequence[Record]) -> None:
        """Records of any shapes, by way of Python's objects."""
        if len(indexes) < MIN_RECORDS:
            return
        self.rows = [()] * len(records)
        records = _picked(records, indexes)
        for start in range(0, len(indexes), SLICE):
            part = slice(start, start + SLICE)
            self.read(indexes[part], records[part], is_json=False, is_unwrapped=False)
        if SKIPPED in self.rows:
            self._skip(pl.Series(list(compress(range(len(self.rows)), self.rows))))
        for fields, (at, *columns) in self._gathered.items():
            self._add(fields, pl.Series(at, dtype=pl.UInt32), columns)

    def _read_lines(self, indexes: Sequence[int], lines: list[bytes], joined: bytes) -> None:
        """Lines of an unusual shape are left to be rows, where the warnings look for lost cells."""
        if not self._parser.takes_header:
            super()._read_lines(indexes, lines, joined)

    def _read_columns(
        self, binding: Binding, indexes: Sequence[int], column_at: Callable[[Any], Any], *, is_typed: bool
    ) -> None:
        if indexes:
            at, *columns = self._gathered.setdefault(
                binding.fields, [[] for _ in range(len(binding.fields) + 1)]
            )
            at += indexes
            for column, getter in zip(columns, binding.getters, strict=True):
                column += getter.read_column(column_at) or [None] * len(indexes)

    def _read_shape(self, binding: Binding, columns: Columns, *, is_unwrapped: bool = False) -> None:
        for condition in binding.conditions:
            verdicts = _verdicts(condition, _column(condition.getter, columns), is_unwrapped)
            self._skip(columns.indexes.filter(~verdicts))
            is_kept = verdicts.fill_null(False)
            if not is_kept.any():
                return
            columns = columns.filter(is_kept)
        if not binding.is_envelope:
            self._add(binding.fields, columns.indexes, [_column(each, columns) for each in binding.getters])
            return
        for part in binding.getters[0].parts:
            inside, _ = _find(part, columns.cells)
            if isinstance(inside, dict) and not part.parameter:
                binding.getters[0].path.was_found = True
                sample = columns.sample and _find(part, columns.sample)[0]
                self.read_decoded(Columns(columns.indexes, inside, sample), is_unwrapped=True)

    def _skip(self, indexes: pl.Series) -> None:
        self._is_left[indexes.to_numpy()] = False
        self.skipped += len(indexes)

    def _add(self, fields: Sequence[Field], indexes: pl.Series, columns: Sequence[Any]) -> None:
        """Check the cells of each field, and keep the records in which all are usable."""
        values, is_unusable = [indexes.alias("index")], np.zeros(len(indexes), bool)
        for field, cells in zip(fields, columns, strict=True):
            typed = cells if isinstance(cells, pl.Series) else _as_series(field, cells, is_unusable)
            if typed is not None and (spelled := _spelled(field, typed)) is not None:
                column = self._read_series(field, typed, spelled, is_unusable)
            else:
                column, unusable = self._read_cells(field, list(cells))
                is_unusable[unusable] = True
            values.append(column.alias(field.name))
        frame = pl.DataFrame(values)
        frame = frame.filter(pl.Series(~is_unusable)) if is_unusable.any() else frame
        if not frame.is_empty():
            self._is_left[frame["index"].to_numpy()] = False
            self.frames.append(frame)

    def _read_series(self, field: Field, cells: pl.Series, spelled: pl.Series, is_unusable: Any) -> pl.Series:
        """The values of the cells. `spelled` has those that they have if they are plain."""
        if field.kind == "time":
            odd = cells.filter(~self._is_plain_time(field, cells, spelled).fill_null(False))
        else:
            distinct = cells.unique(maintain_order=True) if field.recurs or field.kind == "amount" else cells
            texts = distinct.cast(pl.String)
            is_plain = self._is_plain_text(field, texts).fill_null(False)
            if field.kind == "amount":
                # One plain amount with a point shows `Cells` the column's decimal mark.
                is_plain.scatter((is_plain & texts.str.contains(".", literal=True)).arg_true()[:1], False)
            odd = distinct.filter(~is_plain)
        if odd.is_empty():
            return spelled
        odd = odd.unique(maintain_order=True)
        values, unusable = self._read_cells(field, odd.to_list())
        if unusable:
            is_unusable |= cells.is_in(odd.gather(unusable).implode(), nulls_equal=True).to_numpy()
        return cells.replace_strict(odd, values, default=spelled, return_dtype=values.dtype)

    def _read_cells(self, field: Field, cells: list[Any]) -> tuple[pl.Series, list[int]]:
        """The value of each cell, and the indexes of the cells that have none."""
        stamps = [NO_TIMESTAMP] * len(cells)
        reader = ColumnReader(self._parser.cells, self._now_ms, stamps, MAX_RECORD_BYTES, is_typed=True)
        values = list(reader.column(field, cells))
        unusable = [at for at, value in enumerate(values) if value is UNUSABLE] if reader.has_unusable else []
        for at in unusable:
            values[at] = None
        return pl.Series(values, dtype=_dtype(field)), unusable

    def _is_plain_time(self, field: Field, cells: pl.Series, times: pl.Series) -> pl.Series:
        is_plain = (times >= _FIRST_OF_13_DIGITS) & (times <= self._now_ms + MAX_AHEAD_MS)
        if cells.dtype == pl.Datetime:
            return is_plain
        if self._parser.cells.pattern or field.unit == "local":
            return is_plain & False
        return is_plain & (cells.str.len_bytes() == 13) if cells.dtype == pl.String else is_plain

    def _is_plain_text(self, field: Field, texts: pl.Series) -> pl.Series:
        longest = MAX_NOTE_CHARACTERS if field.kind == "note" else MAX_ID_CHARACTERS
        is_plain = texts.str.contains(f"^(?:{_PLAIN[field.kind]})$") & (texts.str.len_bytes() <= longest)
        return is_plain & ~texts.is_in(list(self._parser.cells.missing(field))) & (not field.unit)


def _find(part: Part, cells: dict[Any, Any]) -> tuple[Any, tuple[str, ...]]:
    """What lies along a path in `Columns.cells`, and the steps that lead on into that column's own cells."""
    found, steps = cells.get(part.key), part.steps
    while steps and isinstance(found, dict | list):
        found, steps = step_into(found, steps)
    return found, steps


def _column(getter: Getter, columns: Columns) -> Any:
    """The getter's cell in each record: a series if that is a column as it stands, and otherwise a list."""
    count = len(columns.indexes)
    parts, found = [], []
    for at, part in enumerate(getter.parts):
        read, steps = _find(part, columns.cells)
        if read is UNUSABLE or isinstance(read, list):
            return [UNUSABLE] * count
        parts.append(Part(at, steps, part.parameter))
        found.append(read() if callable(read) else [read] * count)
    getter = getter._replace(parts=tuple(parts))
    if getter.is_plain and isinstance(found[0], pl.Series):
        getter.path.was_sought = True
        getter.path.was_found |= found[0].null_count() < count
        return found[0]
    return getter.read_column(lambda at: list(found[at])) or pl.repeat(
        None, count, dtype=pl.String, eager=True
    )


def _verdicts(condition: Condition, cells: Any, is_unwrapped: bool) -> pl.Series:
    """Whether each cell meets the condition. Null if that takes a closer look."""

    def holds(cell: Any) -> bool | None:
        # Columns do not show in which records an object is null, be it this cell or the envelope's content.
        may_be_null = isinstance(cell, dict) or (is_unwrapped and cell is None)
        return None if may_be_null and not condition.test else condition.holds(cell)

    if isinstance(cells, pl.Series) and (cells.dtype == pl.String or cells.dtype.is_integer()):
        distinct = cells.unique(maintain_order=True)
        verdicts = pl.Series(attempt(holds, distinct, None), dtype=pl.Boolean)
        return cells.replace_strict(distinct, verdicts, return_dtype=pl.Boolean)
    return pl.Series(attempt(holds, cells, None), dtype=pl.Boolean)


def _as_series(field: Field, cells: Sequence[Any], is_unusable: Any) -> pl.Series | None:
    """Cells of one simple type as a series, or None. A few cells of other types are marked as unusable."""
    kinds = set(map(type, cells)) - {NoneType}
    if len(kinds) > 1 and (rare := _rare_types(cells)):
        is_rare = [type(cell) in rare for cell in cells]
        is_unusable |= np.array(is_rare)
        cells, kinds = [None if odd else cell for cell, odd in zip(cells, is_rare, strict=True)], kinds - rare
    try:
        if kinds <= {str} or kinds == {int}:
            return pl.Series(cells, dtype=pl.Int64 if int in kinds else pl.String)
        if kinds <= {int, float} and field.kind == "amount":
            return pl.Series(cells, dtype=pl.Float64)
    except (UnicodeError, OverflowError, TypeError):
        pass  # Half a surrogate pair, or a huge number.
    return None


def _rare_types(cells: Sequence[Any]) -> set[type]:
    counts = Counter(map(type, cells))
    return {kind for kind, count in counts.items() if count * 20 < len(cells)} - {NoneType}


def _spelled(field: Field, cells: pl.Series) -> pl.Series | None:
    """What each cell means if it is plain. None if no cell of this type is."""
    kind = cells.dtype
    if field.kind == "time" and isinstance(kind, pl.Datetime):
        return cells.dt.epoch("ms") if kind.time_zone else None
    is_number = kind.is_integer() or (kind == pl.Float64 and field.kind == "amount")
    return cells.cast(_dtype(field), strict=False) if is_number or kind == pl.String else None
