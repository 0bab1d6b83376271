"""What a backup needs of the input topics and of the rejects topic.

Its positions hold in the very topic that they were taken from, which its id tells. They also hold in a copy
of it that has the same records at the same offsets. Any other topic may hold the counted records at other
offsets, as a mirror does. So unless it is empty, the operator must say where reading starts.

A backup copies the rejects topic, and a restore takes that topic back to the backup's moment. The input that
came later is read again, and may be usable by then. Replaying its old reject would count it twice. Kafka
cannot delete the end of a topic, so the earlier rejects are appended anew, and the rest go.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from hashlib import sha256
from typing import Any

import orjson
from aiokafka import TopicPartition, errors
from aiokafka.admin import RecordsToDelete

from adflow.admin.app import App, Offsets
from adflow.admin.moving.snapshot import REJECTS, Page, Snapshot
from adflow.engine.access.forget import blanked
from adflow.engine.intake import INPUT_LOGS
from adflow.engine.rejects import rejects_topic
from adflow.engine.state.table import Table, join_key, split_key
from adflow.engine.topology import FIRST_OFFSETS, POSITIONS, Topology
from adflow.errors import UnavailableError, UserError
from adflow.runtime.inputs import first_offsets
from adflow.runtime.kafka.clients import connected, new_producer, send_again
from adflow.runtime.kafka.reader import read_range, reading
from adflow.runtime.kafka.topics import partitions_of
from adflow.runtime.positions import InputLog, LogIdentity, compare_logs

_SAMPLE_OFFSETS = 100

RejectTest = Callable[[bytes], bool]


async def describe_inputs(app: App, snapshot: Snapshot) -> dict[str, Any]:
    """By key of `positions`: the topic's id, and for each partition a digest of the last records read."""
    inputs = {}
    logs = by_partition(snapshot, INPUT_LOGS)
    for key, positions in by_partition(snapshot, POSITIONS).items():
        partitions = await _existing_partitions(app, split_key(key)[1])
        current_id = await _topic_id(app, partitions)
        # Release 1 stored no id.
        stored_ids = (InputLog(**entry).identity(positions.get(p)).topic_id for p, entry in logs[key].items())
        topic_id = next(filter(None, stored_ids), current_id)
        ends = {p: positions[p.partition] for p in partitions if positions.get(p.partition)}
        starts = {p: max(first, ends[p] - _SAMPLE_OFFSETS) for p, first in (await app.starts(ends)).items()}
        digests = await _digests(app, starts, ends) if topic_id == current_id else {}
        samples = [[p.partition, starts[p], ends[p], digest] for p, digest in digests.items()]
        inputs[key] = {"topic_id": topic_id, "samples": samples}
    return inputs


async def compare_inputs(app: App, topology: Topology, inputs: Mapping[str, Any]) -> dict[str, str]:
    """For the key of each source that runs or has run: "same", "copy" or "other"."""
    verdicts = {}
    for name, stage in topology.stages.items():
        if not stage.source:
            # An input that is off may be switched on again, and then goes on from its positions.
            for key in inputs:
                reader, topic = split_key(key)
                if reader == name and " " not in topic:
                    verdicts[key] = await _compare(app, topic, **inputs[key])
        elif (key := join_key(name, stage.source.topic)) in inputs:
            verdicts[key] = await _compare(app, stage.source.topic, **inputs[key])
        elif topology.job_of[name] in app.settings.jobs:
            verdicts[key] = "other"
    return verdicts


async def require_no_recount(
    app: App, topology: Topology, snapshot: Snapshot, verdicts: Mapping[str, str]
) -> None:
    """Raises UserError if a topic may hold records that the snapshot has counted, at unknown offsets."""
    read = {split_key(key)[0] for key, row in by_partition(snapshot, POSITIONS).items() if any(row.values())}
    for key, verdict in verdicts.items():
        stage, topic = split_key(key)
        source = topology.stages[stage].source
        # A record with no time, such as a profile, only replaces itself when it is read again.
        if verdict == "other" and stage in read and (not source or source.time_field):
            starts, ends = await app.bounds(topic)
            if starts != ends:
                raise UserError(
                    f"the topic {topic} is not the one that the backup has read, nor a copy with the same "
                    "offsets, so its records could count twice. Say where to start with --start-from: for a "
                    "mirror, the time of the first record that the backup lacks, and `earliest` for a topic "
                    "that holds only new records"
                )


async def start_at(app: App, snapshot: Snapshot, verdicts: Mapping[str, str], start: str) -> None:
    """Store the positions in the other topics, so that no worker's own setting decides them."""
    count = len(snapshot.shards)
    async with reading(app.settings) as reader:
        for key in (key for key, verdict in verdicts.items() if verdict == "other"):
            offsets = await first_offsets(
                reader, await app.partitions(split_key(key)[1]), start, app.settings.zone
            )
            for shard in range(count) if offsets else ():
                row = {
                    str(p.partition): offset for p, offset in offsets.items() if p.partition % count == shard
                }
                snapshot.put(POSITIONS, shard, key, row)
                snapshot.put(FIRST_OFFSETS, shard, key, row)


def follow_verdicts(snapshot: Snapshot, verdicts: Mapping[str, str]) -> None:
    for key, verdict in verdicts.items():
        for shard in snapshot.shards if verdict != "same" else ():
            if logs := shard.rows(INPUT_LOGS).get(key):
                cleared = {p: _without_identity(InputLog(**entry), verdict) for p, entry in logs.items()}
                snapshot.put(INPUT_LOGS, shard.index, key, cleared)
            if verdict == "other" and (positions := shard.rows(POSITIONS).get(key)) is not None:
                # Under this name, the row tells `verify` that some counted records came from elsewhere.
                snapshot.put(POSITIONS, shard.index, f"{key} (before a restore)", positions)
                snapshot.put(POSITIONS, shard.index, key, None)
                snapshot.put(FIRST_OFFSETS, shard.index, key, None)


def _without_identity(log: InputLog, verdict: str) -> dict[str, Any]:
    if verdict == "other":
        # The rewind keeps a reject of this topic apart from a replayed one that had its offset.
        return asdict(InputLog(rewinds=[*log.rewinds, 0]))
    log.topic_id, log.leader_epoch = LogIdentity()
    return asdict(log)


async def _compare(app: App, topic: str, topic_id: str, samples: list[list[Any]]) -> str:
    partitions = await app.partitions(topic)
    if topic_id and topic_id == await _topic_id(app, partitions):
        return "same"
    if not samples or any(number >= len(partitions) for number, *_ in samples):
        return "other"
    starts = {partitions[number]: start for number, start, _, _ in samples}
    ends = {partitions[number]: end for number, _, end, _ in samples}
    expected = {partitions[number]: digest for number, _, _, digest in samples}
    return "copy" if await _digests(app, starts, ends) == expected else "other"


async def _digests(app: App, starts: Offsets, ends: Offsets) -> dict[TopicPartition, str]:
    """Of each range's offsets and values. One that has no record, or is not there whole, is left out."""
    digests: defaultdict[TopicPartition, Any] = defaultdict(sha256)
    async with reading(app.settings, fetch_mb=2) as reader:
        firsts, lasts = await reader.offsets(starts, "start"), await reader.offsets(starts, "end")
        there = {p: start for p, start in starts.items() if firsts[p] <= start and ends[p] <= lasts[p]}
        try:
            async for partition, records in read_range(reader, there, ends):
                for record in records:
                    digests[partition].update(b"%d %b\n" % (record.offset, record.value or b""))
        except errors.OffsetOutOfRangeError:
            return {}
    return {partition: digest.hexdigest() for partition, digest in digests.items()}


async def _existing_partitions(app: App, topic: str) -> list[TopicPartition]:
    """A topic that the app once read may be gone, or closed to this user."""
    return [] if " " in topic else await partitions_of(app.admin, topic, may_be_hidden=True)


async def _topic_id(app: App, partitions: list[TopicPartition]) -> str:
    """Empty if the topic is missing, or if the broker is too old to have ids."""
    logs = await compare_logs(app.admin, dict.fromkeys(partitions, LogIdentity()))
    if partitions and not logs:
        raise UnavailableError(f"the topic {partitions[0].topic} has no leader; try again shortly")
    return next((log.current.topic_id for log in logs.values()), "")


def by_partition(snapshot: Snapshot, table: Table) -> defaultdict[str, dict[int, Any]]:
    found: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for key, row in (row for shard in snapshot.shards for row in shard.rows(table).scan()):
        found[key] |= {int(number): entry for number, entry in row.items()}
    return found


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
    async for _, records in app.read(*await app.bounds(rejects_topic(app.settings))):
        kept = [record for record in records if record.value and is_counted(record.value)]
        times = [b"%d" % record.timestamp for record in kept]
        snapshot.add(Page(REJECTS, times, [record.value for record in kept], is_messages=True))


async def restore_rejects(app: App, snapshot: Snapshot) -> None:
    """Append the snapshot's rejects that the topic lacks. One that `forget` has blanked is not lacking."""
    topic = rejects_topic(app.settings)
    there = {_identity(record.value or b"") async for record in app.read_topic(topic)}
    async with connected(app.settings, new_producer(app.settings)) as producer:
        for page in snapshot.rejects():
            lacking = []
            for time_ms, line in zip(page.keys, page.values, strict=True):
                if (identity := _identity(line)) not in there:
                    there.add(identity)
                    lacking.append((line, None, int(time_ms)))
            await send_again(producer, TopicPartition(topic, 0), lacking)


def _identity(line: bytes) -> bytes:
    with suppress(ValueError, AttributeError):  # Anyone can write to a topic.
        line = orjson.dumps(blanked(orjson.loads(line)), option=orjson.OPT_SORT_KEYS)
    return sha256(line).digest()


async def keep_rejects(app: App, keeps: RejectTest) -> None:
    """No worker may run. If it is cut short, a second call finishes the work."""
    starts, ends = await app.bounds(rejects_topic(app.settings))
    stale = set()
    async for partition, records in app.read(starts, ends):
        if not all(keeps(record.value) for record in records):
            stale.add(partition)
    if not stale:
        return
    ends, copied = {partition: ends[partition] for partition in stale}, set()
    async with connected(app.settings, new_producer(app.settings)) as producer:
        async for partition, records in app.read({p: starts[p] for p in stale}, ends):
            kept = []
            for record in records:
                digest = sha256(record.value or b"").digest()
                if record.value and keeps(record.value) and digest not in copied:
                    copied.add(digest)
                    kept.append((record.value, record.key, record.timestamp))
            await send_again(producer, partition, kept)
    await app.admin.delete_records({partition: RecordsToDelete(end) for partition, end in ends.items()})
