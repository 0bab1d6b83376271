"""Fences earlier producers, and finishes any transaction of theirs that Kafka left open in a partition.

Kafka 4.3 and 4.4 drop a transaction's commit or abort marker if its partition has no leader at that moment
(KAFKA-20734). The records then stay open until the same producer's next marker there, which decides them
rightly or wrongly. Three rules make that safe:

1. A producer begins no transaction until the markers of its last one have arrived. So records that hang
   belong to the last transaction of their id, whose outcome the coordinator knows.
2. Fencing makes the coordinator forget that outcome, but it stores the new producer's transaction timeout
   in the same write. So each fence asks for the outcome first, and encodes it in that timeout (`_Note`).
   No crash between the fence and the repair can lose it.
3. After a fence, an empty transaction with that outcome sends the missing markers. Then the id may write.
"""

import asyncio
import logging
import shlex
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from enum import IntEnum
from functools import partial
from typing import Any

from aiokafka import TopicPartition, errors

from adflow.engine.topology import Topology
from adflow.errors import UnavailableError, UserError
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import connected, new_admin, new_producer
from adflow.runtime.kafka.topics import internal_topics
from adflow.runtime.kafka.transactions import NotYetError, OpenTransaction, Producer, Transactions, retrying
from adflow.runtime.tasks import run_all
from adflow.settings import Settings

log = logging.getLogger(__name__)

_FENCE_TIMEOUT_S = 30
# This is Kafka's default for transaction.max.timeout.ms.
_LONGEST_TRANSACTION_MS = 900_000
# In a topic that this user may not read, an open transaction may be another producer's. It gets this long to
# end, and it is known to be another's once it has outlived this many of our markers.
_UNNAMED_WAIT_S = 1
_UNNAMED_REPAIRS = 2


class _Note(IntEnum):
    """What a producer's transaction timeout, in milliseconds, says about its id. Never change a value."""

    # Nothing was open when this producer started. It follows rule 1, and it never aborts by itself.
    WRITING = 59_001
    # This is how the last transaction with records ended. This producer sends only markers of that kind.
    COMMITTED = 59_002
    ABORTED = 59_003
    # Any other timeout means the same: something else has used the id, such as release 1.
    UNKNOWN = 59_004


async def fence_all(topology: Topology) -> None:
    """When this returns, no earlier owner of any shard can commit, and none has left a record open."""
    settings = topology.settings
    ids = [transactional_id_of(settings, shard) for shard in range(settings.partitions)]
    async with asyncio.timeout(_FENCE_TIMEOUT_S), connected(settings, new_admin(settings)) as admin:
        await _fence_and_repair(Transactions(admin), topology, ids)


class Writer:
    """A started transactional producer, which keeps rule 1."""

    def __init__(self, client: Any, producer: Producer, transactions: Transactions) -> None:
        self.client = client
        self._producer = producer
        self._transactions = transactions
        # The offsets that the last transaction wrote, until its markers are known to have arrived.
        self._unconfirmed: Mapping[TopicPartition, range] = {}

    async def begin(self) -> None:
        await self.confirm()
        await self.client.begin_transaction()

    async def commit(self, written: Mapping[TopicPartition, range]) -> None:
        self._unconfirmed = written
        await self.client.commit_transaction()

    async def keep_alive(self, *partitions: TopicPartition) -> None:
        """Commit an empty transaction, because Kafka forgets an id that has had none for some days."""
        await self.confirm()
        await self._transactions.send_markers(self._producer, partitions, commit=True)

    async def confirm(self) -> None:
        """Wait for the last commit's markers. Raises UnavailableError if Kafka dropped one.

        The worker then joins the group again, and the fencing of that rebalance sends the marker.
        """
        if not self._unconfirmed:
            return
        still_open = await retrying(self._still_open)
        if still_open:
            await retrying(partial(self._transactions.check_complete, self._producer))
            await retrying(self._check_not_dropped)
        self._unconfirmed = {}

    async def _check_not_dropped(self) -> None:
        still_open = await self._still_open()
        for each in still_open:
            if each.producer_id is not None or each.first_offset in self._unconfirmed[each.partition]:
                raise UnavailableError(f"Kafka dropped a commit marker for {_name(each)} (KAFKA-20734)")
        if still_open:
            raise NotYetError  # An earlier transaction of another producer hides whether ours has ended.

    async def _still_open(self) -> list[OpenTransaction]:
        written = self._unconfirmed
        return [
            each
            for each in await self._transactions.find_open({p.topic for p in written}, only=written)
            if each.producer_id in (self._producer.producer_id, None)
            and each.first_offset < written[each.partition].stop
        ]


@asynccontextmanager
async def writing(topology: Topology, shard: int) -> AsyncIterator[Writer]:
    """Fence the last producer with this shard's id, and start a new one. The caller limits the time."""
    settings = topology.settings
    async with connected(settings, new_admin(settings)) as admin:
        transactions = Transactions(admin)
        # Kafka refuses a transaction for the few milliseconds in which it completes the one before.
        client = new_producer(
            settings, transactional_id=transactional_id_of(settings, shard), retry_backoff_ms=20
        )
        try:
            name = patches.transactional_id(client)
            [repaired] = await _fence_and_repair(transactions, topology, [name])
            producer = await retrying(partial(_fence, transactions, settings, name, repaired))
        except BaseException:
            await client.stop()
            raise
        patches.set_producer_id(client, producer.producer_id, producer.epoch)
        async with connected(settings, client):
            yield Writer(client, producer, transactions)


def abort_commands(settings: Settings, hanging: Collection[OpenTransaction]) -> str:
    """A line for a shell, which aborts each transaction with Kafka's own tool."""
    return " && ".join(
        _command(settings, f"abort --topic {topic} --partition {number} --start-offset {first_offset}")
        for (topic, number), first_offset, *_ in sorted(hanging, key=lambda each: each.partition)
    )


async def _fence_and_repair(transactions: Transactions, topology: Topology, ids: list[str]) -> list[Producer]:
    settings = topology.settings
    producers = await run_all(retrying(partial(_fence, transactions, settings, id_)) for id_ in ids)
    topics = {*internal_topics(settings), *(topic for job in topology.jobs.values() for topic in job.outputs)}
    ours = {None, *(producer.producer_id for producer in producers)}
    known = [producer for producer in producers if producer.timeout_ms != _Note.UNKNOWN]
    repairs = 0
    found = await _find_hanging(transactions, topics)
    if len(ids) == settings.partitions:
        _warn_of_abandoned(settings, [each for each in found if each.producer_id not in ours])
    while hanging := [each for each in found if each.producer_id in ours]:
        repairable = {producer.producer_id for producer in known}
        work = [each for each in hanging if each.producer_id in repairable]
        if repairs < _UNNAMED_REPAIRS:
            work += [each for each in hanging if each.producer_id is None]
        if not work:
            if len(known) < len(producers):
                raise _unknown_outcome(settings, hanging)
            break
        await run_all(_repair(transactions, producer, work) for producer in known)
        repairs += 1
        found = await _find_hanging(transactions, topics)
    return producers


async def _fence(
    transactions: Transactions, settings: Settings, name: str, repaired: Producer | None = None
) -> Producer:
    """Start the id's next epoch. It may write only if it directly follows the epoch `repaired`."""
    last = await transactions.describe(name)
    if repaired and not (last and (last.producer_id, last.epoch) == (repaired.producer_id, repaired.epoch)):
        raise errors.ProducerFenced
    if last and last.timeout_ms == _Note.COMMITTED:
        if last.state == "Ongoing":  # Another worker's repair is under way, and a fence would abort it.
            await transactions.end(last, commit=True)
        elif last.state.endswith("Abort"):
            raise UserError(
                f"Kafka dropped a commit marker of {name} (KAFKA-20734) and then aborted the repair, so "
                "committed records may be lost. To go on, run the command that follows, and start the "
                "workers; then run `adflow verify`, and `adflow reset` if it finds a difference: "
                + _command(settings, f"forceTerminateTransaction --transactionalId {name}")
            )
    producer = await transactions.next_epoch(name, _Note.WRITING if repaired else _outcome(last))
    if last and producer.producer_id == last.producer_id and producer.epoch != last.epoch + 1:
        # Something fenced the id between our two requests, so the outcome that we stored may be out of date.
        await retrying(partial(transactions.next_epoch, name, _Note.UNKNOWN))
        raise errors.ProducerFenced
    return producer


def _outcome(last: Producer | None) -> _Note:
    """How the id's last transaction with records ended, if the next fence succeeds."""
    if last is None:
        return _Note.COMMITTED  # A new producer id has no records, so either outcome is right.
    if last.timeout_ms == _Note.WRITING:
        # A fence fails on an ongoing transaction. If it succeeds, the owner has committed in the meantime.
        return _Note.ABORTED if last.state.endswith("Abort") else _Note.COMMITTED
    return _Note(last.timeout_ms) if last.timeout_ms in (_Note.COMMITTED, _Note.ABORTED) else _Note.UNKNOWN


async def _find_hanging(transactions: Transactions, topics: Collection[str]) -> list[OpenTransaction]:
    """The open transactions, without those of unnamed producers that end within a moment."""
    found = await retrying(partial(transactions.find_open, topics))
    ends = {each.partition: each.end_offset for each in found if each.end_offset}
    deadline = time.monotonic() + _UNNAMED_WAIT_S
    while any(each.producer_id is None for each in found) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
        found = [
            each
            for each in await retrying(partial(transactions.find_open, topics))
            if each.producer_id is not None or each.first_offset < ends.get(each.partition, 0)
        ]
    return found


async def _repair(transactions: Transactions, producer: Producer, hanging: list[OpenTransaction]) -> None:
    commit = producer.timeout_ms == _Note.COMMITTED
    if its_own := [each for each in hanging if each.producer_id in (producer.producer_id, None)]:
        await transactions.send_markers(producer, [each.partition for each in its_own], commit)
        log.warning(
            "Sent the %s marker of %s again, as a transaction was still open in %s",
            "commit" if commit else "abort",
            producer.transactional_id,
            ", ".join(map(_name, its_own)),
        )


def _warn_of_abandoned(settings: Settings, others: list[OpenTransaction]) -> None:
    """Such a transaction may be from an id that Kafka has forgotten. No later round can decide it."""
    oldest_ms = time.time() * 1000 - _LONGEST_TRANSACTION_MS
    if abandoned := [each for each in others if each.written_ms and each.written_ms < oldest_ms]:
        log.warning(
            "A transaction that belongs to no worker has hung in %s for over 15 minutes, and holds back its "
            "readers. Abort it, and then run `adflow verify`: %s",
            ", ".join(map(_name, abandoned)),
            abort_commands(settings, abandoned),
        )


def _unknown_outcome(settings: Settings, hanging: list[OpenTransaction]) -> UserError:
    # The transaction of an unnamed producer may yet end by itself.
    error = UnavailableError if all(each.producer_id is None for each in hanging) else UserError
    return error(
        f"a transaction hangs in {', '.join(map(_name, hanging))} (KAFKA-20734), and Kafka no longer knows "
        "whether it committed. Abort it with the command that follows, and start the workers; then run "
        "`adflow verify`, and `adflow reset` if it finds a difference: " + abort_commands(settings, hanging)
    )


def _command(settings: Settings, arguments: str) -> str:
    login = "" if settings.kafka_security == "PLAINTEXT" else " --command-config client.properties"
    return f"kafka-transactions.sh --bootstrap-server {shlex.quote(settings.kafka)}{login} {arguments}"


def _name(transaction: OpenTransaction) -> str:
    return f"{transaction.partition.topic} partition {transaction.partition.partition}"


def transactional_id_of(settings: Settings, shard: int) -> str:
    return f"{settings.app_id}-{shard}"
