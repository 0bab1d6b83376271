"""Runs jobs in this process with no server, for `adflow report` and for tests."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Self

import orjson

from adflow.engine.batch import TopicRecords
from adflow.engine.channel import Channel, Item, RepartitionRecord
from adflow.engine.queries.cluster import LocalQuery, P, T
from adflow.engine.state.shard import Shard, View
from adflow.engine.state.store import MemoryStore
from adflow.engine.state.table import Table
from adflow.engine.topology import Round, Topology
from adflow.formats.schema import Chunk

_MEMORY_ROWS = 50_000


class Driver:
    """A `Cluster` whose clock moves only by `advance`. Use it as a context manager."""

    def __init__(
        self, topology: Topology, now_ms: int, on_output: Callable[[TopicRecords], None] = lambda output: None
    ) -> None:
        self.topology = topology
        self.settings = topology.settings
        self.actor: str | None = None
        count = self.settings.partitions
        self._stores = [MemoryStore(_MEMORY_ROWS // count) for _ in range(count)]
        self._now_ms = now_ms
        self._on_output = on_output
        self._chunks: list[tuple[str, int, Iterable[Chunk]]] = []
        # This list stands for Kafka. It holds the messages that were committed and are not yet read.
        self._in_transit: list[RepartitionRecord] = []
        self.restart()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for store in self._stores:
            store.close()

    def restart(self, topology: Topology | None = None) -> None:
        """Forget all that was not committed, as a new worker does, perhaps with other settings."""
        self.topology = topology or self.topology
        self.settings = self.topology.settings
        self.shards = {index: Shard(index, store) for index, store in enumerate(self._stores)}

    def feed(self, stage: str, chunk: Chunk) -> None:
        """Queue parsed records for a source stage."""
        self.feed_lazily(stage, (chunk.partition or 0) % len(self.shards), [chunk])

    def feed_lazily(self, stage: str, shard: int, chunks: Iterable[Chunk]) -> None:
        """The next step reads each of the chunks only when the stage is ready for it."""
        self._chunks.append((stage, shard, chunks))

    def send(self, channel: Channel[Item], shard: int, items: Sequence[Item], day: str = "") -> None:
        """Queue a message from outside, such as an operator's command."""
        self.deliver(channel.record(shard, orjson.loads(orjson.dumps(items)), day))

    def deliver(self, record: RepartitionRecord) -> None:
        self._in_transit.append(record)

    def step(self, only: Collection[int] | None = None) -> None:
        """Run and commit one round, as a worker that owns every shard or `only` some."""
        shards = {index: shard for index, shard in self.shards.items() if only is None or index in only}
        round_ = Round(self.topology, shards, shards, self._now_ms)
        for stage, index, chunks in self._chunks:
            if index in shards:
                round_.feed(stage, index, chunks)
        for record in self._in_transit:
            if record.shard in shards:
                round_.deliver(record)
        self._chunks = [queued for queued in self._chunks if queued[1] not in shards]
        self._in_transit = [record for record in self._in_transit if record.shard not in shards]
        for shard in shards.values():
            shard.caught_up_ms.update(dict.fromkeys(self.topology.stages, self._now_ms))
        for batch in round_.batches():
            self.topology.run(batch)
        for shard in shards.values():
            shard.apply(shard.take_changes())
        for record in round_.outbox:
            items = orjson.loads(orjson.dumps(record.message.items))
            self.deliver(record._replace(message=record.message._replace(items=items)))
        for output in round_.outputs:
            self._on_output(output)

    def settle(self) -> None:
        """Run until nothing is left to do at the current time."""
        self.step()
        while self._in_transit or any(min(s.wake_ms.values()) <= self._now_ms for s in self.shards.values()):
            self.step()

    def advance(self, duration_ms: int) -> None:
        self._now_ms += duration_ms
        self.settle()

    def now_ms(self) -> int:
        return self._now_ms

    def view(self, shard: int) -> View:
        return View(self.shards[shard], self.settings, self._now_ms)

    async def fetch(self, table: Table, shard: int, key: str, offset: int | None) -> bytes | None:
        return self.shards[shard].fetch(table, key)

    async def gather(self, query: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        return [await self.ask(shard, query, *args, **kwargs) for shard in self.shards]

    async def ask(self, shard: int, query: LocalQuery[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        # The query is found by name and its result goes through JSON, as it would between workers.
        result: T = orjson.loads(
            orjson.dumps(self.topology.local_queries[query.__name__](self.view(shard), *args, **kwargs))
        )
        return result
