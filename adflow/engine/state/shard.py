"""A shard holds a share of every table. A view reads one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from adflow.engine.state.rows import Rows
from adflow.engine.state.store import Store
from adflow.engine.state.table import Table, join_key
from adflow.settings import Settings


class Changes(NamedTuple):
    """What a round did to one table of a shard, as stored. None deletes."""

    table: Table
    keys: list[bytes]
    values: list[bytes | None]


class Shard:
    """A worker makes a new one at each assignment, so no memory survives a rebalance or a failed commit."""

    def __init__(self, index: int, store: Store) -> None:
        self.index = index
        self.store = store
        # When each stage next runs without input. Every stage does so once at the start.
        self.wake_ms: defaultdict[str, float] = defaultdict(float)
        # Each source stage has processed all the input that was in Kafka at its time here.
        self.caught_up_ms: defaultdict[str, int] = defaultdict(int)
        # The jobs that are off, or whose topics cannot be used. They must not emit to their own topics.
        self.paused_jobs: set[str] = set()
        # The share of a full page that paged work may do in a round. It falls while rounds are too slow.
        self.page_share = 1.0
        # Whether much input waits behind this round, so that speed matters more than fresh results.
        self.is_backlogged = False
        # Whether time passes between rounds, so that costly work can be spaced out by it.
        self.has_clock = False
        # False in a copy that is being repartitioned. The workers will delete and archive the days' rows.
        self.may_sweep = True
        self.memory: dict[tuple[str, str], Any] = {}
        self._rows: dict[Table, Rows] = {}

    def rows(self, table: Table) -> Rows:
        if table not in self._rows:
            self._rows[table] = Rows(table, self.store)
        return self._rows[table]

    def take_changes(self) -> list[Changes]:
        changes = (Changes(table, *rows.take_changes()) for table, rows in self._rows.items())
        return [change for change in changes if change.keys]

    def apply(self, changes: list[Changes]) -> None:
        keys: list[bytes] = []
        values: list[bytes | None] = []
        for change in changes:
            keys += change.keys
            values += change.values
        self.store.write(keys, values)


@dataclass
class View:
    """What a query is given: the committed tables of one shard."""

    shard: Shard
    settings: Settings
    now_ms: int

    def rows(self, table: Table) -> Rows:
        return self.shard.rows(table)

    def inspect(self, table: Table, prefix: Sequence[str] = (), after: str = "") -> Iterator[tuple[str, Any]]:
        """The rows beyond `after` whose key is `prefix` or starts with it as people can read them."""
        if table.derive:
            return table.derive(self, prefix, after)
        rows, key = self.rows(table), join_key(*prefix)
        found = chain(rows.load([key] if key > after else []).items(), rows.scan(*prefix, after=after))
        return ((key, {"bytes": len(value)}) for key, value in found) if table.is_binary else found
