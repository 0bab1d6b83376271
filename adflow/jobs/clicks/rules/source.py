"""A rules file as TOML, and the line on which each of its keys stands."""

import re
import tomllib
from collections.abc import Collection, Iterator
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from adflow.errors import UserError
from adflow.formats.rejects import quote
from adflow.jobs.clicks.rules.limits import MAX_FILE_BYTES, MIB

# The keys that lead to a value, such as ("rules", "burst", "over").
KeyPath = tuple[str, ...]

_STRING_OR_COMMENT = (
    r'"""(?:[^\\"]|\\.?|"(?!""))*+"{0,5}' r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^\\"\n]|\\.)*+"?' r"|'[^'\n]*+'?|#[^\n]*+"
)  # fmt: skip
_TOKEN = re.compile(_STRING_OR_COMMENT + r"|[][{}\n]", re.DOTALL)
# tomllib's time and memory grow with the square of the number of a key's parts.
_DEEP_KEY = re.compile(r"(?:\.[\w \t-]*+){16}")
_POSITION = re.compile(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", re.DOTALL)
_SYNTAX_FIXES = {
    "Invalid value": 'text needs straight quotes, as in within = "10s"; a day is 2026-11-17; a flag is true',
    "Expected newline": 'put one key on a line, and text in quotes, as in within = "10s"',
    "Unescaped": "put a pattern or a path in single quotes, as in matches = '\\d+'",
    "Cannot declare": "give each rule a name of its own",
    "Cannot overwrite": "give each key once in a rule; several values go in one list",
}


class WrongKeyError(Exception):
    """A key or its value is wrong. `Source.explain` adds the line."""

    def __init__(self, path: KeyPath, problem: str, item: object = "") -> None:
        super().__init__(problem)
        self.path = path
        # The item at fault, if the value is a list.
        self.item = str(item)


class Source:
    def __init__(self, text: str, name: str) -> None:
        """Raises UserError if the text is not TOML."""
        self.name = name
        if len(text.encode(errors="replace")) > MAX_FILE_BYTES:
            raise UserError(f"{name} is over {MAX_FILE_BYTES // MIB} MiB; move its long lists into files")
        self.text = re.sub("\r\n?", "\n", text.removeprefix("\ufeff"))
        self._check_depth()
        try:
            self.document = tomllib.loads(self.text, parse_float=Decimal)
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise self._syntax_error(error) from None

    def explain(self, error: WrongKeyError) -> UserError:
        return UserError(f"{self.name}, line {self._line_of(error.path, error.item)}: {error}")

    def _check_depth(self) -> None:
        bare = _TOKEN.sub(lambda token: "x" + "\n" * token[0].count("\n"), self.text)
        if deep := _DEEP_KEY.search(bare):
            line = bare.count("\n", 0, deep.start()) + 1
            raise UserError(
                f"{self.name}, line {line}: the key has too many parts; a test is where.FIELD.TEST"
            )

    def _syntax_error(self, error: Exception) -> UserError:
        if not (found := _POSITION.fullmatch(str(error))):
            return UserError(f"{self.name} holds a number that is too long, or lists that nest too deeply")
        line = found[2] or self.text.rstrip().count("\n") + 1
        fixes = (fix for start, fix in _SYNTAX_FIXES.items() if found[1].startswith(start))
        fix = next(fixes, "`adflow rules init` prints a file to start from")
        return UserError(f"{self.name}, line {line}: this is not TOML ({found[1]:.200}); {fix}")

    def _line_of(self, path: KeyPath, item: str) -> int:
        """The first line that writes the key, or as much of its path as any line does."""
        table: KeyPath = ()
        best_depth, best_line = 0, 1
        for line, statement in self._statements():
            written = tomllib.loads(statement)
            if statement.lstrip().startswith("["):
                table, written = _header_keys(written), {}
            for key in reversed(table):
                written = {key: written}
            if (depth := _depth_in(written, path)) > best_depth:
                at = (
                    re.search(rf"""(?<=["'\s,\[]){re.escape(item)}(?=["'\s,\]])""", statement)
                    if item
                    else None
                )
                best_depth, best_line = depth, line + statement.count("\n", 0, at.start() if at else 0)
            if best_depth == len(path):
                break
        return best_line

    def _statements(self) -> Iterator[tuple[int, str]]:
        """Each header, and each key with its value, with the number of its first line."""
        text, start, line, depth = self.text + "\n", 0, 1, 0
        for token in _TOKEN.finditer(text):
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            if token[0] == "\n" and not depth:
                if statement := text[start : token.start()]:
                    yield line, statement
                start, line = token.end(), line + statement.count("\n") + 1


def not_one_of(given: object, what: str, known: Collection[str]) -> str:
    """The complaint about an unknown word, with the word that was probably meant."""
    close = get_close_matches(str(given)[:100].lower(), known, 1)
    fix = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
    return f"{quote(str(given))} is not {what}; {fix}"


def _header_keys(header: Any) -> KeyPath:
    keys = []
    while header and isinstance(header, dict):
        [(key, header)] = header.items()
        keys.append(key)
    return tuple(keys)


def _depth_in(document: Any, path: KeyPath) -> int:
    for depth, key in enumerate(path):
        if not isinstance(document, dict) or key not in document:
            return depth
        document = document[key]
    return len(path)
