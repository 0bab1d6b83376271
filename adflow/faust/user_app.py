"""Runs what a user declares on `adflow.app`: their agents, topics, timers and services.

They belong to a second, ordinary Faust app with its own consumer group, thread and event loop. So they get
Faust's usual delivery, at least once, and one that fails or blocks does not hold up the counting.
"""

import asyncio
import logging
import threading
from typing import Any

from faust.app.base import BootStrategy

from adflow.faust import patches
from adflow.settings import Settings

log = logging.getLogger(__name__)

_RESTART_S = 5
_STOP_TIMEOUT_S = 2
_THREAD_NAME = "user-agents"


def is_user_thread() -> bool:
    return threading.current_thread().name == _THREAD_NAME


class _Boot(BootStrategy):
    enable_web = False

    def server(self) -> list[Any]:
        # With only timers and tasks there is nothing to read, and a producer starts when it is first used.
        self.enable_kafka = bool(self.app.agents)
        return list(super().server())


class UserApp(patches.AppOnOurClients):
    BootStrategy = _Boot
    logger = patches.SERVICE_LOG

    def __init__(self, settings: Settings) -> None:
        super().__init__(
            settings,
            f"{settings.app_id}-agents",
            broker=[f"kafka://{address}" for address in settings.kafka.split(",")],
            topic_partitions=settings.partitions,
            loop=asyncio.new_event_loop(),
        )
        self.is_used = False
        self._thread = threading.Thread(target=self._run_loop, name=_THREAD_NAME, daemon=True)

    async def on_first_start(self) -> None:
        """It has no tables, so it needs no data folder."""

    def start_thread(self) -> None:
        if self.is_used:
            self._thread.start()

    async def stop_thread(self) -> None:
        """Let it commit its offsets, but do not wait long for an agent that is stuck."""
        if self._thread.is_alive():
            stopping = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.stop(), self.loop))
            await asyncio.wait([stopping], timeout=_STOP_TIMEOUT_S)

    def _run_loop(self) -> None:
        asyncio.set_event_loop(self.loop)
        self.loop.run_until_complete(self._keep_running())
        self.loop.run_forever()

    async def _keep_running(self) -> None:
        while error := await patches.run_until_it_ends(self):
            log.warning("Your own agents have stopped, and start again in %d s: %r", _RESTART_S, error)
            await asyncio.sleep(_RESTART_S)
