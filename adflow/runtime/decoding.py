"""Turns an input topic's fetched records into chunks, and warns when most of them are rejected.

A source whose schemas cannot be fetched waits for them, while the other jobs go on.
"""

import asyncio
import logging
import math
import time
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain
from typing import Any
from zoneinfo import ZoneInfo

from adflow.engine.intake import TopicChunk, needs_timestamp
from adflow.engine.job import Source
from adflow.errors import UserError
from adflow.formats.decoder import Tombstones, decoder_for
from adflow.formats.rejects import mostly_rejected
from adflow.formats.schema import Chunk
from adflow.formats.values import framing_of
from adflow.runtime.context import WorkerStatus
from adflow.settings import Settings

log = logging.getLogger(__name__)

# A round waits this long for a schema. After that the other jobs go on while it is fetched.
_SCHEMA_WAIT_S = 0.1
_RETRY_S = 1
_WINDOW_RECORDS = 20
_REPEAT_S = 600

# Values, and the keys of tombstones.
_Wanted = tuple[Sequence[bytes | None], Sequence[bytes]]


def framed_values(records: Iterable[Any]) -> list[bytes | None]:
    """The values of Kafka records. A schema id that is in a header moves to the front of its value.

    So a reject keeps the id, and can be replayed.
    """
    return [
        _framed(record.value, record.headers, "__value_schema_id")
        if record.headers and record.value is not None
        else record.value
        for record in records
    ]


def _framed(body: bytes, headers: Sequence[tuple[str, bytes | None]], name: str) -> bytes:
    frame = dict(headers).get(name)
    return frame + body if frame and framing_of(frame) else body


class Fetched:
    """One partition's records for a round, with only what its source needs of them."""

    def __init__(self, source: Source) -> None:
        # A range, until an offset is left out.
        self.offsets: range | array[int] = range(0)
        self.values: list[bytes | None] = []
        self.timestamps: list[int] = []
        # The keys of the tombstones, by offset.
        self.keys: dict[int, bytes] = {}
        self._needs_timestamp = needs_timestamp(source)
        self._takes_tombstones = source.takes_tombstones

    def extend(self, records: Sequence[Any], /) -> None:
        start, end = (self.offsets[0] if self.values else records[0].offset), records[-1].offset + 1
        if end - start == len(self.values) + len(records):
            self.offsets = range(start, end)
        else:
            if isinstance(self.offsets, range):
                self.offsets = array("q", self.offsets)
            self.offsets.fromlist([record.offset for record in records])
        self.values += framed_values(records)
        if self._needs_timestamp:
            self.timestamps += [record.timestamp for record in records]
        if self._takes_tombstones:
            for record in records:
                if record.value is None and record.key:
                    self.keys[record.offset] = _framed(record.key, record.headers, "__key_schema_id")


class SourceDecoder:
    def __init__(self, job: str, source: Source, settings: Settings, status: WorkerStatus) -> None:
        self.decoder = decoder_for(source.schema, settings)
        self._tombstones = Tombstones(self.decoder.layout, settings) if source.takes_tombstones else None
        self.source = source
        self._job = job
        self._topic = source.topic
        self._status = status
        self._rejects = _RejectWatch(source, status, settings.zone)
        # While the source waits: the fetch of schemas, which gives the cause if it fails, and what it is for.
        self._fetch: asyncio.Task[str | None] | None = None
        self._wanted: _Wanted = ((), ())
        self._cause: str | None = None
        status.forget(job, source.topic)

    @property
    def is_waiting(self) -> bool:
        return self._fetch is not None

    async def prepare(self, values: Sequence[bytes | None], keys: Sequence[bytes] = ()) -> bool:
        """Whether the values can be decoded now. If not, offer them again once `has_recovered` says so."""
        if self._fetch:
            return False
        fetch = asyncio.create_task(self._fetch_schemas(values, keys))
        await asyncio.wait([fetch], timeout=_SCHEMA_WAIT_S)
        if fetch.done() and not fetch.result():
            return True
        self._fetch, self._wanted = fetch, (values, keys)
        return False

    async def prepare_all(self, fetched: Collection[Fetched]) -> bool:
        """As `prepare`, for all of a round's records. A later call could push their schemas out."""
        if not self.decoder.needs_schemas:
            return True
        values = list(chain.from_iterable(each.values for each in fetched))
        return await self.prepare(values, [key for each in fetched for key in each.keys.values()])

    def has_recovered(self) -> bool:
        """Whether a wait for schemas has just ended. Call it in every round, as it retries a failed fetch."""
        if not (self._fetch and self._fetch.done()):
            return False
        if cause := self._fetch.result():
            if cause != self._cause:
                log.warning("The %s job is paused and waits: %s", self._job, cause)
            self._status.paused[self._job] = self._cause = cause
            self._fetch = asyncio.create_task(self._fetch_schemas(*self._wanted, _RETRY_S))
            return False
        if self._cause and self._status.paused.get(self._job) == self._cause:
            del self._status.paused[self._job]
            log.info("The %s job goes on", self._job)
        self._fetch, self._wanted, self._cause = None, ((), ()), None
        return True

    async def _fetch_schemas(
        self, values: Sequence[bytes | None], keys: Sequence[bytes], delay_s: float = 0
    ) -> str | None:
        if delay_s:
            await asyncio.sleep(delay_s)
        try:
            await self.decoder.prepare(values)
            if self._tombstones:
                await self._tombstones.prepare(keys)
        except UserError as error:
            return str(error)
        return None

    def decode(self, partition: int, generation: int, fetched: Fetched, now_ms: int) -> Iterator[Chunk]:
        """Lazy, so that it runs in the agent's thread, and only one partition's frame exists at a time."""
        offsets, timestamps = fetched.offsets, fetched.timestamps
        # The values are taken out, so that they are freed with the chunk.
        values, fetched.values = fetched.values, []
        chunk = self.decoder.decode(self._topic, partition, offsets, values, now_ms, timestamps)
        if self._tombstones and fetched.keys:
            self._tombstones.add_to(chunk, fetched.keys)
        self._rejects.see(chunk)
        by_offset = dict(zip(offsets, timestamps, strict=True)) if timestamps else {}
        yield TopicChunk(**vars(chunk), generation=generation, timestamps=by_offset)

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
            index, reason, _ = chunk.rejects[0]
            # The log and the status must hold nothing of the record itself.
            place = f"partition {chunk.partition}, offset {chunk.offsets[index]}"
            self._first = (None, reason, f"{reason} at {place}, which `adflow rejects` shows")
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
