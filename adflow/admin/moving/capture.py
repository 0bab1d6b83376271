"""Fills a snapshot from an app's topics, whether or not its workers run.

Kafka may compact a row's value at the cut away as soon as a later one is written. So nearly all of each log
is read first, the cut is chosen only then, and the last stretch counts only if no offset of it is missing.
"""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.admin.app import App, Offsets
from adflow.admin.moving.cut import Cut, find_cut
from adflow.admin.moving.snapshot import Page, Snapshot
from adflow.engine.topology import POSITIONS
from adflow.errors import UnavailableError
from adflow.runtime.follow import read_range
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import connected, new_consumer
from adflow.runtime.kafka.reader import Reader, reading
from adflow.runtime.kafka.topics import check_log_starts
from adflow.runtime.repartition import SHUFFLE_KEY

_RECORDS_AT_ONCE = 50_000
_FETCH_BYTES = 4 << 20
_TRIES = 10


class _Headers:
    """What the headers of the fetched batches have told, by partition."""

    def __init__(self) -> None:
        self.markers: defaultdict[TopicPartition, set[int]] = defaultdict(set)
        # By the first offset of each batch.
        self.producers: defaultdict[TopicPartition, dict[int, int]] = defaultdict(dict)

    def note(self, partition: TopicPartition, batch: Any) -> None:
        if batch.is_control_batch:
            self.markers[partition].add(batch.base_offset)
        else:
            self.producers[partition][batch.base_offset] = batch.producer_id

    def count_fences(self, partition: TopicPartition, span: range) -> int:
        """Redpanda spends an offset that it never serves just before the first batch of each transaction."""
        markers, batches = self.markers[partition], self.producers[partition]
        fences = 0
        for offset in (span.start, *(marker + 1 for marker in markers)):
            # No batch covers this offset, and one begins right behind it.
            fences += (
                offset in span and offset not in markers and offset not in batches and offset + 1 in batches
            )
        return fences


async def capture(app: App, snapshot: Snapshot) -> None:
    await check_log_starts(app.settings, range(app.settings.partitions))
    reached = dict.fromkeys([p for kind in ("changelog", "results") for p in app.shards_of(kind)], 0)
    cause = ""
    for _ in range(_TRIES):
        # The second pass takes what the workers wrote during the first.
        for _ in range(2):
            async with reading(app.settings) as reader:
                await _read_logs(reader, snapshot, reached, await reader.offsets(reached, "end"))
        cut = await find_cut(app)
        if not await _read_to_cut(app, snapshot, reached, cut):
            cause = "the logs were compacted, or the workers changed, during each of them"
        elif not await _read_messages(app, snapshot, cut):
            cause = "Kafka has deleted messages of the shuffle topic that were not yet read"
        else:
            snapshot.time_ms = cut.time_ms
            snapshot.forget_shuffle_positions()
            return
    raise UnavailableError(f"no consistent copy could be taken in {_TRIES} tries, as {cause}")


async def _read_logs(reader: Reader, snapshot: Snapshot, reached: Offsets, ends: Offsets) -> int:
    """Moves `reached` on, and gives the number of records."""
    count = 0
    async for partition, records in read_range(reader, reached, ends, _RECORDS_AT_ONCE):
        snapshot.stores[partition.partition].write([r.key for r in records], [r.value for r in records])
        count += len(records)
    reached |= ends
    return count


async def _read_to_cut(app: App, snapshot: Snapshot, reached: Offsets, cut: Cut) -> bool:
    """False if an offset is neither a record nor a marker. An aborted record looks like a compacted one."""
    spans = {partition: range(start, cut.stable_end(partition)) for partition, start in reached.items()}
    async with _watching(app) as (reader, headers):
        records = await _read_logs(reader, snapshot, reached, {p: span.stop for p, span in spans.items()})
    markers = sum(offset in span for p, span in spans.items() for offset in headers.markers[p])
    if ((await app.admin.describe_cluster()).get("cluster_id") or "").startswith("redpanda."):
        markers += sum(headers.count_fences(partition, span) for partition, span in spans.items())
    return records + markers == sum(map(len, spans.values()))


async def _read_messages(app: App, snapshot: Snapshot, cut: Cut) -> bool:
    """False if a worker has meanwhile read some of them, and trimmed the topic."""
    starts = {}
    for partition, shard in zip(app.shards_of("shuffle"), snapshot.shards, strict=True):
        starts[partition] = shard.rows(POSITIONS).get(SHUFFLE_KEY, {}).get(str(shard.index), 0)
        while snapshot.take_messages(shard.index):
            pass
    # Several workers write to a partition, so a committed batch may lie behind one that was still open.
    producer_of = dict.fromkeys(starts, -1)
    try:
        async with _watching(app) as (reader, headers):
            async for partition, records in read_range(reader, starts, cut.ends):
                kept = []
                for record in records:
                    producer = headers.producers[partition].get(record.offset, producer_of[partition])
                    producer_of[partition] = producer
                    if cut.holds(partition, producer, record.offset):
                        kept.append(record)
                keys, values = [r.key or b"" for r in kept], [r.value or b"" for r in kept]
                snapshot.add(Page(partition.partition, keys, values, is_messages=True))
    except errors.OffsetOutOfRangeError:
        return False
    return True


@asynccontextmanager
async def _watching(app: App) -> AsyncIterator[tuple[Reader, _Headers]]:
    headers = _Headers()
    consumer = new_consumer(app.settings, max_partition_fetch_bytes=_FETCH_BYTES, fetch_max_wait_ms=100)
    async with connected(app.settings, consumer):
        patches.use_raw_records(consumer, headers.note)
        yield Reader(consumer), headers
