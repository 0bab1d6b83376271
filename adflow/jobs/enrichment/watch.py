"""Loads each file of ADFLOW_RESOURCE_DIR once it has stopped changing, no faster than the job takes it in.

Every worker that sees the folder watches it. The job takes each line once, so two workers that send the same
file only waste effort. To avoid that, every worker but the owner of shard 0 waits a little longer, and sends
nothing while another is making progress.
"""

import asyncio
import hashlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from adflow.admin.check_inputs import judge_sample
from adflow.admin.findings import Finding
from adflow.engine.channel import Channel
from adflow.engine.days.dates import day_of
from adflow.engine.days.day_state import read_day_states
from adflow.engine.state.table import join_key
from adflow.errors import UnavailableError, UserError
from adflow.formats.files import read_file
from adflow.formats.rejects import mostly_rejected
from adflow.formats.schema import Chunk
from adflow.jobs.enrichment.folder import File, hash_content, list_files, scan, stamp_of
from adflow.jobs.enrichment.layouts import resource_schema
from adflow.jobs.enrichment.loading import (
    FILE_BEGIN,
    FILE_END,
    FILE_PAGES,
    FILES,
    LOADING_SHARD,
    SILENCE_MS,
    cut_pages,
)
from adflow.runtime.context import Service, TaskContext
from adflow.settings import Settings

log = logging.getLogger(__name__)

# Other jobs' messages queue behind the pages, so only this many are ever on their way.
_AHEAD_PAGES = 10
_PROGRESS_POLL_S = 0.02

# Each look at the folder stats every file, so a large folder is polled less often, down to once a second.
_POLL_S, _FILES_A_POLL = 0.2, 200
_SETTLE_S = 5.0
# Once a file has lain still this long, so many of its pages are read while it settles.
_EARLY_S, _EARLY_PAGES = 1.0, 40
# A worker waits this long times the number of its first shard, which counts as at most `_MAX_STEPS`.
_HOLD_BACK_S = 1.5
_MAX_STEPS = 4
_RETRY_UNREADABLE_S = 300.0


class FileChangedError(Exception):
    """The file was written to, replaced or deleted while it was being read."""


def read_entries(context: TaskContext, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """How far each of the files has loaded, for those that have ever begun."""
    keys = {join_key("join", name): name for name in names}
    return {keys[key]: entry for key, entry in context.view(context.shards[0]).rows(FILES).load(keys).items()}


class Upload:
    """Sends one file to the job: `begin`, and then `finish` or `give_up`.

    Repeating a step is harmless. Each raises UnavailableError if Kafka or the job does not take it.
    """

    def __init__(self, context: TaskContext, file: File) -> None:
        self.file = file
        self._context = context
        self._schema = resource_schema(context.settings)
        self._first_reject: tuple[bytes | None, str, str] | None = None
        self._pages = cut_pages(self._chunks())

    def read_early(self) -> None:
        """Read the first pages while the file settles, and send nothing. An error is left for `finish`."""
        try:
            self._pages = chain(list(islice(self._pages, _EARLY_PAGES)), self._pages)
        except (UserError, FileChangedError):
            self._pages = cut_pages(self._chunks())

    async def begin(self, digest: str) -> None:
        self._header = {"name": self.file.name, "digest": digest}
        await self._send(FILE_BEGIN, {"stamp": self.file.stamp})

    async def finish(self) -> None:
        """Send every page and the end. Raises FileChangedError, and UserError for an unreadable file."""
        line, starts = 0, deque([0], _AHEAD_PAGES)
        while page := await asyncio.to_thread(next, self._pages, None):
            self._check_unchanged()
            starts.append(page["after"])
            entry, line = await self._wait_for(starts[0]), page["line"]
            if line > entry["line"]:
                await self._send(FILE_PAGES, page)
        self._check_unchanged()
        await self._send(FILE_END, {"line": line})
        self._report(await self._wait_for(line, loaded=True))

    async def give_up(self) -> None:
        await self._send(FILE_END, {"line": None})

    def _chunks(self) -> Iterator[Chunk]:
        settings, now_ms = self._context.settings, int(time.time() * 1000)
        encoding = settings.resource_encoding
        for chunk in read_file(self.file.path, self._schema, settings, encoding=encoding, now_ms=now_ms):
            self._check_unchanged()
            if chunk.rejects and not self._first_reject:
                index, reason, _ = chunk.rejects[0]
                self._first_reject = (None, reason, f"{reason} at line {chunk.offsets[index]}")
            yield chunk

    def _check_unchanged(self) -> None:
        if stamp_of(self.file.path) != self.file.stamp:
            raise FileChangedError

    async def _send(self, channel: Channel[dict[str, Any]], item: dict[str, Any]) -> None:
        await self._context.send(channel, LOADING_SHARD, [self._header | item])

    async def _wait_for(self, line: int, *, loaded: bool = False) -> dict[str, Any]:
        """The file's entry, once the job has got that far."""
        deadline = time.monotonic() + SILENCE_MS / 1000
        while time.monotonic() < deadline:
            entry = read_entries(self._context, [self.file.name]).get(self.file.name, {})
            is_this_content = entry.get("digest") == self._header["digest"]
            if is_this_content and entry["line"] >= line and (entry["state"] == "loaded" or not loaded):
                return entry
            await asyncio.sleep(_PROGRESS_POLL_S)
        raise UnavailableError("the job is not taking its lines in")

    def _report(self, entry: dict[str, Any]) -> None:
        name, rows, rejected = self.file.name, entry["rows"], entry["rejected"]
        first = self._first_reject or (b"", "late", "its day is final")
        if warning := mostly_rejected(self._schema, name, rows + rejected, rejected, first):
            log.warning("%s", warning)
        else:
            log.info("Loaded %s: %s rows, %s rejected", name, f"{rows:,}", f"{rejected:,}")


@dataclass
class _Watched:
    """What the watcher knows of a file since the file last changed."""

    file: File
    since: float
    content: str | None = None
    problem: str | None = None
    not_before: float = 0
    # Two workers may see different files of one name, and must not replace each other's for ever.
    is_sent: bool = False


def watchers(settings: Settings) -> list[Service]:
    if settings.resource_dir is None or "enrichment" not in settings.jobs:
        return []
    return [Watcher(settings, settings.resource_dir).run]


class Watcher:
    """Watches the folder. It remembers the files across rebalances, so that none has to settle again."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self._folder = folder
        self._watched: dict[str, _Watched] = {}
        self._folder_problem: str | None = None
        self._entries: dict[str, dict[str, Any]] = {}
        self._progress_at = 0.0
        self._early: dict[File, Upload] = {}
        shaping: tuple[Any, ...] = (
            settings.resource_fields,
            settings.resource_encoding,
            settings.separator,
            settings.time_format,
            settings.input_zone.key,
        )
        # The hash is stored with each loaded file, so settings added since release 1 count only when set.
        newer = (settings.resource_where, settings.resource_unwrap, settings.resource_format, settings.nulls)
        shaping += newer if any(each is not None for each in newer) else ()
        self._layout = hashlib.sha256(ascii(shaping).encode()).hexdigest()[:8]

    async def run(self, context: TaskContext) -> None:
        self._early.clear()
        while True:
            await self._look(context)
            try:
                await self._load(context, await self._due(context))
            except UnavailableError as error:
                log.warning("Loading resource files will be tried again: %s", error)
            await self._read_early(context)
            problems = [self._folder_problem, *(each.problem for each in self._watched.values())]
            context.notes["resources"] = {
                "folder": str(self._folder),
                "problems": list(filter(None, problems)),
            }
            await asyncio.sleep(_POLL_S * min(5, 1 + len(self._watched) // _FILES_A_POLL))

    async def _look(self, context: TaskContext) -> None:
        try:
            files, self._folder_problem = await asyncio.to_thread(scan, self._folder), None
        except UserError as error:
            files, problem = [], f"{error}; check ADFLOW_RESOURCE_DIR"
            if problem != self._folder_problem:
                log.warning("%s", problem)
            self._folder_problem = problem
        now, before = time.monotonic(), {each.file: each for each in self._watched.values()}
        self._watched = {file.name: before.get(file) or _Watched(file, now) for file in files}
        if (entries := read_entries(context, self._watched)) != self._entries:
            self._entries, self._progress_at = entries, now

    async def _read_early(self, context: TaskContext) -> None:
        """Reading takes longer than loading, so the first new file is read while it settles."""
        now = time.monotonic()
        new = [
            each.file
            for name, each in self._watched.items()
            if _EARLY_S <= now - each.since < 2 * _SETTLE_S
            and self._entries.get(name, {}).get("stamp") != each.file.stamp
            and not (each.is_sent or each.problem or context.shards[0])
        ]
        self._early = {file: upload for file, upload in self._early.items() if file in new}
        if new and not self._early:
            self._early[new[0]] = Upload(context, new[0])
            await asyncio.to_thread(self._early[new[0]].read_early)

    async def _due(self, context: TaskContext) -> list[_Watched]:
        """The files to load now."""
        now, hold_back_s = time.monotonic(), min(context.shards[0], _MAX_STEPS) * _HOLD_BACK_S
        if hold_back_s and now < self._progress_at + 5 * _POLL_S + hold_back_s:
            return []
        due, is_settling = [], False
        for watched in self._watched.values():
            if now < watched.since + _SETTLE_S + hold_back_s:
                is_settling = True
            elif now >= watched.not_before:
                try:
                    if not await self._is_loaded(context, watched):
                        due.append(watched)
                except UserError as error:
                    self._fail(watched, error)
        # Files that come together load together, so that a waiting event gets the row that wins among them.
        if is_settling and all(now < each.since + 2 * _SETTLE_S + hold_back_s for each in due):
            return []
        return due

    async def _is_loaded(self, context: TaskContext, watched: _Watched) -> bool:
        entry = self._entries.get(watched.file.name, {"digest": "", "stamp": None})
        if watched.is_sent and entry["digest"]:
            return True
        content, _, layout = entry["digest"].partition("-")
        if watched.content is None:
            is_known = entry["stamp"] == watched.file.stamp
            watched.content = content if is_known else await asyncio.to_thread(hash_content, watched.file)
        if content != watched.content or entry["state"] != "loaded":
            return False
        if layout == self._layout:
            return True
        # Changed settings may read the file differently, so it is loaded again unless its days are final.
        day_states = read_day_states(context.view(context.shards[0]), "join")
        return day_states.get(day_of(entry["newest_ms"], context.settings.zone), "open") != "open"

    async def _load(self, context: TaskContext, due: Sequence[_Watched]) -> None:
        uploads = [self._early.pop(each.file, Upload(context, each.file)) for each in due]
        for watched, upload in zip(due, uploads, strict=True):
            await upload.begin(f"{watched.content}-{self._layout}")
        for watched, upload in zip(due, uploads, strict=True):
            try:
                await upload.finish()
                watched.is_sent, watched.problem = True, None
            except UnavailableError:
                raise
            except UserError as error:
                self._fail(watched, error)
                await upload.give_up()
            except FileChangedError:
                await upload.give_up()

    @staticmethod
    def _fail(watched: _Watched, error: UserError) -> None:
        if watched.problem != str(error):
            log.warning("Not loaded: %s", error)
        watched.problem, watched.not_before = str(error), time.monotonic() + _RETRY_UNREADABLE_S


SERVICES = watchers


async def check(settings: Settings) -> AsyncIterator[Finding]:
    if not settings.resource_dir:
        return
    files = list_files(settings.resource_dir)
    if not files:
        yield Finding("ok", "resource files", f"none in {settings.resource_dir} yet")
        return
    schema, now_ms = resource_schema(settings), int(time.time() * 1000)
    chunks = read_file(files[-1], schema, settings, encoding=settings.resource_encoding, now_ms=now_ms)
    yield judge_sample(f"file {files[-1].name}", schema, list(islice(chunks, 2)), settings)
