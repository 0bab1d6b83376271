"""`adflow feed`: send files to a job's topic, as standard JSON."""

import asyncio
import logging
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
import orjson
from aiokafka.errors import KafkaError
from aiokafka.partitioner import DefaultPartitioner

from adflow.cli.file_options import FORMATS_HELP, file_options, files_argument, layout_options
from adflow.cli.reading import Reading
from adflow.cli.render import print_json, show, warn
from adflow.engine.job import Source
from adflow.errors import UserError
from adflow.formats.further import as_fed
from adflow.formats.schema import Chunk, Row
from adflow.registry import JOBS, declared
from adflow.runtime.failures import explain
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_admin, new_producer
from adflow.runtime.kafka.topics import ensure_topic
from adflow.settings import Settings, load_settings

# aiokafka retries a dead broker for ever.
_CHUNK_TIMEOUT_S = 4 * REQUEST_TIMEOUT_S


@click.group(epilog=FORMATS_HELP)
def feed() -> None:
    """Send files to a job's Kafka topic.

    Feeding a file twice counts it twice, unless it holds clicks whose id is mapped. So try a new layout with
    `adflow report` first.
    """
    # aiokafka logs each retry as an error, many a second; the command says what failed, once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


def _sources(job: str, settings: Settings) -> dict[str, Source]:
    """The job's input topics, by the name of their kind of record."""
    # Sending needs no file of areas or ads, which may exist only where the workers run.
    stages = declared("agents", "build")[job](settings.model_copy(update={"areas": None, "ads": None})).stages
    return {stage.source.schema.name: stage.source for stage in stages if stage.source}


def _add_command(job: str, name: str, default: Source) -> None:
    prefix = default.schema.prefix

    @feed.command(
        name, help=f"Send {name} to {default.schema.variable('topic') if prefix else default.topic}."
    )
    @files_argument
    @layout_options(prefix)
    @file_options
    @click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
    def command(
        files: tuple[str, ...], as_json: bool, encoding: str, rejects: Path | None, **overrides: Any
    ) -> None:
        settings = load_settings(**overrides)
        source = _sources(job, settings)[name]
        sender = _Sender(settings, source)
        with Reading(settings, encoding, rejects) as reading:
            try:
                asyncio.run(sender.send(reading.chunks(files, source.schema)))
            except KeyboardInterrupt:
                raise UserError(f"interrupted{sender.how_far()}") from None
            except (UserError, KafkaError, TimeoutError) as error:
                raise UserError(explain(error) + sender.how_far()) from None
        reading.check()
        if sender.rejected:
            warn("Feed corrected records by themselves: feeding a whole file again counts the rest twice.")
        if as_json:
            counts = {"sent": sender.sent, "rejected": sender.rejected, "skipped": reading.skipped}
            print_json({"topic": sender.topic} | counts)
        else:
            skipped = f", {reading.skipped:,} skipped" if reading.skipped else ""
            show(f"Sent {sender.sent:,} {name} to {sender.topic}; {sender.rejected:,} rejected{skipped}.")


for _job in JOBS:
    for _name, _source in _sources(_job, Settings.model_construct()).items():
        _add_command(_job, _name, _source)


class _Sender:
    def __init__(self, settings: Settings, source: Source) -> None:
        self.topic = source.topic
        self.sent = self.rejected = 0
        self._settings = settings
        self._names = [field.name for field in source.schema.fields]
        # A record with no day, such as a profile, replaces the last one that had the same first field.
        self._is_keyed = source.time_field is None
        self._sent_through = ""
        self._unconfirmed = 0

    async def send(self, chunks: Iterable[Chunk]) -> None:
        settings = self._settings
        async with connected(settings, new_admin(settings)) as admin:
            partitions = await ensure_topic(admin, settings, self.topic)
        async with connected(settings, new_producer(settings, compression_type="lz4")) as producer:
            await producer.partitions_for(self.topic)
            # Reading may block, so each chunk is confirmed before the next is read.
            for chunk in chunks:
                sending = asyncio.create_task(self._send_chunk(producer, chunk, partitions))
                try:
                    await asyncio.shield(sending)
                finally:
                    # Ctrl-C waits for it too, so that the command can say exactly where it stopped.
                    await sending

    async def _send_chunk(self, producer: Any, chunk: Chunk, partitions: int) -> None:
        self._unconfirmed = len(chunk.rows)
        async with asyncio.timeout(_CHUNK_TIMEOUT_S):
            parts = enumerate(self._spread(chunk.rows, partitions))
            await asyncio.gather(*(self._send_part(producer, index, rows) for index, rows in parts))
        self._unconfirmed = 0
        self.sent += len(chunk.rows)
        self.rejected += len(chunk.rejects)
        self._sent_through = f"line {chunk.offsets[-1]} of {chunk.source}"

    def how_far(self) -> str:
        """What a person has to know before feeding again, since a record sent twice counts twice."""
        sure = f". {self.sent:,} records were sent, through {self._sent_through}" if self.sent else ""
        return sure + (f". The next {self._unconfirmed:,} may have been sent" if self._unconfirmed else "")

    def _spread(self, rows: list[Row], partitions: int) -> list[list[Row]]:
        if not self._is_keyed:
            return random.sample([rows[start::partitions] for start in range(partitions)], partitions)
        # The order of one key's records matters, so they all go to the partition that Kafka gives the key.
        choose, choices = DefaultPartitioner(), list(range(partitions))
        parts: list[list[Row]] = [[] for _ in choices]
        for row in rows:
            parts[choose(row[0].encode(), choices, choices)].append(row)
        return parts

    async def _send_part(self, producer: Any, partition: int, rows: list[Row]) -> None:
        for batch in self._batches(producer, rows):
            await (await producer.send_batch(batch, self.topic, partition=partition))

    def _batches(self, producer: Any, rows: list[Row]) -> Iterator[Any]:
        batch = producer.create_batch()
        for row in rows:
            key = row[0].encode() if self._is_keyed else None
            value = orjson.dumps(as_fed(self._names, row))
            while batch.append(key=key, value=value, timestamp=None) is None:
                yield batch
                batch = producer.create_batch()
        if rows:
            yield batch
