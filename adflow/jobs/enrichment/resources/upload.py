"""Sends one resource file to the job, no faster than the job takes it in."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any

from adflow.engine.channel import Channel, Item
from adflow.engine.state.table import join_key
from adflow.errors import UnavailableError
from adflow.formats.files import read_file
from adflow.formats.rejects import mostly_rejected
from adflow.formats.schema import Chunk
from adflow.jobs.enrichment import channels
from adflow.jobs.enrichment.layouts import resource_schema
from adflow.jobs.enrichment.loading import SILENCE_MS
from adflow.jobs.enrichment.pages import cut_pages
from adflow.jobs.enrichment.resources.folder import File, stamp_of
from adflow.jobs.enrichment.tables import FILES
from adflow.runtime.task_context import TaskContext

log = logging.getLogger(__name__)

# Other jobs' messages queue behind the pages, so only this many lines are ever on their way.
_AHEAD_LINES = 80_000
_PAGES_A_SEND = 20
_POLL_S = 0.02


class FileChangedError(Exception):
    """The file was written to, replaced or deleted while it was being read."""


def read_entries(context: TaskContext, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """How far each of the files has loaded, for those that have ever begun."""
    keys = {join_key("join", name): name for name in names}
    return {keys[key]: entry for key, entry in context.view(context.shards[0]).rows(FILES).load(keys).items()}


class Upload:
    """Repeating any step is harmless. Each raises UnavailableError if Kafka or the job does not take it."""

    def __init__(self, context: TaskContext, file: File, digest: str) -> None:
        self.file = file
        self._context = context
        self._header = {"name": file.name, "digest": digest}
        self._schema = resource_schema(context.settings)
        self._first_reject: tuple[bytes | None, str, str] | None = None

    async def begin(self) -> None:
        await self._send(channels.FILE_BEGIN, [self._header | {"stamp": self.file.stamp}])

    async def finish(self) -> None:
        """Also raises FileChangedError, and UserError for a file that cannot be read."""
        pages = cut_pages(self.file.name, self._header["digest"], self._schema, self._chunks())
        line = 0
        while run := await asyncio.to_thread(lambda: list(islice(pages, _PAGES_A_SEND))):
            entry = await self._wait_for(run[0]["after"] - _AHEAD_LINES)
            line = run[-1]["line"]
            if line > entry["line"]:
                await self._send(channels.FILE_PAGES, run)
        await self._send(channels.FILE_END, [self._header | {"line": line}])
        self._report(await self._wait_for(line, loaded=True))

    async def give_up(self) -> None:
        await self._send(channels.FILE_END, [self._header | {"line": None}])

    def _chunks(self) -> Iterator[Chunk]:
        settings, now_ms = self._context.settings, int(time.time() * 1000)
        encoding, last = settings.resource_encoding, 0
        for chunk in read_file(self.file.path, self._schema, settings, encoding=encoding, now_ms=now_ms):
            self._check_unchanged()
            if chunk.rejects and not self._first_reject:
                index, reason, _ = chunk.rejects[0]
                self._first_reject = (None, reason, f"{reason} at line {chunk.offsets[index]}")
            # The job takes each line number once, but numbers start again in each file of an archive, and
            # JSON objects may share a line.
            lines = list(accumulate(chunk.offsets, lambda before, line: max(before + 1, line), initial=last))
            last = lines[-1]
            yield replace(chunk, offsets=lines[1:])
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if stamp_of(self.file.path) != self.file.stamp:
            raise FileChangedError

    async def _send(self, channel: Channel[Item], items: list[Item]) -> None:
        await self._context.send(channel, channels.LOADING_SHARD, items)

    async def _wait_for(self, line: int, *, loaded: bool = False) -> dict[str, Any]:
        """The file's entry, once the job has got that far."""
        deadline = time.monotonic() + SILENCE_MS / 1000
        while time.monotonic() < deadline:
            entry = read_entries(self._context, [self.file.name]).get(self.file.name, {})
            is_this_content = entry.get("digest") == self._header["digest"]
            if is_this_content and entry["line"] >= line and (entry["state"] == "loaded" or not loaded):
                return entry
            await asyncio.sleep(_POLL_S)
        raise UnavailableError("the job is not taking its lines in")

    def _report(self, entry: dict[str, Any]) -> None:
        name, rows, rejected = self.file.name, entry["rows"], entry["rejected"]
        first = self._first_reject or (b"", "late", "its day is final")
        if warning := mostly_rejected(self._schema, name, rows + rejected, rejected, first):
            log.warning("%s", warning)
        else:
            log.info("Loaded %s: %s rows, %s rejected", name, f"{rows:,}", f"{rejected:,}")
