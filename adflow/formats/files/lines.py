"""A text file as numbered lines, in blocks of bounded size."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, repeat
from typing import Any, NamedTuple, TextIO

import webencodings

from adflow.errors import UserError
from adflow.formats.files.opening import MIB, Part
from adflow.formats.values import MAX_LINES_IN_CELL, MAX_RECORD_BYTES, is_json
from adflow.lazy import pl

BLOCK_CHARACTERS = 2 * MIB
_BLOCK_LINES = 100_000
# For frames. The first block becomes rows, from which headers and warnings are learnt, so it is small.
_FIRST_BLOCK_CHARACTERS = 256 * 1024
LARGE_BLOCK_BYTES = 8 * MIB
_LARGE_BLOCK_LINES = 400_000
_MAX_LINE_CHARACTERS = 256 * MIB
# All that a spreadsheet writes for an empty row, and DOS at the end of a file.
_FILLER = ' \t,;"\x01\x1a'
_BINARY = re.compile(r"[\x00\x05-\x08\x0e-\x19]")


class Lines(Sequence[str]):
    """Lines that stay in a Polars series, until one is asked for."""

    def __init__(self, series: pl.Series) -> None:
        self.series = series

    def __len__(self) -> int:
        return len(self.series)

    def __iter__(self) -> Iterator[str]:
        return iter(self.series.to_list())

    def __getitem__(self, index: Any) -> Any:
        return Lines(self.series[index]) if isinstance(index, slice) else self.series.item(index)

    def __contains__(self, line: Any) -> bool:
        return bool((self.series == line).any())


def search(pattern: re.Pattern[str], lines: Sequence[str], *, found: bool = True) -> list[int]:
    """The indexes of the lines in which the pattern is found, or is not. Polars must read it as `re` does."""
    if isinstance(lines, Lines):
        return (lines.series.str.contains(pattern.pattern) == found).arg_true().to_list()
    return [index for index, match in enumerate(map(pattern.search, lines)) if bool(match) == found]


class Block(NamedTuple):
    """Some records of a file, each with its line or row number. They are all text, or all decoded objects."""

    numbers: Sequence[int]
    records: Sequence[Any]

    def keep(self, flags: Sequence[object]) -> Block:
        return Block(list(compress(self.numbers, flags)), list(compress(self.records, flags)))

    def cut(self, start: int, end: int | None = None) -> Block:
        return Block(self.numbers[start:end], self.records[start:end])


@contextmanager
def open_text(part: Part, encoding: str) -> Iterator[tuple[str, io.TextIOWrapper]]:
    """The start of the text, to look at, and the whole of it. A byte-order mark overrides `encoding`.

    A byte that cannot be decoded becomes a lone surrogate, so that it spoils only its own cell.
    Raises UserError.
    """
    try:
        given = webencodings.Encoding(encoding, codecs.lookup(encoding))
        head, found = webencodings.decode(part.stream.peek(), given)
        # The library knows no UTF-32, whose mark begins with that of UTF-16.
        if given.codec_info.name.startswith("utf-32"):
            head, found = part.stream.peek().decode(encoding, "replace"), given
        _check_is_text(part.name, head)
        yield head, io.TextIOWrapper(part.stream, found.codec_info.name, "surrogateescape")
    except UnicodeError:
        raise wrong_encoding(part.name, encoding) from None
    except OSError as error:
        raise UserError(f"cannot read {part.name}: {error.strerror}") from None


def check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise UserError(f"{encoding!r} is no text encoding; use a name such as utf-8 or gbk") from None


def wrong_encoding(name: str, encoding: str) -> UserError:
    return UserError(f"{name} is not {encoding} text; save it as UTF-8, or name its encoding with --encoding")


def read_lines(name: str, file: TextIO, separators: str) -> Iterator[Block]:
    """All lines but the empty rows. A quoted cell that holds line breaks is part of one line."""
    number = 1
    while text := _read_block(name, file, BLOCK_CHARACTERS):
        block, count = _as_list(text, number, separators)
        number += count
        for start in range(0, len(block.records), _BLOCK_LINES):
            yield block.cut(start, start + _BLOCK_LINES)


def read_large_blocks(name: str, file: io.TextIOWrapper, separators: str) -> Iterator[Block]:
    """As `read_lines`, for frames. After the first block, the records are `Lines` wherever they can be."""
    # Polars takes UTF-8, so such a file is not decoded: Latin-1 hands its bytes through unchanged.
    is_utf8 = file.encoding == "utf-8"
    if is_utf8:
        file.reconfigure(encoding="latin-1")
    number, size = 1, _FIRST_BLOCK_CHARACTERS
    while text := _read_block(name, file, size):
        data = text.encode("latin-1" if is_utf8 else "utf-8", "surrogateescape")
        found = _as_series(data, number) if number > 1 else None
        if not found:
            found = _as_list(data.decode(errors="surrogateescape") if is_utf8 else text, number, separators)
        block, count = found
        number, size = number + count, LARGE_BLOCK_BYTES
        del text, data
        for start in range(0, len(block.records), _LARGE_BLOCK_LINES):
            yield block.cut(start, start + _LARGE_BLOCK_LINES)


def _as_list(text: str, number: int, separators: str) -> tuple[Block, int]:
    """The records of a text that starts on this line, and how many lines it has."""
    # Files that were joined end to end have a byte-order mark each.
    lines = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").removesuffix("\n").split("\n")
    block = Block(range(number, number + len(lines)), lines)
    if '"' in text:
        _join_quoted_breaks(lines, separators)
    if not all(content := list(map(str.lstrip, lines, repeat(_FILLER)))):
        block = block.keep(content)
    return block, len(lines)


def _as_series(data: bytes, number: int) -> tuple[Block, int] | None:
    """As `_as_list`. None if some bytes are no text, or a record may span lines."""
    try:
        # Polars takes text that starts like `x^` for compressed data, so an empty line goes first.
        lines = pl.read_lines(b"\n" + data).to_series()[1:]
    except pl.exceptions.ComputeError:
        return None
    if b'"' in data:
        delimited = lines.filter(~lines.str.starts_with("{"))
        if not delimited.str.contains('^[^"]*(?:"[^"]*"[^"]*)*$').all():
            return None
    is_odd = lines.str.contains(f"^(?:\ufeff|[{_FILLER}]*$)")
    if not is_odd.any():
        return Block(range(number, number + len(lines)), Lines(lines)), len(lines)
    if lines.str.starts_with("\ufeff").any():
        return None
    numbers = (~is_odd).arg_true().cast(pl.Int64) + number
    return Block(numbers.to_list(), Lines(lines.filter(~is_odd))), len(lines)


def _check_is_text(name: str, head: str) -> None:
    # A crash or a rotated log can leave a run of zero bytes in a text file, which costs only its own line.
    lines = [line for line in head.lstrip("\x00").splitlines()[:200] if line]
    if sum(bool(_BINARY.search(line)) for line in lines) * 2 > max(len(lines), 1) and "\x00" in head:
        raise UserError(
            f"{name} is binary data of a kind that adflow does not read. It reads delimited text, JSON, "
            "Parquet, Avro and .xlsx; UTF-16 with no byte-order mark needs --encoding utf-16-le"
        )


def _read_block(name: str, file: TextIO, size: int) -> str:
    text = file.read(size) + _rest_of_line(name, file)
    # An odd number of quotes may mean that the block ends inside a quoted cell, so read on to its end.
    quotes = text.count('"') if '"' in text else 0
    for _ in range(MAX_LINES_IN_CELL):
        if quotes % 2 == 0:
            break
        line = _rest_of_line(name, file)
        quotes += line.count('"')
        text += line
    return text


def _rest_of_line(name: str, file: TextIO) -> str:
    """A line that is too long for a record is cut, after enough of it to be rejected as such."""
    kept = rest = file.readline(MAX_RECORD_BYTES + 1)
    skipped = 0
    while rest and not rest.endswith("\n"):
        rest = file.readline(MIB)
        if (skipped := skipped + len(rest)) > _MAX_LINE_CHARACTERS:
            raise UserError(
                f"{name} has a line of over {_MAX_LINE_CHARACTERS // MIB} MiB; is it the right file?"
            )
    return kept if not kept or kept.endswith("\n") else kept + "\n"


def _join_quoted_breaks(lines: list[str], separators: str) -> None:
    """Put each record that spans lines on the first of them, and leave the others empty."""
    for index in [index for index, line in enumerate(lines) if line.count('"') % 2]:
        if lines[index]:
            span = _record_span(lines[index : index + MAX_LINES_IN_CELL], separators)
            lines[index : index + span] = ["\n".join(lines[index : index + span]), *[""] * (span - 1)]


def _record_span(lines: list[str], separators: str) -> int:
    """How many of the lines the record that starts in the first one takes."""
    if is_json(lines[0]):
        return 1
    for separator in separators:
        reader = csv.reader((line + "\n" for line in lines), delimiter=separator, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            continue
        # In a tab-separated log a quote is often plain text. Two such quotes would enclose whole records.
        first, last = lines[0], lines[reader.line_num - 1]
        are_alike = 0 < first.count("\t") <= last.count("\t") or (first[:1] + last[:1]).isdecimal()
        has_swallowed = are_alike and any("\n" in cell and "\t" in cell for cell in cells)
        if reader.line_num > 1 and not has_swallowed:
            return reader.line_num
    return 1
