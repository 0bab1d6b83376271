"""Decodes one source's records in a worker, and warns when they look wrong."""

import asyncio
import logging
import math
import time
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import Any
from zoneinfo import ZoneInfo

from adflow.engine.intake import TopicChunk, needs_timestamp
from adflow.engine.job import Source
from adflow.errors import UserError
from adflow.formats.decoder import TextDecoder, decoder_for
from adflow.formats.frames import FrameLayout
from adflow.formats.rejects import mostly_rejected
from adflow.formats.schema import Chunk
from adflow.formats.tombstones import Tombstones
from adflow.formats.values import framing_of
from adflow.runtime.status import WorkerStatus
from adflow.settings import Settings

log = logging.getLogger(__name__)

# A round waits this long for a schema. After that the other jobs go on while it is fetched.
_SCHEMA_WAIT_S = 0.1
_RETRY_S = 1
_WINDOW_RECORDS = 20
_REPEAT_S = 600
# Few enough that a chunk's rows stay in the processor's cache until its agent has sent them on.
_CHUNK_RECORDS = 2048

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


@dataclass
class _Piece:
    # A range, until an offset is left out.
    offsets: "range | array[int]"
    timestamps: "array[int]" = field(default_factory=lambda: array("q"))
    values: list[bytes | None] = field(default_factory=list)
    # The keys of the tombstones, by offset.
    keys: dict[int, bytes] = field(default_factory=dict)


class Fetched:
    """One partition's records for a round, in pieces, with only what its source needs of them."""

    def __init__(self, source: Source) -> None:
        self.pieces: deque[_Piece] = deque()
        self._piece_records = math.inf if source.in_frames else _CHUNK_RECORDS
        self._needs_timestamp = needs_timestamp(source)
        self._takes_tombstones = source.takes_tombstones

    def extend(self, records: Sequence[Any], /) -> None:
        if not self.pieces or len(self.pieces[-1].values) >= self._piece_records:
            self.pieces.append(_Piece(range(records[0].offset, records[0].offset)))
        piece, end = self.pieces[-1], records[-1].offset + 1
        if isinstance(piece.offsets, range) and end - piece.offsets.stop == len(records):
            piece.offsets = range(piece.offsets.start, end)
        else:
            if isinstance(piece.offsets, range):
                piece.offsets = array("q", piece.offsets)
            piece.offsets.fromlist([record.offset for record in records])
        piece.values += framed_values(records)
        if self._needs_timestamp:
            piece.timestamps.fromlist([record.timestamp for record in records])
        if self._takes_tombstones:
            for record in records:
                if record.value is None and record.key:
                    piece.keys[record.offset] = _framed(record.key, record.headers, "__key_schema_id")


class SourceDecoder:
    def __init__(self, job: str, source: Source, settings: Settings, status: WorkerStatus) -> None:
        self.decoder = decoder_for(source.schema, settings, in_frames=source.in_frames)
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

    async def prepare_all(self, fetched: Iterable[Fetched]) -> bool:
        """As `prepare`, for all of a round's records. A later call could push their schemas out."""
        if isinstance(self.decoder, TextDecoder):
            return True
        pieces = [piece for each in fetched for piece in each.pieces]
        values = list(chain.from_iterable(piece.values for piece in pieces))
        return await self.prepare(values, [key for piece in pieces for key in piece.keys.values()])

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
        """Lazy, so that it runs in the agent's thread, and only one chunk's rows exist at a time."""
        while fetched.pieces:
            piece, layout = fetched.pieces.popleft(), self.decoder.layout
            is_large = len(piece.values) > _CHUNK_RECORDS
            if isinstance(layout, FrameLayout) and is_large and not layout.takes(len(piece.values)):
                # A reader's first records become rows, so they make a chunk of their own.
                fetched.pieces.appendleft(
                    _Piece(piece.offsets[_CHUNK_RECORDS:], values=piece.values[_CHUNK_RECORDS:])
                )
                piece = _Piece(piece.offsets[:_CHUNK_RECORDS], values=piece.values[:_CHUNK_RECORDS])
            offsets, timestamps = piece.offsets, piece.timestamps.tolist()
            chunk = self.decoder.decode(self._topic, partition, offsets, piece.values, now_ms, timestamps)
            if self._tombstones and piece.keys:
                self._tombstones.add_to(chunk, piece.keys)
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
