"""Finds the schema of each framed value, and hands the decoded objects to the layout."""

from __future__ import annotations

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from adflow.errors import UnavailableError
from adflow.formats.decoder import Decoder
from adflow.formats.mapping import option, split_list
from adflow.formats.record import Record
from adflow.formats.records import Layout, OnDemand
from adflow.formats.registry.avro import AvroReader
from adflow.formats.registry.client import ForbiddenError, Registered, RegistryClient
from adflow.formats.registry.encryption import Encryption, encrypting_rules, json_members
from adflow.formats.registry.protobuf import ProtobufReader
from adflow.formats.rejects import RejectError, quote
from adflow.formats.shapes import MIN_LINES_OF_SHAPE, Columns, sample_of
from adflow.formats.values import FRAME_BYTES, MAX_RECORD_BYTES, framing_of, schema_id, unframe
from adflow.lazy import np, pl
from adflow.settings import Settings

# Once a batch has this many ids that the registry lacks, its other new ids are not looked up.
MAX_MISSES = 64
MAX_SCHEMAS = 1000
# How long an id counts as missing before the registry is asked again.
MISSING_S = 10
_AT_ONCE = 8


class _Reader(NamedTuple):
    # Takes what follows a value's frame, and may raise anything if that is broken.
    read: Callable[[bytes], Record]
    # Takes many of those, and gives the ones that are plainly whole.
    read_columns: Callable[[pl.Series], Iterable[Columns]] = lambda bodies: ()


class _Miss(NamedTuple):
    problem: str
    at_s: float


class RegistryDecoder(Decoder):
    """Values that are not framed are read as text or JSON. Raises UserError on a bad setting."""

    needs_schemas = True

    def __init__(
        self, layout: Layout, settings: Settings, *, all_fields: bool = False, part: str = "value"
    ) -> None:
        super().__init__(layout)
        topic = option(layout.schema, settings, "topic")
        self._client = RegistryClient(settings, topic and f"{topic}-{part}")
        self._needed: Callable[[Iterable[str]], list[str]] = (
            list if all_fields else layout.parser.mapping.needed_keys
        )
        self._with_zero = _compared_with_zero(option(layout.schema, settings, "where"))
        # By frame. An id's schema never changes, so it is fetched once.
        self._readers: dict[bytes, _Reader] = {}
        self._misses: dict[bytes, _Miss] = {}

    async def prepare(self, values: Sequence[bytes | None]) -> None:
        others = [
            value for value in values if value and value[:FRAME_BYTES] not in self._readers and value[0] < 2
        ]
        new = [
            frame
            for frame in set(map(framing_of, others)) - self._readers.keys()
            if frame and not _is_negative(frame)
        ]
        if not new:
            return
        frames = Counter([framing_of(value) for value in values if value])
        for known in (self._readers, self._misses):
            for frame in list(known)[:-MAX_SCHEMAS]:
                if frame not in frames:
                    del known[frame]
        # Real ids recur and are small, so they come before the made-up ones.
        new.sort(key=lambda frame: (-frames[frame], frame))
        examples = {framing_of(value): value for value in values if value}
        misses, forbidden = 0, {}
        for start in range(0, min(len(new), MAX_SCHEMAS), _AT_ONCE):
            group = new[start : start + _AT_ONCE]
            lookups = [self._learn(frame, examples[frame]) for frame in group]
            for frame, failure in zip(
                group, await asyncio.gather(*lookups, return_exceptions=True), strict=True
            ):
                if isinstance(failure, ForbiddenError):
                    forbidden[frame] = failure
                elif failure:
                    raise failure
            misses += sum(frame not in self._readers for frame in group)
            if misses >= MAX_MISSES:
                break
        if forbidden and not await self._client.has_rights():
            raise next(iter(forbidden.values()))
        for frame in forbidden:
            self._misses[frame] = _Miss(
                "is not in the registry, or this login may not read it", time.monotonic()
            )

    def open(self, value: bytes | None) -> Record:
        if not (value and (frame := framing_of(value))):
            return value
        if (reader := self._readers.get(frame)) is None:
            return self._unknown(frame)
        if len(value) > MAX_RECORD_BYTES:
            return RejectError("too_large", f"the record is over {MAX_RECORD_BYTES // 1024} KiB")
        try:
            body = reader.read(value[len(frame) :])
        except RejectError as error:
            return RejectError(error.reason, str(error))  # A traceback would hold memory.
        except UnavailableError as error:
            return RejectError("unknown_schema", str(error))
        except Exception as error:  # The libraries raise a dozen kinds on broken bytes.
            return RejectError(
                "bad_body", f"the body does not fit schema {schema_id(frame)}: {_cause(error)}"
            )
        # The layout reads framed JSON itself, and a reject has to keep the frame.
        return value if isinstance(body, bytes) else body

    def _open_all(self, values: Sequence[bytes | None]) -> tuple[Sequence[Record], Iterable[Columns]]:
        return OnDemand(self.open, values), self._columns(values) if len(values) >= MIN_LINES_OF_SHAPE else ()

    def _columns(self, values: Sequence[bytes | None]) -> Iterator[Columns]:
        """The values of the common schemas."""
        for frame in sorted({framing_of(value or b"") for value in sample_of(values)} & self._readers.keys()):
            raw = pl.Series(values, dtype=pl.Binary)
            is_alike = raw.bin.starts_with(frame) & (raw.bin.size() <= MAX_RECORD_BYTES)
            if is_alike.any():
                for columns in self._readers[frame].read_columns(raw.filter(is_alike).bin.slice(len(frame))):
                    yield columns._replace(indexes=is_alike.arg_true().to_numpy()[columns.indexes])

    async def _learn(self, frame: bytes, example: bytes) -> None:
        if frame in self._misses and time.monotonic() - self._misses[frame].at_s < MISSING_S:
            return
        self._misses.pop(frame, None)
        try:
            if registered := await self._client.fetch(schema_id(frame)):
                name, body = f"schema {schema_id(frame)}", example[len(frame) :]
                self._readers[frame] = await asyncio.to_thread(self._reader, name, registered, body)
            else:
                self._misses[frame] = _Miss("is not in the registry", time.monotonic())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            self._misses[frame] = _Miss(f"cannot be used: {_cause(error)}", time.monotonic())

    def _reader(self, name: str, registered: Registered, example: bytes) -> _Reader:
        try:
            encryption = Encryption(name, registered.answer, self.layout)
            if registered.kind == "AVRO":
                avro = AvroReader(registered, self._needed, encryption)
                return _Reader(avro.read, avro.read_columns)
            if registered.kind == "PROTOBUF":
                reader = ProtobufReader(registered, self._needed, encryption, self._with_zero)
                # Only a value says which message of the file is meant, and so which fields are encrypted.
                with suppress(ValueError, EOFError, IndexError):
                    reader.select(example)
                return _Reader(reader.read, reader.read_columns)
            if registered.kind != "JSON":
                raise ValueError(f"is of the type {registered.kind}")
            if encrypting_rules(registered.answer):
                texts = registered.references | {"": registered.text}
                documents = {file: json.loads(text) for file, text in texts.items()}
                encryption.check(("", documents[""], "$"), json_members(documents))
            return _Reader(_read_json, _json_columns)
        except UnavailableError:
            raise
        except Exception as error:  # As many kinds are raised on a broken schema.
            detail = f"{name} cannot be used: {_cause(error)}"
            return _Reader(lambda _: RejectError("unknown_schema", detail))

    def _unknown(self, frame: bytes) -> RejectError:
        if frame in self._misses:
            problem = self._misses[frame].problem
        elif _is_negative(frame):
            problem = "is not in the registry"
        else:
            problem = "was not looked up, as its batch had too many unknown ids; replay it if it is real"
        return RejectError("unknown_schema", f"schema {schema_id(frame)} {problem}")


def _read_json(body: bytes) -> bytes:
    with suppress(RejectError):
        return unframe(bytes(FRAME_BYTES) + body)
    raise ValueError("not a JSON object")


def _json_columns(bodies: pl.Series) -> list[Columns]:
    return [Columns(np.arange(len(bodies)), lambda: bodies).filter(bodies.bin.starts_with(b'{"').to_numpy())]


def _compared_with_zero(where: str) -> set[str]:
    """The last step of each path for which --where accepts a 0, case-folded."""
    names = set()
    for condition in split_list(where):
        path, _, choices = condition.partition("=")
        if "0" in map(str.strip, choices.split("|")):
            names.add(path.rpartition(".")[2].strip().casefold())
    return names


def _is_negative(frame: bytes) -> bool:
    """An id is a signed number, and no registry gives out a negative one."""
    return frame[0] == 0 and frame[1] >= 0x80


def _cause(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "it ends too soon"
    return quote(str(error) or type(error).__name__, 200)
