"""Compares this machine's clock with Kafka's. A day closes for good, so it does so only while they agree."""

import asyncio
import logging
import time
from functools import partial
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.engine.rejects import rejects_topic
from adflow.errors import UnavailableError
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S
from adflow.runtime.kafka.transactions import Transactions, retrying
from adflow.runtime.status import WorkerStatus
from adflow.settings import Settings

log = logging.getLogger(__name__)

_MAX_SKEW_S = 20 * 60
_MAX_JUMP_S = 60
_RETRY_S, _WHILE_WRONG_S, _WHILE_RIGHT_S = 2, 60, 3600


class Clock:
    def __init__(self, settings: Settings, admin: Any, shard: int, status: WorkerStatus) -> None:
        self.agrees = False
        self._transactions = Transactions(admin)
        self._transactional_id = f"{settings.app_id}-clock-{shard}"
        self._partition = TopicPartition(rejects_topic(settings), 0)
        self._status = status
        self._boot_s = time.time() - time.monotonic()

    def now_ms(self) -> int:
        """Raises UnavailableError if the clock has jumped, so that the worker forgets its times."""
        now_s = time.time()
        jump_s = now_s - time.monotonic() - self._boot_s
        if abs(jump_s) > _MAX_JUMP_S:
            raise UnavailableError(f"this machine's clock has jumped by {jump_s:+,.0f} s")
        return int(now_s * 1000)

    async def run(self) -> None:
        while True:
            try:
                async with asyncio.timeout(REQUEST_TIMEOUT_S):
                    skew_s = await retrying(self._measure_skew)
            except (errors.KafkaError, errors.ProducerFenced, TimeoutError) as error:
                warning = (
                    f"Kafka has not told its time ({type(error).__name__}). No day closes until it does."
                )
                self._status.warn("clock", None if self.agrees else warning)
                await asyncio.sleep(_RETRY_S)
                continue
            self.agrees = abs(skew_s) <= _MAX_SKEW_S
            skew = f"{abs(skew_s) / 3600:.1f} hours {'ahead of' if skew_s > 0 else 'behind'}"
            warning = f"This machine's clock is {skew} Kafka's. No day closes or expires until the two agree."
            self._status.warn("clock", None if self.agrees else warning)
            await asyncio.sleep(_WHILE_RIGHT_S if self.agrees else _WHILE_WRONG_S)

    async def _measure_skew(self) -> float:
        """Kafka has no request for its time, but it notes when a transaction begins, even an empty one."""
        producer = await self._transactions.next_epoch(self._transactional_id, REQUEST_TIMEOUT_S * 1000)
        await self._transactions.send_markers(producer, [self._partition], commit=True)
        noted = await retrying(partial(self._transactions.describe, self._transactional_id))
        if noted is None or noted.start_ms <= 0:
            log.info("This broker does not give the start of a transaction, so the clock is taken on trust")
            return 0
        return (self.now_ms() - noted.start_ms) / 1000
