"""Asks Kafka about transactions, and ends them, one request at a time."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeVar

from aiokafka import TopicPartition, errors
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.protocol.transaction import AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest

from adflow.runtime.kafka import patches

_T = TypeVar("_T")

_FIRST_RETRY_S = 0.005
_MAX_RETRY_S = 0.25
ID_NOT_FOUND = 105
_READ_UNCOMMITTED, _READ_COMMITTED = 0, 1
_LATEST = -1


class Producer(NamedTuple):
    """A transactional id as its coordinator knows it."""

    transactional_id: str
    producer_id: int
    epoch: int
    timeout_ms: int
    # Kafka's name for the state of the last transaction, such as Ongoing or CompleteCommit.
    state: str = "Empty"
    # When that transaction began, by the coordinator's clock.
    start_ms: int = -1


class OpenTransaction(NamedTuple):
    """Records in one partition that no commit or abort marker has followed yet."""

    partition: TopicPartition
    first_offset: int
    # Kafka names the producer only to a user who may read the topic. Others learn of the oldest transaction
    # alone, and get the end of the partition, before which any later ones begin.
    producer_id: int | None
    end_offset: int | None = None
    # The time of a named producer's last record.
    written_ms: int | None = None


class NotYetError(errors.KafkaError):  # type: ignore[misc]
    retriable = True


async def retrying(attempt: Callable[[], Awaitable[_T]]) -> _T:
    """Repeat while Kafka gives errors that pass, such as a moving leader. The caller limits the time."""
    wait_s = _FIRST_RETRY_S
    while True:
        try:
            return await attempt()
        except errors.KafkaError as error:
            if not (error.retriable or isinstance(error, errors.ConcurrentTransactions)):
                raise
        await asyncio.sleep(wait_s)
        wait_s = min(_MAX_RETRY_S, wait_s * 2)


class Transactions:
    """Each method but `send_markers` makes one attempt, so call it through `retrying`."""

    def __init__(self, admin: Any) -> None:
        self._admin = admin
        self._unreadable: set[str] = set()

    async def describe(self, transactional_id: str) -> Producer | None:
        """None for an id that was never used, or that has expired."""
        request = patches.DescribeTransactions([transactional_id], {})
        [found] = (await self._ask_coordinator(transactional_id, request))["transactions"]
        if found["error"] == ID_NOT_FOUND:
            return None
        _raise_for(found["error"], transactional_id)
        return Producer(transactional_id, *(found[name] for name in Producer._fields[1:]))

    async def next_epoch(self, transactional_id: str, timeout_ms: int) -> Producer:
        """Fence the id's producer. An open transaction is aborted instead, with ConcurrentTransactions."""
        request = InitProducerIdRequest(transactional_id, timeout_ms)
        answer = await self._ask_coordinator(transactional_id, request)
        _raise_for(answer["error_code"], transactional_id)
        return Producer(transactional_id, answer["producer_id"], answer["producer_epoch"], timeout_ms)

    async def end(self, producer: Producer, commit: bool) -> None:
        name = producer.transactional_id
        request = EndTxnRequest(name, producer.producer_id, producer.epoch, commit)
        _raise_for((await self._ask_coordinator(name, request))["error_code"], name)

    async def check_complete(self, producer: Producer) -> None:
        """Raises NotYetError while the coordinator is still sending the last transaction's markers."""
        now = await self.describe(producer.transactional_id)
        if now is None or (now.producer_id, now.epoch) != (producer.producer_id, producer.epoch):
            raise errors.ProducerFenced
        if now.state.startswith("Prepare"):
            raise NotYetError

    async def send_markers(
        self, producer: Producer, partitions: Collection[TopicPartition], commit: bool
    ) -> None:
        """Run a transaction with no records. Its markers end whatever the producer has open there."""
        name = producer.transactional_id
        request = AddPartitionsToTxnRequest(name, producer.producer_id, producer.epoch, _by_topic(partitions))

        async def add_partitions() -> None:
            for topic in (await self._ask_coordinator(name, request))["errors"]:
                for partition in topic["partition_errors"]:
                    _raise_for(partition["error_code"], topic["topic"])

        await retrying(add_partitions)
        await retrying(lambda: self.end(producer, commit))
        await retrying(lambda: self.check_complete(producer))

    async def find_open(
        self, topics: Collection[str], only: Collection[TopicPartition] | None = None
    ) -> list[OpenTransaction]:
        """The open transactions in these topics, or in `only` some of their partitions.

        A topic that is missing, or that this user may not see, has none.
        """
        by_leader = defaultdict(list)
        for topic in await patches.topic_metadata(self._admin, topics):
            for described in topic["partitions"]:
                partition = TopicPartition(topic["topic"], described["partition"])
                if only is None or partition in only:
                    by_leader[described["leader"]].append(partition)
        if -1 in by_leader:
            raise errors.LeaderNotAvailableError
        found = await asyncio.gather(*(self._open_at(*led) for led in by_leader.items()))
        return [transaction for transactions in found for transaction in transactions]

    async def _open_at(self, leader: int, partitions: list[TopicPartition]) -> list[OpenTransaction]:
        found = []
        readable: list[Any] = [
            (*topic, {}) for topic in _by_topic(partitions) if topic[0] not in self._unreadable
        ]
        answer = await patches.send_request(self._admin, patches.DescribeProducers(readable, {}), leader)
        for topic in answer.to_object()["topics"]:
            for described in topic["partitions"]:
                if described["error"] == errors.TopicAuthorizationFailedError.errno:
                    self._unreadable.add(topic["name"])
                    raise NotYetError
                _raise_for(described["error"], topic["name"])
                partition = TopicPartition(topic["name"], described["number"])
                found += [
                    OpenTransaction(
                        partition, producer["open_since"], producer["producer_id"], None, producer["last_ms"]
                    )
                    for producer in described["producers"]
                    if producer["open_since"] >= 0
                ]
        asked = {topic for topic, *_ in readable}
        if unreadable := [partition for partition in partitions if partition.topic not in asked]:
            ends = await self._ends(leader, unreadable, _READ_UNCOMMITTED)
            stable = await self._ends(leader, unreadable, _READ_COMMITTED)
            found += [OpenTransaction(p, stable[p], None, end) for p, end in ends.items() if stable[p] < end]
        return found

    async def _ends(
        self, leader: int, partitions: list[TopicPartition], isolation: int
    ) -> dict[TopicPartition, int]:
        topics = [(topic, [(n, _LATEST) for n in numbers]) for topic, numbers in _by_topic(partitions)]
        answer = await patches.send_request(self._admin, OffsetRequest(-1, isolation, topics), leader)
        ends = {}
        for topic in answer.to_object()["topics"]:
            for described in topic["partitions"]:
                _raise_for(described["error_code"], topic["topic"])
                ends[TopicPartition(topic["topic"], described["partition"])] = described["offset"]
        return ends

    async def _ask_coordinator(self, transactional_id: str, request: Any) -> dict[str, Any]:
        coordinator = await patches.transaction_coordinator(self._admin, transactional_id)
        return dict((await patches.send_request(self._admin, request, coordinator)).to_object())


def _by_topic(partitions: Iterable[TopicPartition]) -> list[tuple[str, list[int]]]:
    numbers = defaultdict(list)
    for topic, number in partitions:
        numbers[topic].append(number)
    return list(numbers.items())


def _raise_for(code: int, subject: str) -> None:
    error = errors.for_code(code)
    if error is errors.InvalidProducerEpoch:
        raise errors.ProducerFenced
    # Kafka gives OperationNotAttempted beside another partition's error, which is the one to raise.
    if error not in (errors.NoError, errors.OperationNotAttempted):
        raise error(subject)
