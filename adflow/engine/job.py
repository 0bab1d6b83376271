"""How a job is declared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.state.table import Table
from adflow.formats.schema import Schema


@dataclass(frozen=True)
class Source:
    topic: str
    schema: Schema
    # The time field that gives a record its day, or None where records have no day and are never late.
    time_field: str | None = "time"


@dataclass(frozen=True)
class Stage:
    """One step of a job; in a worker, one Faust agent.

    Its rule does no I/O, reads no clock and never raises on bad input, since the batch would come again.
    """

    # Stored in tables and messages. Never change one.
    name: str
    rule: Callable[[Batch], None]
    help: str
    # The tables it writes. Their rows are deleted for it as `Table.keep` says.
    tables: tuple[Table, ...] = ()
    source: Source | None = None
    # Whether it has no work left that could change a day. The day closes here only then.
    settled: Callable[[Batch, str], bool] | None = None
    # Called once on each shard when a day has closed here. Later stages still take its messages.
    on_close: Callable[[Batch, str], None] | None = None
    # Sees each page of a closed day's rows of a Retention.OPEN table, before they are deleted.
    archive: Callable[[Batch, Table, list[tuple[str, Any]]], None] | None = None


@dataclass(frozen=True)
class Job:
    name: str
    # In the order that data flows, sources first. Days close in this order.
    stages: tuple[Stage, ...]
    # The functions that answers run on shards: see `Cluster`.
    probes: tuple[Callable[..., Any], ...] = ()
    # Topics that it emits to, beside the rejects.
    outputs: tuple[str, ...] = ()
