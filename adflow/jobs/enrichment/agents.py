"""The enrichment job's stages: route_events and load_resources → join."""

from functools import partial

from adflow.engine.job import Job, Source, Stage
from adflow.errors import UserError
from adflow.formats.records import Layout
from adflow.jobs.enrichment import tables
from adflow.jobs.enrichment.join import has_no_waiting, join, route_events
from adflow.jobs.enrichment.layouts import measurement_schema, own_names, resource_schema
from adflow.jobs.enrichment.loading import LOADING_STAGE, load_resources
from adflow.jobs.enrichment.matching import carry_over
from adflow.jobs.enrichment.status import event_counts, resource_files
from adflow.settings import Settings


def build(settings: Settings) -> Job:
    """Raises UserError on a bad layout."""
    if settings.enriched_topic == settings.measurement_topic:
        raise UserError("ADFLOW_ENRICHED_TOPIC is the topic that the events come from; use another")
    schema, rows_schema = measurement_schema(settings), resource_schema(settings)
    Layout(rows_schema, settings)  # a bad one is refused now, and not when the first file comes
    stages = (
        Stage(
            "route_events",
            partial(route_events, own_names(schema)),
            "Check each event and send it to its key's partition.",
            source=Source(settings.measurement_topic, schema),
        ),
        Stage(
            LOADING_STAGE,
            load_resources,
            "Take each line of a resource file once, and send it to its key's partition.",
            tables=(tables.FILES, tables.COUNTED),
        ),
        Stage(
            "join",
            partial(join, own_names(rows_schema)),
            "Give each event its newest resource row, waiting a while for a file to bring one.",
            tables=(tables.RESOURCES, tables.WAITING, tables.FILES, tables.JOIN_STATE),
            settled=has_no_waiting,
            archive=carry_over,
        ),
    )
    return Job("enrichment", stages, (event_counts, resource_files), outputs=(settings.enriched_topic,))
