"""All the jobs' stages in the order that they run, and the round: one pass of them all, which commits."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain

from adflow.engine.access.audit_query import audit_part
from adflow.engine.access.forget import forget, forget_progress_part, rejects_forgotten_part, remains_part
from adflow.engine.access.tokens import keep_tokens, tokens_part
from adflow.engine.batch import Batch, TopicRecords
from adflow.engine.channel import (
    CLOSE_THROUGH,
    DAY_SEEN,
    STEP_DONE,
    Channel,
    Message,
    RepartitionRecord,
    close_commands,
    replays,
)
from adflow.engine.days.closer import (
    CALENDAR,
    CLOSE_COMMANDS,
    CLOSED_THROUGH,
    DAY_NOTED,
    close_days,
    run_close_commands,
)
from adflow.engine.days.day_state import CUTOFFS, DAY_STATES
from adflow.engine.intake import CLEARED_INPUT, INPUT_LOGS, QUEUED_REPLAYS, REPLAYED, queue_replays, take_in
from adflow.engine.job import Job, Stage
from adflow.engine.queries.builtin import LOCAL_QUERIES
from adflow.engine.rejects import DAY_INTAKE, INTAKE, RECENT_REJECTS
from adflow.engine.state.migrations import FORMATS
from adflow.engine.state.shard import ARCHIVE_OFFSETS, Shard
from adflow.engine.state.table import Spread, Table
from adflow.errors import UnknownMessageError
from adflow.formats.schema import Chunk
from adflow.registry import declared
from adflow.settings import Settings

ACCESS = Job(
    "access",
    (keep_tokens, forget),
    (tokens_part, audit_part, forget_progress_part, remains_part, rejects_forgotten_part),
)

POSITIONS = Table(
    "positions",
    "@",
    ("reader", "topic"),
    "The next offset to read in each partition that feeds the shard.",
    sharded_by=Spread.INPUT_PARTITION,
)

FIRST_OFFSETS = Table(
    "first_offsets",
    "f",
    ("reader", "topic"),
    "Where reading began in each partition that the app started with.",
    sharded_by=Spread.INPUT_PARTITION,
)


class Topology:
    def __init__(self, settings: Settings, jobs: Iterable[Job]) -> None:
        self.settings = settings
        self.jobs = {job.name: job for job in jobs}
        # The jobs that are switched on, and their input topics.
        self.running = [job for name, job in self.jobs.items() if name in settings.jobs]
        self.sources = [stage.source for job in self.running for stage in job.stages if stage.source]
        calendar = Stage(
            "calendar",
            partial(close_days, self.jobs),
            "Close each day once for all partitions, and expire old results.",
            tables=(CALENDAR, CLOSED_THROUGH),
            channels=(DAY_SEEN, DAY_NOTED, STEP_DONE, CLOSE_THROUGH),
        )
        # The calendar comes last, so that its close commands go through Kafka, behind what waits there.
        every_job = [*self.jobs.values(), ACCESS, Job("calendar", (calendar,), LOCAL_QUERIES)]
        self.stages = {stage.name: stage for job in every_job for stage in job.stages}
        self.job_of = {stage.name: job.name for job in every_job for stage in job.stages}
        self.channels = {channel for stage in self.stages.values() for channel in stage.channels}
        self.channels |= {close_commands(name) for name in self.stages}
        self.channels |= {replays(name) for name, stage in self.stages.items() if stage.source}
        self.local_queries = {query.__name__: query for job in every_job for query in job.local_queries}
        owned = [table for stage in self.stages.values() for table in stage.tables]
        shared = [INTAKE, RECENT_REJECTS, REPLAYED, QUEUED_REPLAYS, INPUT_LOGS, POSITIONS, FIRST_OFFSETS]
        shared += [DAY_STATES, CUTOFFS, CLOSE_COMMANDS, FORMATS, ARCHIVE_OFFSETS, DAY_INTAKE, CLEARED_INPUT]
        self.tables = {table.name: table for table in owned + shared}
        self.table_by_code = {table.code: table for table in owned + shared}
        if not len(self.tables) == len(self.table_by_code) == len({*owned, *shared}):
            raise ValueError("two tables share a name or a code")
        if len(self.stages) != sum(len(job.stages) for job in every_job):
            raise ValueError("two stages share a name")
        if len(self.local_queries) != len({query for job in every_job for query in job.local_queries}):
            raise ValueError("two local queries share a name")

    def run(self, batch: Batch) -> None:
        stage = self.stages[batch.stage]
        chunks, batch.chunks = batch.chunks, ()
        stage.function(batch)
        if stage.source:
            for chunk in chunks:
                frames = take_in(stage.source, batch, chunk)
                stage.function(replace(batch, woken=False, messages=[], chunks=[chunk], frames=frames))
            queue_replays(batch)
        run_close_commands(stage, batch)


def build_topology(settings: Settings) -> Topology:
    """Every job is there, so its stored results can be read. ADFLOW_JOBS says which read their topics."""
    return Topology(settings, [build(settings) for build in declared("agents", "build").values()])


class Round:
    """A message for a later stage on a shard in `direct` is handled in the same round.

    Any other message goes to `outbox`, and from there through Kafka.
    """

    def __init__(
        self, topology: Topology, shards: Mapping[int, Shard], direct: Container[int], now_ms: int
    ) -> None:
        self.outbox: list[RepartitionRecord] = []
        self.outputs: list[TopicRecords] = []
        self.now_ms = now_ms
        self._topology = topology
        self._shards = shards
        self._direct = direct
        self._messages: defaultdict[tuple[str, int], list[Message]] = defaultdict(list)
        self._chunks: defaultdict[tuple[str, int], list[Iterable[Chunk]]] = defaultdict(list)

    def feed(self, stage: str, shard: int, chunks: Iterable[Chunk]) -> None:
        self._chunks[stage, shard].append(chunks)

    def deliver(self, record: RepartitionRecord) -> None:
        """Raises UnknownMessageError if no agent would read it, so that its offset is never committed."""
        if Channel(record.stage, record.message.kind) not in self._topology.channels:
            raise UnknownMessageError(f"a {record.message.kind!r} message for the agent {record.stage!r}")
        self._messages[record.stage, record.shard].append(record.message)

    def batches(self) -> Iterator[Batch]:
        """The batches that have work. Run each before asking for the next, which it may feed."""
        topology = self._topology
        later = set(topology.stages)
        for stage in topology.stages:
            later.remove(stage)
            for index, shard in self._shards.items():
                messages = self._messages.pop((stage, index), [])
                fed = self._chunks.pop((stage, index), [])
                woken = shard.wake_ms[stage] <= self.now_ms
                if not (messages or fed or woken):
                    continue
                if woken:
                    shard.wake_ms[stage] = math.inf
                job, chunks = topology.job_of[stage], chain(*fed) if fed else ()
                batch = Batch(shard, topology.settings, self.now_ms, job, stage, woken, messages, chunks)
                yield batch
                self.outputs += batch.outputs
                for record in batch.sent:
                    if record.stage in later and record.shard in self._direct:
                        self.deliver(record)
                    else:
                        self.outbox.append(record)
