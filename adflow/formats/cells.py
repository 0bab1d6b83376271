"""One cell of a record, delimited or JSON, to the value of its field."""

import math
import re
from datetime import datetime
from typing import Any

from adflow.errors import UserError
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Field, Schema
from adflow.formats.times import EARLIEST_MS, EPOCH, MAX_AHEAD_MS, check_range, parse_time
from adflow.settings import Settings

MAX_ID_CHARACTERS = 255

# The tab, and Unicode's spaces.
BLANKS = " \t\xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))

# Half a surrogate pair counts as one: JSON can spell it, and nothing can store it.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_ROUNDED_ID = re.compile(r"\d([.,]\d+)?[Ee]\+\d\d", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d{1,18}", re.ASCII)
_DECIMAL = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}", re.ASCII)
_PLAIN_NUMBER = re.compile(r"[-\N{MINUS SIGN}]?(0|[1-9]\d{0,14})([.,]\d+)?", re.ASCII)
# A larger one may be an id that a spreadsheet rounded.
_SMALL_SCIENTIFIC = re.compile(r"-?\d[.,]\d+[Ee](-\d\d|\+0\d)", re.ASCII)
_EXACT_BELOW = 10**15
_JSON_KINDS = {float: "a fraction", bool: "true or false", list: "an array", dict: "an object"}


def parse_id(text: str) -> str:
    """Trim an id, which may leave it empty. Raises ValueError, in words for a person."""
    text = text.strip(BLANKS)
    if len(text) > MAX_ID_CHARACTERS:
        raise RejectError("bad_id", f"{quote(text)} has over {MAX_ID_CHARACTERS} characters")
    if _CONTROL.search(text):
        raise RejectError("bad_id", f"{quote(text)} has a control character")
    if "+" in text and _ROUNDED_ID.fullmatch(text):
        raise RejectError(
            "ambiguous", f"{quote(text)} is an id that a spreadsheet rounded; export the column as text"
        )
    return text


class Cells:
    """Reads the cells of one schema."""

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.missing = schema.missing | {""}
        self.zone = settings.input_zone
        self.pattern = settings.time_format
        if self.pattern:
            _check_pattern(self.pattern)

    def read(self, field: Field, cell: Any, now_ms: int) -> Any:
        """The field's value, or its default. `cell` is text, None or any JSON value. Raises RejectError."""
        if type(cell) is str:
            cell = cell.strip(BLANKS)
        if cell is None or (type(cell) in (str, int) and str(cell) in self.missing):
            value: Any = None
        elif field.kind == "id":
            value = _id(cell)
        elif field.kind == "time":
            value = self._time(cell, now_ms)
        elif field.kind == "ids":
            value = self._ids(cell)
        elif field.kind == "number":
            value = _number(cell)
        else:
            value = _text(cell) if field.kind == "text" else _value(cell)
        if value is not None:
            return value
        if field.required:
            raise RejectError("missing_field", "no value")
        return field.default

    def _time(self, cell: Any, now_ms: int) -> int:
        # What `adflow feed` sends, which no pattern may read as something else.
        if type(cell) is int and EARLIEST_MS <= cell <= now_ms + MAX_AHEAD_MS:
            return cell
        if type(cell) not in (str, int, float):
            raise RejectError("bad_time", f"{_JSON_KINDS[type(cell)]} is not a time")
        return check_range(parse_time(str(cell), self.zone, self.pattern), now_ms, str(cell))

    def _ids(self, cell: Any) -> list[str] | None:
        items = cell.split(",") if type(cell) is str else cell if type(cell) is list else [cell]
        ids = (_id(item) for item in items if item is not None)
        return [each for each in ids if each not in self.missing] or None


def _id(cell: Any) -> str:
    if type(cell) not in (str, int):
        raise RejectError("bad_id", f"expected text or an integer, not {_JSON_KINDS[type(cell)]}")
    return parse_id(str(cell))


def _text(cell: Any) -> str:
    if type(cell) is float and not abs(cell) < _EXACT_BELOW:
        raise RejectError("bad_number", f"{cell} is not an exact number")
    return str(cell).lower() if type(cell) in (float, bool) else _id(cell)


def _value(cell: Any) -> int | float | str:
    if type(cell) is str and _SMALL_SCIENTIFIC.fullmatch(cell):
        return _number(cell)
    text = _text(cell)
    is_number = type(cell) is float or (_PLAIN_NUMBER.fullmatch(text) and not _THOUSANDS.fullmatch(text))
    return _number(text) if is_number else text


def _number(cell: Any) -> int | float:
    if type(cell) not in (str, int, float):
        raise RejectError("bad_number", f"{_JSON_KINDS[type(cell)]} is not a number")
    text = str(cell).replace("\N{MINUS SIGN}", "-")
    if _INTEGER.fullmatch(text):
        return int(text)
    if _THOUSANDS.fullmatch(text):
        raise RejectError("ambiguous", f"the comma in {quote(text)} could mark decimals or thousands")
    if _DECIMAL.fullmatch(text) and math.isfinite(number := float(text.replace(",", "."))):
        return number
    raise RejectError("bad_number", f"{quote(text)} is not a number")


def _check_pattern(pattern: str) -> None:
    sample = EPOCH.replace(year=2020)
    try:
        has_year = datetime.strptime(sample.strftime(pattern), pattern).year != 1900
    except (ValueError, re.error):
        has_year = False
    if not has_year:
        raise UserError(
            f"ADFLOW_TIME_FORMAT (--time-format): {quote(pattern)} is not a strptime pattern with a year, "
            "such as '%d/%m/%Y %H:%M:%S'"
        )
