"""The tests `matches`, `known_bot` and `in_ranges`, and reading the lists of IP ranges that people keep.

Patterns run on RE2, whose time is linear in the text. An address is held as its 4 or 16 bytes, and a list of
ranges as one sorted run of those, in which a look-up is a binary search.
"""

import logging
import re
from base64 import b64decode, b64encode
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import distribution
from ipaddress import IPv4Network, ip_address
from pathlib import Path
from socket import AF_INET, AF_INET6, inet_pton
from typing import Any

import orjson
import re2

from adflow.errors import UserError
from adflow.formats.files.lists import Row, at_line, cells_of, json_values, read_rows
from adflow.formats.mapping import fold
from adflow.formats.rejects import quote

_REMEMBERED_VALUES = 4096

# Patterns of crawler-user-agents that find people. Each is replaced by one for its crawler alone, if any.
_NARROWED = {
    # An Android build number, and Facebook's in-app browser.
    r"AP3A\.240617\.008": None,
    "MetaIAB Facebook": None,
    # Desktop apps with a browser inside.
    r"Code\/1\.": None,
    r"Trae\/": None,
    "Fluid": None,
    "BTWebClient": None,
    # CloudFront sends this in place of every visitor's agent, unless it is told to forward theirs.
    "Amazon CloudFront": None,
    # HTTP libraries that apps use. Android's copy of Apache's gives its version as UNAVAILABLE.
    "okhttp": None,
    "^Apache-HttpClient": r"^Apache-HttpClient/\d",
    "HttpUrlConnection": "^Jersey/",
    "axios": r"\baxios/",
    # Makers of both an app and a program that fetches links.
    "WhatsApp": r"^WhatsApp(/[\d.]+([ /]\w)?)?$",
    "Hatena": r"^Hatena( Antenna| Star|-Favicon)|Hatena::",
    "Automaton|Newsify Feed Fetcher": "Newsify Feed Fetcher",
    "Blackboard": "Blackboard Safeassign",
    "coccoc": r"^coccoc$|coccocbot|coccoc/1\.0 \(|help\.coccoc\.com",
    "Disqus": r"^Disqus/[\d.]+$",
    r"NewsNow\/": r"\) NewsNow/1\.0$",
    "NextCloud": "NextCloud-News/",
    "outbrain": r"\(Java\) outbrain",
    r"Overcast\/": "Overcast/.*Podcast Sync",
    r"Valve\/Steam": r"\(SteamChat",
    # Parts of other words, and of the names of devices.
    "colly": r"\bcolly\b",
    r"Make\/": "^Make/",
    "ds9": r"^ds9\b",
    r"Dlc\/": " Dlc/",
    "Nitro-": "Nitro-(Optimizer|;)",
    "Odin;": "compatible; Odin;",
    r"Optimizer\)": r"compatible; Optimizer\)",
}
# Patterns that are also the name of a phone, a browser or an app, or a part of an everyday word.
_SHARED_NAMES = r"""
    008\/ Adventurer AHC\/ Aranea Asana\/ Bluesky\/ Buck\/ Bugsnag Butterfly BW\/ Charlotte Chirp|gotosocial
    convera Daum\/ Determ Devin eright Expanse Feedly Feedspot Fetch\/ Fever fluffy Freespoke\/ Friendica
    Genieo Goodreads GoogleDocs GoPay Grammarly\/ Grover\/ HubSpot ichiro inoreader Instapaper\/ Jumio
    Klaviyo\/ Lemmy linko Magellan mail\.ru MailChimp Mastodon NewsBlur newspaper\/ NING\/ Notion\/ Nuzzel
    OneTrust Operator\/ PayPal\/ PocketCasts\/ Podimo RED\/ Sogou Sonic speedy Splunk Stripe\/ Swisscows
    Synapse Trove Trustly\/ Tumblr\/ Tweakers um-FC um-IC um-LN upday\/ Uptime\/ Verity\/ Viber Vigil\/
    Wayback WordPress\/ WSM\/ Y!J YaK\/ yanga Yeti
""".split()  # noqa: SIM905
# What a crawler says of itself and a person's device does not: whom to contact, or what it does.
_CRAWLER_SIGN = r"(?i:https?:|\w@[\w-]+\.\w|crawl|spider|fetcher|parser|retriever|favicon|\bbot\b)"

log = logging.getLogger(__name__)

# The first and the last address.
Range = tuple[bytes, bytes]

_WIDTHS = {"v4": 4, "v6": 16}
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
# One range in so many has its last address in an index. The others take no object of their own.
_INDEX_STEP = 8

_ADDRESS_LIKE = re.compile(
    r"!?(\d+(\.[\d*]+){3}\S*|[\d.]*\.\d+\.\d+/\S*|[\da-f:]*(::|(:[\da-f]+){3})\S*)", re.IGNORECASE
)
_BETWEEN_WORDS = re.compile(r"""[\s,;|"'()=#]+""")
_DASH = re.compile(r"(?<=[\da-f:])(\s?[-\N{EN DASH}]\s?| to )(?=[\da-f]*[\d:])", re.IGNORECASE)
_SLASH = re.compile(r'[\s,;|"]{0,9}/ ?(?=\d{1,3}\b)')
# A number alone is no note: it may be the range's length.
_NOTE = re.compile(r"(#|\s;\s|[\s;]//|\s--\s|/\*)(?!\s*/?\d+\s*$).*")
_HOST_NAME = re.compile(r"\s*[\w-]+(\.[\w-]+)+\s*")
# As web servers, firewalls and spreadsheets say that an address is not to be blocked.
_ALLOW = r"allow(ed|list)?|accept|permit|pass|white-?list(ed)?|trusted|exclude|except|ignore"
_ALLOW_WORD = re.compile(rf"(?<![^\s_/])({_ALLOW})(?![^\s_/:;])", re.IGNORECASE)
_ALLOW_LINE = re.compile(
    rf"\s*(({_ALLOW})\b[^,;\t]*;?|require ip .*|!\S+|.* -j accept|\S+ +({_ALLOW});?)\s*", re.IGNORECASE
)
_ALLOW_CELL = re.compile(
    rf".*=({_ALLOW})|(is)?({_ALLOW})=(true|yes|1)|(is)?(block(ed)?|deny|enabled|active)=(false|no|0)"
)
_LENGTH_NAME = re.compile(r".*(prefix|cidr|mask|bits|len|length|netblock|subnet)")
_SIZE_NAME = re.compile(r".*(size|hosts|addresses|ips)")
_LAST_NAME = re.compile(r"(ip|range)?(end|last|to|max|high|broadcast)(ip)?(addr|address)?")


def finder(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A function that says whether any of the patterns is found in a text."""
    if not patterns:
        return lambda text: False
    # A set only says whether it matches. A single expression also looks for the start, which is slow.
    compiled = re2.Set.SearchSet(_options())
    for pattern in patterns:
        compiled.Add(pattern)
    compiled.Compile()
    return lru_cache(_REMEMBERED_VALUES)(lambda text: compiled.Match(text) is not None)


def size_of(pattern: str) -> int:
    """The instructions in the compiled pattern, which bound its work for each byte. Raises ValueError."""
    try:
        return int(re2.compile(pattern, _options()).programsize)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None


def bot_patterns() -> list[str]:
    """The installed package's patterns, narrowed so that they find no person.

    A rule stores them, so that judging never depends on the package's version.
    """
    # Importing the package would read this file in the locale's encoding, which fails under some.
    path = distribution("crawler-user-agents").locate_file("crawleruseragents/crawler-user-agents.json")
    listed = {crawler["pattern"] for crawler in orjson.loads(Path(str(path)).read_bytes())}
    patterns = {_NARROWED.get(pattern, pattern) for pattern in listed.difference(_SHARED_NAMES)}
    # A shared name counts if it is the whole agent, follows "compatible", or comes with a crawler's sign.
    name = f"({'|'.join(_SHARED_NAMES)})"
    patterns |= {rf"^{name}[\d.]*$", f"compatible; {name}"}
    patterns |= {f"{name}.*{_CRAWLER_SIGN}", f"{_CRAWLER_SIGN}.*{name}"}
    return sorted(filter(None, patterns))


def _options() -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    return options


def parse_range(text: str) -> Range:
    """Read 192.0.2.7, 192.0.2.0/24 or 192.0.2.10-192.0.2.20, or the same in IPv6. Raises ValueError."""
    try:
        first, last = _network(text) if "/" in text else _span(text)
    except (OSError, ValueError, OverflowError):
        raise ValueError(
            f"{quote(text)} is not an address or a range; write it as 192.0.2.7, 192.0.2.0/24, "
            "192.0.2.10-192.0.2.20 or 2001:db8::/32"
        ) from None
    if len(first) != len(last) or first > last:
        raise ValueError(f"{quote(text)} must run from a lower address to a higher one of the same version")
    if first.startswith(_IPV4_IN_IPV6) and last.startswith(_IPV4_IN_IPV6):
        return first[-4:], last[-4:]
    return first, last


def read_ranges(name: str, text: str) -> list[Range]:
    """The ranges of a list, without those that it allows. Raises UserError."""
    values = json_values(name, text)
    rows = _text_rows(name, text) if values is None else _json_rows(name, values)
    listed: list[Range] = []
    allowed: dict[Range, int] = {}
    # Two addresses are a range's ends if the header says so, or once two have enclosed whole blocks.
    has_ends = False
    for row in rows:
        with suppress(ValueError):
            listed.append(parse_range(row.text))
            continue
        with at_line(name, row.number):
            words = _words(row.text)
            addresses = list(filter(_ADDRESS_LIKE.fullmatch, words))
            is_allowed = _is_allowed(row)
            if is_allowed and not addresses and "all" in words:
                continue
            if len(addresses) == 2:
                has_ends = has_ends or _are_ends(row, *addresses)
            found = _range_in(row, words, addresses, has_ends)
        if is_allowed:
            allowed[found] = row.number
        else:
            listed.append(found)
    if allowed:
        _check_allowed(name, listed, allowed)
    return listed


def _text_rows(name: str, text: str) -> Iterator[Row]:
    """The rows from the first address on. Above it are titles, and last of all a header."""
    names: tuple[str, ...] = ()
    titles: list[Row] = []
    rows = read_rows(name, text)
    for row in rows:
        is_words = re.search(r"[^\W\d]", row.text) and not _HOST_NAME.fullmatch(row.text)
        if _has_address(row.text) or not is_words or _ALLOW_WORD.fullmatch(row.text.strip("[]: ")):
            if titles:
                with at_line(name, titles[-1].number):
                    names = tuple(cells_of(titles[-1].text))
            yield row._replace(names=names)
            break
        titles.append(row)
    else:
        yield from titles
    for row in rows:
        if not (titles and row.text == titles[-1].text):
            yield row._replace(names=names)


def _json_rows(name: str, values: list[Any]) -> list[Row]:
    """A row for each object or item that holds an address, at any depth. Its number counts such rows."""
    rows: list[Row] = []
    pending = [("", value) for value in reversed(values)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, list):
            pending += [(path, item) for item in reversed(value)]
            continue
        cells = {"list": "allow"} if _ALLOW_WORD.search(path) else {}
        for key, item in value.items() if isinstance(value, dict) else [("item", value)]:
            if isinstance(item, dict | list) or (_ALLOW_WORD.search(key) and isinstance(item, str)):
                pending.append((f"{path}/{key}", item))
            else:
                cells[key] = re.sub(r'["#\s;]+', " ", str(item))
        if _has_address(text := "\t".join(cells.values())):
            rows.append(Row(len(rows) + 1, text, tuple(cells)))
    if not rows:
        raise UserError(f"{name} is JSON that holds no address")
    return rows


def _words(line: str) -> list[str]:
    return _BETWEEN_WORDS.split(_SLASH.sub("/", _DASH.sub("-", _NOTE.sub("", line[:10_000]))))


def _has_address(line: str) -> bool:
    return any(map(_ADDRESS_LIKE.fullmatch, _words(line)))


def _named_cells(row: Row) -> list[tuple[str, str]]:
    """Each cell in lower case, after its column's folded name, which is "" if there is none."""
    cells = cells_of(_NOTE.sub("", row.text).lower())
    return list(zip([*map(fold, row.names), *[""] * len(cells)], cells, strict=False))


def _is_allowed(row: Row) -> bool:
    line, cells = _NOTE.sub("", row.text[:10_000]), _named_cells(row)
    if _ALLOW_LINE.fullmatch(line) or any(_ALLOW_CELL.fullmatch("=".join(cell)) for cell in cells):
        return True
    if line.lstrip().startswith(";"):
        raise ValueError(
            f"{quote(row.text, 80)} may be commented out; start it with #, or fill its first cell"
        )
    if any(_ALLOW_WORD.search(cell) and _has_address(cell) for _, cell in cells) or "!" in _words(line):
        raise ValueError(f"{quote(row.text, 80)} may allow its address; remove the line, or the words")
    return False


def _are_ends(row: Row, first: str, last: str) -> bool:
    is_whole_blocks = parse_range(first)[0][-1] % 8 == 0 and parse_range(last)[1][-1] % 8 == 7
    return is_whole_blocks or any(_LAST_NAME.fullmatch(fold(name)) for name in row.names)


def _range_in(row: Row, words: list[str], addresses: list[str], has_ends: bool) -> Range:
    """The one range in a row, with its length or its last address from whichever column has that."""
    if not addresses:
        return parse_range(row.text)
    first = addresses[0].removeprefix("!")
    if len(addresses) == 2 and re.fullmatch(r"255(\.\d+){3}", addresses[1]):
        return parse_range(f"{first}/{addresses[1]}")
    if len(addresses) == 2 and (has_ends or first == addresses[1]):
        return parse_range(f"{first}-{addresses[1]}")
    if len(addresses) > 1:
        raise ValueError(
            f"{quote(row.text, 80)} has several addresses; put one on each line, or write a range as "
            "192.0.2.10-192.0.2.20, or name its columns first and last in a header"
        )
    start, end = parse_range(first)
    if re.search("[/-]", first):
        return start, end
    if not any(start) and any(map(_HOST_NAME.fullmatch, words[1:])):
        raise ValueError("this is a hosts file, which lists names and no addresses; use it with publisher.in")
    cells = _named_cells(row)
    for column, cell in cells:
        if _LENGTH_NAME.fullmatch(column) and not _has_address(cell):
            return parse_range(f"{first}/{cell.removesuffix('.0')}")
    has_header = len(row.names) == len(cells) > 1
    later = words[words.index(addresses[0]) + 1 :]
    for word in filter(str.isdecimal, words):
        is_size = any(cell == word != "1" and _SIZE_NAME.fullmatch(column) for column, cell in cells)
        if is_size or _may_be_length(start, int(word), is_unnamed=word in later and not has_header):
            raise ValueError(
                f"{word} in {quote(row.text, 80)} may be the length or the size of a range; write a range as "
                "192.0.2.0/24, or name the column of lengths prefix in a header, or remove the number"
            )
    return start, end


def _may_be_length(address: bytes, number: int, is_unnamed: bool) -> bool:
    """Whether the number fits the address as a prefix length, a count of addresses or a last byte."""
    bits, value = len(address) * 8, int.from_bytes(address)
    if is_unnamed and (16 <= number < bits or (number >= 8 and value % number == 0 == number % 8)):
        return True
    is_prefix = 0 < number < bits and value % (1 << bits - number) == 0
    return address[-1] == 0 and (is_prefix or (number > 0 and number % 256 in (0, 255)))


def _check_allowed(name: str, listed: list[Range], allowed: dict[Range, int]) -> None:
    if not listed:
        raise UserError(f"{name} only allows addresses; to list them, write each without the word")
    for (first, last), number in allowed.items():
        if any(len(start) == len(first) and start <= first and last <= end for start, end in listed):
            raise UserError(
                f"{name}, line {number}: this allows a part of what is listed; move it to unless.ip.in_ranges"
            )
    log.warning("%s: allowed addresses are not listed, as on line %s", name, min(allowed.values()))


def merge(ranges: Iterable[Range]) -> dict[str, str]:
    """The argument of `in_ranges`: each IP version's disjoint ranges, in order. This is a stored format."""
    bounds: dict[int, list[bytes]] = {width: [] for width in _WIDTHS.values()}
    for first, last in sorted(ranges):
        merged = bounds[len(first)]
        if merged and int.from_bytes(first) <= int.from_bytes(merged[-1]) + 1:
            merged[-1] = max(merged[-1], last)
        else:
            merged += first, last
    return {version: b64encode(b"".join(bounds[width])).decode() for version, width in _WIDTHS.items()}


def count_ranges(merged: dict[str, str]) -> int:
    return sum(len(b64decode(merged[version])) // (2 * width) for version, width in _WIDTHS.items())


def list_ranges(merged: dict[str, str]) -> Iterator[str]:
    """Each range as a line of a list."""
    for version, width in _WIDTHS.items():
        bounds = b64decode(merged[version])
        for at in range(0, len(bounds), 2 * width):
            yield f"{ip_address(bounds[at : at + width])}-{ip_address(bounds[at + width : at + 2 * width])}\n"


def membership(merged: dict[str, str]) -> Callable[[str], bool]:
    """A function that says whether a text is an address in what `merge` gave."""
    by_width = {width: _search(b64decode(merged[version]), width) for version, width in _WIDTHS.items()}

    def contains(text: str) -> bool:
        try:
            address = _address(text).removeprefix(_IPV4_IN_IPV6)
        except OSError:
            return False
        return by_width[len(address)](address)

    return contains


def _search(bounds: bytes, width: int) -> Callable[[bytes], bool]:
    def last_address(start: int) -> bytes:
        return bounds[start + width : start + 2 * width]

    starts = range(0, len(bounds), 2 * width)
    index = [last_address(start) for start in starts[_INDEX_STEP - 1 :: _INDEX_STEP]]

    def contains(address: bytes) -> bool:
        low = bisect_left(index, address) * _INDEX_STEP
        at = bisect_left(starts, address, low, min(low + _INDEX_STEP - 1, len(starts)), key=last_address)
        return at < len(starts) and bounds[starts[at] : starts[at] + width] <= address

    return contains


def _network(text: str) -> Range:
    start, _, prefix = text.partition("/")
    address = _address(start)
    if prefix.startswith("255."):
        prefix = str(IPv4Network(f"0.0.0.0/{prefix.strip()}").prefixlen)
    if not prefix.strip().isdecimal():
        raise ValueError(prefix)
    host_bits = (1 << len(address) * 8 - int(prefix)) - 1
    last = int.from_bytes(address) | host_bits
    return (last - host_bits).to_bytes(len(address)), last.to_bytes(len(address))


def _span(text: str) -> Range:
    first, dash, last = text.partition("-")
    return _address(first), _address(last if dash else first)


def _address(text: str) -> bytes:
    return inet_pton(AF_INET6 if ":" in text else AF_INET, text.strip())
