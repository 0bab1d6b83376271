"""One pass of every stage over the shards at hand: the unit that commits."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain

from adflow.engine.batch import Batch, TopicRecords
from adflow.engine.channel import Channel, Message, RepartitionRecord
from adflow.engine.state.shard import Shard
from adflow.engine.topology import Topology
from adflow.errors import UnknownMessageError
from adflow.formats.schema import Chunk


class Round:
    """A message for a later stage on a shard in `direct` is handled in the same round.

    Any other message goes to `outbox`, and from there through Kafka.
    """

    def __init__(
        self, topology: Topology, shards: Mapping[int, Shard], direct: Container[int], now_ms: int
    ) -> None:
        self.outbox: list[RepartitionRecord] = []
        self.outputs: list[TopicRecords] = []
        self.now_ms = now_ms
        self._topology = topology
        self._shards = shards
        self._direct = direct
        self._messages: defaultdict[tuple[str, int], list[Message]] = defaultdict(list)
        self._chunks: defaultdict[tuple[str, int], list[Iterable[Chunk]]] = defaultdict(list)

    def feed(self, stage: str, shard: int, chunks: Iterable[Chunk]) -> None:
        self._chunks[stage, shard].append(chunks)

    def deliver(self, record: RepartitionRecord) -> None:
        """Raises UnknownMessageError if no agent would read it, so that its offset is never committed."""
        if Channel(record.stage, record.message.kind) not in self._topology.channels:
            raise UnknownMessageError(f"a {record.message.kind!r} message for the agent {record.stage!r}")
        self._messages[record.stage, record.shard].append(record.message)

    def batches(self) -> Iterator[Batch]:
        """The batches that have work. Run each before asking for the next, which it may feed."""
        topology = self._topology
        later = set(topology.stages)
        for stage in topology.stages:
            later.remove(stage)
            for index, shard in self._shards.items():
                messages = self._messages.pop((stage, index), [])
                fed = self._chunks.pop((stage, index), [])
                woken = shard.wake_ms[stage] <= self.now_ms
                if not (messages or fed or woken):
                    continue
                if woken:
                    shard.wake_ms[stage] = math.inf
                job, chunks = topology.job_of[stage], chain(*fed) if fed else ()
                batch = Batch(shard, topology.settings, self.now_ms, job, stage, woken, messages, chunks)
                yield batch
                self.outputs += batch.outputs
                for record in batch.sent:
                    if record.stage in later and record.shard in self._direct:
                        self.deliver(record)
                    else:
                        self.outbox.append(record)
