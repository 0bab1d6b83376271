"""One record, delimited or JSON, to its row. This defines the formats; `bulk` only gets there sooner."""

import re
from typing import Any

from adflow.formats.cells import BLANKS, Cells
from adflow.formats.delimited import Splitter, split
from adflow.formats.mapping import Columns, Mapping
from adflow.formats.objects import parse_json
from adflow.formats.rejects import RejectError
from adflow.formats.schema import Row, Schema
from adflow.formats.times import NO_TIMESTAMP, default_time, match_pattern
from adflow.settings import Settings

MAX_RECORD_BYTES = 128 * 1024

_CLOCK = re.compile(r"\d\d?:\d\d")
_AFTER_CLOCK = re.compile(r"[AP]M|UTC|GMT|Z|[+-]\d\d:?\d\d", re.IGNORECASE)


class RecordParser:
    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.schema = schema
        self.mapping = Mapping(schema, settings)
        self.splitter = Splitter(schema, settings.separator)
        self.cells = Cells(schema, settings)
        # A file's header can replace these.
        self.columns = self.mapping.columns

    def parse(self, value: bytes | None, now_ms: int, timestamp_ms: int = NO_TIMESTAMP) -> Row:
        """Raises RejectError, and nothing else."""
        text = decode(value)
        if is_json(text):
            record = parse_json(text)
            cells = _pick(list(record.values()), self.mapping.find_keys(tuple(record)))
        else:
            cells = self.pick_cells(text, self.splitter.separator(text))
        row = []
        for field, cell in zip(self.schema.fields, cells, strict=True):
            try:
                item = self.cells.read(field, cell, now_ms)
                if item is None and field.kind == "time":
                    item = default_time(timestamp_ms, now_ms)
            except RejectError as error:
                raise RejectError(error.reason, f"{field.name}: {error}") from None
            row.append(item)
        return tuple(row)

    def pick_cells(self, line: str, separator: str) -> list[str | None]:
        """The cell of each field. Raises RejectError."""
        if self.columns is None:
            raise RejectError(
                "bad_columns", f"{self.mapping.setting} maps by name, which needs JSON or a file's header"
            )
        cells = split(line, separator)
        if not self.splitter.allows(separator, len(cells)):
            raise RejectError(
                "ambiguous", f"{len(cells)} columns: a value holds the separator _; use tabs or JSON"
            )
        if separator == " ":
            self._rejoin_times(cells, self.columns)
        return _pick(cells, self.columns)

    def _rejoin_times(self, cells: list[str], columns: Columns) -> None:
        """Blanks cut a calendar time in pieces, which would shift every later column."""
        fields = zip(self.schema.fields, columns, strict=True)
        for start in sorted(at for field, at in fields if field.kind == "time" and at is not None):
            pattern = self.cells.pattern
            end = start + len((pattern or "").split())
            if not pattern or match_pattern(" ".join(cells[start:end]), self.cells.zone, pattern) is None:
                end = start + 1
                if end < len(cells) and not cells[start].isdecimal() and _CLOCK.match(cells[end]):
                    end += 1
                    while end < len(cells) and _AFTER_CLOCK.fullmatch(cells[end]):
                        end += 1
            cells[start:end] = [" ".join(cells[start:end])]


def decode(value: bytes | None) -> str:
    """A record's text, without a byte-order mark or a line end. Raises RejectError."""
    if value and len(value) > MAX_RECORD_BYTES:
        raise RejectError("too_large", f"the record is over {MAX_RECORD_BYTES // 1024} KiB")
    try:
        text = (value or b"").decode().removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeDecodeError:
        raise RejectError("bad_encoding", "not UTF-8 text") from None
    if not text.strip(BLANKS):
        raise RejectError("empty", "the record is empty")
    return text


def is_json(text: str) -> bool:
    return text.lstrip(" \t\r\n").startswith("{")


def _pick(cells: list[Any], columns: Columns) -> list[Any]:
    return [cells[at] if at is not None and at < len(cells) else None for at in columns]
