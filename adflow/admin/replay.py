"""Sends the records of the rejects topic back to their source stages, which take each in at most once."""

from base64 import b64decode, b64encode
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson
from aiokafka import TopicPartition, errors

from adflow.admin.app import App, open_app
from adflow.engine.access.forget import FORGOTTEN_DETAIL, value_of
from adflow.engine.channel import replays
from adflow.engine.intake import needs_timestamp
from adflow.engine.job import Source
from adflow.engine.rejects import rejects_topic
from adflow.engine.topology import build_topology
from adflow.errors import UnavailableError
from adflow.formats.rejects import RejectError
from adflow.formats.values import MAX_RECORD_BYTES, split_lines
from adflow.registry import OWN_INPUTS
from adflow.runtime import tasks
from adflow.runtime.decoding import framed_values
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_consumer, new_producer
from adflow.runtime.kafka.topics import partitions_of, topic_name
from adflow.runtime.manifest import find_manifest, no_such_app, require_whole
from adflow.runtime.repartition import encode_record
from adflow.settings import Settings

# The optional fields of a reject that its stage needs too.
_EXTRAS = ("index", "generation", "timestamp_ms", "record_ms")


class _SkipError(Exception):
    """Why a reject cannot be sent again."""


@dataclass
class Replay:
    found: int = 0
    sent: int = 0
    # How many rejects were not sent, by a cause that is worded for a person.
    skipped: Counter[str] = field(default_factory=Counter)
    # By shard: the shuffle offset past the last message.
    ends: dict[int, int] = field(default_factory=dict)
    stages: set[str] = field(default_factory=set)


async def replay_rejects(settings: Settings, jobs: Collection[str], reasons: Collection[str]) -> Replay:
    """Send what the rejects topic holds now. An empty filter keeps all. It is safe to repeat."""
    async with open_app(settings, older_format=True) as app:
        try:
            return await _replay(app, {"input": jobs, "reason": reasons})
        except errors.KafkaError as error:
            raise UnavailableError(f"{tasks.explain(error)}; it is safe to replay again") from None


async def _replay(app: App, only: Mapping[str, Collection[str]]) -> Replay:
    replay, settings = Replay(), app.settings
    if (manifest := await find_manifest(app.admin, settings)) is None:
        raise no_such_app(settings)
    require_whole(settings, manifest)
    topology = build_topology(settings)
    sources = {
        name: stage.source for name, stage in topology.stages.items() if replays(name) in topology.channels
    }
    async with (
        connected(settings, new_producer(settings)) as producer,
        connected(settings, new_consumer(settings, fetch_max_wait_ms=50)) as inputs,
    ):
        shuffle = topic_name(settings, "shuffle")
        async for _, records in app.read(*await app.bounds(rejects_topic(settings))):
            messages = defaultdict(list)
            for reject in (_parse(record.value) for record in records):
                if reject and any(wanted and reject[name] not in wanted for name, wanted in only.items()):
                    continue
                replay.found += 1
                try:
                    item = await _item(app.admin, inputs, sources, reject)
                except _SkipError as skip:
                    replay.skipped[str(skip)] += 1
                    continue
                messages[reject["stage"], reject["partition"] % settings.partitions].append(item)
                replay.sent += 1
                replay.stages.add(reject["stage"])
            for (stage, shard), items in messages.items():
                for key, record in encode_record(replays(stage).record(shard, items)):
                    written = await producer.send_and_wait(shuffle, record, key, partition=shard)
                    replay.ends[shard] = written.offset + 1
    return replay


def _parse(line: bytes | None) -> dict[str, Any]:
    """The reject, or {} if adflow did not write the line. A field of the wrong type would stop a stage."""
    kinds = {"job": str, "stage": str, "topic": str, "offset": int, "reason": str}
    optional = {"partition": int, "value": str}
    try:
        reject = orjson.loads(line or b"")
        whole = all(type(reject[name]) is kind for name, kind in kinds.items())
        whole &= all(isinstance(reject[name], kind | None) for name, kind in optional.items())
        whole &= all(type(reject[name]) is int for name in _EXTRAS if name in reject)
        if reject.get("base64"):
            b64decode(reject["value"], validate=True)
    except (ValueError, TypeError, KeyError):
        return {}
    if not whole or not (reject["partition"] is None or reject["topic"].isprintable()):
        return {}
    return {**reject, "input": reject["stage" if reject["stage"] in OWN_INPUTS else "job"]}


async def _item(
    admin: Any, inputs: Any, sources: Mapping[str, Source | None], reject: dict[str, Any]
) -> list[Any]:
    """The item of a replay message. What the rejects topic lacks is fetched from the input topic."""
    if reject and reject["partition"] is None:
        raise _SkipError("from a file; correct the file, and it loads again")
    if reject.get("stage") not in sources:
        raise _SkipError("not written by adflow")
    if not (source := sources[reject["stage"]]):
        raise _SkipError(f"{reject['stage']}, whose topic is not set")
    if reject["reason"] == "late":
        raise _SkipError("late, for a day that is final for good")
    if reject["value"] is None:
        raise _SkipError(
            "a forgotten user's" if reject.get("detail") == FORGOTTEN_DETAIL else "a record with no value"
        )
    value = value_of(reject)
    extras = {name: reject[name] for name in _EXTRAS if name in reject}
    lacks_timestamp = needs_timestamp(source) and "timestamp_ms" not in reject
    if reject.get("truncated") or lacks_timestamp:
        partition = TopicPartition(reject["topic"], reject["partition"])
        record = await _fetch(admin, inputs, partition, reject["offset"])
        whole = _line_of(framed_values([record])[0] or b"", reject.get("index")) if record else b""
        # The offset may hold another record by now, if the topic was created again.
        if record and whole.startswith(value):
            value, extras["timestamp_ms"] = whole, record.timestamp
        elif reject.get("truncated"):
            raise _SkipError("cut short in the rejects topic, and no longer in the input topic")
    if len(value) > MAX_RECORD_BYTES:
        raise _SkipError(f"over the limit of {MAX_RECORD_BYTES // 1024} KiB for a record")
    item = [*(reject[name] for name in ("topic", "partition", "offset", "reason")), b64encode(value).decode()]
    return [*item, extras] if extras else item


def _line_of(value: bytes, index: int | None) -> bytes:
    try:
        return value if index is None else split_lines(value)[index]
    except (IndexError, RejectError):
        return b""


async def _fetch(admin: Any, inputs: Any, partition: TopicPartition, offset: int) -> Any:
    """The record at the offset, or None if Kafka no longer has it."""
    if partition not in await partitions_of(admin, partition.topic, may_be_hidden=True):
        return None
    inputs.assign([partition])
    start, end = await inputs.beginning_offsets([partition]), await inputs.end_offsets([partition])
    if not start[partition] <= offset < end[partition]:
        return None
    inputs.seek(partition, offset)
    records = await inputs.getmany(timeout_ms=REQUEST_TIMEOUT_S * 1000, max_records=1)
    return next((record for record in records.get(partition, []) if record.offset == offset), None)
