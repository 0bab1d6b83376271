"""Tells whether a partition still holds the log that a position was taken from.

An offset alone cannot tell. A topic may be deleted and created again, and a partition may lose its tail in a
power cut or an unclean election; either may then grow past the position. The topic's id reveals the first
(KIP-516). The leader epoch reveals the second, and the offset at which the two logs part (KIP-320).
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from io import BytesIO
from typing import Any, NamedTuple

from aiokafka import TopicPartition, errors
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
    TaggedFields,
)

from adflow.runtime.kafka import patches


class LogIdentity(NamedTuple):
    # These defaults stand for unknown, as in a position that an earlier release stored.
    topic_id: str = ""
    leader_epoch: int = -1


class LogComparison(NamedTuple):
    current: LogIdentity
    is_new_topic: bool = False
    # Below this offset the log is the one that was known. None if the broker cannot tell.
    shared_end: int | None = None

    def holds(self, position: int) -> bool:
        """Whether the log still has the records that were read before this position."""
        return not self.is_new_topic and (self.shared_end is None or position <= self.shared_end)


async def compare_logs(
    admin: Any, known: Mapping[TopicPartition, LogIdentity]
) -> dict[TopicPartition, LogComparison]:
    """Compare each partition with its known log. One that is missing or has no leader now is left out."""
    if not known:
        return {}
    topics: list[Any] = [(_NO_ID, topic, {}) for topic in {partition.topic for partition in known}]
    try:
        metadata = await patches.send_request(admin, _Metadata(topics, False, False, False, {}))
    except NotImplementedError:  # The broker is too old to have topic ids.
        return dict.fromkeys(known, LogComparison(LogIdentity()))
    found = {}
    by_leader: defaultdict[int, dict[TopicPartition, LogIdentity]] = defaultdict(dict)
    for _, topic, topic_id, _, partitions, *_ in metadata.topics:
        for _, number, leader, epoch, *_ in partitions:
            partition, current = TopicPartition(topic, number), LogIdentity(topic_id, epoch)
            if partition not in known or leader < 0:
                continue
            if known[partition].topic_id not in ("", topic_id):
                found[partition] = LogComparison(current, is_new_topic=True, shared_end=0)
            else:
                by_leader[leader][partition] = current
    for answer in await asyncio.gather(*(_ask_leader(admin, *each, known) for each in by_leader.items())):
        found |= answer
    return found


async def _ask_leader(
    admin: Any,
    leader: int,
    current: Mapping[TopicPartition, LogIdentity],
    known: Mapping[TopicPartition, LogIdentity],
) -> dict[TopicPartition, LogComparison]:
    """Ask where each known epoch ends. The leader refuses if our idea of its current epoch is out of date."""
    questions = defaultdict(list)
    for partition, (_, epoch) in current.items():
        asked = known[partition].leader_epoch if known[partition].topic_id else epoch
        questions[partition.topic].append((partition.partition, epoch, asked))
    try:
        response = await patches.send_request(admin, _EpochEnds(_CONSUMER, list(questions.items())), leader)
    except errors.KafkaError as error:
        if error.retriable:
            return {}
        raise
    found = {}
    for topic, partitions in response.topics:
        for code, number, _, end in partitions:
            if code in _LEADER_IS_CHANGING:
                continue
            partition = TopicPartition(topic, number)
            topic_id, epoch = current[partition]
            # Storing an earlier epoch would make the records of the later one look lost.
            identity = LogIdentity(topic_id, max(epoch, known[partition].leader_epoch))
            found[partition] = LogComparison(identity, shared_end=end if end >= 0 and not code else None)
    return found


class _Uuid:
    """The wire type of a topic's id, as hexadecimal text."""

    encode = staticmethod(bytes.fromhex)

    @staticmethod
    def decode(data: BytesIO) -> str:
        return data.read(16).hex()


_NO_ID = "00" * 16
_CONSUMER = -1
# Unknown topic or partition, no leader, not the leader, storage error, fenced epoch and unknown epoch.
_LEADER_IS_CHANGING = {3, 5, 6, 56, 74, 75}
_TEXT, _NODES, _TAGS = CompactString("utf-8"), CompactArray(Int32), ("tags", TaggedFields)
_PARTITIONS = CompactArray(
    *(("error", Int16), ("number", Int32), ("leader", Int32), ("epoch", Int32)),
    *(("replicas", _NODES), ("in_sync", _NODES), ("offline", _NODES), _TAGS),
)
_TOPICS = CompactArray(
    *(("error", Int16), ("name", _TEXT), ("id", _Uuid), ("internal", Boolean)),
    *(("partitions", _PARTITIONS), ("rights", Int32), _TAGS),
)
_Metadata = patches.request_class(
    3,
    10,
    Schema(
        ("topics", CompactArray(("id", _Uuid), ("name", _TEXT), _TAGS)),
        *(("create", Boolean), ("cluster_rights", Boolean), ("rights", Boolean), _TAGS),
    ),
    Schema(
        ("throttle_ms", Int32),
        ("brokers", CompactArray(("id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), _TAGS)),
        *(("cluster", _TEXT), ("controller", Int32), ("topics", _TOPICS), ("cluster_rights", Int32), _TAGS),
    ),
    flexible=True,
)
_ASKED = Array(("number", Int32), ("current_epoch", Int32), ("epoch", Int32))
_ENDS = Array(("error", Int16), ("number", Int32), ("epoch", Int32), ("end", Int64))
# Kafka calls this request OffsetForLeaderEpoch.
_EpochEnds = patches.request_class(
    23,
    3,
    Schema(("replica", Int32), ("topics", Array(("name", String("utf-8")), ("partitions", _ASKED)))),
    Schema(("throttle_ms", Int32), ("topics", Array(("name", String("utf-8")), ("partitions", _ENDS)))),
)
