"""The top keywords of each day."""

from typing import Any

from adflow.engine.queries.calendar import expired_days
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Days
from adflow.engine.state.shard import View
from adflow.jobs.searches.tables import TOP_KEYWORDS


def top_keywords(view: View, day: str | None) -> dict[str, Any]:
    return view.rows(TOP_KEYWORDS).load([day]) if day else dict(view.rows(TOP_KEYWORDS).scan())


async def keywords(cluster: Cluster, *, day: Days = ()) -> Answer:
    """The days are ordered by the sum of their top keywords' users, descending, and then by date."""
    parts = await cluster.gather(top_keywords, day[0] if len(day) == 1 else None)
    expired = [each for each in await expired_days(cluster, "searches") if each in day or not day]
    days = [
        _describe(each, result)
        for part in parts
        for each, result in part.items()
        if (each in day or not day) and each not in expired
    ]
    return {"days": sorted(days, key=lambda entry: (-entry["total"], entry["day"])), "expired": expired}


def _describe(day: str, result: dict[str, Any]) -> dict[str, Any]:
    return {
        "day": day,
        "total": sum(users for _, users in result["keywords"]),
        "keywords": [{"keyword": keyword, "users": users} for keyword, users in result["keywords"]],
        "final": result["final"],
    }
