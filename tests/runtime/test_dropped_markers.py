"""Kafka 4.4 drops a transaction's marker for a partition that has no leader (KAFKA-20734).

Every scenario is an app with one topic on a second broker. They run together and share one outage of it.
"""

import asyncio
import shlex
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewTopic

from adflow.engine.topology import build_topology
from adflow.errors import UnavailableError, UserError
from adflow.local.kafka import Kafka
from adflow.runtime import fencing
from adflow.runtime.fencing import fence_all, writing
from adflow.runtime.kafka.clients import connected, new_admin
from adflow.runtime.kafka.transactions import Transactions, retrying
from adflow.settings import Settings
from tests.support import free_port
from tests.support.topics import Topics

pytestmark = pytest.mark.slow

KINDS = ("changelog", "results", "shuffle", "rejects", "enriched", "write-only")


class Scenario:
    def __init__(self, kafka, barrier, app_id, kind):
        output = f"{app_id}.{kind}"
        self.settings = Settings(
            _env_file=None, kafka=kafka, app_id=app_id, partitions=2, enriched_topic=output
        )
        self.topology = build_topology(self.settings)
        self.id = f"{app_id}-1"
        self.partition = TopicPartition(output if kind in KINDS[4:] else f"{app_id}-{kind}", 0)
        self._barrier = barrier

    async def run(self, steps):
        async with (
            connected(self.settings, new_admin(self.settings)) as admin,
            AsyncExitStack() as self.stack,
        ):
            self.transactions = Transactions(admin)
            await admin.create_topics([NewTopic(self.partition.topic, -1, -1, replica_assignments={0: [2]})])
            await steps(self)

    async def writer(self):
        return await self.stack.enter_async_context(writing(self.topology, 1))

    async def write(self, writer, value):
        await writer.begin()
        sent = await writer.client.send_and_wait(self.partition.topic, value)
        return {self.partition: range(sent.offset, sent.offset + 1)}

    @asynccontextmanager
    async def outage(self):
        """The block ends the transaction while its partition has no leader."""
        for _ in "ready", "stopped":
            await self._barrier.wait()
        yield
        while (await self.describe()).state.startswith(("Ongoing", "Prepare")):
            await asyncio.sleep(0.05)
        for _ in "ended", "started":
            await self._barrier.wait()
        assert len(await self.hanging()) == 1, "Kafka did not drop the marker"

    async def describe(self):
        return await retrying(partial(self.transactions.describe, self.id))

    async def hanging(self):
        return await retrying(partial(self.transactions.find_open, [self.partition.topic]))

    async def fence_and_crash(self):
        """Fence twice, and each time stop before the repair."""
        for _ in range(2):
            await retrying(partial(fencing._fence, self.transactions, self.settings, self.id))

    async def expect(self, values):
        """Nothing hangs, and exactly these values are visible even after the id has committed again."""
        assert await self.hanging() == []
        writer = await self.writer()
        await writer.commit(await self.write(writer, b"next"))
        await writer.confirm()
        visible = await asyncio.to_thread(Topics(self.settings.kafka).read, self.partition.topic)
        assert visible == [*values, b"next"]

    async def drop_commit(self):
        writer = await self.writer()
        written = await self.write(writer, b"committed")
        async with self.outage():
            await writer.commit(written)
        return writer

    async def drop_abort(self):
        await self.write(await self.writer(), b"aborted")
        async with self.outage():
            await self.fence_and_crash()

    async def interrupt_repair(self):
        """A repair has added its partition to a transaction, and got no further."""

        async def crash(*_):
            raise SystemError

        await self.drop_commit()
        self.transactions.end = crash
        with pytest.raises(SystemError):
            await fencing._fence_and_repair(self.transactions, self.topology, [self.id])
        del self.transactions.end


async def commit_is_noticed_and_repaired(app):
    writer = await app.drop_commit()
    with pytest.raises(UnavailableError, match=f"dropped a commit marker for {app.partition.topic}"):
        await writer.begin()
    await app.fence_and_crash()
    await fence_all(app.topology)
    await app.expect([b"committed"])


async def abort_is_repaired(app):
    await app.drop_abort()
    await fence_all(app.topology)
    await app.expect([])


async def next_owner_repairs_before_it_writes(app):
    await app.drop_abort()
    await app.writer()
    await app.expect([])


async def interrupted_repair_is_finished(app):
    await app.interrupt_repair()
    await fence_all(app.topology)
    await app.expect([b"committed"])


async def aborted_repair_is_refused(app):
    await app.interrupt_repair()
    await app.transactions.end(await app.describe(), commit=False)  # as the transaction's timeout would
    for _ in range(2):
        with pytest.raises(UserError, match="committed records may be lost") as raised:
            await fence_all(app.topology)
    assert last_command(app, raised) == ["forceTerminateTransaction", "--transactionalId", app.id]


async def forgotten_outcome_is_refused(app):
    await app.drop_abort()
    async with AIOKafkaProducer(bootstrap_servers=app.settings.kafka, transactional_id=app.id):
        pass  # This is how release 1 fences.
    for start in partial(fence_all, app.topology), app.writer:
        with pytest.raises(UserError, match="no longer knows whether it committed") as raised:
            await start()
    where = ["--topic", app.partition.topic, "--partition", "0", "--start-offset", "0"]
    assert last_command(app, raised) == ["abort", *where]
    assert len(await app.hanging()) == 1


def last_command(app, raised):
    words = shlex.split(str(raised.value).rpartition(": ")[2])
    assert words[:3] == ["kafka-transactions.sh", "--bootstrap-server", app.settings.kafka]
    return words[3:]


CASES = [
    *((steps, kind) for steps in (commit_is_noticed_and_repaired, abort_is_repaired) for kind in KINDS),
    (next_owner_repairs_before_it_writes, "shuffle"),
    (interrupted_repair_is_finished, "changelog"),
    (aborted_repair_is_refused, "changelog"),
    (forgotten_outcome_is_refused, "shuffle"),
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """What each case raised, or None."""
    ports = [free_port(), free_port()]
    alone = {
        "controller.quorum.voters": f"1@127.0.0.1:{ports[0] + 1}",
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.replication.factor": 1,
    }
    kafka = Kafka(tmp_path_factory.mktemp("kafka"), ports, version="4.4.0", properties=alone)
    steady, flaky = kafka.nodes
    flaky.properties |= {"process.roles": "broker", "listeners": f"PLAINTEXT://127.0.0.1:{flaky.port}"}
    address = f"127.0.0.1:{steady.port}"

    async def run_all():
        # The coordinator's log is created now, so that all of it is on the steady broker.
        async with AIOKafkaProducer(bootstrap_servers=address, transactional_id="first"):
            await asyncio.to_thread(flaky.start)
        barrier = asyncio.Barrier(len(CASES) + 1)
        runs = [
            asyncio.create_task(Scenario(address, barrier, f"app{number}", kind).run(steps))
            for number, (steps, kind) in enumerate(CASES)
        ]
        for action in flaky.stop, flaky.start:
            waiting = asyncio.create_task(barrier.wait())
            done, _ = await asyncio.wait([waiting, *runs], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            await asyncio.to_thread(action)
            await barrier.wait()
        return await asyncio.gather(*runs, return_exceptions=True)

    def without_read_right(self, admin, init=Transactions.__init__):
        init(self, admin)
        self._unreadable |= {f"app{number}.write-only" for number in range(len(CASES))}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transactions, "__init__", without_read_right)
        try:
            steady.start()
            return dict(zip(CASES, asyncio.run(asyncio.wait_for(run_all(), 300)), strict=True))
        finally:
            kafka.kill()


@pytest.mark.parametrize(("steps", "kind"), CASES)
def test_dropped_marker(failures, steps, kind):
    if failure := failures[steps, kind]:
        raise failure
