"""Looks at a file as a whole: refuses what it shows to be misread, and warns of what only may be."""

import re
from collections.abc import Iterator
from contextlib import suppress
from statistics import mode
from typing import Any

from adflow.errors import UserError
from adflow.formats.adviser import likely_names, misplaced_column
from adflow.formats.files.header import Header, how_to_map, lacking_columns
from adflow.formats.files.lines import Block, search
from adflow.formats.files.sections import Section
from adflow.formats.mapping import fold
from adflow.formats.objects import parse_json
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Chunk, Field, Row, rows_of
from adflow.formats.values import is_json

_SAMPLE = 200

_GROUPED = r"\d{1,3}(?:[,. '\xa0\u202f]\d{3})+"
_IP_ADDRESS = r"\d+\.\d+\.\d+\.\d+"
_FORMATTED_ID = re.compile(rf"\d+[.,]0+|(?!{_IP_ADDRESS}$){_GROUPED}")
_FORMATTED_NUMBER = re.compile(rf"\([\d.,]+\)|[\d.,]+-|(?!{_IP_ADDRESS}$)-?{_GROUPED}(?:[.,]\d+)?")
_DIGIT = re.compile(r"\d")
_LEADING_DIGIT = re.compile(r'[\s"]*\d')


class Warnings:
    """Finds each kind of warning about one section of a file at most once."""

    def __init__(self, section: Section, now_ms: int) -> None:
        self._section = section
        self._parser = section.layout.parser
        self._now_ms = now_ms
        self._is_first = True
        self._first_record: Any = None
        self._has_found_header = False
        self._optional_times = [
            at
            for at, field in enumerate(self._parser.schema.fields)
            if field.kind == "time" and not field.required
        ]
        self._has_found_wide_line = False
        # The usual separator and number of columns.
        self._usual: tuple[str, int] | None = None

    def check(self, block: Block, chunk: Chunk) -> Iterator[str]:
        """`chunk` is what parsing `block` gave, and may lose rows. Raises UserError."""
        if self._is_first:
            self._is_first = False
            self._first_record = block.records[0]
            top = list(filter(self._section.is_delimited, block.records[:_SAMPLE]))
            self._usual = self._usual_shape(top)
            yield from self._about_header()
            first = _as_object(block.records[0])
            yield from self._rival_columns(first, top)
            yield from _lists_of_records(first) if len(block.records) == 1 else ()
            yield from self._unknown_header(chunk, top)
            rows = rows_of(chunk.schema, chunk.frame.head(_SAMPLE))
            self._check_separator(rows)
            for at, field in enumerate(self._parser.mapping.fields):
                if at < len(chunk.schema.fields):
                    yield from formatted(field, [row[at] for row in rows])
                elif field.kind == "id":
                    yield from formatted(field, [row[-1][field.name] for row in rows])
        yield from self._another_header(block, chunk)
        yield from self._wide_line(block, chunk)
        yield from self._untimed_line(chunk)

    def _about_header(self) -> Iterator[str]:
        header, mapping = self._section.header, self._parser.mapping
        if not header:
            return
        if not self._section.goes_by_header:
            columns = zip(mapping.fields, header.columns, mapping.columns or (), strict=False)
            for field, named, placed in columns:
                if named is not None and placed is not None and named != placed:
                    yield (
                        f"its header has {field.name} in column {named + 1}, but {mapping.setting} reads "
                        f"column {placed + 1}"
                    )
            if not mapping.by_position:
                yield from self._unnamed_columns(header)
            return
        found = zip(mapping.fields, mapping.find(self._section.names_with_folders), strict=True)
        absent = [field.name for field, at in found if at is None]
        if mapping.by_position:
            yield f"going by its header, which contradicts {mapping.setting}"
        elif (
            absent
            and not mapping.renames_standard_fields
            and header.known < len(list(filter(None, header.names)))
        ):
            yield f"the header names no {' or '.join(absent)}; if it has them, {how_to_map(self._parser)}"

    def _unnamed_columns(self, header: Header) -> Iterator[str]:
        """A header that agrees with the standard order, but lacks a required field, is read by position."""
        mapping, fix = self._parser.mapping, how_to_map(self._parser)
        if not (mapping.columns and (problem := lacking_columns(self._parser, header))):
            return
        if name := misplaced_column(mapping.fields, mapping.columns, header.names):
            raise UserError(f"{self._section.table.name}: {problem}, which may need {quote(name)}")
        for field, named, at in zip(mapping.fields, header.columns, mapping.columns, strict=False):
            name = header.names[at] if at is not None and at < len(header.names) else None
            if field.required and named is None and name and fold(name) not in likely_names(field):
                yield f"its header names no {field.name}, so {quote(name)} is read as that; if not, {fix}"

    def _rival_columns(self, first: dict[str, Any], top: list[str]) -> Iterator[str]:
        """Such as `Ad` beside `Ad ID`, of which only one is read."""
        names = self._section.header.names if self._section.header and self._section.goes_by_header else []
        names = names or (list(first) if self._parser.takes_header else [])
        mapping, fix = self._parser.mapping, how_to_map(self._parser)
        for index, (field, at) in enumerate(zip(mapping.fields, mapping.find(names), strict=True)):
            spellings = set(map(fold, (field.name, *field.aliases)))
            if at is None:
                continue
            if index in mapping.own_names:
                rivals = [name for name in names if name == names[at]]
            else:
                rivals = [name for name in names if fold(name) in spellings]
            # Columns named Date and Time are read together.
            if len(rivals) < 2 or sorted(map(fold, rivals)) == ["date", "time"]:
                continue
            both = f"{' and '.join(map(quote, rivals))} both fit {field.name}"
            is_counted = field.kind == "amount" or (field.kind == "id" and field.required)
            if not (is_counted and top):
                yield f"{both}, and {quote(names[at])}, column {at + 1}, is read; to choose, {fix}"
            elif self._differ([column for column, name in enumerate(names) if name in rivals], top):
                raise UserError(f"{self._section.table.name}: {both}, and differ; to choose, {fix}")

    def _differ(self, columns: list[int], lines: list[str]) -> bool:
        for line in lines:
            with suppress(RejectError, IndexError):
                cells = self._section.cells(line)
                if len({cells[at].strip() for at in columns}) > 1:
                    return True
        return False

    def _check_separator(self, rows: list[Row]) -> None:
        """Where only the first field is required, a line that was not split is still a record."""
        if self._parser.splitter.given or not (rows and self._parser.schema.prefix and self._usual):
            return
        for mark in "|，；":
            if all(type(row[0]) is str and mark in row[0] and not any(row[1:2]) for row in rows):
                raise UserError(
                    f"{self._section.table.name}: {quote(rows[0][0])} would be one id; say whether {mark} "
                    "parts the columns, with --separator"
                )

    def _check_order(self, line: str, number: int) -> None:
        """Raises UserError if a header with no known name shows that the columns are in another order."""
        parser = self._parser
        with suppress(RejectError):
            names = self._section.cells(line)
            if parser.columns and (name := misplaced_column(parser.mapping.fields, parser.columns, names)):
                raise UserError(
                    f"{self._section.table.name}, line {number}: the header {quote(line, 200)} has no known "
                    f"name, and {quote(name)} is not where that field is read; {how_to_map(parser)}"
                )

    def _unknown_header(self, chunk: Chunk, top: list[str]) -> Iterator[str]:
        mapping, is_record = self._parser.mapping, 0 in chunk.accepted[:1]
        if self._section.header or self._usual is None or (mapping.by_position and not is_record):
            return
        if not looks_like_a_header(top):
            return
        first = f"line {chunk.offsets[0]}, {quote(top[0])},"
        if is_record:
            yield f"{first} looks like a title or a header, but was read as a record; if it is one, delete it"
        elif not _DIGIT.search(top[0]):
            self._check_order(top[0], chunk.offsets[0])
            layout = ",".join(field.name for field in self._parser.schema.fields)
            fix = f"; {mapping.setting} maps any other layout" if mapping.setting else ""
            yield f"{first} names no known column, so the columns are read as {layout}{fix}"

    def _another_header(self, block: Block, chunk: Chunk) -> Iterator[str]:
        """A later header with no known name is only a reject, although the columns may change below it."""
        for index, reason, _ in () if self._has_found_header else chunk.rejects[:_SAMPLE]:
            line = block.records[index]
            if reason != "bad_time" or line == self._first_record or not self._section.is_delimited(line):
                continue
            if not _DIGIT.search(line) and chunk.accepted and chunk.accepted[-1] > index:
                self._has_found_header = True
                self._check_order(line, chunk.offsets[index])
                yield (
                    f"line {chunk.offsets[index]}, {quote(line)}, looks like another header, but names no "
                    "known column; the lines below it are read like those above, so if their columns "
                    "differ, split the file"
                )
                return

    def _untimed_line(self, chunk: Chunk) -> Iterator[str]:
        """A line without a time, in a file that has times, is often a row of totals."""
        for at in self._optional_times:
            times = chunk.frame.to_series(at).to_list()
            untimed, header = times.count(self._now_ms), self._section.header
            if untimed and (untimed < len(times) or (header and header.columns[at] is not None)):
                self._optional_times = []
                line = chunk.offsets[chunk.accepted[times.index(self._now_ms)]]
                yield f"line {line} has no time, and is given the present time"

    def _usual_shape(self, top: list[str]) -> tuple[str, int] | None:
        if not top or self._parser.columns is None:
            return None
        separator = mode(map(self._parser.splitter.separator, top))
        mapped = max(at or 0 for at in self._parser.columns) + 1
        named = len(self._section.header.names) if self._section.header else 0
        return separator, max(mode(self._width(line, separator) for line in top), mapped, named)

    def _wide_line(self, block: Block, chunk: Chunk) -> Iterator[str]:
        # A sheet's cells cannot shift, since no separator parts them.
        if self._usual is None or self._section.table.form == "sheet":
            return
        separator, width = self._usual
        # A surplus cell is harmless if it may be a part of a last column that nothing reads.
        last_read = max(at or 0 for at in self._parser.columns or [0])
        has_fixed_width = self._section.header or (separator == " " and not self._parser.schema.prefix)
        misfits = {}
        is_wide = chunk.widths > width
        if is_wide.any() and len(separator) == 1 and separator != " ":
            # Many programs end every line with a separator, and a spreadsheet pads all to the widest.
            mark = re.escape(separator)
            padded = re.compile(rf"^(?:[^{mark}]*{mark}){{{width}}}[ {mark}]*$")
            is_wide[search(padded, block.records)] = False
        for index, line, cells in self._section.layout.watcher.lines_among(chunk, is_wide, separator):
            if (found := _filled_width(cells)) <= width:
                continue
            wide = (
                f"has {found} columns where most have {width}; put a value that holds {separator!r} in quotes"
            )
            if (has_fixed_width and last_read == width - 1) or _is_cut_at_comma(line, last_read):
                misfits[index] = f"it {wide}"
            elif not self._has_found_wide_line:
                self._has_found_wide_line = True
                yield f"line {chunk.offsets[index]} {wide}, or the later columns are misread"
        chunk.reject_misfits(misfits)

    def _width(self, line: str, separator: str) -> int:
        """As the parser counts the cells, which joins a time that blanks have cut up."""
        with suppress(RejectError):
            return _filled_width(self._parser.split_line(line, separator))
        return 0


def _filled_width(cells: list[str]) -> int:
    return max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _is_cut_at_comma(line: str, last_read: int) -> bool:
    """Whether one of the cells that are read ends as in `Washington, DC`, where others have no blank."""
    cells = line.split(",")[1 : last_read + 1]
    return '"' not in line and sum(cell.startswith(" ") for cell in cells) == 1 < len(cells)


def _as_object(record: Any) -> dict[str, Any]:
    """A record as a dict; an empty one if it is not an object."""
    with suppress(RejectError):
        record = parse_json(record) if isinstance(record, str) and is_json(record) else record
    return record if isinstance(record, dict) else {}


def _lists_of_records(only_record: dict[str, Any]) -> Iterator[str]:
    """An API often wraps its records in one object, as in {"data": [...]}."""
    for key, value in only_record.items():
        if isinstance(value, list) and len(value) > 1 and isinstance(value[0], dict):
            yield (
                f"it is read as one record; if the records are the {len(value):,} objects under "
                f"{quote(key)}, take them out, as with: jq -c '.data[]'"
            )


def looks_like_a_header(top: list[str]) -> bool:
    """Whether the first line lacks the digits that the later ones all have."""
    below = top[len(top) // 2 :]
    return any(not test(top[0]) and all(map(test, below)) for test in (_DIGIT.search, _LEADING_DIGIT.match))


def formatted(field: Field, values: list[Any]) -> Iterator[str]:
    """What a spreadsheet or pandas does to a column of numbers."""
    texts = [value for value in values if type(value) is str and value != field.default]
    odd = [text for text in texts if not (text.isascii() and text.isdecimal())]
    if not odd:
        return
    if field.kind == "value":
        numbers = sum(type(value) in (int, float) for value in values)
        if numbers >= len(odd) or all(map(_FORMATTED_NUMBER.fullmatch, odd)):
            yield f"{field.name} {quote(odd[0])} is not a plain number, and stays text"
    elif digits := next(filter(str.isdecimal, odd), None):
        yield f"{field.name} {quote(digits)} is not in the digits 0 to 9, and does not equal an id that is"
    elif field.kind == "id" and all(map(_FORMATTED_ID.fullmatch, odd)):
        yield (
            f"{field.name} {quote(odd[0])} looks like an id that was saved as a number, and does not equal "
            "its plain digits; export the column as text"
        )
