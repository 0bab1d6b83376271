"""Finds the schema of each framed value, and hands the decoded objects to the layout."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from adflow.errors import UnavailableError
from adflow.formats.record import Record
from adflow.formats.records import Layout
from adflow.formats.registry.avro import AvroReader
from adflow.formats.registry.client import Registered, RegistryClient
from adflow.formats.registry.protobuf import ProtobufReader
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Chunk
from adflow.formats.values import FRAME_BYTES, MAX_RECORD_BYTES, unframe
from adflow.settings import Settings

# Once a batch has this many ids that the registry lacks, its other new ids are not looked up.
MAX_MISSES = 64
MAX_SCHEMAS = 1000
# How long an id counts as missing before the registry is asked again.
MISSING_S = 10
_AT_ONCE = 8
# An id is a signed number, and no registry gives out a negative one.
_FIRST_NEGATIVE = b"\0\x80"

# Takes a whole value, and may raise anything if its body is broken.
_Reader = Callable[[bytes], Record]


class _Miss(NamedTuple):
    problem: str
    at_s: float


class RegistryDecoder:
    """Values that are not framed are read as text or JSON. Raises UserError on a bad setting.

    With `all_fields`, objects also have the fields that the mapping does not need, as a sample should.
    """

    def __init__(self, layout: Layout, settings: Settings, *, all_fields: bool = False) -> None:
        self.layout = layout
        self._client = RegistryClient(settings)
        self._needed: Callable[[Iterable[str]], list[str]] = list if all_fields else layout.needed_keys
        # By frame. An id's schema never changes, so it is fetched once.
        self._readers: dict[bytes, _Reader] = {}
        self._misses: dict[bytes, _Miss] = {}

    async def prepare(self, values: Sequence[bytes | None]) -> None:
        """Fetch the schemas that these values need. Raises UnavailableError while the registry is down."""
        frames = Counter([value[:FRAME_BYTES] for value in values if value and not value[0]])
        new = [f for f in frames if f not in self._readers and len(f) == FRAME_BYTES and f < _FIRST_NEGATIVE]
        if not new:
            return
        for known in (self._readers, self._misses):
            for frame in list(known)[:-MAX_SCHEMAS]:
                if frame not in frames:
                    del known[frame]
        # Real ids recur and are small, so they come before the made-up ones.
        new.sort(key=lambda frame: (-frames[frame], frame))
        misses = 0
        for start in range(0, min(len(new), MAX_SCHEMAS), _AT_ONCE):
            group = new[start : start + _AT_ONCE]
            for failure in await asyncio.gather(*map(self._learn, group), return_exceptions=True):
                if failure:
                    raise failure
            misses += sum(frame not in self._readers for frame in group)
            if misses >= MAX_MISSES:
                return

    def decode(
        self,
        source: str,
        partition: int | None,
        offsets: Sequence[int],
        values: Sequence[bytes | None],
        now_ms: int,
        timestamps: Sequence[int] | None = None,
    ) -> Chunk:
        """Give a row, a reject or a skip for each record. This never raises and does no I/O."""
        objects = self.objects(values)
        return self.layout.parse_objects(source, partition, offsets, objects, now_ms, timestamps, values)

    def objects(self, values: Sequence[bytes | None]) -> list[Record]:
        """Each prepared value as an object or a RejectError, or as it came if it is text or JSON."""
        objects: list[Record] = []
        for value in values:
            if not value or value[0] or len(value) < FRAME_BYTES:
                objects.append(value)
            elif (read := self._readers.get(value[:FRAME_BYTES])) is None:
                objects.append(self._unknown(value[:FRAME_BYTES]))
            elif len(value) > MAX_RECORD_BYTES:
                objects.append(RejectError("too_large", f"the record is over {MAX_RECORD_BYTES // 1024} KiB"))
            else:
                try:
                    objects.append(read(value))
                except RejectError as error:
                    objects.append(RejectError(error.reason, str(error)))  # A traceback would hold memory.
                except Exception as error:  # The libraries raise a dozen kinds on broken bytes.
                    detail = f"the body does not fit schema {_id(value)}: {_cause(error)}"
                    objects.append(RejectError("bad_body", detail))
        return objects

    async def _learn(self, frame: bytes) -> None:
        if frame in self._misses and time.monotonic() - self._misses[frame].at_s < MISSING_S:
            return
        self._misses.pop(frame, None)
        try:
            if registered := await self._client.fetch(_id(frame)):
                self._readers[frame] = await asyncio.to_thread(self._reader, _id(frame), registered)
            else:
                self._misses[frame] = _Miss("is not in the registry", time.monotonic())
        except (ValueError, KeyError, TypeError) as error:
            self._misses[frame] = _Miss(f"cannot be used: {_cause(error)}", time.monotonic())

    def _reader(self, schema_id: int, registered: Registered) -> _Reader:
        try:
            if registered.kind == "AVRO":
                return AvroReader(registered, self._needed).read
            if registered.kind == "PROTOBUF":
                return ProtobufReader(registered, self._needed).read
            if registered.kind == "JSON":
                return _read_json
            raise ValueError(f"is of the type {registered.kind}")
        except UnavailableError:
            raise
        except Exception as error:  # As many kinds are raised on a broken schema.
            detail = f"schema {schema_id} cannot be used: {_cause(error)}"
            return lambda _: RejectError("unknown_schema", detail)

    def _unknown(self, frame: bytes) -> RejectError:
        if frame in self._misses:
            problem = self._misses[frame].problem
        elif frame >= _FIRST_NEGATIVE:
            problem = "is not in the registry"
        else:
            problem = "was not looked up, as its batch had too many unknown ids; replay it if it is real"
        return RejectError("unknown_schema", f"schema {_id(frame)} {problem}")


def _read_json(value: bytes) -> bytes:
    """The layout reads framed JSON itself."""
    with suppress(RejectError):
        unframe(value)
        return value
    raise ValueError("not a JSON object")


def _id(value: bytes) -> int:
    return int.from_bytes(value[1:FRAME_BYTES], signed=True)


def _cause(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "it ends too soon"
    return quote(str(error) or type(error).__name__, 200)
