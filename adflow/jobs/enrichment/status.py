"""Where the events and the resource files stand."""

from typing import Any

from adflow.engine.queries.cluster import Cluster
from adflow.engine.rejects import INTAKE
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.jobs.enrichment.channels import LOADING_SHARD
from adflow.jobs.enrichment.tables import FILES, JOIN_STATE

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
