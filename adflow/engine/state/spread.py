"""How the rows of a table move when the number of shards changes.

A row whose key names its shard moves as it is. Every other table has a rule, which reads the old shards and
writes the new ones. The old shards are at rest: only the calendar has messages left, and the only paged work
under way is the deletion of a day's rows. A job declares the rules of its own tables as `RULES` in its
module `repartition`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from heapq import merge
from itertools import groupby
from operator import itemgetter
from typing import Any

from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Table, shard_of, split_key
from adflow.errors import UserError
from adflow.settings import Settings

_BUFFERED_ROWS = 2000


@dataclass
class Move:
    """What a rule is given. The new shards hold only what rules have written."""

    old: Sequence[Shard]
    new: Sequence[Shard]
    settings: Settings
    _buffered: int = 0

    def rows(self, table: Table) -> Iterator[tuple[str, list[Any]]]:
        """Each key of the old shards in order, with its value on every shard that has it."""
        rows = merge(*(shard.rows(table).scan() for shard in self.old), key=itemgetter(0))
        for key, same in groupby(rows, itemgetter(0)):
            yield key, [value for _, value in same]

    def shard_of(self, id_: str) -> int:
        return shard_of(id_, len(self.new))

    def put(self, table: Table, shard: int, key: str, value: Any) -> None:
        self.new[shard].rows(table).put(key, value)
        self._buffered += 1
        if self._buffered >= _BUFFERED_ROWS:
            self.flush()

    def put_everywhere(self, table: Table, key: str, value: Any) -> None:
        for shard in self.new:
            self.put(table, shard.index, key, value)

    def flush(self) -> None:
        self._buffered = 0
        for shard in self.new:
            shard.apply(shard.take_changes())


Rule = Callable[[Move, Table], None]


def total(values: Iterable[Any]) -> Any:
    """The sum of numbers, or of lists or objects of them, item by item."""
    return reduce(_add, values)


def _add(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return first | second | {name: _add(first[name], second[name]) for name in first if name in second}
    if isinstance(first, list):
        return [_add(*pair) for pair in zip(first, second, strict=True)]
    return first + second


def add_up(move: Move, table: Table) -> None:
    """One new shard gets the whole of each sum. That is right only if every reader adds up all the shards."""
    for key, shares in move.rows(table):
        move.put(table, move.shard_of(key), key, total(shares))


def copy_to_all(move: Move, table: Table) -> None:
    for key, copies in move.rows(table):
        if copies != copies[:1] * len(move.old):
            raise UserError(
                f"the partitions disagree on the row {key!r} of the table {table.name}, so their number "
                "cannot change; run the workers with the old number until they are idle, and try again"
            )
        move.put_everywhere(table, key, copies[0])


def keep_on_first(move: Move, table: Table) -> None:
    for key, value in move.old[0].rows(table).scan():
        move.put(table, 0, key, value)


def expect_none(move: Move, table: Table) -> None:
    """For a table of work in progress, which is empty at rest."""
    if any(move.rows(table)):
        raise RuntimeError(f"the table {table.name} still has rows, which a repartition would lose")


def follow_input(move: Move, table: Table) -> None:
    """The input partition is a part of the key, or else each row is an object with an entry for each."""
    count = len(move.new)
    for key, values in move.rows(table):
        if "partition" in table.key:
            move.put(table, int(split_key(key)[table.key.index("partition")]) % count, key, values[0])
            continue
        # Even a shard with no partition gets a row, or it would take the topic for one that was never read.
        for shard in range(count):
            entries = {p: entry for row in values for p, entry in row.items() if int(p) % count == shard}
            move.put(table, shard, key, entries)
