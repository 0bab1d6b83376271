"""Takes an output's changes straight from the worker's commits, which costs far less than reading the log."""

import asyncio
from contextlib import suppress
from typing import Self

from adflow.engine.state.shard import Changes
from adflow.outputs.gathering import Gathering
from adflow.outputs.sink import Outlet
from adflow.runtime.task_context import TaskContext

# About 120 MB.
MAX_ROWS = 700_000


class Tap:
    """Gathers while its block runs. If the output is too slow it overflows, and the log must fill the gap."""

    def __init__(self, outlet: Outlet, context: TaskContext) -> None:
        self.gathered = Gathering(outlet)
        self.overflowed = False
        self._outlet = outlet
        self._context = context
        self._committed = asyncio.Event()

    def __enter__(self) -> Self:
        self._context.commit_listeners.append(self._see)
        return self

    def __exit__(self, *error: object) -> None:
        self._context.commit_listeners.remove(self._see)

    async def wait(self, timeout_s: float) -> None:
        """Until there is anything gathered."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._committed.wait()

    def take(self) -> Gathering:
        taken, self.gathered = self.gathered, Gathering(self._outlet)
        self._committed.clear()
        return taken

    def _see(self, shard: int, changes: list[Changes]) -> None:
        if self.overflowed:
            return
        for change in changes:
            self.gathered.add(*change)
        if len(self.gathered) > MAX_ROWS:
            self.overflowed = True
            self.take()
        elif self.gathered:
            self._committed.set()
