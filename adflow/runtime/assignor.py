"""Gives partitions only to workers that agree, so that one version and one set of settings hold for the app.

Settings: each worker sends its settings when it joins the group. The leader gives every partition to those
that agree with the longest-running worker. The others stand by, and take over when the last of those stops.

Versions: the name of the group's protocol holds the version. Kafka lets no worker join a group whose members
use another name, which also keeps release 1 (whose name is "faust") apart from later releases.
"""

import time
from collections.abc import Mapping
from typing import Any

import orjson
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata

from adflow.engine.topology import Topology
from adflow.runtime.manifest import FORMAT_VERSION
from adflow.runtime.worker_keys import WorkerKeys

# Raise this when workers of the last release could not handle a new stage, message or query.
_MESSAGES_VERSION = 2

# The prefixes of the settings that may differ between workers. All others must agree.
_PER_WORKER = (
    *("kafka", "replication", "schema_registry_", "resource_dir"),
    *("url", "api_token", "cache_mb", "log_format"),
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


def _differences(theirs: Mapping[str, str], in_force: Mapping[str, str]) -> str:
    return "; ".join(
        f"ADFLOW_{name.upper()} is {theirs.get(name, 'unset')}, not {in_force.get(name, 'unset')}"
        for name in sorted({*theirs, *in_force})
        if theirs.get(name) != in_force.get(name)
    )


class Assignor:
    """Wraps Faust's assignor, which is sticky and tells each worker the others' addresses.

    Each message of the group protocol starts with a line of JSON, and Faust's own data follows.
    """

    name = f"adflow-{FORMAT_VERSION}.{_MESSAGES_VERSION}"

    def __init__(self, faust_assignor: Any, settings: Mapping[str, str], keys: WorkerKeys) -> None:
        # As of the last assignment: a sentence for each worker that stands by, and this worker's own.
        self.disagreements: list[str] = []
        self.own_disagreement: str | None = None
        self._faust = faust_assignor
        self._keys = keys
        self._member = {"settings": settings, "started": time.time(), "key": keys.own_hash}

    def addresses(self, topic: str) -> dict[int, str]:
        """The address of each partition's worker."""
        owned = self._faust.tables_metadata()
        return {partition: url for url, topics in owned.items() for partition in topics.get(topic, ())}

    def metadata(self, topics: set[str]) -> Any:
        inner = self._faust.metadata(topics)
        member = self._member | {"url": str(self._faust.app.conf.canonical_url)}
        return ConsumerProtocolMemberMetadata(inner.version, inner.subscription, _join(member, inner))

    def assign(self, cluster: Any, metadata: Mapping[str, Any]) -> dict[str, Any]:
        members = {member_id: _split(message)[0] for member_id, message in metadata.items()}
        in_force = min(members.values(), key=lambda member: member["started"])["settings"]
        disagreements = {
            member_id: f"the worker {member['url']} stands by until those with other settings stop: {found}"
            for member_id, member in members.items()
            if (found := _differences(member["settings"], in_force))
        }
        # Faust gives nothing to a member that subscribes to nothing.
        subscriptions = {
            member_id: ConsumerProtocolMemberMetadata(
                message.version,
                [] if member_id in disagreements else message.subscription,
                _split(message)[1],
            )
            for member_id, message in metadata.items()
        }
        everyone = sorted(disagreements.values())
        key_hashes = [member["key"] for member in members.values()]
        return {
            member_id: ConsumerProtocolMemberAssignment(
                inner.version,
                inner.assignment,
                _join([disagreements.get(member_id), everyone, key_hashes], inner),
            )
            for member_id, inner in self._faust.assign(cluster, subscriptions).items()
        }

    def on_assignment(self, message: Any) -> None:
        (self.own_disagreement, self.disagreements, self._keys.member_hashes), inner = _split(message)
        self._faust.on_assignment(
            ConsumerProtocolMemberAssignment(message.version, message.assignment, inner)
        )


def _join(ours: Any, inner: Any) -> bytes:
    return b"\n".join((orjson.dumps(ours), inner.user_data))


def _split(message: Any) -> tuple[Any, bytes]:
    ours, _, inner = message.user_data.partition(b"\n")
    return orjson.loads(ours), inner
