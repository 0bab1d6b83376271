"""The loop of rounds: take what Kafka has, hand each batch to its agent, commit.

A topic that is missing or forbidden pauses only its own job.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.engine.batch import Batch
from adflow.engine.state.shard import Shard
from adflow.engine.topology import Round, Topology
from adflow.errors import UnavailableError, UserError
from adflow.runtime.commit import Committer
from adflow.runtime.context import TaskContext, WorkerStatus
from adflow.runtime.inputs import ROUND_BYTES, ROUND_RECORDS, Inputs
from adflow.runtime.kafka.reader import Reader, wait_for_records
from adflow.runtime.kafka.topics import (
    BatchLimits,
    RecordTooLargeError,
    describe,
    describe_one,
    ensure_topic,
    topic_configs,
)
from adflow.runtime.repartition import RepartitionConsumer
from adflow.runtime.tasks import uninterrupted

log = logging.getLogger(__name__)

_RETRY_REFUSED_S = 30

# This is well within the 10 s that the group waits for a worker in a rebalance.
_TARGET_S = 4
# The time of a small round may not depend on its size at all, as when Kafka is far away. So only a failure
# makes a round smaller than this, and it grows back to this size while it takes less than `_SMALL_ROUND_S`.
_SMALL_RECORDS = 1000
_SMALL_ROUND_S = 10

# A round costs some milliseconds however small it is, so under light load they start this far apart.
_PACE_S = 0.075
_IDLE_WAIT_S = 1
_CHECK_TOPICS_S = 10
_BACKLOG_RECORDS = 20_000
# Another worker's backlog comes in bursts, so one counts as over only after so long without such a round.
_BACKLOG_S = 0.4


class Availability:
    def __init__(self, topology: Topology, status: WorkerStatus) -> None:
        self._settings = topology.settings
        self._status = status
        jobs = topology.running
        self._inputs = {job.name: {s.name: s.source.topic for s in job.stages if s.source} for job in jobs}
        self._topics = {job.name: {*self._inputs[job.name].values(), *job.outputs} for job in jobs}
        self._configs = {topic: config for job in jobs for topic, config in job.topic_configs.items()}
        # By topic: why Kafka refused it, and when to try it again.
        self._refused: dict[str, tuple[str, float]] = {}
        self._paused: dict[str, str] = {}
        # A topic of records with no time holds the latest row of each key, and may well be compacted.
        self._event_topics = {source.topic for source in topology.sources if source.time_field}
        self._told: dict[str, tuple[str, float]] = {}
        # After a restore under another name: by output topic, the app that was writing there.
        self.borrowed: dict[str, str] = {}

    def refuse(self, topic: str, cause: str | None = None) -> None:
        """Pause the jobs that use a topic for half a minute. The default cause is a missing ACL."""
        cause = cause or f"Kafka does not let this user read or write the topic {topic}; grant it the ACL"
        self._refused[topic] = (cause, time.monotonic() + _RETRY_REFUSED_S)

    def covers(self, topic: str) -> bool:
        return any(topic in topics for topics in self._topics.values())

    async def check(self, admin: Any) -> dict[str, int]:
        """The source stages that can read, each with the partition count of its topic."""
        known = await describe(admin, set().union(*self._topics.values())) if self._topics else {}
        readable: dict[str, int] = {}
        paused = {}
        for job, topics in self._topics.items():
            try:
                counts = {topic: await self._count(admin, topic, known[topic]) for topic in sorted(topics)}
                readable |= {stage: counts[topic] for stage, topic in self._inputs[job].items()}
            except UnavailableError:
                raise
            except UserError as error:
                paused[job] = str(error)
                self._tell(job, paused[job])
        # A job that waits for a schema has its own entry, which stays.
        others = {job: cause for job, cause in self._status.paused.items() if cause != self._paused.get(job)}
        self._status.paused, self._paused = others | paused, paused
        await self._warn_of_compaction(admin, {t for t in self._event_topics if isinstance(known[t], int)})
        return readable

    async def _count(self, admin: Any, topic: str, known: int | str) -> int:
        cause, retry_at = self._refused.get(topic, ("", 0.0))
        if time.monotonic() < retry_at:
            raise UserError(cause)
        other = self.borrowed.get(topic)
        if other and await describe_one(admin, f"{other}-changelog") != "missing":
            raise UserError(
                f"the topic {topic} is written by the app {other}, of which this one is a copy; "
                "give this app another, or reset that one"
            )
        if isinstance(known, int):
            return known
        return await ensure_topic(admin, self._settings, topic, config=self._configs.get(topic))

    async def _warn_of_compaction(self, admin: Any, topics: set[str]) -> None:
        """Says nothing of a topic whose configuration this user may not see."""
        for topic, config in (await topic_configs(admin, topics)).items():
            warning = (
                f"The topic {topic} is compacted, so Kafka may drop all but the newest record of each "
                "key before adflow reads them; set its cleanup.policy to delete."
            )
            is_compacted = "compact" in config.get("cleanup.policy", "")
            self._status.warn(f"{topic}: compacted", warning if is_compacted else None)

    def _tell(self, job: str, cause: str) -> None:
        told, told_at = self._told.get(job, ("", 0.0))
        if told != cause or time.monotonic() - told_at > 600:
            self._told[job] = (cause, time.monotonic())
            log.warning("The %s job is paused and waits: %s", job, cause)


class RoundSize:
    """A worker keeps one for its lifetime, so a round that failed is retried smaller after a restart."""

    def __init__(self) -> None:
        self.records = ROUND_RECORDS

    @property
    def share(self) -> float:
        """The factor for every other limit of a round, such as its bytes and its pages of long work."""
        return self.records / ROUND_RECORDS

    def committed(self, records: int, seconds: float, more_waiting: bool) -> None:
        quick_s = _SMALL_ROUND_S if self.records < _SMALL_RECORDS else _TARGET_S / 2
        if seconds < quick_s:
            # A quick round that had little to do says nothing about a large one.
            if more_waiting:
                self.records = min(ROUND_RECORDS, self.records * 2)
        elif seconds > _TARGET_S:
            self._shrink(records, _TARGET_S / seconds, min(self.records, _SMALL_RECORDS))

    def failed(self, records: int, seconds: float) -> None:
        """The round timed out, was cancelled by a rebalance, or raised."""
        if seconds > _TARGET_S / 2:
            self._shrink(records, min(0.5, _TARGET_S / seconds), 1)
            log.info("A round failed after %.0f s; the next takes at most %d records", seconds, self.records)

    def _shrink(self, records: int, factor: float, least: int) -> None:
        # A round with few records was slow for another reason: its pages of long work, or Kafka.
        base = min(self.records, max(records, _SMALL_RECORDS * 10))
        self.records = max(least, int(base * factor))


class PollLoop:
    def __init__(
        self,
        context: TaskContext,
        shards: Mapping[int, Shard],
        repartition: RepartitionConsumer,
        inputs: Sequence[Inputs],
        committer: Committer,
        run_batch: Callable[[Batch], Awaitable[None]],
        status: WorkerStatus,
        size: RoundSize,
    ) -> None:
        self.shards = shards
        self.repartition = repartition
        self.inputs = inputs
        # Each reader's positions as of the last commit.
        self.committed: dict[Reader, dict[TopicPartition, int]] = {}
        self._context = context
        self._committer = committer
        self._run_batch = run_batch
        self._status = status
        self._size = size
        self._backlog_until = 0.0
        self._readers = [repartition.reader, *(each.reader for each in inputs)]

    async def run(
        self, admin: Any, availability: Availability, limits: BatchLimits, stop: asyncio.Event
    ) -> None:
        """Returns between two rounds, once `stop` is set."""
        check_at = 0.0
        while not stop.is_set():
            if time.monotonic() >= check_at:
                for error in await limits.still_too_large(admin):
                    availability.refuse(error.topic, str(error))
                await self._follow(await availability.check(admin))
                check_at = time.monotonic() + _CHECK_TOPICS_S
            began = time.monotonic()
            try:
                refused = await self._round()
            except RecordTooLargeError as error:
                if not availability.covers(error.topic):
                    raise UserError(str(error)) from None
                # The shards' memory holds the failed round, so the worker restarts with this job paused.
                availability.refuse(error.topic, str(error))
                raise
            if self._status.phase == "restoring":
                self._status.begin_running(sorted(self.shards))
            for topic in refused:
                availability.refuse(topic)
                check_at = 0
            await asyncio.sleep(began + _PACE_S - time.monotonic())
            wake_ms = self._next_wake_ms()
            await wait_for_records(self._readers, min(_IDLE_WAIT_S, wake_ms / 1000 - time.time()), stop)

    async def _follow(self, readable: Mapping[str, int]) -> None:
        topology = self._context.topology
        sources = (name for name, stage in topology.stages.items() if stage.source)
        paused = {topology.job_of[name] for name in sources if name not in readable}
        for shard in self.shards.values():
            shard.paused_jobs = paused
        for inputs in self.inputs:
            await inputs.follow(readable)

    async def _round(self) -> list[str]:
        """Returns the topics that Kafka refused to serve."""
        began, size = time.monotonic(), self._size
        messages = await self.repartition.take(size.share)
        round_ = Round(self._context.topology, self.shards, self.repartition.direct, int(time.time() * 1000))
        for record in messages:
            round_.deliver(record)
        items = sum(record.message.size for record in messages)
        del messages
        refused, offsets_read = [], 0
        # Work in progress comes first, so that the shuffle topic never piles up.
        shuffle_waiting = self.repartition.reader.behind()
        for inputs in () if shuffle_waiting else self.inputs:
            before = sum(inputs.reader.positions.values())
            try:
                await inputs.feed(round_, size.records, max(1, int(ROUND_BYTES * size.share)))
            except errors.TopicAuthorizationFailedError as error:
                refused.append(error.args[0])
            offsets_read += max(0, sum(inputs.reader.positions.values()) - before)
        waiting = sum(inputs.reader.behind() for inputs in self.inputs)
        if max(waiting, items) > _BACKLOG_RECORDS:
            self._backlog_until = math.inf
        elif self._backlog_until == math.inf:
            self._backlog_until = began + _BACKLOG_S
        self._context.backlogged = began < self._backlog_until
        records = items + offsets_read
        try:
            ends = await self._run_and_commit(round_, self._context.backlogged)
        except BaseException:
            size.failed(records, time.monotonic() - began)
            raise
        if ends:
            seconds = time.monotonic() - began
            pages_waiting = self._next_wake_ms() <= round_.now_ms
            size.committed(records, seconds, bool(waiting or shuffle_waiting or pages_waiting))
            self.repartition.note_sent(ends)
            self._status.saw_kafka()
            self._status.last_commit_ms = int(time.time() * 1000)
            self._status.rounds += 1
            self._status.last_round_seconds = seconds
            self._status.round_seconds += seconds
        self.committed = {reader: dict(reader.positions) for reader in self._readers}
        return refused

    async def _run_and_commit(self, round_: Round, is_backlogged: bool) -> dict[TopicPartition, int]:
        share = self._size.share
        for shard in self.shards.values():
            shard.page_share, shard.is_backlogged, shard.has_clock = share, is_backlogged, True
        for batch in round_.batches():
            self._status.busy = (batch.stage, time.monotonic())
            # The agent runs in a thread, and a rebalance must not close the stores while it does.
            await uninterrupted(self._run_batch(batch))
            self._status.busy = None
        return await self._committer.commit(round_, self._context.commit_listeners)

    def _next_wake_ms(self) -> float:
        return min(min(shard.wake_ms.values()) for shard in self.shards.values())
