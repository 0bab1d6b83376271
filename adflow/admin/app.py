"""An app as Kafka knows it, seen from outside its workers."""

import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import orjson
from aiokafka import TopicPartition, errors

from adflow.errors import UnavailableError, UserError
from adflow.runtime import failures
from adflow.runtime.follow import read_on
from adflow.runtime.kafka.clients import connected, new_admin
from adflow.runtime.kafka.reader import Reader, reading
from adflow.runtime.kafka.topics import describe, topic_name
from adflow.runtime.manifest import FORMAT_VERSION
from adflow.settings import Settings

Offsets = dict[TopicPartition, int]


@dataclass
class App:
    # With the pinned settings as the app has them, whatever the environment says.
    settings: Settings
    admin: Any
    # Fetches nothing, and is told the true end of a partition even while a transaction is open.
    _asker: Reader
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
        return await self._asker.offsets(partitions, "start")

    async def ends(self, partitions: Collection[TopicPartition]) -> Offsets:
        """Past all of every transaction that has committed."""
        return await self._asker.offsets(partitions, "end")

    async def count_workers(self) -> int:
        [response] = await self.admin.describe_consumer_groups([self.settings.app_id])
        [group] = response.to_object()["groups"]
        error = errors.for_code(group["error_code"])
        if error not in (errors.NoError, errors.GroupIdNotFound):
            raise error(self.settings.app_id)
        return len(group["members"])

    async def read(self, starts: Offsets, ends: Offsets) -> AsyncIterator[tuple[TopicPartition, list[Any]]]:
        """The committed records from each start up to its end."""
        if wanted := {p: start for p, start in starts.items() if start < ends[p]}:
            async with reading(self.settings) as reader:
                reader.assign(wanted)
                async for partition, records in read_on(reader, {p: ends[p] for p in wanted}):
                    yield partition, [record for record in records if record.offset < ends[partition]]

    async def read_topic(self, topic: str) -> AsyncIterator[Any]:
        partitions = await self.partitions(topic)
        async for _, records in self.read(await self.starts(partitions), await self.ends(partitions)):
            for record in records:
                yield record


@asynccontextmanager
async def open_app(settings: Settings) -> AsyncIterator[App]:
    """A Kafka error in the block becomes a UserError."""
    # It logs each failure that it goes on to retry or to raise.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    try:
        async with (
            connected(settings, new_admin(settings)) as admin,
            reading(settings, isolation_level="read_uncommitted") as asker,
        ):
            app = App(settings, admin, asker)
            await _take_pinned(app)
            yield app
    except errors.KafkaError as error:
        raise UnavailableError(failures.explain(error)) from None


async def _take_pinned(app: App) -> None:
    topic = topic_name(app.settings, "settings")
    for record in [record async for record in app.read_topic(topic)][:1]:
        try:
            stored = orjson.loads(record.value)
            app.epoch, version = stored["epoch"], stored["format"]
        except (ValueError, TypeError, KeyError):
            raise UserError(f"the topic {topic} is not adflow's; check ADFLOW_APP_ID") from None
        if version != FORMAT_VERSION:
            raise UserError(f"the app {app.settings.app_id} was stored by a newer adflow; upgrade this one")
        pinned = {name: stored[name] for name in ("timezone", "partitions")}
        app.settings = app.settings.model_copy(update=pinned)
