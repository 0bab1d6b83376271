"""Keeps one output up to date for as long as the worker holds its shards, whatever the output does."""

import asyncio
from time import monotonic
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.errors import UnavailableError
from adflow.outputs.gathering import Gathering
from adflow.outputs.sink import Changes, Outlet, Place, PlaceMovedError, Places, Sink, new_stamp
from adflow.outputs.status import Status
from adflow.outputs.tap import MAX_ROWS, Tap
from adflow.runtime import failures
from adflow.runtime.follow import read_on
from adflow.runtime.kafka.reader import reading
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.task_context import TaskContext

_CHECK_S = 1
_BACKLOG_POLL_S = 0.2
_RETRY_S = (0.1, 1, 2, 4)
# Longer than a worker that was frozen takes to learn that its shards are gone.
_OUTRUN_WAIT_S = 30
# With more gathered, it is written even under a backlog.
_GATHERED_ROWS = MAX_ROWS // 2

Offsets = dict[int, int]


async def keep_fed(outlet: Outlet, context: TaskContext) -> None:
    """A service. After any error it connects again, and goes on from the places that the output holds."""
    status = Status(outlet, context)
    failed = 0
    while True:
        began = monotonic()
        try:
            async with outlet.open(context) as sink:
                await Feed(outlet, context, sink, status).run()
        except Exception as error:
            failed = 0 if status.level_at > began + _CHECK_S else failed + 1
            if not isinstance(error, PlaceMovedError):
                # A connection that had worked may merely be stale.
                status.failing(error, quietly=not failed)
        await asyncio.sleep(_RETRY_S[min(failed, len(_RETRY_S) - 1)])


class Feed:
    """The work of one connection: read what the output has missed from the log, then follow the commits."""

    def __init__(self, outlet: Outlet, context: TaskContext, sink: Sink, status: Status) -> None:
        self._outlet = outlet
        self._context = context
        self._sink = sink
        self._status = status
        self._places: Places = {}
        # As in the places, except for a shard that starts over.
        self._offsets: Offsets = {}
        self._check_at = 0.0

    async def run(self) -> None:
        await self._find_places()
        while True:
            with Tap(self._outlet, self._context) as tap:
                try:
                    await self._catch_up(self._committed())
                except errors.KafkaError as error:
                    raise UnavailableError(failures.explain(error)) from None
                await self._follow(tap)

    async def _find_places(self) -> None:
        """A place beyond our own tables means that another worker has the shard, and our rows are stale.

        If the context outlasts the wait, it is Kafka that has lost the end of its log: start that shard over.
        """
        deadline = monotonic() + _OUTRUN_WAIT_S
        while True:
            self._places = await self._sink.places()
            self._offsets = {shard: place.offset for shard, place in self._places.items()}
            outrun = [shard for shard, end in self._committed().items() if self._offsets[shard] > end]
            if not outrun or monotonic() > deadline:
                self._offsets |= dict.fromkeys(outrun, 0)
                return
            await asyncio.sleep(_CHECK_S)

    async def _catch_up(self, ends: Offsets) -> None:
        topic = topic_name(self._context.settings, self._outlet.topic)
        missed = {TopicPartition(topic, s): end for s, end in ends.items() if self._offsets[s] < end}
        if not missed:
            return
        self._status.working(self._offsets, catching_up=True)
        gathered, offsets = Gathering(self._outlet), dict(self._offsets)
        async with reading(self._context.settings, fetch_mb=4) as reader:
            starts = await reader.offsets(missed, "start")
            reader.assign({p: max(start, offsets[p.partition]) for p, start in starts.items()})
            async for partition, records in read_on(reader, missed):
                shard = partition.partition
                self._replay(shard, [record for record in records if record.offset < ends[shard]], gathered)
                offsets[shard] = min(reader.positions[partition], ends[shard])
                await self._check()
                if len(gathered) >= _GATHERED_ROWS:
                    await self._flush(gathered, offsets)
                    gathered = Gathering(self._outlet)
                self._status.working(self._offsets, catching_up=True)
                await asyncio.sleep(0)
        await self._flush(gathered, ends)

    def _replay(self, shard: int, records: list[Any], gathered: Gathering) -> None:
        """The log holds each row's past, and no reader should see a count go back through it."""
        for table in self._outlet.tables:
            code, tombstones = ord(table.code), self._outlet.tombstones
            logged = {r.key: r.value for r in records if r.key[0] == code and (tombstones or r.value)}
            keys = list(logged)
            stored = self._context.stores[shard].get_many(keys)
            gathered.add(table, keys, [now or logged[key] for key, now in zip(keys, stored, strict=True)])

    async def _follow(self, tap: Tap) -> None:
        """Until the tap overflows."""
        written_at = monotonic()
        while True:
            checked = await self._check()
            if tap.overflowed:
                return
            now, pressed = monotonic(), self._context.backlogged
            due_at = written_at + (self._outlet.backlog_pause_s if pressed else self._outlet.pause_s)
            if not tap.gathered:
                self._status.level(now)
                # With no rows to write, the places can wait for a check.
                if checked and self._committed() != self._offsets:
                    await self._flush(tap.take(), self._committed())
                self._status.working(self._committed(), catching_up=False)
                await tap.wait(self._check_at - now)
            elif now < due_at and len(tap.gathered) < _GATHERED_ROWS:
                self._status.working(self._offsets, catching_up=pressed)
                await asyncio.sleep(min(due_at - now, _BACKLOG_POLL_S))
            else:
                await self._flush(tap.take(), self._committed())
                self._status.level(now)
                written_at = monotonic()

    async def _check(self) -> bool:
        if monotonic() < self._check_at:
            return False
        if await self._sink.places() != self._places:
            raise PlaceMovedError
        for step in await self._sink.tend():
            await self._write(step, self._offsets)
        self._check_at = monotonic() + _CHECK_S
        return True

    async def _flush(self, gathered: Gathering, offsets: Offsets) -> None:
        """Only the last step moves the offsets. Rows that are ahead of their place are just written again."""
        steps = gathered.steps()
        step = next(steps, {})
        for following in steps:
            await self._write(step, self._offsets)
            await self._check()
            step = following
        await self._write(step, offsets)

    async def _write(self, step: Changes, offsets: Offsets) -> None:
        stamp = new_stamp()
        places = {shard: Place(offset, stamp) for shard, offset in offsets.items()}
        await self._sink.write(step, self._places, places)
        self._places, self._offsets = places, dict(offsets)
        self._status.wrote(sum(map(len, step.values())))

    def _committed(self) -> Offsets:
        return {shard: at.offsets[self._outlet.topic] for shard, at in self._context.checkpoints.items()}
