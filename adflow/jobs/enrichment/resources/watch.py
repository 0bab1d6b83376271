"""Loads each file of ADFLOW_RESOURCE_DIR once it has stopped changing.

Every worker that sees the folder watches it. The job takes each line once, so two workers that send the same
file only waste effort. To avoid that, every worker but the owner of shard 0 waits a little longer, and sends
nothing while another is making progress.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adflow.engine.days.dates import day_of
from adflow.engine.days.day_state import read_day_states
from adflow.errors import UnavailableError, UserError
from adflow.jobs.enrichment.resources.folder import File, hash_content, scan
from adflow.jobs.enrichment.resources.upload import FileChangedError, Upload, read_entries
from adflow.runtime.task_context import Service, TaskContext
from adflow.settings import Settings

log = logging.getLogger(__name__)

_POLL_S = 1.0
_SETTLE_S = 5.0
# A worker holds back by this much for each step from shard 0 to its first shard, up to a few steps.
_HOLD_BACK_S = 1.5
_MAX_STEPS = 4
_RETRY_UNREADABLE_S = 300.0


@dataclass
class _Sighting:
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
        self._sightings: dict[str, _Sighting] = {}
        self._folder_problem: str | None = None
        self._entries: dict[str, dict[str, Any]] = {}
        self._progress_at = 0.0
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
        while True:
            await self._look(context)
            try:
                await self._load(context, await self._due(context))
            except UnavailableError as error:
                log.warning("Loading resource files will be tried again: %s", error)
            problems = [self._folder_problem, *(each.problem for each in self._sightings.values())]
            context.notes["resources"] = {
                "folder": str(self._folder),
                "problems": list(filter(None, problems)),
            }
            await asyncio.sleep(_POLL_S)

    async def _look(self, context: TaskContext) -> None:
        try:
            files, self._folder_problem = await asyncio.to_thread(scan, self._folder), None
        except UserError as error:
            files, problem = [], f"{error}; check ADFLOW_RESOURCE_DIR"
            if problem != self._folder_problem:
                log.warning("%s", problem)
            self._folder_problem = problem
        now, before = time.monotonic(), {each.file: each for each in self._sightings.values()}
        self._sightings = {file.name: before.get(file) or _Sighting(file, now) for file in files}
        if (entries := read_entries(context, self._sightings)) != self._entries:
            self._entries, self._progress_at = entries, now

    async def _due(self, context: TaskContext) -> list[_Sighting]:
        """The files to load now."""
        now, hold_back_s = time.monotonic(), min(context.shards[0], _MAX_STEPS) * _HOLD_BACK_S
        if hold_back_s and now < self._progress_at + _POLL_S + hold_back_s:
            return []
        due, is_settling = [], False
        for sighting in self._sightings.values():
            if now < sighting.since + _SETTLE_S + hold_back_s:
                is_settling = True
            elif now >= sighting.not_before:
                try:
                    if not await self._is_loaded(context, sighting):
                        due.append(sighting)
                except UserError as error:
                    self._fail(sighting, error)
        # Files that come together load together, so that a waiting event gets the row that wins among them.
        if is_settling and all(now < each.since + 2 * _SETTLE_S + hold_back_s for each in due):
            return []
        return due

    async def _is_loaded(self, context: TaskContext, sighting: _Sighting) -> bool:
        entry = self._entries.get(sighting.file.name, {"digest": "", "stamp": None})
        if sighting.is_sent and entry["digest"]:
            return True
        content, _, layout = entry["digest"].partition("-")
        if sighting.content is None:
            is_known = entry["stamp"] == sighting.file.stamp
            sighting.content = content if is_known else await asyncio.to_thread(hash_content, sighting.file)
        if content != sighting.content or entry["state"] != "loaded":
            return False
        if layout == self._layout:
            return True
        # Changed settings may read the file differently, so it is loaded again unless its days are final.
        day_states = read_day_states(context.view(context.shards[0]), "join")
        return day_states.get(day_of(entry["newest_ms"], context.settings.zone), "open") != "open"

    async def _load(self, context: TaskContext, due: Sequence[_Sighting]) -> None:
        uploads = [Upload(context, each.file, f"{each.content}-{self._layout}") for each in due]
        for upload in uploads:
            await upload.begin()
        for sighting, upload in zip(due, uploads, strict=True):
            try:
                await upload.finish()
                sighting.is_sent, sighting.problem = True, None
            except UnavailableError:
                raise
            except UserError as error:
                self._fail(sighting, error)
                await upload.give_up()
            except FileChangedError:
                await upload.give_up()

    @staticmethod
    def _fail(sighting: _Sighting, error: UserError) -> None:
        if sighting.problem != str(error):
            log.warning("Not loaded: %s", error)
        sighting.problem, sighting.not_before = str(error), time.monotonic() + _RETRY_UNREADABLE_S
