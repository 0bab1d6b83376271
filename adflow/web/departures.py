"""The workers that held partitions and hold none now, so that a failure leaves a trace once it is mended.

Each worker keeps its own list in memory, of those that left while it ran.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from typing import Any

from aiohttp import web

from adflow.engine.days.dates import DAY_MS
from adflow.errors import UnavailableError
from adflow.runtime.worker import Worker

_LOOK_EVERY_S = 1


class Departures:
    def __init__(self) -> None:
        self._present: set[str] = set()
        self._left_ms: dict[str, int] = {}

    def see(self, urls: Collection[str], now_ms: int) -> None:
        """Take in who holds partitions now."""
        left_ms = dict.fromkeys(self._present, now_ms) | self._left_ms
        self._left_ms = {url: ms for url, ms in left_ms.items() if url not in urls and now_ms - ms < DAY_MS}
        self._present = set(urls)

    def listed(self) -> list[dict[str, Any]]:
        """Those who left in the last 24 hours, the newest first."""
        return [{"url": url, "left_ms": ms} for url, ms in self._left_ms.items()]

    async def watch(self, worker: Worker, web_app: web.Application) -> AsyncIterator[None]:
        """For aiohttp's `cleanup_ctx`."""

        async def look() -> None:
            while True:
                with suppress(UnavailableError):
                    self.see(other_workers(worker), time.time_ns() // 1_000_000)
                await asyncio.sleep(_LOOK_EVERY_S)

        task = asyncio.create_task(look())
        yield
        task.cancel()


def other_workers(worker: Worker) -> list[str]:
    """The addresses of the others that hold a partition. Raises UnavailableError during a rebalance."""
    return sorted(set(filter(None, worker.owners().values())))


DEPARTURES = Departures()
