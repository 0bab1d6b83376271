"""A text file as numbered records, in blocks of bounded size.

They are its lines, unless it is JSON that is not one object a line: an array, indented objects, or objects
with nothing between them.
"""

from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, repeat
from typing import Any, NamedTuple, TextIO

import webencodings

from adflow.errors import UserError
from adflow.formats.files.opening import MIB, Part
from adflow.formats.rejects import quote
from adflow.formats.shapes import Columns
from adflow.formats.values import MAX_LINES_IN_CELL, MAX_RECORD_BYTES, join_quoted_breaks
from adflow.lazy import np, pl

BLOCK_CHARACTERS = 8 * MIB
_BLOCK_LINES = 400_000
# The first block is small, so that a small file needs no Polars, and a wrong one is refused at once.
_FIRST_BLOCK_CHARACTERS = 256 * 1024
_MAX_LINE_CHARACTERS = 256 * MIB
# All that a spreadsheet writes for an empty row, and DOS at the end of a file.
_FILLER = ' \t,;"\x01\x1a'
_BINARY = re.compile(r"[\x00\x05-\x08\x0e-\x19]")

# Indentation makes an object longer than the record that it holds.
_MAX_OBJECT_CHARACTERS = MIB

_ARRAY = re.compile(r'\s*\[\s*(\]\s*\Z|[{"\[]|-?\d+\s*(,|\]\s*\Z))')
_INDENTED = re.compile(r'\s*\{[ \t\r]*\n\s*"')
# A line that is JSON by itself, or a lone bracket, followed by a line that is no JSON.
_ODD_FIRST_LINE = re.compile(r'\s*(\[|\[.*\])[ \t\r]*\n\s*(?!-?\d+\s*,?\s*[\n\]])[^\s\[\]{}",]')
_BETWEEN = re.compile(r"[\s,\[\]\ufeff\x1e]*")
_NEXT_ON_THE_LINE = re.compile(r"[ \t]*(,|\{)")
_JOINT = re.compile(r"\}[ \t]*\{")
_FIRST_KEY = re.compile(r'\{\s*("[^"\n]*")')
_INDENT = re.compile(r"\n\s*")

# Numbers stay text, since only the end of the object is wanted.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).raw_decode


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

    def columns(self) -> Columns:
        return Columns(np.arange(len(self)), lambda: self.series)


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
    number, size = 1, min(_FIRST_BLOCK_CHARACTERS, BLOCK_CHARACTERS)
    while text := _read_block(name, file, size):
        # Files that were joined end to end have a byte-order mark each.
        text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n") if "\ufeff" in text else text
        block, count = (number > 1 and _as_series(text, number)) or _as_list(text, number, separators)
        number, size = number + count, BLOCK_CHARACTERS
        del text
        for start in range(0, len(block.records), _BLOCK_LINES):
            yield block.cut(start, start + _BLOCK_LINES)


def _as_list(text: str, number: int, separators: str) -> tuple[Block, int]:
    """The records of a text that starts on this line, and how many lines it has."""
    lines = text.removesuffix("\n").split("\n")
    block = Block(range(number, number + len(lines)), lines)
    if '"' in text:
        join_quoted_breaks(lines, separators)
    if not all(content := list(map(str.lstrip, lines, repeat(_FILLER)))):
        block = block.keep(content)
    return block, len(lines)


def _as_series(text: str, number: int) -> tuple[Block, int] | None:
    """As `_as_list`. None if some bytes were no text, or a record may span lines."""
    try:
        lines = pl.Series([text.removesuffix("\n")]).str.split("\n").item()
    except UnicodeError:
        return None
    if '"' in text and not lines.str.contains(r'^\{|^[^"]*(?:"[^"]*"[^"]*)*$').all():
        return None
    has_content = lines.str.contains(f"[^{_FILLER}]")
    if has_content.all():
        return Block(range(number, number + len(lines)), Lines(lines)), len(lines)
    numbers = has_content.arg_true().cast(pl.Int64) + number
    return Block(numbers.to_list(), Lines(lines.filter(has_content))), len(lines)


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


def is_document(head: str) -> bool:
    """Whether a file that starts like this has to be cut into objects, and not into lines."""
    if _ARRAY.match(head):
        return not _ODD_FIRST_LINE.match(head)
    head = head.lstrip()
    if head.startswith("{") and (end := _end_of_object(head, 0)):
        return "\n" in head[:end] or bool(_NEXT_ON_THE_LINE.match(head, end))
    return bool(_INDENTED.match(head) or (head.startswith("{") and _JOINT.search(head.partition("\n")[0])))


def read_objects(name: str, file: TextIO) -> Iterator[Block]:
    """The text of each object on one line, with the number of the line that it starts on.

    A broken object is passed on, to be rejected, if the start of the next can be found. Raises UserError.
    """
    text, start, line, open_arrays, is_last = "", 0, 1, 0, False
    numbers: list[int] = []
    objects: list[str] = []
    while not is_last or start < len(text):
        if not is_last and len(text) - start <= _MAX_OBJECT_CHARACTERS:
            if objects:
                yield Block(numbers, objects)
                numbers, objects = [], []
            more = file.read(BLOCK_CHARACTERS)
            text, start, is_last = text[start:] + more, 0, not more
            continue
        if between := _BETWEEN.match(text, start)[0]:  # type: ignore[index]
            start, line = start + len(between), line + between.count("\n")
            open_arrays += between.count("[") - between.count("]")
            continue
        if text[start] != "{":
            found = quote(text[start : start + 50])
            raise UserError(f"{name}, line {line}: expected a JSON object, and found {found}")
        end = _end_of_object(text, start) or _end_of_broken_object(text, start, is_last)
        if not end or end - start > _MAX_OBJECT_CHARACTERS:
            raise UserError(
                f"{name}, line {line}: a JSON object is broken or over {_MAX_OBJECT_CHARACTERS // MIB} MiB. "
                "If the records are a list inside it, take them out, as with: jq -c '.data[]'"
            )
        numbers.append(line)
        objects.append(_INDENT.sub(" ", text[start:end]))
        start, line = end, line + text.count("\n", start, end)
        open_arrays -= objects[-1].rstrip().endswith("]")
    if objects:
        yield Block(numbers, objects)
    if open_arrays > 0:
        raise UserError(f"{name} is unfinished: its JSON array is still open at line {line}")


def split_joined(block: Block) -> Block:
    """Cut each line that holds several whole objects, as where two files of JSON lines were joined."""
    has_json = "{" in (block.records[0][0], block.records[-1][0])
    if not (joined := has_json and set(search(_JOINT, block.records))):
        return block
    numbers, records = [], []
    for index, (number, line) in enumerate(zip(block.numbers, block.records, strict=True)):
        for piece in _objects_of(line) if index in joined else [line]:
            numbers.append(number)
            records.append(piece)
    return Block(numbers, records)


def _objects_of(line: str) -> Iterator[str]:
    """What follows the last whole object is a piece too, unless no object starts there."""
    start = 0
    while (end := _end_of_object(line, start)) and (joint := _JOINT.match(line, end - 1)):
        yield line[start:end]
        start = joint.end() - 1
    yield line[start:]


def _end_of_object(text: str, start: int) -> int | None:
    # A decoding error counts the lines before it, so a short slice is tried first, to keep that cheap.
    for size in (2048, 32_768, _MAX_OBJECT_CHARACTERS):
        piece = text[start : start + size]
        try:
            return start + _decode(piece)[1]
        except json.JSONDecodeError as error:
            if error.pos < len(piece) - 16 and not error.msg.startswith("Unterminated"):
                break
        except RecursionError:
            break
    return None


def _end_of_broken_object(text: str, start: int, is_last: bool) -> int | None:
    """Where the next object that starts with the same key does, or else the end of the file."""
    key = _FIRST_KEY.match(text, start)
    following = key and re.compile(r"\{\s*" + re.escape(key[1])).search(text, start + 1)
    if following:
        return following.start()
    return len(text) if is_last and not _JOINT.search(text, start) and "}," not in text[start:] else None
