"""A day's lines of text in sorted order, in a table: quick to add in bulk, and quick to search.

A line starts with a key and a time, which are its stamp. Each batch of lines is stored as a run: a series of
small blocks in order, each under the stamp of its first line. A search reads one block of each run. The runs
are later merged into the main one, a page at a time. Only the blocks' first stamps stay in memory.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, repeat
from math import ceil

from adflow.engine.repartition import Move
from adflow.engine.state.blocks import lines_of
from adflow.engine.state.shard import Rows
from adflow.engine.state.table import Table, join_key, split_key

# So many of the longest lines still fit into a Kafka record.
BLOCK_LINES = 32
TIME_DIGITS = 13
# The run that the others are merged into. Their names are numbers, so a query's scan reads this one last,
# and misses no line that a merge moves meanwhile.
_MAIN = "main"
_BLOCKS_AT_ONCE = 4096


class Runs:
    """Of the lines with one stamp, only the greatest counts. The others go when they are merged with it."""

    def __init__(self, rows: Rows, day: str) -> None:
        self._rows, self._day = rows, day
        self._firsts: dict[str, list[str]] = {}
        for key, _ in rows.scan(day):
            _, run, first = key.split("\t", 2)
            self._firsts.setdefault(run, []).append(first)
        self._last_run = max(map(int, self._firsts.keys() - {_MAIN}), default=0)

    def add(self, lines: list[str]) -> None:
        """Store the lines as a new run. They must be sorted, with one for each stamp."""
        if lines:
            self._last_run += 1
            run = _run_name(self._last_run) if self._firsts else _MAIN
            self._firsts[run] = self._write(run, lines)

    def last_before(self, stamps: list[str]) -> list[str]:
        """For each stamp, the greatest line below it, or "" if there is none."""
        wanted, size = sorted(stamps), _BLOCKS_AT_ONCE // len(self._firsts) + 1
        found: dict[str, str] = {}
        for part in (wanted[start : start + size] for start in range(0, len(wanted), size)):
            runs = self._firsts.items()
            keys = [self._key(run, firsts[at]) for run, firsts in runs for at, _ in _by_block(firsts, part)]
            # A block is missing while its day is being deleted.
            lines = sorted(["", *lines_of(self._rows.load(keys).values())])
            found.update({stamp: lines[bisect_left(lines, stamp) - 1] for stamp in part})
        return [found[stamp] for stamp in stamps]

    @property
    def is_empty(self) -> bool:
        return not self._firsts

    @property
    def is_merged(self) -> bool:
        return self._firsts.keys() <= {_MAIN}

    def merge(self, most_lines: int) -> None:
        """Move the lowest lines of the other runs into the main one."""
        most_blocks, main = most_lines // BLOCK_LINES + 1, self._firsts.pop(_MAIN, [])
        in_order = heapq.merge(*(zip(firsts, repeat(run)) for run, firsts in self._firsts.items()))
        lowest = list(islice(in_order, most_blocks))
        for _, run in lowest:
            del self._firsts[run][0]
        self._firsts = {run: firsts for run, firsts in self._firsts.items() if firsts}
        lines = winners(lines_of(self._take([self._key(run, first) for first, run in lowest]).values()))
        # A few lines may each fall into another block, so the blocks that are written again are limited too.
        parts = dict(islice(_by_block(main, lines), most_blocks))
        blocks = self._take([self._key(_MAIN, main[at]) for at in parts if main])
        merged, done = [], 0
        for at, part in parts.items():
            before = lines_of([blocks[self._key(_MAIN, main[at])]]) if main else []
            merged += main[done:at] + self._write(_MAIN, winners(before + lines[part]))
            done = at + 1
        self._firsts[_MAIN] = merged + main[done:]
        self.add(lines[part.stop :])

    def _write(self, run: str, lines: list[str]) -> list[str]:
        """Store the lines in blocks of about equal size, and give the first stamp of each."""
        size = ceil(len(lines) / ceil(len(lines) / BLOCK_LINES))
        firsts = [join_key(*split_key(line)[:2]) for line in lines[::size]]
        for at, first in enumerate(firsts):
            self._rows.put(self._key(run, first), "\n".join(lines[at * size : (at + 1) * size]).encode())
        return firsts

    def _take(self, keys: list[str]) -> dict[str, bytes]:
        blocks = self._rows.load(keys)
        self._rows.update(dict.fromkeys(keys))
        return blocks

    def _key(self, run: str, first: str) -> str:
        return f"{self._day}\t{run}\t{first}"


def winners(lines: list[str]) -> list[str]:
    """The greatest line of each stamp, in order."""
    return list({line[: line.index("\t") + 1 + TIME_DIGITS]: line for line in sorted(lines)}.values())


def _run_name(number: int) -> str:
    return f"{number:09}"


def _by_block(firsts: list[str], lines: list[str]) -> Iterator[tuple[int, slice]]:
    """Each block of a run that these sorted lines or stamps fall into, with its part of them."""
    start = 0
    while start < len(lines):
        at = max(0, bisect_left(firsts, lines[start]) - 1)
        end = bisect_right(lines, firsts[at + 1], start) if at + 1 < len(firsts) else len(lines)
        yield at, slice(start, end)
        start = end


def key_of(line: str) -> str:
    return line[: line.index("\t")]


def move_runs(move: Move, table: Table) -> None:
    """Each run of an old shard becomes a run of every new one, which the workers will merge."""
    numbers: dict[tuple[int, str], int] = {}
    for old in move.old:
        for key, block in old.rows(table).scan():
            day, run, *_ = split_key(key)
            run = _run_name(numbers.setdefault((old.index, run), len(numbers)))
            by_shard = defaultdict(list)
            for line in lines_of([block]):
                by_shard[move.shard_of(key_of(line))].append(line)
            for shard, lines in by_shard.items():
                move.put(
                    table, shard, join_key(day, run, *split_key(lines[0])[:2]), "\n".join(lines).encode()
                )
