"""Encodes or decodes many JSON values in one call, which takes less time and memory than a call each.

What `orjson.dumps` returns holds at least 4 KiB, however short it is. So do not keep many of those.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import orjson

_LINE_BREAK = orjson.Fragment(b"\n")


def dump_all(values: Sequence[Any]) -> list[bytes]:
    """Compact JSON has a line break nowhere, so one is put between each two values, to cut there."""
    if not values:
        return []
    spaced: list[Any] = [_LINE_BREAK] * (2 * len(values) - 1)
    spaced[::2] = values
    return orjson.dumps(spaced)[1:-1].split(b",\n,")


def load_all(texts: Iterable[bytes]) -> list[Any]:
    """Decode texts that are known to be JSON values. A broken one could be misread with its neighbours."""
    values: list[Any] = orjson.loads(b"[%b]" % b",".join(texts))
    return values
