"""Finds a moment of a running app: exactly the transactions that had committed by then.

Such a set is consistent, because a worker reads only committed messages. Kafka tells it only piecemeal, so
the ends of the logs are asked for between two looks at the workers' transactions. If no transaction has begun
or ended in between, and none is half way through its commit, the answers belong to one moment.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from aiokafka import TopicPartition, errors

from adflow.admin.app import App, Offsets
from adflow.errors import UnavailableError
from adflow.runtime.fencing import transactional_id_of
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.transactions import ID_NOT_FOUND, OpenTransaction, Transactions

_PATIENCE_S = 120
_MAX_PAUSE_S = 0.02


class Cut(NamedTuple):
    time_ms: int
    ends: Offsets
    # By partition and producer, where a transaction began that was still open. It is outside the cut.
    open_from: Mapping[tuple[TopicPartition, int | None], int]

    def stable_end(self, partition: TopicPartition) -> int:
        """The cut of a partition that has only one writer at a time."""
        firsts = [offset for (held, _), offset in self.open_from.items() if held == partition]
        return min([self.ends[partition], *firsts])

    def holds(self, partition: TopicPartition, producer_id: int, offset: int) -> bool:
        return offset < self.open_from.get((partition, producer_id), self.ends[partition])


class _State(NamedTuple):
    producer_id: int
    epoch: int
    state: str
    start_ms: int


async def find_cut(app: App) -> Cut:
    deadline, cause = time.monotonic() + _PATIENCE_S, ""
    while time.monotonic() < deadline:
        try:
            found = await _try_cut(app)
        except errors.KafkaError as error:
            if not error.retriable:
                raise
            found = f"Kafka answered with {type(error).__name__}"
        if isinstance(found, Cut):
            return found
        cause = found
        # A random pause cannot fall into step with the workers' rounds.
        await asyncio.sleep(random.uniform(0, _MAX_PAUSE_S))
    raise UnavailableError(f"no consistent copy could be taken in {_PATIENCE_S} s, as {cause}")


async def _try_cut(app: App) -> Cut | str:
    """The cut, or why this try has failed."""
    partitions = [p for kind in ("changelog", "results", "shuffle") for p in app.shards_of(kind)]
    coordinators = await _coordinators(app)
    before = await _states(app, coordinators)
    ends = await app.ends(partitions)
    still_open = await Transactions(app.admin).find_open({p.topic for p in partitions})
    after = await _states(app, coordinators)
    if before != after or any(each.state.startswith("Prepare") for each in after.values()):
        return "some worker was always committing; try again nearer to Kafka, or with fewer workers"
    ongoing = {each.producer_id for each in after.values() if each.state == "Ongoing"}
    if hanging := [each for each in still_open if each.producer_id not in ongoing]:
        return _hangs(hanging[0])
    open_from = {(each.partition, each.producer_id): each.first_offset for each in still_open}
    return Cut(int(time.time() * 1000), ends, open_from)


async def _coordinators(app: App) -> dict[int, list[str]]:
    ids = defaultdict(list)
    for shard in range(app.settings.partitions):
        name = transactional_id_of(app.settings, shard)
        ids[await patches.transaction_coordinator(app.admin, name)].append(name)
    return ids


async def _states(app: App, coordinators: Mapping[int, list[str]]) -> dict[str, _State]:
    asked = (
        patches.send_request(app.admin, patches.DescribeTransactions(ids, {}), node)
        for node, ids in coordinators.items()
    )
    answers: list[Any] = await asyncio.gather(*asked)
    states = {}
    for found in (each for answer in answers for each in answer.to_object()["transactions"]):
        if found["error"] not in (0, ID_NOT_FOUND):
            raise errors.for_code(found["error"])(found["id"])
        states[found["id"]] = _State(*(found[name] for name in _State._fields))
    return states


def _hangs(transaction: OpenTransaction) -> str:
    topic, number = transaction.partition
    if transaction.producer_id is None:
        return f"this user may not read {topic}; grant it Read"
    return f"a transaction hangs in {topic} partition {number}; start a worker, which ends it or says how to"
