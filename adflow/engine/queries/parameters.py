"""The types of the queries' parameters. pydantic checks them, and the OpenAPI document shows them."""

import re
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from adflow.errors import UserError
from adflow.formats.cells import MAX_ID_CHARACTERS, has_bad_bytes, parse_id
from adflow.formats.rejects import quote

Answer = dict[str, Any]
T = TypeVar("T")

DEFAULT_LIMIT = 1000
MAX_LIMIT = 10_000


class NotFoundError(UserError):
    """The query is well formed, but names something that does not exist."""


def about(text: str) -> Any:
    """A parameter's description, for use inside `Annotated`."""
    return Field(description=text)


def read_day(text: str) -> str:
    """The day as an ISO date. Raises ValueError."""
    if parts := re.fullmatch(r"(\d{4})[-/](\d\d?)[-/](\d\d?)", text.strip(), re.ASCII):
        with suppress(ValueError):
            return date(*map(int, parts.groups())).isoformat()
    raise ValueError(f"{quote(text)} is not a day; write one such as 2020-08-15")


def read_id(text: str) -> str:
    """The id, trimmed as it is in a record. Raises ValueError."""
    if has_bad_bytes(text):
        raise ValueError(f"{quote(text)} is not UTF-8 text")
    if not (id_ := parse_id(text)):
        raise ValueError("must not be empty")
    return id_


def money_text(amount: Decimal) -> str:
    """As an answer gives money: with two decimal places, or as many more as it takes."""
    whole, _, part = f"{amount:f}".partition(".")
    return f"{whole}.{part.rstrip('0'):0<2}"


def is_time(key: str) -> bool:
    """Whether a row's key has epoch milliseconds. A user's own field is text, and `per_ms` is a length."""
    return key.endswith("_ms") and not key.startswith("x_") and key != "per_ms"


def _without_empty(values: object) -> list[Any]:
    """A JSON body may give one value by itself. A form sends an empty one for a field that was left blank."""
    return [value for value in (values if isinstance(values, list | tuple) else [values]) if value != ""]


Day = Annotated[str, AfterValidator(read_day), Field(json_schema_extra={"format": "date"})]
Id = Annotated[
    str, AfterValidator(read_id), Field(json_schema_extra={"minLength": 1, "maxLength": MAX_ID_CHARACTERS})
]
Limit = Annotated[int, Field(ge=1, le=MAX_LIMIT, description="The most rows to give.")]
Cursor = Annotated[str | None, about("The `next` of the page before.")]

# A filter. It may be repeated and keeps the rows that match any of its values; with none it keeps every row.
# The values arrive sorted, each of them once.
AnyOf = Annotated[
    tuple[T, ...], BeforeValidator(_without_empty), AfterValidator(lambda values: tuple(sorted(set(values))))
]
Days = Annotated[AnyOf[Day], about("Only these days, such as 2020-08-15.")]
