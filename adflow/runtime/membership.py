"""Shares the shards among the workers, and makes sure that no earlier owner can still commit.

A worker commits all its shards in one transaction, under the transactional id of its lowest shard. Before the
group's leader hands out a new assignment it fences every such id, which also ends their open transactions.
A worker then starts its producer, and only after that has Kafka confirm that its generation is still the
current one. So whoever passes that check is fenced before any later generation starts.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition, errors

from adflow.engine.topology import Topology
from adflow.runtime.assignor import Assignor
from adflow.runtime.fencing import fence_all
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import connected, new_consumer
from adflow.runtime.kafka.topics import topic_name
from adflow.runtime.plan import Plan

# A dead worker's shards move after this long.
_SESSION_TIMEOUT_MS = 10_000
# A worker learns of a rebalance from its next heartbeat, and the others wait for it.
_HEARTBEAT_MS = 400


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
