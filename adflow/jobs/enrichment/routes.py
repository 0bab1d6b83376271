"""The enrichment job's route and metric."""

from typing import Literal

from adflow.jobs.enrichment.agents import enrichment, event_counts
from adflow.web.metrics import ShardGauge
from adflow.web.route import LOOKUPS, Route, Shape

METRICS = [
    ShardGauge(
        "adflow_join_waiting_events",
        "Events that wait for a file.",
        lambda view: event_counts(view)["waiting"],
    )
]


class Events(Shape):
    """At rest, read = rejected + skipped + matched + unmatched + waiting."""

    read: int
    rejected: int
    skipped: int
    matched: int
    unmatched: int
    waiting: int


class ResourceFile(Shape):
    file: str
    state: Literal["loading", "loaded", "stopped"]
    rows: int
    rejected: int


class Enrichment(Shape):
    events: Events
    files: list[ResourceFile]


ROUTES = [
    Route(
        "GET",
        "/api/enrichment",
        "Where the join's events and files stand",
        enrichment,
        Enrichment,
        under="enrichment",
        limit=LOOKUPS,
    )
]
