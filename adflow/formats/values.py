"""What a Kafka value holds before it is a record: a schema registry's framing, several lines, bytes."""

import csv
import re
from contextlib import suppress
from uuid import UUID

from adflow.formats.cells import BLANKS
from adflow.formats.delimited import read_csv
from adflow.formats.objects import parse_json
from adflow.formats.rejects import RejectError

MAX_RECORD_BYTES = 128 * 1024
MAX_LINES_IN_VALUE = 50_000
MAX_LINES_IN_CELL = 50

# Confluent's framing puts a zero byte and the schema's id, in four bytes, before the body.
FRAME_BYTES = 5
# Its newer form is the byte 1 and a GUID. Hive's lines may start with that byte too, but they go on as text.
_GUID_FRAME_BYTES = 17
_NOT_TEXT = re.compile("[\x00\x03-\x08\x0e-\x1f]|\ufffd.", re.DOTALL)
_JSON_BODY = re.compile(rb'\s*\{\s*["}]')
_LINE_END = re.compile(rb"\r\n?|\n")


def decode(value: bytes | None) -> str:
    """A record's text, without a byte-order mark or a line end. Raises RejectError.

    Bytes that are not UTF-8 become surrogates, so that they spoil only the cell that they are in.
    """
    if value and len(value) > MAX_RECORD_BYTES:
        raise RejectError("too_large", f"the record is over {MAX_RECORD_BYTES // 1024} KiB")
    text = (value or b"").decode(errors="surrogateescape").removeprefix("\ufeff").rstrip("\r\n")
    if not text.strip(BLANKS):
        raise RejectError("empty", "the record is empty")
    return text


def is_json(text: str) -> bool:
    return text.lstrip(" \t\r\n").startswith("{")


def framing_of(value: bytes) -> bytes:
    """The start of a value in Confluent's framing, which names its schema. Empty for any other value."""
    if len(value) >= FRAME_BYTES and value[0] == 0:
        return value[:FRAME_BYTES]
    if len(value) >= _GUID_FRAME_BYTES and value[0] == 1:
        frame = value[:_GUID_FRAME_BYTES]
        return frame if _NOT_TEXT.search(frame.decode(errors="replace")) else b""
    return b""


def schema_id(frame: bytes) -> int | UUID:
    return UUID(bytes=frame[1:]) if frame[0] else int.from_bytes(frame[1:], signed=True)


def unframe(value: bytes) -> bytes:
    """The JSON inside a value in Confluent's framing, or any other value as it is. Raises RejectError."""
    if not (frame := framing_of(value)):
        return value
    if _JSON_BODY.match(value, len(frame)):
        return value[len(frame) :]
    raise RejectError(
        "unknown_schema",
        f"starts like Avro or Protobuf with schema {schema_id(frame)} of a schema "
        "registry; set ADFLOW_SCHEMA_REGISTRY",
    )


def split_lines(value: bytes) -> list[bytes]:
    """The records in a Kafka value: its lines, unless together they are one JSON value.

    Empty lines are dropped, and a quoted CSV cell keeps its line breaks. Raises RejectError past the limit.
    """
    if framing_of(value) or not _LINE_END.search(value.rstrip(b"\r\n")):
        return [value]
    lines = [line for line in value.splitlines() if line.strip()]
    if not lines or _is_one_json_value(value, lines):
        return [value]
    if len(lines) > MAX_LINES_IN_VALUE:
        raise RejectError("too_large", f"the value has over {MAX_LINES_IN_VALUE:,} lines")
    if b'"' not in value:
        return lines
    texts = [line.decode("latin-1") for line in lines]
    join_quoted_breaks(texts, ",;")
    return [text.encode("latin-1") for text in texts if text]


def _is_one_json_value(value: bytes, lines: list[bytes]) -> bool:
    first = lines[0].removeprefix("\ufeff".encode()).strip()
    if not first.startswith((b"{", b"[")):
        return False
    # Indented JSON that is cut short is one bad record, and not a record for each of its lines.
    if first[:1] == b"{" and not first.endswith(b"}") and all(line[:1] != b"{" for line in lines[1:]):
        return True
    with suppress(RejectError):
        parse_json(value.decode("utf-8-sig", errors="replace"))
        return True
    return False


def join_quoted_breaks(lines: list[str], separators: str) -> None:
    """Put each record that spans lines on the first of them, and leave the others empty."""
    for index in [index for index, line in enumerate(lines) if line.count('"') % 2]:
        if lines[index] and not is_json(lines[index]):
            span = _record_span(lines[index : index + MAX_LINES_IN_CELL], separators)
            lines[index : index + span] = ["\n".join(lines[index : index + span]), *[""] * (span - 1)]


def _record_span(lines: list[str], separators: str) -> int:
    """How many of the lines the record that starts in the first one takes."""
    for separator in separators:
        reader = read_csv((line + "\n" for line in lines), separator)
        try:
            cells = next(reader)
        except csv.Error:
            continue
        # In a tab-separated log a quote is often plain text. Two such quotes would enclose whole records.
        first, last = lines[0], lines[reader.line_num - 1]
        are_alike = 0 < first.count("\t") <= last.count("\t") or (first[:1] + last[:1]).isdecimal()
        has_swallowed = are_alike and any("\n" in cell and "\t" in cell for cell in cells)
        if reader.line_num > 1 and not has_swallowed:
            return int(reader.line_num)
    return 1
