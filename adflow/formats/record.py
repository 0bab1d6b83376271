"""One record, a line or an object, to its row. This defines the formats; `frames` only gets there sooner."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from adflow.errors import UserError
from adflow.formats.cells import Cells, has_bad_bytes
from adflow.formats.delimited import COMBINED_NAMES, Splitter, split, split_combined
from adflow.formats.mapping import Binding, Mapping, Names, option
from adflow.formats.objects import apply_connect_schema, parse_json
from adflow.formats.paths import Getter
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Field, Row, Schema
from adflow.formats.times import AMBIGUOUS_ZONES, NO_TIMESTAMP, ZONE_HOURS, default_time, match_pattern
from adflow.formats.values import decode, is_json, unframe
from adflow.settings import Settings

# A raw value, an object that a library has decoded, or the reason why the library could not.
Record = bytes | dict[str, Any] | RejectError | None

# Each field of a record with its cell.
_Found = list[tuple[Field, Any]]

# Stands in for the row of a record that does not meet --where, or is a request other than GET and POST.
SKIPPED: Row = ("skipped",)

_ARRAY_OF_OBJECTS = re.compile(r"[ \t\r\n]*\[[ \t\r\n]*\{")
_CLOCK = re.compile(r"\d\d?:\d\d")
_AFTER_CLOCK = re.compile(r"[AP]M|UTC|GMT|Z|[+-]\d\d:?\d\d", re.IGNORECASE)
_ZONE = re.compile("|".join([*ZONE_HOURS, *AMBIGUOUS_ZONES, r"[+-]\d\d", r"m=[+-][\d.]+"]))
# In GBK and Shift JIS, the second byte of a character can look like a separator such as | or _.
_BAD_BYTE_BEFORE = re.compile("[\udc80-\udcff]([@-~])")


class RecordParser:
    """Reads the records of one topic or file, one at a time. Raises UserError on a bad setting."""

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.schema = schema
        self.splitter = Splitter(schema, settings.separator)
        self.cells = Cells(schema, settings)
        self.mapping = Mapping(schema, settings, self.cells.check_currency)
        self.is_combined = option(schema, settings, "format") == "combined"
        self.takes_header = not (self.is_combined or self.mapping.unwrap)
        # A file's header can replace these two.
        self.columns = self.mapping.columns
        self.header: tuple[str, ...] = ()
        if self.is_combined:
            self.columns = self.mapping.find(COMBINED_NAMES)
            if self.mapping.by_position or self.mapping.lacking(self.columns):
                raise UserError(
                    f"{self.mapping.label('format')}: lines have the fields {', '.join(COMBINED_NAMES)}; "
                    f"map them by name with {self.mapping.setting}, as in user=ip,ad=request?ad"
                )
            self.use_header(list(COMBINED_NAMES))

    def use_header(self, names: list[str]) -> None:
        """Give names to the columns of the lines that follow. Raises UserError if --where needs another."""
        self.header = tuple(names)
        try:
            self.bind_line()
        except RejectError as error:
            raise UserError(f"{error}; the columns are {quote(','.join(names), 200)}") from None

    def bind_line(self, separator: str = "") -> Binding:
        """How lines of text are read. Raises RejectError if the settings need names that lines lack."""
        return self.mapping.bind_line(self.header, self.columns, separator == ";")

    def parse(self, record: Record, now_ms: int, timestamp_ms: int = NO_TIMESTAMP) -> Row:
        """The record's row, or SKIPPED. Raises RejectError, and nothing else."""
        if isinstance(record, RejectError):
            raise RejectError(record.reason, str(record))
        if record is None and self.mapping.where:
            return SKIPPED  # A tombstone, such as Debezium sends after each delete, meets no condition.
        text = ""
        try:
            if isinstance(record, dict):
                cells = self._read_object(record, is_json=False, is_unwrapped=False)
            else:
                text = decode(record and unframe(record))
                cells = self._read_text(text, is_unwrapped=False)
            return SKIPPED if cells is None else self._row(cells, now_ms, timestamp_ms)
        except RejectError:
            if has_bad_bytes(text):
                raise RejectError("bad_encoding", "not UTF-8 text") from None
            raise

    def separator(self, line: str) -> str:
        return "" if self.is_combined else self.splitter.separator(line)

    def split_line(self, line: str, separator: str | None = None) -> list[str]:
        """The cells of a line of text. Raises RejectError."""
        if self.is_combined:
            return split_combined(line)
        separator = separator or self.splitter.separator(line)
        cells = split(line, separator)
        if not self.splitter.allows(separator, len(cells)):
            raise RejectError(
                "ambiguous", f"{len(cells)} columns: a value holds the separator _; use tabs or JSON"
            )
        if not line.isascii() and separator[0] in _BAD_BYTE_BEFORE.findall(line):
            raise RejectError("bad_encoding", "not UTF-8 text")
        if separator == " ":
            self._rejoin_times(cells)
        return cells

    def _row(self, cells: _Found, now_ms: int, timestamp_ms: int) -> Row:
        row: list[Any] = []
        for field, cell in cells:
            try:
                value = self.cells.read(field, cell, now_ms)
                if value is None and field.kind == "time":
                    value = default_time(timestamp_ms, now_ms)
            except RejectError as error:
                mapped = self.mapping.own_names.get(len(row))
                where = f" at {quote(mapped, 100)}" if mapped and error.reason == "missing_field" else ""
                reject = RejectError(error.reason, f"{field.name}: {error}{where}")
                reject.time_ms = self._time_in(cells, now_ms)
                raise reject from None
            row.append(value)
        standard = len(self.schema.fields)
        further = {cells[at][0].name: row[at] for at in range(standard, len(row))}
        return (*row[:standard], further) if further else tuple(row)

    def _time_in(self, cells: _Found, now_ms: int) -> int | None:
        with suppress(RejectError):
            return next(
                (self.cells.read(each, cell, now_ms) for each, cell in cells if each.kind == "time"), None
            )
        return None

    def _read_text(self, text: str, *, is_unwrapped: bool) -> _Found | None:
        """The cell of each field, or None if the record is skipped."""
        if is_json(text):
            return self._read_object(
                apply_connect_schema(parse_json(text)), is_json=True, is_unwrapped=is_unwrapped
            )
        if _ARRAY_OF_OBJECTS.match(text):
            raise RejectError("bad_json", "a JSON array; send one object in each value, or one on each line")
        if self.mapping.unwrap and not is_unwrapped:
            raise RejectError("bad_json", f"not a JSON object, which {self.mapping.label('unwrap')} needs")
        separator = self.separator(text)
        binding = self.bind_line(separator)
        cells = self.split_line(text, separator)
        return _named(binding, self._read_cells(binding, lambda at: cells[at] if at < len(cells) else None))

    def _read_object(self, record: dict[str, Any], *, is_json: bool, is_unwrapped: bool) -> _Found | None:
        names = self.mapping.names_of(record) if is_json else Names.OTHER
        binding = self.mapping.bind_object(tuple(record), names, is_unwrapped=is_unwrapped)
        cells = self._read_cells(binding, record.get)
        if cells is None or not binding.is_envelope:
            return _named(binding, cells)
        [inside], path = cells, quote(binding.getters[0].path.text, 100)
        if isinstance(inside, dict):
            return self._read_object(inside, is_json=is_json, is_unwrapped=True)
        if not isinstance(inside, str | bytes):
            raise RejectError("missing_field", f"no object or text to unwrap at {path}")
        text = decode(inside.encode(errors="surrogatepass") if isinstance(inside, str) else inside)
        if ("\n" in text or "\r" in text) and not text.lstrip().startswith("{"):
            raise RejectError("bad_columns", f"the text at {path} has several lines; send one in each record")
        return self._read_text(text, is_unwrapped=True)

    def _read_cells(self, binding: Binding, cell_at: Callable[[Any], Any]) -> list[Any] | None:
        for condition in binding.conditions:
            if not condition.holds(_get(condition.getter, cell_at)):
                return None
        cells = [_get(getter, cell_at) for getter in binding.getters]
        if binding.fallback and any(
            field.required and cell is None and not getter.is_plain
            for field, getter, cell in zip(binding.fields, binding.getters, cells, strict=True)
        ):
            return [_get(getter, cell_at) for getter in binding.fallback]
        return cells

    def _rejoin_times(self, cells: list[str]) -> None:
        """Put together a calendar time that blanks have cut up, since it would shift every later column."""
        binding = self.bind_line()
        pairs = zip(binding.fields, binding.getters, strict=True)
        width = max((int(part.key) + 1 for getter in binding.getters for part in getter.parts), default=0)
        starts = [
            int(getter.parts[0].key) for field, getter in pairs if field.kind == "time" and getter.is_plain
        ]
        for start in sorted(starts):
            pattern = self.cells.pattern
            end = start + len((pattern or "").split())
            if not pattern or match_pattern(" ".join(cells[start:end]), self.cells.zone, pattern) is None:
                end = start + 1
                if end < len(cells) and not cells[start].isdecimal() and _CLOCK.match(cells[end]):
                    end += 1
                    while end < len(cells) and _AFTER_CLOCK.fullmatch(cells[end]):
                        end += 1
                    # EST is also a country, so it is a zone only if the line has a cell to spare.
                    while (
                        len(cells) - (end - start) >= width
                        and end < len(cells)
                        and _ZONE.fullmatch(cells[end])
                    ):
                        end += 1
            cells[start:end] = [" ".join(cells[start:end])]


def is_line(text: str) -> bool:
    """Whether a record's text is one line of cells, and not JSON."""
    return not ("\n" in text or "\r" in text or is_json(text) or _ARRAY_OF_OBJECTS.match(text))


def _named(binding: Binding, cells: list[Any] | None) -> _Found | None:
    return None if cells is None else list(zip(binding.fields, cells, strict=True))


def _get(getter: Getter, cell_at: Callable[[Any], Any]) -> Any:
    try:
        return getter.read(cell_at)
    except RejectError as error:
        raise RejectError(error.reason, f"{getter.path.text}: {error}") from None
