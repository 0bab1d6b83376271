"""Where a source goes on reading a partition, given what it has stored and what Kafka has now."""

import logging
import time
from dataclasses import asdict, dataclass, field

from aiokafka import TopicPartition

from adflow.engine.intake import INPUT_LOGS
from adflow.engine.rejects import add_to_intake
from adflow.engine.state.shard import Shard
from adflow.engine.state.table import Table, join_key
from adflow.engine.topology import FIRST_OFFSETS, POSITIONS
from adflow.runtime.kafka.log_identity import LogComparison, LogIdentity

log = logging.getLogger(__name__)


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
