"""Checks of what is on this machine."""

import os
from collections.abc import AsyncIterator
from difflib import get_close_matches

from dotenv import dotenv_values

from adflow.admin.checks.finding import Finding
from adflow.engine.job import Source
from adflow.engine.topology import Topology, build_topology
from adflow.formats.records import Layout
from adflow.registry import declared
from adflow.settings import Settings


def checked_topology(settings: Settings) -> Topology:
    """Raises at once the UserError that a worker would raise only once it has reached Kafka."""
    topology = build_topology(settings)
    for source in sources(topology):
        Layout(source.schema, settings)
    return topology


def sources(topology: Topology) -> list[Source]:
    """The input topics of the jobs that are switched on."""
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
    """The files that a job reads, as each job checks them in its own module `check`."""
    for job, check in declared("check", "check").items():
        if job in settings.jobs:
            async for finding in check(settings):
                yield finding
