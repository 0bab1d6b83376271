"""Finds a value in a record by its path: `user.id`, `items.0.id`, `request?ad` or `date+time`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from functools import partial
from itertools import repeat
from operator import contains, itemgetter
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

from adflow.formats.cells import as_text
from adflow.formats.objects import parse_json
from adflow.formats.rejects import UNUSABLE, RejectError, attempt
from adflow.lazy import pl

# A key of an object, or the index of a line's column.
Key = str | int

CLOCK_ONLY = re.compile(r"\d\d?:\d\d[\d:.,]*( ?[AP]M)?( ?(Z|UTC|GMT|[+-]\d\d:?\d\d))?", re.IGNORECASE)

_PUNCTUATION = re.compile(r"[\W_]")
_BARE_QUERY = re.compile(r"[^/?=&\s]+=")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([\[\]{"]|-?\d+\s*[,\]]))')

# For Polars. Such a URL has one query, in which each pair has a name that is not encoded.
_PLAIN_NAME = r"[0-9A-Za-z_.\[\]-]+"
_PLAIN_PAIR = rf"{_PLAIN_NAME}=[^&#?\s\x00-\x1f]*"
_PLAIN_URL = rf"^(?:[^?=&#]*\?)?{_PLAIN_PAIR}(?:&{_PLAIN_PAIR})*(?: HTTP/[0-9.]+|#[^?&]*)?$"
_PLAIN_DATE = "^[!-~](?:[ -~]*[!-~])?$"
_PLAIN_CLOCK = "^[0-9]{1,2}:[0-9]{2}[0-9:.,]*(?: ?[AP]M)?$"


@dataclass(eq=False)
class Path:
    """A path as the user wrote it. It remembers whether any record has had a value there."""

    text: str
    was_sought: bool = False
    was_found: bool = False

    def locate(self, find: Callable[[str], Key | None], *, is_time: bool = False) -> Getter:
        """The getter for records of one shape. `find` gives the key that a name has in such records."""
        texts = self.text.split("+") if is_time and find(self.text) is None else [self.text]
        parts = [part for text in texts if (part := _locate(text.strip(), find))]
        return Getter(self, tuple(parts) if len(parts) == len(texts) else ())

    def heads(self) -> set[str]:
        """Every top-level name at which this path could start."""
        names = {self.text}
        for text in (self.text, *self.text.split("+")):
            steps = text.strip().partition("?")[0].split(".")
            names |= {text.strip(), *(".".join(steps[:count]) for count in range(1, len(steps) + 1))}
        return names


class Part(NamedTuple):
    """A top-level key, the steps that lead down from it, and the URL parameter to take at the end."""

    key: Key
    steps: tuple[str, ...] = ()
    parameter: str = ""

    def read(self, cell: Any) -> Any:
        """Follow the steps from the cell at `key`. Gives None if they lead nowhere. Raises RejectError."""
        return _parameter(self.parameter, _descend(self.steps, cell))

    def read_column(self, cells: Sequence[Any]) -> Sequence[Any]:
        """Like `read` for each cell, with UNUSABLE where that raises."""
        steps = self.steps
        while steps and (below := _step_down(cells, steps)) is not None:
            cells, steps = below, steps[1:]
        if steps:
            cells = attempt(partial(_descend, steps), cells, UNUSABLE)
        return attempt(partial(_parameter, self.parameter), cells, UNUSABLE) if self.parameter else cells


class Getter(NamedTuple):
    """Reads one path from records of one shape. It has no parts if such records lack the path."""

    path: Path
    parts: tuple[Part, ...]
    # The parts are columns named Date and Time, and the date is needed only if the time has none.
    is_automatic: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether the value is a top-level cell as it stands."""
        return len(self.parts) == 1 and not (self.parts[0].steps or self.parts[0].parameter)

    def read(self, cell_at: Callable[[Any], Any]) -> Any:
        """The value in one record, or None. Raises RejectError."""
        self.path.was_sought = True
        values = [part.read(cell_at(part.key)) for part in self.parts]
        value = self._join(values) if len(values) > 1 else next(iter(values), None)
        self.path.was_found |= value is not None
        return value

    def read_columns(self, columns: Sequence[Any]) -> Any:
        """The value in each record, or UNUSABLE where `read` raises.

        `columns` has the cells at each part's key. Each of those, and the result, is a series or a list.
        """
        if self.is_automatic and _has_no_clocks(columns[-1]):
            return Getter(self.path, self.parts[-1:]).read_columns(columns[-1:])
        if self.is_plain:
            values = columns[0]
        elif found := self._read_at_once(columns):
            values, is_sure = found
            if len(others := (~is_sure.fill_null(False)).arg_true()):
                values, cells = values.to_list(), [column.gather(others) for column in columns]
                for at, value in zip(others, self._read_each(cells), strict=True):
                    values[at] = value
        else:
            values = self._read_each(columns)
        self.path.was_found = self.path.was_found or any(value is not None for value in values)
        return values

    def _read_at_once(self, columns: Sequence[Any]) -> tuple[pl.Series, pl.Series] | None:
        """What Polars makes of a URL's parameter or of a date and a time, and where that is surely right."""
        are_texts = all(isinstance(each, pl.Series) and each.dtype == pl.String for each in columns)
        if not are_texts or any(part.steps for part in self.parts):
            return None
        names = [part.parameter for part in self.parts]
        if names == ["", ""]:
            dates, clocks = columns
            is_sure = dates.str.contains(_PLAIN_DATE) & clocks.str.contains(_PLAIN_CLOCK)
            return dates + " " + clocks, is_sure
        if len(names) > 1 or not re.fullmatch(_PLAIN_NAME, names[0]):
            return None
        [urls] = columns
        values = urls.str.extract(rf"(?:^|[?&]){re.escape(names[0])}=([^&# ]*)")
        return values, urls.str.contains(_PLAIN_URL) & ~values.str.contains("[%+]").fill_null(False)

    def _read_each(self, columns: Sequence[Any]) -> Sequence[Any]:
        found = [part.read_column(list(column)) for part, column in zip(self.parts, columns, strict=True)]
        return attempt(self._join, zip(*found, strict=True), UNUSABLE) if found[1:] else found[0]

    def _join(self, values: Sequence[Any]) -> Any:
        first, last = values[0], values[-1]
        if self.is_automatic and not (
            isinstance(last, time) or (type(last) is str and CLOCK_ONLY.fullmatch(last.strip()))
        ):
            return last
        if isinstance(first, datetime) and first.time() == time():
            values = [first.date(), *values[1:]]  # A workbook stores a date as its midnight.
        texts = list(map(as_text, values))
        if any(texts) and not all(texts):
            raise RejectError("missing_field", "the date or the time of day has no value")
        return " ".join(texts) if all(texts) else None


def fold(name: str) -> str:
    """A name without its case and punctuation, so that `User ID` is `user_id` and `..ip` is `ip`."""
    return _PUNCTUATION.sub("", name.casefold()) or name


def holds_json(text: str) -> bool:
    return _JSON_START.match(text) is not None


def query_of(url: str) -> list[str]:
    """The still encoded `name=value` pairs of a URL, an HTTP request line or a bare query string."""
    query = url if _BARE_QUERY.match(url) else url.partition("?")[2]
    return query.partition(" HTTP/")[0].partition("#")[0].split("&")


def _has_no_clocks(cells: Any) -> bool:
    """Whether it is a series in which plainly no cell is only a time of day."""
    if not isinstance(cells, pl.Series):
        return False
    return cells.dtype != pl.String or not cells.str.contains(r"^\W*\d\d?:").any()


def _locate(text: str, find: Callable[[str], Key | None]) -> Part | None:
    if (key := find(text)) is not None:
        return Part(key)
    name, _, parameter = text.partition("?")
    steps = tuple(name.split("."))
    for count in range(len(steps), 0, -1):
        if (key := find(".".join(steps[:count]))) is not None:
            return Part(key, steps[count:], parameter)
    return None


def _step_down(cells: Sequence[Any], steps: tuple[str, ...]) -> list[Any] | None:
    """Take the first step in all cells at once. Gives None if the cells have to be looked at one by one."""
    step = steps[0]
    try:
        below = list(map(itemgetter(step), cells))
    except (KeyError, TypeError):
        kinds = set(map(type, cells)) - {type(None)}
        if kinds == {list} and (at := _list_index(step)) is not None:
            return [cell[at] if cell and at < len(cell) else None for cell in cells]
        if kinds != {dict}:
            return None
        below = [cell.get(step) if cell else None for cell in cells]
    dotted = (".".join(steps[:count]) for count in range(2, len(steps) + 1))
    return None if any(any(map(contains, filter(None, cells), repeat(key))) for key in dotted) else below


def _list_index(step: str) -> int | None:
    return int(step) if step.isdecimal() and len(step) < 10 else None


def _descend(steps: tuple[str, ...], value: Any) -> Any:
    while steps:
        if type(value) is str and holds_json(value):
            value = parse_json(value)
        value, steps = step_into(value, steps)
    return value


def step_into(value: Any, steps: tuple[str, ...]) -> tuple[Any, tuple[str, ...]]:
    """What an object or a list has at the start of a path, or None, and the steps that are left."""
    if isinstance(value, dict):
        # A key that really holds the dots wins.
        count = len(steps)
        while count > 1 and ".".join(steps[:count]) not in value:
            count -= 1
        return value.get(".".join(steps[:count])), steps[count:]
    if isinstance(value, list | tuple) and (at := _list_index(steps[0])) is not None and at < len(value):
        return value[at], steps[1:]
    return None, ()


def _parameter(wanted: str, url: Any) -> Any:
    if not wanted or url is UNUSABLE:
        return url
    if isinstance(url, str | bytes):
        for pair in query_of(url.strip() if isinstance(url, str) else as_text(url)):
            name, _, value = pair.partition("=")
            if name == wanted or ("%" in name and unquote_plus(name) == wanted):
                return (
                    unquote_plus(value, errors="surrogateescape") if "%" in value or "+" in value else value
                )
    return None
