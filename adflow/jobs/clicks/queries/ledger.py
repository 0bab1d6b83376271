"""Where every click that was read now stands: read = valid + invalid + rejected + skipped + in_flight."""

from collections import Counter

from adflow.engine.queries.cluster import Cluster
from adflow.engine.rejects import INTAKE
from adflow.engine.state.shard import View
from adflow.jobs.clicks.tables import JUDGED_BY, LEDGER, RETRACTIONS


def ledger_part(view: View) -> dict[str, int]:
    part: dict[str, int] = {}
    for stage, (gross, invalid) in view.rows(LEDGER).scan():
        part |= {f"{stage}_gross": gross, f"{stage}_invalid": invalid}
    intake = view.rows(INTAKE).get("route", {})
    judging = view.rows(JUDGED_BY).get("screen", {}).get("after") is not None
    ranking = bool(view.rows(JUDGED_BY).get("count", {}).get("days"))
    unfinished = sum(1 for _ in view.rows(RETRACTIONS).scan()) + judging + ranking
    return (
        part
        | {name: intake.get(name, 0) for name in ("read", "rejected", "skipped")}
        | {"unfinished": unfinished}
    )


async def ledger(cluster: Cluster) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for part in await cluster.gather(ledger_part):
        sums.update(part)
    counted = min(sums["rank_gross"], sums["trend_gross"])
    sums["screen_invalid"] += sums["route_invalid"]  # Without retraction, `route` judges the clicks.
    invalids = [sums[f"{stage}_invalid"] for stage in ("screen", "rank", "trend")]
    # Clicks that are being taken back or restored are in flight again. An unfinished retraction has not yet
    # found all its clicks, so it counts as one. That keeps in_flight above 0 until the numbers are at rest.
    settled = max(0, counted - (max(invalids) - min(invalids)) - sums["unfinished"])
    invalid = min(*invalids, settled)
    # Shards are read one after another, so a later stage may be seen ahead of the source.
    read = max(sums["read"], settled + sums["rejected"] + sums["skipped"])
    return {
        "read": read,
        "valid": settled - invalid,
        "invalid": invalid,
        "rejected": sums["rejected"],
        "skipped": sums["skipped"],
        "in_flight": read - settled - sums["rejected"] - sums["skipped"],
    }
