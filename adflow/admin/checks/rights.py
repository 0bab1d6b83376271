"""Asks Kafka what this user may do with some topics. aiokafka stops at a Metadata request too old to ask."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Schema, String

# The bit of each operation in Kafka's answer.
_BITS = {"Read": 3, "Write": 4, "Delete": 6}
_TEXT = String("utf-8")
_NODES = Array(Int32)


@dataclass(frozen=True)
class TopicFacts:
    # 0 for a topic that is missing, or that this user may not see.
    partitions: int
    replicas: int
    rights: frozenset[str]


class _Answer(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 8
    _PARTITION = (
        ("error", Int16),
        ("number", Int32),
        ("leader", Int32),
        ("epoch", Int32),
        ("replicas", _NODES),
        ("in_sync", _NODES),
        ("offline", _NODES),
    )
    _TOPIC = (
        ("error", Int16),
        ("name", _TEXT),
        ("internal", Boolean),
        ("partitions", Array(*_PARTITION)),
        ("rights", Int32),
    )
    SCHEMA = Schema(
        ("throttle_ms", Int32),
        ("brokers", Array(("id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))),
        ("cluster", _TEXT),
        ("controller", Int32),
        ("topics", Array(*_TOPIC)),
        ("cluster_rights", Int32),
    )


class _Question(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 8, _Answer
    SCHEMA = Schema(
        ("topics", Array(_TEXT)), ("create", Boolean), ("cluster_rights", Boolean), ("topic_rights", Boolean)
    )


class _Request(Request[_Question]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, topics: Collection[str]) -> None:
        self._topics = list(topics)

    def build(self, question: type[_Question]) -> _Question:
        return question(self._topics, False, False, True)


async def topic_facts(admin: Any, topics: Collection[str]) -> dict[str, TopicFacts]:
    facts = {}
    for topic in (await admin._send_request(_Request(topics))).to_object()["topics"]:
        replicas = min((len(partition["replicas"]) for partition in topic["partitions"]), default=0)
        rights = frozenset(name for name, bit in _BITS.items() if topic["rights"] >> bit & 1)
        facts[topic["name"]] = TopicFacts(len(topic["partitions"]), replicas, rights)
    return facts
