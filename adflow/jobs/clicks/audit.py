"""The click job's part of the audit: operators' commands, and the versions of the rules."""

from collections.abc import Iterator
from typing import Any

from adflow.engine.access.audit import Entry, in_order, read_index
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key
from adflow.jobs.clicks.passes import is_judged
from adflow.jobs.clicks.queries.commands import describe_command
from adflow.jobs.clicks.rules.versions import version_in_force
from adflow.jobs.clicks.tables import (
    COMMANDS,
    MOVED_BY_RULES,
    RETRACTIONS,
    RULE_VERSIONS,
    SIGHTED_RULES,
    UNSETTLED_COMMANDS,
    USERS,
)


def _commands(view: View, after: str) -> Iterator[Entry]:
    for user, id_, _ in read_index(view, COMMANDS.name, after):
        # This is read first, so that a command is never called settled beside figures from before that.
        unsettled = view.rows(UNSETTLED_COMMANDS).get(user, [])
        command = describe_command(view.rows(COMMANDS).get(join_key(user, id_)), unsettled, 1)
        names = ("time_ms", "actor", "reason", "action", "id", "taken_back", "restored", "settled")
        yield Entry(**{name: command[name] for name in names}, target=user, detail=_describe(command))


def _describe(command: dict[str, Any]) -> str:
    day = command["banned_from"]
    effect = "Left as it was." if command["ignored"] else f"Banned from {day}." if day else "Not banned."
    if command["skipped"]:
        effect = f"Skipped, as the id is {command['skipped']}."
    return effect + (" Inserted into MySQL's black_list." if command["source"] == "mysql" else "")


def _has_followed_rules(view: View) -> bool:
    retracting = view.rows(USERS).load([user for user, _ in view.rows(RETRACTIONS).scan()])
    is_banning = any(row.get("cause") for row in retracting.values())
    return (
        is_judged(view)
        and not is_banning
        and not any(row["caused"] for _, row in view.rows(SIGHTED_RULES).scan())
    )


def _rule_versions(view: View, after: str) -> list[Entry]:
    newest, is_done = version_in_force(view), _has_followed_rules(view)
    moved, entries = dict(view.rows(MOVED_BY_RULES).scan()), []
    for key, row in view.rows(RULE_VERSIONS).scan():
        names = ", ".join(rule["name"] + " (shadow)" * (rule["mode"] == "shadow") for rule in row["rules"])
        taken_back, restored = moved.get(key, (0, 0))
        entries.append(
            Entry(
                **{name: row[name] for name in ("time_ms", "actor", "reason", "id")},
                action="apply_rules",
                target=str(row["version"]),
                detail=f"Rules: {names or 'none'}.",
                taken_back=taken_back,
                restored=restored,
                settled=is_done or row["version"] < newest,
            )
        )
    return in_order(entries, after)


SOURCES = (_commands, _rule_versions)
