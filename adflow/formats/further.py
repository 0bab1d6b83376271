"""Further fields, which a record has only if the mapping names them, and the spelling of their values."""

import re
import socket
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from ipaddress import IPv6Address
from typing import Any
from urllib.parse import unquote

from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Field, Row, Schema

MAX_OWN_FIELDS = 16
MAX_NOTE_CHARACTERS = 1000
MAX_AMOUNT = 10**9
# `adflow feed` adds this key to a record with further fields, which are then read under any mapping.
FEED_MARK = "adflow_feed"

OWN_NAME = re.compile(r"x_\w{1,62}", re.ASCII)
# An IPv4 address in its one spelling.
PLAIN_ADDRESS = re.compile(r"\.".join(["(?:1[0-9][0-9]|2[0-4][0-9]|25[0-5]|[1-9]?[0-9])"] * 4))

# What a collector writes in place of an address that it withholds.
ZERO_ADDRESSES = ("0.0.0.0", "::")

_MAPPED_IPV4 = bytes(10) + b"\xff\xff"
# The first item of a list, without its port, its brackets, or the `for=` of a Forwarded header.
_FIRST_ADDRESS = re.compile(
    r"""(?:for=)?[\[{"'/ ]*"""
    r"""(?:((?:::ffff:)?[0-9]+(?:\.[0-9]+){3}):[0-9]+|([^\]},;"'\s]+?)(?:/32|/128)?)"""
    r"""(?:[\]},;"'\s]|$)""",
    re.IGNORECASE,
)
_PLUS_FOR_BLANK = re.compile(r"\+(?!https?:)")

_SIGN = r"[A-Z]{0,3}[$£¥₠-₿￥￡]|(?!CP[AIMV])[A-Z]{3}|元|円|zł|Kč|Ft|kr\.?|Rs\.?|Rp"
_PRICED = re.compile(rf"({_SIGN})\s*([-+.,\d].*)|(.*[\d.,])\s*({_SIGN})")
_SAME_CURRENCY = {"US$": "USD", "€": "EUR", "£": "GBP", "₹": "INR", "RMB": "CNY", "元": "CNY", "円": "JPY"}
_SIGN_OF_CODE = re.compile(r"\$(..D|MXN|ARS|CLP|COP)|[¥￥](JPY|CNY)|kr\.?(SEK|NOK|DKK|ISK)")
_DOUBTFUL = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
# A number by its decimal mark. Thousands are in groups of three, or of two in India.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{other}'’ \xa0\u202f]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}(?!,))"
        rf"(?:[{mark}]\d*)?(?<=[\d{mark}])(?:[eE][+-]?\d{{1,4}})?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_NOT_OF_THE_NUMBER = {mark: re.compile(rf"[^-\deE{mark}]") for mark in ".,"}
_UNIT_WORDS = {
    "cents": re.compile(r"\b(in)?cents?\b"),
    "micros": re.compile(r"micros\b|\bmicro\b|\bmicro(amount|dollar|cost|currency)"),
    "per_thousand": re.compile(r"\b[ev]?cpm\b|\bper (mille|thousand|1 ?000)\b"),
}
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_PLACES_OF_UNIT = {"micros": 6, "cents": 2}
_MILLIONTH = Decimal("0.000001")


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
    """The one spelling of the IP address that the text starts with. IPv4 inside IPv6 becomes IPv4.

    Gives None if there is none, and for the all-zero address.
    """
    address = text if PLAIN_ADDRESS.fullmatch(text) else _spell_address(first_address(text))
    return None if address in ZERO_ADDRESSES else address


def first_address(text: str) -> str:
    """The client in a list of forwarded addresses, as it is written there, without port and brackets."""
    match = _FIRST_ADDRESS.match(text)
    return (match[1] or match[2]) if match else text


def _spell_address(text: str) -> str | None:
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


def decode_agent(text: str) -> str:
    """A user agent with its blanks back. CloudFront logs a blank as %20 or %2520, and IIS as +."""
    if " " in text:
        return text
    if "%2520" in text:
        return unquote(unquote(text))
    if "%20" in text:
        return unquote(text)
    return unquote(_PLUS_FOR_BLANK.sub(" ", text)) if "+" in text else text


@lru_cache(maxsize=4096)
def parse_amount(text: str, mark: str | None = None, unit: str = "") -> str:
    """The shortest plain spelling of an amount of money, without its currency. Raises RejectError.

    `mark` is the column's decimal mark, which only an amount such as 1.200 or 1,200 needs. With None the
    first is 1.2 and the second is ambiguous; with "either" both are. `unit` is as `unit_of` gives it.
    """
    if unit == "per_thousand":
        raise RejectError(
            "ambiguous", "the column's name says that it is a price per thousand; give the price of one click"
        )
    number = _without_currency(text)
    marks = _possible_marks(number)
    if not marks:
        raise RejectError("bad_number", f"{quote(text)} is not a number")
    if _DOUBTFUL.fullmatch(number):
        if mark == "either" or (mark is None and "," in number):
            raise RejectError(
                "ambiguous",
                f"the {'comma' if ',' in number else 'point'} in {quote(text)} could mark decimals or "
                "thousands; write no thousands separators, or name the decimal mark, as in cost=price:comma "
                "or cost=price:point",
            )
        marks = mark or "."
    amount = Decimal(_NOT_OF_THE_NUMBER[marks[0]].sub("", number).replace(",", "."))
    amount = amount.scaleb(-_PLACES_OF_UNIT[unit]) if unit in _PLACES_OF_UNIT else amount
    if amount < 0:
        raise RejectError("bad_number", f"{quote(text)} is negative")
    if amount > MAX_AMOUNT:
        raise RejectError("bad_number", f"{quote(text)} is over {MAX_AMOUNT:,}")
    if (rounded := amount.quantize(_MILLIONTH)) != amount:
        raise RejectError(
            "bad_number", f"{quote(text)} has over 6 decimal places; round it, or send it as a decimal"
        )
    return f"{abs(rounded):f}".rstrip("0").removesuffix(".")


def is_doubtful(text: str) -> bool:
    """Whether an amount has two readings, as 1.200 and 1,200 do."""
    return _DOUBTFUL.fullmatch(_without_currency(text)) is not None


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The decimal mark that these amounts prove: "." or ",", "either" if they disagree, or None."""
    found = {_possible_marks(_without_currency(text)) for text in texts} & {".", ","}
    return "either" if len(found) > 1 else next(iter(found), None)


def currency_of(text: str) -> str:
    """The currency sign or code before or after an amount, or ""."""
    match = _PRICED.fullmatch(text)
    sign = (match[1] or match[4]) if match else ""
    return _SAME_CURRENCY.get(sign, sign)


def may_be_one_currency(one: str, other: str) -> bool:
    """Whether two results of `currency_of` are equal, or a sign and a currency that is written with it."""
    return one == other or any(_SIGN_OF_CODE.fullmatch(pair) for pair in (one + other, other + one))


def unit_of(name: str) -> str:
    """What a column's name says that its amounts count: "micros", "cents", "per_thousand", or ""."""
    words = _WORD_BREAK.sub(" ", name).lower()
    found = [unit for unit, pattern in _UNIT_WORDS.items() if pattern.search(words)]
    return found[-1] if found else ""


def _without_currency(text: str) -> str:
    match = _PRICED.fullmatch(text)
    return ((match[2] or match[3]) if match else text).replace("\N{MINUS SIGN}", "-")


def _possible_marks(number: str) -> str:
    """The decimal marks with which the text is a number."""
    if not re.match(r"[+-]?[.,]?[0-9]", number):
        return ""
    return "".join(mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(number))
