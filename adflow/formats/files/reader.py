"""Reads a file of records as chunks of rows, and the small files that are taken whole."""

import logging
import pickle
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from adflow.errors import UserError
from adflow.formats.files.lines import Block, check_encoding, open_text, wrong_encoding
from adflow.formats.files.opening import name_of, open_parts
from adflow.formats.files.sections import Section, read_sections
from adflow.formats.files.tables import read_tables
from adflow.formats.files.warnings import Warnings
from adflow.formats.records import Layout
from adflow.formats.rejects import quote
from adflow.formats.schema import Chunk, Field, Schema
from adflow.formats.values import MAX_RECORD_BYTES
from adflow.settings import Settings

log = logging.getLogger(__name__)

_AREAS = Schema("areas", (Field("province"), Field("area", aliases=("region",))))


@dataclass
class FileChunk(Chunk):
    """A chunk that can also say what its records look like."""

    # Its first records, in the form that `advice` takes.
    sample: Callable[[], list[Any]] = field(default=list, repr=False)


def read_file(
    path: str | Path,
    schema: Schema,
    settings: Settings,
    *,
    encoding: str = "utf-8",
    now_ms: int,
    on_progress: Callable[[float], None] | None = None,
    currencies: set[str] | None = None,
) -> Iterator[FileChunk]:
    """The records of a file, folder or archive, without titles, headers and empty rows.

    "-" is standard input. A chunk's source is one file or sheet, and its offsets are line or row numbers in
    that. `on_progress` is told, often, the share that has been read. Files whose amounts will be added up
    share one set of `currencies`. Raises UserError, at any chunk, for a fault of a whole file.
    """
    currencies = set() if currencies is None else currencies

    def new_layout() -> Layout:
        layout = Layout(schema, settings)
        layout.parser.cells.currencies = currencies
        return layout

    blocks = (
        section_and_block
        for table in read_tables(path, new_layout(), encoding, on_progress)
        for section_and_block in read_sections(table, new_layout, encoding, now_ms)
    )
    warnings: dict[Section, Warnings] = {}
    told: set[str] = set()

    def tell(section: Section, texts: Iterator[str] | list[str]) -> None:
        # The parts of a folder are alike, so one warning stands for all.
        for text in texts:
            if text not in told:
                told.add(text)
                log.warning("%s: %s", section.table.name, text)

    def finish_table() -> None:
        for section in warnings:
            tell(section, section.layout.warnings())
        warnings.clear()

    for section, block, chunk in _parse_in_one_convention(name_of(path), blocks, now_ms):
        if section not in warnings:
            if warnings and next(iter(warnings)).table is not section.table:
                finish_table()
            warnings[section] = Warnings(section, now_ms)
        tell(section, warnings[section].check(block, chunk))
        yield FileChunk(**vars(chunk), sample=partial(section.sample, block))
    finish_table()


def _parse_in_one_convention(
    name: str, blocks: Iterator[tuple[Section, Block]], now_ms: int
) -> Iterator[tuple[Section, Block, Chunk]]:
    """Parse the blocks. A date such as 03/04/2020, or an amount such as 1.200, is read as the others agree.

    The value that settles it may come last, so from the first doubtful one on the blocks are parsed twice,
    and wait in a scratch file in between.
    """
    orders: set[str] = set()
    marks: set[str] = set()

    def learn(section: Section, block: Block) -> Chunk:
        cells = section.layout.parser.cells
        # To reject each doubtful date would take far longer, and such a chunk is not used.
        cells.seeks_order = True
        chunk = section.parse(block, now_ms)
        cells.seeks_order = False
        orders.update(cells.orders_seen)
        marks.update(cells.marks_seen)
        return chunk

    for section, block in blocks:
        chunk = learn(section, block)
        cells = section.layout.parser.cells
        if "either" in orders or (cells.saw_doubtful_amount and (chunk.rejects or cells.marks_seen != {"."})):
            break
        yield section, block, chunk
    else:
        return
    sections = []
    try:
        with tempfile.TemporaryFile() as scratch:
            for waiting, records in chain([(section, block)], blocks):
                learn(waiting, records)
                sections.append(waiting)
                pickle.dump(records, scratch)
            scratch.seek(0)
            for section in sections:
                cells = section.layout.parser.cells
                if ("day" in orders) != ("month" in orders):
                    cells.order = "day" if "day" in orders else "month"
                # Files of one folder may come from different countries, so a file's own marks come first.
                if known := cells.marks_seen or marks:
                    cells.mark = min(known) if len(known) == 1 else "either"
                block = pickle.load(scratch)
                yield section, block, section.parse(block, now_ms)
    except OSError as error:
        raise UserError(f"cannot copy {name} to {tempfile.gettempdir()}: {error.strerror}") from None


def read_areas(path: str | Path, *, encoding: str = "utf-8") -> dict[str, str]:
    """Province to area. The settings for input do not apply. One bad line raises UserError."""
    areas: dict[str, str] = {}
    for chunk in read_file(path, _AREAS, Settings.model_construct(nulls=()), encoding=encoding, now_ms=0):
        for index, reason, detail in chunk.rejects:
            if reason == "bad_encoding":
                raise wrong_encoding(chunk.source, encoding)
            raise UserError(
                f"{chunk.source}, line {chunk.offsets[index]}: {detail}; each line holds province,area"
            )
        for number, (province, area) in zip(chunk.offsets, chunk.rows, strict=True):
            if areas.setdefault(province, area) != area:
                raise UserError(
                    f"{chunk.source}, line {number}: {quote(province)} is in both {quote(areas[province])} "
                    f"and {quote(area)}; keep one"
                )
    return areas


def read_text(path: str | Path, *, encoding: str = "utf-8") -> str:
    """The whole of a small text file, such as a task. Raises UserError."""
    check_encoding(encoding)
    texts: list[str] = []
    for part in open_parts(path):
        if texts or part.kind != "text":
            raise UserError(f"{name_of(path)} is not one text file; is it the right file?")
        with open_text(part, encoding) as (_, file):
            texts.append(file.read(MAX_RECORD_BYTES + 1).removeprefix("\ufeff"))
            # Encoding it raises on what could not be decoded, which `open_text` then reports.
            if len(texts[0].encode()) > MAX_RECORD_BYTES:
                raise UserError(f"{part.name} is over {MAX_RECORD_BYTES // 1024} KiB; is it the right file?")
    return "".join(texts)
