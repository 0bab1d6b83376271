"""`adflow feed`: send files to a job's topic, as standard JSON."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import click
import orjson
from aiokafka.errors import KafkaError
from aiokafka.partitioner import DefaultPartitioner

from adflow.admin.app import CalendarReader, following_calendar
from adflow.cli.file_options import FORMATS_HELP, file_options, files_argument, layout_options
from adflow.cli.reading import Reading
from adflow.cli.render import print_json, show, warn
from adflow.engine.days.dates import day_of, name_days
from adflow.engine.job import Source, admit_any
from adflow.engine.rejects import Reject
from adflow.errors import UserError
from adflow.formats.further import as_fed
from adflow.formats.schema import Chunk, Row, rows_of
from adflow.registry import JOBS, declared
from adflow.runtime.kafka.clients import REQUEST_TIMEOUT_S, connected, new_admin, new_producer
from adflow.runtime.kafka.patches import topic_facts
from adflow.runtime.kafka.topics import ensure_topic, topic_name
from adflow.runtime.manifest import find_manifest
from adflow.runtime.tasks import explain
from adflow.settings import Settings, load_settings

# Kafka confirms so many records before the next are sent.
_RUN_RECORDS = 50_000
# aiokafka retries a dead broker for ever.
_RUN_TIMEOUT_S = 4 * REQUEST_TIMEOUT_S


@click.group(epilog=FORMATS_HELP)
def feed() -> None:
    """Send files to a job's Kafka topic.

    Feeding a file twice counts it twice, unless it holds conversions, or clicks whose id is mapped. So try a
    new layout with `adflow report` first. Records that are late, since their day is final, are not sent, and
    the command then exits with 1.
    """
    # aiokafka logs each retry as an error, many a second; the command says what failed, once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


def _sources(job: str, settings: Settings) -> dict[str, Source]:
    """The job's inputs, on or off, by their kind of record. Each `topic` is the name of its setting."""
    topics = {name: name for name in Settings.model_fields if name.endswith("_topic")}
    # Sending needs none of these files, which may exist only where the workers run.
    files = dict.fromkeys(["areas", "ads", "geoip"])
    stages = declared("agents", "build")[job](settings.model_copy(update=topics | files)).stages
    return {stage.source.schema.name: stage.source for stage in stages if stage.source}


def _add_command(job: str, name: str, default: Source) -> None:
    has_setting = default.topic in Settings.model_fields
    variable = f"ADFLOW_{default.topic.upper()}"

    @feed.command(name, help=f"Send {name} to {variable if has_setting else default.topic}.")
    @files_argument
    @layout_options(default.schema.prefix)
    @file_options
    @click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
    def command(
        files: tuple[str, ...], as_json: bool, encoding: str, rejects: Path | None, **overrides: Any
    ) -> None:
        settings = load_settings(**overrides)
        source = _sources(job, settings)[name]
        if has_setting:
            source = replace(source, topic=getattr(settings, source.topic))
        if not source.topic:
            raise UserError(f"{name} are off; set {variable}, here and on the workers")
        with Reading(settings, encoding, rejects) as reading:
            sender = _Sender(settings, job, source, reading)
            try:
                asyncio.run(sender.send(reading.chunks(files, source.schema)))
            except KeyboardInterrupt:
                raise UserError(f"interrupted{sender.how_far()}") from None
            except (UserError, KafkaError, TimeoutError) as error:
                raise UserError(explain(error) + sender.how_far()) from None
        reading.check()
        if sender.rejected and sender.sent:
            warn("Feed corrected records by themselves: feeding a whole file again counts the rest twice.")
        if as_json:
            counts = {"sent": sender.sent, "rejected": sender.rejected, "skipped": reading.skipped}
            print_json({"topic": sender.topic} | counts)
        else:
            skipped = f", {reading.skipped:,} skipped" if reading.skipped else ""
            show(f"Sent {sender.sent:,} {name} to {sender.topic}; {sender.rejected:,} rejected{skipped}.")
        sender.check()


for _job in JOBS:
    for _name, _source in _sources(_job, Settings.model_construct()).items():
        _add_command(_job, _name, _source)


class _Sender:
    def __init__(self, settings: Settings, job: str, source: Source, reading: Reading) -> None:
        self.topic = source.topic
        self.sent = self.rejected = 0
        self._settings = settings
        self._names = [field.name for field in source.schema.fields]
        # A record with no day, such as a profile, replaces the last one that had the same first field.
        self._is_keyed = source.time_field is None
        self._can_be_late = not self._is_keyed and source.admits is not admit_any
        self._sent_through = ""
        self._unconfirmed = 0
        self._job = job
        self._reading = reading
        self._time_index = self._names.index(source.time_field) if source.time_field else 0
        # The app's own zone and calendar, if a worker has run and the records have days.
        self._zone = settings.zone
        self._calendar: CalendarReader | None = None
        # The records that were kept back, by final day, and the days that closed during a send.
        self._late: Counter[str] = Counter()
        self._just_closed: set[str] = set()

    async def send(self, chunks: Iterable[Chunk]) -> None:
        settings = self._settings
        async with AsyncExitStack() as stack:
            async with connected(settings, new_admin(settings)) as admin:
                partitions = await ensure_topic(admin, settings, self.topic)
                if self._can_be_late and await self._find_app(admin):
                    self._calendar = await stack.enter_async_context(following_calendar(settings))
            producer = await stack.enter_async_context(
                connected(settings, new_producer(settings, compression_type="lz4"))
            )
            await producer.partitions_for(self.topic)
            # Reading may block, so all of a chunk is confirmed before the next is read.
            for chunk in chunks:
                self.rejected += len(chunk.rejects)
                for start in range(0, len(chunk.accepted), _RUN_RECORDS):
                    run = slice(start, start + _RUN_RECORDS)
                    sending = asyncio.create_task(self._send_run(producer, chunk, run, partitions))
                    try:
                        await asyncio.shield(sending)
                    finally:
                        # Ctrl-C waits for it too, so that the command can say exactly where it stopped.
                        await sending

    async def _find_app(self, admin: Any) -> bool:
        """Whether the app has a calendar that this user may read."""
        settings = self._settings
        topics = [topic_name(settings, kind) for kind in ("settings", "changelog")]
        facts = (await topic_facts(admin, topics)).values()
        if not all("Read" in each.rights for each in facts):
            warn(
                f"Cannot tell which days are final, as this user may not read {' and '.join(topics)}. "
                "The workers reject records of those days as late; `adflow rejects` shows them."
            )
            return False
        manifest = await find_manifest(admin, settings)
        if manifest is None or manifest.get("restoring"):
            return False
        self._zone = ZoneInfo(manifest["timezone"])
        return True

    async def _closed_among(self, rows: list[Row]) -> set[str]:
        if not self._calendar:
            return set()
        today = day_of(int(time.time() * 1000), self._zone)
        # Today is never final, so feeding it needs no reading of the changelog.
        past = [day for day in set(map(self._day_of, rows)) if day < today]
        if not past:
            return set()
        calendar = await self._calendar.read()
        return {day for day in past if calendar.is_closed(self._job, day)}

    def _day_of(self, row: Row) -> str:
        return day_of(row[self._time_index], self._zone)

    async def _rows_of_open_days(self, chunk: Chunk, run: slice) -> list[Row]:
        """The others are rejected, as the workers would reject them."""
        rows = rows_of(chunk.schema, chunk.frame[run])
        if not (closed := await self._closed_among(rows)):
            return rows
        kept, rejects = [], []
        for index, row in zip(chunk.accepted[run], rows, strict=True):
            if (day := self._day_of(row)) in closed:
                self._late[day] += 1
                line, value = chunk.offsets[index], chunk.values[index]
                rejects.append(Reject(chunk.source, None, line, value, "late", f"{day} is final"))
            else:
                kept.append(row)
        self._reading.write_rejects(rejects)
        self.rejected += len(rejects)
        return kept

    async def _send_run(self, producer: Any, chunk: Chunk, run: slice, partitions: int) -> None:
        rows = await self._rows_of_open_days(chunk, run)
        self._unconfirmed = len(rows)
        async with asyncio.timeout(_RUN_TIMEOUT_S):
            parts = enumerate(self._spread(rows, partitions))
            await asyncio.gather(*(self._send_part(producer, index, part) for index, part in parts))
        self._unconfirmed = 0
        self.sent += len(rows)
        self._sent_through = f"line {chunk.offsets[chunk.accepted[run][-1]]} of {chunk.source}"
        self._just_closed |= await self._closed_among(rows)

    def check(self) -> None:
        """Raises UserError if a record is not counted, or may not be, because its day is final."""
        problems = []
        if self._late:
            days = name_days(sorted(self._late))
            problems.append(f"{self._late.total():,} record(s) were not sent, as their day is final: {days}")
        if self._just_closed:
            days = name_days(sorted(self._just_closed))
            problems.append(f"{days} closed meanwhile, so records sent may be late; see `adflow rejects`")
        if problems:
            raise UserError("; ".join(problems))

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
