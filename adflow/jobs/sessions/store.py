"""A day's sessions on one shard: blocks of columns, in a tree that keeps the rows of a session together.

A row is an entry. It adds a time, a keyword, steps, or the clicks, orders or payments of a category to one
session. Entries are only ever summed, so their order and their blocks do not matter.

A hash gives each session one of `SLOTS` slots, the same on every day. A range of slots is therefore a small
slice of the sessions that holds the whole of each. Each node of the tree is for such a range. New entries go
to the root, and a node that is full passes all of its entries on to its children.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from zlib import crc32

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import day_states
from adflow.engine.frames import by_value, concat, pack_to_fit, unpack
from adflow.engine.state.blocks import first_rows
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Retention, Spread, Table, join_key, split_key
from adflow.errors import UnavailableError
from adflow.lazy import np, pl

# Stored state depends on this number, and on the hash.
SLOTS = 1 << 16
SESSION = ("user", "session")
MEASURES = ("clicks", "orders", "payments")
COLUMNS = ("slot", *SESSION, "time_ms", "keyword", "category", "steps", *MEASURES)

# The measures that count the categories of an action's list.
_LISTS = {"orders": "order_category_ids", "payments": "pay_category_ids"}

# A reader holds about so many entries at once, and a task over many days up to the second number.
SLICE_ENTRIES, MAX_SLICE_ENTRIES = 300_000, 750_000
QUIET_MS = 60_000

# The slots that a node has at each depth.
_WIDTHS = [SLOTS // 4**depth for depth in range(9)]
_NODE_ENTRIES = 16_000
_SMALL_BLOCK = 2000
_BLOCKS_AT_ONCE = 32
_READ_TRIES = 100

SESSION_NODES = Table(
    "session_nodes",
    "\x1a",
    ("day", "slot", "depth"),
    "The [number, entries] of each block that a range of slots has in `session_blocks`.",
    Retention.HISTORY,
    sharded_by=Spread.LOCAL,
)
SESSION_BLOCKS = Table(
    "session_blocks",
    "\x1b",
    ("day", "slot", "depth", "number"),
    "The times, keywords and categories of some sessions, as a frame.",
    Retention.HISTORY,
    sharded_by=Spread.LOCAL,
    is_binary=True,
    weigh=lambda block: len(block) // 1000 + 1,
)

# The first slot, and the one after the last.
Slots = Sequence[int]


def entries_of(actions: pl.DataFrame) -> pl.DataFrame:
    """One entry for each action, and one more for each category that it has ordered or paid for."""
    ids = (actions["user_id"] + "\t" + actions["session_id"]).cast(pl.Binary).to_list()
    actions = actions.hstack([pl.Series("slot", np.fromiter(map(crc32, ids), np.int64, len(ids)) % SLOTS)])
    parts = [actions.select(_entry_columns("steps"))]
    for measure, listed in _LISTS.items():
        if actions[listed].null_count() < len(actions):
            parts.append(actions.select(_entry_columns(measure)).explode("category", keep_nulls=False))
    return pl.concat(parts, rechunk=False)


@cache
def _entry_columns(counted: str) -> list[pl.Expr]:
    """The columns of the entry that counts an action's step and click, or its orders, or its payments."""
    columns = {
        "slot": pl.col("slot"),
        "user": pl.col("user_id"),
        "session": pl.col("session_id"),
        "time_ms": pl.col("action_time"),
        "keyword": pl.col("search_keyword") if counted == "steps" else pl.lit(None, pl.String),
        "category": pl.col(_LISTS.get(counted, "click_category_id")),
        **{name: pl.lit(int(name == counted), pl.Int64) for name in ("steps", *MEASURES)},
    }
    if counted == "steps":
        columns["clicks"] = pl.col("click_category_id").is_not_null().cast(pl.Int64)
    return [column.alias(name) for name, column in columns.items()]


def slices(entries: int, most: int) -> list[Slots]:
    """Ranges of slots that each have at most about `most` of so many entries, and that match the nodes."""
    width = max(1, SLOTS >> (entries // most).bit_length())
    return [(first, first + width) for first in range(0, SLOTS, width)]


def slices_of_days(entries: Collection[int]) -> list[Slots]:
    """Slices for reading days with so many entries each, all together.

    A slice reads at least one whole leaf of every day. So it is made large enough to use all of those, as
    far as memory allows, or its neighbours would read them again.
    """
    leaves = sum(min(of_day, _NODE_ENTRIES) for of_day in entries)
    return slices(sum(entries), min(max(SLICE_ENTRIES, leaves + 1), MAX_SLICE_ENTRIES))


def _node_key(day: str, first: int, depth: int) -> str:
    """A node sorts ahead of its children."""
    return join_key(day, f"{first:05}", str(depth))


class Node:
    """One node, for the agent that changes it."""

    def __init__(self, shard: Shard, key: str) -> None:
        self._shard, self._key = shard, key
        # `added` counts every entry that has come here. A block's number is never used again.
        empty = {"added": 0, "last_number": 0, "has_children": False, "blocks": []}
        self._row = shard.rows(SESSION_NODES).get(key, empty)
        self._blocks: list[list[int]] = self._row["blocks"]
        self._day, first, depth = split_key(key)
        self._first, self._depth = int(first), int(depth)

    def add(self, entries: pl.DataFrame) -> None:
        """Store the entries, or pass all on if the node is full. Small blocks are merged as they come."""
        self._row["added"] += len(entries)
        if self._size() + len(entries) > _NODE_ENTRIES and _WIDTHS[self._depth] > 1:
            self._pass_on(concat([*self._take_all(), entries]))
            return
        parts, size = [entries], len(entries)
        # A full block of long ids has few entries and counts as small, so the total is limited too.
        most = size + 2 * _SMALL_BLOCK
        while self._blocks and self._blocks[-1][1] < min(2 * size, _SMALL_BLOCK, most - size):
            parts.append(self._take(self._blocks[-1]))
            size += len(parts[-1])
        self._append(concat(parts))

    def tidy(self) -> int:
        """Leave one block in a leaf, and none in any other node. Gives the number of entries rewritten."""
        size, blocks = self._size(), len(self._blocks)
        if self._row["has_children"] and blocks:
            self._pass_on(concat(self._take_all()))
            return size
        # Entries with long ids may need several blocks. `tidied` keeps those from being rewritten for ever.
        if size > _NODE_ENTRIES or blocks < 2 or self._row.get("tidied") == self._row["last_number"]:
            return 0
        self._append(concat(self._take_all()))
        self._row["tidied"] = self._row["last_number"]
        self._save()
        return size

    def remove(self, is_unwanted: pl.Expr) -> list[pl.DataFrame]:
        """Delete the unwanted entries, and give them."""
        removed = []
        for block in list(self._blocks):
            entries = unpack(self._shard.rows(SESSION_BLOCKS).get(self._block_key(block[0])))
            if len(unwanted := entries.filter(is_unwanted)):
                removed.append(unwanted)
                self._append(self._take(block).filter(~is_unwanted))
        return removed

    def _size(self) -> int:
        return sum(entries for _, entries in self._blocks)

    def _pass_on(self, entries: pl.DataFrame) -> None:
        self._row["has_children"] = True
        self._save()
        width = _WIDTHS[self._depth + 1]
        for child, part in by_value(entries, (entries["slot"].to_numpy() - self._first) // width):
            Node(self._shard, _node_key(self._day, self._first + child * width, self._depth + 1)).add(part)

    def _append(self, entries: pl.DataFrame) -> None:
        for part in entries.iter_slices(_NODE_ENTRIES):
            for block, packed in pack_to_fit(part):
                number = self._row["last_number"] = self._row["last_number"] + 1
                self._shard.rows(SESSION_BLOCKS).put(self._block_key(number), packed)
                self._blocks.append([number, len(block)])
        self._save()

    def _take(self, block: list[int]) -> pl.DataFrame:
        rows, key = self._shard.rows(SESSION_BLOCKS), self._block_key(block[0])
        entries = unpack(rows.get(key))
        rows.delete(key)
        self._blocks.remove(block)
        return entries

    def _take_all(self) -> list[pl.DataFrame]:
        return [self._take(block) for block in list(self._blocks)]

    def _block_key(self, number: int) -> str:
        return join_key(self._key, str(number))

    def _save(self) -> None:
        self._shard.rows(SESSION_NODES).put(self._key, self._row)


def add_entries(shard: Shard, day: str, entries: pl.DataFrame) -> None:
    Node(shard, _node_key(day, 0, 0)).add(entries)


def tidy_quiet_days(batch: Batch, changed: Iterable[str]) -> None:
    """Tidy a page of the days that have had no entry for a while.

    A task then reads one or two blocks of such a day for each slice, and not all those on the way to them.
    Tidying may rewrite the whole day, so a day that gets entries after it must then be quiet twice as long.
    """
    due_ms = batch.remember("days to tidy", lambda: dict.fromkeys(stored_days(batch.shard), batch.now_ms))
    waits_ms: dict[str, int] = batch.remember("waits", dict)
    for day in changed:
        if day not in waits_ms or due_ms.get(day, 0) <= batch.now_ms:
            waits_ms[day] = max(QUIET_MS, 2 * waits_ms.get(day, 0))
        due_ms[day] = batch.now_ms + waits_ms[day]
    budget = batch.page_rows
    for day in [day for day, time_ms in due_ms.items() if time_ms <= batch.now_ms]:
        # An expired day's rows are being deleted, and must get no new ones.
        nodes = () if day_states(batch).get(day) == "expired" else batch.rows(SESSION_NODES).scan(day)
        for key, row in nodes:
            if len(row["blocks"]) > (0 if row["has_children"] else 1):
                budget -= Node(batch.shard, key).tidy()
            if budget <= 0:
                batch.wake_at(batch.now_ms)
                return
        if budget == batch.page_rows:
            del due_ms[day]
    if due_ms:
        batch.wake_at(min(due_ms.values()))


def stored_days(shard: Shard) -> dict[str, int]:
    """Each day that has a tree here, oldest first, with the number of entries that it has been given."""
    return {day: root["added"] for day, root in first_rows(shard.rows(SESSION_NODES))}


def nodes_of(shard: Shard, day: str, ranges: Sequence[Slots]) -> dict[str, list[list[int]]]:
    """The blocks of each node that overlaps one of the ranges. A node is read before its children are."""
    rows = shard.rows(SESSION_NODES)
    paths = {(first - first % width, depth) for first, _ in ranges for depth, width in enumerate(_WIDTHS)}
    nodes = rows.load([_node_key(day, first, depth) for first, depth in paths])
    for first, end in ranges:
        if end > first + 1:
            nodes |= rows.scan(day, after=join_key(day, f"{first + 1:05}"), before=join_key(day, f"{end:05}"))
    return {key: row["blocks"] for key, row in nodes.items()}


def read(shard: Shard, days: Iterable[str], ranges: Sequence[Slots]) -> Iterator[pl.DataFrame]:
    """These days' entries in these slots, in frames that are neither empty nor far over `SLICE_ENTRIES`."""
    is_wanted = np.zeros(SLOTS, bool)
    for first, end in ranges:
        is_wanted[first:end] = True
    frames, size = [], 0
    blocks = (packed for day in days for packed in _packed_blocks(shard, day, ranges))
    while some := list(islice(blocks, _BLOCKS_AT_ONCE)):
        entries = _unpack_all(some)
        frames.append(entries.filter(pl.Series(is_wanted[entries["slot"].to_numpy()])))
        if (size := size + len(frames[-1])) > 2 * SLICE_ENTRIES:
            yield pl.concat(frames, rechunk=True)
            frames, size = [], 0
    if size:
        yield pl.concat(frames, rechunk=True)


def _unpack_all(blocks: list[bytes]) -> pl.DataFrame:
    """One call for many blocks of Parquet takes half as long as a call for each."""
    parquet = [packed for packed in blocks if packed.startswith(b"PAR1")]
    frames = [unpack(packed) for packed in blocks if not packed.startswith(b"PAR1")]
    return pl.concat([*frames, pl.scan_parquet(parquet).collect()] if parquet else frames)


def _packed_blocks(shard: Shard, day: str, ranges: Sequence[Slots]) -> Iterable[bytes]:
    """The blocks that hold these slots of a day, with each entry exactly once.

    The agent may move entries meanwhile, but only to a new block of the same node or of one below it. So the
    listed blocks lack no entry. If they all exist at one moment, they also hold none twice.
    """
    for _ in range(_READ_TRIES):
        nodes = nodes_of(shard, day, ranges)
        keys = [join_key(key, str(number)) for key, blocks in nodes.items() for number, _ in blocks]
        if len(found := shard.rows(SESSION_BLOCKS).load(keys)) == len(keys):
            return found.values()
    raise UnavailableError(f"the sessions of {day} change too fast to be read; try again")
