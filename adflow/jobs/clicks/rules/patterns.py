"""Regular expressions, run by RE2, whose time is linear in the length of the text."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import orjson
import re2

_REMEMBERED_VALUES = 4096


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
    """Those of the installed package. A rule stores them, so that judging never depends on its version."""
    # Importing the package would read this file in the locale's encoding, which fails under some.
    path = distribution("crawler-user-agents").locate_file("crawleruseragents/crawler-user-agents.json")
    return sorted({crawler["pattern"] for crawler in orjson.loads(Path(str(path)).read_bytes())})


def _options() -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    return options
