"""The app's own topics, and finding or creating any topic."""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import errors
from aiokafka.admin import NewTopic
from aiokafka.protocol.metadata import MetadataRequest

from adflow.engine.days.dates import DAY_MS
from adflow.errors import UnavailableError, UserError
from adflow.settings import Settings

# How long Kafka keeps a deletion in a log. A data folder that is older may have missed some.
TOMBSTONE_RETENTION_MS = DAY_MS

_HOUR_MS = 3_600_000
_FOR_EVER = {"cleanup.policy": "delete", "retention.ms": -1, "retention.bytes": -1}
_SMALL_SEGMENTS = {"segment.bytes": 64 << 20, "segment.ms": _HOUR_MS}
_COMPACTED = {
    "cleanup.policy": "compact",
    "delete.retention.ms": TOMBSTONE_RETENTION_MS,
    "max.compaction.lag.ms": DAY_MS,
    **_SMALL_SEGMENTS,
}
_CREATE_WAIT_S = 10


def topic_name(settings: Settings, kind: str) -> str:
    return f"{settings.app_id}-{kind}"


def internal_topics(settings: Settings) -> dict[str, tuple[int, dict[str, Any]]]:
    """The partition count and configuration of each of the app's own topics, by name."""
    shards = settings.partitions
    history_ms = int(max(settings.history_days, 1) * DAY_MS)
    rejects = {"cleanup.policy": "delete", "retention.ms": history_ms, "segment.ms": DAY_MS}
    kinds: dict[str, tuple[int, dict[str, Any]]] = {
        "settings": (1, _FOR_EVER),
        # Nothing unread may expire, however long the outage: workers trim what they have committed.
        "shuffle": (shards, _FOR_EVER | _SMALL_SEGMENTS),
        "changelog": (shards, _COMPACTED),
        "results": (shards, _COMPACTED),
        "rejects": (shards, rejects),
    }
    safe = {"max.message.bytes": 1 << 20, "unclean.leader.election.enable": "false"}
    return {topic_name(settings, kind): (count, config | safe) for kind, (count, config) in kinds.items()}


async def describe(admin: Any, names: Collection[str]) -> dict[str, int | str]:
    """Each topic's partition count, or "missing" or "forbidden". Asking never creates one."""
    response = await admin._send_request(MetadataRequest(list(names), allow_auto_topic_creation=False))
    found: dict[str, int | str] = {}
    for topic in response.to_object()["topics"]:
        forbidden = errors.for_code(topic["error_code"]) is errors.TopicAuthorizationFailedError
        found[topic["topic"]] = "forbidden" if forbidden else len(topic["partitions"]) or "missing"
    return found


async def ensure_topic(
    admin: Any, settings: Settings, name: str, partitions: int = 0, config: Mapping[str, Any] | None = None
) -> int:
    """The topic's partition count, after creating it if it is missing. Raises UserError if Kafka refuses."""
    state = (await describe(admin, [name]))[name]
    if state == "missing":
        await _create(admin, settings, name, partitions or settings.partitions, config or {})
    for _ in range(_CREATE_WAIT_S * 10):
        if isinstance(state, int):
            return state
        if state == "forbidden":
            raise UserError(f"Kafka does not let this user see the topic {name}; grant it the topic's ACLs")
        await asyncio.sleep(0.1)
        state = (await describe(admin, [name]))[name]
    raise UnavailableError(f"the topic {name} was created but has not appeared yet")


async def ensure_internal_topics(admin: Any, settings: Settings) -> dict[str, int]:
    topics = internal_topics(settings)
    counts = await asyncio.gather(
        *(ensure_topic(admin, settings, name, *spec) for name, spec in topics.items())
    )
    return dict(zip(topics, counts, strict=True))


async def _create(
    admin: Any, settings: Settings, name: str, partitions: int, config: Mapping[str, Any]
) -> None:
    replicas = settings.replication or min(3, len((await admin.describe_cluster())["brokers"]))
    config = {**config, "min.insync.replicas": 2 if replicas >= 3 else 1}
    topic = NewTopic(name, partitions, replicas, topic_configs={k: str(v) for k, v in config.items()})
    [(_, code, *message)] = (await admin.create_topics([topic])).topic_errors
    error = errors.for_code(code)
    if error in (errors.NoError, errors.TopicAlreadyExistsError):
        return
    cause = message[0] if message and message[0] else error.message
    if error.retriable:
        raise UnavailableError(f"Kafka could not create the topic {name} just now ({cause})")
    fix = "lower ADFLOW_REPLICATION" if error is errors.InvalidReplicationFactorError else "create it by hand"
    raise UserError(
        f"the topic {name} is missing, and Kafka would not create it ({cause.rstrip('.')}); {fix}"
    )
