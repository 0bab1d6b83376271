"""Checks of each topic that a worker reads or writes."""

from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.admin.checks.finding import Finding
from adflow.admin.checks.local import sources
from adflow.admin.checks.sample import judge_records
from adflow.engine.job import Source
from adflow.engine.topology import Topology
from adflow.errors import UserError
from adflow.runtime.follow import read_range
from adflow.runtime.kafka.clients import MAX_BATCH_BYTES
from adflow.runtime.kafka.patches import TopicFacts, topic_facts
from adflow.runtime.kafka.reader import reading
from adflow.runtime.kafka.topics import (
    REPLICAS,
    check_log_starts,
    create_topic,
    internal_topics,
    needed_fix,
    topic_configs,
    topic_name,
)
from adflow.settings import Settings

_SAMPLE_RECORDS = 200
_SAMPLE_WAIT_S = 10


async def check_topics(admin: Any, topology: Topology, brokers: int) -> AsyncIterator[Finding]:
    settings = topology.settings
    jobs = [job for name, job in topology.jobs.items() if name in settings.jobs]
    own = internal_topics(settings)
    needs = {topic: {"Read", "Write"} for topic in own}
    needs[topic_name(settings, "shuffle")].add("Delete")
    for source in sources(topology):
        needs.setdefault(source.topic, set()).add("Read")
    for topic in (topic for job in jobs for topic in job.outputs):
        needs.setdefault(topic, set()).add("Write")
    replicas = settings.replication or min(REPLICAS, brokers)

    found = await topic_facts(admin, needs)
    configs = await topic_configs(admin, needs)
    for topic, facts in sorted(found.items()):
        subject, config = f"topic {topic}", configs.get(topic, {})
        readers = [source for source in sources(topology) if source.topic == topic]
        if lacking := sorted(needs[topic] - facts.rights):
            yield Finding("failure", subject, f"refused; grant {' and '.join(lacking)} on this topic")
        elif not facts.partitions:
            yield await _check_missing(admin, settings, topic, is_input=bool(readers))
        elif topic in own:
            yield _check_own(settings, topic, facts, config, replicas)
        elif not readers:
            yield _check_output(subject, facts, config)
        else:
            async for finding in _check_input(settings, readers, facts, config):
                yield finding
    logs = [found[topic_name(settings, kind)] for kind in ("changelog", "results")]
    if all("Read" in facts.rights for facts in logs):
        try:
            await check_log_starts(settings, range(min(facts.partitions for facts in logs)))
        except UserError as error:
            yield Finding("failure", "stored state", str(error))


async def _check_missing(admin: Any, settings: Settings, topic: str, *, is_input: bool) -> Finding:
    """Kafka validates the very request that a worker would send."""
    subject = f"topic {topic}"
    try:
        await create_topic(
            admin, settings, topic, *internal_topics(settings).get(topic, ()), validate_only=True
        )
    except UserError as error:
        return Finding("failure", subject, str(error).removeprefix(f"the topic {topic} is "))
    if is_input:
        return Finding("warning", subject, "missing, so a worker will create it empty; is the name right?")
    return Finding("ok", subject, "a worker will create it")


def _check_own(
    settings: Settings, topic: str, facts: TopicFacts, config: Mapping[str, str], replicas: int
) -> Finding:
    subject = f"topic {topic}"
    if not config:
        return Finding(
            "warning", subject, "its retention is not checked; grant DescribeConfigs on this topic"
        )
    if fix := needed_fix(settings, topic, config):
        return Finding("failure", subject, f"Kafka may delete or refuse records that are needed; set {fix}")
    shape = f"{facts.partitions} partition(s), {facts.replicas} replica(s)"
    if facts.replicas < replicas:
        return Finding("warning", subject, f"{shape}; reassign it to {replicas}, to outlive a broker's loss")
    lag_ms = internal_topics(settings)[topic][1].get("max.compaction.lag.ms")
    if lag_ms and int(config.get("max.compaction.lag.ms", lag_ms)) > lag_ms:
        text = (
            f"what `adflow forget` deletes may stay here for over a day; set max.compaction.lag.ms={lag_ms}"
        )
        return Finding("warning", subject, text)
    return Finding("ok", subject, shape)


def _check_output(subject: str, facts: TopicFacts, config: Mapping[str, str]) -> Finding:
    if (limit := int(config.get("max.message.bytes", MAX_BATCH_BYTES))) < MAX_BATCH_BYTES:
        text = f"its limit of {limit:,} bytes a batch can pause the job; set max.message.bytes=1048576"
        return Finding("warning", subject, text)
    return Finding("ok", subject, f"{facts.partitions} partition(s)")


async def _check_input(
    settings: Settings, readers: list[Source], facts: TopicFacts, config: Mapping[str, str]
) -> AsyncIterator[Finding]:
    subject = f"topic {readers[0].topic}"
    for source in readers:
        try:
            yield await judge_records(
                subject, source.schema, await _sample(settings, source, facts), settings
            )
        except UserError as error:  # as when the schema registry is down
            yield Finding("failure", subject, str(error))
    # Records with no time, such as profiles, replace one another, so compaction loses nothing of them.
    if "compact" in config.get("cleanup.policy", "") and any(source.time_field for source in readers):
        text = (
            "compacted, so Kafka may drop all but the newest record of each key before adflow reads them; "
            "set cleanup.policy=delete"
        )
        yield Finding("warning", subject, text)


async def _sample(settings: Settings, source: Source, facts: TopicFacts) -> dict[int, list[Any]]:
    """The newest records of each partition."""
    partitions = [TopicPartition(source.topic, number) for number in range(facts.partitions)]
    each = max(4, _SAMPLE_RECORDS // len(partitions))
    found: dict[int, list[Any]] = {}
    async with reading(settings) as reader:
        starts, ends = await reader.offsets(partitions, "start"), await reader.offsets(partitions, "end")
        starts = {partition: max(start, ends[partition] - each) for partition, start in starts.items()}
        with suppress(errors.KafkaTimeoutError):
            async for partition, records in read_range(reader, starts, ends, stall_s=_SAMPLE_WAIT_S):
                found.setdefault(partition.partition, []).extend(records)
    return found
