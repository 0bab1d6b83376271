"""Gives partitions only to workers that agree, so that one version and one set of settings hold for the app.

Settings: each worker sends its settings when it joins the group. The leader gives every partition to those
that agree with the longest-running worker. The others stand by, and take over when the last of those stops.

Versions: the name of the group's protocol holds the version. Kafka lets no worker join a group whose members
use another name, which also keeps release 1 (whose name is "faust") apart from later releases.
"""

import time
from collections.abc import Mapping
from typing import Any

from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata

from adflow.engine.topology import Topology
from adflow.runtime.copies import Copies
from adflow.runtime.manifest import FORMAT_VERSION
from adflow.runtime.plan import Member, Plan, make_plan
from adflow.runtime.restore import log_ends
from adflow.runtime.worker_keys import WorkerKeys

# Raise this when workers of the last release could not handle a new stage, message or query.
_MESSAGES_VERSION = 3

# The prefixes of the settings that may differ between workers. All others must agree.
_PER_WORKER = (
    *("kafka", "replication", "schema_registry_", "resource_dir"),
    *("url", "api_token", "cache_mb", "log_format", "standbys", "restart_wait"),
)
# Workers may reach a server by different addresses and logins, but all must use it or none.
_SERVERS = ("redis_url", "mysql_url", "schema_registry")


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
