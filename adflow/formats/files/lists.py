"""Lists of values, for rules and for bans. A list is read whole, and a line that is in doubt refuses it."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from adflow.errors import UserError
from adflow.formats.cells import BLANKS, as_text, has_bad_bytes, parse_id
from adflow.formats.delimited import split
from adflow.formats.files.header import MAX_TITLE_LINES
from adflow.formats.files.lines import check_encoding, open_text, read_lines, wrong_encoding
from adflow.formats.files.opening import name_of, open_parts
from adflow.formats.files.tables import tables_of
from adflow.formats.files.warnings import formatted, looks_like_a_header
from adflow.formats.mapping import fold
from adflow.formats.records import Layout
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Field, Schema
from adflow.formats.times import EPOCH, MILLISECOND, parse_time
from adflow.settings import Settings

log = logging.getLogger(__name__)

_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*(["{\]]|\d+\s*[,\]]))')
_BLANK = re.compile(r"\s*")
# An id may start with - or !, so those need a blank after them. "sep=" is Excel's hint.
_COMMENT = re.compile(r'\s*(#(?![,;])|//|(--|!|;|rem)\s|"?sep=.\W*$)', re.IGNORECASE)
_BLOCK_COMMENT = re.compile(r"^[ \t]*(?:/\*.*?(\*/|\Z)|<!--.*?(-->|\Z))", re.DOTALL | re.MULTILINE)
_SEMICOLON_TABLE = re.compile(r"^[^\n;#]*[^\s;#];[^\s;#/]", re.MULTILINE)
_END_NOTE = re.compile(r'\s(#(?!\d)|//|;\s|--\s)[^"]*$')
_HOSTS_LINE = re.compile(r"(?:0\.0\.0\.0|127\.0\.[01]\.1|255\.255\.255\.255|[\da-f]*::\S*)\s+(?=\w)")
_OWN_HOST = re.compile(r"localhost(\.localdomain)?|local|broadcasthost|ip6-\w+|0\.0\.0\.0")
_FILTER = re.compile(r"\|\||@@|\*\.|(address|server|local)=/|local-zone:")
# Beside these, a column named `id` can only be the one that is sought. Beside others, it may number the rows.
_NOTE_NAME = re.compile(r"id|.*(reason|note|comment|remark|cause|why|day|date|time|created|added|source).*|")
# With no header, a later cell is only a note if it is words, a date or a sentence.
_NOTE = re.compile(r"\D*|\d{1,4}[-/]\d\d?[-/]\d{1,4}.*|.*\S \S.*", re.DOTALL)
# adflow's CSV exports put an apostrophe before text that a spreadsheet would run as a formula.
_GUARD = re.compile(r"^'(?='*\s*[=+\-@＝＋－＠])")


_ALL_OPEN_DAYS = "1999-12-31"
_ASK = "name the column of users with --column, by its header or by its number from 1"


class Row(NamedTuple):
    number: int
    text: str
    # Those of the header, if there is one, and the cells below them.
    names: tuple[str, ...] = ()
    cells: tuple[str, ...] = ()


@contextmanager
def at_line(name: str, number: int) -> Iterator[None]:
    """Turns a ValueError into a UserError that says where it is."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{name}, line {number}: {error}") from None


def read_rows(name: str, text: str) -> Iterator[Row]:
    """The lines that are neither empty nor comments."""

    def blank_out(comment: re.Match[str]) -> str:
        if not (comment[1] or comment[2]):
            raise UserError(f"{name} has a comment that does not end: {quote(comment[0])}")
        return "\n" * comment[0].count("\n")

    text = _BLOCK_COMMENT.sub(blank_out, re.sub("\r\n?", "\n", text.removeprefix("\ufeff")))
    has_semicolons = _SEMICOLON_TABLE.search(text)
    for block in read_lines(name, StringIO(text), "\t,;"):
        for number, line in zip(block.numbers, block.records, strict=True):
            is_comment = _COMMENT.match(line) or (line.lstrip().startswith(";") and not has_semicolons)
            if line.strip(BLANKS) and not is_comment:
                yield Row(number, line)


def json_values(name: str, text: str) -> list[Any] | None:
    """The values of a JSON document or of JSON lines; None for any other text. Raises UserError."""
    text = text.replace("\ufeff", "").strip()
    if not _JSON_START.match(text):
        return None
    values, at = [], 0
    while at < len(text):
        try:
            value, at = json.JSONDecoder().raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name} is broken JSON: {error!s:.100}") from None
        values += value if isinstance(value, list) else [value]
        at = _BLANK.match(text, at).end()  # type: ignore[union-attr]
    return values


def cells_of(line: str, separator: str = "") -> list[str]:
    """Unless it is given, the separator is a tab, or else the most frequent one. Raises ValueError."""
    bare = re.sub('"[^"]*"', "", line)
    separator = separator or ("\t" if "\t" in bare.strip() else max(",;", key=bare.count))
    return [cell.strip(BLANKS) for cell in split(line, separator)]


def read_column(
    name: str, text: str, field: str, column: str | None = None, advice: str = ""
) -> Iterator[tuple[Row, str]]:
    """Each row with its value of the field, which is "" for an empty cell. Raises UserError.

    `column` is the header or the number, from 1, of the field's column. `advice` says how to give it.
    """
    advice = advice or f"add a header that names the column {field}"
    if (values := json_values(name, text)) is not None:
        return _json_column(name, values, field, column, advice)
    rows = read_rows(name, text)
    top = list(islice(rows, 200))
    for index, row in enumerate(top[: MAX_TITLE_LINES + 1]):
        with at_line(name, row.number):
            is_plain_agent = field == "agent" and "(" in row.text
            cells = [row.text] if is_plain_agent else cells_of(row.text)
            at = _find_column(cells, field, column, advice)
        # A list of ads may hold one that is named "ads".
        is_doubtful = (at is not None and cells[at] == "ads") or (index and cells == ["ad"])
        if at is not None and (not is_doubtful or looks_like_a_header([each.text for each in top[index:]])):
            if index:
                log.warning("%s: what is above the header on line %s is a title", name, row.number)
            return _below_header(name, row, at, chain(top[index + 1 :], rows))
        if not re.search(r"\s|:$", next(filter(None, cells), " ")):
            break  # Only a title may stand above a header, and one word may be a value.
    if column and not re.fullmatch(r"[1-9][0-9]{0,5}", column):
        raise UserError(f"{name} has no column {quote(column)} in a header at its top")
    if looks_like_a_header([row.text for row in top] or [""]) and not _HOSTS_LINE.match(top[-1].text):
        if column and not re.search(r"\d", top[0].text):
            log.warning("%s: line %s, %s, is taken as a header", name, top[0].number, quote(top.pop(0).text))
        elif not column:
            doubt = "looks like a title or a header, but is listed; if it is one, delete it"
            log.warning("%s: line %s, %s, %s", name, top[0].number, quote(top[0].text), doubt)
    return _with_no_header(name, chain(top, rows), field, int(column or 0), advice)


def _find_column(names: list[str], field: str, column: str | None, advice: str) -> int | None:
    """The field's column, if these are the names of a header. Raises ValueError if two could be meant."""
    folded, word = list(map(fold, names)), fold(field)
    if column and not column.isdecimal():
        if column in names:
            return names.index(column)
        return folded.index(fold(column)) if fold(column) in folded else None
    spellings = {word, f"{word}s", f"{word}id", f"{word}ids", f"{word}address", f"user{word}"}
    found = [at for at, name in enumerate(folded) if name in spellings or (word, name) == ("user", "uid")]
    if not found and "id" in folded and all(map(_NOTE_NAME.fullmatch, folded)):
        found = [folded.index("id")]
    if found and column:
        return int(column) - 1 if 0 < int(column) <= len(names) else None
    if len(found) > 1:
        raise ValueError(f"{quote(','.join(names), 200)} has several columns for {field}; {advice}")
    return found[0] if found else None


def _below_header(name: str, header: Row, at: int, rows: Iterator[Row]) -> Iterator[tuple[Row, str]]:
    separator = max("\t,;", key=header.text.count)
    names = cells_of(header.text, separator)
    sought, is_agent = names[at], "agent" in fold(names[at])
    for row in rows:
        with at_line(name, row.number):
            cells = _lone_cells(row.text, is_agent) if len(names) == 1 else cells_of(row.text, separator)
            if len(cells) <= at or any(cells[len(names) :]):
                raise ValueError(
                    f"{quote(row.text, 80)} does not have the header's {len(names)} columns; "
                    "quote a value that holds the separator"
                )
        # Files that were joined have a header each.
        if sorted(cells) == sorted(names):
            names, at = cells, cells.index(sought)
            continue
        yield Row(row.number, row.text, tuple(names), tuple(cells)), _GUARD.sub("", cells[at])


def _lone_cells(line: str, is_agent: bool) -> list[str]:
    """The cells of a line that should have only one. An agent holds separators, and needs no quotes."""
    if is_agent and not line.startswith('"'):
        return [line.partition(" # ")[0].strip(BLANKS)]
    if _FILTER.match(line):
        raise ValueError(f"{quote(line, 80)} is a blocker's pattern; list plain names, or use matches")
    return cells_of(_END_NOTE.sub("", line[:10_000]).strip(BLANKS))


def _with_no_header(
    name: str, rows: Iterator[Row], field: str, column: int, advice: str
) -> Iterator[tuple[Row, str]]:
    has_notes = False
    for row in rows:
        with at_line(name, row.number):
            if not column and field not in ("ip", "subnet") and (start := _HOSTS_LINE.match(row.text)):
                hosts = row.text[start.end() :].partition("#")[0].split()
                yield from ((row, host) for host in hosts if not _OWN_HOST.fullmatch(host))
                continue
            if column:
                yield row, "".join(cells_of(row.text)[column - 1 : column])
                continue
            value, *others = list(filter(None, _lone_cells(row.text, field == "agent"))) or [""]
            # Words beside words may all be values, and 0 or 1 may be the number of a row.
            is_id = re.search(r"\d", value) and value not in ("0", "1")
            if others and not (is_id and all(map(_NOTE.fullmatch, others))):
                raise ValueError(
                    f"{quote(row.text, 80)} has several values; put one on each line, in quotes if it holds "
                    f"a comma, or {advice}"
                )
        if others and not has_notes:
            has_notes = True
            log.warning("%s: only the first column is read, of lines such as %s", name, quote(row.text))
        yield row, value


def _json_column(
    name: str, values: list[Any], field: str, column: str | None, advice: str
) -> Iterator[tuple[Row, str]]:
    if len(values) == 1 and isinstance(values[0], dict) and len(values[0]) == 1:
        # An API wraps its list in an object, as in {"data": [...]}.
        [inside] = values[0].values()
        values = inside if isinstance(inside, list) else values
    for number, value in enumerate(values, 1):
        with at_line(name, number):
            record = value if isinstance(value, dict) else {column or field: value}
            names = list(record)
            if (at := _find_column(names, field, column, advice)) is None:
                raise ValueError(f"{quote(','.join(names), 200)} has no column {column or field}; {advice}")
            cells = tuple("" if isinstance(cell, dict | list) else as_text(cell) for cell in record.values())
            yield Row(number, "", tuple(names), cells), as_text(record[names[at]])


def read_ban_list(
    path: str | Path, *, encoding: str = "utf-8", column: str | None = None
) -> dict[str, str | None]:
    """Each distinct user, with their earliest day if the file is adflow's own export. Raises UserError.

    `column` is the name or the number, from 1, of the column of users.
    """
    users: dict[str, str | None] = {}
    has_unread_days = False
    for source, text in _read_texts(path, encoding, column):
        for row, value in read_column(source, text, "user", column, _ASK):
            if has_bad_bytes(value):
                raise wrong_encoding(source, encoding)
            cells = dict(zip(map(fold, row.names), row.cells, strict=False))
            names = set(map(fold, row.names))
            is_export = names >= {"user", "day", "cause"} or names == {"user", "day"}
            has_unread_days |= "day" in names and not is_export
            with at_line(source, row.number):
                if not (user := parse_id(value)):
                    raise ValueError("it has no user")
                day = _day(cells.get("day")) if is_export else None
            users[user] = min(filter(None, (day, users.get(user))), default=None)
    doubts = list(formatted(Field("user"), list(users)[:200]))
    if has_unread_days:
        doubts.append("its column of days is not read; --day gives all users one day")
    if joined := next((user for user in users if re.search(r"[\s|，；、]", user)), None):
        doubts.append(f"{quote(joined)} is read as one id; only , ; and tabs end a column here")
    for doubt in doubts:
        log.warning("%s: %s", name_of(path), doubt)
    return users


def _read_texts(path: str | Path, encoding: str, column: str | None) -> Iterator[tuple[str, str]]:
    """The name and the text of each file or sheet. Parquet and Avro become JSON lines."""
    check_encoding(encoding)
    names = [column] if column and not column.isdecimal() else ["user", "userid", "users", "uid", "id"]
    layout = Layout(Schema("users", (Field(names[0], aliases=(*names[1:],)),)), Settings.model_construct())
    for part in open_parts(path):
        if part.kind == "text":
            with open_text(part, encoding) as (_, file):
                text = file.read()
            yield part.name, text
            continue
        for table in tables_of(part, layout, encoding):
            lines: list[str] = []
            for block in table.blocks:
                for number, record in zip(block.numbers, block.records, strict=True):
                    lines += [""] * (number - 1 - len(lines))
                    with at_line(table.name, number):
                        lines.append(record if table.form == "sheet" else json.dumps(record, default=as_text))
            yield table.name, "\n".join(lines)


def _day(text: str | None) -> str | None:
    if text is None:
        raise ValueError("it has no day")
    if text in ("", "all open days"):
        return _ALL_OPEN_DAYS if text else None
    with suppress(RejectError, OverflowError):
        day = (EPOCH + parse_time(text, UTC) * MILLISECOND).date().isoformat()
        # A spreadsheet's day number would be read as a second of 1970.
        if day >= _ALL_OPEN_DAYS:
            return day
    raise ValueError(f"the day {quote(text)} is not a date such as 2020-08-15")
