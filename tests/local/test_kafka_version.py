"""The Kafka that adflow starts must be one that keeps its commits."""

import asyncio

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import NewTopic

from tests.support import own_kafka
from tests.support.topics import Topics


async def test_a_commit_reaches_a_partition_that_had_no_leader_at_the_time(tmp_path):
    """Kafka 4.3 and 4.4 take such a partition for deleted, and its transaction stays open (KAFKA-20734)."""
    with own_kafka(tmp_path, nodes=3) as kafka:
        servers = {"bootstrap_servers": kafka.address.split(",")[:2]}
        topic = NewTopic("lone", -1, -1, replica_assignments={0: [3]})
        Topics(kafka.address).admin(lambda client: client.create_topics([topic]))
        async with AIOKafkaProducer(**servers, transactional_id="t") as producer, producer.transaction():
            await producer.send_and_wait("lone", b"committed")
            await asyncio.to_thread(kafka.nodes[2].stop)
        kafka.start()
        async with AIOKafkaConsumer(
            "lone", **servers, isolation_level="read_committed", auto_offset_reset="earliest"
        ) as consumer:
            assert (await asyncio.wait_for(consumer.getone(), 60)).value == b"committed"
