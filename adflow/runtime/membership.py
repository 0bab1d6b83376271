"""Shares the shards among the workers, and makes sure that no earlier owner can still commit.

A worker commits all its shards in one transaction, under the transactional id of its lowest shard. Before the
group's leader hands out a new assignment it fences every such id, which also ends their open transactions.
A worker then starts its producer, and only after that has Kafka confirm that its generation is still the
current one. So whoever passes that check is fenced before any later generation starts.

Only workers that agree get shards, so that one version and one set of settings hold for the app.

Settings: each worker sends its settings when it joins the group. The leader gives every partition to those
that agree with the longest-running worker. The others stand by, and take over when the last of those stops.

Versions: the name of the group's protocol holds the version. Kafka lets no worker join a group whose members
use another name, which also keeps release 1 (whose name is "faust") apart from later releases.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata

from adflow.engine.access.tokens import WorkerKeys
from adflow.engine.topology import Topology
from adflow.runtime.fencing import fence_all
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import connected, new_consumer
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.manifest import FORMAT_VERSION
from adflow.runtime.plan import Member, Plan, make_plan
from adflow.runtime.restore import Copies, log_ends

# Raise this when workers of the last release could not handle a new stage, message or query.
_MESSAGES_VERSION = 3

# The prefixes of the settings that may differ between workers. All others must agree.
_PER_WORKER = (
    *("kafka", "replication", "schema_registry_", "resource_dir", "ads"),
    *("url", "api_token", "cache_mb", "log_format", "standbys", "restart_wait"),
)
# Workers may reach these by different addresses, logins and paths, but all must use each or none.
_SERVERS = ("redis_url", "mysql_url", "schema_registry", "geoip")

# A dead worker's shards move after this long.
_SESSION_TIMEOUT_MS = 10_000
# A worker learns of a rebalance from its next heartbeat, and the others wait for it.
_HEARTBEAT_MS = 400


def shared_settings(topology: Topology) -> dict[str, str]:
    """The settings on which workers must agree, as text that holds no secret."""
    values: dict[str, Any] = {
        name: value for name, value in topology.settings if not name.startswith(_PER_WORKER)
    }
    values |= {name: values[name] and "set" for name in _SERVERS}
    for job in topology.jobs.values():
        values |= {name: f"a file with the digest {digest[:12]}" for name, digest in job.file_digests.items()}
    return {name: _as_text(value) for name, value in values.items() if value is not None}


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(sorted(set(value)))
    return f"{value:.12g}" if isinstance(value, float) else str(value)


class Assignor:
    """The group's assignment strategy. A worker sends a `Member` when it joins, and gets the whole `Plan`."""

    name = f"adflow-{FORMAT_VERSION}.{_MESSAGES_VERSION}"

    def __init__(self, topology: Topology, url: str, keys: WorkerKeys, copies: Copies) -> None:
        self.plan = Plan()
        # This worker's id in that plan.
        self.member_id = ""
        self._settings = settings = topology.settings
        self._keys = keys
        self._copies = copies
        self._ends: list[int] = []
        self._member = Member(
            url=url,
            settings=shared_settings(topology),
            started=time.time(),
            key=keys.own_hash,
            standbys=settings.standbys,
            restart_wait=settings.restart_wait,
        )

    @property
    def disagreements(self) -> list[str]:
        return sorted(self.plan.disagreements.values())

    @property
    def own_disagreement(self) -> str | None:
        return self.plan.disagreements.get(self.member_id)

    async def measure_logs(self) -> None:
        """The leader calls this before `assign`."""
        ends = await log_ends(self._settings, range(self._settings.partitions))
        self._ends = [0] * self._settings.partitions
        for partition, end in ends.items():
            self._ends[partition.partition] += end

    def metadata(self, topics: set[str]) -> Any:
        member = self._member
        member.held, member.joined = self._copies.held(), time.time()
        member.plan, member.last_id = self.plan, self.member_id
        return ConsumerProtocolMemberMetadata(0, sorted(topics), member.model_dump_json().encode())

    def assign(self, cluster: Any, metadata: Mapping[str, Any]) -> dict[str, Any]:
        members = {name: Member.model_validate_json(message.user_data) for name, message in metadata.items()}
        plan = make_plan(members, self._ends, time.time())
        as_json = plan.model_dump_json()
        return {
            name: ConsumerProtocolMemberAssignment(
                0,
                [(topic, plan.shards_of(name)) for topic in message.subscription],
                f"{as_json}\n{name}".encode(),
            )
            for name, message in metadata.items()
        }

    def on_assignment(self, message: Any) -> None:
        as_json, _, self.member_id = message.user_data.decode().partition("\n")
        self.plan = Plan.model_validate_json(as_json)
        self._keys.member_hashes = self.plan.key_hashes


@dataclass(frozen=True)
class Assignment:
    shards: frozenset[int]
    plan: Plan
    generation: int
    member_id: str

    @property
    def copies(self) -> list[int]:
        return self.plan.copies_of(self.member_id)

    @property
    def inherits(self) -> set[int]:
        """The shards that this worker takes once its copies of them are level."""
        return {shard for shard, heir in self.plan.heirs.items() if heir == self.member_id}


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    """This worker as a member of the app's consumer group."""

    def __init__(
        self,
        topology: Topology,
        assignor: Assignor,
        on_assigned: Callable[[Assignment], None],
        on_revoked: Callable[[], Awaitable[None]],
    ) -> None:
        self._topology = topology
        self._settings = topology.settings
        self._assignor = assignor
        self._on_assigned = on_assigned
        self._on_revoked = on_revoked
        self._consumer: Any = None

    @property
    def _topic(self) -> str:
        """The group shares out this topic's partitions, which stand for the shards, and reads nothing."""
        return topic_name(self._settings, "changelog")

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        self._consumer = new_consumer(
            self._settings,
            group_id=self._settings.app_id,
            partition_assignment_strategy=[self._assignor],
            session_timeout_ms=_SESSION_TIMEOUT_MS,
            rebalance_timeout_ms=_SESSION_TIMEOUT_MS,
            heartbeat_interval_ms=_HEARTBEAT_MS,
            consumer_timeout_ms=60_000,
            auto_offset_reset="latest",
        )
        async with connected(self._settings, self._consumer):
            patches.before_assignment(self._consumer, self._prepare_assignment)
            yield

    async def take_part(self, predecessor: str) -> None:
        """Runs for ever, and raises what the group's coordination fails with.

        `predecessor` is a member that is known to be dead. The group need not wait for it to time out.
        """
        if predecessor:
            await patches.remove_member(self._consumer, self._settings.app_id, predecessor)
        self._consumer.subscribe([self._topic], listener=self)
        while True:
            await self._consumer.getmany(timeout_ms=5000)

    def rebalance(self) -> None:
        """Have the group make a new plan."""
        patches.request_rejoin(self._consumer)

    async def is_current(self, assignment: Assignment) -> bool:
        """False if a rebalance has begun since, which will revoke the assignment."""
        group = self._settings.app_id
        error = await patches.heartbeat(self._consumer, group, assignment.generation, assignment.member_id)
        if error in (
            errors.RebalanceInProgressError,
            errors.IllegalGenerationError,
            errors.UnknownMemberIdError,
        ):
            return False
        if error is not errors.NoError:
            raise error()
        return True

    async def publish_positions(self, positions: Mapping[TopicPartition, int]) -> None:
        """For lag monitors only: a worker resumes from the positions in its shards."""
        await patches.commit_offsets(self._consumer, positions)

    async def _prepare_assignment(self) -> None:
        await fence_all(self._topology)
        await self._assignor.measure_logs()

    async def on_partitions_revoked(self, revoked: Any) -> None:
        await self._on_revoked()

    def on_partitions_assigned(self, assigned: Any) -> None:
        self._consumer.pause(*assigned)
        shards = frozenset(partition.partition for partition in assigned)
        plan = self._assignor.plan
        self._on_assigned(Assignment(shards, plan, *patches.generation_and_member(self._consumer)))
