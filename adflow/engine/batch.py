"""What an agent is given: its input, its shard's tables and the time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar
from zlib import crc32

import orjson

from adflow.engine.channel import Channel, Item, Message, RepartitionRecord
from adflow.engine.frames import concat
from adflow.engine.state.shard import View
from adflow.formats.schema import Chunk, Row
from adflow.lazy import pl

_T = TypeVar("_T")
_Row = TypeVar("_Row", bound=Row)

# The most rows that long work handles in one batch, which bounds transactions and pauses.
ROUND_ROWS = 20_000


class TopicRecords(NamedTuple):
    """Records for a topic that users read. Those of one shard keep their order."""

    topic: str
    shard: int
    records: Sequence[tuple[bytes | None, bytes]]


def split(items: Sequence[_Row], by: int, shards: int) -> Sequence[Sequence[_Row]]:
    """For each shard, the items whose id at index `by` lives there."""
    if shards == 1:
        return [items]
    parts: list[list[_Row]] = [[] for _ in range(shards)]
    for item in items:
        parts[crc32(item[by].encode()) % shards].append(item)  # This is `shard_of`, inlined for speed.
    return parts


@dataclass
class Batch(View):
    """One run of one stage on one shard. What it writes, sends and emits commits together or not at all."""

    job: str
    stage: str
    # True in the first run after a worker takes the shard, and once the time given to `wake_at` has come.
    woken: bool
    messages: list[Message]
    # For a source. A chunk may be decoded only when it is reached, so they can be read only once.
    chunks: Iterable[Chunk]
    # A source's function is called once for its messages, and then for each chunk. These are that chunk's
    # accepted records by day, in order of arrival, as in `Chunk.frame`. Those with no time are under "".
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)
    sent: list[RepartitionRecord] = field(default_factory=list)
    outputs: list[TopicRecords] = field(default_factory=list)

    @property
    def page_rows(self) -> int:
        """The most rows that long work may handle in this batch."""
        return max(1, int(ROUND_ROWS * self.shard.page_share))

    def received(self, channel: Channel[Item]) -> dict[str, list[Item]]:
        """The items that have come through one of this agent's channels, by day."""
        items: dict[str, list[Item]] = {}
        for message in self.messages:
            if message.kind == channel.kind:
                items.setdefault(message.day, []).extend(message.items)
        return items

    def received_frames(self, channel: Channel[Item]) -> Iterator[tuple[str, Item, pl.DataFrame]]:
        """What `send_frame` has sent, by day and by what it is about. The rows keep their order."""
        found: dict[tuple[str, bytes], list[pl.DataFrame]] = {}
        for kind, day, items, frame in self.messages:
            if kind == channel.kind and frame is not None:
                found.setdefault((day, orjson.dumps(items[0])), []).append(frame)
        for day, about in sorted(found, key=lambda key: key[0]):
            yield day, orjson.loads(about), concat(found[day, about])

    def send_frame(
        self, channel: Channel[Item], shard: int, about: Item, frame: pl.DataFrame, day: str
    ) -> None:
        if len(frame):
            self.sent.append(
                RepartitionRecord(channel.stage, shard, Message(channel.kind, day, [about], frame))
            )

    def send(self, channel: Channel[Item], shard: int, items: Sequence[Item], day: str = "") -> None:
        if items:
            self.sent.append(channel.record(shard, items, day))

    def broadcast(self, channel: Channel[Item], items: Sequence[Item], day: str = "") -> None:
        """Send all the items to every shard."""
        for shard in range(self.settings.partitions):
            self.send(channel, shard, items, day)

    def scatter(self, channel: Channel[_Row], items: Sequence[_Row], by: int, day: str = "") -> None:
        """Send each item to the shard of the id at its index `by`."""
        for shard, part in enumerate(split(items, by, self.settings.partitions)):
            self.send(channel, shard, part, day)

    def emit(self, topic: str, records: Sequence[tuple[bytes | None, bytes]]) -> None:
        """Write (key, value) records to a topic."""
        if records:
            self.outputs.append(TopicRecords(topic, self.shard.index, records))

    def wake_at(self, time_ms: float) -> None:
        """Ask for a run with `woken` set by that time. Only the earliest request counts, and only once."""
        self.shard.wake_ms[self.stage] = min(self.shard.wake_ms[self.stage], time_ms)

    def remember(self, name: str, load: Callable[[], _T]) -> _T:
        """A value kept in memory between batches. `load` rebuilds it from the tables whenever it is lost."""
        return self.shard.remember(name, load, self.stage)

    def forget(self, name: str) -> None:
        """Have the next `remember` load the value again."""
        self.shard.memory.pop((self.stage, name), None)
