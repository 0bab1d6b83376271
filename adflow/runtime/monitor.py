"""Measures the lag, notes how far the input is read, and trims the shuffle topic, beside the rounds."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.admin import RecordsToDelete

from adflow.engine.days.closer import CLOCK
from adflow.engine.rejects import rejects_topic
from adflow.errors import UnavailableError
from adflow.runtime.context import WorkerStatus
from adflow.runtime.inputs import Inputs
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S
from adflow.runtime.kafka.reader import Reader
from adflow.runtime.kafka.transactions import Transactions, retrying
from adflow.runtime.membership import Membership
from adflow.runtime.poll_loop import PollLoop
from adflow.runtime.tasks import run_beside
from adflow.settings import Settings

log = logging.getLogger(__name__)

_MAX_SKEW_S = 20 * 60
_MAX_JUMP_S = 60
_RETRY_S, _WHILE_WRONG_S, _WHILE_RIGHT_S = 2, 60, 3600

_TICK_S = 1.5
_TRIM_S = 30
# A transaction that holds a partition back for this long is named in the status.
_STALL_S = 10
# A producer with long transactions stalls its topic again and again, so the log says so only this often.
_STALL_LOG_S = 600


class Clock:
    def __init__(self, settings: Settings, admin: Any, shard: int, status: WorkerStatus) -> None:
        self.agrees = False
        self._transactions = Transactions(admin)
        self._transactional_id = f"{settings.app_id}-clock-{shard}"
        self._partition = TopicPartition(rejects_topic(settings), 0)
        self._status = status
        self._boot_s = time.time() - time.monotonic()

    def now_ms(self) -> int:
        """Raises UnavailableError if the clock has jumped, so that the worker forgets its times."""
        now_s = time.time()
        jump_s = now_s - time.monotonic() - self._boot_s
        if abs(jump_s) > _MAX_JUMP_S:
            raise UnavailableError(f"this machine's clock has jumped by {jump_s:+,.0f} s")
        return int(now_s * 1000)

    async def run(self) -> None:
        while True:
            try:
                async with asyncio.timeout(REQUEST_TIMEOUT_S):
                    skew_s = await retrying(self._measure_skew)
            except (errors.KafkaError, errors.ProducerFenced, TimeoutError) as error:
                warning = (
                    f"Kafka has not told its time ({type(error).__name__}). No day closes until it does."
                )
                self._status.warn("clock", None if self.agrees else warning)
                await asyncio.sleep(_RETRY_S)
                continue
            self.agrees = abs(skew_s) <= _MAX_SKEW_S
            skew = f"{abs(skew_s) / 3600:.1f} hours {'ahead of' if skew_s > 0 else 'behind'}"
            warning = f"This machine's clock is {skew} Kafka's. No day closes or expires until the two agree."
            self._status.warn("clock", None if self.agrees else warning)
            await asyncio.sleep(_WHILE_RIGHT_S if self.agrees else _WHILE_WRONG_S)

    async def _measure_skew(self) -> float:
        """Kafka has no request for its time, but it notes when a transaction begins, even an empty one."""
        producer = await self._transactions.next_epoch(self._transactional_id, REQUEST_TIMEOUT_S * 1000)
        await self._transactions.send_markers(producer, [self._partition], commit=True)
        noted = await retrying(partial(self._transactions.describe, self._transactional_id))
        if noted is None or noted.start_ms <= 0:
            log.info("This broker does not give the start of a transaction, so the clock is taken on trust")
            return 0
        return (self.now_ms() - noted.start_ms) / 1000


class Monitor:
    def __init__(
        self,
        poll_loop: PollLoop,
        membership: Membership,
        admin: Any,
        reader: Reader,
        clock: Clock,
        status: WorkerStatus,
    ) -> None:
        self._poll_loop = poll_loop
        self._membership = membership
        self._admin = admin
        # This reader fetches nothing, so its questions never queue behind a long poll. It must be
        # read_uncommitted: any other is told that a partition ends where its oldest open transaction begins.
        self._reader = reader
        self._clock = clock
        self._status = status
        # By source stage, and for the shuffle topic: a time, and the end offsets as asked after it.
        self._goals: dict[str, tuple[int, dict[TopicPartition, int]]] = {}
        self._shuffle_caught_up_ms = 0
        # By partition: the offset where an open transaction holds it, and since when.
        self._stalls: dict[TopicPartition, tuple[int, float]] = {}
        self._stall_logged_at: dict[str, float] = {}
        self._published: dict[TopicPartition, int] = {}
        self._trimmed: dict[TopicPartition, int] = {}
        self._may_trim = True

    async def run(self) -> None:
        """Raises when Kafka does not answer in time, or when the clock jumps."""
        await run_beside(self._tick(), self._clock.run())

    async def _tick(self) -> None:
        trim_at = time.monotonic() + _TRIM_S
        while True:
            await asyncio.sleep(_TICK_S if self._poll_loop.committed else 0.05)
            if self._poll_loop.committed:
                await self._measure()
                await self.publish_positions()
            if self._may_trim and time.monotonic() > trim_at:
                await self._trim()
                trim_at = time.monotonic() + _TRIM_S

    async def publish_positions(self) -> None:
        positions = self._positions()
        if positions != self._published:
            with suppress(errors.KafkaError):  # A rebalance refuses it, and the next tick tries again.
                await self._membership.publish_positions(positions)
                self._published = positions

    def _positions(self) -> dict[TopicPartition, int]:
        """The committed positions. Where two stages read one partition, the lower position counts."""
        pairs = sorted(pair for positions in self._poll_loop.committed.values() for pair in positions.items())
        return dict(reversed(pairs))

    async def _measure(self) -> None:
        asked_ms, poll_loop = self._clock.now_ms(), self._poll_loop
        for shard in poll_loop.shards.values():
            shard.caught_up_ms[CLOCK] = asked_ms if self._clock.agrees else 0
        ends = await self._reader.offsets(self._positions(), "end")
        self._status.saw_kafka()
        lag: Counter[str] = Counter()
        for partition, offset in self._positions().items():
            lag[partition.topic] += max(0, ends.get(partition, 0) - offset)
        self._status.lag = dict(lag)
        self._name_stalls(ends)
        for inputs in poll_loop.inputs:
            await self._note_caught_up(inputs, asked_ms, ends)
        shuffle = poll_loop.committed[poll_loop.repartition.reader]
        if reached_ms := self._reach("", asked_ms, {p: ends[p] for p in shuffle}, shuffle):
            self._shuffle_caught_up_ms = reached_ms
        shard = next(iter(poll_loop.shards.values()))
        times = [
            shard.caught_up_ms[each.stage_of[topic]] for each in poll_loop.inputs for topic in each.topics
        ]
        self._status.caught_up_ms = min([*times, self._shuffle_caught_up_ms]) or None

    async def _note_caught_up(
        self, inputs: Inputs, asked_ms: int, ends: Mapping[TopicPartition, int]
    ) -> None:
        """Tell the shards up to which time each source has read. A day closes only after its deadline is."""
        committed = self._poll_loop.committed[inputs.reader]
        trusted = await inputs.trusted_positions()
        positions = {p: min(offset, committed[p]) for p, offset in trusted.items() if p in committed}
        for topic in await inputs.whole_topics():
            stage, partitions = inputs.stage_of[topic], {p for p in inputs.partitions if p.topic == topic}
            if not partitions <= ends.keys():
                continue  # The consumer has just taken on more partitions.
            if reached_ms := self._reach(stage, asked_ms, {p: ends[p] for p in partitions}, positions):
                for shard in self._poll_loop.shards.values():
                    shard.caught_up_ms[stage] = reached_ms

    def _reach(
        self,
        name: str,
        asked_ms: int,
        ends: dict[TopicPartition, int],
        positions: Mapping[TopicPartition, int],
    ) -> int | None:
        """The latest time whose end offsets the positions have reached, if there is a new one."""
        # Under steady traffic the newest ends are always ahead, so an earlier goal is kept until reached.
        newest = (asked_ms, ends)
        earlier = self._goals.setdefault(name, newest)
        for goal_ms, goal in (newest, earlier):
            if all(positions.get(partition, -1) >= end for partition, end in goal.items()):
                self._goals[name] = newest
                return goal_ms
        if any(ends.get(partition, -1) < end for partition, end in earlier[1].items()):
            self._goals[name] = newest  # The log has shrunk, so the earlier goal may never be reached.
        return None

    def _name_stalls(self, ends: Mapping[TopicPartition, int]) -> None:
        stalls, now = {}, time.monotonic()
        for reader in self._poll_loop.committed:
            for partition, offset in reader.positions.items():
                if reader.stable_offset(partition) == offset < ends.get(partition, 0):
                    earlier_offset, since = self._stalls.get(partition, (offset, now))
                    stalls[partition] = (offset, since if earlier_offset == offset else now)
        self._stalls = stalls
        for topic in {partition.topic for partition in ends}:
            held = [
                f"partition {partition.partition} at offset {offset}"
                for partition, (offset, since) in sorted(stalls.items())
                if partition.topic == topic and now - since > _STALL_S
            ]
            warning = (
                f"An open transaction holds back {topic} ({', '.join(held)}). The records behind it wait, "
                "and so do their days. If it outlasts its producer's timeout, look for it with "
                "`kafka-transactions.sh find-hanging`."
            )
            key = f"{topic}: open transaction"
            if not held:
                self._status.warnings.pop(key, None)
                continue
            self._status.warnings[key] = warning
            if now - self._stall_logged_at.get(topic, -math.inf) > _STALL_LOG_S:
                self._stall_logged_at[topic] = now
                log.warning("%s", warning)

    async def _trim(self) -> None:
        positions = self._poll_loop.committed.get(self._poll_loop.repartition.reader, {})
        if positions == self._trimmed:
            return
        try:
            await self._admin.delete_records({p: RecordsToDelete(offset) for p, offset in positions.items()})
            self._trimmed = positions
        except errors.TopicAuthorizationFailedError:
            self._may_trim = False
            log.warning("The shuffle topic will grow for ever: grant this user Delete on it")
        except errors.KafkaError as error:
            log.debug("Will trim the shuffle topic later: %r", error)
