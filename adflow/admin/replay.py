"""Sends the records of the rejects topic back to their source stages, which take each in at most once."""

from base64 import b64decode, b64encode
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import orjson
from aiokafka import TopicPartition, errors

from adflow.engine.channel import replays
from adflow.engine.rejects import rejects_topic
from adflow.errors import UnavailableError, UserError
from adflow.formats.record import MAX_RECORD_BYTES
from adflow.runtime import failures
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_admin, new_consumer, new_producer
from adflow.runtime.kafka.reader import reading, wait_for_records
from adflow.runtime.kafka.topics import describe, topic_name
from adflow.runtime.repartition import encode_record
from adflow.settings import Settings

_BATCH_RECORDS = 2000
_MAX_SILENT_WAITS = 4


class _SkipError(Exception):
    """Why a reject cannot be sent again."""


@dataclass
class Replay:
    found: int = 0
    sent: int = 0
    # By cause, in words for a person.
    skipped: Counter[str] = field(default_factory=Counter)
    # By shard: the shuffle offset past the last message.
    ends: dict[int, int] = field(default_factory=dict)


async def replay_rejects(settings: Settings, job: str | None, reason: str | None) -> Replay:
    """Send what the rejects topic holds now. It is safe to repeat."""
    try:
        return await _replay(settings, {"job": job, "reason": reason})
    except errors.KafkaError as error:
        raise UnavailableError(f"{failures.explain(error)}; it is safe to replay again") from None


async def _replay(settings: Settings, only: dict[str, str | None]) -> Replay:
    shuffle, replay = topic_name(settings, "shuffle"), Replay()
    async with (
        connected(settings, new_admin(settings)) as admin,
        connected(settings, new_producer(settings)) as producer,
        connected(settings, new_consumer(settings, fetch_max_wait_ms=50)) as inputs,
    ):
        partitions, shards = [await _partitions(admin, t) for t in (rejects_topic(settings), shuffle)]
        async for lines in _read_rejects(settings, partitions):
            letters = defaultdict(list)
            for reject in map(_parse, lines):
                if reject and any(wanted not in (None, reject[name]) for name, wanted in only.items()):
                    continue
                replay.found += 1
                try:
                    value = b64encode(await _whole_value(admin, inputs, reject)).decode()
                except _SkipError as skip:
                    replay.skipped[str(skip)] += 1
                    continue
                item = [*(reject[name] for name in ("topic", "partition", "offset", "reason")), value]
                letters[reject["stage"], reject["partition"] % shards].append(item)
                replay.sent += 1
            for (stage, shard), items in letters.items():
                for key, record in encode_record(replays(stage).record(shard, items)):
                    written = await producer.send_and_wait(shuffle, record, key, partition=shard)
                    replay.ends[shard] = written.offset + 1
    return replay


async def _partitions(admin: Any, topic: str) -> int:
    count = (await describe(admin, [topic]))[topic]
    if isinstance(count, str):
        raise UserError(f"the topic {topic} is {count}; check ADFLOW_APP_ID and the Kafka settings")
    return count


async def _read_rejects(settings: Settings, count: int) -> AsyncIterator[list[bytes | None]]:
    partitions = [TopicPartition(rejects_topic(settings), number) for number in range(count)]
    async with reading(settings) as reader:
        ends = await reader.offsets(partitions, "end")
        reader.assign(await reader.offsets(partitions, "start"))
        silent = 0
        while any(reader.positions[partition] < end for partition, end in ends.items()):
            taken = await reader.take(_BATCH_RECORDS)
            yield [
                record.value for p, records in taken.items() for record in records if record.offset < ends[p]
            ]
            silent = 0 if taken else silent + 1
            if silent > _MAX_SILENT_WAITS * REQUEST_TIMEOUT_S:
                raise errors.RequestTimedOutError
            if not taken:
                await wait_for_records([reader], 1)


def _parse(line: bytes | None) -> dict[str, Any]:
    """Empty unless the line is one of ours. Its fields go into a stage, which must never meet a bad one."""
    kinds = {"job": str, "stage": str, "topic": str, "offset": int, "reason": str}
    optional = {"partition": int, "value": str}
    try:
        reject = orjson.loads(line or b"")
        whole = all(type(reject[name]) is kind for name, kind in kinds.items())
        whole &= all(isinstance(reject[name], kind | None) for name, kind in optional.items())
        if reject.get("base64"):
            b64decode(reject["value"], validate=True)
    except (ValueError, TypeError, KeyError):
        return {}
    return reject if whole and (reject["partition"] is None or reject["topic"].isprintable()) else {}


async def _whole_value(admin: Any, inputs: Any, reject: dict[str, Any]) -> bytes:
    if not reject:
        raise _SkipError("not written by adflow")
    if reject["partition"] is None:
        raise _SkipError("from a file; mend the file, and it loads again")
    if reject["reason"] == "late":
        raise _SkipError("late, for a day that is final for good")
    if reject["value"] is None:
        raise _SkipError("a record with no value")
    if not reject.get("truncated"):
        return b64decode(reject["value"]) if reject.get("base64") else str(reject["value"]).encode()
    value = await _fetch(
        admin, inputs, TopicPartition(reject["topic"], reject["partition"]), reject["offset"]
    )
    if value is None:
        raise _SkipError("cut short in the rejects topic, and no longer in the input topic")
    if len(value) > MAX_RECORD_BYTES:
        raise _SkipError(f"over the limit of {MAX_RECORD_BYTES // 1024} KiB for a record")
    return value


async def _fetch(admin: Any, inputs: Any, partition: TopicPartition, offset: int) -> bytes | None:
    count = (await describe(admin, [partition.topic]))[partition.topic]
    if isinstance(count, str) or partition.partition >= count:
        return None
    inputs.assign([partition])
    start, end = await inputs.beginning_offsets([partition]), await inputs.end_offsets([partition])
    if not start[partition] <= offset < end[partition]:
        return None
    inputs.seek(partition, offset)
    records = await inputs.getmany(timeout_ms=REQUEST_TIMEOUT_S * 1000, max_records=1)
    return next((record.value for record in records.get(partition, []) if record.offset == offset), None)
