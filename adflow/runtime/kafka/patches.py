"""Everything that adflow uses of aiokafka beyond its public API, including the requests that it lacks.

Each patch but `_OAuthAuthenticator` changes a single client, so a user's own clients in the process behave
as usual. aiokafka's version is pinned, and tests/runtime/test_patches.py checks that it still calls each
hook. The hooks for OAuth are checked on a broker that asks for it, in tests/security.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import chain, dropwhile, islice
from typing import Any
from weakref import WeakKeyDictionary, proxy

from aiokafka import AIOKafkaProducer, TopicPartition, conn, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.client import ConnectionGroup, CoordinationType
from aiokafka.consumer import fetcher
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.protocol.admin import DeleteGroupsRequest
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.group import HeartbeatRequest, LeaveGroupRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
    TaggedFields,
)
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.structs import OffsetAndMetadata

Records = Iterable[tuple[bytes | None, bytes | None]]

# Any client


def _network(client: Any) -> Any:
    return client.client if isinstance(client, AIOKafkaProducer) else client._client


def disconnect(client: Any) -> None:
    """Close a client's connections at once. Each of its tasks ends when it next tries to reach a broker."""

    async def refuse(*args: object, **kwargs: object) -> None:
        raise asyncio.CancelledError

    network = _network(client)
    network.send = network.ready = network._get_conn = refuse
    # The client's own `close` would wait for each broker to hang up, on futures that were just cancelled.
    if network._sync_task:
        network._sync_task.cancel()
    for connection in list(network._conns.values()):
        connection.close()


def brokers(client: Any) -> list[Any]:
    """The brokers that the cluster advertises, each with its `nodeId`, `host` and `port`."""
    return list(_network(client).cluster.brokers())


async def is_reachable(client: Any, broker: Any) -> bool:
    return bool(await _network(client).ready(broker.nodeId))


def reconnect_for_new_tokens(client: Any) -> Any:
    """Have a client that logs in by OAuth replace each connection once there is a newer token. Returns it.

    A broker may hang up when a connection's token expires, and aiokafka cannot log in again (KIP-368). A
    connection is closed only while no request waits on it, so no request fails or overtakes another.
    """
    network = _network(client)
    get_connection, tokens = network._get_conn, network._sasl_oauth_token_provider
    token_of: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    async def get_fresh(node_id: int, *, group: int = ConnectionGroup.DEFAULT, **options: Any) -> Any:
        token, old = tokens.latest(), network._conns.get((node_id, group))
        if old and token_of.get(old, token) != token and not old._requests:
            old.close()
        if connection := await get_connection(node_id, group=group, **options):
            token_of.setdefault(connection, token)
        return connection

    if tokens:
        network._get_conn = get_fresh
    return client


class _OAuthAuthenticator(conn.OAuthAuthenticator):  # type: ignore[misc]
    async def step(self, payload: bytes | None) -> Any:
        # Kafka answers a bad token with a challenge, and gives the error only after this reply (RFC 7628).
        # aiokafka ignores the challenge and believes that it is logged in.
        return (b"\x01", True) if payload else await super().step(payload)


# Each connection makes its own authenticator, so there is no hook for one client. A good login is unchanged.
conn.OAuthAuthenticator = _OAuthAuthenticator


# Consumers


def use_raw_records(consumer: Any, on_batch: Callable[[TopicPartition, Any], None] | None = None) -> None:
    """Make a started consumer's `getmany` give the decoder's own records: key, value, offset and timestamp.

    aiokafka's loop over the records costs more than decoding them. Call this before assigning partitions, and
    never call `getone`. `on_batch` is shown each batch before its records are taken, even a marker's or an
    aborted one.
    """
    consumer._fetcher._records = _RawFetches(on_batch)


class _WholeBatch:
    """Looks to aiokafka like a batch with one record, which is this object.

    So aiokafka still checks each batch and drops the aborted ones, but does not touch their records.
    """

    is_control_batch = False

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.validate_crc = batch.validate_crc
        self.producer_id = batch.producer_id
        self.next_offset = batch.next_offset
        self.offset = batch.next_offset - 1
        if batch.producer_id is not None:  # The formats before Kafka 0.11 have none of these.
            self.base_offset = batch.base_offset
            self.is_transactional = batch.is_transactional

    def __iter__(self) -> Iterator[Any]:
        return iter((self,))


class _WholeBatches:
    def __init__(self, batches: Any, on_batch: Callable[[Any], None] | None) -> None:
        self.has_next = batches.has_next
        self._batches = batches
        self._on_batch = on_batch

    def next_batch(self) -> Any:
        batch = self._batches.next_batch()
        if self._on_batch:
            self._on_batch(batch)
        return batch if batch.is_control_batch else _WholeBatch(batch)


class _RawFetches(OrderedDict[TopicPartition, Any]):
    """The fetcher's buffer of responses. It patches each response as it arrives."""

    def __init__(self, on_batch: Callable[[TopicPartition, Any], None] | None) -> None:
        super().__init__()
        self._on_batch = on_batch
        # Whether a response has come since the last fetch was sent.
        self.has_new = False

    def __setitem__(self, partition: TopicPartition, fetched: Any) -> None:
        if isinstance(fetched, fetcher.FetchResult):
            response, start = fetched._partition_records, fetched._partition_records.next_fetch_offset
            on_batch = partial(self._on_batch, partition) if self._on_batch else None
            response._records = _WholeBatches(response._records, on_batch)
            response._consumer_record = lambda partition, whole: whole.batch
            response._contains_abort_marker = _is_abort_marker
            # Kafka sends whole batches, so the first may begin before the offset that was asked for.
            records = dropwhile(lambda record: record.offset < start, chain.from_iterable(response))
            fetched.getall = partial(_take_records, proxy(fetched), records)
        self.has_new = True
        super().__setitem__(partition, fetched)


def _take_records(fetched: Any, records: Iterator[Any], max_records: int | None) -> list[Any]:
    """Stands in for `FetchResult.getall`. After a corrupt batch, the response is dropped and fetched anew."""
    if not (fetched.has_more() and fetched.check_assignment(fetched._topic_partition)):
        return []
    response, fetched._partition_records = fetched._partition_records, None
    taken = list(islice(records, max_records))
    if len(taken) == max_records:
        response.next_fetch_offset = taken[-1].offset + 1
        fetched._partition_records = response
    fetched._assignment.state_value(fetched._topic_partition).consumed_to(response.next_fetch_offset)
    return taken


def _is_abort_marker(batch: Any) -> bool:
    # Compaction can empty a marker's batch, and aiokafka would then raise at every read of it.
    record = next(batch, None)
    return record is not None and fetcher.ControlRecord.parse(record.key) == fetcher.ABORT_MARKER


def time_fetches(consumer: Any, wait_ms: int, gather_bytes: int) -> None:
    """Make a consumer with raw records wait only `wait_ms` in two kinds of fetch.

    Once a partition's records have lain untaken for 100 ms, aiokafka fetches the broker's other partitions
    alone. It sends a broker one fetch at a time, so if those are quiet, the busy one waits with them.

    It also fetches again as soon as records are taken. In a steady stream that would end at the next record,
    and all later ones would miss the next take. So such a fetch waits for `gather_bytes`.
    """
    fetching = consumer._fetcher
    plan, usual_ms, fetches = fetching._get_actions_per_node, fetching._fetch_max_wait_ms, fetching._records

    def plan_fetches(assignment: Any) -> Any:
        is_timed = fetches or fetches.has_new
        fetching._fetch_max_wait_ms = wait_ms if is_timed else usual_ms
        fetching._fetch_min_bytes = gather_bytes if is_timed else 1
        requests, *others = plan(assignment)
        fetches.has_new &= not requests
        return requests, *others

    fetching._get_actions_per_node = plan_fetches


def fetch_waiter(consumer: Any) -> asyncio.Future[None]:
    """A future that is done when the consumer holds fetched records. Cancel it when you stop waiting."""
    waiter: asyncio.Future[None] = consumer._fetcher._create_fetch_waiter()
    if consumer._fetcher._records:
        waiter.set_result(None)
    return waiter


# Members of a consumer group


def before_assignment(consumer: Any, hook: Callable[[], Awaitable[None]]) -> None:
    """Whenever this started consumer leads its group, await `hook` before it assigns the partitions."""
    coordinator = consumer._coordinator
    assign = coordinator._perform_assignment

    async def hook_and_assign(response: Any) -> Any:
        await hook()
        return await assign(response)

    coordinator._perform_assignment = hook_and_assign


def request_rejoin(consumer: Any) -> None:
    consumer._coordinator.request_rejoin()


def generation_and_member(consumer: Any) -> tuple[int, str]:
    return consumer._coordinator.generation, consumer._coordinator.member_id


async def heartbeat(consumer: Any, group: str, generation: int, member_id: str) -> type[Exception]:
    """Send one heartbeat now. Returns the class of Kafka's error, which is `errors.NoError` for none."""
    response = await consumer._coordinator._send_req(HeartbeatRequest(group, generation, member_id))
    error: type[Exception] = errors.for_code(response.error_code)
    return error


async def remove_member(consumer: Any, group: str, member_id: str) -> None:
    await consumer._coordinator.ensure_coordinator_known()
    await consumer._coordinator._send_req(LeaveGroupRequest(group, member_id))


async def commit_offsets(consumer: Any, positions: Mapping[TopicPartition, int]) -> None:
    """Unlike `consumer.commit`, this accepts partitions that the group has not assigned to the consumer."""
    offsets = {partition: OffsetAndMetadata(offset, "") for partition, offset in positions.items()}
    await consumer._coordinator._do_commit_offsets(None, offsets)


# Producers


def build_batches(records: Records, max_bytes: int, compress: bool) -> list[Any]:
    """Pack records into transactional batches for `send_batch`. A larger record gets a batch of its own."""
    now_ms = int(time.time() * 1000)
    codec = DefaultRecordBatch.CODEC_ZSTD if compress else DefaultRecordBatch.CODEC_NONE
    new_batch = partial(BatchBuilder, max_bytes, codec, is_transactional=True)
    batches = [new_batch()]
    # This calls the native builder directly, because aiokafka's wrapper would triple the cost of a record.
    append, count, no_headers = batches[-1]._builder.append, 0, list[Any]()
    for key, value in records:
        if append(count, now_ms, key, value, no_headers) is None:
            batches[-1]._relative_offset = count
            batches.append(new_batch())
            append, count = batches[-1]._builder.append, 0
            append(count, now_ms, key, value, no_headers)
        count += 1
    batches[-1]._relative_offset = count
    return batches


def transactional_id(producer: Any) -> str:
    return str(producer._txn_manager.transactional_id)


def set_producer_id(producer: Any, producer_id: int, epoch: int) -> None:
    """Call this before `start`, which then keeps this epoch instead of asking Kafka for the next."""
    producer._txn_manager.set_pid_and_epoch(producer_id, epoch)


def wrap_sequence_numbers(producer: Any) -> None:
    """Kafka expects sequence number 0 after 2**31 - 1, where aiokafka would send a negative one."""
    numbers = producer._txn_manager._sequence_numbers

    def increment(partition: TopicPartition, count: int) -> None:
        numbers[partition] = (numbers[partition] + count) % 2**31

    producer._txn_manager.increment_sequence_number = increment


# Admin clients


class AdminClient(AIOKafkaAdminClient):  # type: ignore[misc]
    async def _send_request(self, request: Any, node_id: int | None = None) -> Any:
        # Where any broker will do, aiokafka picks one at random, and fails if that one is down.
        if node_id is None:
            for broker in brokers(self):
                if await is_reachable(self, broker):
                    return await super()._send_request(request, broker.nodeId)
        return await super()._send_request(request, node_id)


async def send_request(admin: Any, request: Any, node_id: int | None = None) -> Any:
    """Send a request of `aiokafka.protocol` to one broker, or to any that answers."""
    return await admin._send_request(request, node_id)


async def transaction_coordinator(admin: Any, transactional_id: str) -> int:
    return int(await _network(admin).coordinator_lookup(CoordinationType.TRANSACTION, transactional_id))


async def topic_metadata(admin: Any, topics: Collection[str]) -> list[dict[str, Any]]:
    """Each topic's `topic`, `error_code` and `partitions`. Asking never creates a topic."""
    response = await send_request(admin, MetadataRequest(list(topics), allow_auto_topic_creation=False))
    return list(response.to_object()["topics"])


async def may_join_group(admin: Any, group: str) -> bool:
    # A heartbeat from no member changes nothing, and any broker first checks the right to send it.
    response = await send_request(admin, HeartbeatRequest(group, -1, "adflow-check"))
    return bool(response.error_code != errors.GroupAuthorizationFailedError.errno)


async def delete_group(admin: Any, group: str) -> None:
    """A group that does not exist is no error."""
    coordinator = await admin.find_coordinator(group)
    [(_, code)] = (await send_request(admin, DeleteGroupsRequest([group]), coordinator)).results
    if (error := errors.for_code(code)) not in (errors.NoError, errors.GroupIdNotFound):
        raise error(group)


# Requests that aiokafka lacks


def request_class(key: int, version: int, fields: Any, answer: Any, flexible: bool = False) -> Any:
    """The class of a request, which takes the values of the schema `fields` in order."""
    api = {"API_KEY": key, "API_VERSION": version}
    response = type("Answer", (Response,), {**api, "SCHEMA": answer})
    struct = type(
        "Question",
        (RequestStruct,),
        {**api, "SCHEMA": fields, "RESPONSE_TYPE": response, "FLEXIBLE_VERSION": flexible},
    )

    class CustomRequest(Request[struct]):  # type: ignore[misc]
        API_KEY = key

        def __init__(self, *values: Any) -> None:
            self._values = values

        def build(self, struct: Any) -> Any:
            return struct(*self._values)

    return CustomRequest


_TEXT = String("utf-8")
_NODES = Array(Int32)
_PARTITION_V8 = (
    *(("error", Int16), ("number", Int32), ("leader", Int32), ("epoch", Int32)),
    *(("replicas", _NODES), ("in_sync", _NODES), ("offline", _NODES)),
)
_TOPIC_V8 = (
    *(("error", Int16), ("name", _TEXT), ("internal", Boolean)),
    *(("partitions", Array(*_PARTITION_V8)), ("rights", Int32)),
)
_MetadataV8 = request_class(
    3,
    8,
    Schema(("topics", Array(_TEXT)), ("create", Boolean), ("cluster_rights", Boolean), ("rights", Boolean)),
    Schema(
        ("throttle_ms", Int32),
        ("brokers", Array(("id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))),
        ("cluster", _TEXT),
        ("controller", Int32),
        ("topics", Array(*_TOPIC_V8)),
        ("cluster_rights", Int32),
    ),
)
_NAME = CompactString("utf-8")
_TAGS = ("tags", TaggedFields)
_TOPICS = CompactArray(("name", _NAME), ("partitions", CompactArray(Int32)), _TAGS)
_TRANSACTION = (
    *(("error", Int16), ("id", _NAME), ("state", _NAME), ("timeout_ms", Int32), ("start_ms", Int64)),
    *(("producer_id", Int64), ("epoch", Int16), ("topics", _TOPICS), _TAGS),
)
DescribeTransactions = request_class(
    65,
    0,
    Schema(("ids", CompactArray(_NAME)), _TAGS),
    Schema(("throttle_ms", Int32), ("transactions", CompactArray(*_TRANSACTION)), _TAGS),
    flexible=True,
)
_PRODUCER = (
    *(("producer_id", Int64), ("epoch", Int32), ("last_sequence", Int32), ("last_ms", Int64)),
    *(("coordinator_epoch", Int32), ("open_since", Int64), _TAGS),
)
_PARTITION_PRODUCERS = CompactArray(
    ("number", Int32), ("error", Int16), ("message", _NAME), ("producers", CompactArray(*_PRODUCER)), _TAGS
)
DescribeProducers = request_class(
    61,
    0,
    Schema(("topics", _TOPICS), _TAGS),
    Schema(
        ("throttle_ms", Int32),
        ("topics", CompactArray(("name", _NAME), ("partitions", _PARTITION_PRODUCERS), _TAGS)),
        _TAGS,
    ),
    flexible=True,
)


class _Uuid:
    """The wire type of a topic's id, as hexadecimal text."""

    encode = staticmethod(bytes.fromhex)

    @staticmethod
    def decode(data: BytesIO) -> str:
        return data.read(16).hex()


NO_ID = "00" * 16
_PARTITIONS_V10 = CompactArray(
    *(("error", Int16), ("number", Int32), ("leader", Int32), ("epoch", Int32)),
    *((name, CompactArray(Int32)) for name in ("replicas", "in_sync", "offline")),
    _TAGS,
)
_TOPICS_V10 = CompactArray(
    *(("error", Int16), ("name", _NAME), ("id", _Uuid), ("internal", Boolean)),
    *(("partitions", _PARTITIONS_V10), ("rights", Int32), _TAGS),
)
MetadataWithIds = request_class(
    3,
    10,
    Schema(
        ("topics", CompactArray(("id", _Uuid), ("name", _NAME), _TAGS)),
        *(("create", Boolean), ("cluster_rights", Boolean), ("rights", Boolean), _TAGS),
    ),
    Schema(
        ("throttle_ms", Int32),
        ("brokers", CompactArray(("id", Int32), ("host", _NAME), ("port", Int32), ("rack", _NAME), _TAGS)),
        *(("cluster", _NAME), ("controller", Int32), ("topics", _TOPICS_V10)),
        *(("cluster_rights", Int32), _TAGS),
    ),
    flexible=True,
)
_ASKED = Array(("number", Int32), ("current_epoch", Int32), ("epoch", Int32))
_ENDS = Array(("error", Int16), ("number", Int32), ("epoch", Int32), ("end", Int64))
# Kafka calls this request OffsetForLeaderEpoch.
EpochEnds = request_class(
    23,
    3,
    Schema(("replica", Int32), ("topics", Array(("name", _TEXT), ("partitions", _ASKED)))),
    Schema(("throttle_ms", Int32), ("topics", Array(("name", _TEXT), ("partitions", _ENDS)))),
)

# The bit of each operation in a topic's rights.
_RIGHT_BITS = {"Read": 3, "Write": 4, "Delete": 6}


@dataclass(frozen=True)
class TopicFacts:
    # 0 for a topic that is missing, or that this user may not see.
    partitions: int
    replicas: int
    rights: frozenset[str]


async def topic_facts(admin: Any, topics: Collection[str]) -> dict[str, TopicFacts]:
    """The size of each topic, and what this user may do with it."""
    facts = {}
    response = await send_request(admin, _MetadataV8(list(topics), False, False, True))
    for topic in response.to_object()["topics"]:
        replicas = min((len(partition["replicas"]) for partition in topic["partitions"]), default=0)
        rights = frozenset(name for name, bit in _RIGHT_BITS.items() if topic["rights"] >> bit & 1)
        facts[topic["name"]] = TopicFacts(len(topic["partitions"]), replicas, rights)
    return facts
