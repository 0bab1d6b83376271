"""A list of users to ban, from a file of any format. It is taken whole or not at all."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from pathlib import Path

from adflow.formats.cells import as_text, has_bad_bytes, parse_id
from adflow.formats.files.lines import check_encoding, open_text, wrong_encoding
from adflow.formats.files.lists import at_line, read_column
from adflow.formats.files.opening import name_of, open_parts
from adflow.formats.files.tables import tables_of
from adflow.formats.files.warnings import formatted
from adflow.formats.mapping import fold
from adflow.formats.records import Layout
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Field, Schema
from adflow.formats.times import EPOCH, MILLISECOND, parse_time
from adflow.settings import Settings

log = logging.getLogger(__name__)

_ALL_OPEN_DAYS = "1999-12-31"
_ASK = "name the column of users with --column, by its header or by its number from 1"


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
