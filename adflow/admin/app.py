"""An app as Kafka knows it, seen from outside its workers."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.errors import UnavailableError, UserError
from adflow.runtime import failures
from adflow.runtime.follow import read_range
from adflow.runtime.kafka.clients import connected, new_admin
from adflow.runtime.kafka.reader import Reader, reading
from adflow.runtime.kafka.topics import describe, topic_name
from adflow.runtime.kafka.transactions import retrying
from adflow.runtime.manifest import FORMAT_VERSION, find_manifest, require_whole
from adflow.settings import Settings

Offsets = dict[TopicPartition, int]

_COORDINATOR_WAIT_S = 30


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
        count = (await describe(self.admin, [topic]))[topic]
        if count == "forbidden":
            raise errors.TopicAuthorizationFailedError(topic)
        return [TopicPartition(topic, number) for number in range(count if isinstance(count, int) else 0)]

    def shards_of(self, kind: str) -> list[TopicPartition]:
        topic = topic_name(self.settings, kind)
        return [TopicPartition(topic, shard) for shard in range(self.settings.partitions)]

    async def starts(self, partitions: Collection[TopicPartition]) -> Offsets:
        return await self._offset_reader.offsets(partitions, "start")

    async def ends(self, partitions: Collection[TopicPartition]) -> Offsets:
        """Each end lies after every record of every transaction that has committed."""
        return await self._offset_reader.offsets(partitions, "end")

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

    async def read_topic(self, topic: str) -> AsyncIterator[Any]:
        partitions = await self.partitions(topic)
        async for _, records in self.read(await self.starts(partitions), await self.ends(partitions)):
            for record in records:
                yield record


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
        raise UnavailableError(failures.explain(error)) from None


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
