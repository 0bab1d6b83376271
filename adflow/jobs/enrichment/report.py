"""The join over files, for `adflow report enrich`: all rows load first, so no event has to wait."""

from collections.abc import Iterable, Iterator
from functools import partial

from adflow.engine.batch import Batch, Output
from adflow.engine.days.dates import group_by_day
from adflow.engine.driver import Driver
from adflow.engine.job import Job, Source, Stage
from adflow.engine.topology import Topology
from adflow.formats.schema import Chunk, Row, Schema
from adflow.jobs.enrichment import channels
from adflow.jobs.enrichment.layouts import (
    OWN,
    TIME,
    measurement_schema,
    name_values,
    own_names,
    resource_schema,
)
from adflow.jobs.enrichment.matching import as_versions, enrich, match, store
from adflow.jobs.enrichment.tables import RESOURCES
from adflow.jobs.enrichment.versions import Version
from adflow.settings import Settings


def enrich_report(
    settings: Settings, resources: Iterable[Chunk], events: Iterable[Chunk], now_ms: int
) -> Iterator[list[bytes]]:
    """Runs of JSON records, one for each accepted event, in the events' order."""
    schema, rows_schema = measurement_schema(settings), resource_schema(settings)
    source = Source(settings.measurement_topic, schema, time_field=None)
    rule = partial(_join_in_order, schema, rows_schema)
    job = Job(
        "enrichment", (Stage("join", rule, "Join files.", (RESOURCES,), source, (channels.RESOURCE_ROWS,)),)
    )
    outputs: list[Output] = []
    topology = Topology(settings.model_copy(update={"partitions": 1}), [job])
    with Driver(topology, now_ms, outputs.append) as driver:
        for chunk in resources:
            rows = name_values(chunk.rows, own_names(rows_schema))
            for day, group in group_by_day(list(rows), TIME, settings.zone).items():
                driver.send(channels.RESOURCE_ROWS, 0, as_versions(chunk.source, group), day)
            driver.step()
        for chunk in events:
            driver.feed("join", chunk)
            driver.step()
            for output in outputs:
                if output.topic == settings.enriched_topic:
                    yield [record for _, record in output.records]
            outputs.clear()


def _join_in_order(schema: Schema, rows_schema: Schema, batch: Batch) -> None:
    for day, versions in batch.received(channels.RESOURCE_ROWS).items():
        store(batch, day, versions)
    events = name_values(batch.records.get("", []), own_names(schema))
    found: list[Version | None] = [None] * len(events)
    numbered: list[Row] = [(*event[:OWN], number) for number, event in enumerate(events)]
    for day, group in group_by_day(numbered, TIME, batch.settings.zone).items():
        for event, version in zip(group, match(batch, day, group), strict=True):
            found[event[-1]] = version
    batch.emit(batch.settings.enriched_topic, enrich(own_names(rows_schema), events, found))
