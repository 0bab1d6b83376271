"""The workers that have left or have not answered, so that a failure leaves a trace once it is mended.

Each worker keeps its own lists in memory, of what it saw while it ran.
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
from adflow.web.peers import STATUS_PATH, Peers

_LOOK_EVERY_S = 0.5
_SILENT_S = 2


class Departures:
    def __init__(self) -> None:
        self._present: set[str] = set()
        self._left_ms: dict[str, int] = {}
        self._answering: set[str] = set()
        self._absences: dict[str, dict[str, Any]] = {}

    def see(self, urls: Collection[str], now_ms: int) -> None:
        """Take in who holds partitions now."""
        left_ms = dict.fromkeys(self._present, now_ms) | self._left_ms
        self._left_ms = {url: ms for url, ms in left_ms.items() if url not in urls and now_ms - ms < DAY_MS}
        self._present = set(urls)

    def listed(self) -> list[dict[str, Any]]:
        """Those who left in the last 24 hours, the newest first."""
        return [{"url": url, "left_ms": ms} for url, ms in self._left_ms.items()]

    def absences(self, members: Collection[str]) -> list[dict[str, Any]]:
        """Each worker's last time of not answering, if that began in the last 24 hours."""
        return [
            {"url": url, **absence, "in_group": url in members}
            for url, absence in self._absences.items()
            if _now_ms() - absence["since_ms"] < DAY_MS
        ]

    async def _ping(self, peers: Peers, url: str) -> None:
        asked_ms = _now_ms()
        try:
            await peers.post(url, STATUS_PATH, {}, _SILENT_S)
        except UnavailableError:
            # A worker that is only joining may refuse too, so it must have answered before.
            if url in self._answering:
                self._answering.remove(url)
                self._absences[url] = {"since_ms": asked_ms, "back_ms": None}
            return
        if url in self._absences and url not in self._answering:
            self._absences[url]["back_ms"] = _now_ms()
        self._answering.add(url)

    async def watch(self, worker: Worker, peers: Peers, web_app: web.Application) -> AsyncIterator[None]:
        """For aiohttp's `cleanup_ctx`."""

        async def look() -> None:
            while True:
                with suppress(UnavailableError):
                    self.see(other_workers(worker), _now_ms())
                await asyncio.gather(*(self._ping(peers, url) for url in worker.others()))
                await asyncio.sleep(_LOOK_EVERY_S)

        task = asyncio.create_task(look())
        yield
        task.cancel()


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def other_workers(worker: Worker) -> list[str]:
    """The addresses of the others that hold a partition. Raises UnavailableError during a rebalance."""
    return sorted(set(filter(None, worker.owners().values())))


DEPARTURES = Departures()
