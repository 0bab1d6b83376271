"""The settings that shape stored state. The first record of the settings topic holds them for good."""

import uuid
from collections.abc import Mapping
from typing import Any

import orjson
from aiokafka import TopicPartition

from adflow.errors import UnavailableError, UserError
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_consumer, new_producer
from adflow.runtime.kafka.topics import topic_name
from adflow.settings import Settings

# Of table rows, log records and shuffle records alike.
FORMAT_VERSION = 1


async def check_pinned(settings: Settings, partition_counts: Mapping[str, int]) -> str:
    """Refuse settings that differ from the stored ones, and give the app's epoch.

    The epoch is a random id, which tells this app's state from that of an earlier one of the same name.
    """
    ours = {
        "timezone": settings.timezone,
        "partitions": settings.partitions,
        "search_cities": ",".join(sorted(set(settings.search_cities))),
    }
    stored = await _first_record(settings, {"format": FORMAT_VERSION, "epoch": uuid.uuid4().hex, **ours})
    if stored["format"] != FORMAT_VERSION:
        raise UserError(f"the app {settings.app_id} was stored by a newer adflow; upgrade this one")
    for name, value in ours.items():
        if stored[name] != value:
            variable = f"ADFLOW_{name.upper()}"
            raise UserError(
                f"{variable} is {value!r}, but the app {settings.app_id} was stored with {stored[name]!r}; "
                f"set {variable} back, or start afresh with another ADFLOW_APP_ID or with `adflow reset`"
            )
    for topic in (topic_name(settings, kind) for kind in ("shuffle", "changelog", "results")):
        if partition_counts[topic] != settings.partitions:
            raise UserError(
                f"the topic {topic} has {partition_counts[topic]} partitions, not {settings.partitions}; "
                "start afresh with another ADFLOW_APP_ID or with `adflow reset`"
            )
    return str(stored["epoch"])


async def _first_record(settings: Settings, proposal: dict[str, Any]) -> dict[str, Any]:
    partition = TopicPartition(topic_name(settings, "settings"), 0)
    async with connected(settings, new_consumer(settings, fetch_max_wait_ms=50)) as consumer:
        consumer.assign([partition])
        start = (await consumer.beginning_offsets([partition]))[partition]
        if start == (await consumer.end_offsets([partition]))[partition]:
            async with connected(settings, new_producer(settings)) as producer:
                await producer.send_and_wait(partition.topic, orjson.dumps(proposal), partition=0)
        consumer.seek(partition, start)
        records = await consumer.getmany(timeout_ms=REQUEST_TIMEOUT_S * 1000, max_records=1)
    if not records:
        raise UnavailableError(f"Kafka has not served the topic {partition.topic}")
    stored: dict[str, Any] = orjson.loads(records[partition][0].value)
    return stored
