"""A file, plain or gzip, to numbered lines of UTF-8, in bounded blocks."""

import csv
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress, repeat
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from adflow.errors import UserError
from adflow.formats.record import MAX_RECORD_BYTES, is_json

_BLOCK_CHARACTERS = 2 * 1024 * 1024
_BLOCK_LINES = 100_000
_MAX_LINES_IN_CELL = 50
# All that a spreadsheet writes for an empty row, and DOS at the end of a file.
_FILLER = b' \t,;"\x01\x1a'
# How zip and xlsx, xls, xz and zstd files start.
_PACKED = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\xfd7zX", b"\x28\xb5\x2f\xfd")


class Block(NamedTuple):
    numbers: Sequence[int]
    lines: list[bytes]

    def keep(self, flags: Sequence[object]) -> "Block":
        return Block(list(compress(self.numbers, flags)), list(compress(self.lines, flags)))

    def cut(self, start: int, end: int | None = None) -> "Block":
        return Block(self.numbers[start:end], self.lines[start:end])


def name_of(path: str | Path) -> str:
    return "standard input" if path == "-" else str(path).encode(errors="replace").decode()


@contextmanager
def open_text(
    path: str | Path, encoding: str, on_progress: Callable[[int], None] | None = None
) -> Iterator[TextIO]:
    """Undecodable bytes come as surrogates, so they spoil only their own line. Raises UserError."""
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))
            data: Any = io.BufferedReader(_Counted(file, on_progress))
            start = data.peek(4)
            if start.startswith(_PACKED):
                raise UserError(f"{name_of(path)} is a workbook or an archive; save or unpack it as CSV")
            if start.startswith(b"\x1f\x8b"):
                data = gzip.GzipFile(fileobj=data)
            yield io.TextIOWrapper(data, encoding, "surrogateescape")
    except LookupError:
        raise UserError(f"{encoding!r} is no text encoding; use a name such as utf-8 or gbk") from None
    except UnicodeError:
        raise wrong_encoding(path, encoding) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{name_of(path)} is a damaged or unfinished gzip file: {error}") from None
    except OSError as error:
        raise UserError(f"cannot read {name_of(path)}: {error.strerror}") from None


def wrong_encoding(path: str | Path, encoding: str) -> UserError:
    return UserError(
        f"{name_of(path)} is not {encoding} text; save it as UTF-8, or name its encoding with --encoding"
    )


def read_blocks(
    path: str | Path, encoding: str, on_progress: Callable[[int], None] | None = None
) -> Iterator[Block]:
    """All lines but the empty rows. A quoted cell that holds line breaks is part of one line."""
    with open_text(path, encoding, on_progress) as file:
        number = 1
        while text := _read_lines(file):
            data = text.removeprefix("\ufeff").removesuffix("\n").encode(errors="surrogateescape")
            lines = data.split(b"\n")
            block = Block(range(number, number + len(lines)), lines)
            number += len(lines)
            if b'"' in data:
                block = _join_quoted_breaks(block)
            if not all(content := list(map(bytes.lstrip, block.lines, repeat(_FILLER)))):
                block = block.keep(content)
            for start in range(0, len(block.lines), _BLOCK_LINES):
                yield block.cut(start, start + _BLOCK_LINES)


def _read_lines(file: TextIO) -> str:
    text = file.read(_BLOCK_CHARACTERS) + _rest_of_line(file)
    # Try not to stop inside a quoted cell.
    quotes = text.count('"')
    for _ in range(_MAX_LINES_IN_CELL):
        if quotes % 2 == 0:
            break
        line = _rest_of_line(file)
        quotes += line.count('"')
        text += line
    return text


def _rest_of_line(file: TextIO) -> str:
    """Of a line past the limit, only enough to see that it is."""
    kept = rest = file.readline(MAX_RECORD_BYTES + 1)
    while rest and not rest.endswith("\n"):
        rest = file.readline(_BLOCK_CHARACTERS)
    return kept if not kept or kept.endswith("\n") else kept + "\n"


def _join_quoted_breaks(block: Block) -> Block:
    lines = block.lines
    for index in [index for index, line in enumerate(lines) if line.count(b'"') % 2]:
        span = _record_span(lines[index : index + _MAX_LINES_IN_CELL])
        lines[index : index + span] = [b"\n".join(lines[index : index + span]), *[b""] * (span - 1)]
    return block


def _record_span(lines: list[bytes]) -> int:
    """How many of the lines the CSV record that starts in the first one takes."""
    if is_json(lines[0].decode("latin-1")) or b"\t" in lines[0]:
        return 1
    for separator in ",;":
        reader = csv.reader((line.decode("latin-1") for line in lines), delimiter=separator, strict=True)
        try:
            next(reader)
        except csv.Error:
            continue
        if reader.line_num > 1:
            return reader.line_num
    return 1


class _Counted(io.RawIOBase):
    """Tells how many bytes were read, also from a pipe."""

    def __init__(self, file: Any, on_progress: Callable[[int], None] | None) -> None:
        self._file = file
        self._on_progress = on_progress
        self._total = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._file.readinto(buffer)
        self._total += size
        if self._on_progress:
            self._on_progress(self._total)
        return size
