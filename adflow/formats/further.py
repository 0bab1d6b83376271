"""Further fields, which a record has only if the mapping names them, and the spelling of their values."""

import re
import socket
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from ipaddress import IPv6Address
from typing import Any

from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Field, Row, Schema

MAX_OWN_FIELDS = 16
MAX_NOTE_CHARACTERS = 1000
MAX_AMOUNT = 10**9
# `adflow feed` adds this key to a record with further fields, which are then read under any mapping.
FEED_MARK = "adflow_feed"

OWN_NAME = re.compile(r"x_\w{1,62}", re.ASCII)
# An address and an amount that are already in their shortest spelling.
PLAIN_ADDRESS = re.compile(r"\.".join(["(?:1[0-9][0-9]|2[0-4][0-9]|25[0-5]|[1-9]?[0-9])"] * 4))
PLAIN_AMOUNT = re.compile(r"(?:0|[1-9][0-9]{0,8})(?:\.[0-9]{0,5}[1-9])?")

_MILLIONTH = Decimal("0.000001")
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"


def further_fields(schema: Schema, names: Iterable[Any]) -> tuple[Field, ...]:
    """The further fields among the names: first those that the schema lists, and then the user's own."""
    if not schema.further:
        return ()
    given = {name for name in names if type(name) is str}
    own = [Field(name, required=False) for name in sorted(filter(OWN_NAME.fullmatch, given))]
    return (*(field for field in schema.further if field.name in given), *own)


def has_too_many(fields: Iterable[Field]) -> bool:
    return sum(field.name.startswith("x_") for field in fields) > MAX_OWN_FIELDS


def as_fed(names: list[str], row: Row) -> dict[str, Any]:
    """The object that `adflow feed` sends for a row. `names` are those of the schema's standard fields."""
    record = dict(zip(names, row, strict=False))
    return record if len(row) <= len(names) else {**record, **row[-1], FEED_MARK: True}


def parse_address(text: str) -> str | None:
    """The one spelling of an IP address, or None if the text is none. IPv4 inside IPv6 becomes IPv4."""
    if PLAIN_ADDRESS.fullmatch(text):
        return text
    try:
        # This is ten times as fast as `ipaddress`. A zone, such as %eth0, is no part of the value.
        packed = socket.inet_pton(socket.AF_INET6, text.partition("%")[0])
    except (OSError, ValueError):
        return None
    if packed.startswith(_MAPPED_IPV4):
        return socket.inet_ntoa(packed[12:])
    spelled = socket.inet_ntop(socket.AF_INET6, packed)
    return str(IPv6Address(packed)) if "." in spelled else spelled


def parse_amount(number: str) -> str:
    """The shortest plain spelling of a decimal number of money. Raises RejectError."""
    try:
        amount = Decimal(number.replace(",", "."))
    except InvalidOperation:
        raise RejectError("bad_number", f"{quote(number)} is out of range") from None
    if amount < 0:
        raise RejectError("bad_number", f"{quote(number)} is negative")
    if amount > MAX_AMOUNT:
        raise RejectError("bad_number", f"{quote(number)} is over {MAX_AMOUNT:,}")
    if (rounded := amount.quantize(_MILLIONTH)) != amount:
        raise RejectError(
            "bad_number", f"{quote(number)} has over 6 decimal places; round it, or send it as a decimal"
        )
    return f"{abs(rounded):f}".rstrip("0").removesuffix(".")
