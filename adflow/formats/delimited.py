"""One line of text, delimited or from a web server's log, to its cells."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any

from adflow.formats.further import first_address, parse_address
from adflow.formats.rejects import RejectError
from adflow.formats.schema import USUAL_SEPARATORS, Schema

_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t", "space": " ", "\\x01": "\x01", "\\001": "\x01"}
_QUOTED = re.compile(r'"[^"]*"')

_SEMICOLON_FIRST = re.compile("[^,]*;")
_ESCAPED = r'(?:[^"\\]++|\\.)*+'
_BACKSLASH_QUOTED = re.compile(f'"({_ESCAPED})("?)', re.DOTALL)

COMBINED_NAMES = ("ip", "time", "request", "status", "referrer", "agent", "path", "method", "host", "peer")
# The common log format, which lacks the last two cells, also fits. So do further cells at either end.
_COMBINED = re.compile(
    rf'([^"]+?) \[([^\[\]]+)\] "({_ESCAPED})" (\d{{3}}) \S+(?: "({_ESCAPED})" "({_ESCAPED})")?(?: (.*)|$)',
    re.DOTALL,
)
# X-Forwarded-For after the usual cells: labelled, in quotes, or a bare list that is all the rest.
_FORWARDED = re.compile(r'(?:xff|forwarded.for)[=:] ?"?([^" ]+)|(?<!\S)"([^"]*)"|^([\w.:]+(?:, ?[\w.:]+)*)$')
_INTERNAL = re.compile(r"(10|127|192\.168|169\.254|172\.(1[6-9]|2\d|3[01]))\.|f[cde][0-9a-f]{2}:|::1$")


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

    def is_sure(self, separator: str, width: int) -> bool:
        """Whether so many columns make this the separator, whatever later options a line holds."""
        return separator == self.given or width > self._enough

    def learn(self, top: Sequence[str]) -> None:
        """Where a file's first lines are cut alike by semicolons, its commas are decimal marks or text."""
        counts = {line.count(";") for line in top}
        if len(counts) == 1 and all(_SEMICOLON_FIRST.match(line) for line in top):
            self._candidates = self._candidates.replace(";", "").replace(",", ";,")

    def allows(self, separator: str, width: int) -> bool:
        """Whether so many columns can be trusted. Extra ones after "_" mean that a value was cut in two."""
        return separator != "_" or self._width is None or width <= self._width


def read_csv(lines: Iterable[str], separator: str) -> Any:
    """A `csv.reader` that is strict about quotes."""
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def split(line: str, separator: str) -> list[str]:
    """The cells of a delimited line, without their quotes. Raises RejectError."""
    if separator == " ":
        line = line.replace("\t", " ").strip(" ")
    if '"' in line and len(separator) == 1 and separator not in '"\r\n':
        try:
            quoted: list[str] = next(read_csv([_double_quotes(line, separator)], separator))
            return quoted
        except (csv.Error, ValueError):
            # Outside CSV a stray quote is text, as in a search for "tea" cups.
            if separator in ",;":
                raise RejectError("bad_columns", "a quoted cell does not end at a separator") from None
    cells = line.split(separator)
    return [cell for cell in cells if cell] if separator == " " else cells


def split_combined(line: str) -> list[str]:
    """The cell for each of COMBINED_NAMES in a line that nginx or Apache has logged. Raises RejectError."""
    match = _COMBINED.match(line)
    if not match:
        raise RejectError("bad_columns", "not a line of the combined log format")
    start, time, request, status, referrer, agent, rest = match.groups("")
    words = start.replace(", ", ",").split()
    if len(words) < 3:
        raise RejectError("bad_columns", "not a line of the combined log format")
    # The ident and the user come last. The ident is nearly always "-", and the user's name may hold a blank.
    ident = words.index("-", 1) if words[-2] != "-" and "-" in words[1:-2] else len(words) - 2
    *before, peer = [word for word in words[:ident] if word != "-"] or [""]
    method, _, target = request.partition(" ")
    path = target.partition(" ")[0].partition("?")[0]
    host = next((word for word in before[-1:] if "." in word and not parse_address(word)), "")
    cells = [client_of(before, peer, rest), time, request, status, referrer, agent, path, method, host, peer]
    return ["" if cell == "-" else cell for cell in cells]


def client_of(before: list[str], peer: str, rest: str) -> str:
    """The address that a proxy forwarded, if the line has one, and otherwise that of the connection."""
    peer = first_address(peer) if "," in peer or parse_address(peer) else peer
    is_behind_proxy = _INTERNAL.match(peer)
    forwarded = ["".join(groups) for groups in _FORWARDED.findall(rest)]
    for text in forwarded + (before if is_behind_proxy else []):
        address = parse_address(text)
        # An internal address is a client only of an internal proxy, and with a port it is a server.
        if address and (not _INTERNAL.match(address) or (is_behind_proxy and f"{address}:" not in text)):
            return address
    return peer


def _double_quotes(line: str, separator: str) -> str:
    """Rewrite Spark's \\" as CSV's "". A line that is already proper CSV stays as it is."""
    if '\\"' not in line:
        return line
    between = re.escape(separator)
    cell = f'(?: *"(?:[^"]++|"")*+"|[^"{between}]*+)'
    if re.fullmatch(f"{cell}(?:{between}{cell})*+", line):
        return line
    return _BACKSLASH_QUOTED.sub(_requote, line)


def _requote(match: re.Match[str]) -> str:
    inside, closing = match.groups()
    return '"' + re.sub(r'\\(["\\])', r"\1", inside).replace('"', '""') + closing
