"""Reads the tests in a rule's `where` and `unless`, with the lists that they name."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from adflow.errors import UserError
from adflow.formats.files.lists import at_line, read_column
from adflow.formats.rejects import quote
from adflow.jobs.clicks.rules import limits, patterns
from adflow.jobs.clicks.rules.model import FieldTest, RuleFile
from adflow.jobs.clicks.rules.ranges import count_ranges, merge, parse_range, read_ranges
from adflow.jobs.clicks.rules.source import KeyPath, Source, WrongKeyError, not_one_of
from adflow.jobs.clicks.rules.values import read_field, read_listed

T = TypeVar("T")

TESTS = ("in", "in_ranges", "matches", "known_bot", "missing")

# Gives the text of the list of this name, or None if it was left out. It may raise UserError.
ListSource = Callable[[str], str | None]


class Conditions:
    """One of these reads all of a file's tests, since some limits are on the whole file."""

    def __init__(self, list_text: ListSource, in_force: RuleFile | None) -> None:
        self._list_text = list_text
        self._stored = stored_lists(in_force) if in_force else {}
        self._items_left = limits.MAX_LIST_ITEMS
        self._bytes_left = limits.MAX_LIST_BYTES
        self._instructions_left = limits.MAX_PATTERN_INSTRUCTIONS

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
        return value if test == "missing" else {"patterns": patterns.bot_patterns(), "is_bot": value}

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
                f"a file's lists may have {limits.MAX_LIST_ITEMS:,} items and "
                f"{limits.MAX_LIST_BYTES // limits.MIB} MiB in all, counted each time that a test names one; "
                "drop their notes, or some items"
            )

    def _pattern(self, pattern: Any) -> str:
        if not isinstance(pattern, str) or not 0 < len(pattern) <= limits.MAX_PATTERN_CHARACTERS:
            raise ValueError(
                f"a pattern is text of 1 to {limits.MAX_PATTERN_CHARACTERS:,} characters, in quotes"
            )
        try:
            self._instructions_left -= patterns.size_of(pattern)
        except ValueError as error:
            raise ValueError(
                f"{quote(pattern)} is not a pattern ({error!s:.100}); use RE2's syntax, which has no "
                "look-around and no back-references, and write a sign such as ( or + as \\( or \\+"
            ) from None
        if self._instructions_left < 0:
            raise ValueError(
                f"with {quote(pattern)} the file's patterns take over {limits.MAX_PATTERN_INSTRUCTIONS:,} "
                "instructions; use fewer or smaller counts such as {100}, or list exact values with in"
            )
        return pattern


def stored_lists(file: RuleFile) -> dict[tuple[str, str, str], Any]:
    """What was read from each list file, by its name and the field and test that use it."""
    tables = Source(file.text, "the rules in force").document.get("rules", {})
    return {
        (name, test.field, test.test): test.argument
        for rule in file.rules
        for part, tests in (("where", rule.where), ("unless", rule.unless))
        for test in tests
        if test.test in ("in", "in_ranges")
        and isinstance(name := tables[rule.name][part][test.field][test.test], str)
    }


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
