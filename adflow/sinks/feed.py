"""Keeps one output up to date for as long as the worker holds its shards, whatever the output does."""

import asyncio
from collections.abc import Iterator
from itertools import islice
from time import monotonic

from adflow.runtime.follow import Follower, Update
from adflow.runtime.lease import Lease
from adflow.sinks.sink import Changes, Outlet, Place, PlaceMovedError, Places, Sink, new_stamp
from adflow.sinks.status import Status

_CHECK_S = 2
_RETRY_S = (0.1, 1, 2, 4)
# Longer than a worker that was frozen takes to learn that its shards are gone.
_OUTRUN_WAIT_S = 30
# These keep each turn on the event loop, and each transaction, to some tens of milliseconds.
_READ_ROWS = 20_000
_STEP_ROWS = 4000
# About 100 MB. With more gathered, it is written even under a backlog.
_GATHERED_ROWS = 400_000


async def keep_fed(outlet: Outlet, lease: Lease) -> None:
    """A companion. After any error it connects again, and goes on from the places that the output holds."""
    status = Status(outlet.name, lease.notes)
    failures = 0
    while True:
        began = monotonic()
        try:
            async with outlet.open(lease) as sink:
                await Feed(outlet, lease, sink, status).run()
        except Exception as error:
            failures = 0 if status.level_at > began + _CHECK_S else failures + 1
            if not isinstance(error, PlaceMovedError):
                # A connection that had worked may merely be stale.
                status.failing(error, quietly=not failures)
        await asyncio.sleep(_RETRY_S[min(failures, len(_RETRY_S) - 1)])


class Feed:
    """The work of one connection: gather changes, and write them in steps."""

    def __init__(self, outlet: Outlet, lease: Lease, sink: Sink, status: Status) -> None:
        self._outlet = outlet
        self._lease = lease
        self._sink = sink
        self._status = status
        self._places: Places = {}
        # The changes up to `_offsets` that are not yet written.
        self._gathered: Changes = {}
        self._offsets: dict[int, int] = {}
        self._check_at = 0.0

    async def run(self) -> None:
        outlet = self._outlet
        await self._find_places()
        follower = Follower(
            self._lease, outlet.topic, self._offsets, outlet.tables, tombstones=outlet.tombstones
        )
        async with follower:
            written_at, replaying = monotonic(), True
            while True:
                checked = await self._check()
                wait_s = outlet.pause_s if self._gathered else self._check_at - monotonic()
                for update in await follower.read(_READ_ROWS, 0 if checked else wait_s):
                    self._gather(update, replaying)
                now, replaying = monotonic(), replaying and follower.behind > 0
                pressed = self._lease.backlogged or follower.behind > _READ_ROWS
                pause_s = outlet.backlog_pause_s if pressed else outlet.pause_s
                # With no rows to write, the places can wait for a check.
                wanted = self._gathered or (checked and self._unwritten())
                if (wanted and now - written_at >= pause_s) or self._size() >= _GATHERED_ROWS:
                    await self._flush()
                    written_at = monotonic()
                if not (self._gathered or replaying or follower.behind > _READ_ROWS):
                    self._status.level(now)
                behind = follower.behind + (self._unwritten() if self._gathered else 0)
                self._status.working(behind, catching_up=replaying or pressed)
                await asyncio.sleep(0)

    async def _find_places(self) -> None:
        """A place beyond our own tables means that another worker has the shard, and our rows are stale.

        If the lease outlasts the wait, it is Kafka that has lost the end of its log: start that shard over.
        """
        deadline = monotonic() + _OUTRUN_WAIT_S
        while True:
            self._places = await self._sink.places()
            self._offsets = {shard: place.offset for shard, place in self._places.items()}
            # A log ends with one marker beyond what the tables have seen.
            ends = {
                shard: at.offsets[self._outlet.topic] + 1 for shard, at in self._lease.checkpoints.items()
            }
            outrun = [shard for shard, offset in self._offsets.items() if offset > ends[shard]]
            if not outrun or monotonic() > deadline:
                self._offsets |= dict.fromkeys(outrun, 0)
                return
            await asyncio.sleep(_CHECK_S)

    async def _check(self) -> bool:
        if monotonic() < self._check_at:
            return False
        if await self._sink.places() != self._places:
            raise PlaceMovedError
        for table, rows in (await self._sink.tend()).items():
            if rows:
                self._gathered[table] = rows | self._gathered.get(table, {})
        self._check_at = monotonic() + _CHECK_S
        return True

    def _gather(self, update: Update, replaying: bool) -> None:
        self._offsets[update.shard] = update.next_offset
        for table, rows in update.rows.items():
            if replaying:
                # The log replays each row's past, and no reader should see a count go back through it.
                rows |= self._lease.view(update.shard).rows(table).load(rows)
            self._gathered.setdefault(table, {}).update(rows)

    async def _flush(self) -> None:
        """Only the last step moves the offsets. Rows that are ahead of their place are just written again."""
        gathered, self._gathered = self._gathered, {}
        steps = self._steps(gathered)
        step = next(steps, {})
        for following in steps:
            await self._write(step, {shard: place.offset for shard, place in self._places.items()})
            await self._check()
            step = following
        await self._write(step, self._offsets)

    async def _write(self, step: Changes, offsets: dict[int, int]) -> None:
        stamp = new_stamp()
        places = {shard: Place(offset, stamp) for shard, offset in offsets.items()}
        await self._sink.write(step, self._places, places)
        self._places = places
        self._status.wrote(sum(map(len, step.values())))

    def _steps(self, changes: Changes) -> Iterator[Changes]:
        step: Changes = {}
        room = _STEP_ROWS
        for table, rows in changes.items():
            weight = self._outlet.weights.get(table, 1)
            keys = iter(sorted(rows))  # neighbours share the pages of an index
            while part := {key: rows[key] for key in islice(keys, max(1, room // weight))}:
                step[table] = part
                room -= len(part) * weight
                if room < weight:
                    yield step
                    step, room = {}, _STEP_ROWS
        if step:
            yield step

    def _size(self) -> int:
        return sum(len(rows) * self._outlet.weights.get(table, 1) for table, rows in self._gathered.items())

    def _unwritten(self) -> int:
        return sum(abs(offset - self._places[shard].offset) for shard, offset in self._offsets.items())
