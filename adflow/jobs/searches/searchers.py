"""Who has searched for what on each open day, so that a user counts once for a keyword.

A pair is a user and a keyword, joined by a tab. New pairs are appended as the lines of small blocks, which
costs far less than a row for each. An index in memory names the blocks that may hold a pair, and those are
read to make sure. So the count is exact, whatever the hashes are.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from adflow.engine.access.forget import Remnant
from adflow.engine.batch import Batch
from adflow.engine.repartition import Move, Rule
from adflow.engine.state.blocks import first_rows, lines_of, scan_lines
from adflow.engine.state.hash_index import HashIndex
from adflow.engine.state.migrations import Step
from adflow.engine.state.shard import Rows, View
from adflow.engine.state.table import Retention, Spread, Table, join_key, split_key
from adflow.lazy import np

# On the shard of the user, so that a popular keyword is spread over all of them.
BLOCKS = Table(
    "searcher_blocks",
    ",",
    ("day", "number"),
    "Lines of a user and a keyword. The numbers count down, so a day's newest block is its first row.",
    Retention.OPEN,
    sharded_by=Spread.LOCAL,
    is_binary=True,
    weigh=lambda block: len(block) // 1000 + 1,
)

_BLOCK_LINES = 32
_BLOCKS_AT_ONCE = 2048
_NUMBER_BITS = 28
# The index of a day that has had no search for this long is dropped, and made again if one comes.
_IDLE_MS = 600_000


def keep_new(batch: Batch, day: str, pairs: list[str]) -> list[str]:
    """Store the pairs that the day has not had yet, and give each of them once."""
    rows, indexes = batch.rows(BLOCKS), _indexes(batch)
    if day not in indexes:
        indexes[day] = _Index(rows, day)
    index, unseen = indexes[day], dict.fromkeys(pairs)
    index.used_ms = batch.now_ms
    numbers = sorted(index.find(np.sort(_hashes(unseen)))[1])
    for start in range(0, len(numbers), _BLOCKS_AT_ONCE):
        blocks = rows.load([_key(day, number) for number in numbers[start : start + _BLOCKS_AT_ONCE]])
        for known in unseen.keys() & lines_of(blocks.values()):
            del unseen[known]
    if new := list(unseen):
        first = _append(rows, day, new)
        index.add(_hashes(new), first - np.arange(len(new)) // _BLOCK_LINES)
    return new


def drop_idle_indexes(batch: Batch) -> None:
    indexes = _indexes(batch)
    for day in [day for day, index in indexes.items() if index.used_ms + _IDLE_MS < batch.now_ms]:
        del indexes[day]


class _Index(HashIndex):
    """Names the blocks that may hold a pair of one day."""

    def __init__(self, rows: Rows, day: str) -> None:
        super().__init__(_NUMBER_BITS)
        self.used_ms = 0
        blocks = rows.scan(day)
        while page := dict(islice(blocks, _BLOCKS_AT_ONCE)):
            sizes = [block.count(b"\n") + 1 for block in page.values()]
            self.add(_hashes(lines_of(page.values())), np.repeat([_number(key) for key in page], sizes))


def _hashes(pairs: Collection[str]) -> np.ndarray:
    """Python's hash differs in each process, so these are never stored."""
    return np.fromiter(map(hash, pairs), np.int64, len(pairs))


def _indexes(batch: Batch) -> dict[str, _Index]:
    return batch.remember("indexes", dict)


def _append(rows: Rows, day: str, pairs: Sequence[str]) -> int:
    """Store the pairs in new blocks, and give the number of the first."""
    newest = next(rows.scan(day), None)
    first = _number(newest[0]) - 1 if newest else (1 << _NUMBER_BITS) - 1
    for at, start in enumerate(range(0, len(pairs), _BLOCK_LINES)):
        rows.put(_key(day, first - at), "\n".join(pairs[start : start + _BLOCK_LINES]).encode())
    return first


def _key(day: str, number: int) -> str:
    return f"{day}\t{number:09}"


def _number(key: str) -> int:
    return int(split_key(key)[1])


def _day(row: tuple[str, Any]) -> str:
    return split_key(row[0])[0]


def _show(view: View, prefix: Sequence[str], after: str) -> Iterator[tuple[str, int]]:
    after_day, _, after_pair = after.partition("\t")
    wanted = join_key(*prefix[1:], "")
    for day, _ in first_rows(view.rows(BLOCKS)):
        if day >= after_day and (not prefix or day == prefix[0]):
            pairs = scan_lines(view.rows(BLOCKS), day, wanted[:-1], after_pair if day == after_day else "")
            for pair in pairs:
                if f"{pair}\t".startswith(wanted):
                    yield join_key(day, pair), 1


# What `adflow table` shows, and what formats 1 and 2 stored.
SEARCHERS = Table(
    "searchers",
    "1",
    ("day", "user", "keyword"),
    "1 once the user is counted, read from `searcher_blocks`.",
    Retention.OPEN,
    sharded_by="user",
    derive=_show,
)


def remains(view: View, user: str) -> Iterator[Remnant]:
    rows = view.rows(BLOCKS)
    if days := [day for day, _ in first_rows(rows) if any(scan_lines(rows, day, f"{user}\t", ""))]:
        yield Remnant("The keywords that the user searched for on open days", days)


def _rows_to_blocks(batch: Batch, page: list[tuple[str, Any]]) -> None:
    for day, rows in groupby(page, _day):
        _append(batch.rows(BLOCKS), day, [key.partition("\t")[2] for key, _ in rows])
    batch.rows(SEARCHERS).update({key: None for key, _ in page})


STEPS = [Step(3, SEARCHERS, _rows_to_blocks)]


def _move_blocks(move: Move, table: Table) -> None:
    for old in move.old:
        for day, blocks in groupby(old.rows(table).scan(), _day):
            while page := dict(islice(blocks, _BLOCKS_AT_ONCE)):
                parts: list[list[str]] = [[] for _ in move.new]
                for pair in lines_of(page.values()):
                    parts[move.shard_of(split_key(pair)[0])].append(pair)
                for new, pairs in zip(move.new, parts, strict=True):
                    _append(new.rows(table), day, pairs)
                move.flush()


RULES: dict[Table, Rule] = {BLOCKS: _move_blocks}
