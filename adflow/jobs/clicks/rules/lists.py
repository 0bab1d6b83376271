"""A list file's text to its items, as people, spreadsheets and publishers of block lists write it."""

import re
from collections.abc import Callable, Iterator
from io import StringIO
from itertools import chain, islice
from typing import TypeVar

from adflow.errors import UserError
from adflow.formats.cells import BLANKS
from adflow.formats.delimited import split
from adflow.formats.mapping import fold
from adflow.formats.rejects import quote
from adflow.jobs.clicks.rules.ranges import Range, parse_range

T = TypeVar("T")

# A title and a header may take this many lines.
_TOP_LINES = 10
# A spreadsheet writes an empty row as separators, and DOS ends a file with 0x1a.
_EMPTY_ROW = re.compile(rf'[{BLANKS},;"\x1a]*')
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*["{])')
_ADDRESS_LIKE = re.compile(
    r"\d+(\.[\d*]+){3}\S*|[\d.]*\.\d+\.\d+/\S*|[\da-f:]*(::|(:[\da-f]+){3})\S*", re.IGNORECASE
)
_BETWEEN_WORDS = re.compile(r'[\s,;|"]+')
_DASH = re.compile(r"\s?[-\N{EN DASH}]\s?")
# Lists of ranges have notes after # or ;, and some put them right after the range.
_NOTE_AFTER_RANGE = re.compile(r"#.*|\s;\s.*")
_NOTE_AFTER_VALUE = re.compile(r'\s#\s[^"]*$')
# adflow's CSV exports put an apostrophe before text that a spreadsheet would run as a formula.
_GUARD = re.compile(r"^'(?='*\s*[=+\-@＝＋－＠])")


def read_ranges(name: str, text: str) -> Iterator[Range]:
    """The one range on each line. Other columns and notes are left out. Raises UserError."""
    lines = _lines(name, text)
    top = list(islice(lines, _TOP_LINES))
    first = next((at for at, (_, line) in enumerate(top) if _addresses_in(line)), 0)
    # Words above the first range are a title or a header, but digits and dots are a damaged range.
    heading = [(number, line) for number, line in top[:first] if not re.search(r"[^\W\d]", line)]
    return _each(name, chain(heading, top[first:], lines), _range_in)


def read_values(name: str, text: str, field: str, read: Callable[[str], T]) -> Iterator[T]:
    """The value on each line, or in the column that a header names as the field. Raises UserError."""
    lines = _lines(name, text)
    top = list(islice(lines, _TOP_LINES))
    for index, (_, line) in enumerate(top):
        if header := _find_column(line, field):
            return _column(name, chain(top[index + 1 :], lines), header, read)
    return _each(name, chain(top, lines), lambda line: read(_only_value(line, field)))


def _lines(name: str, text: str) -> Iterator[tuple[int, str]]:
    if _JSON_START.match(text.removeprefix("\ufeff")):
        raise UserError(f"{name} is JSON; save it with one item on each line")
    for number, line in enumerate(StringIO(text, newline=None), 1):
        line = line.removeprefix("\ufeff").removesuffix("\n")
        if not _EMPTY_ROW.fullmatch(line) and not line.lstrip(BLANKS).startswith(("#", "; ")):
            yield number, line


def _each(name: str, lines: Iterator[tuple[int, str]], read: Callable[[str], T]) -> Iterator[T]:
    for number, line in lines:
        try:
            yield read(line)
        except ValueError as error:
            raise UserError(f"{name}, line {number}: {error}") from None


def _range_in(line: str) -> Range:
    try:
        return parse_range(line)
    except ValueError:
        if not (found := _addresses_in(line)):
            raise
    if len(found) > 1:
        raise ValueError(
            f"{quote(line, 80)} has several addresses; put one on each line, or write a range as "
            "192.0.2.10-192.0.2.20"
        )
    return parse_range(found[0])


def _addresses_in(line: str) -> list[str]:
    words = _BETWEEN_WORDS.split(_DASH.sub("-", _NOTE_AFTER_RANGE.sub("", line[:1000])))
    return [word for word in words if _ADDRESS_LIKE.fullmatch(word)]


def _find_column(line: str, field: str) -> tuple[str, int, int] | None:
    """If the line is a header: its separator, the field's column, and the number of columns."""
    name = fold(field)
    names = {name, f"{name}s", f"{name}id", f"{name}ids", f"{name}address", f"user{name}"}
    separator = max("\t;,", key=line.count)
    cells = [fold(cell.strip('" ')) for cell in line[:10_000].split(separator)]
    at = next((at for at, cell in enumerate(cells) if cell in names), None)
    return None if at is None else (separator, at, len(cells))


def _column(
    name: str, rows: Iterator[tuple[int, str]], header: tuple[str, int, int], read: Callable[[str], T]
) -> Iterator[T]:
    """A row whose cell is empty, as in an export with clicks that have no such field, lists nothing."""
    values = _each(name, rows, lambda row: [read(cell)] if (cell := _cell(row, *header).strip()) else [])
    return chain.from_iterable(values)


def _cell(line: str, separator: str, at: int, width: int) -> str:
    if width == 1 and not line.startswith('"'):
        return line
    cells = split(line, separator)
    if len(cells) <= at or any(cells[width:]):
        raise ValueError(f"{quote(line, 80)} does not have the header's {width} columns")
    return _GUARD.sub("", cells[at])


def _only_value(line: str, field: str) -> str:
    line = _NOTE_AFTER_VALUE.sub("", line[:10_000]).strip(BLANKS)
    if field == "agent" and not line.startswith('"'):
        return line
    separator = max("\t;,", key=re.sub('"[^"]*"', "", line).count)
    value, *others = filter(None, split(line, separator))
    if others:
        raise ValueError(
            f"{quote(line, 80)} has several values; put one on each line, in quotes if it holds a comma, "
            f"or add a header that names the column {field}"
        )
    return value
