"""The sheets of an .xlsx workbook, as lines of tab-separated text."""

import logging
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from datetime import datetime, time
from functools import partial
from itertools import islice
from typing import Any

from adflow.errors import UserError
from adflow.formats.cells import EXACT_BELOW
from adflow.formats.files import lines
from adflow.formats.files.lines import Block
from adflow.formats.files.opening import MIB, Part, damage_named

log = logging.getLogger(__name__)

# Sheets are streamed, but their shared texts and styles are held in memory.
_MAX_HELD_BYTES = 128 * MIB
_NOT_HELD = ("xl/worksheets/", "xl/media/", "xl/pivotCache/")
_MAX_ROWS = 1_048_576
_BLOCK_ROWS = 2000
_NEEDS_QUOTES = re.compile(r'[\t\r\n"{]')


def read_sheets(part: Part) -> dict[str, Callable[[], Iterator[Block]]]:
    """For the title of each visible sheet, a function that reads its rows. Both raise UserError."""
    with damage_named(part.name, "workbook"), warnings.catch_warnings(action="ignore"):
        import openpyxl

        members = zipfile.ZipFile(part.stream).infolist()
        if (
            sum(each.file_size for each in members if not each.filename.startswith(_NOT_HELD))
            > _MAX_HELD_BYTES
        ):
            raise UserError(f"{part.name} has over {_MAX_HELD_BYTES // MIB} MiB of texts; save it as CSV")
        book = openpyxl.load_workbook(part.stream, read_only=True, data_only=True, keep_links=False)
    sheets = {}
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            sheets[sheet.title] = partial(_blocks, part.name, sheet)
        else:
            log.warning("%s: the hidden sheet %r is left out", part.name, sheet.title)
    return dict(sheets)


def _blocks(name: str, sheet: Any) -> Iterator[Block]:
    with damage_named(name, "workbook"):
        # Some programs write a wrong size for the sheet, at which the library would stop.
        sheet.reset_dimensions()
        rows = enumerate(sheet.iter_rows(values_only=True), 1)
        texts: dict[int, str] = {}
        size = 0
        for number, row in islice(rows, _MAX_ROWS):
            if (line := "\t".join(map(_cell_text, row))).strip():
                texts[number] = line
                size += len(line)
            if size >= lines.BLOCK_CHARACTERS or len(texts) == _BLOCK_ROWS:
                yield Block(list(texts), list(texts.values()))
                texts, size = {}, 0
        if next(rows, None):
            raise ValueError(f"a sheet has over {_MAX_ROWS:,} rows")
        if texts:
            yield Block(list(texts), list(texts.values()))


def _cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        # The exponent makes the parser reject a long id whose last digits the spreadsheet has lost.
        return f"{value:.0f}" if abs(value) < EXACT_BELOW else f"{value:.14E}"
    text = str(value)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
