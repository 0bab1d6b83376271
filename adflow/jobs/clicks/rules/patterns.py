"""Regular expressions, run by RE2 in time that is linear in the text, and those that find known bots."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import orjson
import re2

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
