"""Holds the changes that a sink has yet to write."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Self

import orjson

from adflow.engine.state.shard import Changes
from adflow.engine.state.table import Table
from adflow.outputs.sink import SinkSpec, Updates
from adflow.runtime.task_context import TaskContext

# A full buffer takes about 120 MB of memory.
MAX_ROWS = 700_000
# A write of this many rows holds the event loop, and a transaction, for some tens of milliseconds.
_STEP_ROWS = 8000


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
