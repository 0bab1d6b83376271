"""An app as Kafka knows it, seen from outside its workers: its topics, its manifest and its calendar."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import orjson
from aiokafka import TopicPartition, errors

from adflow.engine.days.closer import CALENDAR, CLOSED_THROUGH, deadlines
from adflow.engine.days.dates import name_days
from adflow.engine.state.table import split_key
from adflow.errors import UnavailableError, UserError
from adflow.registry import JOBS
from adflow.runtime import tasks
from adflow.runtime.kafka.clients import connected, new_admin
from adflow.runtime.kafka.reader import Reader, read_on, read_range, reading
from adflow.runtime.kafka.topics import describe, partitions_of, topic_name
from adflow.runtime.kafka.transactions import retrying
from adflow.runtime.manifest import (
    FORMAT_VERSION,
    Manifest,
    append_manifest,
    find_manifest,
    last_record,
    no_such_app,
    require_whole,
)
from adflow.settings import Settings

Offsets = dict[TopicPartition, int]

_COORDINATOR_WAIT_S = _DELETE_WAIT_S = 30

EXPIRED = ("expire", "expired")
FINAL = ("final", *EXPIRED)


@dataclass
class App:
    # The pinned settings are the stored ones, whatever the environment says.
    settings: Settings
    admin: Any
    # This reader fetches nothing. Kafka tells it the true end of a partition, even during a transaction.
    _offset_reader: Reader
    # None if no worker has ever started under this name.
    epoch: str | None = None

    async def partitions(self, topic: str) -> list[TopicPartition]:
        return await partitions_of(self.admin, topic)

    def shards_of(self, kind: str) -> list[TopicPartition]:
        topic = topic_name(self.settings, kind)
        return [TopicPartition(topic, shard) for shard in range(self.settings.partitions)]

    async def starts(self, partitions: Collection[TopicPartition]) -> Offsets:
        return await self._offset_reader.offsets(partitions, "start")

    async def ends(self, partitions: Collection[TopicPartition]) -> Offsets:
        """Each end lies after every record of every transaction that has committed."""
        return await self._offset_reader.offsets(partitions, "end")

    async def bounds(self, topic: str) -> tuple[Offsets, Offsets]:
        """The start and the end of each of the topic's partitions."""
        partitions = await self.partitions(topic)
        return await self.starts(partitions), await self.ends(partitions)

    async def require_stopped(self) -> None:
        if count := await self.count_workers():
            raise UserError(
                f"the app {self.settings.app_id} has running workers ({count}); stop them first. "
                "Kafka takes 10 s to notice one that was killed"
            )

    async def count_workers(self) -> int:
        """A new Kafka has no coordinator of groups until a moment after it is first asked for one."""
        try:
            return await asyncio.wait_for(retrying(self._count_workers), _COORDINATOR_WAIT_S)
        except TimeoutError:
            raise UnavailableError(f"Kafka has no coordinator for the group {self.settings.app_id}") from None

    async def _count_workers(self) -> int:
        [response] = await self.admin.describe_consumer_groups([self.settings.app_id])
        [group] = response.to_object()["groups"]
        error = errors.for_code(group["error_code"])
        if error not in (errors.NoError, errors.GroupIdNotFound):
            raise error(self.settings.app_id)
        return len(group["members"])

    async def read(self, starts: Offsets, ends: Offsets) -> AsyncGenerator[tuple[TopicPartition, list[Any]]]:
        """The committed records from each start up to its end."""
        if any(start < ends[partition] for partition, start in starts.items()):
            async with reading(self.settings) as reader:
                async for run in read_range(reader, starts, ends):
                    yield run

    async def read_topic(self, topic: str) -> AsyncGenerator[Any]:
        """The committed records that the topic has now. A missing topic has none."""
        async with aclosing(self.read(*await self.bounds(topic))) as runs:
            async for _, records in runs:
                for record in records:
                    yield record

    async def delete_topics(self, topics: list[str]) -> None:
        if not topics:
            return
        for topic, code in (await self.admin.delete_topics(topics)).topic_error_codes:
            if (error := errors.for_code(code)) not in (errors.NoError, errors.UnknownTopicOrPartitionError):
                raise error(topic)
        # A worker that starts next must not find a topic that is about to vanish.
        for _ in range(_DELETE_WAIT_S * 10):
            if set((await describe(self.admin, topics)).values()) == {"missing"}:
                return
            await asyncio.sleep(0.1)
        raise UnavailableError(
            "Kafka has not finished deleting the topics; wait for that before starting a worker"
        )

    async def last_record(self) -> Manifest | None:
        """The app's manifest, or what a reset has left."""
        has_topic = await self.partitions(topic_name(self.settings, "settings"))
        return await last_record(self.settings) if has_topic else None

    async def calendar(self) -> "Calendar | None":
        """None if Kafka holds no such app, or not its changelog."""
        if not (self.epoch and await self.partitions(topic_name(self.settings, "changelog"))):
            return None
        async with following_calendar(self.settings) as reader:
            return await reader.read()


@asynccontextmanager
async def open_app(settings: Settings, *, older_format: bool = False) -> AsyncIterator[App]:
    """A Kafka error in the block becomes a UserError. So does an older format, unless it is allowed.

    A half-restored app counts as one of an older format.
    """
    # aiokafka would log each failure that it goes on to retry or to raise.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    try:
        async with (
            connected(settings, new_admin(settings)) as admin,
            reading(settings, isolation_level="read_uncommitted") as offset_reader,
        ):
            app = App(settings, admin, offset_reader)
            await _apply_manifest(app, older_format=older_format)
            yield app
    except errors.KafkaError as error:
        raise UnavailableError(tasks.explain(error)) from None


async def _apply_manifest(app: App, *, older_format: bool) -> None:
    has_topic = await app.partitions(topic_name(app.settings, "settings"))
    if not (stored := has_topic and await find_manifest(app.admin, app.settings)):
        return
    if not older_format:
        require_whole(app.settings, stored)
    if stored["format"] < FORMAT_VERSION and not older_format:
        raise UserError(
            f"the app {app.settings.app_id} was stored by an older adflow; start a worker of this version, "
            "which migrates it"
        )
    app.epoch = stored["epoch"]
    app.settings = app.settings.model_copy(update={name: stored[name] for name in ("timezone", "partitions")})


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


async def shorten(settings: Settings, days: dict[str, float], confirm: Callable[[list[str]], None]) -> None:
    """Let workers start with these values of keep_days or history_days. `confirm` raises to stop it."""
    async with open_app(settings) as app:
        if (manifest := await find_manifest(app.admin, settings)) is None:
            raise no_such_app(settings)
        allowed = manifest.get("shortened", {}) | days
        shortened = settings.model_copy(update=manifest.get("retention", {}) | allowed)
        calendar, now_ms, lines = await app.calendar() or Calendar(), time.time() * 1000, []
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
