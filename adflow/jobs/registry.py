"""The topology that a worker runs."""

from adflow.engine.topology import Topology
from adflow.jobs.clicks.job import click_job
from adflow.jobs.enrichment.job import enrichment_job
from adflow.jobs.searches.job import search_job
from adflow.jobs.sessions.job import session_job
from adflow.settings import Settings


def build_topology(settings: Settings) -> Topology:
    """Every job is there, so its stored results can be read; ADFLOW_JOBS says which read their topics."""
    return Topology(
        settings, [click_job(settings), search_job(settings), enrichment_job(settings), session_job(settings)]
    )
