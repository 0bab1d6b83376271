"""`adflow check`: the brokers, this user's rights, the stored settings, each topic and each output."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.errors import KafkaError

from adflow.admin.app import open_app
from adflow.admin.check_inputs import check_resources, check_variables, checked_topology, judge_records
from adflow.admin.findings import Finding
from adflow.engine.job import Source
from adflow.engine.topology import Topology
from adflow.errors import UserError
from adflow.outputs.compare import find_conflict
from adflow.outputs.output import Output
from adflow.outputs.runner import OUTPUTS
from adflow.outputs.sink import refusal
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import (
    MAX_BATCH_BYTES,
    REQUEST_TIMEOUT_S,
    connected,
    new_admin,
    new_producer,
)
from adflow.runtime.kafka.patches import TopicFacts, topic_facts
from adflow.runtime.kafka.reader import read_range, reading
from adflow.runtime.kafka.topics import (
    REPLICAS,
    check_log_starts,
    create_topic,
    describe,
    internal_topics,
    needed_fix,
    topic_configs,
    topic_name,
)
from adflow.runtime.kafka.transactions import Transactions, retrying
from adflow.runtime.manifest import check_pinned, find_manifest, read_manifest, require_whole
from adflow.runtime.tasks import explain, root_cause
from adflow.settings import Settings

_SAMPLE_RECORDS = 200
_SAMPLE_WAIT_S = 10


async def check_topics(admin: Any, topology: Topology, brokers: int) -> AsyncIterator[Finding]:
    settings = topology.settings
    own = internal_topics(settings)
    needs = {topic: {"Read", "Write"} for topic in own}
    needs[topic_name(settings, "shuffle")].add("Delete")
    for source in topology.sources:
        needs.setdefault(source.topic, set()).add("Read")
    for topic in (topic for job in topology.running for topic in job.outputs):
        needs.setdefault(topic, set()).add("Write")
    replicas = settings.replication or min(REPLICAS, brokers)

    found = await topic_facts(admin, needs)
    configs = await topic_configs(admin, needs)
    for topic, facts in sorted(found.items()):
        subject, config = f"topic {topic}", configs.get(topic, {})
        readers = [source for source in topology.sources if source.topic == topic]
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
        name = f"{subject}, {source.schema.name}" if len(readers) > 1 else subject
        try:
            yield await judge_records(name, source.schema, await _sample(settings, source, facts), settings)
        except UserError as error:  # as when the schema registry is down
            yield Finding("failure", name, str(error))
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


async def check_kafka(topology: Topology) -> AsyncIterator[Finding]:
    settings = topology.settings
    async with connected(settings, new_admin(settings)) as admin:
        brokers = await _reach_brokers(admin)
        yield Finding(
            "ok", "Kafka", f"{brokers} broker(s) at {settings.kafka} over {settings.kafka_security}"
        )
        yield await _check_transactions(admin, settings)
        yield await _check_group(admin, settings)
        with suppress(errors.TopicAuthorizationFailedError):  # The topic's own check names the missing right.
            require_whole(settings, await find_manifest(admin, settings))
        async for finding in check_topics(admin, topology, brokers):
            yield finding
        if await _has_run(admin, settings):
            yield Finding("ok", "settings", "the pinned ones match those that the app was stored with")


async def _reach_brokers(admin: Any) -> int:
    """ADFLOW_KAFKA only leads to the addresses that the brokers advertise, so each of those must answer."""
    brokers = patches.brokers(admin)
    for broker in brokers:
        if not await patches.is_reachable(admin, broker):
            raise UserError(
                f"broker {broker.nodeId} gives its address as {broker.host}:{broker.port}, which does not "
                "answer here; correct its advertised.listeners, or this machine's route to it"
            )
    return len(brokers)


async def _check_transactions(admin: Any, settings: Settings) -> Finding:
    # The check has its own id, because starting a producer with a worker's id would fence that worker.
    name, request = f"{settings.app_id}-check", "transactions"
    producer = new_producer(settings, transactional_id=name)
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_S), connected(settings, producer):
            request = "DescribeTransactions"
            await retrying(partial(Transactions(admin).describe, name))
            request = "DescribeProducers"
            for broker in patches.brokers(admin):
                await patches.send_request(admin, patches.DescribeProducers([], {}), broker.nodeId)
            return Finding("ok", "transactions", "allowed")
    except (errors.IncompatibleBrokerVersion, errors.UnsupportedVersionError, NotImplementedError):
        text = f"this service lacks {request}, which the workers need; use Kafka 3.0 or later"
    except errors.TransactionalIdAuthorizationFailed:
        text = f"refused; grant Write on the transactional ids with the prefix {settings.app_id}-"
    except TimeoutError:
        text = (
            "no coordinator answers; on fewer than 3 brokers, lower transaction.state.log.replication.factor "
            "and transaction.state.log.min.isr"
        )
    return Finding("failure", "transactions", text)


async def _check_group(admin: Any, settings: Settings) -> Finding:
    subject = f"group {settings.app_id}"
    if not await patches.may_join_group(admin, settings.app_id):
        return Finding("failure", subject, "refused; grant Read on this group")
    return Finding("ok", subject, "allowed")


async def _has_run(admin: Any, settings: Settings) -> bool:
    """Whether a worker has stored its settings. Raises UserError if ours differ."""
    found = await describe(admin, internal_topics(settings))
    counts = {name: count for name, count in found.items() if isinstance(count, int)}
    if counts != found:
        return False
    if await read_manifest(settings) is None:
        return False  # `check_pinned` would store our settings, and a check must change nothing.
    await check_pinned(settings, counts)
    return True


async def run_checks(settings: Settings) -> list[Finding]:
    """Raises UserError for settings with which no worker would start."""
    checks = {
        "settings": check_variables(),
        "Kafka": check_kafka(checked_topology(settings)),
        "resource files": check_resources(settings),
        **{kind.name: _check_server(kind, settings) for kind in OUTPUTS},
    }
    groups = await asyncio.gather(*map(_collect, checks, checks.values()))
    return [finding for group in groups for finding in group]


async def _check_server(kind: type[Output], settings: Settings) -> AsyncIterator[Finding]:
    if not kind.is_on(settings):
        yield Finding("ok", kind.name, f"off; {kind.variable()} switches it on")
        return
    async with kind.connect(settings) as output:
        async for finding in output.check():
            yield finding
        if not await output.offset_store.all():
            return
        subject = f"{kind.name} results"
        try:
            async with open_app(settings) as app:
                _, conflict = await find_conflict(app, output)
        except UserError as error:
            yield Finding("warning", subject, f"cannot tell whose they are: {error}")
        else:
            yield (
                Finding("failure", subject, refusal(conflict))
                if conflict
                else Finding("ok", subject, "this app's")
            )


async def _collect(subject: str, check: AsyncIterator[Finding]) -> list[Finding]:
    """An error ends only its own check, and is its last finding."""
    findings = []
    try:
        async for finding in check:
            findings.append(finding)
    except (UserError, KafkaError, TimeoutError) as error:
        findings.append(Finding("failure", subject, explain(root_cause(error))))
    return findings
