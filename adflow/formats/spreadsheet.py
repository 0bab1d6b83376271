"""CSV for a spreadsheet, in which users' text stays text. The commands and the API both write it."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from ipaddress import ip_network
from typing import Any

import orjson

from adflow.formats.further import PLAIN_ADDRESS

_READ_BACK_THE_SAME = re.compile(r"0|-?[1-9][0-9]{0,10}|[0-9]{4}-[0-9]{2}-[0-9]{2}")
_FORMULA = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r\n])")
_NUMBER_OR_DATE = re.compile(
    r"true|false|(?=.*\d)(?:[\d\s.,:/%$€£¥()e+\-年月日]|[ap]m|jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)+",
    re.IGNORECASE,
)


def csv_header(columns: Sequence[str]) -> bytes:
    """UTF-8 with the byte-order mark by which Excel knows it."""
    return _lines([map(_cell, columns)]).encode("utf-8-sig")


def csv_rows(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> bytes:
    """An int, a float or a Decimal is written as a number, and all else as text."""
    rows = list(rows)
    return _lines(zip(*(_cells([row.get(name) for row in rows]) for name in columns), strict=True)).encode()


def _lines(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO(newline="")
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue()


def _cells(values: list[Any]) -> Iterable[Any]:
    """A column at a time is far quicker, since most need no work or have few distinct values."""
    types = set(map(type, values))
    if types <= {int, float, Decimal}:
        return values
    if types <= {str, bool, type(None)}:
        return map({value: _cell(value) for value in set(values)}.__getitem__, values)
    return map(_cell, values)


def _cell(value: Any) -> Any:
    if type(value) in (int, float, Decimal):
        return value
    if not isinstance(value, str):
        return "" if value is None else orjson.dumps(value).decode()
    if _READ_BACK_THE_SAME.fullmatch(value):
        return value
    if _FORMULA.match(value):
        return "'" + value
    # Quotes do not stop Excel from reading 007 as 7 or rounding a long id. A tab does, and adflow trims it.
    return "\t" + value if _NUMBER_OR_DATE.fullmatch(value) and not _is_address(value) else value


def _is_address(text: str) -> bool:
    """An IP address or a subnet, which must stay as it is for a program's filter to match it."""
    if PLAIN_ADDRESS.fullmatch(text.removesuffix("/24")):
        return True  # The usual case, without the cost of `ip_network`.
    try:
        ip_network(text, strict=False)
    except ValueError:
        return False
    return True
