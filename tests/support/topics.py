"""Kafka as an outside client sees it, through plain blocking calls."""

import asyncio
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import TopicAlreadyExistsError


def _run(coroutine):
    # On a thread, so that async tests can call these too.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def _bytes(value):
    return value.encode() if isinstance(value, str) else value


class Topics:
    def __init__(self, address):
        self.address = address

    def admin(self, call):
        """The result of `await call(client)`, for an AIOKafkaAdminClient."""

        async def go():
            async with self._admin() as client:
                return await call(client)

        return _run(go())

    def names(self):
        return self.admin(lambda client: client.list_topics())

    def create(self, topic, partitions=1, configs=None):
        """Create a topic, unless it is there."""
        request = NewTopic(topic, partitions, min(3, self.address.count(",") + 1), topic_configs=configs)
        [(_, code, *message)] = self.admin(lambda client: client.create_topics([request])).topic_errors
        assert code in (0, TopicAlreadyExistsError.errno), message

    def delete(self, topics):
        if topics:
            self.admin(lambda client: client.delete_topics(list(topics)))

    def send(self, topic, values, partition=None, timestamp_ms=None, key=None):
        """Send each str, bytes or None as one record, and wait until Kafka has them all."""

        async def go():
            async with AIOKafkaProducer(bootstrap_servers=self.address, enable_idempotence=True) as producer:
                # A null value needs a key.
                sent = [
                    await producer.send(
                        topic, _bytes(value), key or (b"" if value is None else None), partition, timestamp_ms
                    )
                    for value in values
                ]
                await asyncio.gather(*sent)

        _run(go())

    def send_lines(self, topic, lines):
        """Send many lines quickly with kcat, spread over the partitions. Empty lines are dropped."""
        options = ["-X", "enable.idempotence=true", "-X", "sticky.partitioning.linger.ms=0"]
        self._kcat("-P", "-t", topic, *options, data=b"".join(_bytes(line) + b"\n" for line in lines))

    def read(self, topic):
        """Every committed value of a topic, as bytes or None."""
        options = ["-X", "isolation.level=read_committed", "-X", "fetch.wait.max.ms=20"]
        output = self._kcat("-C", "-t", topic, "-e", "-q", "-f", "%S:%s", *options)
        values, start = [], 0
        while start < len(output):
            colon = output.index(b":", start)
            size = int(output[start:colon])
            start = colon + 1 + max(size, 0)
            values.append(None if size < 0 else output[colon + 1 : start])
        return values

    def _kcat(self, *arguments, data=b""):
        command = ["kcat", "-b", self.address, *arguments]
        done = subprocess.run(command, input=data, capture_output=True, timeout=600, check=False)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    @asynccontextmanager
    async def _admin(self):
        client = AIOKafkaAdminClient(bootstrap_servers=self.address)
        try:
            await client.start()
            yield client
        finally:
            await client.close()
