"""What the rules mark on one day: in each quarter of an hour, and by user, IP and publisher."""

from __future__ import annotations

from collections import Counter
from typing import Annotated, Any

from adflow.engine.days.dates import next_day, start_of
from adflow.engine.days.day_state import read_day_states
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Day, Id, Limit, NotFoundError, about
from adflow.engine.ranking import top
from adflow.engine.state.shard import View
from adflow.engine.state.table import shard_of, split_key
from adflow.formats.rejects import quote
from adflow.jobs.clicks.click import Fields
from adflow.jobs.clicks.queries.days import require_unexpired
from adflow.jobs.clicks.queries.rules import rules
from adflow.jobs.clicks.store import Clicks
from adflow.jobs.clicks.tables import QUARTER_MS, RULE_CLICKS
from adflow.jobs.clicks.wording import detail_gone
from adflow.lazy import np

# The fields by which a rule's marked clicks are ranked.
_TOP_FIELDS = ("user", "ip", "publisher")
# One call to a shard gives the values of about so many marked clicks.
_STEP_ROWS = 500_000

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
        "note": "This day kept no times of its invalid clicks." if is_untimed else None,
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
    marked = {row["rule"]: row["marked"] for row in (await rules(cluster, day=(day,)))["rules"]}
    if rule not in marked:
        raise NotFoundError(f"rule: {day} has no rule {quote(rule)}; `adflow rules show` names them")
    shares = marked[rule] // (_STEP_ROWS * cluster.settings.partitions) + 1
    tops = [await _top_of(cluster, day, rule, field, shares, limit) for field in _TOP_FIELDS]
    # This is asked last, since a day that closed meanwhile may have given only a part.
    gone = [day] if any(await cluster.gather(is_closed_part, day)) else []
    return {
        "day": day,
        "rule": rule,
        "top": [] if gone else tops,
        "more": 0 if gone else sum(part["total"] - len(part["values"]) for part in tops),
        **detail_gone(gone, "a rule's users, IPs and publishers cannot be ranked on them"),
    }


async def _top_of(
    cluster: Cluster, day: str, rule: str, field: str, shares: int, limit: int
) -> dict[str, Any]:
    """The values are summed over the shards a share at a time, so that memory need not hold them all."""
    leaders: list[Any] = []
    total = marked = 0
    for share in range(shares):
        values: Counter[str] = Counter()
        for part in await cluster.gather(marked_values_part, day, rule, field, share, shares):
            values.update(part)
        leaders = top(dict(leaders) | values, limit)
        total, marked = total + len(values), marked + values.total()
    rows = [{"value": value, "marked": clicks} for value, clicks in leaders]
    return {"field": field, "values": rows, "total": total, "marked": marked}


def marked_values_part(
    view: View, day: str, rule: str, field: str, share: int, shares: int
) -> dict[str, int]:
    stored, found = Clicks(view.shard, day), Counter[str]()
    for span in list(stored.spans) if field in stored.columns else ():
        numbers = np.arange(span.first, span.end)
        markings, which = stored.markings_of(numbers)
        if len(numbers := numbers[np.array([rule in marking.verdict.marked for marking in markings])[which]]):
            values = Fields(stored.take(numbers, [field]))[field].drop_nulls()
            found.update(dict(values.value_counts(name="").iter_rows()))
    return {value: clicks for value, clicks in found.items() if shard_of(value, shares) == share}


def is_closed_part(view: View, day: str) -> bool:
    return read_day_states(view, "screen").get(day, "open") != "open"
