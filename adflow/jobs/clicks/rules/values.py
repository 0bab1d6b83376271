"""The values in a rules file: fields, lengths, and what a field is compared with. Each raises ValueError."""

import re
from datetime import date
from decimal import Decimal
from ipaddress import ip_address

from adflow.engine.days.dates import DAY_MS
from adflow.engine.queries.parameters import read_day, read_id
from adflow.formats.cells import Cells
from adflow.formats.further import OWN_NAME
from adflow.formats.rejects import quote
from adflow.jobs.clicks.click import subnet_of
from adflow.jobs.clicks.rules.ranges import parse_range
from adflow.jobs.clicks.rules.source import not_one_of
from adflow.jobs.clicks.schema import CLICK
from adflow.settings import Settings

FIELDS = ("user", "ad", "province", "city", "id", "ip", "subnet", "agent", "publisher", "cost")

_CELLS = Cells(CLICK, Settings.model_construct())
_FURTHER = {field.name: field for field in CLICK.further}
_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
_LENGTH = re.compile(r"([0-9]{1,9}) ?(ms|s|m|h)")


def read_field(value: object) -> str:
    if isinstance(value, str) and (value in FIELDS or OWN_NAME.fullmatch(value)):
        return value
    raise ValueError(not_one_of(value, "a field of a click", (*FIELDS, "x_…")))


def read_length(value: object) -> int:
    """A length of time, in milliseconds."""
    if not (parts := _LENGTH.fullmatch(str(value).strip())):
        raise ValueError(
            f'{quote(str(value))} is not a length; write one such as "500ms", "10s", "5m" or "1h"'
        )
    if (length_ms := int(parts[1]) * _UNIT_MS[parts[2]]) > DAY_MS:
        raise ValueError(f'a rule sees one day at a time, so {parts[0]} is too long; write "24h" at most')
    return length_ms


def read_window(value: object) -> int:
    """The length of a limit's windows in milliseconds, or 0 for the whole day."""
    if value == "day":
        return 0
    if not _LENGTH.fullmatch(str(value).strip()):
        raise ValueError(
            f'{quote(str(value))} is not a window; write "day", or a length such as "10s" or "1h"'
        )
    if not (length_ms := read_length(value)) or DAY_MS % length_ms:
        unit = str(value).strip().lstrip("0123456789 ")
        fitting = (n for n in range(length_ms // _UNIT_MS[unit], 0, -1) if not DAY_MS % (n * _UNIT_MS[unit]))
        raise ValueError(
            f'{value} does not divide 24 hours; use a length that does, such as "{next(fitting, 1)}{unit}"'
        )
    return length_ms


def read_count(value: object) -> int:
    if type(value) is not int or not 0 <= value <= 10**12:
        raise ValueError(f"{quote(str(value))} is not a count; write a whole number from 0, with no quotes")
    return value


def read_date(value: object) -> str:
    return value.isoformat() if type(value) is date else read_day(str(value))


def read_listed(field: str, value: object) -> str:
    """An item of `in`, spelled as the field of a click is."""
    if type(value) not in (str, int) and (field, type(value)) != ("cost", Decimal):
        raise ValueError(f"{quote(str(value))} is neither text nor a whole number; put it in quotes")
    text = str(value).strip()
    if field == "ip":
        return _ip(text)
    if field == "subnet":
        return _subnet(text)
    if field not in ("cost", "agent"):
        return read_id(text)
    if not (spelled := _CELLS.read(_FURTHER[field], text, 0)):
        raise ValueError(f"{quote(text)} is no value; test for that with missing = true")
    return str(spelled)


def _ip(text: str) -> str:
    first, last = parse_range(text)
    if first != last:
        raise ValueError(f"{quote(text)} is a range; test it with in_ranges")
    return str(ip_address(first))


def _subnet(text: str) -> str:
    subnet = subnet_of(str(ip_address(parse_range(text)[0])))
    if parse_range(subnet) != parse_range(text):
        raise ValueError(
            f"{quote(text)} is not a /24 or a /64; write {subnet}, or test other ranges with ip.in_ranges"
        )
    return subnet
