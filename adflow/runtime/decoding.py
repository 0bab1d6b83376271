"""Decodes one source's records in a worker, and warns when they look wrong."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from aiokafka import TopicPartition

from adflow.engine.intake import TopicChunk, needs_timestamp
from adflow.engine.job import Source
from adflow.errors import UserError
from adflow.formats.decoder import decoder_for
from adflow.formats.rejects import mostly_rejected
from adflow.formats.schema import Chunk
from adflow.formats.tombstones import Tombstones
from adflow.runtime.status import WorkerStatus
from adflow.settings import Settings

log = logging.getLogger(__name__)

# A round waits this long for a schema. After that the other jobs go on while it is fetched.
_SCHEMA_WAIT_S = 0.1
_RETRY_S = 1
_WINDOW_RECORDS = 20
_REPEAT_S = 600


class SourceDecoder:
    def __init__(self, job: str, source: Source, settings: Settings, status: WorkerStatus) -> None:
        self.decoder = decoder_for(source.schema, settings)
        self._tombstones = Tombstones(self.decoder.layout, settings) if source.takes_tombstones else None
        # The keys of the tombstones among the records that were last prepared, by offset.
        self._keys: dict[int, bytes] = {}
        self._job = job
        self._topic = source.topic
        self._needs_timestamp = needs_timestamp(source)
        self._status = status
        self._rejects = _RejectWatch(source, status)
        # While the source waits: the fetch of schemas, which gives the cause if it fails, and its values.
        self._fetch: asyncio.Task[str | None] | None = None
        self._values: Sequence[bytes | None] = ()
        self._cause: str | None = None
        status.forget(job, source.topic)

    @property
    def is_waiting(self) -> bool:
        return self._fetch is not None

    async def prepare(self, values: Sequence[bytes | None], records: Sequence[Any] = ()) -> bool:
        """Whether the values can be decoded now. If not, offer them again once `has_recovered` says so."""
        if self._fetch:
            return False
        if self._tombstones:
            self._keys = {each.offset: each.key for each in records if each.value is None and each.key}
        fetch = asyncio.create_task(self._fetch_schemas(values))
        await asyncio.wait([fetch], timeout=_SCHEMA_WAIT_S)
        if fetch.done() and not fetch.result():
            return True
        self._fetch, self._values = fetch, values
        return False

    def has_recovered(self) -> bool:
        """Whether a wait for schemas has just ended. Call it in every round, as it retries a failed fetch."""
        if not (self._fetch and self._fetch.done()):
            return False
        if cause := self._fetch.result():
            if cause != self._cause:
                log.warning("The %s job is paused and waits: %s", self._job, cause)
            self._status.paused[self._job] = self._cause = cause
            self._fetch = asyncio.create_task(self._fetch_schemas(self._values, _RETRY_S))
            return False
        if self._cause and self._status.paused.get(self._job) == self._cause:
            del self._status.paused[self._job]
            log.info("The %s job goes on", self._job)
        self._fetch, self._values, self._cause = None, (), None
        return True

    async def _fetch_schemas(self, values: Sequence[bytes | None], delay_s: float = 0) -> str | None:
        if delay_s:
            await asyncio.sleep(delay_s)
        try:
            await self.decoder.prepare(values)
            if self._tombstones:
                await self._tombstones.prepare(list(self._keys.values()))
        except UserError as error:
            return str(error)
        return None

    def decode(
        self,
        partition: TopicPartition,
        generation: int,
        records: list[Any],
        values: Sequence[bytes | None],
        now_ms: int,
    ) -> Chunk:
        span = range(records[0].offset, records[-1].offset + 1)
        offsets = span if len(span) == len(records) else [record.offset for record in records]
        timestamps = [record.timestamp for record in records] if self._needs_timestamp else None
        chunk = self.decoder.decode(self._topic, partition.partition, offsets, values, now_ms, timestamps)
        if self._tombstones and self._keys:
            self._tombstones.add_to(chunk, self._keys)
        self._rejects.see(chunk)
        by_offset = dict(zip(offsets, timestamps, strict=True)) if timestamps else {}
        return TopicChunk(**vars(chunk), generation=generation, timestamps=by_offset)

    def show_warnings(self) -> None:
        sentences = " ".join(self.decoder.layout.warnings())
        self._status.warn(f"{self._topic}: layout", sentences and f"{self._topic}: {sentences}")


class _RejectWatch:
    """Warns when most of a topic is being rejected."""

    def __init__(self, source: Source, status: WorkerStatus) -> None:
        self._source = source
        self._status = status
        self._read = self._rejected = 0
        self._first: tuple[bytes | None, str, str] | None = None
        self._logged_at = -math.inf

    def see(self, chunk: Chunk) -> None:
        self._read += len(chunk.values) - chunk.skipped
        self._rejected += len(chunk.rejects)
        if chunk.rejects and not self._first:
            index, reason, detail = chunk.rejects[0]
            self._first = (chunk.values[index], reason, detail)
        if self._read < _WINDOW_RECORDS:
            return
        topic = self._source.topic
        warning = self._first and mostly_rejected(
            self._source.schema, topic, self._read, self._rejected, self._first
        )
        self._read, self._rejected, self._first = 0, 0, None
        if not warning:
            self._status.warnings.pop(topic, None)
            return
        self._status.warnings[topic] = warning
        if time.monotonic() - self._logged_at > _REPEAT_S:
            self._logged_at = time.monotonic()
            log.warning("%s", warning)
