"""The one order of every ranking."""

from collections.abc import Mapping
from heapq import nlargest
from typing import Any


def id_order(id_: str) -> tuple[int, int, str]:
    """The sort key of an id. Ids of ASCII digits come first, by value, and the others by code point."""
    return (0, int(id_), id_) if id_.isascii() and id_.isdigit() else (1, 0, id_)


def top(counts: Mapping[str, int], size: int) -> list[list[Any]]:
    """The [id, count] pairs that rank: count descending, then id ascending. A zero never ranks."""
    floor = max(1, min(nlargest(size, counts.values()), default=1))
    contenders = [id_ for id_, count in counts.items() if count >= floor]
    contenders.sort(key=lambda id_: (-counts[id_], id_order(id_)))
    return [[id_, counts[id_]] for id_ in contenders[:size]]
