"""The outputs, and what keeps each up to date while the worker holds its shards, whatever the output does."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Self

import orjson
from aiokafka import TopicPartition, errors

from adflow.engine.state.shard import Changes
from adflow.engine.state.table import Table
from adflow.errors import UserError
from adflow.outputs.compare import take_over
from adflow.outputs.mysql.output import MySQLOutput
from adflow.outputs.output import Output
from adflow.outputs.redis.output import RedisOutput
from adflow.outputs.sink import (
    AHEAD,
    AHEAD_FOR_GOOD,
    OffsetsMovedError,
    Ownership,
    Sink,
    SinkOffset,
    SinkOffsets,
    SinkSpec,
    SinkStatus,
    Updates,
    new_stamp,
    refusal,
)
from adflow.runtime.context import Service, TaskContext
from adflow.runtime.kafka.reader import read_on, reading
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.restore import log_ends
from adflow.runtime.tasks import explain
from adflow.settings import Settings

# A new output is a folder with a subclass of `Output`, and an entry here.
OUTPUTS: tuple[type[Output], ...] = (RedisOutput, MySQLOutput)

# A full buffer takes about 120 MB of memory.
MAX_ROWS = 700_000
# A write of this many rows holds the event loop, and a transaction, for some tens of milliseconds.
_STEP_ROWS = 8000

_TICK_S = 1
_BACKLOG_POLL_S = 0.2
_RETRY_S = (0.1, 0.25, 0.5, 0.5, 1, 1, 2, 4)
# This is longer than a worker that was frozen takes to learn that its shards are gone.
_REBALANCE_WAIT_S = 30
# A buffer of this size is written at once, even under a backlog.
_FLUSH_ROWS = MAX_ROWS // 2

Offsets = dict[int, int]


def sink_specs(settings: Settings) -> list[SinkSpec]:
    """The sinks of every output that the settings switch on."""
    return [spec for output in OUTPUTS if output.is_on(settings) for spec in output.sinks(settings)]


def sink_services(settings: Settings) -> list[Service]:
    outputs = [output for output in OUTPUTS if output.is_on(settings)]
    return [SinkService(spec, partial(take_over, kind)) for kind in outputs for spec in kind.sinks(settings)]


class WriteBuffer:
    """The newest value of each row, still encoded. A row that changes a thousand times costs one write."""

    def __init__(self, spec: SinkSpec) -> None:
        self._spec = spec
        self._rows: dict[Table, dict[bytes, bytes | None]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._rows.values()))

    def add(self, table: Table, keys: Sequence[bytes], values: Sequence[bytes | None]) -> None:
        if table not in self._spec.tables:
            return
        rows = zip(keys, values, strict=True)
        if table in self._spec.tombstones or None not in values:
            self._rows.setdefault(table, {}).update(rows)
        else:
            self._rows.setdefault(table, {}).update((key, value) for key, value in rows if value is not None)

    def steps(self) -> Iterator[Updates]:
        """The rows, decoded, in parts that are each small enough for one write."""
        step: Updates = {}
        room = _STEP_ROWS
        for table, rows in self._rows.items():
            weight = self._spec.tables[table]
            # The keys are sorted, so that one write touches few pages of the server's index.
            keys, start = sorted(rows), 0
            while part := keys[start : start + max(1, room // weight)]:
                step[table] = {key[1:].decode(): (value := rows[key]) and orjson.loads(value) for key in part}
                start += len(part)
                room -= len(part) * weight
                if room < weight:
                    yield step
                    step, room = {}, _STEP_ROWS
        if step:
            yield step


class CommitListener:
    """Buffers the worker's commits while its block runs, which costs far less than reading them from Kafka.

    If the output is too slow, the buffer is dropped and `overflowed` is set. The sink then reads the log.
    """

    def __init__(self, spec: SinkSpec, context: TaskContext) -> None:
        self.buffer = WriteBuffer(spec)
        self.overflowed = False
        self._spec = spec
        self._context = context
        self._has_rows = asyncio.Event()

    def __enter__(self) -> Self:
        self._context.commit_listeners.append(self._on_commit)
        return self

    def __exit__(self, *error: object) -> None:
        self._context.commit_listeners.remove(self._on_commit)

    async def wait_for_rows(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._has_rows.wait()

    def take(self) -> WriteBuffer:
        taken, self.buffer = self.buffer, WriteBuffer(self._spec)
        self._has_rows.clear()
        return taken

    def _on_commit(self, shard: int, changes: list[Changes]) -> None:
        if self.overflowed:
            return
        for change in changes:
            self.buffer.add(*change)
        if len(self.buffer) > MAX_ROWS:
            self.overflowed = True
            self.take()
        elif self.buffer:
            self._has_rows.set()


def _committed(spec: SinkSpec, context: TaskContext) -> Offsets:
    return {shard: checkpoint.offsets[spec.log] for shard, checkpoint in context.checkpoints.items()}


class SinkService:
    """A worker's service. After any error it connects again, and goes on from the output's offsets."""

    def __init__(self, spec: SinkSpec, take_over: Callable[[Settings], Awaitable[None]]) -> None:
        self._spec = spec
        self._take_over = take_over
        # The app instance last admitted. If an output that two apps share is emptied, both refill it.
        self._admitted: str | None = None

    async def __call__(self, context: TaskContext) -> None:
        spec, status = self._spec, SinkStatus(self._spec, context)
        # Until this context has written, no true offset is past the point that its shards were restored to.
        restored: Offsets | None = _committed(spec, context)
        failed = 0
        while True:
            began = monotonic()
            try:
                async with spec.open(context) as sink:
                    offsets = await self._admit(context, sink, restored)
                    restored = None
                    await SinkRunner(spec, context, sink, status, offsets).run()
            except Exception as error:
                failed = 0 if status.current_at > began + _TICK_S else failed + 1
                if not isinstance(error, OffsetsMovedError):
                    # A connection that worked may only have gone stale, so its failure is not logged.
                    is_kafkas = isinstance(error, errors.KafkaError)
                    status.failing(UserError(explain(error)) if is_kafkas else error, quietly=not failed)
            await asyncio.sleep(_RETRY_S[min(failed, len(_RETRY_S) - 1)])

    async def _admit(self, context: TaskContext, sink: Sink, restored: Offsets | None) -> SinkOffsets:
        """The sink's offsets. Raises UserError if the output holds results that the tables did not make.

        An offset past our tables has two causes. Either another worker has taken the shard, and a rebalance
        will soon cancel this service; or Kafka has lost the end of its log.
        """
        deadline = monotonic() + _REBALANCE_WAIT_S
        while True:
            offsets = await sink.offsets()
            owners = await Ownership.read(sink.offset_store, context.settings.app_id, context.epoch)
            if owners.is_inherited:
                is_first = 0 in context.shards and self._spec.log == "results"
                await (self._take_over(context.settings) if is_first else asyncio.sleep(_TICK_S))
                # The connection may have gone stale meanwhile.
                raise OffsetsMovedError
            if cause := owners.foreign(sharing=self._admitted == context.epoch):
                raise UserError(refusal(cause))
            if owners.is_ahead({}):
                raise UserError(refusal(AHEAD))
            limits = restored or _committed(self._spec, context)
            ahead = {shard: at.offset for shard, at in offsets.items() if at.offset > limits[shard]}
            if not ahead:
                self._admitted = context.epoch
                return offsets
            if monotonic() > deadline or await self._log_ends_before(context, ahead):
                await sink.offset_store.put(owners.ours, AHEAD_FOR_GOOD)
            else:
                await asyncio.sleep(_TICK_S)

    async def _log_ends_before(self, context: TaskContext, offsets: Offsets) -> bool:
        ends = await log_ends(context.settings, offsets, [self._spec.log])
        return any(end < offsets[partition.partition] for partition, end in ends.items())


class SinkRunner:
    """The work of one connection: read what the output has missed from the log, then follow the commits."""

    def __init__(
        self, spec: SinkSpec, context: TaskContext, sink: Sink, status: SinkStatus, stored: SinkOffsets
    ) -> None:
        self._spec = spec
        self._context = context
        self._sink = sink
        self._status = status
        self._stored = stored
        self._tick_at = 0.0
        self._tick_steps: deque[Updates] = deque()

    @property
    def _offsets(self) -> Offsets:
        return {shard: stored.offset for shard, stored in self._stored.items()}

    @property
    def _committed(self) -> Offsets:
        return _committed(self._spec, self._context)

    async def run(self) -> None:
        while True:
            with CommitListener(self._spec, self._context) as listener:
                await self._catch_up(self._committed)
                await self._follow(listener)

    async def _catch_up(self, ends: Offsets) -> None:
        topic, offsets = topic_name(self._context.settings, self._spec.log), self._offsets
        missed = {TopicPartition(topic, shard): end for shard, end in ends.items() if offsets[shard] < end}
        if not missed:
            return
        self._status.working(self._offsets, catching_up=True)
        buffer = WriteBuffer(self._spec)
        async with reading(self._context.settings, fetch_mb=4) as reader:
            starts = await reader.offsets(missed, "start")
            reader.assign({p: max(start, offsets[p.partition]) for p, start in starts.items()})
            async for partition, records in read_on(reader, missed):
                shard = partition.partition
                self._replay(shard, [record for record in records if record.offset < ends[shard]], buffer)
                offsets[shard] = min(reader.positions[partition], ends[shard])
                await self._tick()
                if len(buffer) >= _FLUSH_ROWS:
                    await self._flush(buffer, offsets)
                    buffer = WriteBuffer(self._spec)
                self._status.working(self._offsets, catching_up=True)
                await asyncio.sleep(0)
        await self._flush(buffer, ends)

    def _replay(self, shard: int, records: list[Any], buffer: WriteBuffer) -> None:
        """Buffer the current value of each logged row. Writing older values would make a count fall."""
        for table in self._spec.tables:
            code, tombstones = ord(table.code), table in self._spec.tombstones
            logged = {r.key: r.value for r in records if r.key[0] == code and (tombstones or r.value)}
            keys = list(logged)
            stored = self._context.stores[shard].get_many(keys)
            buffer.add(table, keys, [now or logged[key] for key, now in zip(keys, stored, strict=True)])

    async def _follow(self, listener: CommitListener) -> None:
        """Write the worker's commits. Returns if the output was too slow, and some were dropped."""
        written_at = monotonic()
        while True:
            ticked = await self._tick()
            if listener.overflowed:
                return
            now, backlogged = monotonic(), self._context.backlogged
            due_at = written_at + (self._spec.backlog_pause_s if backlogged else self._spec.pause_s)
            if not listener.buffer:
                self._status.current(now)
                # Offsets that have moved with no rows for this sink are written only once a tick.
                if ticked and self._committed != self._offsets:
                    await self._flush(listener.take(), self._committed)
                self._status.working(self._committed, catching_up=False)
                await listener.wait_for_rows(self._tick_at - now)
            elif now < due_at and len(listener.buffer) < _FLUSH_ROWS:
                self._status.working(self._offsets, catching_up=backlogged)
                await asyncio.sleep(min(due_at - now, self._tick_at - now, _BACKLOG_POLL_S))
            else:
                await self._flush(listener.take(), self._committed)
                self._status.current(now)
                written_at = monotonic()

    async def _tick(self) -> bool:
        """Once a second, look for another writer and run the sink's tick. Says whether it was time to.

        A call writes one of the tick's steps, so that commits need not wait for them all. The tick stays due
        until the last is written.
        """
        if monotonic() < self._tick_at:
            return False
        if not self._tick_steps:
            if await self._sink.offsets() != self._stored:
                raise OffsetsMovedError
            self._tick_steps.extend(await self._sink.tick())
        if self._tick_steps:
            await self._write(self._tick_steps.popleft(), self._offsets)
        if not self._tick_steps:
            self._tick_at = monotonic() + _TICK_S
        return True

    async def _flush(self, buffer: WriteBuffer, offsets: Offsets) -> None:
        """Only the last step moves the offsets. After a crash, the earlier steps are written again."""
        steps = buffer.steps()
        step = next(steps, {})
        for following in steps:
            await self._write(step, self._offsets)
            await self._tick()
            step = following
        await self._write(step, offsets)

    async def _write(self, step: Updates, offsets: Offsets) -> None:
        stamp = new_stamp()
        stamped = {shard: SinkOffset(offset, stamp) for shard, offset in offsets.items()}
        await self._sink.write(step, self._stored, stamped)
        self._stored = stamped
        self._status.wrote(sum(map(len, step.values())))
