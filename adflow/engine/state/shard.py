"""A shard holds a share of every table: committed rows, under the current round's. A view reads one."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice
from typing import Any, NamedTuple, TypeVar

import orjson

from adflow.engine.frames import dump_all, load_all
from adflow.engine.state.store import Store
from adflow.engine.state.table import Spread, Table, join_key
from adflow.settings import Settings

_T = TypeVar("_T")

_FIRST_PAGE_ROWS = 32
_MAX_PAGE_ROWS = 4096
_BINARY_PAGE_ROWS = 8

# Only a worker has these rows. The driver and a snapshot hold the values themselves.
ARCHIVE_OFFSETS = Table(
    "archive_offsets",
    "\x02",
    ("code", "key"),
    "By an archived table's code and a row's key, where that row lies in the archive topic.",
    sharded_by=Spread.LOCAL,
)


class _Changed(dict[str, Any]):
    """Rows by key. No key may be removed."""

    def __init__(self) -> None:
        self._sorted: list[str] = []

    def keys_between(self, start: str, stop: str) -> list[str]:
        added = list(islice(reversed(self), len(self) - len(self._sorted)))
        if len(added) > _FIRST_PAGE_ROWS:
            self._sorted = sorted(self._sorted + added)
        else:
            for key in added:
                insort(self._sorted, key)
        return self._sorted[bisect_left(self._sorted, start) : bisect_left(self._sorted, stop)]


class Rows:
    """Keys are text from `join_key`. A value that was read and then changed must be put again."""

    def __init__(self, table: Table, store: Store) -> None:
        self._code = table.code
        self._is_binary = table.is_binary
        self._store = store
        self._changed = _Changed()

    def get(self, key: str, default: Any = None) -> Any:
        return self.load([key]).get(key, default)

    def load(self, keys: Collection[str]) -> dict[str, Any]:
        """The rows that exist under these keys. This is far faster than one `get` for each."""
        stored = self._store.get_many(self._encode(keys))
        found = dict(zip(compress(keys, stored), self._decode(list(filter(None, stored))), strict=True))
        if self._changed:
            for key in filter(self._changed.__contains__, keys):
                if (value := self._changed[key]) is None:
                    found.pop(key, None)
                else:
                    found[key] = value
        return found

    def load_each(self, keys: Sequence[str], default: Any) -> Sequence[Any]:
        """As `load`, with a value for each key in its order."""
        if self._changed:
            found = self.load(keys)
            return [found.get(key, default) for key in keys]
        missing = orjson.dumps(default)
        return load_all([value or missing for value in self._store.get_many(self._encode(keys))])

    def scan(self, *prefix: str, after: str = "", before: str = "") -> Iterator[tuple[str, Any]]:
        """The rows whose key has further parts after `prefix`, in key order, between `after` and `before`.

        Lazy, so stop when you have enough. Rows that were already yielded may be put or deleted meanwhile.
        """
        start, stop = (
            (join_key(*prefix, ""), join_key(*prefix) + "\n") if prefix else ("", "\U0010ffff" * 256)
        )
        start, stop = max(start, after and after + "\0"), min(stop, before or stop)
        most = _BINARY_PAGE_ROWS if self._is_binary else _MAX_PAGE_ROWS
        limit = min(most, _FIRST_PAGE_ROWS)
        while start < stop:
            stored = self._store.scan(self._stored_key(start), self._stored_key(stop), limit)
            values = self._decode([value for _, value in stored])
            page = list(zip([key[1:].decode() for key, _ in stored], values, strict=True))
            end = page[-1][0] + "\0" if len(page) == limit else stop
            yield from self._with_changes(page, start, end) if self._changed else page
            start, limit = end, min(limit * 4, most)

    def put(self, key: str, value: Any) -> None:
        self._changed[key] = value

    def update(self, rows: Mapping[str, Any]) -> None:
        self._changed.update(rows)

    def delete(self, key: str) -> None:
        self._changed[key] = None

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def take_changes(self) -> tuple[list[bytes], list[bytes | None]]:
        """The round's changes as stored. The caller must write them before the next read."""
        changed, self._changed = self._changed, _Changed()
        values = list(changed.values())
        if not self._is_binary:
            values = [None if value == b"null" else value for value in dump_all(values)]
        return self._encode(changed), values

    def _decode(self, stored: Sequence[bytes]) -> Sequence[Any]:
        return stored if self._is_binary else load_all(stored)

    def _stored_key(self, key: str) -> bytes:
        return (self._code + key).encode()

    def _encode(self, keys: Collection[str]) -> list[bytes]:
        return self._stored_key(f"\n{self._code}".join(keys)).split(b"\n") if keys else []

    def _with_changes(self, page: list[tuple[str, Any]], start: str, end: str) -> list[tuple[str, Any]]:
        rows = dict(page)
        for key in self._changed.keys_between(start, end):
            rows[key] = self._changed[key]
        return [(key, rows[key]) for key in sorted(rows) if rows[key] is not None]


class Changes(NamedTuple):
    """What a round did to one table of a shard, as stored. None deletes."""

    table: Table
    keys: list[bytes]
    values: list[bytes | None]

    def offsets(self, first: int) -> "Changes":
        """The change to `archive_offsets`, once these are written to the archive from that offset on."""
        prefix = f"{ARCHIVE_OFFSETS.code}{self.table.code}\t".encode()
        values = [None if value is None else b"%d" % at for at, value in enumerate(self.values, first)]
        return Changes(ARCHIVE_OFFSETS, [prefix + key[1:] for key in self.keys], values)


def joined(changes: list[Changes]) -> tuple[list[bytes], list[bytes | None]]:
    """The keys and the values of them all, for one write."""
    return list(chain(*(each.keys for each in changes))), list(chain(*(each.values for each in changes)))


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
        # On a worker, for its agents' thread: the value that a stored key has at an offset of the archive.
        self.read_archive: Callable[[bytes, int], bytes | None] = lambda key, offset: None
        self.memory: dict[tuple[str, str], Any] = {}
        self._rows: dict[Table, Rows] = {}

    def rows(self, table: Table) -> Rows:
        if table not in self._rows:
            self._rows[table] = Rows(table, self.store)
        return self._rows[table]

    def remember(self, name: str, load: Callable[[], _T], stage: str = "") -> _T:
        """A value kept in memory between batches, for one stage or for all. `load` makes it anew."""
        if (stage, name) not in self.memory:
            self.memory[stage, name] = load()
        value: _T = self.memory[stage, name]
        return value

    def offset_of(self, table: Table, key: str) -> int | None:
        offset: int | None = self.rows(ARCHIVE_OFFSETS).get(join_key(table.code, key))
        return offset

    def fetch(self, table: Table, key: str) -> bytes | None:
        """The value of an archived table's row, for an agent. None if it has none, or Kafka has lost it."""
        value: bytes | None = self.rows(table).get(key)
        if value is None and (offset := self.offset_of(table, key)) is not None:
            return self.read_archive((table.code + key).encode(), offset)
        return value

    def take_changes(self) -> list[Changes]:
        return [
            Changes(table, *rows.take_changes()) for table, rows in self._rows.items() if rows.has_changes
        ]

    def apply(self, changes: list[Changes]) -> None:
        self.store.write(*joined(changes))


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
