"""The enrichment job's agents.

                          by key
topic ─ route_events   ─┬▶ join ─▶ the enriched topic
files ─ load_resources ─┘
"""

from collections.abc import Sequence

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import admit
from adflow.engine.job import Job, Source, agent
from adflow.errors import UserError
from adflow.formats.records import Layout
from adflow.jobs.enrichment import channels
from adflow.jobs.enrichment.join import has_no_waiting, hold, release
from adflow.jobs.enrichment.layouts import KEY, measurement_schema, name_values, own_names, resource_schema
from adflow.jobs.enrichment.loading import note_file, stop_silent_files, take_messages
from adflow.jobs.enrichment.matching import carry_over, store
from adflow.jobs.enrichment.status import event_counts, resource_files
from adflow.jobs.enrichment.tables import COUNTED, FILES, JOIN_STATE, LAST_RESOURCES, RESOURCES, WAITING
from adflow.jobs.enrichment.waiting import Queue
from adflow.settings import Settings


@agent()
def route_events(own_columns: Sequence[str], batch: Batch) -> None:
    """Check each event and send it to its key's partition."""
    for day, events in batch.records.items():
        batch.scatter(channels.EVENTS, name_values(events, own_columns), by=KEY, day=day)


@agent(channels.FILE_BEGIN, channels.FILE_PAGES, channels.FILE_END, tables=(FILES, COUNTED))
def load_resources(batch: Batch) -> None:
    """Take each line of a resource file once, and send it to its key's partition."""
    take_messages(batch)
    stop_silent_files(batch)


@agent(
    channels.EVENTS,
    channels.RESOURCE_ROWS,
    channels.FILE_STATES,
    tables=(RESOURCES, LAST_RESOURCES, WAITING, FILES, JOIN_STATE),
    settled=has_no_waiting,
    archive=carry_over,
)
def join(own_resource_columns: Sequence[str], batch: Batch) -> None:
    """Give each event its newest resource row, waiting a while for a file to bring one."""
    queue = Queue(batch)
    for day in batch.received(channels.EVENTS):
        admit(batch, day)
    for day, versions in batch.received(channels.RESOURCE_ROWS).items():
        store(batch, day, versions)
    for name, entry in batch.received(channels.FILE_STATES).get("", ()):
        note_file(batch, name, entry)
        if entry["state"] != "loading":
            queue.ask_for_retry()
    if batch.job in batch.shard.paused_jobs:
        hold(batch, queue)
    else:
        release(own_resource_columns, batch, queue)
    queue.save()


def build(settings: Settings) -> Job:
    """Raises UserError on a bad layout."""
    if settings.enriched_topic == settings.measurement_topic:
        raise UserError("ADFLOW_ENRICHED_TOPIC is the topic that the events come from; use another")
    events, resources = measurement_schema(settings), resource_schema(settings)
    Layout(resources, settings)  # a bad one is refused now, and not when the first file comes
    stages = (
        route_events.given(own_names(events)).reading(Source(settings.measurement_topic, events)),
        load_resources,
        join.given(own_names(resources)),
    )
    return Job("enrichment", stages, (event_counts, resource_files), outputs=(settings.enriched_topic,))
