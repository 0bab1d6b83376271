"""An app's state at one moment: each shard's rows, the messages that it has not read, and the rejects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from adflow.engine.batch import TopicRecords
from adflow.engine.state.memory import MemoryStore
from adflow.engine.state.shard import Shard
from adflow.engine.state.store import Store
from adflow.engine.state.table import Table
from adflow.engine.topology import POSITIONS
from adflow.runtime.repartition import SHUFFLE_KEY

Say = Callable[[str], None]

_MEMORY_ROWS = 20_000
_PAGE_BYTES = 2 << 20
_MAX_PAGE_ROWS = 8192
# A message's key sorts before every table's code.
_MESSAGE, _FIRST_ROW, _END = b"\1", b"\2", b"\xff"
_NUMBER_DIGITS = 16
# In place of a shard, it marks a page of the rejects topic. The keys are the records' timestamps.
REJECTS = 0xFFFF


class Page(NamedTuple):
    """Rows, or else records of the shuffle or rejects topic, as Kafka holds them."""

    shard: int
    keys: Sequence[bytes]
    values: Sequence[bytes]
    is_messages: bool = False


class Snapshot:
    """It lies in a scratch folder once it is large. Make one with `new_snapshot`."""

    def __init__(self, count: int, time_ms: int) -> None:
        self.time_ms = time_ms
        self.stores = [MemoryStore(_MEMORY_ROWS // count) for _ in range(count)]
        self.shards = [Shard(index, store) for index, store in enumerate(self.stores)]
        self._rejects = MemoryStore(_MEMORY_ROWS)
        # What the stages have emitted since the copy was taken.
        self.outputs: list[TopicRecords] = []
        self._queued = 0
        # Going on after the last key spares RocksDB a walk over the messages that are taken.
        self._first_unread = [_MESSAGE] * count

    def add(self, page: Page) -> None:
        """Messages and rejects go behind those that wait."""
        keys = page.keys
        if page.is_messages:
            numbered = enumerate(keys, self._queued)
            keys = [b"%b%0*d%b" % (_MESSAGE, _NUMBER_DIGITS, number, key) for number, key in numbered]
            self._queued += len(keys)
        (self._rejects if page.shard == REJECTS else self.stores[page.shard]).write(keys, page.values)

    def take_messages(self, shard: int) -> Page | None:
        """Remove the shard's oldest messages. None if it has none."""
        for keys, values in scan_pages(self.stores[shard], self._first_unread[shard], _FIRST_ROW):
            self.stores[shard].write(keys, [None] * len(keys))
            self._first_unread[shard] = keys[-1]
            return _messages(shard, keys, values)
        return None

    def messages(self) -> Iterator[Page]:
        for shard, store in enumerate(self.stores):
            for keys, values in scan_pages(store, self._first_unread[shard], _FIRST_ROW):
                yield _messages(shard, keys, values)

    def rejects(self) -> Iterator[Page]:
        for keys, values in scan_pages(self._rejects, _MESSAGE, _FIRST_ROW):
            yield _messages(REJECTS, keys, values)

    def rows(self, code: str) -> Iterator[Page]:
        for shard, store in enumerate(self.stores):
            for keys, values in scan_pages(store, code.encode(), bytes([ord(code) + 1])):
                yield Page(shard, keys, values)

    def codes(self) -> list[str]:
        """The codes of the tables that have rows."""
        found = set()
        for store in self.stores:
            start = _FIRST_ROW
            while first := store.scan(start, _END, 1):
                found.add(chr(code := first[0][0][0]))
                start = bytes([code + 1])
        return sorted(found)

    def pages(self) -> Iterator[Page]:
        """All but the rejects. A page of rows holds only one table's."""
        for code in self.codes():
            yield from self.rows(code)
        yield from self.messages()

    def put(self, table: Table, shard: int, key: str, value: object) -> None:
        """Write one row at once. None deletes."""
        self.shards[shard].rows(table).put(key, value)
        self.shards[shard].apply(self.shards[shard].take_changes())

    def forget_shuffle_positions(self) -> None:
        """The messages will lie at the start of a new topic."""
        for shard in self.shards:
            self.put(POSITIONS, shard.index, SHUFFLE_KEY, None)

    def close(self) -> None:
        for store in (*self.stores, self._rejects):
            store.close()


@contextmanager
def new_snapshot(count: int, time_ms: int = 0) -> Iterator[Snapshot]:
    with closing(Snapshot(count, time_ms)) as snapshot:
        yield snapshot


def scan_pages(store: Store, start: bytes, stop: bytes) -> Iterator[tuple[list[bytes], list[bytes]]]:
    """Keys and values, about `_PAGE_BYTES` at a time."""
    limit = 16
    while rows := store.scan(start, stop, limit):
        keys, values = [key for key, _ in rows], [value for _, value in rows]
        yield keys, values
        fitting = _PAGE_BYTES * len(rows) // (1 + sum(map(len, values)))
        start, limit = keys[-1] + b"\0", max(1, min(fitting, 4 * limit, _MAX_PAGE_ROWS))


def _messages(shard: int, keys: list[bytes], values: list[bytes]) -> Page:
    return Page(shard, [key[len(_MESSAGE) + _NUMBER_DIGITS :] for key in keys], values, is_messages=True)
