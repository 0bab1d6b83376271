"""The app's own topics, finding or creating any topic, and how large a batch each accepts."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from adflow.engine.days.dates import DAY_MS
from adflow.errors import UnavailableError, UserError
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import MAX_BATCH_BYTES
from adflow.runtime.kafka.reader import reading
from adflow.settings import Settings

log = logging.getLogger(__name__)

# How long Kafka keeps a deletion in a log. A data folder that is older may have missed some.
TOMBSTONE_RETENTION_MS = DAY_MS

# The topics that have one partition for each shard. A repartition passes through a spare of each.
STATE_KINDS = ("shuffle", "changelog", "results", "archive")
SPARE = ".spare"

_HOUR_MS = 3_600_000
_FOR_EVER = {"cleanup.policy": "delete", "retention.ms": -1, "retention.bytes": -1}
_SMALL_SEGMENTS = {"segment.bytes": 64 << 20, "segment.ms": _HOUR_MS}
_COMPACTED = {
    "cleanup.policy": "compact",
    "delete.retention.ms": TOMBSTONE_RETENTION_MS,
    "max.compaction.lag.ms": DAY_MS,
    **_SMALL_SEGMENTS,
}
# A topic is never created without these. Any other setting is left out if the cluster's policy refuses it.
_VITAL = ("cleanup.policy", "retention.ms", "retention.bytes")
_CREATE_WAIT_S = 10
REPLICAS = 3

_SETTING = "max.message.bytes"


def topic_name(settings: Settings, kind: str) -> str:
    suffix = SPARE if settings.spare_topics and kind in STATE_KINDS else ""
    return f"{settings.app_id}-{kind}{suffix}"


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
        "archive": (shards, _COMPACTED),
        "rejects": (shards, rejects),
    }
    safe = {"max.message.bytes": 1 << 20, "unclean.leader.election.enable": "false"}
    return {topic_name(settings, kind): (count, config | safe) for kind, (count, config) in kinds.items()}


async def describe(admin: Any, names: Collection[str]) -> dict[str, int | str]:
    """Each topic's partition count, or "missing" or "forbidden". Asking never creates one."""
    found: dict[str, int | str] = {}
    for topic in await patches.topic_metadata(admin, names):
        forbidden = errors.for_code(topic["error_code"]) is errors.TopicAuthorizationFailedError
        found[topic["topic"]] = "forbidden" if forbidden else len(topic["partitions"]) or "missing"
    return found


async def describe_one(admin: Any, name: str) -> int | str:
    return (await describe(admin, [name]))[name]


async def partitions_of(admin: Any, name: str, *, may_be_hidden: bool = False) -> list[TopicPartition]:
    """A missing topic has none. One that this user may not see raises Kafka's error, or else has none too."""
    count = await describe_one(admin, name)
    if count == "forbidden" and not may_be_hidden:
        raise errors.TopicAuthorizationFailedError(name)
    return [TopicPartition(name, number) for number in range(count if isinstance(count, int) else 0)]


async def ensure_topic(
    admin: Any, settings: Settings, name: str, partitions: int = 0, config: Mapping[str, Any] | None = None
) -> int:
    """The topic's partition count, after creating it if it is missing. Raises UserError if Kafka refuses."""
    state = await describe_one(admin, name)
    if state == "missing":
        await create_topic(admin, settings, name, partitions, config)
    for _ in range(_CREATE_WAIT_S * 10):
        if isinstance(state, int):
            return state
        if state == "forbidden":
            raise UserError(f"Kafka does not let this user see the topic {name}; grant it the topic's ACLs")
        await asyncio.sleep(0.1)
        state = await describe_one(admin, name)
    raise UnavailableError(f"the topic {name} was created but has not appeared yet")


async def ensure_internal_topics(admin: Any, settings: Settings) -> dict[str, int]:
    """The partition count of each. Raises UserError if one is configured so that Kafka would lose state."""
    topics = internal_topics(settings)
    # An earlier release's app has no archive yet. A wrong ADFLOW_PARTITIONS must not decide its size.
    changelog, archive = topic_name(settings, "changelog"), topic_name(settings, "archive")
    if shards := len(await partitions_of(admin, changelog, may_be_hidden=True)):
        topics[archive] = (shards, topics[archive][1])
    counts = await asyncio.gather(
        *(ensure_topic(admin, settings, name, *spec) for name, spec in topics.items())
    )
    configs = await topic_configs(admin, topics)
    if fixes := [
        f"on {name} set {fix}"
        for name, config in configs.items()
        if (fix := needed_fix(settings, name, config))
    ]:
        raise UserError(f"Kafka may delete or refuse records that adflow needs; {'; '.join(fixes)}")
    return dict(zip(topics, counts, strict=True))


async def topic_configs(admin: Any, names: Collection[str]) -> dict[str, dict[str, str]]:
    """Each topic's configuration. A topic is left out if this user lacks DescribeConfigs on it."""
    asked = [ConfigResource(ConfigResourceType.TOPIC, name) for name in names]
    responses = await admin.describe_configs(asked) if asked else ()
    return {
        name: {key: value for key, value, *_ in entries if value is not None}
        for response in responses
        for error_code, _, _, name, entries in response.resources
        if not error_code
    }


def needed_fix(settings: Settings, name: str, actual: Mapping[str, str]) -> str:
    """The settings that would make one of the app's own topics safe, or "" if it is."""
    _, wanted = internal_topics(settings)[name]
    config = {key: actual.get(key, str(value)) for key, value in wanted.items()}
    wrong = []
    if wanted["cleanup.policy"] == "compact":
        never_expires = actual.get("retention.ms") == actual.get("retention.bytes") == "-1"
        if config["cleanup.policy"] != "compact" and not never_expires:
            wrong.append("cleanup.policy")
        if int(config["delete.retention.ms"]) < TOMBSTONE_RETENTION_MS:
            wrong.append("delete.retention.ms")
    elif name != topic_name(settings, "rejects"):
        wrong += [key for key in _VITAL if config[key] != str(wanted[key])]
    if int(config["max.message.bytes"]) < MAX_BATCH_BYTES:
        wrong.append("max.message.bytes")
    return _spell({key: wanted[key] for key in wrong})


async def check_log_starts(settings: Settings, shards: Collection[int]) -> None:
    """Compaction never moves the start of a log. So one that starts after 0 has lost rows, for any reader."""
    logs = [
        TopicPartition(topic_name(settings, kind), n) for kind in ("changelog", "results") for n in shards
    ]
    async with reading(settings) as reader:
        starts = await reader.offsets(logs, "start")
    for (topic, partition), start in sorted(starts.items()):
        if start:
            raise UserError(
                f"Kafka has deleted the first {start:,} offsets of partition {partition} of {topic}, so the "
                "tables cannot be restored whole; rebuild the app with `adflow reset`, and keep "
                "cleanup.policy=compact on that topic"
            )


async def create_topic(
    admin: Any,
    settings: Settings,
    name: str,
    partitions: int = 0,
    config: Mapping[str, Any] | None = None,
    *,
    validate_only: bool = False,
) -> None:
    """Raises UserError if Kafka refuses. A topic that exists already is no error."""
    partitions = partitions or settings.partitions
    config, replicas = config or {}, settings.replication or REPLICAS
    vital = {key: value for key, value in config.items() if key in _VITAL}

    async def attempt(chosen: Mapping[str, Any], is_trial: bool = validate_only) -> tuple[Any, str]:
        topic = NewTopic(name, partitions, replicas, topic_configs={k: str(v) for k, v in chosen.items()})
        [(_, code, *message)] = (await admin.create_topics([topic], validate_only=is_trial)).topic_errors
        error = errors.for_code(code)
        return error, (message[0] if message and message[0] else error.message).rstrip(".")

    # Kafka lists only the brokers that are up, but places replicas on the others too. So it is asked for all.
    while True:
        wanted = {**config, "min.insync.replicas": 2 if replicas >= REPLICAS else 1}
        error, cause = await attempt(wanted)
        if error in (errors.PolicyViolationError, errors.InvalidConfigurationError):
            taken = dict(vital)
            for key, value in wanted.items():
                refusal, why = await attempt(taken | {key: value}, is_trial=True)
                if refusal not in (errors.PolicyViolationError, errors.InvalidConfigurationError):
                    taken[key] = value
                elif key not in vital and not validate_only:
                    log.warning("Kafka refuses %s=%s for the topic %s: %s", key, value, name, why)
            error, cause = await attempt(taken)
        if error is not errors.InvalidReplicationFactorError:
            break
        if await _count_brokers(admin) >= replicas:
            raise UnavailableError(
                f"the topic {name} needs {replicas} replicas, and a broker is away ({cause}); wait for it, "
                "or set ADFLOW_REPLICATION if it has gone for good"
            )
        if settings.replication or replicas == 1:
            break
        replicas -= 1
    if error in (errors.NoError, errors.TopicAlreadyExistsError):
        return
    if error.retriable:
        raise UnavailableError(f"Kafka could not create the topic {name} just now ({cause})")
    fix = f"create it by hand with {partitions} partition(s)" + (f" and {_spell(vital)}" if vital else "")
    if error is errors.InvalidReplicationFactorError:
        fix = "lower ADFLOW_REPLICATION"
    elif error is errors.TopicAuthorizationFailedError:
        fix = f"grant Create on it, or {fix}"
    raise UserError(f"the topic {name} is missing, and Kafka would not create it ({cause}); {fix}")


async def _count_brokers(admin: Any) -> int:
    """Those that are up, and those that hold a replica of any topic that this user may see."""
    brokers = {broker["node_id"] for broker in (await admin.describe_cluster())["brokers"]}
    for topic in await admin.describe_topics():
        for partition in topic["partitions"]:
            brokers.update(partition["replicas"])
    return len(brokers)


def _spell(config: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in config.items())


class RecordTooLargeError(UnavailableError):
    def __init__(self, topic: str, size: int) -> None:
        super().__init__(
            f"a record of {size:,} bytes is too large for the topic {topic}; raise that topic's {_SETTING}"
        )
        self.topic, self.size = topic, size


class BatchLimits:
    """A worker keeps one for its lifetime. Where it may not read a topic's limit, it learns from refusals."""

    def __init__(self) -> None:
        self._configured: dict[str, int | None] = {}
        self._learned: dict[str, int] = {}
        self._too_large: dict[str, RecordTooLargeError] = {}

    async def limit(self, admin: Any, topic: str) -> int:
        if topic not in self._configured:
            self._configured[topic] = await _read_limit(admin, topic)
        return min(self._configured[topic] or MAX_BATCH_BYTES, self._learned.get(topic, MAX_BATCH_BYTES))

    def refused(self, topic: str, size: int, records: int) -> UnavailableError:
        """Take note that Kafka refused a batch for its size. Returns the error that ends the round."""
        self._configured.pop(topic, None)
        if records == 1:
            self._too_large[topic] = RecordTooLargeError(topic, size)
            return self._too_large[topic]
        self._learned[topic] = min(size // 2, self._learned.get(topic, size))
        return UnavailableError(f"the topic {topic} refused a batch of {size:,} bytes; trying smaller ones")

    async def still_too_large(self, admin: Any) -> list[RecordTooLargeError]:
        """The refused records that their topics would refuse again. One whose limit is hidden is retried."""
        for topic, error in list(self._too_large.items()):
            if (await _read_limit(admin, topic) or error.size) >= error.size:
                del self._too_large[topic]
        return list(self._too_large.values())


async def _read_limit(admin: Any, topic: str) -> int | None:
    """None if this user lacks the right DescribeConfigs, which is optional."""
    config = (await topic_configs(admin, [topic])).get(topic, {})
    return int(config[_SETTING]) if _SETTING in config else None
