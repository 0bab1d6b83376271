"""The fast path: records of one shape are split together, and then read a column at a time.

For each record it gives what `RecordParser` would, or leaves the record to it. It never rejects.
"""

import csv
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import compress, repeat
from operator import eq, itemgetter, not_
from typing import Any, NamedTuple, TypeVar

from adflow.formats.columns import ColumnReader, attempt
from adflow.formats.conditions import Condition
from adflow.formats.delimited import read_csv
from adflow.formats.mapping import Binding, Names
from adflow.formats.objects import load_all
from adflow.formats.record import SKIPPED, Record, RecordParser
from adflow.formats.rejects import RejectError
from adflow.formats.schema import Row
from adflow.formats.values import MAX_RECORD_BYTES, is_json, unframe

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)

# Each further shape costs a pass over all records.
_MAX_SHAPES = 12
# Parsed JSON is bulky, and only so many bytes of it stay in the processor's cache.
_JSON_SLICE_BYTES = 100_000

# Gives the cells that some records have at one key, or in one column.
_ColumnAt = Callable[[Any], Sequence[Any]]


class _Shape(NamedTuple):
    separator: str
    # The number of cells, or 0 if each line has to be split by itself.
    width: int = 0


def parse_in_bulk(
    parser: RecordParser, records: Sequence[Record], now_ms: int, timestamps: Sequence[int]
) -> list[Row]:
    """A row or SKIPPED for each record, and an empty row for each that needs a closer look."""
    reader = BulkReader(parser, now_ms, timestamps)
    reader.read(range(len(records)), records, is_json=False, is_unwrapped=False)
    return reader.rows


class BulkReader:
    """Fills `rows`. Each method takes some records together with their indexes in `rows`."""

    def __init__(self, parser: RecordParser, now_ms: int, timestamps: Sequence[int]) -> None:
        self._parser = parser
        self._now_ms = now_ms
        self._timestamps = timestamps
        # No cell of any record is longer than this.
        self._longest = MAX_RECORD_BYTES
        self.rows: list[Row] = [()] * len(timestamps)

    def read(
        self, indexes: Sequence[int], records: Sequence[Any], *, is_json: bool, is_unwrapped: bool
    ) -> None:
        """Read raw values and objects. `is_json` says that the objects among them came from JSON."""
        for kind, members in _groups(list(map(type, records))):
            at, alike = _take(indexes, members), _take(records, members)
            if kind is dict:
                self._read_objects(at, alike, is_json=is_json, is_unwrapped=is_unwrapped)
            elif kind is bytes:
                self._read_values(at, list(alike), is_unwrapped=is_unwrapped)
            elif kind is str and is_unwrapped:
                self._read_values(
                    at, [text.encode(errors="surrogatepass") for text in alike], is_unwrapped=True
                )

    def _read_values(self, indexes: Sequence[int], values: list[bytes], *, is_unwrapped: bool) -> None:
        longest = max(map(len, values))
        if len(values) == len(self.rows):
            self._longest = longest
        if longest > MAX_RECORD_BYTES:
            values = [b"" if len(value) > MAX_RECORD_BYTES else value for value in values]
        joined = b"\n".join(values)
        if (b"\0" in joined or b"\1" in joined) and not is_unwrapped:
            values = attempt(unframe, values, b"")
            joined = b"\n".join(values)
        if b"{" in joined:
            are_json = list(map(bytes.startswith, values, repeat(b"{")))
            at, texts = list(compress(indexes, are_json)), list(compress(values, are_json))
            size = max(_JSON_SLICE_BYTES * len(values) // len(joined), 100)
            for start in range(0, len(texts), size):
                part = slice(start, start + size)
                self.read(at[part], load_all(texts[part]), is_json=True, is_unwrapped=is_unwrapped)
            if all(are_json):
                return
            are_text = list(map(not_, are_json))
            indexes, values = list(compress(indexes, are_text)), list(compress(values, are_text))
            joined = b"\n".join(values)
        if values and (is_unwrapped or not self._parser.mapping.unwrap):
            self._read_lines(indexes, *_tidy(values, joined))

    def _read_lines(self, indexes: Sequence[int], lines: list[bytes], joined: bytes) -> None:
        parser = self._parser
        try:
            binding = parser.bind_line()
        except RejectError:
            return
        is_typed = any(getter.parts and not getter.is_plain for getter in binding.getters)
        shapes: list[_Shape | None]
        shapes = [_Shape("")] * len(lines) if parser.is_combined else _shapes(parser, lines, joined)
        if binding.conditions:
            # A blank line is a reject, so it must not be skipped for lack of a column.
            shapes = [
                shape if line.decode().strip() else None for shape, line in zip(shapes, lines, strict=True)
            ]
        for shape, members in _groups(shapes):
            if shape is not None:
                binding = parser.bind_line(shape.separator)
                at, column_at = _split(parser, shape, _take(indexes, members), _take(lines, members))
                at, column_at = self._filter(binding.conditions, at, column_at)
                self._read_columns(binding, at, column_at, is_typed=is_typed)

    def _read_objects(
        self, indexes: Sequence[int], objects: Sequence[Any], *, is_json: bool, is_unwrapped: bool
    ) -> None:
        mapping = self._parser.mapping
        keys = list(map(tuple, objects))
        distinct = keys[:1] if keys.count(keys[0]) == len(keys) else set(keys)
        if is_json and any(map(mapping.may_be_standard, distinct)):
            shapes = list(zip(keys, map(mapping.names_of, objects), strict=True))
        else:
            shapes = list(zip(keys if len(distinct) > 1 else distinct, repeat(Names.OTHER)))
        # Objects that differ only in keys that nothing reads have equal bindings, and are read together.
        numbers: dict[Binding, int] = {}
        number_of = {
            shape: numbers.setdefault(mapping.bind_object(*shape, is_unwrapped=is_unwrapped), len(numbers))
            for shape in dict.fromkeys(shapes)
        }
        bindings = list(numbers)
        each_number = list(map(number_of.__getitem__, shapes)) if bindings[1:] else [0] * len(keys)
        for number, members in _groups(each_number):
            binding = bindings[number]
            column_at = partial(_object_column, _take(objects, members))
            at, kept_at = self._filter(binding.conditions, _take(indexes, members), column_at)
            if not binding.is_envelope:
                self._read_columns(binding, at, kept_at, is_typed=True)
            elif at and (inside := binding.getters[0].read_column(kept_at)):
                self.read(at, inside, is_json=is_json, is_unwrapped=True)

    def _filter(
        self, conditions: Sequence[Condition], indexes: Sequence[int], column_at: _ColumnAt
    ) -> tuple[Sequence[int], _ColumnAt]:
        """Mark the records that fail a condition as skipped, and give those that meet them all."""
        for condition in conditions:
            if not indexes:
                break
            cells = condition.getter.read_column(column_at) or [None] * len(indexes)
            if set(map(type, cells)) == {str}:
                distinct = list(set(cells))
                verdict_of = dict(zip(distinct, attempt(condition.holds, distinct, None), strict=True))
                verdicts = list(map(verdict_of.__getitem__, cells))
            else:
                verdicts = attempt(condition.holds, cells, None)
            for index in compress(indexes, map(eq, verdicts, repeat(False))):
                self.rows[index] = SKIPPED
            indexes = list(compress(indexes, verdicts))
            column_at = partial(_kept_column, column_at, verdicts)
        return indexes, column_at

    def _read_columns(
        self, binding: Binding, indexes: Sequence[int], column_at: _ColumnAt, *, is_typed: bool
    ) -> None:
        if not indexes:
            return
        timestamps = _take(self._timestamps, indexes)
        reader = ColumnReader(self._parser.cells, self._now_ms, timestamps, self._longest, is_typed=is_typed)
        column_at = cache(column_at)  # Several paths often start at one key.
        columns = [getter.read_column(column_at) for getter in binding.getters]
        rows = reader.rows(binding.fields, len(self._parser.schema.fields), columns)
        if len(rows) == len(self.rows):
            self.rows = rows
        else:
            for index, row in zip(indexes, rows, strict=True):
                self.rows[index] = row


def _object_column(objects: Sequence[Any], key: str) -> Sequence[Any]:
    return list(map(itemgetter(key), objects))


def _kept_column(column_at: _ColumnAt, keep: Sequence[object], key: Any) -> Sequence[Any]:
    return list(compress(column_at(key), keep))


def _tidy(lines: list[bytes], joined: bytes) -> tuple[list[bytes], bytes]:
    """Each value as one line of UTF-8, and all of them joined. Any other is emptied, so it gives no row."""
    if b"\r" in joined or joined.count(b"\n") >= len(lines):
        lines = [line.rstrip(b"\r\n") for line in lines]
        lines = [b"" if ord("\n") in line or ord("\r") in line else line for line in lines]
        joined = b"\n".join(lines)
    text = joined.decode(errors="replace")
    if "\ufffd" in text or "\ufeff" in text:
        pairs = zip(lines, text.split("\n"), strict=True)
        lines = [b"" if "\ufffd" in decoded or "\ufeff" in decoded else line for line, decoded in pairs]
        joined = b"\n".join(lines)
    return lines, joined


def _shapes(parser: RecordParser, lines: list[bytes], joined: bytes) -> list[_Shape | None]:
    """Judge each line by its skeleton: what is left of it without the characters that are only text."""
    skeletons = joined.translate(None, _text_bytes("".join(parser.splitter.options)))
    first = skeletons.partition(b"\n")[0]
    if skeletons + b"\n" == (first + b"\n") * len(lines):
        distinct = {first: _shape(parser, first.decode())}
        shapes = [distinct[first]] * len(lines)
    else:
        each = skeletons.split(b"\n")
        distinct = {skeleton: _shape(parser, skeleton.decode()) for skeleton in set(each)}
        shapes = list(map(distinct.__getitem__, each))
    uses_blanks = any(shape and shape.separator == " " for shape in distinct.values())
    if uses_blanks and b"  " in b" %b " % joined.replace(b"\n", b" "):
        for index, (line, shape) in enumerate(zip(lines, shapes, strict=True)):
            if shape and shape.separator == " " and (b"  " in line or line.strip(b" ") != line):
                shapes[index] = _Shape(" ")
    return shapes


@lru_cache
def _text_bytes(separators: str) -> bytes:
    return bytes(byte for byte in range(256) if byte > 127 or chr(byte) not in separators + '\n\t"{:')


def _shape(parser: RecordParser, skeleton: str) -> _Shape | None:
    if is_json(skeleton):
        return None
    separator = parser.splitter.separator(skeleton)
    width = skeleton.count(separator) + 1
    if '"' in skeleton or len(separator.encode()) > 1 or not parser.splitter.allows(separator, width):
        return _Shape(separator)
    if separator == " " and (":" in skeleton or "\t" in skeleton or parser.cells.pattern):
        return _Shape(separator)
    return _Shape(separator, width)


def _split(
    parser: RecordParser, shape: _Shape, indexes: Sequence[int], lines: Sequence[bytes]
) -> tuple[Sequence[int], _ColumnAt]:
    """The indexes of the lines that could be split, and their columns. A column past the end is empty."""
    separator, width = shape
    if width:
        cells = separator.encode().join(lines).decode().split(separator)
        return indexes, lambda at: cells[at::width] if at < width else [""] * len(lines)
    if separator in (",", ";", "\t") and (quoted := _quoted_columns(lines, separator)):
        return indexes, lambda at: quoted[at] if at < len(quoted) else [""] * len(lines)
    split = attempt(lambda line: parser.split_line(line.decode(), separator), lines, None)
    indexes, split = list(compress(indexes, split)), list(filter(None, split))
    return indexes, lambda at: [cells[at] if at < len(cells) else "" for cells in split]


def _quoted_columns(lines: Sequence[bytes], separator: str) -> list[tuple[str, ...]]:
    """The columns of quoted lines, if each line is one record of proper CSV and all are equally wide."""
    if b'\\"' in b"".join(lines):
        return []
    try:
        records = list(read_csv(map(bytes.decode, lines), separator))
        return list(zip(*records, strict=True)) if len(records) == len(lines) else []
    except (csv.Error, ValueError):
        return []


def _groups(keys: list[_Key]) -> Iterator[tuple[_Key, Sequence[int]]]:
    """The commonest keys, each with the indexes that have it."""
    everything = range(len(keys))
    if keys and keys.count(keys[0]) == len(keys):
        yield keys[0], everything
        return
    for key, count in Counter(keys).most_common(_MAX_SHAPES):
        # A rarer key is left out, since reading its records one at a time costs less than this pass.
        if count * 100 >= len(keys):
            yield key, list(compress(everything, map(eq, keys, repeat(key))))


def _take(items: Sequence[_Item], indexes: Sequence[int]) -> Sequence[_Item]:
    return items if len(indexes) == len(items) else [items[index] for index in indexes]
