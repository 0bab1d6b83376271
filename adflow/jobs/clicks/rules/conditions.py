"""Reads the tests in a rule's `where` and `unless`, with the values and the lists that they name."""

from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from difflib import get_close_matches
from functools import partial
from ipaddress import ip_address
from itertools import islice
from typing import Any, TypeVar

from adflow.engine.queries.parameters import read_id
from adflow.errors import UserError
from adflow.formats.cells import Cells
from adflow.formats.files.lists import at_line, read_column
from adflow.formats.further import OWN_NAME
from adflow.formats.rejects import quote
from adflow.jobs.clicks.click import CLICK, subnet_of
from adflow.jobs.clicks.rules.matchers import (
    bot_patterns,
    count_ranges,
    merge,
    parse_range,
    read_ranges,
    size_of,
)
from adflow.jobs.clicks.rules.model import FieldTest
from adflow.settings import Settings

MIB = 1 << 20

# docs/guide/fraud-rules.md states these limits too.
# These two are for all of a file's lists together.
MAX_LIST_BYTES = 32 * MIB
MAX_LIST_ITEMS = 1_000_000

MAX_PATTERN_CHARACTERS = 4000
# For all of a file's patterns together. A plain character takes one instruction.
MAX_PATTERN_INSTRUCTIONS = 5000

# The keys that lead to a value, such as ("rules", "burst", "over").
KeyPath = tuple[str, ...]

T = TypeVar("T")

TESTS = ("in", "in_ranges", "matches", "known_bot", "missing")

# Gives the text of the list of this name, or None if it was left out. It may raise UserError.
ListSource = Callable[[str], str | None]

FIELDS = ("user", "ad", "province", "city", "id", "ip", "subnet", "agent", "publisher", "cost")

_CELLS = Cells(CLICK, Settings.model_construct())
_FURTHER = {field.name: field for field in CLICK.further}


class WrongKeyError(Exception):
    """A key or its value is wrong. `Source.explain` adds the line."""

    def __init__(self, path: KeyPath, problem: str, item: object = "") -> None:
        super().__init__(problem)
        self.path = path
        # The item at fault, if the value is a list.
        self.item = str(item)


def not_one_of(given: object, what: str, known: Collection[str]) -> str:
    """The complaint about an unknown word, with the word that was probably meant."""
    close = get_close_matches(str(given)[:100].lower(), known, 1)
    fix = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
    return f"{quote(str(given))} is not {what}; {fix}"


class Conditions:
    """One of these reads all of a file's tests, since some limits are on the whole file."""

    def __init__(self, list_text: ListSource, stored: dict[tuple[str, str, str], Any]) -> None:
        """`stored` has the lists of the rules in force, by name, field and test."""
        self._list_text = list_text
        self._stored = stored
        self._items_left = MAX_LIST_ITEMS
        self._bytes_left = MAX_LIST_BYTES
        self._instructions_left = MAX_PATTERN_INSTRUCTIONS

    def read(self, path: KeyPath, table: Any) -> list[FieldTest]:
        """The tests in an order of their own, so that the order of lines makes no new version."""
        if not isinstance(table, dict):
            raise WrongKeyError(
                path, f'write each test as {path[-1]}.FIELD.TEST, such as {path[-1]}.ad.in = ["7"]'
            )
        tests = []
        for field, given in table.items():
            checked((*path, field), read_field, field)
            if not isinstance(given, dict) or not given:
                raise WrongKeyError((*path, field), f'name a test, as in {path[-1]}.{field}.in = ["a", "b"]')
            for test, value in given.items():
                at = (*path, field, test)
                tests.append(FieldTest(field, test, checked(at, partial(self._argument, at), value)))
        # The cheap tests come first, which leaves fewer clicks for the others.
        return sorted(tests, key=lambda test: (TESTS.index(test.test), test.field))

    def _argument(self, path: KeyPath, value: Any) -> Any:
        test = path[-1]
        if test not in TESTS:
            raise ValueError(not_one_of(test, "a test", TESTS))
        if test == "matches":
            return sorted(set(_each(path, self._pattern, value if isinstance(value, list) else [value])))
        if test in ("in", "in_ranges"):
            return self._list(path, value)
        if not isinstance(value, bool):
            raise ValueError(f"{test} is true or false, with no quotes")
        return value if test == "missing" else {"patterns": bot_patterns(), "is_bot": value}

    def _list(self, path: KeyPath, value: Any) -> Any:
        *_, field, test = path
        if (field, test) == ("subnet", "in_ranges"):
            raise ValueError("a subnet is not an address; use ip.in_ranges, or subnet.in")
        if not isinstance(value, list | str):
            raise ValueError(
                f'{test} takes a list such as ["a", "b"], or the name of a file such as "list.txt"'
            )
        read = partial(read_listed, field)
        items: Iterable[Any]
        if isinstance(value, list):
            items = _each(path, read if test == "in" else lambda item: parse_range(str(item)), value)
        elif (text := self._list_text(value)) is None:
            return self._stored_list(value, field, test)
        else:
            self._spend(0, len(text.encode(errors="replace")))
            items = _read_values(value, text, field) if test == "in" else read_ranges(value, text)
        items = list(islice(items, self._items_left + 1))
        self._spend(len(items), 0)
        return sorted(set(items)) if test == "in" else merge(items)

    def _stored_list(self, name: str, field: str, test: str) -> Any:
        if (argument := self._stored.get((name, field, test))) is None:
            raise ValueError(
                f"the list {quote(name)} was not sent, and no rule in force uses it for {field}.{test}; "
                f'send it with the file, or write ["{name:.40}"] for that one value'
            )
        self._spend(count_items(test, argument), len("".join(argument).encode()) if test == "in" else 0)
        return argument

    def _spend(self, items: int, size_bytes: int) -> None:
        self._items_left -= items
        self._bytes_left -= size_bytes
        if self._items_left < 0 or self._bytes_left < 0:
            raise ValueError(
                f"a file's lists may have {MAX_LIST_ITEMS:,} items and "
                f"{MAX_LIST_BYTES // MIB} MiB in all, counted each time that a test names one; "
                "drop their notes, or some items"
            )

    def _pattern(self, pattern: Any) -> str:
        if not isinstance(pattern, str) or not 0 < len(pattern) <= MAX_PATTERN_CHARACTERS:
            raise ValueError(f"a pattern is text of 1 to {MAX_PATTERN_CHARACTERS:,} characters, in quotes")
        try:
            self._instructions_left -= size_of(pattern)
        except ValueError as error:
            raise ValueError(
                f"{quote(pattern)} is not a pattern ({error!s:.100}); use RE2's syntax, which has no "
                "look-around and no back-references, and write a sign such as ( or + as \\( or \\+"
            ) from None
        if self._instructions_left < 0:
            raise ValueError(
                f"with {quote(pattern)} the file's patterns take over {MAX_PATTERN_INSTRUCTIONS:,} "
                "instructions; use fewer or smaller counts such as {100}, or list exact values with in"
            )
        return pattern


def count_items(test: str, argument: Any) -> int:
    return len(argument) if test == "in" else count_ranges(argument)


def checked(path: KeyPath, read: Callable[[Any], T], value: Any, item: object = "") -> T:
    """What `read` makes of the value, or its complaint as that of the key."""
    try:
        return read(value)
    except (ValueError, UserError) as error:
        raise WrongKeyError(path, str(error), item) from None


def _each(path: KeyPath, read: Callable[[Any], T], items: list[Any]) -> Iterator[T]:
    return (checked(path, read, item, item) for item in items)


def _read_values(name: str, text: str, field: str) -> Iterator[str]:
    """A row whose cell is empty, as in an export with clicks that have no such field, lists nothing."""
    for row, value in read_column(name, text, field):
        if value:
            with at_line(name, row.number):
                listed = read_listed(field, value)
            yield listed


def read_field(value: object) -> str:
    if isinstance(value, str) and (value in FIELDS or OWN_NAME.fullmatch(value)):
        return value
    raise ValueError(not_one_of(value, "a field of a click", (*FIELDS, "x_…")))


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
