"""The newest rejects, and what each job has read and rejected."""

from collections import Counter, defaultdict
from typing import Annotated, Any

from pydantic import Field

from adflow.engine.intake import REPLAYED
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, AnyOf, about
from adflow.engine.rejects import INTAKE, RECENT_REJECTS, reject_key
from adflow.engine.state.shard import View
from adflow.errors import UserError
from adflow.formats.rejects import quote
from adflow.registry import JOBS

_NEWEST = 100
_COUNTERS = ("read", "rejected", "skipped", "replayed", "lost", "truncated")


def rejects_part(view: View, stages: list[str]) -> dict[str, Any]:
    recent = {
        reject_key(stage, reject): reject
        for stage in stages
        for _, reject in view.rows(RECENT_REJECTS).scan(stage)
    }
    replayed = view.rows(REPLAYED).load(recent)
    return {
        "intake": view.rows(INTAKE).load(stages),
        "rejects": [reject | {"replayed": key in replayed} for key, reject in recent.items()],
    }


async def rejects(
    cluster: Cluster,
    *,
    job: Annotated[
        AnyOf[Annotated[str, Field(json_schema_extra={"enum": list(JOBS)})]], about("Only these jobs.")
    ] = (),
    reason: Annotated[AnyOf[str], about("Only the rejects with these reasons.")] = (),
    limit: Annotated[int, Field(ge=1, le=_NEWEST, description="The most rejects to give.")] = _NEWEST,
) -> Answer:
    """The newest rejects first. The counts are over all time, less what a replay has taken in."""
    topology = cluster.topology
    if unknown := [name for name in job if name not in topology.jobs]:
        raise UserError(f"job: {quote(unknown[0])} is not one of {', '.join(topology.jobs)}")
    jobs = [name for name in topology.jobs if name in job or not job]
    parts = await cluster.gather(rejects_part, [s for s, name in topology.job_of.items() if name in jobs])
    counters: defaultdict[str, Counter[str]] = defaultdict(Counter)
    reasons: Counter[tuple[str, str]] = Counter()
    for stage, intake in (row for part in parts for row in part["intake"].items()):
        name = topology.job_of[stage]
        counters[name].update({counter: intake.get(counter, 0) for counter in _COUNTERS})
        reasons.update({(name, why): count for why, count in intake["reasons"].items()})
    newest = [
        reject for part in parts for reject in part["rejects"] if reject["reason"] in reason or not reason
    ]
    newest.sort(key=lambda reject: (reject["time_ms"], reject["offset"]), reverse=True)
    return {
        "rejects": newest[:limit],
        "reasons": [
            {"job": name, "reason": why, "count": count}
            for (name, why), count in sorted(reasons.items(), key=lambda item: (-item[1], item[0]))
            if count > 0
        ],
        "intake": [{"job": name} | {key: counters[name][key] for key in _COUNTERS} for name in jobs],
    }
