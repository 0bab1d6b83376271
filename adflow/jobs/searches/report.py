"""The top keywords, as `adflow report searches` and the HTTP view give them."""

from typing import Any

from adflow.engine.queries.cluster import Cluster
from adflow.engine.state.shard import View
from adflow.engine.state.table import shard_of
from adflow.jobs.searches.tables import TOP_KEYWORDS


def top_keywords(view: View, day: str | None) -> dict[str, Any]:
    return view.rows(TOP_KEYWORDS).load([day]) if day else dict(view.rows(TOP_KEYWORDS).scan())


async def keywords(cluster: Cluster, day: str | None = None) -> dict[str, Any]:
    """Every day or one, by the sum of their top keywords' users, descending, then by date."""
    if day:
        parts = [await cluster.ask(shard_of(day, cluster.settings.partitions), top_keywords, day)]
    else:
        parts = await cluster.gather(top_keywords, None)
    days = [_describe(each, result) for part in parts for each, result in part.items()]
    return {"days": sorted(days, key=lambda entry: (-entry["total"], entry["day"]))}


def _describe(day: str, result: dict[str, Any]) -> dict[str, Any]:
    return {
        "day": day,
        "total": sum(users for _, users in result["keywords"]),
        "keywords": [{"keyword": keyword, "users": users} for keyword, users in result["keywords"]],
        "final": result["final"],
    }
