"""`adflow report enrich`: the join over files. All rows load first, so no event has to wait."""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click

from adflow.cli.file_options import file_options, files_argument, layout_options
from adflow.cli.reading import Reading
from adflow.cli.render import warn
from adflow.engine.batch import Batch, TopicRecords
from adflow.engine.days.dates import group_by_day
from adflow.engine.driver import Driver
from adflow.engine.job import Job, Source, Stage
from adflow.engine.topology import Topology
from adflow.errors import UserError
from adflow.formats.schema import Chunk, Row, Schema
from adflow.jobs.enrichment.folder import list_files
from adflow.jobs.enrichment.layouts import (
    OWN,
    TIME,
    measurement_schema,
    name_values,
    own_names,
    resource_schema,
)
from adflow.jobs.enrichment.matching import Version, as_versions, enrich, match, store
from adflow.jobs.enrichment.tables import RESOURCE_ROWS, RESOURCES
from adflow.settings import Settings, load_settings


def enrich_report(
    settings: Settings, resources: Iterable[Chunk], events: Iterable[Chunk], now_ms: int
) -> Iterator[list[bytes]]:
    """Runs of JSON records, one for each accepted event, in the events' order."""
    schema, rows_schema = measurement_schema(settings), resource_schema(settings)
    source = Source(settings.measurement_topic, schema, time_field=None)
    join = partial(_join_in_order, schema, rows_schema)
    job = Job("enrichment", (Stage("join", join, "Join files.", (RESOURCES,), source, (RESOURCE_ROWS,)),))
    outputs: list[TopicRecords] = []
    topology = Topology(settings.model_copy(update={"partitions": 1}), [job])
    with Driver(topology, now_ms, outputs.append) as driver:
        for chunk in resources:
            rows = name_values(chunk.rows, own_names(rows_schema))
            for day, group in group_by_day(list(rows), TIME, settings.zone).items():
                driver.send(RESOURCE_ROWS, 0, as_versions(chunk.source, group), day)
            driver.step()
        for chunk in events:
            driver.feed("join", chunk)
            driver.step()
            for output in outputs:
                if output.topic == settings.enriched_topic:
                    yield [record for _, record in output.records]
            outputs.clear()


def _join_in_order(schema: Schema, rows_schema: Schema, batch: Batch) -> None:
    for day, versions in batch.received(RESOURCE_ROWS).items():
        store(batch, day, versions)
    events = name_values(batch.records.get("", []), own_names(schema))
    found: list[Version | None] = [None] * len(events)
    numbered: list[Row] = [(*event[:OWN], number) for number, event in enumerate(events)]
    for day, group in group_by_day(numbered, TIME, batch.settings.zone).items():
        for event, version in zip(group, match(batch, day, group), strict=True):
            found[event[-1]] = version
    batch.emit(batch.settings.enriched_topic, enrich(own_names(rows_schema), events, found))


@click.command("enrich")
@files_argument
@click.option("--resources", "resource_dir", metavar="DIR", help="The folder of daily resource files.")
@click.option("--resource-encoding", metavar="NAME", help="Of the resource files. Default: --encoding.")
@layout_options("measurement")
@layout_options("resource", "resource-")
@file_options
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
def command(files: tuple[str, ...], encoding: str, rejects: Path | None, **overrides: Any) -> None:
    """Join events with daily resource files, and print a line of JSON for each."""
    settings = load_settings(**overrides)
    if settings.resource_dir is None:
        raise UserError("name the folder of resource files with --resources or ADFLOW_RESOURCE_DIR")
    if not (resource_files := list_files(settings.resource_dir)):
        warn(f"{settings.resource_dir} holds no resource files, so no event has a match.")
    own_encoding = settings.resource_encoding if "resource_encoding" in settings.model_fields_set else None
    with Reading(settings, encoding, rejects) as reading:
        resources = reading.chunks(
            resource_files, resource_schema(settings), needed=False, encoding=own_encoding
        )
        events = reading.chunks(files, measurement_schema(settings))
        for lines in enrich_report(settings, resources, events, reading.now_ms):
            reading.check()
            reading.hide_progress()
            sys.stdout.buffer.writelines(line + b"\n" for line in lines)
            sys.stdout.buffer.flush()
    reading.check()


REPORT = command
