"""An operator's commands: checking them before they are sent, and reading what they did."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from adflow.engine.days.dates import day_of
from adflow.engine.queries.cluster import Cluster
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of
from adflow.errors import UserError
from adflow.jobs.clicks.blacklist import final_days_of
from adflow.jobs.clicks.channels import Command
from adflow.jobs.clicks.tables import COMMANDS, RETRACTIONS, UNSETTLED_COMMANDS
from adflow.jobs.clicks.verdict import Action

# The commands of one answer name at most this many final days between them.
_MAX_FINAL_DAYS = 1_000_000


def prepare_commands(
    cluster: Cluster,
    *,
    id_: str,
    users: Sequence[str],
    action: Action,
    reason: str,
    day: str | None = None,
    unless_banned: bool = False,
    move_earlier: bool = False,
    bulk: bool = False,
) -> dict[int, list[Command]]:
    """The commands of a request, by shard. Sending them twice has no further effect."""
    now_ms, settings = cluster.now_ms(), cluster.settings
    if action != "ban" and (day or move_earlier):
        name = "day" if day else "move_earlier"
        raise UserError(f"{name}: only a ban takes a day; {action} applies to all open days")
    if day and day > (today := day_of(now_ms, settings.zone)):
        raise UserError(f"day: {day} is after today, {today}")
    commands = defaultdict(list)
    for user in dict.fromkeys(users):
        command = Command(
            id=id_,
            user=user,
            action=action,
            reason=reason,
            time_ms=now_ms,
            day=day,
            unless_banned=unless_banned or move_earlier,
            move_earlier=move_earlier,
            bulk=bulk,
            actor=cluster.actor,
        )
        commands[shard_of(user, settings.partitions)].append(command)
    return dict(commands)


def command_progress_part(view: View, id_: str, users: list[str]) -> tuple[bool, bool]:
    """Whether the command has been applied to all of the users, and whether their clicks have followed."""
    applied = len(view.rows(COMMANDS).load([join_key(user, id_) for user in users])) == len(users)
    return applied, applied and not view.rows(RETRACTIONS).load(users)


async def progress(cluster: Cluster, commands: dict[int, list[Command]]) -> tuple[bool, bool]:
    """Whether every command has been applied, and whether every one has settled."""
    parts = [
        await cluster.ask(shard, command_progress_part, items[0]["id"], [item["user"] for item in items])
        for shard, items in commands.items()
    ]
    return all(applied for applied, _ in parts), all(settled for _, settled in parts)


def command_results_part(view: View, id_: str, users: list[str], most_days: int) -> list[dict[str, Any]]:
    # These are read first, so that a command is never called settled beside figures from before that.
    waiting, unsettled = view.rows(RETRACTIONS).load(users), view.rows(UNSETTLED_COMMANDS).load(users)
    rows = view.rows(COMMANDS).load([join_key(user, id_) for user in users])
    return [
        {
            "user": user,
            **describe_command(rows[join_key(user, id_)], unsettled.get(user, []), most_days),
            "settled": user not in waiting,
        }
        for user in users
    ]


async def outcomes(cluster: Cluster, commands: dict[int, list[Command]]) -> list[dict[str, Any]]:
    """What each command did. All must have been applied: see `progress`."""
    most_days = _MAX_FINAL_DAYS // max(1, sum(map(len, commands.values())))
    found = []
    for shard, items in commands.items():
        users = [item["user"] for item in items]
        found += await cluster.ask(shard, command_results_part, items[0]["id"], users, most_days)
    return found


def describe_command(row: dict[str, Any], unsettled_ids: list[str], most_days: int) -> dict[str, Any]:
    """A row of `commands` as the API gives it. What an earlier release did not store is None."""
    names = ("id", "time_ms", "action", "reason", "day", "number", "ignored", "banned_before", "banned_from")
    final_days, settled = final_days_of(row), row["id"] not in unsettled_ids
    # A command that is ignored does not look for the user's clicks.
    has_looked = settled and not row["ignored"]
    return {
        **{name: row.get(name) for name in (*names, "actor", "ended_allow", "taken_back", "restored")},
        "skipped": row.get("skipped"),
        "source": row.get("source", "operator"),
        "seen": row.get("seen") if has_looked or row.get("seen") else None,
        "settled": settled,
        "final_days": final_days[-most_days:],
        "more_final_days": max(0, len(final_days) - most_days),
    }
