"""Finds a file's headers, and what they say about the columns."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from adflow.formats.delimited import split
from adflow.formats.files.lines import search
from adflow.formats.mapping import Columns
from adflow.formats.record import RecordParser
from adflow.formats.records import Layout
from adflow.formats.rejects import RejectError, quote
from adflow.formats.values import is_json

MAX_TITLE_LINES = 20
_MAX_HEADER_CHARACTERS = 100_000

# The header of the W3C log format, which IIS and CloudFront write.
_FIELDS_LINE = re.compile(r"#\s*Fields:", re.IGNORECASE)
_TABLE_PREFIX = re.compile(r"^(\w+\.)+(?=\w)")
# What nearly every record has and no header does: it is JSON, or holds a time or a cell that is a number.
_SIGN_OF_A_RECORD = re.compile(r'\d{4}|^\{|(?:^|[,;\t|\x01"])-?\d')


class Header(NamedTuple):
    # Among the lines that it was found in.
    position: int
    # None for a `#Fields:` line, which does not show the separator of the records.
    separator: str | None
    names: list[str]
    columns: Columns

    @property
    def known(self) -> int:
        return len(set(self.columns) - {None})


def find_header(layout: Layout, lines: Sequence[str], separators: Sequence[str]) -> Header | None:
    """The first line near the top that names all required fields, or else the one that names the most."""
    found = []
    for position, line in enumerate(lines[: MAX_TITLE_LINES + 1]):
        if header := _as_header(layout, position, line, separators):
            if header.separator is None or (header.known > 1 and _is_complete(layout.parser, header)):
                return header
            found.append(header)
    return max(found, key=_breadth, default=None)


def find_later_headers(layout: Layout, lines: Sequence[str], separators: Sequence[str]) -> Iterator[Header]:
    """The headers among records, as where several files were joined end to end."""
    if isinstance(lines, list):
        first, last = min(lines, default="0")[:1], max(lines, default="0")[:1]
        if "0" <= first <= last <= "9" or first == last == "{":
            return  # A shortcut for the usual file, whose lines all start with a digit or are all JSON.
    for position in search(_SIGN_OF_A_RECORD, lines, found=False):
        line = lines[position]
        # It has to name two columns, so it holds its separator. A tab also counts as a blank.
        held = [each for each in separators if each in line or (each == " " and "\t" in line)]
        header = _as_header(layout, position, line, held)
        if header and (header.separator is None or header.known > 1):
            yield header


def is_title(parser: RecordParser, header: Header, line: str, now_ms: int) -> bool:
    """Whether a line above the header is only words about the file."""
    try:
        parser.parse(line.encode(errors="surrogateescape"), now_ms)
        cells = [cell for cell in split(line, header.separator or " ") if cell.strip()]
    except RejectError:
        return True
    if is_json(line) or any(field.kind == "time" and field.required for field in parser.schema.fields):
        return False
    return len(cells) < len(header.names) or (len(cells) == 1 and " " in line.strip())


def keeps_positions(parser: RecordParser, header: Header) -> bool:
    """Whether the columns go by position in spite of the header, as it lacks a field or says nothing new."""
    by_position, usual = parser.mapping.by_position, parser.mapping.columns
    agrees = usual is not None and all(
        None in (named, placed) or named == placed
        for named, placed in zip(header.columns, usual, strict=True)
    )
    is_lacking = not _is_complete(parser, header)
    return (by_position and is_lacking) or (agrees and (by_position or is_lacking))


def how_to_map(parser: RecordParser) -> str:
    setting = parser.mapping.setting
    return f"map its columns with {setting}" if setting else "rename its columns"


def lacking_columns(parser: RecordParser, header: Header) -> str:
    """The message for a header that lacks a required field, or "" for any other."""
    if not (lacking := parser.mapping.lacking(header.columns)):
        return ""
    names = quote(",".join(header.names), 200)
    return f"the header {names} has no column {', '.join(lacking)}; {how_to_map(parser)}"


def _as_header(layout: Layout, position: int, line: str, separators: Sequence[str]) -> Header | None:
    """The reading of the line that names the most fields, if it is a convincing header."""
    find = layout.parser.mapping.find
    if is_json(line) or len(line) > _MAX_HEADER_CHARACTERS:
        return None
    if start := _FIELDS_LINE.match(line):
        names = line[start.end() :].split()
        return Header(position, None, names, find(names))
    readings = []
    for separator in separators:
        with suppress(RejectError):
            names = _without_table_names(layout, [name.strip() for name in split(line, separator)])
            if any(map(layout.parser.mapping.may_read, names)):
                readings.append(Header(position, separator, names, find(names)))
    return max((each for each in readings if _is_convincing(layout.parser, each)), key=_breadth, default=None)


def _without_table_names(layout: Layout, names: list[str]) -> list[str]:
    """Hive writes `clicks.time` for the column `time`. A name that a setting spells in full is kept."""
    mapping = layout.parser.mapping
    bare = [name if mapping.may_read(name) else _TABLE_PREFIX.sub("", name) for name in names]
    if bare == names or all(map(_TABLE_PREFIX.match, filter(None, names))):
        return bare
    # Beside plain names, `shop.city` is a column of its own, unless a required field has no other.
    return bare if mapping.lacking(mapping.find(names)) and not mapping.lacking(mapping.find(bare)) else names


def _breadth(header: Header) -> tuple[int, int]:
    return header.known, len(header.names)


def _is_complete(parser: RecordParser, header: Header) -> bool:
    return not parser.mapping.lacking(header.columns)


def _is_convincing(parser: RecordParser, header: Header) -> bool:
    """A title or a record can hold a word such as "ad" too."""
    is_complete = _is_complete(parser, header)
    if is_complete and header.known > 1:
        return True
    if any(name[:1].isdecimal() for name in header.names):
        return False
    if len(header.names) == 1:
        return is_complete
    if header.separator == " ":
        return header.known * 2 > len(header.names)
    # pandas leaves the name of its index empty, but a title in a spreadsheet has only empty cells beside it.
    return header.known > 0 and (all(header.names[:2]) or all(header.names[1:]))
