"""Warns of what a file may not mean, where the rules still give each record one reading."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, repeat
from statistics import mode
from typing import Any

from adflow.formats.delimited import split
from adflow.formats.record import RecordParser, is_json
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Chunk, Field, Row

log = logging.getLogger(__name__)

_SAMPLE = 200

_GROUPED = r"\d{1,3}(?:[,. '\xa0\u202f]\d{3})+"
_IP_ADDRESS = r"\d+\.\d+\.\d+\.\d+"
_FORMATTED_ID = re.compile(rf"\d+[.,]0+|(?!{_IP_ADDRESS}$){_GROUPED}")
_FORMATTED_NUMBER = re.compile(rf"\([\d.,]+\)|[\d.,]+-|(?!{_IP_ADDRESS}$)-?{_GROUPED}(?:[.,]\d+)?")
_DIGIT = re.compile(rb"\d")
_LEADING_DIGIT = re.compile(rb'[\s"]*\d')


class Doubts:
    """Logs each kind of doubt about one file at most once. `header_width` is 0 if it has no header."""

    def __init__(self, parser: RecordParser, header_width: int, now_ms: int) -> None:
        self._parser = parser
        self._header_width = header_width
        self._now_ms = now_ms
        self._is_first = True
        fields = enumerate(parser.schema.fields)
        self._optional_times = [at for at, field in fields if field.kind == "time" and not field.required]
        # The usual separator and number of columns, while no wider line has been seen.
        self._usual: tuple[str, int] | None = None

    def check(self, chunk: Chunk) -> None:
        doubts: list[str] = []
        if self._is_first:
            self._is_first = False
            top = [value for value in chunk.values[:_SAMPLE] if value]
            self._usual = self._usual_shape(top)
            doubts += self._unknown_header(chunk, top)
            doubts += _unknown_separator(chunk.rows[:_SAMPLE])
            for at, field in enumerate(self._parser.schema.fields):
                doubts += _formatted(field, [row[at] for row in chunk.rows[:_SAMPLE]])
        doubts += self._wide_line(chunk)
        doubts += self._untimed_line(chunk)
        for doubt in doubts:
            log.warning("%s: %s", chunk.source, doubt)

    def _unknown_header(self, chunk: Chunk, top: list[bytes]) -> Iterator[str]:
        mapping, below = self._parser.mapping, top[len(top) // 2 :]
        is_record = 0 in chunk.accepted[:1]
        if self._header_width or self._usual is None or (mapping.by_position and not is_record):
            return
        if not any(
            not test(top[0]) and all(map(test, below)) for test in (_DIGIT.search, _LEADING_DIGIT.match)
        ):
            return
        first = f"line {chunk.offsets[0]}, {quote(top[0].decode(errors='replace'))},"
        if is_record:
            yield f"{first} looks like a title or a header, but was read as a record; if it is one, delete it"
        elif not _DIGIT.search(top[0]):
            layout = ",".join(field.name for field in self._parser.schema.fields)
            fix = f"; {mapping.setting} maps any other layout" if mapping.setting else ""
            yield f"{first} names no known column, so the columns are read as {layout}{fix}"

    def _untimed_line(self, chunk: Chunk) -> Iterator[str]:
        """Such as a row of totals."""
        for at in self._optional_times:
            times = [row[at] for row in chunk.rows]
            if 0 < times.count(self._now_ms) < len(times):
                self._optional_times = []
                line = chunk.offsets[chunk.accepted[times.index(self._now_ms)]]
                yield f"line {line} has no time, unlike others, and is given the present time"

    def _usual_shape(self, top: list[bytes]) -> tuple[str, int] | None:
        texts = [text for line in top if not is_json(text := line.decode(errors="replace"))]
        if not texts or self._parser.columns is None:
            return None
        separator = mode(map(self._parser.splitter.separator, texts))
        mapped = max(at or 0 for at in self._parser.columns) + 1
        return separator, max(mode(_width(text, separator) for text in texts), mapped, self._header_width)

    def _wide_line(self, chunk: Chunk) -> Iterator[str]:
        if self._usual is None:
            return
        separator, width = self._usual
        lines: Any = chunk.values
        counts = list(map(bytes.count, lines, repeat(separator.encode(errors="replace"))))
        if max(counts) < width:
            return
        for index in islice((index for index in chunk.accepted if counts[index] >= width), _SAMPLE):
            text = lines[index].decode()
            if is_json(text) or self._parser.splitter.separator(text) != separator:
                continue
            if (found := _width(text, separator)) > width:
                self._usual = None
                yield (
                    f"line {chunk.offsets[index]} has {found} columns where most have {width}; if a value "
                    f"holds {separator!r}, put it in double quotes, or the later columns are misread"
                )
                return


def _width(text: str, separator: str) -> int:
    with suppress(RejectError):
        return max((at for at, cell in enumerate(split(text, separator), 1) if cell.strip()), default=0)
    return 0


def _unknown_separator(rows: list[Row]) -> Iterator[str]:
    """Where only the first field is required, a line that was not split is still a record."""
    for mark in "|，；":
        if rows and all(type(row[0]) is str and mark in row[0] and not any(row[1:2]) for row in rows):
            yield f"{quote(rows[0][0])} is read as one id, since {mark} is not the separator"


def _formatted(field: Field, values: list[Any]) -> Iterator[str]:
    """What a spreadsheet or pandas does to a column of numbers."""
    texts = [value for value in values if type(value) is str and value != field.default]
    odd = [text for text in texts if not (text.isascii() and text.isdecimal())]
    if not odd:
        return
    if field.kind == "value":
        numbers = sum(type(value) in (int, float) for value in values)
        if numbers >= len(odd) or all(map(_FORMATTED_NUMBER.fullmatch, odd)):
            yield f"{field.name} {quote(odd[0])} is not a plain number, and stays text"
    elif field.kind == "id" and all(map(_FORMATTED_ID.fullmatch, odd)):
        yield (
            f"{field.name} {quote(odd[0])} looks like an id that was saved as a number, and does not equal "
            "its plain digits; export the column as text"
        )
