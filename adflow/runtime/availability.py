"""Which jobs can run. A topic that is missing or forbidden pauses only its own job."""

import logging
import time
from typing import Any

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from adflow.engine.topology import Topology
from adflow.errors import UnavailableError, UserError
from adflow.runtime.kafka.topics import describe, ensure_topic
from adflow.runtime.status import WorkerStatus

log = logging.getLogger(__name__)

_RETRY_REFUSED_S = 30


class Availability:
    def __init__(self, topology: Topology, status: WorkerStatus) -> None:
        self._settings = topology.settings
        self._status = status
        jobs = [job for name, job in topology.jobs.items() if name in self._settings.jobs]
        self._inputs = {job.name: {s.name: s.source.topic for s in job.stages if s.source} for job in jobs}
        self._topics = {job.name: {*self._inputs[job.name].values(), *job.outputs} for job in jobs}
        self._configs = {topic: config for job in jobs for topic, config in job.topic_configs.items()}
        # By topic: why Kafka refused it, and when to try it again.
        self._refused: dict[str, tuple[str, float]] = {}
        self._paused: dict[str, str] = {}
        # A topic of records with no time holds the latest row of each key, and may well be compacted.
        sources = [stage.source for job in jobs for stage in job.stages if stage.source]
        self._event_topics = {source.topic for source in sources if source.time_field}
        self._told: dict[str, tuple[str, float]] = {}
        # After a restore under another name: by output topic, the app that was writing there.
        self.borrowed: dict[str, str] = {}

    def refuse(self, topic: str, cause: str | None = None) -> None:
        """Pause the jobs that use a topic for half a minute. The default cause is a missing ACL."""
        cause = cause or f"Kafka does not let this user read or write the topic {topic}; grant it the ACL"
        self._refused[topic] = (cause, time.monotonic() + _RETRY_REFUSED_S)

    def covers(self, topic: str) -> bool:
        return any(topic in topics for topics in self._topics.values())

    async def check(self, admin: Any) -> dict[str, int]:
        """The source stages that can read, each with the partition count of its topic."""
        known = await describe(admin, set().union(*self._topics.values())) if self._topics else {}
        readable: dict[str, int] = {}
        paused = {}
        for job, topics in self._topics.items():
            try:
                counts = {topic: await self._count(admin, topic, known[topic]) for topic in sorted(topics)}
                readable |= {stage: counts[topic] for stage, topic in self._inputs[job].items()}
            except UnavailableError:
                raise
            except UserError as error:
                paused[job] = str(error)
                self._tell(job, paused[job])
        # A job that waits for a schema has its own entry, which stays.
        others = {job: cause for job, cause in self._status.paused.items() if cause != self._paused.get(job)}
        self._status.paused, self._paused = others | paused, paused
        await self._warn_of_compaction(admin, {t for t in self._event_topics if isinstance(known[t], int)})
        return readable

    async def _count(self, admin: Any, topic: str, known: int | str) -> int:
        cause, retry_at = self._refused.get(topic, ("", 0.0))
        if time.monotonic() < retry_at:
            raise UserError(cause)
        if other := self.borrowed.get(topic):
            changelog = f"{other}-changelog"
            if (await describe(admin, [changelog]))[changelog] != "missing":
                raise UserError(
                    f"the topic {topic} is written by the app {other}, of which this one is a copy; "
                    "give this app another, or reset that one"
                )
        if isinstance(known, int):
            return known
        return await ensure_topic(admin, self._settings, topic, config=self._configs.get(topic))

    async def _warn_of_compaction(self, admin: Any, topics: set[str]) -> None:
        """Says nothing of a topic whose configuration this user may not see."""
        asked = [
            ConfigResource(ConfigResourceType.TOPIC, topic, {"cleanup.policy": None}) for topic in topics
        ]
        for answer in await admin.describe_configs(asked) if asked else ():
            for *_, topic, entries in answer.resources:
                warning = (
                    f"The topic {topic} is compacted, so Kafka may drop all but the newest record of each "
                    "key before adflow reads them; set its cleanup.policy to delete."
                )
                is_compacted = any("compact" in policy for _, policy, *_ in entries)
                self._status.warn(f"{topic}: compacted", warning if is_compacted else None)

    def _tell(self, job: str, cause: str) -> None:
        told, told_at = self._told.get(job, ("", 0.0))
        if told != cause or time.monotonic() - told_at > 600:
            self._told[job] = (cause, time.monotonic())
            log.warning("The %s job is paused and waits: %s", job, cause)
