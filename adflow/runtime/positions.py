"""Where a source goes on reading a partition, given what it has stored and what Kafka has now.

An offset alone cannot tell. A topic may be deleted and created again, and a partition may lose its tail in a
power cut or an unclean election; either may then grow past the position. The topic's id reveals the first
(KIP-516). The leader epoch reveals the second, and the offset at which the two logs part (KIP-320).
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from aiokafka import TopicPartition, errors

from adflow.engine.intake import INPUT_LOGS
from adflow.engine.rejects import add_to_intake
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Table, join_key
from adflow.engine.topology import FIRST_OFFSETS, POSITIONS
from adflow.runtime.kafka import patches

log = logging.getLogger(__name__)

_CONSUMER = -1
# Unknown topic or partition, no leader, not the leader, storage error, fenced epoch and unknown epoch.
_LEADER_IS_CHANGING = {3, 5, 6, 56, 74, 75}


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
    topics: list[Any] = [(patches.NO_ID, topic, {}) for topic in {partition.topic for partition in known}]
    try:
        metadata = await patches.send_request(admin, patches.MetadataWithIds(topics, False, False, False, {}))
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
        request = patches.EpochEnds(_CONSUMER, list(questions.items()))
        response = await patches.send_request(admin, request, leader)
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


@dataclass
class InputLog:
    """One partition's entry in the table `input_logs`. The names of the fields are stored."""

    topic_id: str = ""
    leader_epoch: int = -1
    # The position that the id and epoch belong to.
    offset: int | None = None
    # The offsets that reading has gone back to, because Kafka had replaced the log from there on.
    rewinds: list[int] = field(default_factory=list)
    # How many offsets were read and then lost from the tail.
    truncated: int = 0
    # What caused the last rewind, in words for a person, and when.
    notice: str = ""
    notice_ms: int = 0

    def identity(self, position: int | None) -> LogIdentity:
        """Unknown if the position has moved without this entry, as it does on a worker of release 1."""
        return LogIdentity(self.topic_id, self.leader_epoch) if position == self.offset else LogIdentity()

    @property
    def generation(self) -> int:
        """Tells apart the records that have had the same offset."""
        return len(self.rewinds)

    def still_has(self, offset: int, generation: int) -> bool:
        """Whether the record that this generation read at the offset has not been replaced since."""
        return all(offset < rewind for rewind in self.rewinds[generation:])


class StoredPosition:
    """One source's position in one partition. Changes commit with the round."""

    def __init__(self, shard: Shard, stage: str, partition: TopicPartition) -> None:
        self.shard = shard
        self._stage = stage
        self._key, self._number = join_key(stage, partition.topic), str(partition.partition)
        self._name = f"{partition.topic} partition {partition.partition}"
        self.offset: int | None = shard.rows(POSITIONS).get(self._key, {}).get(self._number)
        self.log = InputLog(**shard.rows(INPUT_LOGS).get(self._key, {}).get(self._number, {}))

    @property
    def identity(self) -> LogIdentity:
        return self.log.identity(self.offset)

    def move_to(self, offset: int) -> None:
        self.offset = self.log.offset = offset
        self._put(INPUT_LOGS, asdict(self.log))
        self._put(POSITIONS, offset)

    def begin_at(self, offset: int) -> None:
        """Set where a new app starts."""
        self.move_to(offset)
        self._put(FIRST_OFFSETS, offset)

    def resume(self, comparison: LogComparison, start: int, end: int) -> int:
        """The offset to go on from, so that no record is read twice and none that Kafka has is skipped."""
        # A partition that was added to the topic later is read whole.
        offset = start if self.offset is None else self.offset
        shared_end = end if comparison.shared_end is None else comparison.shared_end
        first = self.shard.rows(FIRST_OFFSETS).get(self._key, {}).get(self._number, 0)
        if comparison.is_new_topic:
            # A negative first offset tells `verify` how many of the counted records Kafka no longer has.
            self._put(FIRST_OFFSETS, first - offset)
            offset = self._rewind(
                0,
                f"{self._name} was deleted and created again, and is read from its start. "
                f"The old one was read up to offset {offset}; any later records are lost.",
            )
        elif self.offset is not None and offset > shared_end:
            truncated = offset - max(first, shared_end)
            self.log.truncated += truncated
            add_to_intake(self.shard, self._stage, truncated=truncated)
            self._put(FIRST_OFFSETS, min(first, shared_end))
            caveat = " If the topic was created again instead, its earlier records are skipped."
            offset = self._rewind(
                shared_end,
                f"Kafka lost the tail of {self._name}, from offset {shared_end} on. The {truncated:,} "
                "offset(s) already read there stay counted, once; any later records are lost."
                + ("" if self.identity.topic_id else caveat),
            )
        if offset < start:
            log.warning(
                "%d records of %s were deleted by Kafka before they were read", start - offset, self._name
            )
            add_to_intake(self.shard, self._stage, lost=start - offset)
            offset = start
        self.log.topic_id, self.log.leader_epoch = comparison.current
        self.move_to(offset)
        return offset

    def _rewind(self, offset: int, notice: str) -> int:
        self.log.rewinds.append(offset)
        self.log.notice, self.log.notice_ms = notice, int(time.time() * 1000)
        return offset

    def _put(self, table: Table, value: object) -> None:
        rows = self.shard.rows(table)
        row = rows.get(self._key, {})
        if row.get(self._number) != value:
            rows.put(self._key, row | {self._number: value})
