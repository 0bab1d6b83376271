"""Where every click that was read now stands.

read = valid + invalid + rejected + skipped + duplicate + in_flight
"""

from collections import Counter

from adflow.engine.queries.cluster import Cluster
from adflow.engine.rejects import INTAKE
from adflow.engine.state.shard import View
from adflow.jobs.clicks.bills.pricing import is_priced
from adflow.jobs.clicks.passes import is_judged
from adflow.jobs.clicks.rules.rulebook import read_book
from adflow.jobs.clicks.rules.versions import version_in_force
from adflow.jobs.clicks.screen import progress_of
from adflow.jobs.clicks.sightings import FOR_ALL
from adflow.jobs.clicks.tables import JUDGED_BY, LEDGER, RETRACTIONS, RULE_MESSAGES

_UNCOUNTED = ("rejected", "skipped", "duplicate")


def ledger_part(view: View) -> dict[str, int]:
    part: dict[str, int] = {}
    for stage, (gross, invalid) in view.rows(LEDGER).scan():
        part |= {f"{stage}_gross": gross, f"{stage}_invalid": invalid}
    sent, done = view.rows(RULE_MESSAGES).get(FOR_ALL, (0, 0))
    part["rule_messages"] = sent - done
    intake, book = view.rows(INTAKE).get("route", {}), read_book(view)
    unfinished = [
        sum(1 for _ in view.rows(RETRACTIONS).scan()),
        sum(progress.waiting for progress in progress_of(view.shard)),
        bool(view.rows(JUDGED_BY).get("count", {}).get("days")),
        len(book["queue"]),
        not is_judged(view),
        not is_priced(view),
    ]
    # This adds up to 0 once every shard has the newest version. Only shard 0 knows which that is.
    newest = book["newest"]["version"] if book["newest"] else 0
    part["versions"] = newest * view.settings.partitions - version_in_force(view)
    return (
        part | {name: intake.get(name, 0) for name in ("read", *_UNCOUNTED)} | {"unfinished": sum(unfinished)}
    )


async def ledger(cluster: Cluster) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for part in await cluster.gather(ledger_part):
        sums.update(part)
    sums["unfinished"] += abs(sums["rule_messages"]) + bool(sums["versions"])
    counted = min(sums["rank_gross"], sums["trend_gross"])
    invalids = [sums[f"{stage}_invalid"] for stage in ("screen", "rank", "trend")]
    # Clicks that are being taken back or restored are in flight again. Unfinished work has not yet
    # found all its clicks, so it counts as one. That keeps in_flight above 0 until the numbers are at rest.
    settled = max(0, counted - (max(invalids) - min(invalids)) - sums["unfinished"])
    invalid = min(*invalids, settled)
    # Shards are read one after another, so a later stage may be seen ahead of the source.
    uncounted = {name: sums[name] for name in _UNCOUNTED}
    done = settled + sum(uncounted.values())
    read = max(sums["read"], done)
    return {
        "read": read,
        "valid": settled - invalid,
        "invalid": invalid,
        **uncounted,
        "in_flight": read - done,
    }
