"""An app's state at one moment: each shard's rows, the messages that it has not read, and the rejects.

`respread` gives a snapshot another number of shards. A message and the position of paged work mean something
only on their old shard. So the old shards first run until nothing is left to do, with no input and with the
clock at the time of the copy. The calendar does not run, so no further step of closing a day begins. No day's
rows are deleted or archived, and every job counts as paused, so nothing is emitted but the rejects of a
resource file.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple
from zlib import crc32

from adflow.engine.batch import TopicRecords
from adflow.engine.channel import DAY_SEEN, RepartitionRecord
from adflow.engine.repartition import Move, rules_of
from adflow.engine.state.migrations import migrate_page
from adflow.engine.state.shard import ARCHIVE_OFFSETS, Shard, View
from adflow.engine.state.store import MemoryStore, Store
from adflow.engine.state.table import Table
from adflow.engine.topology import POSITIONS, Round, Topology, build_topology
from adflow.registry import declared
from adflow.runtime.repartition import SHUFFLE_KEY, decode_record, encode_record
from adflow.settings import Settings

Say = Callable[[str], None]

_MEMORY_ROWS = 20_000
_PAGE_BYTES = 2 << 20
_MAX_PAGE_ROWS = 8192
# A message's key sorts before every table's code.
_MESSAGE, _FIRST_ROW, _END = b"\1", b"\2", b"\xff"
_NUMBER_DIGITS = 16
# In place of a shard, it marks a page of the rejects topic. The keys are the records' timestamps.
REJECTS = 0xFFFF

_CALENDAR = DAY_SEEN.stage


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

    def forget_archive_offsets(self) -> int:
        """The archived values are here, and will get new offsets. Gives how many of them are not."""
        lost = 0
        for shard in self.shards:
            offsets = shard.rows(ARCHIVE_OFFSETS)
            for key, _ in offsets.scan():
                code, _, row_key = key.partition("\t")
                lost += shard.store.get_many([(code + row_key).encode()])[0] is None
                offsets.delete(key)
            shard.apply(shard.take_changes())
        return lost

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


Pages = Callable[[], Iterator[Page]]


@contextmanager
def respread(old: Snapshot, settings: Settings) -> Iterator[Pages]:
    """A function that gives the state for `settings.partitions` shards, as often as it is called."""
    count = settings.partitions
    if count == len(old.shards):
        yield old.pages
        return
    sent: list[RepartitionRecord] = []
    while migrate_page(
        old.shards, settings.model_copy(update={"partitions": len(old.shards)}), old.time_ms, sent
    ):
        _apply_changes(old.shards)
        for record in sent:
            enqueue(old, record)
        sent.clear()
    topology = _old_topology(old, settings)
    with new_snapshot(count) as new:
        _settle(old, topology, new)
        rules, move = rules_of(topology), Move(old.shards, new.shards, topology.settings)
        for table, rule in rules.items():
            rule(move, table)
        move.flush()

        def pages() -> Iterator[Page]:
            for table in topology.tables.values():
                for page in () if table in rules else old.rows(table.code):
                    yield from _by_key(table, page, count)
            yield from new.pages()

        yield pages


def _old_topology(old: Snapshot, settings: Settings) -> Topology:
    stored: dict[str, Any] = {"partitions": len(old.shards)}
    for read in declared("repartition", "stored_settings").values():
        stored |= read(View(old.shards[0], settings, old.time_ms))
    return build_topology(settings.model_copy(update=stored))


def _settle(old: Snapshot, topology: Topology, new: Snapshot) -> None:
    """The calendar's messages go to `new` unread. It lives on shard 0 under any number of shards."""
    for shard in old.shards:
        shard.paused_jobs = set(topology.jobs)
        shard.may_sweep = False
        shard.wake_ms[_CALENDAR] = math.inf
    # The list is built whole, so that every shard runs in every pass.
    while sum([_run_round(old, shard, topology, new) for shard in old.shards]):
        pass


def _run_round(old: Snapshot, shard: Shard, topology: Topology, new: Snapshot) -> bool:
    """Whether the shard had anything to do."""
    round_ = Round(topology, {shard.index: shard}, (), old.time_ms)
    page = old.take_messages(shard.index)
    for key, value in zip(page.keys, page.values, strict=True) if page else ():
        record = decode_record(shard.index, key, value)
        if record.stage == _CALENDAR:
            enqueue(new, record)
        else:
            round_.deliver(record)
    has_run = False
    for batch in round_.batches():
        topology.run(batch)
        has_run = True
    _apply_changes([shard])
    for record in round_.outbox:
        enqueue(old, record)
    old.outputs += round_.outputs
    return has_run or page is not None


def enqueue(snapshot: Snapshot, record: RepartitionRecord) -> None:
    keys, values = zip(*encode_record(record), strict=True)
    snapshot.add(Page(record.shard, keys, values, is_messages=True))


def _apply_changes(shards: list[Shard]) -> None:
    for shard in shards:
        shard.apply(shard.take_changes())


def _by_key(table: Table, page: Page, count: int) -> Iterator[Page]:
    """Part the rows as `shard_of` does, without decoding them."""
    at = table.key.index(str(table.sharded_by))
    parts: list[tuple[list[bytes], list[bytes]]] = [([], []) for _ in range(count)]
    for key, value in zip(page.keys, page.values, strict=True):
        keys, values = parts[crc32(key[1:].split(b"\t")[at]) % count]
        keys.append(key)
        values.append(value)
    return (Page(shard, keys, values) for shard, (keys, values) in enumerate(parts) if keys)
