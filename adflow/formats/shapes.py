"""Cuts lines of one shape into columns, with no Python object for each line.

A pattern first picks the lines that are plainly of that shape, so no other line can spoil the cutting.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

import orjson

from adflow.formats.delimited import COMBINED_NAMES, client_of
from adflow.formats.record import RecordParser, is_line
from adflow.formats.values import MAX_RECORD_BYTES
from adflow.lazy import np, pl

# A registry's framing, line breaks, a byte-order mark, and what stands for bytes that are no text.
_NEVER = r"\x00\n\r\x{feff}\x{fffd}"

# JSON's string, but for a quote or half a surrogate pair in it, and its other values that need no quotes.
_CODE_POINT = r"(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})"
_STRING = rf'"(?:[^"\\\x00-\x1f\x{{fffd}}]|\\[\\/bfnrt]|\\u{_CODE_POINT})*"'
_NUMBER = r"(?:-?(?:0|[1-9][0-9]{0,17})|[1-9][0-9]{18})(?:\.[0-9]{1,30})?(?:[eE][+-]?[0-9]{1,2})?"
_SCALAR = f"(?:{_NUMBER}|true|false|null)"
# What a web server writes between two quotes, unless that has a quote too.
_LOGGED = rf'(?:[^"\\{_NEVER}]|\\[^"{_NEVER}])*'

_SAMPLES = 16
_MAX_SAMPLE_BYTES = 4096
_MAX_DEPTH = 16
# A shape costs a pass over all lines, so it needs about this many.
MIN_LINES_OF_SHAPE = 500


class Columns(NamedTuple):
    """Some records of one shape, a column at a time."""

    # Where each record is in its chunk.
    indexes: np.ndarray
    # Laid out like one record. In place of each value is a function that gives it for all the records, as a
    # series or a list. UNUSABLE stands for a value that only a whole record can give. Records that are still
    # text have one such function in place of all.
    cells: Any
    # One of the records, if they are JSON.
    sample: dict[str, Any] | None = None

    def filter(self, is_kept: np.ndarray) -> Columns:
        if is_kept.all():
            return self
        return Columns(self.indexes[is_kept], _narrowed(self.cells, is_kept), self.sample)


def _narrowed(cells: Any, is_kept: np.ndarray) -> Any:
    if isinstance(cells, dict):
        return {key: _narrowed(inner, is_kept) for key, inner in cells.items()}
    if isinstance(cells, list):
        return [_narrowed(inner, is_kept) for inner in cells]

    def read() -> Any:
        column = cells()
        return (
            column.filter(pl.Series(is_kept))
            if isinstance(column, pl.Series)
            else list(compress(column, is_kept))
        )

    return read if callable(cells) else cells


def sample_of(items: Sequence[Any] | pl.Series) -> list[Any]:
    """A few of the items. The prime scatters them, so that shapes which take turns are all seen."""
    return [items[at * 15_485_863 % len(items)] for at in range(_SAMPLES)]


def text_lines(values: Sequence[bytes] | pl.Series) -> pl.Series:
    """Raw values as text, without their line ends."""
    raw = values if isinstance(values, pl.Series) else pl.Series(values, dtype=pl.Binary)
    try:
        lines = raw.cast(pl.String)
    except pl.exceptions.ComputeError:
        lines = pl.Series([(value or b"").decode(errors="replace") for value in values], dtype=pl.String)
    return lines.str.strip_chars_end("\r\n") if (lines[0] or "").endswith("\n") else lines


def common_shapes(parser: RecordParser, lines: pl.Series, *, takes_lines: bool) -> list[Shape]:
    """The shapes that a sample shows to be worth a pass. No line has two of them."""
    counts: Counter[str] = Counter()
    shapes: dict[str, Shape] = {}
    for line in filter(None, sample_of(lines)):
        with suppress(ValueError):
            shape: Shape
            if line[0] == "{" and len(line) <= _MAX_SAMPLE_BYTES:
                shape = JsonShape(orjson.loads(line), parser.mapping.needed_keys)
            elif takes_lines and is_line(line):
                shape = LogShape() if parser.is_combined else _shape_of_line(parser, line)
            else:
                continue
            shapes[shape.pattern] = shape
            counts[shape.pattern] += 1
    enough = max(2, _SAMPLES * MIN_LINES_OF_SHAPE / len(lines))
    return [shape for pattern, shape in shapes.items() if counts[pattern] >= enough]


class LineShape(NamedTuple):
    """Lines with one separator and one number of cells."""

    separator: str
    width: int
    pattern: str

    def cut(self, lines: pl.Series) -> dict[int, Any]:
        """The `Columns.cells` of lines that have this shape."""
        table = _split(lines, self.separator, self.width, range(self.width), quote='"')
        return {at: partial(table.to_series, at) for at in range(self.width)}


def _shape_of_line(parser: RecordParser, line: str) -> LineShape:
    """Raises ValueError if no pattern can tell such lines."""
    separator, width = parser.separator(line), len(parser.split_line(line))
    is_blank = separator == " "
    if len(separator.encode()) > 1 or separator in '"\r\n' or not parser.splitter.is_sure(separator, width):
        raise ValueError("Polars cannot cut it")
    if is_blank and (parser.cells.pattern or ":" in line):
        raise ValueError("a blank may lie within its time")
    # A separator that comes earlier among the options would win, unless it is in quotes.
    options = parser.splitter.options
    stops = _NEVER + '"' + "".join(map(_escape, options[: options.index(separator) + 1]))
    if is_blank:
        # A run of blanks is one separator, and a blank before a clock time is none.
        stops += ":"
        rest, quoted = f"[^{stops}\\t]", ""
        cell = f"{rest}+"
    else:
        rest, quoted = f"[^{stops}]", rf'|"(?:[^{_NEVER}"\\]|"")*"'
        cell = f"(?:{rest}*{quoted})"
    first = rf"(?:[^{stops}\x01\s\[{{]{rest}*{quoted})"
    return LineShape(separator, width, _escape(separator).join([first, *[cell] * (width - 1)]))


class LogShape:
    """Lines of a web server's log that start with an address, and whose request has a method and a path."""

    separator = ""
    pattern = (
        r"(?:[0-9.]+|[0-9a-f:]+) - [0-9A-Za-z_@.-]+ \[[0-9][0-9A-Za-z/:+ -]*\] "
        rf'"[A-Z]+ /{_LOGGED}" [0-9]{{3}} [0-9-]+(?: "{_LOGGED}" "{_LOGGED}"(?: [^{_NEVER}]*)?)?'
    )

    def cut(self, lines: pl.Series) -> dict[int, Any]:
        """As `split_combined`, for the `Columns.cells` of such lines."""
        start, request, figures, referrer, _, agent, rest = lines.str.splitn('"', 7).struct.unnest()
        peer, _, _, time = start.str.splitn(" ", 4).struct.unnest()
        cells = {
            "ip": cache(partial(_clients, peer, rest)),
            "time": lambda: time.str.strip_chars("[] "),
            "request": lambda: request,
            "status": lambda: figures.str.slice(1, 3),
            "referrer": lambda: referrer.fill_null("").replace("-", ""),
            "agent": lambda: agent.fill_null("").replace("-", ""),
            "path": lambda: request.str.extract("/[^ ?]*", 0),
            "method": lambda: request.str.extract("^[A-Z]+", 0),
            "host": lambda: [""] * len(lines),
            "peer": lambda: peer,
        }
        return {at: cells[name] for at, name in enumerate(COMBINED_NAMES)}


def _clients(peers: pl.Series, rests: pl.Series) -> pl.Series:
    """A client is its peer, unless the rest of the line may hold a forwarded address."""
    at = rests.str.contains(r"[0-9]\.[0-9]+\.[0-9]|:").arg_true()
    pairs = zip(peers.gather(at), rests.gather(at), strict=True)
    clients = pl.Series([client_of([], peer, rest[1:]) for peer, rest in pairs], dtype=pl.String)
    return peers.clone().scatter(at, clients) if len(at) else peers


class JsonShape:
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

    def cut(self, lines: pl.Series) -> Any:
        """The `Columns.cells` of lines that have this shape."""
        if self._wanted:
            table = _split(lines, '"', self._quotes + 1, self._wanted, quote=None)
            self._pieces.update(zip(self._wanted, table, strict=True))
        return self._cells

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
                patterns.append(f'"{_escape(key)}" ?: ?{pattern}')
            return rf"\{{ ?{', ?'.join(patterns)} ?\}}", cells
        if isinstance(value, list) and value and all(isinstance(item, str | dict) for item in value):
            patterns, items = zip(*(self._walk(item, [*path, ""]) for item in value), strict=True)
            return rf"\[ ?{', ?'.join(patterns)} ?\]", list(items)
        piece = self._quotes
        read: Callable[[pl.Series], Any]
        if isinstance(value, str):
            pattern, read, piece = _STRING, _strings, piece + 1
            self._quotes += 2
        elif isinstance(value, list):
            pattern, read = rf"\[ ?(?:{_SCALAR}(?:, ?{_SCALAR})* ?)?\]", _arrays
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


Shape = LineShape | LogShape | JsonShape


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


def having_shape(shape: Shape, lines: pl.Series) -> tuple[np.ndarray, pl.Series]:
    """Whether each line has the shape, and those that do."""
    fits = lines.str.contains(f"^{shape.pattern}$") & (lines.str.len_bytes() < MAX_RECORD_BYTES // 2)
    return (fits.fill_null(False) if fits.has_nulls() else fits).to_numpy(), lines.filter(fits)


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


@lru_cache(maxsize=1024)
def _escape(text: str) -> str:
    return "".join(each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in text)
