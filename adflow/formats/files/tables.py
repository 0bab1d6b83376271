"""Cuts each file of a path into records, by its format.

The sheets of an .xlsx workbook become lines of tab-separated text. fastavro decodes the records of an Avro
file, but the blocks around them are read here, since it would unpack one of any size.
"""

import io
import logging
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from adflow.errors import UserError
from adflow.formats.cells import EXACT_BELOW
from adflow.formats.files import lines
from adflow.formats.files.header import find_header
from adflow.formats.files.lines import (
    Block,
    check_encoding,
    is_document,
    open_text,
    read_lines,
    read_objects,
    split_joined,
)
from adflow.formats.files.opening import DECOMPRESSORS, MIB, Part, damage_named, open_parts
from adflow.formats.files.parquet import read_parquet
from adflow.formats.records import Layout
from adflow.formats.rejects import quote

log = logging.getLogger(__name__)

_BLOCK_OBJECTS = 20_000


# Sheets are streamed, but their shared texts and styles are held in memory.
_MAX_HELD_BYTES = 128 * MIB
_NOT_HELD = ("xl/worksheets/", "xl/media/", "xl/pivotCache/")
_MAX_ROWS = 1_048_576
_BLOCK_ROWS = 2000
_NEEDS_QUOTES = re.compile(r'[\t\r\n"{]')

_MAX_BLOCK_BYTES = 64 * MIB
_RUN_RECORDS = 512
_SYNC_BYTES = 16
_STREAM_CODECS = {"bzip2": "bzip2", "xz": "xz", "zstandard": "zstd"}


class Table(NamedTuple):
    """The records of one file or sheet. Read its blocks before asking for the next table."""

    name: str
    # A line is delimited or JSON, a sheet's row is a line with tabs, and an object is already decoded.
    form: Literal["lines", "sheet", "objects"]
    blocks: Iterator[Block]
    # The values of the `key=value` folders that it lies in.
    fields: dict[str, str | None]


def read_tables(
    path: str | Path, layout: Layout, encoding: str, on_progress: Callable[[float], None] | None = None
) -> Iterator[Table]:
    """`layout` says which sheets and columns are wanted. Raises UserError, also while blocks are read."""
    check_encoding(encoding)
    for part in open_parts(path, on_progress):
        yield from tables_of(part, layout, encoding)


def tables_of(part: Part, layout: Layout, encoding: str) -> Iterator[Table]:
    if part.kind == "workbook":
        yield from _wanted_sheets(part, layout)
    elif part.kind == "text":
        separators = [each for each in layout.parser.splitter.options if len(each) == 1]
        yield Table(part.name, "lines", _text_blocks(part, encoding, separators), part.fields)
    elif part.kind == "Avro":
        yield Table(part.name, "objects", _object_blocks(read_avro(part)), part.fields)
    else:
        yield Table(part.name, "objects", read_parquet(part, layout.parser.mapping.needed_keys), part.fields)


def _text_blocks(part: Part, encoding: str, separators: list[str]) -> Iterator[Block]:
    with open_text(part, encoding) as (head, file):
        if is_document(head):
            yield from read_objects(part.name, file)
        else:
            quoting = "".join(each for each in separators if each not in ' _"\r\n')
            yield from map(split_joined, read_lines(part.name, file, quoting))


def _object_blocks(runs: Iterable[tuple[list[Any], int]]) -> Iterator[Block]:
    """Gather short runs of objects, each given with its size, into numbered blocks of bounded size."""
    first, size = 1, 0
    objects: list[Any] = []
    for run, run_size in runs:
        objects += run
        size += run_size
        if size >= lines.BLOCK_CHARACTERS or len(objects) >= _BLOCK_OBJECTS:
            yield Block(range(first, first + len(objects)), objects)
            first, size, objects = first + len(objects), 0, []
    if objects:
        yield Block(range(first, first + len(objects)), objects)


def _wanted_sheets(part: Part, layout: Layout) -> Iterator[Table]:
    """Every sheet whose header names the required fields, or else the first that is not empty."""
    sheets = read_sheets(part)
    fits = {}
    for title, read in sheets.items():
        if top := next(read(), None):
            header = find_header(layout, top.records, ["\t"])
            fits[title] = header is not None and not layout.parser.mapping.lacking(header.columns)
    wanted = [title for title in fits if fits[title]] or list(fits)[:1]
    if len(fits) > 1:
        left_out = ", ".join(repr(title) for title in fits if title not in wanted)
        rest = f"; not {left_out}, with no header that fits" if left_out else ""
        log.warning("%s: reading the sheets %s%s", part.name, ", ".join(map(repr, wanted)), rest)
    for title in wanted:
        name = f"{part.name}[{title}]" if len(fits) > 1 else part.name
        yield Table(name, "sheet", sheets[title](), part.fields)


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


def read_avro(part: Part) -> Iterator[tuple[list[dict[str, Any]], int]]:
    """Runs of records, each with its size in bytes. Raises UserError."""
    with damage_named(part.name, "Avro"):
        from fastavro import schemaless_reader

        from adflow.formats.avro_schema import load_schema, prepare_schema

        def read(stream: Any, schema: Any) -> Any:
            return schemaless_reader(stream, schema, None, handle_unicode_errors="surrogateescape")

        # The header has to lie within the start of the file, which bounds what it can ask for.
        header = io.BytesIO(part.stream.peek())
        header.seek(4)
        about = read(header, {"type": "map", "values": "bytes"})
        sync = part.stream.read(header.tell() + _SYNC_BYTES)[-_SYNC_BYTES:]
        written = load_schema(about["avro.schema"])
        try:
            schema = prepare_schema(written)
        except ValueError as error:
            raise UserError(f"the Avro schema of {part.name} {error}") from None
        codec = about.get("avro.codec", b"null").decode()
        while part.stream.peek(1):
            count, size = read(part.stream, "long"), read(part.stream, "long")
            if not 0 <= size <= _MAX_BLOCK_BYTES:
                raise ValueError(f"a block claims {size:,} bytes; the limit is {_MAX_BLOCK_BYTES // MIB} MiB")
            packed = part.stream.read(size)
            if part.stream.read(_SYNC_BYTES) != sync:
                raise ValueError("a block does not end with the file's marker")
            data = _unpack(part.name, codec, packed)
            block = io.BytesIO(data)
            for start in range(0, count, _RUN_RECORDS):
                before = block.tell()
                records = [read(block, schema) for _ in range(min(_RUN_RECORDS, count - start))]
                yield records, block.tell() - before
            if block.tell() != len(data):
                raise ValueError("a block is longer than its records")


def _unpack(name: str, codec: str, packed: bytes) -> bytes:
    data: bytes | None = packed
    if codec == "deflate":
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, _MAX_BLOCK_BYTES + 1)
    elif codec in _STREAM_CODECS:
        data = DECOMPRESSORS[_STREAM_CODECS[codec]](io.BytesIO(packed)).read(_MAX_BLOCK_BYTES + 1)
    elif codec == "snappy":
        import cramjam

        snappy, body, checksum = cramjam.snappy, packed[:-4], packed[-4:]
        data = (
            bytes(snappy.decompress_raw(body))
            if snappy.decompress_raw_len(body) <= _MAX_BLOCK_BYTES
            else None
        )
        if data is not None and zlib.crc32(data) != int.from_bytes(checksum):
            raise ValueError("a block does not match its checksum")
    elif codec != "null":
        raise UserError(f"{name} is Avro packed with {quote(codec)}, which adflow does not read; use deflate")
    if data is None or len(data) > _MAX_BLOCK_BYTES:
        raise UserError(f"{name} has an Avro block of over {_MAX_BLOCK_BYTES // MIB} MiB; write smaller ones")
    return data
