"""Under a backlog, holds the sums by city back for some seconds, so that each row is written less often.

What is held is also stored, as it came, in a few large rows. So a crash loses none of it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import admit
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.tables import DEFERRED_SUMS

# For each day: the gross and the invalid clicks, by the key of ad, province and city.
Sums = dict[str, tuple[dict[str, int], dict[str, int]]]

_HOLD_MS = 5000
# All shards together hold at most about this many pages of sums.
_HELD_PAGES = 10
# With the longest ids, more would not fit in a row.
_ROW_ITEMS = 250


@dataclass
class _Held:
    sums: Sums = field(default_factory=lambda: defaultdict(lambda: ({}, {})))
    keys: list[str] = field(default_factory=list)
    since_ms: int = 0

    def add(self, day: str, column: int, items: Sequence[tuple[str, int]]) -> None:
        sums = self.sums[day][column]
        old = sums.get
        for place, clicks in items:
            sums[place] = old(place, 0) + clicks


def due_sums(batch: Batch) -> Sums:
    """The sums to count in this batch: none, or all that are held together with those that have just come."""
    held, table = _held(batch), batch.rows(DEFERRED_SUMS)
    arrived = [
        (day, column, items)
        for column, channel in enumerate((channels.GROSS_BY_CITY, channels.INVALID_BY_CITY))
        for day, items in batch.received(channel).items()
    ]
    for day, column, items in arrived:
        admit(batch, day)
        held.add(day, column, items)
    if not held.keys:
        held.since_ms = batch.now_ms
    size = sum(len(sums) for of_day in held.sums.values() for sums in of_day)
    has_room = 0 < size < _HELD_PAGES * batch.page_rows / batch.settings.partitions
    if not (batch.shard.is_backlogged and has_room and 0 <= batch.now_ms - held.since_ms < _HOLD_MS):
        due, held.sums = held.sums, _Held().sums
        table.update(dict.fromkeys(held.keys))
        held.keys = []
        return due
    for day, column, items in arrived:
        for first in range(0, len(items), _ROW_ITEMS):
            held.keys.append(join_key(day, str(len(held.keys))))
            table.put(held.keys[-1], [column, items[first : first + _ROW_ITEMS]])
    batch.wake_at(batch.now_ms)
    return {}


def is_held(batch: Batch, day: str) -> bool:
    return day in _held(batch).sums


def _held(batch: Batch) -> _Held:
    def load() -> _Held:
        held = _Held()
        for key, (column, items) in batch.rows(DEFERRED_SUMS).scan():
            held.add(split_key(key)[0], column, items)
            held.keys.append(key)
        return held

    return batch.remember("deferred", load)
