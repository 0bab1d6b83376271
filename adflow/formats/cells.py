"""One cell of a record, be it text or a decoded value, to the value of its field."""

import math
import re
from datetime import UTC, date, datetime, time, tzinfo
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID

from adflow.errors import UserError
from adflow.formats.further import (
    MAX_NOTE_CHARACTERS,
    PLAIN_ADDRESS,
    ZERO_ADDRESSES,
    currency_of,
    decimal_mark,
    decode_agent,
    is_doubtful,
    may_be_one_currency,
    parse_address,
    parse_amount,
)
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Field, Schema
from adflow.formats.times import (
    EARLIEST_MS,
    EPOCH,
    MAX_AHEAD_MS,
    check_range,
    match_number,
    match_pattern,
    moment_to_ms,
    only_order,
    parse_time,
    pattern_width,
)
from adflow.settings import Settings

MAX_ID_CHARACTERS = 255
TIME_FORMAT = "ADFLOW_TIME_FORMAT (--time-format)"

# The tab, and Unicode's spaces.
BLANKS = " \t\xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))

# What databases write for a missing value, and what programs write too. ADFLOW_NULLS replaces both.
_DATABASE_NULLS = frozenset({"\\N", "NULL"})
_SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!"}
_ALL_NULLS = _DATABASE_NULLS | _SPREADSHEET_ERRORS | {"null", "None", "undefined", "NaN"}
# What a form or a person puts where a number is not known.
_NO_NUMBER = re.compile(
    r"\W*(#?n\W?[ad]|nil|nan|null|none|blank|empty|unk|unknown|unspecified|undisclosed|missing|private|refused"
    r"|declined|(not|no|prefer)[ _][a-z_ ]+|未知|未填写?|保密|不详|无)?\W*",
    re.IGNORECASE,
)

# Half a surrogate pair counts as a control character: JSON can spell it, but nothing can store it.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# A list as pandas, PostgreSQL or Spark write it into one cell.
_LIST = re.compile(r"\[(.*)\]|\{(.*)\}|(?:WrappedArray|ArraySeq|List)?\((.*)\)", re.DOTALL)
# NumPy puts only blanks between the items.
_NUMPY_GAP = re.compile(r"(?<=')\s+(?=')|(?<=\d)\s+(?=\d+(?:\s|$))")
_ROUNDED_ID = re.compile(r"\d([.,]\d+)?[Ee]\+\d\d", re.ASCII)
_EPOCH_MS = re.compile(r"1\d{12}", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d{1,18}", re.ASCII)
_DECIMAL = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}", re.ASCII)
_PLAIN_NUMBER = re.compile(r"[-\N{MINUS SIGN}]?(0|[1-9]\d{0,14})([.,]\d+)?", re.ASCII)
# A number with a larger exponent may be an id that a spreadsheet rounded.
_SMALL_SCIENTIFIC = re.compile(r"-?\d[.,]\d+[Ee](-\d\d|\+0\d)", re.ASCII)
# A spreadsheet keeps 15 digits of a number.
EXACT_BELOW = 10**15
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


def has_bad_bytes(text: str) -> bool:
    """Whether the text was decoded from bytes that are not UTF-8."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def as_text(cell: Any) -> str:
    """A single value as a person would type it, trimmed; "" for none. Raises RejectError."""
    cell = _as_json(cell)
    if type(cell) is str:
        return cell.strip(BLANKS)
    if type(cell) in (list, dict):
        raise RejectError("bad_columns", f"expected one value, not {_JSON_KINDS[type(cell)]}")
    if type(cell) is float:
        cell = _whole(cell)
    return "" if cell is None else _text(cell)


class Cells:
    """Reads the cells of one schema. It notes how their times are written, for warnings and files."""

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self._missing = {field.name: _missing(schema, field, settings) for field in schema.fields}
        # Web servers log "-" for no value.
        self._missing_further = _missing(schema, Field("further"), settings) | {"-"}
        self._missing_address = self._missing_further.union(ZERO_ADDRESSES)
        # The first value that should have been an IP address, and was none.
        self.no_address: str | None = None
        self.zone: tzinfo = settings.input_zone
        self.w3c_zone = self.zone if settings.input_timezone else UTC
        self.pattern = settings.time_format
        if self.pattern:
            _check_pattern(self.pattern)
        # Whether the pattern is of bare digits, so that a number may fit it.
        self.has_digit_pattern = bool(self.pattern and pattern_width(self.pattern))
        # What comes first in a date such as 03/04/2020. While this is None, such a date is rejected.
        self.order: Literal["day", "month"] | None = None
        # True while a file is searched for that order. Such a date is then guessed, and read again later.
        self.seeks_order = False
        # What came first in the dates read so far: "day", "month", or "either" where both would fit.
        self.orders_seen: set[str] = set()
        # The first time that did not fit the pattern, and the first that had day and month the other way.
        self.off_pattern: str | None = None
        self.against_pattern: str | None = None
        # The decimal mark of a file, once all its amounts are known; those that the amounts so far prove; and
        # whether an amount such as 1.200 has been read.
        self.mark: str | None = None
        self.marks_seen: set[str] = set()
        self.saw_doubtful_amount = False
        # Those of the amounts so far. All the files that are read together share one set.
        self.currencies: set[str] = set()

    def missing(self, field: Field) -> frozenset[str]:
        """The spellings of a missing value."""
        further = self._missing_address if field.kind == "address" else self._missing_further
        return self._missing.get(field.name, further)

    def zone_of(self, field: Field) -> tzinfo:
        """The zone of the field's times that name none."""
        return self.w3c_zone if field.unit == "utc" else self.zone

    def check_currency(self, currency: str) -> None:
        """Raises RejectError if an earlier amount was in another currency, as a bill would add them up."""
        other = next(
            (each for each in sorted(self.currencies) if not may_be_one_currency(each, currency)), None
        )
        if other:
            raise RejectError(
                "ambiguous",
                f"the currency {quote(currency)} follows {quote(other)}, and a bill has one; convert the "
                "amounts, or keep one currency with --where",
            )
        self.currencies.add(currency)

    def read(self, field: Field, cell: Any, now_ms: int) -> Any:
        """The field's value, or its default. `cell` is text or any decoded value. Raises RejectError."""
        # These are most of all cells, and need none of the steps below.
        if type(cell) in (str, int) and (text := str(cell)) not in self.missing(field):
            if field.kind == "id" and text.isalnum() and len(text) <= MAX_ID_CHARACTERS:
                return text
            if field.kind == "time" and _EPOCH_MS.fullmatch(text) and not self.pattern:
                return self._time(field, int(cell), now_ms)
            if field.kind == "address" and PLAIN_ADDRESS.fullmatch(text):
                return text
        if field.kind in ("address", "note"):
            return self._address_or_note(field, cell)
        if field.kind == "time" and isinstance(cell, date):
            moment = cell if isinstance(cell, datetime) else datetime.combine(cell, time())
            return check_range(moment_to_ms(moment, self.zone_of(field)), now_ms)
        is_typed = not isinstance(cell, str | bytes)
        cell, missing = _as_json(cell), self.missing(field)
        if type(cell) is str:
            cell = cell.strip(BLANKS)
        elif type(cell) is float and field.kind in ("id", "ids"):
            cell = _whole(cell)
        elif type(cell) is float and field.kind == "amount":
            # A float prints as the shortest decimal that gives it, which is what the JSON said.
            cell = as_text(cell)
        elif type(cell) is float and math.isnan(cell):
            cell = None
        if cell is None or (type(cell) in (str, int) and str(cell) in missing):
            value: Any = None
        elif field.kind == "id":
            value = _id(cell)
        elif field.kind == "time":
            value = self._time(field, cell, now_ms)
        elif field.kind == "ids":
            value = [each for each in _ids(cell) if each not in missing] or None
        elif field.kind == "number":
            value = None if type(cell) is str and _NO_NUMBER.fullmatch(cell[:100]) else _number(cell)
        elif field.kind == "amount":
            value = parse_amount(str(cell), ".", field.unit) if is_typed else self._amount(field, cell)
        else:
            value = _text(cell) if field.kind == "text" else _value(cell)
        if value is not None:
            return value
        if field.required:
            raise RejectError(
                "missing_field", "no value" if cell in (None, "") else f"{quote(str(cell))} is no value"
            )
        return field.default

    def _amount(self, field: Field, text: str) -> str:
        if len(text) > MAX_ID_CHARACTERS:
            raise RejectError("bad_number", f"{quote(text)} is not a number")
        mark = field.mark
        if proven := decimal_mark([text]):
            self.marks_seen.add(proven)
        elif mark in (None, "either") and is_doubtful(text):
            self.saw_doubtful_amount = True
            mark = self.mark or ("either" if "," in self.marks_seen else mark)
        amount = parse_amount(text, mark, field.unit)
        if currency := currency_of(text):
            self.check_currency(currency)
        return amount

    def _address_or_note(self, field: Field, cell: Any) -> str | None:
        """These only describe a record, so no value of theirs is a reason to reject it."""
        if field.kind == "address" and isinstance(cell, list | tuple) and cell:
            cell = cell[0]
        if isinstance(cell, bytes):
            cell = cell.decode(errors="surrogateescape")
        if type(cell) is str and field.kind == "note":
            cell = decode_agent(cell.strip(BLANKS))
        if not (type(cell) is str or (type(cell) is int and abs(cell) < EXACT_BELOW)):
            return None
        text = _CONTROL.sub(" ", str(cell)).strip(BLANKS)[:MAX_NOTE_CHARACTERS].rstrip(BLANKS)
        if text in self.missing(field):
            return None
        if field.kind == "note":
            return text
        if (address := parse_address(text)) is None:
            self.no_address = self.no_address or text
        return address

    def _time(self, field: Field, cell: Any, now_ms: int) -> int:
        if type(cell) not in (str, int, float):
            raise RejectError("bad_time", f"{_JSON_KINDS[type(cell)]} is not a time")
        if type(cell) is float and cell.is_integer() and abs(cell) < 1e19:
            cell = int(cell)
        text, zone, is_local = str(cell), self.zone_of(field), field.unit == "local"
        if self.pattern:
            match = match_number if type(cell) is int else match_pattern
            if (time_ms := match(text, zone, self.pattern)) is not None:
                return check_range(time_ms, now_ms, text)
            if match(text, zone, _swap_day_and_month(self.pattern)) is not None:
                raise self._contradiction(text)
        if type(cell) is int and EARLIEST_MS <= cell <= now_ms + MAX_AHEAD_MS and not is_local:
            return cell
        time_ms = parse_time(text, zone, order=self._month_and_day, is_local=is_local)
        check_range(time_ms, now_ms, text)
        if self.pattern:
            self.off_pattern = self.off_pattern or text
        return time_ms

    def _month_and_day(self, text: str, first: int, second: int) -> tuple[int, int]:
        if first != second:
            order = "day" if first > 12 else "month" if second > 12 else "either"
            self.orders_seen.add(order)
            if self.pattern and (order, self.pattern[:2]) in (("day", "%m"), ("month", "%d")):
                raise self._contradiction(text)
            if self.order and order not in (self.order, "either"):
                raise RejectError("bad_time", f"{quote(text)} has the {order} first, unlike other dates")
        if self.order:
            return (second, first) if self.order == "day" else (first, second)
        if self.seeks_order and not self.pattern:
            return min(first, second), max(first, second)
        return only_order(text, first, second)

    def _contradiction(self, text: str) -> RejectError:
        self.against_pattern = self.against_pattern or text
        return RejectError(
            "bad_time", f"{quote(text)} has its day and month the other way round from {TIME_FORMAT}"
        )


def _missing(schema: Schema, field: Field, settings: Settings) -> frozenset[str]:
    is_text = field.is_free_text or field.kind in ("text", "value")
    usual = (_DATABASE_NULLS if is_text else _ALL_NULLS) | schema.nulls
    return schema.missing.union([""], field.missing, usual if settings.nulls is None else settings.nulls)


def _as_json(cell: Any) -> Any:
    """The JSON value that means the same as a value of Avro, Protobuf or Parquet. Raises RejectError."""
    if cell is None or type(cell) in (str, int, float, bool, list, dict):
        return cell
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    if isinstance(cell, date | time | UUID):
        return str(cell)
    if isinstance(cell, tuple):
        return list(cell)
    if isinstance(cell, Decimal) and cell.is_finite() and abs(cell.adjusted()) < MAX_ID_CHARACTERS:
        return int(cell) if cell == int(cell) else f"{cell:f}"
    raise RejectError("bad_columns", f"cannot read this {type(cell).__name__}")


def _whole(number: float) -> int | float | None:
    """pandas turns a column of integers into floats once it has a gap, and writes NaN for the gap."""
    if math.isnan(number):
        return None
    return int(number) if number.is_integer() and abs(number) < EXACT_BELOW else number


def _ids(cell: Any) -> list[str]:
    if type(cell) is not str:
        items = map(_as_json, cell if type(cell) is list else [cell])
        wholes = (_whole(item) if type(item) is float else item for item in items)
        return [_id(item) for item in wholes if item is not None]
    if match := _LIST.fullmatch(cell):
        inside = "".join(match.groups(""))
        parts = inside.split(",") if "," in inside else _NUMPY_GAP.split(inside)
        return [parse_id(part.strip().strip("'\"")) for part in parts]
    # Hive separates the items of an array with 0x02.
    return [parse_id(part) for part in cell.replace("\x02", ",").split(",")]


def _swap_day_and_month(pattern: str) -> str:
    return re.sub("%.", lambda match: {"%d": "%m", "%m": "%d"}.get(match[0], match[0]), pattern)


def _id(cell: Any) -> str:
    if type(cell) not in (str, int):
        raise RejectError("bad_id", f"expected text or an integer, not {_JSON_KINDS[type(cell)]}")
    return parse_id(str(cell))


def _text(cell: Any) -> str:
    if type(cell) is float and not abs(cell) < EXACT_BELOW:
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
    if _THOUSANDS.fullmatch(text):
        raise RejectError("ambiguous", f"the comma in {quote(text)} could mark decimals or thousands")
    if _INTEGER.fullmatch(text):
        return int(text)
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
            f"{TIME_FORMAT}: {quote(pattern)} is not a strptime pattern with a year, "
            "such as '%d/%m/%Y %H:%M:%S'"
        )
