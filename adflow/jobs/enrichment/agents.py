"""The enrichment job's agents.

                          by key
topic ─ route_events   ─┬▶ join ─▶ the enriched topic
files ─ load_resources ─┘
"""

from collections.abc import Sequence
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import admit
from adflow.engine.job import Job, Source, agent
from adflow.engine.queries.cluster import Cluster
from adflow.engine.rejects import INTAKE
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.errors import UserError
from adflow.formats.records import Layout
from adflow.jobs.enrichment.join import Queue, has_no_waiting, hold, release
from adflow.jobs.enrichment.layouts import KEY, measurement_schema, name_values, own_names, resource_schema
from adflow.jobs.enrichment.loading import note_file, stop_silent_files, take_messages
from adflow.jobs.enrichment.matching import carry_over, store
from adflow.jobs.enrichment.tables import (
    COUNTED,
    EVENTS,
    FILE_BEGIN,
    FILE_END,
    FILE_PAGES,
    FILE_STATES,
    FILES,
    JOIN_STATE,
    LAST_RESOURCES,
    LOADING_SHARD,
    RESOURCE_ROWS,
    RESOURCES,
    WAITING,
)
from adflow.settings import Settings

_COUNTS = ("read", "rejected", "skipped", "matched", "unmatched", "waiting")


def event_counts(view: View) -> dict[str, int]:
    waiting = sum(view.rows(JOIN_STATE).get("queue", {"by_day": {}})["by_day"].values())
    counts = view.rows(INTAKE).get("route_events", {}) | view.rows(JOIN_STATE).get("left", {})
    return {name: counts.get(name, 0) for name in _COUNTS} | {"waiting": waiting}


def resource_files(view: View) -> dict[str, dict[str, Any]]:
    """By name. Every shard knows them all."""
    return {split_key(key)[1]: entry for key, entry in view.rows(FILES).scan("join")}


async def enrichment(cluster: Cluster) -> dict[str, Any]:
    """At rest, read = rejected + skipped + matched + unmatched + waiting."""
    parts = await cluster.gather(event_counts)
    files = await cluster.ask(LOADING_SHARD, resource_files)
    return {
        "events": {name: sum(part[name] for part in parts) for name in _COUNTS},
        "files": [
            {"file": name, "state": entry["state"], "rows": entry["rows"], "rejected": entry["rejected"]}
            for name, entry in files.items()
        ],
    }


@agent()
def route_events(own_columns: Sequence[str], batch: Batch) -> None:
    """Check each event and send it to its key's partition."""
    for day, events in batch.records.items():
        batch.scatter(EVENTS, name_values(events, own_columns), by=KEY, day=day)


@agent(FILE_BEGIN, FILE_PAGES, FILE_END, tables=(FILES, COUNTED))
def load_resources(batch: Batch) -> None:
    """Take each line of a resource file once, and send it to its key's partition."""
    take_messages(batch)
    stop_silent_files(batch)


@agent(
    EVENTS,
    RESOURCE_ROWS,
    FILE_STATES,
    tables=(RESOURCES, LAST_RESOURCES, WAITING, FILES, JOIN_STATE),
    settled=has_no_waiting,
    archive=carry_over,
)
def join(own_resource_columns: Sequence[str], batch: Batch) -> None:
    """Give each event its newest resource row, waiting a while for a file to bring one."""
    queue = Queue(batch)
    for day in batch.received(EVENTS):
        admit(batch, day)
    for day, versions in batch.received(RESOURCE_ROWS).items():
        store(batch, day, versions)
    for name, entry in batch.received(FILE_STATES).get("", ()):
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
