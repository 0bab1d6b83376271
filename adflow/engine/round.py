"""One pass of every stage over the shards at hand: the unit that commits."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

from adflow.engine.batch import Batch, Message, Output, RepartitionRecord
from adflow.engine.state.shard import Shard
from adflow.engine.topology import Topology
from adflow.formats.schema import Chunk


class Round:
    """A letter for a later stage on a shard in `direct` is handled at once; others end in `outbox`."""

    def __init__(
        self, topology: Topology, shards: Mapping[int, Shard], direct: Container[int], now_ms: int
    ) -> None:
        self.outbox: list[RepartitionRecord] = []
        self.outputs: list[Output] = []
        self.now_ms = now_ms
        self._topology = topology
        self._shards = shards
        self._direct = direct
        self._messages: defaultdict[tuple[str, int], list[Message]] = defaultdict(list)
        self._chunks: defaultdict[tuple[str, int], list[Chunk]] = defaultdict(list)

    def feed(self, stage: str, shard: int, chunk: Chunk) -> None:
        self._chunks[stage, shard].append(chunk)

    def deliver(self, letter: RepartitionRecord) -> None:
        self._messages[letter.stage, letter.shard].append(letter.message)

    def batches(self) -> Iterator[Batch]:
        """The batches that have work. Run each before asking for the next, which it may feed."""
        topology = self._topology
        later = set(topology.stages)
        for stage in topology.stages:
            later.remove(stage)
            for index, shard in self._shards.items():
                messages = self._messages.pop((stage, index), [])
                chunks = self._chunks.pop((stage, index), [])
                woken = shard.wake_ms[stage] <= self.now_ms
                if not (messages or chunks or woken):
                    continue
                if woken:
                    shard.wake_ms[stage] = math.inf
                job = topology.job_of[stage]
                batch = Batch(shard, topology.settings, self.now_ms, job, stage, woken, messages, chunks)
                yield batch
                self.outputs += batch.outputs
                for letter in batch.letters:
                    if letter.stage in later and letter.shard in self._direct:
                        self.deliver(letter)
                    else:
                        self.outbox.append(letter)
