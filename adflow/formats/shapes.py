"""Cuts lines of one shape into columns, with no Python object for each line.

A pattern first picks the lines that are plainly of that shape, so no other line can spoil the cutting.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import orjson

from adflow.formats.record import RecordParser
from adflow.formats.values import MAX_RECORD_BYTES
from adflow.lazy import pl

# A registry's framing, line breaks, a byte-order mark, and what stands for bytes that are no text.
_NEVER = r"\x00\n\r\x{feff}\x{fffd}"

# JSON's string, but for a quote or half a surrogate pair in it, and its other values that need no quotes.
_CODE_POINT = r"(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})"
_STRING = rf'"(?:[^"\\\x00-\x1f\x{{fffd}}]|\\[\\/bfnrt]|\\u{_CODE_POINT})*"'
_NUMBER = r"(?:-?(?:0|[1-9][0-9]{0,17})|[1-9][0-9]{18})(?:\.[0-9]{1,30})?(?:[eE][+-]?[0-9]{1,2})?"
_SCALAR = f"(?:{_NUMBER}|true|false|null)"
_SAMPLES = 16
_MAX_SAMPLE_BYTES = 4096
_MAX_DEPTH = 16
# A shape costs a pass over all lines, so it needs about this many.
_MIN_LINES_OF_SHAPE = 500


class Columns(NamedTuple):
    """Some records of one shape, a column at a time."""

    # Where each record is in its chunk.
    indexes: pl.Series
    # Laid out like one record. In place of each value is a function that gives it for all the records, as a
    # series or a list. UNUSABLE stands for a value that only a whole record can give.
    cells: dict[Any, Any]
    # One of the records, if they are JSON.
    sample: dict[str, Any] | None = None

    def filter(self, is_kept: pl.Series) -> Columns:
        if is_kept.all():
            return self
        return Columns(self.indexes.filter(is_kept), _narrowed(self.cells, is_kept), self.sample)


def _narrowed(cells: Any, is_kept: pl.Series) -> Any:
    if isinstance(cells, dict):
        return {key: _narrowed(inner, is_kept) for key, inner in cells.items()}
    if isinstance(cells, list):
        return [_narrowed(inner, is_kept) for inner in cells]

    def read() -> Any:
        column = cells()
        return column.filter(is_kept) if isinstance(column, pl.Series) else list(compress(column, is_kept))

    return read if callable(cells) else cells


def sample_of(items: Sequence[Any] | pl.Series) -> list[Any]:
    """A few of the items. The prime scatters them, so that shapes which take turns are all seen."""
    return [items[at * 15_485_863 % len(items)] for at in range(_SAMPLES)]


def text_lines(values: Sequence[Any]) -> pl.Series:
    """Raw values as text, without their line ends."""
    raw = pl.Series(values, dtype=pl.Binary)
    try:
        lines = raw.cast(pl.String)
    except pl.exceptions.ComputeError:
        lines = pl.Series([(value or b"").decode(errors="replace") for value in values], dtype=pl.String)
    return lines.str.strip_chars_end("\r\n") if lines.str.ends_with("\n").any() else lines


def cut_delimited(parser: RecordParser, lines: pl.Series, separator: str, width: int) -> Columns | None:
    """The lines that have this separator and this many cells."""
    if len(separator.encode()) > 1 or separator in '"_\r\n' or (separator == " " and parser.cells.pattern):
        return None
    # A separator that comes earlier among the options would win, unless it is in quotes.
    options = parser.splitter.options
    stops = _NEVER + '"' + "".join(map(_escape, options[: options.index(separator) + 1]))
    if separator == " ":
        # A run of blanks is one separator, and a blank before a clock time is none.
        stops += ":"
        rest, quoted = f"[^{stops}\\t]", ""
        cell = f"{rest}+"
    else:
        rest, quoted = f"[^{stops}]", rf'|"(?:[^{_NEVER}"\\]|"")*"'
        cell = f"(?:{rest}*{quoted})"
    first = rf"(?:[^{stops}\x01\s\[{{]{rest}*{quoted})"
    indexes, lines = _matching(lines, _escape(separator).join([first, *[cell] * (width - 1)]))
    if lines.is_empty():
        return None
    table = _split(lines, separator, width, range(width), quote='"')
    return Columns(indexes, {at: partial(table.to_series, at) for at in range(width)})


def cut_json(lines: pl.Series, needed: Callable[[list[str]], list[str]]) -> Iterator[Columns]:
    """The JSON objects of each common shape. Only the keys that `needed` picks have their values."""
    counts: Counter[str] = Counter()
    shapes = {}
    for line in sample_of(lines):
        if line and line[0] == "{" and len(line) <= _MAX_SAMPLE_BYTES:
            with suppress(ValueError):
                shape = _JsonShape(orjson.loads(line), needed)
                shapes[shape.pattern] = shape
                counts[shape.pattern] += 1
    for pattern, count in counts.items():
        if count > 1 and count * len(lines) >= _SAMPLES * _MIN_LINES_OF_SHAPE:
            indexes, alike = _matching(lines, pattern)
            if not alike.is_empty():
                yield Columns(indexes, shapes[pattern].cut(alike), shapes[pattern].sample)


class _JsonShape:
    """Objects with a sample's keys in its order, and with strings where it has them. Raises ValueError.

    Such lines have equally many quotes. Cut at those, each of them has a given value in the same piece.
    """

    def __init__(self, sample: dict[str, Any], needed: Callable[[list[str]], list[str]]) -> None:
        if "schema" in sample and "payload" in sample:
            raise ValueError("its values mean what its own schema says")
        self.sample = sample
        self._needed = needed(list(sample))
        self._quotes = 0
        self._wanted: list[int] = []
        self._pieces: dict[int, pl.Series] = {}
        self.pattern, self._cells = self._walk(sample, [])

    def cut(self, lines: pl.Series) -> dict[str, Any]:
        if self._wanted:
            table = _split(lines, '"', self._quotes + 1, self._wanted, quote=None)
            self._pieces.update(zip(self._wanted, table, strict=True))
        return dict(self._cells)

    def _walk(self, value: Any, path: list[str]) -> tuple[str, Any]:
        """The pattern for values like this one, and what stands for it in `Columns.cells`."""
        if len(path) > _MAX_DEPTH:
            raise ValueError("it is too deep")
        patterns = []
        if isinstance(value, dict):
            cells = {}
            for key, inner in value.items():
                if not key.isprintable() or '"' in key or "\\" in key or "\ufffd" in key:
                    raise ValueError("a key has an escape")
                self._quotes += 2
                pattern, cells[key] = self._walk(inner, [*path, key])
                patterns.append(f'"{_escape(key)}": ?{pattern}')
            return rf"\{{{', ?'.join(patterns)}\}}", cells
        if isinstance(value, list) and value and all(isinstance(item, str | dict) for item in value):
            patterns, items = zip(*(self._walk(item, [*path, ""]) for item in value), strict=True)
            return rf"\[{', ?'.join(patterns)}\]", list(items)
        piece = self._quotes
        read: Callable[[pl.Series], Any]
        if isinstance(value, str):
            pattern, read, piece = _STRING, _strings, piece + 1
            self._quotes += 2
        elif isinstance(value, list):
            pattern, read = rf"\[(?:{_SCALAR}(?:, ?{_SCALAR})*)?\]", _arrays
        elif path[-1] != "time":
            pattern, read = _SCALAR, _scalars
        elif type(value) is int and 0 < value < 10**19:
            # The size of this number decides whether the object counts as standard JSON.
            pattern, read = f"[1-9][0-9]{{{len(str(value)) - 1}}}", _scalars
        else:
            pattern, read = r"(?:[1-9][0-9]{0,17}\.[0-9]{1,30}|null)", _scalars
        if path[0] not in self._needed:
            return pattern, None
        self._wanted.append(piece)
        pieces = self._pieces
        return pattern, lambda: read(pieces[piece])


def _strings(pieces: pl.Series) -> pl.Series:
    joined = pieces.str.join('","').cast(pl.Binary).item()
    return pl.Series(orjson.loads(b'["%b"]' % joined), dtype=pl.String) if b"\\" in joined else pieces


def _scalars(pieces: pl.Series) -> pl.Series | list[Any]:
    texts = pieces.str.strip_chars(":,{}[] ")
    integers = texts.cast(pl.Int64, strict=False)
    return _loaded(texts) if integers.has_nulls() else integers


def _arrays(pieces: pl.Series) -> list[Any]:
    return _loaded(pieces.str.extract(r"\[[^\]]*\]", 0))


def _loaded(texts: pl.Series) -> list[Any]:
    values: list[Any] = orjson.loads(f"[{texts.str.join(',').item()}]")
    return values


def _matching(lines: pl.Series, pattern: str) -> tuple[pl.Series, pl.Series]:
    fits = lines.str.contains(f"^{pattern}$") & (lines.str.len_bytes() < MAX_RECORD_BYTES // 2)
    return fits.arg_true(), lines.filter(fits)


def _split(
    lines: pl.Series, separator: str, width: int, wanted: Sequence[int], quote: str | None
) -> pl.DataFrame:
    # Polars takes text that starts like `x^` for compressed data, so an empty line goes first.
    text = pl.concat([pl.Series([""]), lines]).str.join("\n").cast(pl.Binary).item()
    return pl.read_csv(
        text,
        has_header=False,
        skip_lines=1,
        separator=separator,
        quote_char=quote,
        empty_string_is_null=False,
        schema={str(at): pl.String for at in range(width)},
        columns=list(wanted),
    )


def _escape(text: str) -> str:
    return "".join(each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in text)
