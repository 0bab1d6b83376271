"""What each rule marks: its clicks on some days, through one day, and by user, IP and publisher."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Annotated, Any, Literal

from adflow.engine.days.dates import next_day, start_of
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.groups import KEY, Groups, leading_rows
from adflow.engine.queries.paging import order_by
from adflow.engine.queries.parameters import Answer, Day, Id, Limit, NotFoundError, about
from adflow.engine.ranking import top
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.formats.rejects import quote
from adflow.jobs.clicks.api import files
from adflow.jobs.clicks.api.days import days, require_unexpired
from adflow.jobs.clicks.api.filters import ClickFilter
from adflow.jobs.clicks.api.scan import scan, without_clicks
from adflow.jobs.clicks.api.shared import (
    ROUTES,
    DayFilter,
    DayTotals,
    DetailGone,
    FirstDay,
    LastDay,
    detail_gone,
    local_query,
)
from adflow.jobs.clicks.click import Fields
from adflow.jobs.clicks.passes import is_judged
from adflow.jobs.clicks.rekeyed import FOR_NEW_RULES
from adflow.jobs.clicks.rules.model import BLACKLIST, RESENT, Mode
from adflow.jobs.clicks.rules.versions import version_in_force
from adflow.jobs.clicks.tables import QUARTER_MS, RETRACTIONS, RULE_CLICKS, RULE_MESSAGES
from adflow.lazy import pl
from adflow.web.route import Shape

# The fields by which a rule's marked clicks are ranked.
_TOP_FIELDS = ("user", "ip", "publisher")

_TheDay = Annotated[Day, about("The day, such as 2020-08-15.")]


class NamedRule(Shape):
    rule: str
    mode: Mode


class RuleFigures(NamedRule):
    marked: int
    """The clicks that it marks."""
    invalid: int
    """The clicks whose reason it is."""


class JudgedDay(DayTotals):
    rules_version: int


class Rules(files.InForce):
    judged: bool
    """False while the open days are being judged again, and the figures are partial."""
    rules: list[RuleFigures]
    days: list[JudgedDay]
    expired: list[date]


@ROUTES.get("/api/rules", "The rules in force, with the clicks of each", Rules)
async def rules(
    cluster: Cluster, *, day: DayFilter = (), from_: FirstDay = None, to: LastDay = None
) -> Answer:
    """By default the clicks of the open days. A final day brings the rules under which it closed."""
    covered = await days(cluster, day=day, from_=from_, to=to)
    if not (day or from_ or to):
        covered = {"days": [row for row in covered["days"] if not row["final"]], "expired": []}
    number, judged = await judging_state(cluster)
    rows = [
        row | {"rules_version": row.get("rules_version", 0 if row["final"] else number)}
        for row in covered["days"]
    ]
    numbers = sorted({row["rules_version"] for row in rows} or {number}, reverse=True)
    newest, *versions = await cluster.ask(0, files.versions_part, [number, *numbers])
    marked, invalid = await _sum_days(cluster, rows)
    await require_unexpired(cluster, [row["day"] for row in rows])
    return {
        **files.origin_of(newest),
        "judged": judged,
        "rules": figures(modes_of(versions), marked, invalid),
        "days": rows,
        "expired": covered["expired"],
    }


def figures(modes: Mapping[str, str], marked: Counter[str], invalid: Counter[str]) -> list[dict[str, Any]]:
    """The `rules` of an answer: those of `modes` in order, `resent` if it marks any, and the blacklist."""
    built_in = [RESENT, BLACKLIST] if marked[RESENT] else [BLACKLIST]
    return [
        {"rule": name, "mode": mode, "marked": marked[name], "invalid": invalid[name]}
        for name, mode in {**modes, **dict.fromkeys(built_in, "enforce")}.items()
    ]


def modes_of(versions: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Each rule's mode in the first of these rows of `rule_versions` that has it."""
    modes: dict[str, str] = {}
    for version in versions:
        for rule in version["rules"]:
            modes.setdefault(rule["name"], rule["mode"])
    return modes


async def judging_state(cluster: Cluster) -> tuple[int, bool]:
    """The version in force on shard 0, and whether every shard has judged its open days by it."""
    # Shards are read one after another. If all that was sent by the end had arrived by the start, then no
    # message was on its way while they were read.
    arrived = sum(received for _, received in await cluster.gather(rule_messages_part))
    parts = await cluster.gather(judging_part)
    is_quiet = sum(sent for sent, _ in await cluster.gather(rule_messages_part)) <= arrived
    return parts[0][0], is_quiet and all(
        number == parts[0][0] and has_seen and not is_marking for number, has_seen, is_marking in parts
    )


@local_query
def rule_messages_part(view: View) -> list[int]:
    """How many rekeyed clicks and marks new versions have made this shard send, and receive."""
    return list(view.rows(RULE_MESSAGES).get(FOR_NEW_RULES, (0, 0)))


@local_query
def judging_part(view: View) -> tuple[int, bool, bool]:
    """The version in force, whether it has seen every stored click, and whether some are yet to be moved."""
    return version_in_force(view), is_judged(view), any(view.rows(RETRACTIONS).scan())


@local_query
def rule_sums_part(view: View, wanted: Sequence[str]) -> tuple[Counter[str], Counter[str]]:
    """By rule: the clicks of these days that it marks, and those whose reason it is."""
    marked, invalid = Counter[str](), Counter[str]()
    for day in wanted:
        for key, row in view.rows(RULE_CLICKS).scan(day):
            rule = split_key(key)[1]
            marked[rule] += row[0]
            invalid[rule] += row[1]
    return marked, invalid


async def _sum_days(cluster: Cluster, rows: list[dict[str, Any]]) -> tuple[Counter[str], Counter[str]]:
    # A day that closed under no rules may have kept only its totals, whose one reason was the blacklist.
    plain = {row["day"]: row["invalid"] for row in rows if row["final"] and not row["rules_version"]}
    parts = await cluster.gather(rule_sums_part, list(plain))
    unexplained = sum(plain.values()) - sum(sum(part[1].values()) for part in parts)
    parts += await cluster.gather(rule_sums_part, [row["day"] for row in rows if row["day"] not in plain])
    marked, invalid = Counter({BLACKLIST: unexplained}), Counter({BLACKLIST: unexplained})
    for part in parts:
        marked.update(part[0])
        invalid.update(part[1])
    return marked, invalid


class RuleSeries(NamedRule):
    marked: list[int]
    invalid: list[int]


class RulesTimeline(Shape):
    day: date
    final: bool
    quarters: list[int]
    """The start of each quarter of an hour, in epoch milliseconds. A day with no clicks has none."""
    rules: list[RuleSeries]
    expired: list[date]
    note: str | None


@ROUTES.get("/api/rules/timeline", "Each rule's clicks through a day", RulesTimeline)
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


@local_query
def quarters_part(view: View, day: str) -> list[tuple[str, int, list[int]]]:
    rows = view.rows(RULE_CLICKS).scan(day)
    return [(rule, int(quarter), row) for key, row in rows for _, rule, quarter in [split_key(key)]]


class MarkedValue(Shape):
    value: str
    marked: int


class MarkedValues(Shape):
    field: Literal["user", "ip", "publisher"]
    values: list[MarkedValue]
    total: int
    """How many values have a marked click. `values` may hold fewer."""
    marked: int


class RuleTop(DetailGone):
    day: date
    rule: str
    top: list[MarkedValues]
    more: int
    """The values that `limit` left off, over all fields."""


@ROUTES.get("/api/rules/top", "The users, IPs and publishers that a rule marks most", RuleTop)
async def rule_top(
    cluster: Cluster,
    *,
    day: _TheDay,
    rule: Annotated[Id, about("A rule's name, or blacklist.")],
    limit: Limit = 10,
) -> Answer:
    """For each field, the values with most marked clicks. `total` and `marked` cover all its values."""
    whole = await rules(cluster, day=(day,))
    if all(row["rule"] != rule for row in whole["rules"]):
        raise NotFoundError(f"rule: {day} has no rule {quote(rule)}; `adflow rules show` names them")
    gone = whole["expired"] + await without_clicks(cluster, whole["days"])
    sums = {} if gone else {field: Groups() for field in _TOP_FIELDS}

    def add(clicks: pl.DataFrame) -> None:
        for field, groups in sums.items():
            if len(values := Fields(clicks)[field].drop_nulls()):
                groups.add(values.alias(KEY).value_counts(name="marked"))

    if not gone:
        async for clicks in scan(
            cluster, whole["days"], ClickFilter(rule=(rule,)), _TOP_FIELDS, as_billed=True
        ):
            await off_loop(add, clicks)
    tops = [{"field": field, **await off_loop(_most_marked, groups, limit)} for field, groups in sums.items()]
    return {
        "day": day,
        "rule": rule,
        "top": tops,
        "more": sum(part["total"] - len(part["values"]) for part in tops),
        **detail_gone(gone, "a rule's users, IPs and publishers cannot be ranked on them"),
    }


def _most_marked(groups: Groups, limit: int) -> Answer:
    order, leaders, total, marked = order_by("-marked", [KEY], ["marked"], 0, limit), dict[str, int](), 0, 0
    while (rows := groups.take(in_order=False)) is not None:
        leaders.update(leading_rows(rows, order).select(KEY, "marked").rows())
        total, marked = total + len(rows), marked + int(rows["marked"].sum())
    values = [{"value": value, "marked": clicks} for value, clicks in top(leaders, limit)]
    return {"values": values, "total": total, "marked": marked}
