"""Copies the rejects topic into a backup, and takes the topic back to that moment.

The input that came later is read again, and may be usable by then. Replaying its old reject would count it
twice. Kafka cannot delete the end of a topic, so the earlier rejects are appended anew, and the rest go.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

import orjson
from aiokafka.admin import RecordsToDelete

from adflow.admin.app import App
from adflow.admin.moving.inputs import by_partition
from adflow.admin.moving.snapshot import REJECTS, Page, Snapshot
from adflow.engine.access.forgotten_rejects import blanked
from adflow.engine.intake import INPUT_LOGS
from adflow.engine.rejects import rejects_topic
from adflow.engine.state.table import join_key
from adflow.engine.topology import POSITIONS
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_producer
from adflow.runtime.positions import InputLog

RejectTest = Callable[[bytes], bool]


def counted_by(snapshot: Snapshot) -> RejectTest:
    """A test of whether the snapshot has counted a reject. Make it before the positions are changed."""
    positions, logs = by_partition(snapshot, POSITIONS), by_partition(snapshot, INPUT_LOGS)

    def is_counted(line: bytes) -> bool:
        try:
            reject = orjson.loads(line)
            key, partition = join_key(reject["stage"], reject["topic"]), reject["partition"]
            if partition is None:
                return bool(reject["time_ms"] <= snapshot.time_ms)
            position = (InputLog(**logs[key].get(partition, {})).generation, positions[key].get(partition, 0))
            return (reject.get("generation", 0), reject["offset"]) < position
        except (ValueError, TypeError, KeyError):
            return True  # Anyone can write to a topic, and a replay skips such a line.

    return is_counted


async def capture_rejects(app: App, snapshot: Snapshot) -> None:
    """Add the rejects that the snapshot has counted."""
    is_counted = counted_by(snapshot)
    partitions = await app.partitions(rejects_topic(app.settings))
    async for _, records in app.read(await app.starts(partitions), await app.ends(partitions)):
        kept = [record for record in records if record.value and is_counted(record.value)]
        times = [b"%d" % record.timestamp for record in kept]
        snapshot.add(Page(REJECTS, times, [record.value for record in kept], is_messages=True))


async def restore_rejects(app: App, snapshot: Snapshot) -> None:
    """Append the snapshot's rejects that the topic lacks. One that `forget` has blanked is not lacking."""
    topic = rejects_topic(app.settings)
    there = {_identity(record.value or b"") async for record in app.read_topic(topic)}
    async with connected(app.settings, new_producer(app.settings)) as producer:
        for page in snapshot.rejects():
            sent = []
            async with asyncio.timeout(4 * REQUEST_TIMEOUT_S):
                for time_ms, line in zip(page.keys, page.values, strict=True):
                    if (identity := _identity(line)) not in there:
                        there.add(identity)
                        sent.append(await producer.send(topic, line, None, 0, int(time_ms)))
                await asyncio.gather(*sent)


def _identity(line: bytes) -> bytes:
    with suppress(ValueError, AttributeError):  # Anyone can write to a topic.
        line = orjson.dumps(blanked(orjson.loads(line)), option=orjson.OPT_SORT_KEYS)
    return sha256(line).digest()


async def keep_rejects(app: App, keeps: RejectTest) -> None:
    """No worker may run. If it is cut short, a second call finishes the work."""
    partitions = await app.partitions(rejects_topic(app.settings))
    starts, ends = await app.starts(partitions), await app.ends(partitions)
    stale = set()
    async for partition, records in app.read(starts, ends):
        if not all(keeps(record.value) for record in records):
            stale.add(partition)
    if not stale:
        return
    ends, copied = {partition: ends[partition] for partition in stale}, set()
    async with connected(app.settings, new_producer(app.settings)) as producer:
        async for (topic, number), records in app.read({p: starts[p] for p in stale}, ends):
            sent = []
            async with asyncio.timeout(4 * REQUEST_TIMEOUT_S):
                for record in records:
                    digest = sha256(record.value or b"").digest()
                    if record.value and keeps(record.value) and digest not in copied:
                        copied.add(digest)
                        # With its own timestamp, a reject is kept no longer than it would have been.
                        sent.append(
                            await producer.send(topic, record.value, record.key, number, record.timestamp)
                        )
                await asyncio.gather(*sent)
    await app.admin.delete_records({partition: RecordsToDelete(end) for partition, end in ends.items()})
