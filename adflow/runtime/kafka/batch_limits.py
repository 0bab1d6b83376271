"""How large a batch of records each topic accepts."""

from typing import Any

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from adflow.errors import UnavailableError
from adflow.runtime.kafka.clients import MAX_BATCH_BYTES

_SETTING = "max.message.bytes"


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
    resource = ConfigResource(ConfigResourceType.TOPIC, topic, {_SETTING: None})
    [answer] = await admin.describe_configs([resource])
    [described] = answer.to_object()["resources"]
    return next((int(entry["config_value"]) for entry in described["config_entries"]), None)
