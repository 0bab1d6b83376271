"""Checks of what is on this machine."""

import os
import time
from collections.abc import AsyncIterator
from difflib import get_close_matches
from itertools import islice

from dotenv import dotenv_values

from adflow.admin.checks.finding import Finding
from adflow.admin.checks.sample import judge_sample
from adflow.engine.job import Source
from adflow.engine.topology import Topology, build_topology
from adflow.formats.files import read_file
from adflow.formats.records import Layout
from adflow.jobs.enrichment.layouts import resource_schema
from adflow.jobs.enrichment.resources.folder import list_files
from adflow.settings import Settings


def checked_topology(settings: Settings) -> Topology:
    """Raises at once the UserError that a worker would raise only once it has reached Kafka."""
    topology = build_topology(settings)
    for source in sources(topology):
        Layout(source.schema, settings)
    return topology


def sources(topology: Topology) -> list[Source]:
    """Those of the jobs that are switched on."""
    jobs = [job for name, job in topology.jobs.items() if name in topology.settings.jobs]
    return [stage.source for job in jobs for stage in job.stages if stage.source]


async def check_variables() -> AsyncIterator[Finding]:
    """A misspelt setting would otherwise be ignored in silence."""
    known = [name.upper() for name in Settings.model_fields]
    for variable in sorted({*os.environ, *dotenv_values(".env", encoding="utf-8-sig")}):
        before, _, name = variable.upper().partition("ADFLOW_")
        if not before and name not in known:
            guess = "".join(f"; did you mean ADFLOW_{near}?" for near in get_close_matches(name, known, 1))
            yield Finding("warning", "settings", f"{variable} is no setting, and is ignored{guess}")


async def check_resources(settings: Settings) -> AsyncIterator[Finding]:
    if "enrichment" not in settings.jobs or not settings.resource_dir:
        return
    files = list_files(settings.resource_dir)
    if not files:
        yield Finding("ok", "resource files", f"none in {settings.resource_dir} yet")
        return
    schema, now_ms = resource_schema(settings), int(time.time() * 1000)
    chunks = read_file(files[-1], schema, settings, encoding=settings.resource_encoding, now_ms=now_ms)
    yield judge_sample(f"file {files[-1].name}", schema, list(islice(chunks, 2)), settings)
