"""Cuts each file of a path into records, by its format."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from adflow.formats.files import lines
from adflow.formats.files.avro import read_avro
from adflow.formats.files.documents import is_document, read_objects, split_joined
from adflow.formats.files.header import find_header
from adflow.formats.files.lines import Block, check_encoding, open_text, read_large_blocks, read_lines
from adflow.formats.files.opening import Part, open_parts
from adflow.formats.files.parquet import read_parquet
from adflow.formats.files.workbook import read_sheets
from adflow.formats.frames import FrameLayout
from adflow.formats.records import Layout

log = logging.getLogger(__name__)

_BLOCK_OBJECTS = 20_000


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
    in_frames = isinstance(layout, FrameLayout)
    if part.kind == "workbook":
        yield from _wanted_sheets(part, layout)
    elif part.kind == "text":
        separators = [each for each in layout.parser.splitter.options if len(each) == 1]
        yield Table(part.name, "lines", _text_blocks(part, encoding, separators, in_frames), part.fields)
    elif part.kind == "Avro":
        yield Table(part.name, "objects", _object_blocks(read_avro(part)), part.fields)
    else:
        yield Table(part.name, "objects", read_parquet(part, layout.needed_keys, in_frames), part.fields)


def _text_blocks(part: Part, encoding: str, separators: list[str], in_frames: bool) -> Iterator[Block]:
    with open_text(part, encoding) as (head, file):
        if is_document(head):
            yield from read_objects(part.name, file)
        else:
            quoting = "".join(each for each in separators if each not in ' _"\r\n')
            read = read_large_blocks if in_frames else read_lines
            yield from map(split_joined, read(part.name, file, quoting))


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
