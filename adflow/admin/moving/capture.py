"""Fills a snapshot from an app's topics, whether or not its workers run.

It takes a cut: exactly the transactions that had committed at one moment. Such a set is consistent, because a
worker reads only committed messages. Kafka tells it only piecemeal, so the ends of the logs are asked for
between two looks at the workers' transactions. If no transaction has begun or ended in between, and none is
half way through its commit, the answers belong to one moment.

Kafka may compact a row's value at the cut away as soon as a later one is written. So nearly all of each log
is read first, the cut is chosen only then, and the last stretch counts only if no offset of it is missing.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from aiokafka import TopicPartition, errors

from adflow.admin.app import App, Offsets
from adflow.admin.moving.snapshot import Page, Say, Snapshot
from adflow.engine.topology import POSITIONS
from adflow.errors import UnavailableError
from adflow.runtime.fencing import transactional_id_of
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import connected, new_consumer
from adflow.runtime.kafka.reader import Reader, read_range, reading
from adflow.runtime.kafka.topics import check_log_starts, topic_name
from adflow.runtime.kafka.transactions import ID_NOT_FOUND, OpenTransaction, Transactions
from adflow.runtime.repartition import SHUFFLE_KEY

_RECORDS_AT_ONCE = 50_000
_FETCH_BYTES = 4 << 20
_TRIES = 10
_PATIENCE_S = 120
_MAX_PAUSE_S = 0.02


class Cut(NamedTuple):
    time_ms: int
    ends: Offsets
    # By partition and producer, where a transaction began that was still open. It is outside the cut.
    open_from: Mapping[tuple[TopicPartition, int | None], int]

    def stable_end(self, partition: TopicPartition) -> int:
        """The cut of a partition that has only one writer at a time."""
        firsts = [offset for (held, _), offset in self.open_from.items() if held == partition]
        return min([self.ends[partition], *firsts])

    def holds(self, partition: TopicPartition, producer_id: int, offset: int) -> bool:
        return offset < self.open_from.get((partition, producer_id), self.ends[partition])


class _State(NamedTuple):
    producer_id: int
    epoch: int
    state: str
    start_ms: int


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


async def capture(app: App, snapshot: Snapshot, say: Say) -> None:
    say("Reading the state from Kafka.")
    await check_log_starts(app.settings, range(app.settings.partitions))
    reached = dict.fromkeys([p for kind in ("changelog", "results") for p in app.shards_of(kind)], 0)
    archive = topic_name(app.settings, "archive")
    reached |= await app.starts(await app.partitions(archive))
    cause = ""
    for _ in range(_TRIES):
        # The second pass takes what the workers wrote during the first.
        for _ in range(2):
            async with reading(app.settings) as reader:
                await _read_logs(reader, snapshot, reached, await reader.offsets(reached, "end"))
        cut = await find_cut(app)
        # An upgrade may have made the archive meanwhile.
        reached = {p: 0 for p in cut.ends if p.topic == archive} | reached
        if not await _read_to_cut(app, snapshot, reached, cut):
            cause = "the logs were compacted, or the workers changed, during each of them"
        elif not await _read_messages(app, snapshot, cut):
            cause = "Kafka has deleted messages of the shuffle topic that were not yet read"
        else:
            snapshot.time_ms = cut.time_ms
            snapshot.forget_shuffle_positions()
            if lost := snapshot.forget_archive_offsets():
                say(f"Kafka has lost {lost:,} block(s) of final days from {archive}, so they are left out.")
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


async def find_cut(app: App) -> Cut:
    deadline, cause = time.monotonic() + _PATIENCE_S, ""
    while time.monotonic() < deadline:
        try:
            found = await _try_cut(app)
        except errors.KafkaError as error:
            if not error.retriable:
                raise
            found = f"Kafka answered with {type(error).__name__}"
        if isinstance(found, Cut):
            return found
        cause = found
        # A random pause cannot fall into step with the workers' rounds.
        await asyncio.sleep(random.uniform(0, _MAX_PAUSE_S))
    raise UnavailableError(f"no consistent copy could be taken in {_PATIENCE_S} s, as {cause}")


async def _try_cut(app: App) -> Cut | str:
    """The cut, or why this try has failed."""
    partitions = [p for kind in ("changelog", "results", "shuffle") for p in app.shards_of(kind)]
    # An earlier release's app has no archive.
    partitions += await app.partitions(topic_name(app.settings, "archive"))
    coordinators = await _coordinators(app)
    before = await _states(app, coordinators)
    ends = await app.ends(partitions)
    still_open = await Transactions(app.admin).find_open({p.topic for p in partitions})
    after = await _states(app, coordinators)
    if before != after or any(each.state.startswith("Prepare") for each in after.values()):
        return "some worker was always committing; try again nearer to Kafka, or with fewer workers"
    ongoing = {each.producer_id for each in after.values() if each.state == "Ongoing"}
    if hanging := [each for each in still_open if each.producer_id not in ongoing]:
        return _hangs(hanging[0])
    open_from = {(each.partition, each.producer_id): each.first_offset for each in still_open}
    return Cut(int(time.time() * 1000), ends, open_from)


async def _coordinators(app: App) -> dict[int, list[str]]:
    ids = defaultdict(list)
    for shard in range(app.settings.partitions):
        name = transactional_id_of(app.settings, shard)
        ids[await patches.transaction_coordinator(app.admin, name)].append(name)
    return ids


async def _states(app: App, coordinators: Mapping[int, list[str]]) -> dict[str, _State]:
    asked = (
        patches.send_request(app.admin, patches.DescribeTransactions(ids, {}), node)
        for node, ids in coordinators.items()
    )
    answers: list[Any] = await asyncio.gather(*asked)
    states = {}
    for found in (each for answer in answers for each in answer.to_object()["transactions"]):
        if found["error"] not in (0, ID_NOT_FOUND):
            raise errors.for_code(found["error"])(found["id"])
        states[found["id"]] = _State(*(found[name] for name in _State._fields))
    return states


def _hangs(transaction: OpenTransaction) -> str:
    topic, number = transaction.partition
    if transaction.producer_id is None:
        return f"this user may not read {topic}; grant it Read"
    return f"a transaction hangs in {topic} partition {number}; start a worker, which ends it or says how to"
