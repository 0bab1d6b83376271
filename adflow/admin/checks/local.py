"""Checks of what is on this machine."""

from collections.abc import AsyncIterator

from adflow.admin.checks.finding import Finding
from adflow.engine.job import Source
from adflow.engine.topology import Topology, build_topology
from adflow.formats.records import Layout
from adflow.registry import declared
from adflow.settings import Settings, unknown_variables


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
    """A near miss of a setting's name has been refused by now."""
    for variable in unknown_variables():
        yield Finding("warning", "settings", f"{variable} is no setting, and is ignored")


async def check_resources(settings: Settings) -> AsyncIterator[Finding]:
    """The files that a job reads, as each job checks them in its own module `check`."""
    for job, check in declared("check", "check").items():
        if job in settings.jobs:
            async for finding in check(settings):
                yield finding
