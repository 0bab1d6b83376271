"""Makes a route of an answer: its keyword parameters are the route's, so the two cannot drift apart."""

from collections.abc import Awaitable, Callable
from functools import partial
from inspect import Parameter, signature
from typing import Any, Literal

from pydantic import Field, create_model

from adflow.web.cluster import WorkerCluster
from adflow.web.route import Parameters, Route

# A name means the same on every route. The answers check the values.
_MEANINGS = {
    "action": "ban, unban or allow.",
    "ad": "Only this ad.",
    "area": "Only this area.",
    "busiest": "Only so many ads: those with the most clicks in the hour.",
    "by": "For top ads: area or province. For counts: a comma list of day, ad and province to sum by.",
    "cursor": "The `next` of the page before.",
    "day": "Only this day, such as 2020-08-15. For the trend: its last hour with a valid click. "
    "For a ban: its first day, by default today.",
    "end": "The hour's last minute, such as 2020-08-15T09:30. By default the current one.",
    "from": "The first day.",
    "id": "Makes a repeat harmless: a user obeys each id once.",
    "job": "Only this job: clicks, searches, enrichment or sessions.",
    "key": "The parts of the key, in order.",
    "limit": "The most rows to give.",
    "name": "The table's name.",
    "order": "user, or newest for the latest bans first.",
    "prefix": "The first parts of the key, in order.",
    "province": "Only this province.",
    "reason": "Why. It is kept in the user's history.",
    "threshold": "The most clicks allowed to one user on one ad in one day.",
    "to": "The last day.",
    "unless_banned": "Leave a user who is already banned as they are.",
    "user": "The user's id, percent-encoded.",
    "users": "The users' ids, at most 10,000.",
}


def _route(
    method: Literal["GET", "POST"],
    path: str,
    summary: str,
    function: Callable[..., Awaitable[dict[str, Any]]],
    under: str | None = None,
) -> Route[Any]:
    """`function` takes the cluster, perhaps the topology, and keywords. Its result may go `under` a key."""
    declared = signature(function).parameters
    fields: dict[str, Any] = {
        name: (parameter.annotation, _field(parameter))
        for name, parameter in declared.items()
        if parameter.kind is Parameter.KEYWORD_ONLY
    }

    async def answer(cluster: WorkerCluster, given: Parameters) -> dict[str, Any]:
        topology = [cluster.worker.topology] if "topology" in declared else []
        result = await function(cluster, *topology, **dict(given))
        return {under: result} if under else result

    return Route(method, path, summary, create_model("Parameters", __base__=Parameters, **fields), answer)


def _field(parameter: Parameter) -> Any:
    name = parameter.name.removesuffix("_")
    default = ... if parameter.default is Parameter.empty else parameter.default
    return Field(default, alias=name, description=_MEANINGS[name])


get = partial(_route, "GET")
post = partial(_route, "POST")
