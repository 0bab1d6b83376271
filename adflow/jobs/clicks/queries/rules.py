"""The rules in force with the clicks of each, and the versions before them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Cursor, Days, Limit
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.jobs.clicks.passes import is_judged
from adflow.jobs.clicks.queries.days import FirstDay, LastDay, days, require_unexpired
from adflow.jobs.clicks.rules.model import BLACKLIST, RESENT
from adflow.jobs.clicks.rules.versions import version_in_force, version_key
from adflow.jobs.clicks.sightings import FOR_NEW_RULES
from adflow.jobs.clicks.tables import (
    MOVED_BY_RULES,
    RETRACTIONS,
    RULE_CLICKS,
    RULE_MESSAGES,
    RULE_VERSIONS,
)

_NO_RULES: dict[str, Any] = {"version": 0, "reason": None, "actor": None, "time_ms": None, "rules": []}


async def rules(cluster: Cluster, *, day: Days = (), from_: FirstDay = None, to: LastDay = None) -> Answer:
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
    newest, *versions = await cluster.ask(0, versions_part, [number, *numbers])
    marked, invalid = await _sum_days(cluster, rows)
    await require_unexpired(cluster, [row["day"] for row in rows])
    return {
        **{name: newest[name] for name in ("version", "reason", "actor", "time_ms")},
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


def rule_messages_part(view: View) -> list[int]:
    """How many sightings and marks new versions have made this shard send, and receive."""
    return list(view.rows(RULE_MESSAGES).get(FOR_NEW_RULES, (0, 0)))


def judging_part(view: View) -> tuple[int, bool, bool]:
    """The version in force, whether it has seen every stored click, and whether some are yet to be moved."""
    return version_in_force(view), is_judged(view), any(view.rows(RETRACTIONS).scan())


def versions_part(view: View, numbers: list[int]) -> list[dict[str, Any]]:
    return [view.rows(RULE_VERSIONS).get(version_key(number), _NO_RULES) for number in numbers]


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
    # A day that closed under no rules may date from release 1, which kept only its totals.
    plain = {row["day"]: row["invalid"] for row in rows if row["final"] and not row["rules_version"]}
    marked, invalid = Counter[str](), Counter[str]()
    for part in await cluster.gather(rule_sums_part, list(plain)):
        marked.update(part[0])
        invalid.update(part[1])
    unexplained = sum(plain.values()) - invalid.total()
    marked[BLACKLIST] += unexplained
    invalid[BLACKLIST] += unexplained
    for part in await cluster.gather(rule_sums_part, [row["day"] for row in rows if row["day"] not in plain]):
        marked.update(part[0])
        invalid.update(part[1])
    return marked, invalid


async def history(cluster: Cluster, *, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None) -> Answer:
    """The oldest version comes first."""
    page = Page(limit, cursor)
    rows, next_ = page.cut([await cluster.ask(0, history_part, page.after, page.fetch)])
    moved = await moved_by(cluster, [row["version"] for _, row in rows])
    return {"versions": [row | each for (_, row), each in zip(rows, moved, strict=True)], "next": next_}


def history_part(view: View, after: str, limit: int) -> list[tuple[str, dict[str, Any]]]:
    table = view.rows(RULE_VERSIONS)
    before, rows = table.get(after, _NO_RULES), []
    for key, version in islice(table.scan(after=after), limit):
        old, new = (
            {r["name"]: (r["digest"], r["mode"]) for r in each["rules"]} for each in (before, version)
        )
        row = {name: version[name] for name in ("version", "time_ms", "actor", "reason")} | {
            "rules": [{"rule": name, "mode": mode} for name, (_, mode) in new.items()],
            "added": [name for name in new if name not in old],
            "changed": [name for name in new if old.get(name, new[name]) != new[name]],
            "removed": [name for name in old if name not in new],
        }
        rows.append((key, row))
        before = version
    return rows


async def moved_by(cluster: Cluster, numbers: list[int]) -> list[dict[str, int]]:
    """For each version, the stored clicks that its rules' marks took back and restored when it came."""
    parts = await cluster.gather(moved_part, numbers)
    return [
        {"taken_back": sum(row[0] for row in rows), "restored": sum(row[1] for row in rows)}
        for rows in zip(*parts, strict=True)
    ]


def moved_part(view: View, numbers: list[int]) -> list[Sequence[int]]:
    rows = view.rows(MOVED_BY_RULES).load([version_key(number) for number in numbers])
    return [rows.get(version_key(number), (0, 0)) for number in numbers]
