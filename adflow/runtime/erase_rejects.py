"""Takes forgotten users' records out of the rejects topic. The worker that holds shard 0 does it.

Kafka deletes only from the start of a partition. So all the rejects up to the user's last one are written
again, with the user's blanked, and are then deleted. A failure in between leaves some twice, and loses none.
"""

import asyncio
import logging
from collections.abc import Collection
from dataclasses import replace
from itertools import islice

import orjson
from aiokafka import TopicPartition, errors
from aiokafka.admin import RecordsToDelete

from adflow.engine.access.forget import (
    REJECTS_TO_ERASE,
    TOPIC_ERASED,
    blanked,
    is_binary,
    mentioned,
    user_column,
    value_of,
)
from adflow.engine.rejects import rejects_topic
from adflow.engine.topology import Topology
from adflow.errors import UserError
from adflow.formats.decoder import decoder_for
from adflow.runtime import tasks
from adflow.runtime.context import TaskContext
from adflow.runtime.kafka.clients import connected, new_admin, new_producer, send_again
from adflow.runtime.kafka.reader import read_range, reading
from adflow.runtime.kafka.topics import ensure_topic
from adflow.settings import Settings

log = logging.getLogger(__name__)

_POLL_S = 0.5
_RETRY_S = 30
_USERS_AT_ONCE = 500
# Few enough that the rounds, which share the loop, are not held up.
_RECORDS_AT_ONCE = 500
# A shorter id may as well be another record's ad, city or minute.
_UNMISTAKABLE_CHARACTERS = 8
# No setting makes such a record usable, so blanking one that is not the user's loses no count.
_BEYOND_REPLAY = ("bad_encoding", "bad_json", "too_large")


async def erase_rejects(context: TaskContext) -> None:
    while 0 in context.shards:
        await asyncio.sleep(_POLL_S)
        if due := dict(islice(context.view(0).rows(REJECTS_TO_ERASE).scan(), _USERS_AT_ONCE)):
            try:
                await _rewrite(context.settings, RejectMatcher(context.topology, due))
                await context.send(TOPIC_ERASED, 0, list(due.items()))
            except (UserError, errors.KafkaError, TimeoutError) as error:
                log.warning("The rejects topic still holds forgotten users: %s", tasks.explain(error))
                await asyncio.sleep(_RETRY_S)


class RejectMatcher:
    """Finds the rejects of some users. Another user's must stay, since a replay may yet count them."""

    def __init__(self, topology: Topology, users: Collection[str]) -> None:
        self._users = users
        # By stage: a decoder that takes any text for every field, and the place of the user in its rows.
        self._readers = {}
        for name, stage in topology.stages.items():
            if stage.source and (column := user_column(schema := stage.source.schema)) is not None:
                fields = [replace(field, kind="note", required=False) for field in schema.fields]
                fields[column] = schema.fields[column]
                further = [replace(field, kind="note") for field in schema.further]
                lenient = replace(schema, fields=tuple(fields), further=tuple(further))
                self._readers[name] = decoder_for(lenient, topology.settings), column

    async def blank(self, line: bytes | None) -> bytes | None:
        """The line of the rejects topic without its value if that is one of the users', and else None."""
        try:
            reject = orjson.loads(line or b"")
            value, named = value_of(reject), mentioned(reject, self._users)
            reader, reason = self._readers.get(reject["stage"]), reject["reason"]
        except (ValueError, TypeError, KeyError, AttributeError):
            return None  # Anyone can write to a topic.
        is_theirs = any(len(user) >= _UNMISTAKABLE_CHARACTERS or reason in _BEYOND_REPLAY for user in named)
        if reader and not is_theirs and (named or is_binary(reject)):
            decoder, column = reader
            await decoder.prepare([value])
            rows = decoder.decode("", 0, [0], [value], 0).rows
            is_theirs = any(row[column] in self._users for row in rows)
        return orjson.dumps(blanked(reject)) if is_theirs else None


async def _rewrite(settings: Settings, matcher: RejectMatcher) -> None:
    topic = rejects_topic(settings)
    async with (
        connected(settings, new_admin(settings)) as admin,
        connected(settings, new_producer(settings)) as producer,
        reading(settings) as reader,
    ):
        partitions = [TopicPartition(topic, n) for n in range(await ensure_topic(admin, settings, topic))]
        starts, ends = await reader.offsets(partitions, "start"), await reader.offsets(partitions, "end")
        cuts = {}
        async for partition, records in read_range(reader, starts, ends, _RECORDS_AT_ONCE):
            for record in records:
                if await matcher.blank(record.value):
                    cuts[partition] = record.offset + 1
            await asyncio.sleep(0)
        for partition, cut in cuts.items():
            # This deletes nothing. It fails if deleting is forbidden, before anything is written twice.
            await admin.delete_records({partition: RecordsToDelete(starts[partition])})
            start, end = {partition: starts[partition]}, {partition: cut}
            async for _, records in read_range(reader, start, end, _RECORDS_AT_ONCE):
                again = [(await matcher.blank(r.value) or r.value, r.key, r.timestamp) for r in records]
                await send_again(producer, partition, [record for record in again if record[0]])
            await admin.delete_records({partition: RecordsToDelete(cut)})
