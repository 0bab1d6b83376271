"""What a rule is given: its input, its shard's tables and the time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

from adflow.engine.state.shard import View
from adflow.formats.schema import Chunk, Row

_T = TypeVar("_T")

# The most rows that long work handles in one batch, which bounds transactions and pauses.
ROUND_ROWS = 20_000


class Message(NamedTuple):
    """From one stage to another. Items are JSON values under 900 kB each.

    A message may cross Kafka, which can cut it into several and turns its tuples into lists. It may also be
    handed over as it is, so neither side changes its items. Order holds from one shard to one stage.
    """

    kind: str
    day: str
    items: Sequence[Any]


class RepartitionRecord(NamedTuple):
    stage: str
    shard: int
    message: Message


class Output(NamedTuple):
    """Records for a topic that users read. Those of one shard keep their order."""

    topic: str
    shard: int
    records: Sequence[tuple[bytes | None, bytes]]


def split(items: Sequence[Row], by: int, shards: int) -> Sequence[Sequence[Row]]:
    if shards == 1:
        return [items]
    parts: list[list[Row]] = [[] for _ in range(shards)]
    for item in items:
        parts[crc32(item[by].encode()) % shards].append(item)  # shard_of, without a call for each item
    return parts


@dataclass
class Batch(View):
    """One run of one stage on one shard. What it writes, sends and emits commits together or not at all."""

    job: str
    stage: str
    # True at the first run after the shard was taken, and once the time given to `wake_at` has come.
    woken: bool
    messages: list[Message]
    chunks: list[Chunk]
    # For a source: the accepted rows by day, in order of arrival. Rows with no time are under "".
    records: dict[str, list[Row]] = field(default_factory=dict)
    letters: list[RepartitionRecord] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)

    def received(self, kind: str) -> dict[str, list[Any]]:
        """The items of every message of a kind, by day."""
        items: dict[str, list[Any]] = {}
        for message in self.messages:
            if message.kind == kind:
                items.setdefault(message.day, []).extend(message.items)
        return items

    def send(self, stage: str, shard: int, kind: str, items: Sequence[Any], day: str = "") -> None:
        if items:
            self.letters.append(RepartitionRecord(stage, shard, Message(kind, day, items)))

    def broadcast(self, stage: str, kind: str, items: Sequence[Any], day: str = "") -> None:
        for shard in range(self.settings.partitions):
            self.send(stage, shard, kind, items, day)

    def scatter(self, stage: str, kind: str, items: Sequence[Row], by: int, day: str = "") -> None:
        """Send each item to the shard of the id at its index `by`."""
        for shard, part in enumerate(self.split(items, by)):
            self.send(stage, shard, kind, part, day)

    def split(self, items: Sequence[Row], by: int) -> Sequence[Sequence[Row]]:
        """For each shard, the items whose id at index `by` lives there."""
        return split(items, by, self.settings.partitions)

    def emit(self, topic: str, records: Sequence[tuple[bytes | None, bytes]]) -> None:
        """Write (key, value) records to a topic."""
        if records:
            self.outputs.append(Output(topic, self.shard.index, records))

    def wake_at(self, time_ms: float) -> None:
        """Run again by then, with or without input. The earliest request wins, and `woken` spends it."""
        self.shard.wake_ms[self.stage] = min(self.shard.wake_ms[self.stage], time_ms)

    def remember(self, name: str, load: Callable[[], _T]) -> _T:
        """A value kept in memory between batches. `load` rebuilds it from the tables whenever it is lost."""
        key = (self.stage, name)
        if key not in self.shard.memory:
            self.shard.memory[key] = load()
        value: _T = self.shard.memory[key]
        return value
