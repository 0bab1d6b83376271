"""An app's calendar, read from its changelog with no worker, and the command that shortens its days."""

import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import orjson
from aiokafka import TopicPartition

from adflow.admin.app import open_app
from adflow.engine.days.closer import CALENDAR, CLOSED_THROUGH, deadlines
from adflow.engine.days.dates import name_days
from adflow.engine.state.table import split_key
from adflow.errors import UserError
from adflow.registry import JOBS
from adflow.runtime.follow import read_on
from adflow.runtime.kafka.reader import Reader, reading
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.manifest import append_manifest, find_manifest
from adflow.settings import Settings

EXPIRED = ("expire", "expired")
FINAL = ("final", *EXPIRED)


@dataclass
class Calendar:
    """The names of the fields are stored, in the manifest that a reset leaves."""

    # By job and day, the row of the table `calendar`.
    entries: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    # By job, the last day through which an operator has closed all.
    through: dict[str, str] = field(default_factory=dict)

    def add(self, keys: Iterable[bytes], values: Iterable[bytes | None]) -> None:
        """Take in stored rows of any tables. The calendar never deletes one of its own."""
        codes = (CALENDAR.code.encode(), CLOSED_THROUGH.code.encode())
        for key, value in zip(keys, values, strict=True):
            if value and key.startswith(codes):
                job, day = split_key(key[1:].decode())
                if chr(key[0]) == CALENDAR.code:
                    self.entries.setdefault(job, {})[day] = orjson.loads(value)
                else:
                    self.through[job] = max(day, self.through.get(job, ""))

    def days(self, job: str, steps: tuple[str, ...] = ()) -> set[str]:
        """The days that the job has had, or only those that have reached one of these steps."""
        return {day for day, row in self.entries.get(job, {}).items() if not steps or row["step"] in steps}

    def is_closed(self, job: str, day: str) -> bool:
        """Whether the day is final or has begun to close, so that a record sent now would be late."""
        step = self.entries.get(job, {}).get(day, {}).get("step", "open")
        return step != "open" or day <= self.through.get(job, "")

    def closed_since(self, earlier: "Calendar") -> list[str]:
        """A line for each job that has closed days which were not final in `earlier`."""
        lines = []
        for job in JOBS:
            days = sorted(
                day for day in self.days(job) - earlier.days(job, FINAL) if self.is_closed(job, day)
            )
            parts = [", ".join(days)] if days else []
            if self.through.get(job, "") > earlier.through.get(job, ""):
                parts.append(f"every day through {self.through[job]}")
            if parts:
                lines.append(f"  {job}: {', and '.join(parts)}")
        return lines


class CalendarReader:
    def __init__(self, settings: Settings, reader: Reader) -> None:
        self._calendar = Calendar()
        self._reader = reader
        self._log = TopicPartition(topic_name(settings, "changelog"), 0)

    async def read(self) -> Calendar:
        """The calendar as it is now. The first call reads the first shard's whole changelog."""
        if not self._reader.positions:
            self._reader.assign(await self._reader.offsets([self._log], "start"))
        async for _, records in read_on(self._reader, await self._reader.offsets([self._log], "end")):
            self._calendar.add([record.key for record in records], [record.value for record in records])
        return self._calendar


@asynccontextmanager
async def following_calendar(settings: Settings) -> AsyncIterator[CalendarReader]:
    async with reading(settings) as reader:
        yield CalendarReader(settings, reader)


async def read_calendar(settings: Settings) -> Calendar:
    async with following_calendar(settings) as reader:
        return await reader.read()


async def shorten(settings: Settings, days: dict[str, float], confirm: Callable[[list[str]], None]) -> None:
    """Let workers start with these values of keep_days or history_days. `confirm` raises to stop it."""
    async with open_app(settings) as app:
        if (manifest := await find_manifest(app.admin, settings)) is None:
            raise UserError(
                f"Kafka at {settings.kafka} holds no app named {settings.app_id}; "
                "give this command the workers' settings, such as ADFLOW_KAFKA and ADFLOW_APP_ID"
            )
        allowed = manifest.get("shortened", {}) | days
        shortened = settings.model_copy(update=manifest.get("retention", {}) | allowed)
        calendar, now_ms, lines = await read_calendar(app.settings), time.time() * 1000, []
        for job, entries in calendar.entries.items():
            closing, expiring = [], []
            for day, entry in sorted(entries.items()):
                closes_ms, expires_ms = deadlines(entry, shortened)
                if closes_ms <= now_ms and entry["step"] == "open":
                    closing.append(day)
                if expires_ms <= now_ms and entry["step"] not in EXPIRED:
                    expiring.append(day)
            if closing:
                lines.append(f"{job}: {name_days(closing)} would become final at once, for good.")
            if expiring:
                lines.append(f"{job}: the results of {name_days(expiring)} would then stay only in MySQL.")
        confirm(lines or ["No day would close or expire at once."])
        # The question may have waited for long, and the workers may have changed the manifest meanwhile.
        if manifest := await find_manifest(app.admin, settings):
            await append_manifest(settings, manifest | {"shortened": allowed})
