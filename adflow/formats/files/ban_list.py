"""A list of users to ban. It is taken whole or not at all, and a column that is in doubt is asked for."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from adflow.errors import UserError
from adflow.formats.cells import as_text, has_bad_bytes, parse_id
from adflow.formats.files.lines import wrong_encoding
from adflow.formats.files.opening import name_of
from adflow.formats.files.sections import Section, read_sections
from adflow.formats.files.tables import read_tables
from adflow.formats.files.warnings import formatted, looks_like_a_header
from adflow.formats.mapping import fold
from adflow.formats.objects import parse_json
from adflow.formats.records import Layout
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Field, Schema
from adflow.formats.times import EPOCH, MILLISECOND, parse_time
from adflow.formats.values import decode
from adflow.settings import Settings

log = logging.getLogger(__name__)

_USER_NAMES = ("user", "userid", "users", "uid")
# Beside these, a column named `id` can only be the user. Beside any other, it may number the rows.
_NOTE_NAME = re.compile(r".*(reason|note|comment|remark|cause|why|day|date|time|created|added|source).*|")
# A later cell of a line with no header is only a note if it is words, a date or a sentence.
_NOTE = re.compile(r"\D*|\d{1,4}[-/]\d\d?[-/]\d{1,4}.*|.*\S \S.*", re.DOTALL)
# adflow's CSV exports put an apostrophe before text that a spreadsheet would run as a formula.
_GUARDED = re.compile(r"'+\s*[=+\-@＝＋－＠]")
_ALL_OPEN_DAYS = "1999-12-31"
_ASK = "name the column of users with --column, by its header or by its number from 1"


class _Row(NamedTuple):
    source: str
    number: int
    # Of its columns; none if the file has no header.
    names: tuple[str, ...]
    cells: list[Any]


def read_ban_list(
    path: str | Path, *, encoding: str = "utf-8", column: str | None = None
) -> dict[str, str | None]:
    """Each distinct user, with their earliest day if the file is adflow's own export. Raises UserError.

    `column` is the name or the number, from 1, of the column of users.
    """
    layouts: dict[tuple[str, tuple[str, ...]], list[_Row]] = {}
    for row in _read_rows(path, encoding, column):
        layouts.setdefault((row.source, row.names), []).append(row)
    users: dict[str, str | None] = {}
    for (source, names), rows in layouts.items():
        user_at = _given_column(rows[0], column) if column else _find_column(rows)
        is_worded = column and not names and not re.search(r"\d", "".join(rows[0].cells))
        if is_worded and looks_like_a_header([",".join(row.cells) for row in rows[:200]]):
            log.warning("%s: line %s, %s, is taken as a header", source, rows[0].number, _show(rows.pop(0)))
        folded = list(map(fold, names))
        has_days = {"user", "day", "cause"} <= set(folded) or folded == ["user", "day"]
        if "day" in folded and not has_days:
            log.warning("%s: its column of days is not read; --day gives all users one day", source)
        for row in rows:
            try:
                user = _user(row, user_at)
                day = _day(row, folded.index("day")) if has_days else None
            except RejectError as error:
                if error.reason == "bad_encoding":
                    raise wrong_encoding(source, encoding) from None
                raise UserError(f"{source}, line {row.number}: {error}") from None
            users[user] = min(filter(None, (day, users.get(user))), default=None)
    for text in formatted(Field("user"), list(users)[:200]):
        log.warning("%s: %s", name_of(path), text)
    if joined := next((user for user in users if re.search(r"[\s|，；、]", user)), None):
        log.warning(
            "%s: %s is read as one id; only , ; and tabs end a column here", name_of(path), quote(joined)
        )
    return users


def _read_rows(path: str | Path, encoding: str, column: str | None) -> Iterator[_Row]:
    names = (column,) if column and not column.isdecimal() else (*_USER_NAMES, "id")
    # A blank is part of an id here, so that "Li Lei" never bans "Li".
    schema = Schema("users", (Field(names[0], aliases=names[1:]),), separators="\t,;")
    new_layout = partial(Layout, schema, Settings.model_construct())
    for table in read_tables(path, new_layout(), encoding):
        for section, block in read_sections(table, new_layout, encoding, 0):
            for number, record in zip(block.numbers, block.records, strict=True):
                try:
                    yield _Row(table.name, number, *_names_and_cells(section, record))
                except RejectError as error:
                    raise UserError(f"{table.name}, line {number}: {error}") from None


def _names_and_cells(section: Section, record: Any) -> tuple[tuple[str, ...], list[Any]]:
    if isinstance(record, str):
        decode(record.encode(errors="surrogateescape"))
        if section.is_delimited(record):
            return tuple(section.header.names if section.header else ()), section.cells(record)
        record = parse_json(record)
    return tuple(record), list(record.values())


def _given_column(first: _Row, column: str) -> int:
    if column in first.names:
        return first.names.index(column)
    if fold(column) in (folded := list(map(fold, first.names))):
        return folded.index(fold(column))
    if re.fullmatch(r"[1-9][0-9]{0,5}", column):
        return int(column) - 1
    raise UserError(f"{first.source} has no column {quote(column)}; it starts with {_show(first)}")


def _find_column(rows: list[_Row]) -> int:
    """The column of users, where no other could be meant."""
    source, folded = rows[0].source, list(map(fold, rows[0].names))
    named = [at for at, name in enumerate(folded) if name in _USER_NAMES]
    if len(named) == 1:
        return named[0]
    if "id" in folded and all(name == "id" or _NOTE_NAME.fullmatch(name) for name in folded):
        return folded.index("id")
    if folded:
        raise UserError(f"{source} has the columns {_show(rows[0])}; {_ASK}")
    lines = [",".join(row.cells) for row in rows[:200]]
    wide = [row for row in rows if any(cell.strip() for cell in row.cells[1:])]
    for row in wide:
        is_noted = all(_NOTE.fullmatch(cell.strip()) for cell in row.cells[1:])
        if not is_noted or looks_like_a_header(lines) or (len(rows) == 1 and _NOTE.fullmatch(row.cells[0])):
            raise UserError(
                f"{source}, line {row.number}: {_show(row)} has several values; put one user on each line, "
                f"or {_ASK}"
            )
    if wide and any(_NOTE.fullmatch(row.cells[0]) for row in wide):
        log.warning("%s: only the first column is read, of lines such as %s", source, _show(wide[0]))
    if looks_like_a_header(lines):
        log.warning(
            "%s: line %s, %s, looks like a title or a header, but was read as a user; if it is a header, "
            "name it with --column",
            source,
            rows[0].number,
            _show(rows[0]),
        )
    return 0


def _show(row: _Row) -> str:
    return quote(",".join(row.names or row.cells), 200)


def _user(row: _Row, at: int) -> str:
    text = as_text(row.cells[at]) if at < len(row.cells) else ""
    if has_bad_bytes(text):
        raise RejectError("bad_encoding", "not UTF-8 text")
    if not (user := parse_id(text[1:] if row.names and _GUARDED.match(text) else text)):
        raise RejectError("missing_field", "it has no user")
    return user


def _day(row: _Row, at: int) -> str | None:
    if at >= len(row.cells):
        raise RejectError("missing_field", "it has no day")
    text = as_text(row.cells[at])
    if text in ("", "all open days"):
        return _ALL_OPEN_DAYS if text else None
    with suppress(RejectError, OverflowError):
        day = (EPOCH + parse_time(text, UTC) * MILLISECOND).date().isoformat()
        # A spreadsheet's day number would be read as a second of 1970.
        if day >= _ALL_OPEN_DAYS:
            return day
    raise RejectError("bad_time", f"the day {quote(text)} is not a date such as 2020-08-15")
