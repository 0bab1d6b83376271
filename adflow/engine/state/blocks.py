"""Reads tables that keep a day's data in blocks, under keys that start with the day."""

from collections.abc import Iterable, Iterator
from heapq import nsmallest
from typing import Any

from adflow.engine.state.shard import Rows
from adflow.engine.state.table import split_key

_SCAN_LINES = 100_000


def first_rows(rows: Rows) -> Iterator[tuple[str, Any]]:
    """Each day of the table, oldest first, with the value of its first row."""
    after = ""
    while first := next(rows.scan(after=after), None):
        day = split_key(first[0])[0]
        yield day, first[1]
        after = day + "\n"


def lines_of(blocks: Iterable[bytes]) -> list[str]:
    text = b"\n".join(blocks).decode()
    return text.split("\n") if text else []


def scan_lines(rows: Rows, day: str, prefix: str, after: str) -> Iterator[str]:
    """The lines beyond `after` that start with `prefix`, in order, for a query. Each page reads the day."""
    while True:
        blocks = (block for _, block in rows.scan(day) if prefix.encode() in block)
        lines = (line for block in blocks for line in lines_of([block]) if line > after)
        yield from (page := nsmallest(_SCAN_LINES, (line for line in lines if line.startswith(prefix))))
        if len(page) < _SCAN_LINES:
            return
        after = page[-1]
