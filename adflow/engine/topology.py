"""All the jobs' stages in the order that they run, and the running of one batch."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from adflow.engine.access.agents import ACCESS
from adflow.engine.batch import Batch
from adflow.engine.channel import CLOSE_THROUGH, DAY_SEEN, STEP_DONE, close_commands, replays
from adflow.engine.days.close_commands import CLOSE_COMMANDS, run_close_commands
from adflow.engine.days.closer import CALENDAR, CLOSED_THROUGH, close_days
from adflow.engine.days.day_state import CUTOFFS, DAY_STATES
from adflow.engine.intake import INPUT_LOGS, QUEUED_REPLAYS, REPLAYED, queue_replays, take_in
from adflow.engine.job import Job, Stage
from adflow.engine.queries import LOCAL_QUERIES
from adflow.engine.rejects import INTAKE, RECENT_REJECTS
from adflow.engine.state.migrations import FORMATS
from adflow.engine.state.table import Spread, Table
from adflow.registry import declared
from adflow.settings import Settings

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
        calendar = Stage(
            "calendar",
            partial(close_days, self.jobs),
            "Close each day once for all partitions, and expire old results.",
            tables=(CALENDAR, CLOSED_THROUGH),
            channels=(DAY_SEEN, STEP_DONE, CLOSE_THROUGH),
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
        shared += [DAY_STATES, CUTOFFS, CLOSE_COMMANDS, FORMATS]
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
                by_day = take_in(stage.source, batch, chunk)
                records, frames = ({}, by_day) if stage.source.in_frames else (by_day, {})
                stage.function(
                    replace(batch, woken=False, messages=[], chunks=[chunk], records=records, frames=frames)
                )
            queue_replays(batch)
        run_close_commands(stage, batch)


def build_topology(settings: Settings) -> Topology:
    """Every job is there, so its stored results can be read. ADFLOW_JOBS says which read their topics."""
    return Topology(settings, [build(settings) for build in declared("agents", "build").values()])
