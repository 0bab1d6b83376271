"""Reads a whole column of cells at once. Ordinary cells take a shortcut; `Cells` judges all others."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime, tzinfo
from itertools import filterfalse, repeat
from operator import setitem
from typing import Any, TypeVar

import orjson

from adflow.formats.cells import MAX_ID_CHARACTERS, Cells
from adflow.formats.further import (
    MAX_NOTE_CHARACTERS,
    PLAIN_ADDRESS,
    decode_agent,
    is_doubtful,
    parse_address,
)
from adflow.formats.rejects import RejectError
from adflow.formats.schema import Field, Row
from adflow.formats.times import (
    EARLIEST_MS,
    EPOCH,
    MAX_AHEAD_MS,
    MICROSECONDS_FROM,
    MILLISECOND,
    MILLISECONDS_FROM,
    default_time,
    epoch_to_ms,
)

_Item = TypeVar("_Item")

# Stands in for a value that could not be read. Its record is left to `RecordParser`, which says why.
UNUSABLE = object()
_MAX_RECENT = 1 << 15
_recent: dict[Any, Any] = {}
_NAIVE_EPOCH = EPOCH.replace(tzinfo=None)
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_ISO_SHAPE = re.compile(rb"0000-00-00([T ]00:00(:00(\.0{1,9})?)?(Z|[+-]00:?00)?)?")
_LONE_DIGIT_SHAPE = re.compile(rb"[- ]0\b")
_BEFORE_LONE_DIGIT = re.compile(r"(?<=[- ])(?=\d\b)", re.ASCII)


def attempt(
    function: Callable[[_Item], Any],
    items: Iterable[_Item],
    otherwise: Any,
    error: type[Exception] = ValueError,
) -> list[Any]:
    """Map at full speed, with `otherwise` for each item that raises the error."""
    results: list[Any] = []
    remaining = map(function, items)
    while True:
        try:
            results.extend(remaining)
        except error:
            results.append(otherwise)
        else:
            return results


def _shared(values: Sequence[Any]) -> list[Any]:
    """Replace each value by an equal one that was seen lately. `sys.intern` would keep them for ever."""
    if len(_recent) > _MAX_RECENT:
        _recent.clear()
    return list(map(_recent.setdefault, values, values))


def _as_dicts(fields: Sequence[Field], columns: Sequence[Sequence[Any]]) -> list[dict[str, Any]]:
    """Copying a dict and filling it a column at a time is twice as fast as building each from pairs."""
    dicts = list(map(dict.copy, repeat(dict.fromkeys(field.name for field in fields), len(columns[0]))))
    for field, column in zip(fields, columns, strict=True):
        deque(map(setitem, dicts, repeat(field.name), column), maxlen=0)
    return dicts


class ColumnReader:
    """Reads the columns of some records, each of which has an entry in `timestamps`.

    No cell is longer than `longest`. Unless `is_typed`, every cell is text.
    """

    def __init__(
        self, cells: Cells, now_ms: int, timestamps: Sequence[int], longest: int, *, is_typed: bool
    ) -> None:
        self._cells = cells
        self._now_ms = now_ms
        self._timestamps = timestamps
        self._longest = longest
        self._is_typed = is_typed
        self.has_unusable = False

    def rows(
        self, fields: Sequence[Field], standard: int, table: Sequence[Sequence[Any] | None]
    ) -> list[Row]:
        """The row of each record, or an empty one if a cell of it is unusable.

        The first `standard` fields are the schema's, and any others are further fields.
        """
        columns, doubtful = [], []
        for field, cells in zip(fields, table, strict=True):
            self.has_unusable = False
            columns.append(self.column(field, cells))
            if self.has_unusable:
                doubtful.append(columns[-1])
        if further := fields[standard:]:
            columns[standard:] = [_as_dicts(further, columns[standard:])]
        rows: list[Row] = list(zip(*columns, strict=True))
        for column in doubtful:
            for index in [index for index, value in enumerate(column) if value is UNUSABLE]:
                rows[index] = ()
        return rows

    def column(self, field: Field, cells: Sequence[Any] | None) -> Sequence[Any]:
        """The value of each cell, or UNUSABLE. None stands for a column that the records lack."""
        values: Sequence[Any]
        if cells is None:
            values = [self._read(field, None)] * len(self._timestamps)
        elif field.kind == "time":
            values = self._times(field, cells)
        elif (texts := self._as_texts(field, cells)) is None:
            has_gap = any(cell is None for cell in cells)
            absent = self._read(field, None) if has_gap else None
            values = [absent if cell is None else self._read(field, cell) for cell in cells]
        elif field.kind in ("id", "text"):
            values = self._ids(field, texts)
            if field.recurs:
                values = _shared(values)
        elif field.kind == "note":
            values = _shared(self._notes(field, texts))
        elif field.kind == "address":
            values = self._addresses(field, texts)
        elif field.kind == "amount":
            # Amounts such as 1.200 come last, since the others may show what the point means.
            distinct = sorted(dict.fromkeys(texts), key=lambda cell: type(cell) is str and is_doubtful(cell))
            values = self._replace(field, texts, distinct)
        else:
            values = self._replace(field, texts, set(texts))
        if field.kind == "time" and not field.required:
            return self._with_default_times(values)
        return values

    def _as_texts(self, field: Field, cells: Sequence[Any]) -> Sequence[str] | None:
        """The cells as the text that means the same, if there is such a text for all."""
        kinds = set(map(type, cells)) if self._is_typed else {str}
        if kinds == {str}:
            return cells
        if field.kind == "amount":
            # A number is read as it is, since only text can have a thousands separator.
            return cells if kinds <= {str, int, float, type(None)} else None
        if kinds <= {str, type(None)} or (field.kind != "note" and kinds <= {str, int, type(None)}):
            return ["" if cell is None else f"{cell}" for cell in cells]
        return None

    def _notes(self, field: Field, cells: Sequence[str]) -> Sequence[Any]:
        odd = {
            cell
            for cell in set(cells)
            if len(cell) > MAX_NOTE_CHARACTERS
            or not cell.isprintable()
            or decode_agent(cell.strip(" ")) != cell
        }
        return self._replace(field, cells, odd | self._cells.missing(field))

    def _addresses(self, field: Field, cells: Sequence[str]) -> Sequence[Any]:
        missing = self._cells.missing(field)
        others = set(filterfalse(PLAIN_ADDRESS.fullmatch, cells))
        values = {cell: parse_address(cell) or self._read(field, cell) for cell in others}
        values |= dict.fromkeys(missing)
        return list(map(values.get, cells, cells))

    def _ids(self, field: Field, cells: Sequence[str]) -> Sequence[Any]:
        joined = "".join(cells)
        if " " in joined:
            cells = [cell.strip(" ") for cell in cells]
        missing = self._cells.missing(field)
        # Searching the joined cells for a few characters is much faster than looking up each cell.
        may_be_missing = not all(cells) or any(
            all(map(joined.__contains__, text)) for text in missing if text
        )
        odd = set(missing.intersection(cells) if may_be_missing else ())
        if not joined.isprintable():
            odd.update(filterfalse(str.isprintable, cells))
        if "+" in joined:
            odd.update(cell for cell in cells if "+" in cell)
        if self._longest > MAX_ID_CHARACTERS and max(map(len, cells)) > MAX_ID_CHARACTERS:
            odd.update(cell for cell in cells if len(cell) > MAX_ID_CHARACTERS)
        return self._replace(field, cells, odd) if odd else cells

    def _times(self, field: Field, cells: Sequence[Any]) -> Sequence[Any]:
        kinds = set(map(type, cells)) if self._is_typed else {str}
        if kinds == {datetime} and all(cell.tzinfo for cell in cells):
            times: Sequence[int] = [(cell - EPOCH) // MILLISECOND for cell in cells]
        elif field.unit == "local" or self._cells.has_digit_pattern:
            times = [0] * len(cells)
        elif int in kinds or self._cells.pattern:
            times = cells if kinds == {int} else [cell if type(cell) is int else 0 for cell in cells]
            times = times if self._cells.pattern else _to_milliseconds(times)
        else:
            texts = cells if kinds == {str} else [cell if type(cell) is str else "" for cell in cells]
            if sum(map(str.isdecimal, texts[:9])) * 2 > len(texts[:9]):
                times = _to_milliseconds(_epoch_numbers(texts))
            else:
                times = _calendar_times(texts, self._cells.zone_of(field))
        latest_ms = self._now_ms + MAX_AHEAD_MS
        if min(times) >= EARLIEST_MS and max(times) <= latest_ms:
            return times
        known: dict[str, Any] = {}

        def read(cell: Any) -> Any:
            if type(cell) is not str:
                return self._read(field, cell)
            if cell not in known:
                known[cell] = self._read(field, cell)
            return known[cell]

        pairs = zip(times, cells, strict=True)
        return [time if EARLIEST_MS <= time <= latest_ms else read(cell) for time, cell in pairs]

    def _with_default_times(self, times: Sequence[Any]) -> Sequence[Any]:
        if None not in times:
            return times
        distinct = list(set(self._timestamps))
        found = attempt(lambda stamp: default_time(stamp, self._now_ms), distinct, UNUSABLE)
        defaults = dict(zip(distinct, found, strict=True))
        self.has_unusable |= UNUSABLE in found
        pairs = zip(times, self._timestamps, strict=True)
        return [defaults[stamp] if time is None else time for time, stamp in pairs]

    def _replace(self, field: Field, cells: Sequence[str], odd: Iterable[str]) -> list[Any]:
        values = {cell: self._read(field, cell) for cell in odd}
        return list(map(values.get, cells, cells))

    def _read(self, field: Field, cell: Any) -> Any:
        try:
            value = cell if cell is UNUSABLE else self._cells.read(field, cell, self._now_ms)
        except RejectError:
            value = UNUSABLE
        self.has_unusable |= value is UNUSABLE
        return value


def _to_milliseconds(numbers: Sequence[int]) -> Sequence[int]:
    # If only later numbers are this large, they stay out of range, and `Cells` reads them.
    if numbers[0] >= MICROSECONDS_FROM:
        return list(map(epoch_to_ms, numbers))
    if min(numbers) >= MILLISECONDS_FROM:
        return numbers
    return [number * 1000 if number < MILLISECONDS_FROM else number for number in numbers]


def _epoch_numbers(cells: Sequence[str]) -> list[int]:
    """The number in each cell of plain digits, and 0 for any other."""
    if "".join(cells).encode(errors="replace").isdigit():
        # orjson is twice as fast as int(). It refuses an empty cell and leading zeros.
        with suppress(ValueError):
            numbers: list[int] = orjson.loads(f"[{','.join(cells)}]")
            return numbers
    return [int(cell) if len(cell) < 20 and cell.isdecimal() and cell.isascii() else 0 for cell in cells]


def _calendar_times(cells: Sequence[str], zone: tzinfo) -> list[int]:
    """The milliseconds of each cell that is nearly ISO 8601, and 0 for any other."""
    text = "\n".join(cells).replace("/", "-")
    shapes = _digit_shapes(text)
    if any(_LONE_DIGIT_SHAPE.search(shape) for shape in set(shapes)):
        text = _BEFORE_LONE_DIGIT.sub("0", text)
        shapes = _digit_shapes(text)
    if len(shapes) != len(cells):
        return [0] * len(cells)
    lines = text.split("\n")
    if unknown := set(filterfalse(_ISO_SHAPE.fullmatch, set(shapes))):
        lines = ["" if shape in unknown else line for line, shape in zip(lines, shapes, strict=True)]
    offset: Callable[[datetime], Any] = zone.utcoffset
    return [
        (moment - EPOCH if moment.tzinfo else moment - _NAIVE_EPOCH - offset(moment)) // MILLISECOND
        for moment in attempt(datetime.fromisoformat, lines, EPOCH)
    ]


def _digit_shapes(text: str) -> list[bytes]:
    return text.encode(errors="replace").translate(_DIGITS_TO_ZERO).split(b"\n")
