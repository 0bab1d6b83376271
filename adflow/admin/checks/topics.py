"""Checks of each topic that a worker reads or writes."""

import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from adflow.admin.checks.finding import Finding
from adflow.admin.checks.local import sources
from adflow.admin.checks.rights import TopicFacts, topic_facts
from adflow.admin.checks.sample import judge_sample
from adflow.engine.job import Source
from adflow.engine.topology import Topology
from adflow.formats.records import Layout
from adflow.formats.schema import Chunk
from adflow.runtime.kafka.reader import reading, wait_for_records
from adflow.runtime.kafka.topics import internal_topics, topic_name
from adflow.settings import Settings

_SAMPLE_RECORDS = 200
_SAMPLE_WAIT_S = 10
_RECORD_PARTS = ("offset", "value", "timestamp")
# With any other value of these, Kafka deletes records that adflow still needs.
_VITAL = ("cleanup.policy", "retention.ms", "retention.bytes")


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
    replicas = settings.replication or min(3, brokers)

    for topic, facts in sorted((await topic_facts(admin, needs)).items()):
        subject = f"topic {topic}"
        readers = [source for source in sources(topology) if source.topic == topic]
        if lacking := sorted(needs[topic] - facts.rights):
            yield Finding("failure", subject, f"refused; grant {' and '.join(lacking)} on this topic")
        elif not facts.partitions:
            yield await _check_missing(admin, subject, topic, replicas, is_input=bool(readers))
        elif topic in own:
            vital = {} if topic == topic_name(settings, "rejects") else own[topic][1]
            yield await _check_own(admin, subject, topic, facts, vital, replicas)
        elif not readers:
            yield Finding("ok", subject, f"{facts.partitions} partition(s)")
        else:
            for source in readers:
                yield judge_sample(subject, source.schema, await _sample(settings, source, facts), settings)


async def _check_missing(admin: Any, subject: str, topic: str, replicas: int, *, is_input: bool) -> Finding:
    answer = await admin.create_topics([NewTopic(topic, 1, replicas)], validate_only=True)
    [(_, code, message)] = answer.topic_errors
    if code == errors.InvalidReplicationFactorError.errno:
        return Finding(
            "failure", subject, f"Kafka cannot give it {replicas} replicas; lower ADFLOW_REPLICATION"
        )
    if code not in (errors.NoError.errno, errors.TopicAlreadyExistsError.errno):
        cause = (message or errors.for_code(code).message).rstrip(".")
        text = f"missing, and Kafka would not create it ({cause}); create it, or grant Create on it"
        return Finding("failure", subject, text)
    if is_input:
        return Finding("warning", subject, "missing, so a worker will create it empty; is the name right?")
    return Finding("ok", subject, "a worker will create it")


async def _check_own(
    admin: Any, subject: str, topic: str, facts: TopicFacts, wanted: Mapping[str, Any], replicas: int
) -> Finding:
    [answer] = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
    [(code, *_, entries)] = answer.resources
    if code:
        return Finding(
            "warning", subject, "its retention is not checked; grant DescribeConfigs on this topic"
        )
    actual = {name: value for name, value, *_ in entries}
    wrong = [
        f"{name}={wanted[name]}" for name in _VITAL if name in wanted and actual[name] != str(wanted[name])
    ]
    if wrong:
        return Finding(
            "failure", subject, f"Kafka may delete records that are needed; set {', '.join(wrong)}"
        )
    shape = f"{facts.partitions} partition(s), {facts.replicas} replica(s)"
    if facts.replicas < replicas:
        return Finding("warning", subject, f"{shape}; reassign it to {replicas}, to outlive a broker's loss")
    return Finding("ok", subject, shape)


async def _sample(settings: Settings, source: Source, facts: TopicFacts) -> list[Chunk]:
    """The newest records of each partition, parsed."""
    layout = Layout(source.schema, settings)
    partitions = [TopicPartition(source.topic, number) for number in range(facts.partitions)]
    each = max(4, _SAMPLE_RECORDS // len(partitions))
    chunks = []
    async with reading(settings) as reader:
        starts, ends = await reader.offsets(partitions, "start"), await reader.offsets(partitions, "end")
        reader.assign({p: max(starts[p], ends[p] - each) for p in partitions if starts[p] < ends[p]})
        deadline = time.monotonic() + _SAMPLE_WAIT_S
        while any(at < ends[p] for p, at in reader.positions.items()) and time.monotonic() < deadline:
            await wait_for_records([reader], 1)
            for partition, records in (await reader.take()).items():
                offsets, values, times = ([getattr(r, name) for r in records] for name in _RECORD_PARTS)
                now_ms = int(time.time() * 1000)
                chunks.append(layout.parse(source.topic, partition.partition, offsets, values, now_ms, times))
    return chunks
