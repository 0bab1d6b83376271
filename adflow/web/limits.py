"""Concurrency limits, which keep requests from starving each other and the worker's rounds."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web


class ConcurrencyLimit:
    """Lets `running` requests work at once and `waiting` more queue behind them. Any other gets a 429.

    `scans` says that their local queries may read many rows. Those run in a thread of their own.
    """

    def __init__(
        self, noun: str, *, running: int, waiting: int, scans: bool, wait_s: float | None = None
    ) -> None:
        self.scans = scans
        self._noun = noun
        self._slots = asyncio.Semaphore(running)
        self._room = running + waiting
        self._wait_s = wait_s

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        if not self._room:
            raise self._refusal()
        self._room -= 1
        try:
            try:
                async with asyncio.timeout(self._wait_s):
                    await self._slots.acquire()
            except TimeoutError:
                raise self._refusal() from None
            try:
                yield
            finally:
                self._slots.release()
        finally:
            self._room += 1

    def _refusal(self) -> web.HTTPTooManyRequests:
        return web.HTTPTooManyRequests(
            text=f"This worker is busy with as many {self._noun} as it may take; try again",
            headers={"Retry-After": "1"},
        )


# For a query that reads a few rows of each shard, however large the tables are.
LOOKUPS = ConcurrencyLimit("requests", running=32, waiting=256, scans=False)
# For a query whose cost grows with its page or with a table.
LISTINGS = ConcurrencyLimit("listings", running=2, waiting=64, scans=True)
