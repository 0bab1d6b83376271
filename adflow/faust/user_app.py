"""Runs what a user declares on `adflow.app`: their agents, topics, timers and services.

They belong to a second Faust app with its own thread, event loop and consumer group, so one that fails or
blocks does not hold up the counting. Faust's consumer stays off here too: it reads aborted records, and
cannot be started again after an error. An offset is committed once every agent has finished its record.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiokafka import errors
from faust.app.base import BootStrategy
from faust.exceptions import DecodeError
from faust.types import Message

from adflow.faust import patches
from adflow.runtime import tasks
from adflow.runtime.kafka.clients import connected, new_consumer
from adflow.settings import Settings

log = logging.getLogger(__name__)

_RETRY_S = 5
_POLL_MS = 500
_RECORDS_AT_ONCE = 500
_STOP_TIMEOUT_S = 2
_THREAD_NAME = "user-agents"


def is_user_thread() -> bool:
    return threading.current_thread().name == _THREAD_NAME


class _Boot(BootStrategy):
    enable_kafka = False
    enable_web = False


class UserApp(patches.AppWithOurLogin):
    BootStrategy = _Boot
    logger = patches.SERVICE_LOG

    def __init__(self, settings: Settings, is_leader: Callable[[], bool]) -> None:
        super().__init__(
            settings,
            f"{settings.app_id}-agents",
            broker=[f"kafka://{address}" for address in settings.kafka.split(",")],
            topic_partitions=settings.partitions,
            loop=asyncio.new_event_loop(),
        )
        self.is_used = False
        self.is_leader = is_leader  # type: ignore[method-assign]
        self._ending = False
        self._thread = threading.Thread(target=self._run_loop, name=_THREAD_NAME, daemon=True)

    async def on_first_start(self) -> None:
        """It has no tables, so it needs no data folder."""

    def start_thread(self) -> None:
        if self.is_used:
            self._thread.start()

    async def stop_thread(self) -> None:
        """Let it commit its offsets and leave its group, but do not wait long for an agent that is stuck."""
        self._ending = True
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join, _STOP_TIMEOUT_S)

    def _run_loop(self) -> None:
        asyncio.set_event_loop(self.loop)
        self.loop.run_until_complete(self._run())

    async def _run(self) -> None:
        self.flow_control.resume()
        await self.start()
        while not (self._ending or self.crashed):
            try:
                await (self._consume() if self.agents else asyncio.sleep(_POLL_MS / 1000))
            except Exception as error:
                log.warning("Your own agents wait: %s", tasks.explain(tasks.root_cause(error)))
                await asyncio.sleep(_RETRY_S)
        if self.crashed:
            log.error("Your own agents have stopped (%r); restart the worker to run them", self.crash_reason)
        await self.stop()

    async def _consume(self) -> None:
        consumer = new_consumer(
            self.settings, group_id=self.conf.id, auto_offset_reset="earliest", metadata_max_age_ms=10_000
        )
        unfinished: deque[Message] = deque()
        async with connected(self.settings, consumer):
            await self.maybe_start_producer()
            while not (self._ending or self.crashed):
                # A stream adds its topic when it starts, and `group_by` adds another.
                channels = list(self.topics)
                if (topics := {name for each in channels for name in each.topics}) != consumer.subscription():
                    consumer.subscribe(sorted(topics))
                fetched = await consumer.getmany(timeout_ms=_POLL_MS, max_records=_RECORDS_AT_ONCE)
                for partition, records in fetched.items():
                    readers = [channel for channel in channels if partition.topic in channel.topics]
                    for record in records:
                        unfinished.append(await _deliver(record, readers))
                await self._commit(consumer, unfinished)

    async def _commit(self, consumer: Any, unfinished: deque[Message]) -> None:
        offsets = {}
        while unfinished and not unfinished[0].refcount:
            message = unfinished.popleft()
            offsets[message.topic, message.partition] = message.offset + 1
        if ours := {each: offsets[each] for each in consumer.assignment() if each in offsets}:
            await self.producer.flush()
            # After a rebalance, the partition's next reader gets these records again.
            with suppress(errors.CommitFailedError, errors.IllegalStateError):
                await consumer.commit(ours)


async def _deliver(record: Any, channels: list[Any]) -> Message:
    """Each stream lowers the message's `refcount` when it has finished with it."""
    origin = (record.topic, record.partition, record.offset, record.timestamp / 1000, record.timestamp_type)
    message = Message(*origin, record.headers, record.key, record.value, None, generation_id=0)
    for channel in channels:
        try:
            event = await channel.decode(message, propagate=True)
        except DecodeError as error:
            log.warning("Your agent on %s cannot decode a record, and skips it: %r", record.topic, error)
        else:
            message.incref()
            await channel.put(event)
    return message
