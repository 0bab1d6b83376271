"""Which records count: the conditions of --where, and those that hold with no setting."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from adflow.formats.cells import as_text, has_bad_bytes
from adflow.formats.further import currency_of
from adflow.formats.paths import Getter, Key, Part, Path, fold
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Schema

# Names, folded, of a field that says what kind of event a record is. Trackers shorten them in their URLs.
_EVENT_NAMES = ("event", "eventtype", "eventname")
KIND_NAMES = [*_EVENT_NAMES, "eventaction", "type", "action", "actiontype", "kind", "op"]
KIND_NAMES += ["e", "ev", "evt", "en", "ea", "et"]
_NESTED_EVENTS = ("type", "name", "action")
_WHOLE_WORD = "(?<![a-z])({})(s|ed)?(?![a-z])"
# The well-known words for each kind of event.
_EVENT_WORDS = {
    "click": re.compile(_WHOLE_WORD.format("click|clk")),
    "impression": re.compile("impression|" + _WHOLE_WORD.format("imp|view")),
    "conversion": re.compile(_WHOLE_WORD.format("conversion|install|purchase")),
    "browsing": re.compile("pageview|page_view|" + _WHOLE_WORD.format("scroll|hover")),
}
# What Debezium and Maxwell call a new row, and what they call the other changes.
CHANGES = {"op": ("c|r", {"u", "d"}), "type": ("insert|bootstrap-insert", {"update", "delete"})}
_WORD = re.compile(r"[A-Za-z][A-Za-z_.:-]+")
_WANTED_EVENTS = re.compile(r"clk|tap|query|null|none|undefined")
_KINDS_IN_URL = "|".join([*KIND_NAMES, "event_type", "event_name"])
_KIND_IN_URL = re.compile(rf"(?:^|[?&])({_KINDS_IN_URL})=([\w.-]+)", re.IGNORECASE)
_URL_GIST = rf"(?i)(?:^|[?&\s])(?:{_KINDS_IN_URL})=[^?&]*"

_METHOD_NAMES = ("method", "verb", "requestmethod", "httpmethod", "csmethod", "request")
_NESTED_METHODS = ["request.method", "req.method", "http.method", "http.request.method"]
_NESTED_METHODS += ["httpRequest.requestMethod"]
# A column called `method` may also hold a way to pay, so a word alone has to be a known one.
_OTHER_METHOD = re.compile(
    r"(HEAD|OPTIONS|PUT|DELETE|PATCH|TRACE|TRACK|CONNECT|PROPFIND|PURGE|DEBUG)$"
    r"|(?!GET |POST )[A-Z-]+ (/|\*|http)"
)
_METHOD_GIST = "(?s)^(?:GET |POST |.*)"
_CURRENCY_NAMES = ("currency", "currencycode", "costcurrency", "cur")

_Test = Callable[[str], bool]


class Condition(NamedTuple):
    """One condition, for records of one shape. It has the choices of --where, or else a test of the text."""

    getter: Getter
    choices: frozenset[str] = frozenset()
    test: _Test | None = None
    # A pattern for Polars. Its matches in a text, joined, pass the test only if the text does, and they recur
    # where whole texts do not.
    gist: str = ""

    def holds(self, cell: Any) -> bool:
        """False skips the record. Raises RejectError if the cell is too damaged or too doubtful to tell."""
        if isinstance(cell, dict | list):
            return self.test is not None
        text = as_text(cell)
        if self.test:
            return self.test(text)
        if has_bad_bytes(text):
            raise RejectError("bad_encoding", "not UTF-8 text")
        return text in self.choices


def is_get_or_post(text: str) -> bool:
    """False for another HTTP method, alone or at the start of a request line."""
    return _OTHER_METHOD.match(text) is None


def names_kind_of_event(path: str) -> bool:
    return fold(re.split("[.?]", path)[-1]) in KIND_NAMES


def names_other_event(event: str, words: str) -> bool:
    """Whether lowercase text has a well-known word for another kind of event than this one."""
    # A search is often logged as the click of a button.
    own = (event, "click") if event == "search" else (event,)
    return any(pattern.search(words) for kind, pattern in _EVENT_WORDS.items() if kind not in own)


@lru_cache(maxsize=256)
def _is_other_event(event: str, name: str, text: str) -> bool:
    """Whether the field `name`, which is one of KIND_NAMES, says that a record is not such an `event`."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", text).lower()
    if event in words:
        return False
    if names_other_event(event, words):
        return True
    # A conversion goes by any name that the advertiser likes, such as signup.
    if event == "conversion" or (event == "impression" and _EVENT_WORDS[event].search(words)):
        return False
    return name in _EVENT_NAMES and bool(_WORD.fullmatch(text)) and not _WANTED_EVENTS.search(words)


class BuiltInConditions:
    """Skips requests other than GET and POST, and rejects other events and a second currency.

    A --where on the same matter replaces each of them.
    """

    def __init__(
        self, schema: Schema, where: Iterable[str], check_currency: Callable[[str], None] | None
    ) -> None:
        """`where` has the paths that --where names. `check_currency` is None if no amount is read."""
        named = {fold(path.rpartition(".")[2]) for path in where}
        self._schema = schema
        self._checks_method = bool(schema.event) and not named.intersection(_METHOD_NAMES)
        self._checks_event = bool(schema.event) and not named
        self._check_currency = None if named.intersection(_CURRENCY_NAMES) else check_currency
        self._nested_methods = [Path(text) for text in _NESTED_METHODS if self._checks_method]

    def heads(self) -> set[str]:
        """The top-level names that they look at."""
        names = {*_METHOD_NAMES, *KIND_NAMES, *_CURRENCY_NAMES}
        return set(filter(self._test_of, names)).union(*(path.heads() for path in self._nested_methods))

    def bind(self, names: dict[Key, str], getters: Iterable[Getter]) -> tuple[Condition, ...]:
        """The conditions for records with these keys or columns, from which `getters` read the fields."""
        mapped = [part for getter in getters for part in getter.parts]
        conditions = []

        def add(part: Part, test: _Test, gist: str = "") -> None:
            gist = _METHOD_GIST if test is is_get_or_post else gist
            conditions.append(Condition(Getter(Path(""), (part,)), test=test, gist=gist))

        for key, name in names.items():
            if Part(key) not in mapped and (test := self._test_of(name)):
                add(Part(key), test)
        for path in self._nested_methods:
            for part in path.locate(lambda name: name if name in names else None).parts:
                add(part, is_get_or_post)
        if self._checks_event:
            for key, steps in dict.fromkeys((part.key, part.steps) for part in mapped if part.parameter):
                url = ".".join([names.get(key, ""), *steps])
                add(Part(key, steps), partial(self._check_url, url), _URL_GIST)
            for step in _NESTED_EVENTS if "event" in names else ():
                add(Part("event", (step,)), partial(self._check_event, f"event.{step}"))
            # Debezium's `op` lies beside the row.
            for key in dict.fromkeys(part.key for part in mapped if part.steps[:1] == ("after",)):
                add(Part(key, ("op",)), partial(self._check_event, f"{key}.op"))
        # A request that is skipped is not rejected too, whatever else it holds.
        return tuple(sorted(conditions, key=lambda condition: condition.test is not is_get_or_post))

    def _test_of(self, name: str) -> _Test | None:
        if self._checks_method and fold(name) in _METHOD_NAMES:
            return is_get_or_post
        if self._checks_event and fold(name) in KIND_NAMES:
            return partial(self._check_event, name)
        return self._is_same_currency if self._check_currency and fold(name) in _CURRENCY_NAMES else None

    def _check_event(self, path: str, text: str) -> bool:
        event, name = str(self._schema.event), fold(re.split("[.?]", path)[-1])
        new_row, changes = CHANGES.get(name, ("", set()))
        if text in changes or _is_other_event(event, name, text[:100]):
            raise RejectError(
                "ambiguous",
                f"{quote(path)} is {quote(text)}, so it may be no {event}; say which records count with "
                f"{self._schema.variable('where')} (--where), as in "
                + quote(f"{path}={new_row if text in changes else event}", 100),
            )
        return True

    def _check_url(self, path: str, url: str) -> bool:
        for name, text in _KIND_IN_URL.findall(url):
            self._check_event(f"{path}?{name}", text)
        return True

    def _is_same_currency(self, text: str) -> bool:
        if self._check_currency and (currency := currency_of(f"1 {text.upper()}")):
            self._check_currency(currency)
        return True
