"""Checks of what a user asks. Each error starts with the parameter's name."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import date
from typing import Any

from adflow.errors import UserError
from adflow.formats.cells import parse_id
from adflow.formats.rejects import quote

Answer = dict[str, Any]


class NotFoundError(UserError):
    """The question is well formed, but names something that does not exist."""


def check_day(name: str, text: str) -> str:
    if parts := re.fullmatch(r"(\d{4})[-/](\d\d?)[-/](\d\d?)", text.strip(), re.ASCII):
        with suppress(ValueError):
            return date(*map(int, parts.groups())).isoformat()
    raise UserError(f"{name}: {quote(text)} is not a day; write one such as 2020-08-15")


def check_id(name: str, text: str) -> str:
    try:
        text.encode()
        id_ = parse_id(text)
    except UnicodeError:
        raise UserError(f"{name}: {quote(text)} is not UTF-8 text") from None
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None
    if not id_:
        raise UserError(f"{name}: must not be empty")
    return id_


def optional_id(name: str, text: str | None) -> str | None:
    return check_id(name, text) if text else None


def check_number(name: str, value: int | str, lowest: int, highest: int) -> int:
    text = str(value).strip()
    if not (re.fullmatch(r"[0-9]{1,18}", text) and lowest <= int(text) <= highest):
        raise UserError(f"{name}: {quote(text)} is not a whole number from {lowest:,} to {highest:,}")
    return int(text)


def check_choice(name: str, text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise UserError(f"{name}: {quote(text)} is not one of {', '.join(choices)}")
    return text
