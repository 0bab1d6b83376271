"""The routes of the rules file: applying one, reading any version back, and the history.

A request holds the text of the file and of its lists. Their names are only keys, and no path is opened.
"""

from __future__ import annotations

import asyncio
from typing import Annotated, Any, Literal, NamedTuple

import orjson

from adflow.engine.days.dates import day_of
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.paging import Page
from adflow.engine.queries.parameters import DEFAULT_LIMIT, Answer, Cursor, Limit, about
from adflow.engine.state.shard import View
from adflow.errors import UserError
from adflow.formats.rejects import quote
from adflow.jobs.clicks.api import files
from adflow.jobs.clicks.api.days import days, ledger
from adflow.jobs.clicks.api.rules import NamedRule, judging_state
from adflow.jobs.clicks.api.shared import ROUTES, local_query, open_days_of
from adflow.jobs.clicks.click import MINUTE_ONLY, mapped_fields
from adflow.jobs.clicks.rules.conditions import MAX_LIST_BYTES, MIB, count_items
from adflow.jobs.clicks.rules.file import (
    MAX_REQUEST_BYTES,
    parse_rules,
    require_mapped,
    starting_rules,
    stored_lists,
    warnings_about,
)
from adflow.jobs.clicks.rules.matchers import list_ranges
from adflow.jobs.clicks.rules.model import RuleFile
from adflow.jobs.clicks.rules.rulebook import RULES, file_rules
from adflow.jobs.clicks.store import Clicks
from adflow.web.changes import CommandId, LiveCluster, Reason, comes_true
from adflow.web.route import Shape

_MAX_LISTS = 1000
# Once the open days are judged, an answer waits this long for the counts to follow.
_COUNT_S = 2

Text = Annotated[str, about("The rules file.")]
Lists = Annotated[
    dict[str, str | None] | None,
    about(
        "The text of each list. One that is left out is taken from the rules in force. One that no rule "
        "names is kept from version to version, until it is sent as null."
    ),
]


class _Rules(NamedTuple):
    """A version, as it was written."""

    version: int
    file: RuleFile
    # The text of each list. Release 2 kept only what it had read from them.
    lists: dict[str, str]
    # What the rules have read from each list, by its name and the field and test that use it.
    uses: dict[tuple[str, str, str], Any]


async def _read_version(cluster: Cluster, number: int | None = None) -> _Rules:
    version = await files.read_version(cluster, RULES, number)
    if not version["version"]:
        return _Rules(0, RuleFile("", ()), {}, {})
    file = await asyncio.to_thread(RuleFile.unpack, await files.read_packed(cluster, version))
    source = await files.read_source(cluster, version)
    return _Rules(version["version"], file, source.lists, await asyncio.to_thread(stored_lists, file))


class StoredList(Shape):
    name: str
    field: str | None
    """Null for a list that no rule names."""
    test: Literal["in", "in_ranges"] | None
    items: int | None
    """Its distinct values, or its ranges once they are merged."""
    text: str | None = None


class RulesText(files.FileText):
    lists: list[StoredList]


@ROUTES.get("/api/rules/file", "The text of a version of the rules", RulesText)
async def rule_file(
    cluster: Cluster,
    *,
    version: files.Version = None,
    lists: Annotated[bool, about("Give the text of each list too.")] = False,
) -> Answer:
    """Before any rules are applied, the text is that of `adflow rules init`."""
    found = await _read_version(cluster, version)
    rows: list[Answer] = [
        {"name": name, "field": field, "test": test, "items": count_items(test, argument)}
        for (name, field, test), argument in found.uses.items()
    ]
    rows += [{"name": name, "field": None, "test": None, "items": None} for name in _unnamed(found)]
    if lists:
        texts = await asyncio.to_thread(_list_texts, found)
        rows = [row | {"text": texts.get(row["name"])} for row in rows]
    text = found.file.text if found.version else starting_rules()
    return {"version": found.version, "text": text, "lists": rows}


def _unnamed(rules: _Rules) -> list[str]:
    """The lists that the version keeps, though no rule names them."""
    return sorted(rules.lists.keys() - {name for name, _, _ in rules.uses})


def _list_texts(rules: _Rules) -> dict[str, str]:
    """A list of release 2 is written from what was read of it, unless several of its columns were."""
    texts, names = dict(rules.lists), [name for name, _, _ in rules.uses]
    for (name, _, test), argument in rules.uses.items():
        if name not in texts and names.count(name) == 1:
            texts[name] = orjson.dumps(argument).decode() if test == "in" else "".join(list_ranges(argument))
    return texts


async def read_request(cluster: Cluster, text: str, lists: Lists) -> tuple[RuleFile, list[str]]:
    """The checked file, and the warnings about it. Raises UserError."""
    new, warnings = await _check(cluster, await _read_version(cluster), text, lists or {})
    return new.file, warnings


async def _check(
    cluster: Cluster, old: _Rules, text: str, given: dict[str, str | None]
) -> tuple[_Rules, list[str]]:
    texts = {name: text for name, text in (old.lists | given).items() if text is not None}
    file = await asyncio.to_thread(parse_rules, text, texts, in_force=old.file)
    require_mapped(file.rules, cluster.settings)
    uses = await asyncio.to_thread(stored_lists, file)
    # A list goes with the last rule that named it. One that none has named yet stays.
    kept = {name for name, _, _ in uses}.union(given, _unnamed(old))
    new = _Rules(old.version, file, {name: text for name, text in texts.items() if name in kept}, uses)
    if len(new.lists) > _MAX_LISTS or sum(map(len, new.lists.values())) > MAX_LIST_BYTES:
        raise UserError(
            f"lists: a version keeps {_MAX_LISTS:,} lists and {MAX_LIST_BYTES // MIB} MiB; send one that no "
            "rule names as null"
        )
    old_days = sorted({day for part in await cluster.gather(minute_days_part) for day in part})
    warnings = warnings_about(file, mapped_fields(cluster.settings), "ADFLOW_CLICK_FIELDS", old_days)
    for name in (name for name in _unnamed(new) if name in given):
        warnings.append(f"No rule names the list {quote(name)}, so it is kept but marks nothing.")
    return new, warnings


class MovedClicks(files.VersionEffect):
    taken_back: int
    """The stored clicks that the version made invalid."""
    restored: int


class AppliedRules(files.Applied, MovedClicks):
    judged: bool


@ROUTES.post(
    "/api/rules",
    "Put a rules file in force",
    AppliedRules,
    limit=files.APPLICATIONS,
    max_body_bytes=MAX_REQUEST_BYTES,
)
async def apply_rules(
    cluster: LiveCluster,
    *,
    text: Text,
    lists: Lists = None,
    reason: Reason,
    from_version: files.FromVersion = None,
    id_: CommandId = None,
) -> Answer:
    """`judged` is false if the open days are still being judged, which goes on by itself."""
    old = await _read_version(cluster)
    new, warnings = await _check(cluster, old, text, lists or {})
    warnings += await _on_final_days(cluster, new.file, old.file)
    # Release 2 kept no text of its lists. The same rules and lists are no new version just for bringing that.
    is_same = not (old.lists or _unnamed(new)) and await asyncio.to_thread(_is_same, new.file, old.file)
    source = None if is_same else {"text": new.file.text, "lists": new.lists}
    filing = await asyncio.to_thread(file_rules, new.file, source)
    answer, judged = await files.apply(cluster, filing, id_, reason, from_version, _is_judged)

    async def is_counted() -> bool:
        return not (await ledger(cluster))["in_flight"]

    if judged:
        await comes_true(is_counted, _COUNT_S)
    return answer | {"judged": judged, "warnings": warnings, "summary": _summary(answer, judged)}


def _is_same(file: RuleFile, other: RuleFile) -> bool:
    return (file.text, file.digest) == (other.text, other.digest)


async def _is_judged(cluster: Cluster) -> bool:
    return (await judging_state(cluster))[1]


async def _on_final_days(cluster: Cluster, file: RuleFile, old: RuleFile) -> list[str]:
    """A warning for each new rule whose days have clicks, but only on final days."""
    known, warnings = {rule.digest for rule in old.rules}, []
    today = day_of(cluster.now_ms(), cluster.settings.zone)
    for rule in file.rules:
        if rule.digest in known or not rule.last_day or rule.last_day > today:
            continue
        covered = await days(cluster, from_=rule.first_day, to=rule.last_day)
        names = sorted(covered["expired"] + [row["day"] for row in covered["days"]])
        if names and all(row["final"] for row in covered["days"]):
            warnings.append(
                f"The rule {rule.name} covers only final days, which no rule changes. To credit its clicks: "
                f"adflow adjust credit --rules FILE --from {names[0]} --to {names[-1]} --reason TEXT"
            )
    return warnings


def _summary(answer: Answer, is_judged: bool) -> list[str]:
    if answer["changed"]:
        lines = [
            f"Version {answer['version']} is in force.",
            f"Clicks that it took back: {answer['taken_back']:,}. Restored: {answer['restored']:,}.",
            f"The amount of the open days changed by {answer['amount']}.",
        ]
    else:
        lines = [f"Nothing changed: these are the rules of version {answer['version']}."]
    if is_judged:
        return [*lines, "The open days have been judged."]
    return [*lines, "The open days are still being judged; `adflow rules show` says when that is done."]


@local_query
def minute_days_part(view: View) -> list[str]:
    """The open days that hold clicks of which only the minute is known."""
    return [day for day in open_days_of(view) if MINUTE_ONLY in Clicks(view.shard, day).columns]


class RulesVersion(files.InForce, MovedClicks):
    rules: list[NamedRule]
    added: list[str]
    changed: list[str]
    removed: list[str]
    reordered: bool


class RulesHistory(Shape):
    versions: list[RulesVersion]
    next: str | None


@ROUTES.get("/api/rules/history", "The versions of the rules", RulesHistory)
async def history(cluster: Cluster, *, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None) -> Answer:
    """The oldest version comes first."""
    return await files.history(cluster, RULES, Page(limit, cursor), _changes)


def _changes(before: Answer, version: Answer) -> Answer:
    old, new = ({r["name"]: (r["digest"], r["mode"]) for r in each["rules"]} for each in (before, version))
    return {
        "rules": [{"rule": name, "mode": mode} for name, (_, mode) in new.items()],
        "added": [name for name in new if name not in old],
        "changed": [name for name in new if old.get(name, new[name]) != new[name]],
        "removed": [name for name in old if name not in new],
        "reordered": [name for name in new if name in old] != [name for name in old if name in new],
    }
