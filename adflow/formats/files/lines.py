"""A text file as numbered lines, in blocks of bounded size."""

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

BLOCK_CHARACTERS = 2 * MIB
_BLOCK_LINES = 100_000
_MAX_LINE_CHARACTERS = 256 * MIB
# All that a spreadsheet writes for an empty row, and DOS at the end of a file.
_FILLER = ' \t,;"\x01\x1a'
_BINARY = re.compile(r"[\x00\x05-\x08\x0e-\x19]")


class Block(NamedTuple):
    """Some records of a file, each with its line or row number. They are all text, or all decoded objects."""

    numbers: Sequence[int]
    records: list[Any]

    def keep(self, flags: Sequence[object]) -> "Block":
        return Block(list(compress(self.numbers, flags)), list(compress(self.records, flags)))

    def cut(self, start: int, end: int | None = None) -> "Block":
        return Block(self.numbers[start:end], self.records[start:end])


@contextmanager
def open_text(part: Part, encoding: str) -> Iterator[tuple[str, TextIO]]:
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
    while text := _read_block(name, file):
        # Files that were joined end to end have a byte-order mark each.
        lines = text.removeprefix("\ufeff").replace("\n\ufeff", "\n").removesuffix("\n").split("\n")
        block = Block(range(number, number + len(lines)), lines)
        number += len(lines)
        if '"' in text:
            _join_quoted_breaks(lines, separators)
        if not all(content := list(map(str.lstrip, lines, repeat(_FILLER)))):
            block = block.keep(content)
        for start in range(0, len(block.records), _BLOCK_LINES):
            yield block.cut(start, start + _BLOCK_LINES)


def _check_is_text(name: str, head: str) -> None:
    # A crash or a rotated log can leave a run of zero bytes in a text file, which costs only its own line.
    lines = [line for line in head.lstrip("\x00").splitlines()[:200] if line]
    if sum(bool(_BINARY.search(line)) for line in lines) * 2 > max(len(lines), 1) and "\x00" in head:
        raise UserError(
            f"{name} is binary data of a kind that adflow does not read. It reads delimited text, JSON, "
            "Parquet, Avro and .xlsx; UTF-16 with no byte-order mark needs --encoding utf-16-le"
        )


def _read_block(name: str, file: TextIO) -> str:
    text = file.read(BLOCK_CHARACTERS) + _rest_of_line(name, file)
    # An odd number of quotes may mean that the block ends inside a quoted cell, so read on to its end.
    quotes = text.count('"')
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
