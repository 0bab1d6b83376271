"""One delimited line to its cells."""

import csv
import re
from collections.abc import Iterable, Iterator

from adflow.formats.rejects import RejectError
from adflow.formats.schema import USUAL_SEPARATORS, Schema

_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t", "space": " ", "\\x01": "\x01", "\\001": "\x01"}
_QUOTED = re.compile(r'"[^"]*"')

_SEMICOLON_FIRST = re.compile("[^,]*;")


class Splitter:
    """Finds a line's separator, unless it is given, and splits the line. " " stands for any run of blanks."""

    def __init__(self, schema: Schema, given: str | None) -> None:
        self.given = given and _SEPARATOR_NAMES.get(given.lower(), given)
        self._candidates = schema.separators
        # A schema's own separators, such as "_", are also ordinary text: one has to give a whole record.
        self._enough = 1 if schema.separators == USUAL_SEPARATORS else max(len(schema.fields) - 2, 1)
        self._width = len(schema.fields) if "_" in schema.separators else None

    @property
    def options(self) -> list[str]:
        return [self.given] if self.given else list(self._candidates)

    def separator(self, line: str) -> str:
        if self.given:
            return self.given
        bare = _QUOTED.sub("", line) if '"' in line else line
        for candidate in self._candidates:
            if bare.count(candidate) >= self._enough:
                return candidate
        return max(self._candidates, key=bare.count)

    def learn(self, top: list[str]) -> None:
        """Where a file's first lines are cut alike by semicolons, its commas are decimal marks or text."""
        counts = {line.count(";") for line in top}
        if len(counts) == 1 and all(_SEMICOLON_FIRST.match(line) for line in top):
            self._candidates = self._candidates.replace(";", "").replace(",", ";,")

    def allows(self, separator: str, width: int) -> bool:
        """Whether so many columns can be trusted. Extra ones after "_" mean that a value was cut in two."""
        return separator != "_" or self._width is None or width <= self._width


def read_csv(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def split(line: str, separator: str) -> list[str]:
    """Raises RejectError."""
    if separator == " ":
        line = line.replace("\t", " ").strip(" ")
    if '"' in line and len(separator) == 1 and separator not in '"\r\n':
        try:
            return next(read_csv([line], separator))
        except (csv.Error, ValueError):
            # Outside CSV a stray quote is text, as in a search for "tea" cups.
            if separator in ",;":
                raise RejectError("bad_columns", "a quoted cell does not end at a separator") from None
    cells = line.split(separator)
    return [cell for cell in cells if cell] if separator == " " else cells
