"""What the rules mark on one day: in each quarter of an hour, and by user, IP and publisher."""

from collections import Counter
from heapq import nsmallest
from itertools import islice
from typing import Annotated, Any

from adflow.engine.days.dates import next_day, start_of
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Day, Id, Limit, NotFoundError, about
from adflow.engine.ranking import id_order
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.formats.rejects import quote
from adflow.jobs.clicks.changes import TOP_FIELDS
from adflow.jobs.clicks.queries.days import require_unexpired
from adflow.jobs.clicks.queries.rules import rules
from adflow.jobs.clicks.tables import QUARTER_MS, RULE_CLICKS, RULE_TOPS
from adflow.jobs.clicks.wording import detail_gone

# One call to a shard reads this many rows, so that it ends within the timeout between workers.
_STEP_ROWS = 100_000

_TheDay = Annotated[Day, about("The day, such as 2020-08-15.")]


async def rule_timeline(cluster: Cluster, *, day: _TheDay) -> Answer:
    """Each rule's `marked` and `invalid` have a number for each of `quarters`."""
    whole, zone = await rules(cluster, day=(day,)), cluster.settings.zone
    quarters = (
        range(start_of(day, zone) // QUARTER_MS, start_of(next_day(day), zone) // QUARTER_MS)
        if whole["days"]
        else ()
    )
    marked, invalid = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
    for part in await cluster.gather(quarters_part, day):
        for rule, quarter, row in part:
            marked[rule, quarter] += row[0]
            invalid[rule, quarter] += row[1]
    await require_unexpired(cluster, [row["day"] for row in whole["days"]])
    is_final = bool(whole["expired"]) or any(row["final"] for row in whole["days"])
    is_untimed = is_final and not marked and any(row["marked"] for row in whole["rules"])
    return {
        "day": day,
        "final": is_final,
        "quarters": [quarter * QUARTER_MS for quarter in quarters],
        "rules": [
            row
            | {
                name: [sums[row["rule"], q] for q in quarters]
                for name, sums in (("marked", marked), ("invalid", invalid))
            }
            for row in whole["rules"]
        ],
        "expired": whole["expired"],
        "note": "Release 1 closed this day, and kept no times of its invalid clicks." if is_untimed else None,
    }


def quarters_part(view: View, day: str) -> list[tuple[str, int, list[int]]]:
    rows = view.rows(RULE_CLICKS).scan(day)
    return [(rule, int(quarter), row) for key, row in rows for _, rule, quarter in [split_key(key)]]


async def rule_top(
    cluster: Cluster,
    *,
    day: _TheDay,
    rule: Annotated[Id, about("A rule's name, or blacklist.")],
    limit: Limit = 10,
) -> Answer:
    """For each field, the values with most marked clicks. `total` and `marked` cover all its values."""
    if rule not in [row["rule"] for row in (await rules(cluster, day=(day,)))["rules"]]:
        raise NotFoundError(f"rule: {day} has no rule {quote(rule)}; `adflow rules show` names them")
    top = [await _top_of(cluster, day, rule, field, limit) for field in TOP_FIELDS]
    # This is asked last, since a day that closed meanwhile may have given only a part.
    gone = [day] if any(await cluster.gather(is_closed_part, day)) else []
    return {
        "day": day,
        "rule": rule,
        "top": [] if gone else top,
        "more": 0 if gone else sum(part["total"] - len(part["values"]) for part in top),
        **detail_gone(gone, "a rule's users, IPs and publishers cannot be ranked on them"),
    }


async def _top_of(cluster: Cluster, day: str, rule: str, field: str, limit: int) -> dict[str, Any]:
    """A value lives in one shard, so the shards' leaders hold those of the whole."""
    leaders: list[Any] = []
    sums: Counter[str] = Counter(total=0, marked=0)
    for shard, part in enumerate(await cluster.gather(marked_values_part, day, rule, field, "", limit)):
        while True:
            leaders = _leading(leaders + part["leaders"], limit)
            sums.update(part["sums"])
            if not part["after"]:
                break
            part = await cluster.ask(shard, marked_values_part, day, rule, field, part["after"], limit)
    return {"field": field, "values": [{"value": value, "marked": n} for value, n in leaders], **sums}


def marked_values_part(view: View, day: str, rule: str, field: str, after: str, limit: int) -> dict[str, Any]:
    rows = list(islice(view.rows(RULE_TOPS).scan(day, rule, field, after=after), _STEP_ROWS))
    values = [(split_key(key)[-1], clicks) for key, clicks in rows if clicks > 0]
    return {
        "leaders": _leading(values, limit),
        "sums": {"total": len(values), "marked": sum(clicks for _, clicks in values)},
        "after": rows[-1][0] if len(rows) == _STEP_ROWS else None,
    }


def is_closed_part(view: View, day: str) -> bool:
    return read_day_states(view, "screen").get(day, "open") != "open"


def _leading(values: list[Any], limit: int) -> list[Any]:
    return nsmallest(limit, values, key=lambda row: (-row[1], id_order(row[0])))
