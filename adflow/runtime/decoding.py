"""Decodes one source's records in a worker, and warns when they look wrong."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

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
        self._rejects = _RejectWatch(source, status, settings.zone)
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
    """Warns while most of the latest records are rejected. Its count covers the whole of that time."""

    def __init__(self, source: Source, status: WorkerStatus, zone: ZoneInfo) -> None:
        self._source = source
        self._status = status
        self._zone = zone
        self._logged_at = -math.inf
        self._start_over()

    def _start_over(self) -> None:
        self._read = self._rejected = 0
        # The same two figures when they were last judged. What came after decides whether the warning stays.
        self._judged = (0, 0)
        self._since_s = 0.0
        self._first: tuple[bytes | None, str, str] | None = None

    def see(self, chunk: Chunk) -> None:
        self._since_s = self._since_s or time.time()
        self._read += len(chunk.values) - chunk.skipped
        self._rejected += len(chunk.rejects)
        if chunk.rejects and not self._first:
            index, reason, detail = chunk.rejects[0]
            self._first = (chunk.values[index], reason, detail)
        read, rejected = self._read - self._judged[0], self._rejected - self._judged[1]
        if read >= _WINDOW_RECORDS:
            self._judged = (self._read, self._rejected)
            if rejected * 2 <= read:
                self._start_over()
                self._status.warnings.pop(self._source.topic, None)
        if self._first and self._judged[0]:
            self._warn(self._first)

    def _warn(self, first: tuple[bytes | None, str, str]) -> None:
        since = datetime.fromtimestamp(self._since_s, self._zone)
        window = f"WHAT A WORKER READ FROM {self._source.topic} SINCE {since:%Y-%m-%d %H:%M:%S}"
        warning = mostly_rejected(self._source.schema, window, self._read, self._rejected, first)
        if not warning:
            self._status.warnings.pop(self._source.topic, None)
            return
        self._status.warnings[self._source.topic] = warning
        if time.monotonic() - self._logged_at > _REPEAT_S:
            self._logged_at = time.monotonic()
            log.warning("%s", warning)
