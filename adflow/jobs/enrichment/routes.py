"""The enrichment job's route, and what it answers."""

from typing import Literal

from adflow.jobs.enrichment.status import enrichment
from adflow.web.limits import LOOKUPS
from adflow.web.route import Route, Shape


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
