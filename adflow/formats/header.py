"""Finds a file's header, and what it says about the columns."""

import logging
from contextlib import suppress
from typing import NamedTuple

from adflow.errors import UserError
from adflow.formats.delimited import split
from adflow.formats.mapping import Columns
from adflow.formats.record import RecordParser, decode, is_json
from adflow.formats.rejects import RejectError, quote

log = logging.getLogger(__name__)

MAX_TITLE_LINES = 20


class Header(NamedTuple):
    position: int
    separator: str
    names: list[str]
    columns: Columns

    @property
    def known(self) -> int:
        return len(set(self.columns) - {None})


def find_header(parser: RecordParser, lines: list[bytes]) -> Header | None:
    """The line near the top that names the most fields."""
    found = []
    for position, line in enumerate(lines[: MAX_TITLE_LINES + 1]):
        text = line[:10_000].decode(errors="replace")
        for separator in () if is_json(text) else parser.splitter.options:
            with suppress(RejectError):
                names = [name.strip() for name in split(text, separator)]
                header = Header(position, separator, names, parser.mapping.find(names))
                if _is_convincing(parser, header):
                    found.append(header)
    return max(found, key=lambda header: (header.known, len(header.names)), default=None)


def _is_convincing(parser: RecordParser, header: Header) -> bool:
    """A title or a record can hold a word such as "ad" too."""
    is_complete = not parser.mapping.lacking(header.columns)
    if is_complete and header.known > 1:
        return True
    if any(name[:1].isdecimal() for name in header.names):
        return False
    if len(header.names) == 1:
        return is_complete
    if header.separator == " ":
        return header.known * 2 > len(header.names)
    return header.known > 0 and all(header.names[:2])


def is_title(parser: RecordParser, header: Header, line: bytes, now_ms: int) -> bool:
    """Whether a line above the header is only words about the file."""
    try:
        parser.parse(line, now_ms)
        text = decode(line)
        cells = [cell for cell in split(text, header.separator) if cell.strip()]
    except RejectError:
        return True
    if is_json(text) or any(field.kind == "time" and field.required for field in parser.schema.fields):
        return False
    return len(cells) < len(header.names) or (len(cells) == 1 and " " in text.strip())


def apply_header(parser: RecordParser, header: Header, source: str) -> None:
    """Make the parser read the lines below the header. Raises UserError if their layout is in doubt."""
    if len(header.names) > 1:
        parser.splitter.given = header.separator
    mapping, fields, usual = parser.mapping, parser.schema.fields, parser.columns
    agrees = usual is not None and all(
        None in (named, placed) or named == placed
        for named, placed in zip(header.columns, usual, strict=True)
    )
    lacking = mapping.lacking(header.columns)
    if (mapping.by_position and lacking) or (agrees and (mapping.by_position or lacking)):
        return
    fix = f"map its columns with {mapping.setting}" if mapping.setting else "rename its columns"
    if lacking:
        names = quote(",".join(header.names), 200)
        example = f", as in {fields[0].name}=NAME" if mapping.setting else ""
        raise UserError(f"{source}: the header {names} has no column {', '.join(lacking)}; {fix}{example}")
    parser.columns = header.columns
    absent = [field.name for field, at in zip(fields, header.columns, strict=True) if at is None]
    if mapping.by_position:
        log.warning("%s: going by its header, which contradicts %s", source, mapping.setting)
    elif absent and not mapping.own_names and header.known < len(list(filter(None, header.names))):
        log.warning("%s: the header names no %s; if it has them, %s", source, " or ".join(absent), fix)
