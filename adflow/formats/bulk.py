"""The fast path: records of one shape are split together, and then read a column at a time.

It gives the row that `RecordParser` would, or leaves the record to it. It never rejects.
"""

import csv
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import compress, repeat
from operator import eq, itemgetter
from typing import Any, NamedTuple, TypeVar

import orjson

from adflow.formats.columns import ColumnReader, attempt
from adflow.formats.delimited import read_csv
from adflow.formats.objects import MAX_JSON_DEPTH
from adflow.formats.record import MAX_RECORD_BYTES, RecordParser, is_json
from adflow.formats.schema import Row

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)

# Each further shape costs a pass over all records.
_MAX_SHAPES = 12

# Some records, by index, and the cells of each field: None for a field with no column.
_Table = tuple[Sequence[int], list[Sequence[Any] | None]]


class _Shape(NamedTuple):
    separator: str
    # The number of cells, or 0 if each line has to be split by itself.
    width: int = 0


_JSON = _Shape("")


def parse_in_bulk(
    parser: RecordParser, values: Sequence[bytes | None], now_ms: int, timestamps: Sequence[int]
) -> list[Row]:
    """A row for each value; an empty one for each that needs a closer look."""
    rows: list[Row] = [()] * len(values)
    lines = [value or b"" for value in values]
    longest = max(map(len, lines))
    if longest > MAX_RECORD_BYTES:
        lines = [b"" if len(line) > MAX_RECORD_BYTES else line for line in lines]
    lines, joined = _tidy(lines)
    for shape, members in _groups(_shapes(parser, lines, joined)):
        if shape is None:
            continue
        for indexes, table in _tables(parser, shape, members, _take(lines, members)):
            reader = ColumnReader(
                parser.cells, now_ms, _take(timestamps, indexes), longest, is_json=shape == _JSON
            )
            found = reader.rows(parser.schema.fields, table)
            if len(found) == len(rows):
                return found
            for index, row in zip(indexes, found, strict=True):
                rows[index] = row
    return rows


def _tidy(lines: list[bytes]) -> tuple[list[bytes], bytes]:
    """Each value as one line of UTF-8, and all of them joined. Any other is emptied, so it gives no row."""
    joined = b"\n".join(lines)
    if b"\r" in joined or joined.count(b"\n") >= len(lines):
        lines = [line.rstrip(b"\r\n") for line in lines]
        lines = [b"" if ord("\n") in line else line for line in lines]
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
    return bytes(byte for byte in range(256) if byte > 127 or chr(byte) not in separators + '\n\t"{[:')


def _shape(parser: RecordParser, skeleton: str) -> _Shape | None:
    if is_json(skeleton):
        return _JSON if skeleton.count("{") + skeleton.count("[") <= MAX_JSON_DEPTH else None
    separator = parser.splitter.separator(skeleton)
    width = skeleton.count(separator) + 1
    if parser.columns is None:
        return None
    if '"' in skeleton or len(separator.encode()) > 1 or not parser.splitter.allows(separator, width):
        return _Shape(separator)
    if separator == " " and (":" in skeleton or "\t" in skeleton or parser.cells.pattern):
        return _Shape(separator)
    return _Shape(separator, width)


def _tables(
    parser: RecordParser, shape: _Shape, indexes: Sequence[int], lines: Sequence[bytes]
) -> Iterator[_Table]:
    columns = parser.columns or ()
    if shape == _JSON:
        objects = attempt(orjson.loads, lines, {})
        for keys, members in _groups(list(map(tuple, objects))):
            alike = _take(objects, members)
            yield (
                _take(indexes, members),
                [
                    None if at is None else list(map(itemgetter(keys[at]), alike))
                    for at in parser.mapping.find_keys(keys)
                ],
            )
    elif shape.width:
        cells = shape.separator.encode().join(lines).decode().split(shape.separator)
        yield (
            indexes,
            [None if at is None or at >= shape.width else cells[at :: shape.width] for at in columns],
        )
    elif shape.separator in (",", ";", "\t") and (quoted := _quoted_columns(lines, shape.separator)):
        yield (
            indexes,
            [None if at is None or at >= len(quoted) else quoted[at] for at in columns],
        )
    else:
        nothing = [None] * len(parser.schema.fields)
        picked = attempt(lambda line: parser.pick_cells(line.decode(), shape.separator), lines, nothing)
        yield indexes, [[cell or "" for cell in column] for column in zip(*picked, strict=True)]


def _quoted_columns(lines: Sequence[bytes], separator: str) -> list[tuple[str, ...]]:
    """None at all unless each line is one well-formed record, and all are as wide."""
    try:
        records = list(read_csv(map(bytes.decode, lines), separator))
        return list(zip(*records, strict=True)) if len(records) == len(lines) else []
    except (csv.Error, ValueError):
        return []


def _groups(keys: list[_Key]) -> Iterator[tuple[_Key, Sequence[int]]]:
    """The commonest keys, each with the indexes that have it."""
    everything = range(len(keys))
    if keys.count(keys[0]) == len(keys):
        yield keys[0], everything
        return
    for key, count in Counter(keys).most_common(_MAX_SHAPES):
        # For fewer, one record at a time costs less than the pass.
        if count * 100 >= len(keys):
            yield key, list(compress(everything, map(eq, keys, repeat(key))))


def _take(items: Sequence[_Item], indexes: Sequence[int]) -> Sequence[_Item]:
    return items if len(indexes) == len(items) else [items[index] for index in indexes]
