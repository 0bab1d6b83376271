"""An operator's commands: checking them before they are sent, and reading what they did."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast, get_args

from adflow.engine.days.dates import day_of
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import check_choice, check_day, check_id
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of
from adflow.errors import UserError
from adflow.jobs.clicks.channels import Command
from adflow.jobs.clicks.tables import COMMANDS, RETRACTIONS
from adflow.jobs.clicks.verdict import Action

MAX_REASON_CHARACTERS = 1000


def prepare_commands(
    cluster: Cluster,
    *,
    id_: str,
    users: Sequence[str],
    action: str,
    reason: str,
    day: str | None = None,
    unless_banned: bool = False,
) -> dict[int, list[Command]]:
    """By shard, the items of a "commands" message to `screen`. Sending them again does nothing more."""
    now_ms, settings = cluster.now_ms(), cluster.settings
    checked = cast(Action, check_choice("action", action, get_args(Action)))
    reason = reason.strip()
    if not 0 < len(reason) <= MAX_REASON_CHARACTERS:
        raise UserError(f"reason: say why, in at most {MAX_REASON_CHARACTERS:,} characters")
    if day and action != "ban":
        raise UserError(f"day: only a ban takes a day; {action} applies to every open day")
    if day and (day := check_day("day", day)) > (today := day_of(now_ms, settings.zone)):
        raise UserError(f"day: {day} is after today, {today}")
    id_ = check_id("id", id_)
    commands = defaultdict(list)
    for user in dict.fromkeys(check_id("user", user) for user in users):
        command = Command(
            id=id_,
            user=user,
            action=checked,
            reason=reason,
            time_ms=now_ms,
            day=day or None,
            unless_banned=unless_banned,
        )
        commands[shard_of(user, settings.partitions)].append(command)
    return dict(commands)


def outcomes_part(view: View, keys: list[str]) -> list[dict[str, Any]]:
    rows = list(view.rows(COMMANDS).load(keys).values())
    waiting = view.rows(RETRACTIONS).load([row["user"] for row in rows])
    return [{"user": r["user"], **describe_command(r), "settled": r["user"] not in waiting} for r in rows]


async def outcomes(cluster: Cluster, commands: dict[int, list[Command]]) -> list[dict[str, Any]] | None:
    """What each command did, or None until all are applied. `settled` once the user's clicks follow."""
    found = []
    for shard, items in commands.items():
        part = await cluster.ask(shard, outcomes_part, [join_key(c["user"], c["id"]) for c in items])
        if len(part) < len(items):
            return None
        found += part
    return found


def describe_command(row: dict[str, Any]) -> dict[str, Any]:
    """`banned_from` is the verdict after it, and `final_days` those that it came too late to change."""
    names = ("id", "time_ms", "action", "reason", "day", "number", "ignored", "banned_from", "final_days")
    return {name: row.get(name) for name in names}
