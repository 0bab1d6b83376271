"""Writes state to topics that the manifest does not name, and then makes it the app's in one transaction.

The writer has the transactional id of shard 0, which also serves as a lock. A worker that joins the group,
or a second command, fences it. From then on it can neither commit nor, as it checks first, delete a topic.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import orjson
from aiokafka import TopicPartition, errors

from adflow.admin.app import App, Offsets
from adflow.admin.moving.snapshot import Page
from adflow.admin.reset import delete_topics, require_stopped
from adflow.engine.batch import TopicRecords
from adflow.engine.state.shard import Changes
from adflow.engine.state.table import Table
from adflow.engine.topology import build_topology
from adflow.errors import UnavailableError
from adflow.runtime.commit import send_records
from adflow.runtime.fencing import Writer, fence_all, writing
from adflow.runtime.kafka.patches import Records
from adflow.runtime.kafka.topics import STATE_KINDS, BatchLimits, describe, ensure_internal_topics, topic_name
from adflow.runtime.manifest import Manifest, trim_manifests
from adflow.settings import Settings

# Kafka aborts a transaction of this writer after 59 s.
_TRANSACTION_S = 5
_TIMEOUT_S = 45
_FENCED = (errors.ProducerFenced, errors.InvalidProducerEpoch, errors.InvalidTxnState)


class Publisher:
    def __init__(self, app: App, writer: Writer) -> None:
        self._app = app
        self._writer = writer
        self._limits = BatchLimits()
        self._manifests = TopicPartition(topic_name(app.settings, "settings"), 0)
        # The offsets that the open transaction has written.
        self._written: dict[TopicPartition, range] = {}

    async def delete_state(self, settings: Settings) -> None:
        """Delete the topics of state that these settings name, which must not be the manifest's."""
        found = await describe(self._app.admin, [topic_name(settings, kind) for kind in STATE_KINDS])
        async with asyncio.timeout(_TIMEOUT_S):
            await self._writer.keep_alive(self._manifests)
        await delete_topics(self._app, [topic for topic, state in found.items() if state != "missing"])

    async def fill(self, settings: Settings, pages: Iterable[Page], tables: Mapping[str, Table]) -> int:
        """Make those topics anew, and give the sum of their ends. `tables` are by their codes."""
        await self.delete_state(settings)
        await ensure_internal_topics(self._app.admin, settings)
        for kind in STATE_KINDS:
            await self._await_partitions(topic_name(settings, kind), settings.partitions)
        ends: Offsets = {}
        commit_at = time.monotonic() + _TRANSACTION_S
        for page in pages:
            table = None if page.is_messages else tables[chr(page.keys[0][0])]
            partition = TopicPartition(topic_name(settings, table.log if table else "shuffle"), page.shard)
            span = await self._send(partition, zip(page.keys, page.values, strict=True), compress=True)
            if table and table.is_archived:
                _, keys, offsets = Changes(table, list(page.keys), list(page.values)).offsets(span.start)
                changelog = TopicPartition(topic_name(settings, "changelog"), page.shard)
                await self._send(changelog, zip(keys, offsets, strict=True), compress=True)
            if time.monotonic() > commit_at:
                ends |= await self._commit()
                commit_at = time.monotonic() + _TRANSACTION_S
        ends |= await self._commit()
        return sum(ends.values())

    async def switch(self, manifest: Manifest, outputs: Sequence[TopicRecords] = ()) -> None:
        """Commit the manifest, together with what the stages emitted on the way to its state."""
        for topic, shard, records in outputs:
            count = len(await self._writer.client.partitions_for(topic))
            await self._send(TopicPartition(topic, shard % count), records)
        span = await self._send(self._manifests, [(None, orjson.dumps(manifest))])
        await self._commit()
        await trim_manifests(self._app.settings, self._app.admin, span.start)

    async def _send(self, partition: TopicPartition, records: Records, compress: bool = False) -> range:
        async with asyncio.timeout(_TIMEOUT_S):
            if not self._written:
                await self._writer.begin()
            span = await send_records(
                self._writer, self._limits, self._app.admin, partition, records, compress
            )
        self._written[partition] = range(self._written.get(partition, span).start, span.stop)
        return span

    async def _commit(self) -> Offsets:
        """Gives the end of each partition that was written, which lies behind the transaction's marker."""
        written, self._written = self._written, {}
        if written:
            async with asyncio.timeout(_TIMEOUT_S):
                await self._writer.commit(written)
                await self._writer.confirm()
        return {partition: span.stop + 1 for partition, span in written.items()}

    async def _await_partitions(self, topic: str, count: int) -> None:
        """The producer may still know an earlier topic of this name."""
        producer = self._writer.client
        async with asyncio.timeout(_TIMEOUT_S):
            while len(await producer.partitions_for(topic)) != count:
                await producer.client.force_metadata_update()
                await asyncio.sleep(0.1)


@asynccontextmanager
async def publishing(app: App) -> AsyncIterator[Publisher]:
    """Refuses while workers run. Inside the block nothing else commits, so read the manifest again there."""
    await require_stopped(app)
    topology = build_topology(app.settings)
    try:
        async with AsyncExitStack() as stack:
            await fence_all(topology)
            async with asyncio.timeout(_TIMEOUT_S):
                writer = await stack.enter_async_context(writing(topology, 0))
            await require_stopped(app)
            yield Publisher(app, writer)
    except TimeoutError:
        raise UnavailableError("Kafka did not answer in time; run the command again") from None
    except (errors.KafkaError, errors.ProducerFenced) as error:
        if isinstance(error, _FENCED) or isinstance(error.__cause__, _FENCED):
            raise UnavailableError(
                "a worker or another command has started meanwhile; stop it, and run this one again"
            ) from None
        raise
