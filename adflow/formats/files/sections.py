"""Divides a table at its headers, and sets up a parser for the records below each."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from statistics import mode
from typing import Any

import orjson

from adflow.errors import UserError
from adflow.formats.adviser import advice
from adflow.formats.cells import has_bad_bytes
from adflow.formats.conditions import names_kind_of_event
from adflow.formats.delimited import split
from adflow.formats.files.header import (
    MAX_TITLE_LINES,
    Header,
    find_header,
    find_later_headers,
    is_title,
    keeps_positions,
    lacking_columns,
)
from adflow.formats.files.lines import Block, Lines, wrong_encoding
from adflow.formats.files.parquet import Rows
from adflow.formats.files.tables import Table
from adflow.formats.paths import fold
from adflow.formats.records import Layout, OnDemand
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Chunk
from adflow.formats.values import is_json

_EXCEL_HINT = re.compile(r'"?sep=([\t -~])"?')
_SAMPLE_RECORDS = 100
_MAX_HEADERS = 1000


class Section:
    """Parses the records below one header, or those of a table that has none."""

    def __init__(self, table: Table, layout: Layout, header: Header | None) -> None:
        self.table = table
        self.layout = layout
        self.header = header
        # Whether the header's names decide the columns.
        self.goes_by_header = False
        # The name of each column of a delimited line, where it is known.
        self._names = header.names if header else []
        self._folder_fields = {key: value for key, value in table.fields.items() if _is_read(layout, key)}

    def set_up(self, top: Block) -> None:
        """Tell the parser the columns. `top` has the first records. Raises UserError if a field has none."""
        parser, header = self.layout.parser, self.header
        if not header:
            if self.table.form != "objects":
                parser.splitter.learn(top.records[: MAX_TITLE_LINES + 1])
            if self._folder_fields and any(map(self.is_delimited, top.records[:1])):
                self._names = self._positional_names(top.records[:_SAMPLE_RECORDS])
            return
        if header.separator is None:
            parser.cells.zone = parser.cells.w3c_zone
        if header.separator and len(header.names) > 1:
            parser.splitter.given = header.separator
        names = self.names_with_folders
        whole = header._replace(names=names, columns=parser.mapping.find(names))
        self.goes_by_header = not keeps_positions(parser, whole)
        if self.goes_by_header and (problem := lacking_columns(parser, whole)):
            raise UserError(f"{self.table.name}: {problem}{self.advice(top)}")
        try:
            parser.use_header(names)
        except UserError as error:
            raise UserError(f"{self.table.name}: {error}{self.advice(top)}") from None
        if self.goes_by_header:
            parser.columns = whole.columns
        elif self._folder_fields:
            self._names = self._positional_names(top.records[:_SAMPLE_RECORDS])

    def parse(self, block: Block, now_ms: int) -> Chunk:
        records: Sequence[Any] = block.records
        values, columns = None, []
        if self.table.form != "objects":
            values = records = OnDemand(_as_written, records)
        if self._folder_fields:
            records = list(map(self._with_folder_fields, block.records))
        elif isinstance(block.records, Lines | Rows):
            columns = [block.records.columns()]
        return self.layout.parse(
            self.table.name, None, block.numbers, records, now_ms, values=values, columns=columns
        )

    def sample(self, block: Block) -> list[Any]:
        """The first records: as dicts where their columns have names, and otherwise as they were written."""
        sample = []
        for record in block.records[:_SAMPLE_RECORDS]:
            with suppress(RejectError):
                if self.header and self.is_delimited(record):
                    record = dict(zip(self.header.names, self.cells(record), strict=False))
            is_text = isinstance(record, str)
            sample.append(_as_written(record) if is_text else self.table.fields | record)
        return sample

    def advice(self, block: Block) -> str:
        """The fields that the records have and a mapping to start from, to end a message with."""
        schema = self.layout.schema
        text = advice(schema, self.sample(block), is_file=True) if schema.prefix else ""
        return f"\n{text}" if text else ""

    @property
    def names_with_folders(self) -> list[str]:
        return self._names + list(self._folder_fields)

    def is_delimited(self, record: Any) -> bool:
        return isinstance(record, str) and not is_json(record) and self.layout.parser.takes_header

    def cells(self, line: str) -> list[str]:
        """Raises RejectError."""
        parser = self.layout.parser
        cells = split(line, parser.splitter.separator(line))
        # The parser joins a time that blanks have cut up, which is wrong if the header names each piece.
        return cells if self.header and len(cells) == len(self.header.names) else parser.split_line(line)

    def _with_folder_fields(self, record: Any) -> Any:
        """The record in a form that `Layout.parse` takes. Its own values win over the folders'."""
        if isinstance(record, dict):
            return self._folder_fields | record
        if self.is_delimited(record):
            try:
                return self._folder_fields | dict(zip(self._names, self.cells(record), strict=False))
            except RejectError as error:
                return error
        value = _as_written(record)
        if not is_json(record):
            return value
        return orjson.dumps(self._folder_fields)[:-1] + b"," + value.lstrip()[1:]

    def _positional_names(self, lines: Sequence[str]) -> list[str]:
        """Hive leaves the columns that its folders hold out of the lines, and writes no header."""
        mapping = self.layout.parser.mapping
        fields = mapping.fields
        if mapping.by_position and mapping.columns:
            names = {
                at: field.name for field, at in zip(fields, mapping.columns, strict=True) if at is not None
            }
            return [names.get(at, "") for at in range(max(names) + 1)]
        widths = [0]
        with suppress(RejectError):
            widths = [len(self.cells(line)) for line in lines] or widths
        in_folders = zip(fields, mapping.find(self._folder_fields), strict=True)
        has_all = mode(widths) >= len(self.layout.schema.fields)
        return [field.name for field, at in in_folders if has_all or at is None or field.kind == "time"]


def read_sections(
    table: Table, new_layout: Callable[[], Layout], encoding: str, now_ms: int
) -> Iterator[tuple[Section, Block]]:
    """The table's records without its titles and headers, in blocks that each lie in one section."""
    first = next(table.blocks, None)
    if first is None:
        return
    separator = "\t" if table.form == "sheet" else None
    if table.form == "lines" and (hint := _EXCEL_HINT.fullmatch(first.records[0])):
        separator, first = new_layout().parser.splitter.given or hint[1], first.cut(1)
    known: dict[Any, Section] = {}

    def section_for(header: Header | None, top: Block) -> Section:
        key = header and (header.separator, *header.names)
        if key not in known:
            if len(known) == _MAX_HEADERS:
                raise UserError(f"{table.name} has over {_MAX_HEADERS:,} different headers; split it")
            layout = new_layout()
            layout.parser.splitter.given = separator or layout.parser.splitter.given
            known[key] = Section(table, layout, header)
            known[key].set_up(top)
        return known[key]

    section = section_for(None, first)
    layout, blocks = section.layout, table.blocks
    if table.form == "objects" or not layout.parser.takes_header:
        yield from ((section, block) for block in chain([first], blocks) if block.records)
        return
    separators, header_line = layout.parser.splitter.options, None
    if header := find_header(layout, first.records, separators):
        above, header_line = first.cut(0, header.position), first.records[header.position]
        above = above.keep([not is_title(layout.parser, header, line, now_ms) for line in above.records])
        if above.records and header.separator:
            yield section, above
        first = first.cut(header.position + 1)
        section = section_for(header, first)
    else:
        _check_headless(section, first, encoding)
    for block in chain([first], blocks):
        start = 0
        for later in [*find_later_headers(layout, block.records, separators), None]:
            records = _only_records(section, block.cut(start, later and later.position), header_line)
            if records.records:
                yield section, records
            if later:
                start = later.position + 1
                section = section_for(later, block.cut(start, start + _SAMPLE_RECORDS))


def _as_written(line: str) -> bytes:
    return line.encode(errors="surrogateescape")


def _is_read(layout: Layout, key: str) -> bool:
    """Whether a folder's key matters. Records are read faster if none does, as with the usual `date=`."""
    mapping = layout.parser.mapping
    if fold(key) != "date":
        return mapping.may_read(key) or names_kind_of_event(key)
    is_named = any(key in path.heads() for path in (*mapping.paths, *mapping.where.values()))
    return is_named or 0 in mapping.find([key])


def _only_records(section: Section, block: Block, header_line: str | None) -> Block:
    """Leave out the comments of a W3C log, and copies of a header too short to be found by its names."""
    if section.header and section.header.separator is None:
        return block.keep([not line.startswith("#") for line in block.records])
    if header_line is not None and header_line in block.records:
        return block.keep([line != header_line for line in block.records])
    return block


def _check_headless(section: Section, top: Block, encoding: str) -> None:
    """Raises UserError if the settings name columns, and the file has neither a header nor JSON."""
    parser, lines = section.layout.parser, top.records[: MAX_TITLE_LINES + 1]
    if not lines or parser.columns is not None or any(map(is_json, lines)):
        return
    if not (lacking := parser.mapping.lacking(parser.mapping.find(section.names_with_folders))):
        return
    if has_bad_bytes(lines[0]):
        raise wrong_encoding(section.table.name, encoding)
    own_names = [name for name in lacking if name in parser.mapping.own_names.values()] or lacking
    raise UserError(
        f"{section.table.name} has no header with {', '.join(own_names)}, which {parser.mapping.setting} "
        f"needs; it starts with {quote(lines[0], 200)}. Correct the names, or map by position"
        + section.advice(top)
    )
