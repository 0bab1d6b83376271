"""Gives a snapshot another number of shards.

A message and the position of paged work mean something only on their old shard. So the old shards first run
until nothing is left to do, with no input and with the clock at the time of the copy. The calendar does not
run, so no further step of closing a day begins. No day's rows are deleted or archived, and every job
counts as paused, so nothing is emitted but the rejects of a resource file.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from zlib import crc32

from adflow.admin.moving.snapshot import Page, Snapshot, new_snapshot
from adflow.engine.channel import DAY_SEEN, RepartitionRecord
from adflow.engine.repartition import rules_of
from adflow.engine.round import Round
from adflow.engine.state.migrations import migrate_page
from adflow.engine.state.shard import Shard, View
from adflow.engine.state.spread import Move
from adflow.engine.state.table import Table
from adflow.engine.topology import Topology, build_topology
from adflow.registry import declared
from adflow.runtime.repartition import decode_record, encode_record
from adflow.settings import Settings

Pages = Callable[[], Iterator[Page]]

_CALENDAR = DAY_SEEN.stage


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
        _commit(old.shards)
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
    _commit([shard])
    for record in round_.outbox:
        enqueue(old, record)
    old.outputs += round_.outputs
    return has_run or page is not None


def enqueue(snapshot: Snapshot, record: RepartitionRecord) -> None:
    keys, values = zip(*encode_record(record), strict=True)
    snapshot.add(Page(record.shard, keys, values, is_messages=True))


def _commit(shards: list[Shard]) -> None:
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
