"""Encodes or decodes many JSON values in one call, which takes less time and memory than a call each.

What `orjson.dumps` returns holds at least 4 KiB, however short it is. So do not keep many of those.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import orjson

_LINE_BREAK = orjson.Fragment(b"\n")


@dataclass(frozen=True, slots=True)
class Packed:
    """Items as one JSON array, which each iteration decodes.

    Items that wait as objects leave the processor's cache. Fetching them back costs more than decoding them.
    """

    json: bytes
    count: int

    @classmethod
    def of(cls, items: Sequence[Any]) -> Self:
        return cls(bytes(memoryview(orjson.dumps(items))), len(items))

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        items: list[Any] = orjson.loads(self.json)
        return iter(items)


def dump_all(values: Sequence[Any]) -> list[bytes]:
    return cut(dump_for_cutting(values)) if values else []


def dump_for_cutting(values: Sequence[Any]) -> bytes:
    """One or more values. Compact JSON has a line break nowhere, so one is put between each two."""
    spaced: list[Any] = [_LINE_BREAK] * (2 * len(values) - 1)
    spaced[::2] = values
    return orjson.dumps(spaced)[1:-1]


def cut(dumped: bytes) -> list[bytes]:
    return dumped.split(b",\n,")


def load_all(texts: Iterable[bytes]) -> list[Any]:
    """Decode texts that are known to be JSON values. A broken one could be misread with its neighbours."""
    values: list[Any] = orjson.loads(b"[%b]" % b",".join(texts))
    return values
