"""How a job and its agents are declared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.days.day_state import admit_input
from adflow.engine.state.table import Table
from adflow.formats.schema import Schema


def admit_any(batch: Batch, day: str) -> bool:
    """For a source whose records are never late."""
    return True


@dataclass(frozen=True)
class Source:
    topic: str
    schema: Schema
    # The time field that gives a record its day, or None where records have no day and are never late.
    time_field: str | None = "time"
    # Whether a tombstone becomes a row that has only its key, as the first field. Otherwise it is a reject.
    takes_tombstones: bool = False
    # Says whether a day still takes this source's records. The others are rejected as late.
    admits: Callable[[Batch, str], bool] = admit_input


@dataclass(frozen=True)
class Stage:
    """One step of a job, which a worker runs as one Faust agent. Declare it with `agent`.

    Its function does no I/O and reads no clock. It never raises on bad input, as the batch would come again.
    """

    # The name is stored in tables and messages, so it may never change.
    name: str
    function: Callable[..., None]
    help: str
    # The tables that it writes. Their rows are deleted for it as each table's retention says.
    tables: tuple[Table, ...] = ()
    source: Source | None = None
    # The channels that it reads. A message on any other stops the worker.
    channels: tuple[Channel[Any], ...] = ()
    # Says whether it has finished all work that could change a day. The day closes here only then.
    settled: Callable[[Batch, str], bool] | None = None
    # Is called once on each shard when a day has closed here. Later stages still take its messages.
    on_close: Callable[[Batch, str], None] | None = None
    # Is shown each page of a closed or expired day's rows, before they are deleted.
    archive: Callable[[Batch, Table, list[tuple[str, Any]]], None] | None = None

    def reading(self, source: Source) -> Self:
        """This stage, called for each chunk of a topic's records, which are in `batch.frames`."""
        return replace(self, source=source)

    def given(self, *arguments: Any) -> Self:
        """This stage, with arguments that its function takes ahead of the batch."""
        return replace(self, function=partial(self.function, *arguments))


def agent(
    *channels: Channel[Any],
    tables: tuple[Table, ...] = (),
    settled: Callable[[Batch, str], bool] | None = None,
    on_close: Callable[[Batch, str], None] | None = None,
    archive: Callable[[Batch, Table, list[tuple[str, Any]]], None] | None = None,
) -> Callable[[Callable[..., None]], Stage]:
    """Make a stage of a function, under its name and with the first line of its docstring as help."""

    def declare(function: Callable[..., None]) -> Stage:
        name, summary = function.__name__, (function.__doc__ or "").partition("\n")[0]
        if strays := [channel for channel in channels if channel.stage != name]:
            raise ValueError(f"the agent {name} cannot read {strays[0]}, which leads to another agent")
        return Stage(name, function, summary, tables, None, channels, settled, on_close, archive)

    return declare


@dataclass(frozen=True)
class Job:
    name: str
    # In the order that data flows, sources first. Days close in this order.
    stages: tuple[Stage, ...]
    # The functions that queries run on a shard: see `Cluster`.
    local_queries: tuple[Callable[..., Any], ...] = ()
    # The topics that it emits to, beside the rejects.
    outputs: tuple[str, ...] = ()
    # The configuration with which such a topic is created, where it is not the broker's default.
    topic_configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # For each setting that names a file: the digest of what the job has read, on which workers must agree.
    file_digests: Mapping[str, str] = field(default_factory=dict)
