"""aiokafka still calls each hook in adflow.runtime.kafka.patches, and only for the client that has it."""

import asyncio
import ssl
import time

import pytest
from aiokafka import ConsumerRecord, TopicPartition, errors
from aiokafka.conn import AIOKafkaConnection
from aiokafka.consumer.fetcher import PartitionRecords

from adflow.connections import client_context
from adflow.engine.job import Source
from adflow.jobs.clicks.click import CLICK
from adflow.runtime.decoding import Fetched
from adflow.runtime.kafka import patches
from adflow.runtime.kafka.clients import connected, new_admin, new_consumer, new_producer
from adflow.runtime.kafka.reader import reading, wait_for_records
from adflow.runtime.kafka.transactions import Transactions, retrying


@pytest.fixture(scope="module")
def app(make_module_app):
    return make_module_app(redis_url=None, mysql_url=None)


@pytest.fixture
def partition(app, request):
    topic = f"{app.id}.{request.node.name.replace('[', '.').rstrip(']')}"
    app.topics.create(topic)
    return TopicPartition(topic, 0)


async def test_only_a_patched_consumer_returns_raw_records(app, partition, monkeypatch):
    settings, verdicts, is_abort_marker = app.settings(), [], patches._is_abort_marker

    def spy(batch):
        verdicts.append(is_abort_marker(batch))
        return verdicts[-1]

    monkeypatch.setattr(patches, "_is_abort_marker", spy)
    async with connected(settings, new_producer(settings, transactional_id=app.id)) as producer:
        for value, end in (b"aborted", producer.abort_transaction), (b"kept", producer.commit_transaction):
            await producer.begin_transaction()
            await producer.send_and_wait(partition.topic, value)
            await end()
    for patched in (True, False):
        async with connected(settings, new_consumer(settings)) as consumer:
            if patched:
                patches.use_raw_records(consumer)
            consumer.assign([partition])
            consumer.seek(partition, 0)
            await asyncio.wait_for(patches.fetch_waiter(consumer), 60)
            while not (taken := await consumer.getmany(timeout_ms=1000, max_records=1)):
                pass
            [record] = taken[partition]
            assert (record.value, record.offset) == (b"kept", 2)
            assert isinstance(record, ConsumerRecord) != patched
    assert verdicts == [True]


async def test_raw_records_are_taken_from_within_batches_and_past_aborted_ones(app, partition):
    settings = app.settings()
    async with connected(settings, new_producer(settings, transactional_id=app.id)) as producer:
        for end in producer.commit_transaction, producer.abort_transaction, producer.commit_transaction:
            await producer.begin_transaction()
            [batch] = patches.build_batches([(None, b"x")] * 10, 10_000, compress=True)
            await (await producer.send_batch(batch, partition.topic, partition=0))
            await end()
    fetched = Fetched(Source(partition.topic, CLICK))
    async with reading(settings) as reader, asyncio.timeout(60):
        reader.assign({partition: 3})
        while reader.positions[partition] < 33:
            await wait_for_records([reader], 1)
            await reader.take_into(lambda _: fetched, 3, 1000)
    assert (list(fetched.offsets), fetched.values) == ([*range(3, 10), *range(22, 32)], [b"x"] * 17)


async def test_a_quiet_topic_does_not_hold_up_a_busy_one(app, partition):
    settings, quiet = app.settings(), TopicPartition(f"{partition.topic}.quiet", 0)
    app.topics.create(quiet.topic)
    # Unpatched, a fetch of the quiet topic alone would outlast the test.
    consumer = new_consumer(settings, fetch_max_wait_ms=600_000, request_timeout_ms=700_000)
    async with connected(settings, new_producer(settings)) as producer, connected(settings, consumer):
        patches.use_raw_records(consumer)
        patches.time_fetches(consumer, 50, 1)
        consumer.assign([partition, quiet])
        consumer.seek(partition, 0)
        consumer.seek(quiet, 0)
        async with asyncio.timeout(60):
            for value in b"first", b"second":
                await producer.send_and_wait(partition.topic, value)
                await patches.fetch_waiter(consumer)
                await asyncio.sleep(0.3)
                [record] = (await consumer.getmany())[partition]
                assert record.value == value


async def test_in_a_steady_stream_a_fetch_gathers_records(app, partition):
    settings = app.settings()
    consumer = new_consumer(settings, fetch_max_wait_ms=600_000, request_timeout_ms=700_000)
    async with connected(settings, new_producer(settings)) as producer, connected(settings, consumer):
        patches.use_raw_records(consumer)
        patches.time_fetches(consumer, 600_000, 1000)
        consumer.assign([partition])
        consumer.seek(partition, 0)
        async with asyncio.timeout(60):
            for values in [b"the first is not held back"], [b"a", b"b", bytes(1000)]:
                for value in values:
                    await producer.send_and_wait(partition.topic, value)
                await patches.fetch_waiter(consumer)
                assert [record.value for record in (await consumer.getmany())[partition]] == values


def test_a_marker_that_compaction_emptied_is_no_abort():
    assert not patches._is_abort_marker(iter([]))
    with pytest.raises(errors.KafkaError):  # or the patch is no longer needed
        PartitionRecords._contains_abort_marker(None, iter([]))


async def test_a_group_member(app, partition):
    settings, assigned_at_hook = app.settings(), []
    consumer = new_consumer(settings, group_id=app.id, auto_offset_reset="latest")

    async def hook():
        assigned_at_hook.append(consumer.assignment())

    async with connected(settings, new_admin(settings)) as admin:
        async with connected(settings, consumer):
            patches.before_assignment(consumer, hook)
            consumer.subscribe([partition.topic])
            async with asyncio.timeout(60):
                while not consumer.assignment():
                    await consumer.getmany(timeout_ms=50)
            assert assigned_at_hook[0] == set()
            generation, member = patches.generation_and_member(consumer)
            assert await patches.heartbeat(consumer, app.id, generation, member) is errors.NoError
            await patches.commit_offsets(consumer, {partition: 7})
            assert (await admin.list_consumer_group_offsets(app.id))[partition].offset == 7
            await patches.remove_member(consumer, app.id, member)
            assert (
                await patches.heartbeat(consumer, app.id, generation, member) is errors.UnknownMemberIdError
            )
        assert await patches.may_join_group(admin, app.id)
        await patches.delete_group(admin, app.id)
        assert app.id not in [group for group, *_ in await admin.list_consumer_groups()]


@pytest.mark.parametrize("compress", [False, True], ids=["plain", "zstd"])
async def test_a_producer_keeps_the_epoch_that_it_is_given_and_sends_built_batches(app, partition, compress):
    settings, values = app.settings(), [b"%0100d" % number for number in range(100)]
    async with connected(settings, new_admin(settings)) as admin:
        transactions, began_ms = Transactions(admin), int(time.time() * 1000)
        given = await retrying(lambda: transactions.next_epoch(partition.topic, 12_345))
        producer = new_producer(settings, transactional_id=partition.topic)
        assert patches.transactional_id(producer) == partition.topic
        patches.set_producer_id(producer, given.producer_id, given.epoch)
        async with connected(settings, producer), producer.transaction():
            batches = patches.build_batches(((None, value) for value in values), 1000, compress)
            for batch in batches:
                await (await producer.send_batch(batch, partition.topic, partition=0))
            described = await transactions.describe(partition.topic)
            assert described == given._replace(state="Ongoing", start_ms=described.start_ms)
            assert began_ms <= described.start_ms <= time.time() * 1000
            [found] = await transactions.find_open([partition.topic])
            assert (found.partition, found.first_offset, found.producer_id) == (
                partition,
                0,
                given.producer_id,
            )
        await retrying(lambda: transactions.check_complete(given))
        assert await transactions.find_open([partition.topic]) == []
    assert max(batch.size() for batch in batches) in (range(500) if compress else range(800, 1001))
    assert app.topics.read(partition.topic) == values


async def test_sequence_numbers_wrap_to_zero(app, partition):
    settings = app.settings()
    async with connected(settings, new_producer(settings)) as producer:
        producer._txn_manager._sequence_numbers[partition] = 2**31 - 2
        # A broker may insist that the first record of an empty partition has sequence number 0.
        app.topics.send(partition.topic, ["first"])
        for value in b"a", b"b", b"c", b"d":
            await producer.send_and_wait(partition.topic, value)
    assert app.topics.read(partition.topic) == [b"first", b"a", b"b", b"c", b"d"]


async def test_an_admin_client_avoids_a_dead_broker_and_can_be_disconnected(app, partition, monkeypatch):
    settings = app.settings()
    async with connected(settings, new_admin(settings)) as admin:
        monkeypatch.setattr(admin._client, "get_random_node", lambda: pytest.fail("it chose at random"))
        assert partition.topic in await admin.list_topics()
        facts = await patches.topic_facts(admin, [partition.topic, "missing"])
        assert facts[partition.topic] == patches.TopicFacts(1, 1, frozenset({"Read", "Write", "Delete"}))
        assert facts["missing"].partitions == 0
        patches.disconnect(admin)
        with pytest.raises(asyncio.CancelledError):
            await admin.list_topics()


async def test_a_challenge_to_an_oauth_token_is_answered():
    connection = AIOKafkaConnection("127.0.0.1", 1)
    assert await connection.authenticator_oauth().step(b'{"status":"invalid_token"}') == (b"\x01", True)


def test_a_named_ca_file_is_not_checked_strictly(monkeypatch):
    def as_in_python_3_13(cafile):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    assert client_context(None).verify_flags & ssl.VERIFY_X509_STRICT
    context = client_context("ca.pem")
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)
