"""Records, delimited or JSON, to rows."""

import re
from collections.abc import Sequence
from typing import Any

from adflow.formats.cells import BLANKS, Cells
from adflow.formats.delimited import Splitter, split
from adflow.formats.mapping import Columns, Mapping
from adflow.formats.objects import parse_json
from adflow.formats.rejects import RejectError
from adflow.formats.schema import Chunk, Row, Schema
from adflow.formats.times import check_range, match_pattern
from adflow.settings import Settings

MAX_RECORD_BYTES = 128 * 1024

_CLOCK = re.compile(r"\d\d?:\d\d")
_AFTER_CLOCK = re.compile(r"[AP]M|UTC|GMT|Z|[+-]\d\d:?\d\d", re.IGNORECASE)


class Layout:
    """How the records of one topic or file are laid out. Raises UserError on a bad setting."""

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.schema = schema
        self.mapping = Mapping(schema, settings)
        self.splitter = Splitter(schema, settings.separator)
        self.cells = Cells(schema, settings)
        # A file's header can replace these.
        self.columns = self.mapping.columns

    def parse(
        self,
        source: str,
        partition: int | None,
        offsets: Sequence[int],
        values: Sequence[bytes | None],
        now_ms: int,
        timestamps: Sequence[int] | None = None,
    ) -> Chunk:
        """Never raises: each value gives a row or a reject.

        An optional time that is missing is the record's entry in `timestamps`, or else `now_ms`.
        """
        rows, accepted, rejects = [], [], []
        for index, value in enumerate(values):
            try:
                rows.append(self.parse_one(value, now_ms, timestamps[index] if timestamps else None))
                accepted.append(index)
            except RejectError as error:
                rejects.append((index, str(error.reason), str(error)))
        return Chunk(source, partition, offsets, values, rows, accepted, rejects)

    def parse_one(self, value: bytes | None, now_ms: int, timestamp_ms: int | None = None) -> Row:
        """What a record means. Raises RejectError."""
        text = decode(value)
        cells = self._json_cells(text) if is_json(text) else self._delimited_cells(text)
        row = []
        for field, cell in zip(self.schema.fields, cells, strict=True):
            try:
                item = self.cells.read(field, cell, now_ms)
                if item is None and field.kind == "time":
                    # Kafka's mark for no timestamp is -1.
                    item = check_range(timestamp_ms, now_ms) if timestamp_ms and timestamp_ms > 0 else now_ms
            except RejectError as error:
                raise RejectError(error.reason, f"{field.name}: {error}") from None
            row.append(item)
        return tuple(row)

    def find_keys(self, keys: Sequence[str]) -> Columns:
        """Where each field is among a JSON object's keys."""
        standard = self.mapping.find(keys, standard=True)
        if not self.mapping.own_names:
            return standard
        # Exactly the standard names is what `adflow feed` sends, whatever the mapping.
        if list(keys) == [field.name for field in self.schema.fields]:
            return standard
        own = self.mapping.find(keys)
        return tuple(usual if mine is None else mine for mine, usual in zip(own, standard, strict=True))

    def _json_cells(self, text: str) -> list[Any]:
        record = parse_json(text)
        return _pick(list(record.values()), self.find_keys(list(record)))

    def _delimited_cells(self, text: str) -> list[Any]:
        if self.columns is None:
            raise RejectError(
                "bad_columns", f"{self.mapping.setting} maps by name, which needs JSON or a file's header"
            )
        separator = self.splitter.separator(text)
        cells = split(text, separator)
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
