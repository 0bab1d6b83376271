"""`adflow report enrich`: the join over files. All rows load first, so no event has to wait."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from adflow.cli.file_options import file_options, files_argument, layout_options
from adflow.cli.reading import Reading
from adflow.cli.render import warn
from adflow.engine.batch import Batch
from adflow.engine.days.dates import frames_by_day
from adflow.engine.state.shard import Shard
from adflow.engine.state.store import MemoryStore
from adflow.errors import UserError
from adflow.formats.schema import Chunk
from adflow.jobs.enrichment.folder import list_files, storable
from adflow.jobs.enrichment.layouts import fold_own, measurement_schema, own_names, resource_schema
from adflow.jobs.enrichment.matching import enrich, merge_a_page, store
from adflow.settings import Settings, load_settings

_MEMORY_BLOCKS = 25_000


def enrich_report(
    settings: Settings, resources: Iterable[Chunk], events: Iterable[Chunk], now_ms: int
) -> Iterator[list[bytes]]:
    """Runs of JSON records, one for each accepted event, in the events' order."""
    own_columns = own_names(resource_schema(settings))
    with closing(MemoryStore(_MEMORY_BLOCKS)) as blocks:
        shard = Shard(0, blocks)
        batch = Batch(shard, settings, now_ms, "enrichment", "join", False, [], ())
        for chunk in resources:
            for day, of_day in frames_by_day(chunk.frame, "time", settings.zone).items():
                store(batch, day, storable(chunk.source), fold_own(of_day))
            shard.apply(shard.take_changes())
        while merge_a_page(batch):
            shard.apply(shard.take_changes())
        for chunk in events:
            if len(chunk.frame):
                yield enrich(own_columns, batch, fold_own(chunk.frame))[0]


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
            sys.stdout.buffer.write(b"\n".join([*lines, b""]))
            sys.stdout.buffer.flush()
    reading.check()


REPORT = command
