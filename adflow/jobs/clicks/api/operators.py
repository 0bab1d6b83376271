"""The routes by which an operator bans, unbans or allows users.

A command goes through Kafka to its user's shard. It is applied once that shard has stored it, and settled
once the user's clicks have been taken back or restored. The answer gives its effect.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date
from time import monotonic
from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from adflow.engine.days.dates import day_of
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Day, about, read_id
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of
from adflow.errors import UserError
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.api.bans import User
from adflow.jobs.clicks.api.shared import ROUTES, local_query
from adflow.jobs.clicks.bills import as_money
from adflow.jobs.clicks.blacklist import final_days_of
from adflow.jobs.clicks.channels import Command
from adflow.jobs.clicks.tables import COMMANDS, RETRACTIONS, UNSETTLED_COMMANDS
from adflow.jobs.clicks.verdict import Action
from adflow.jobs.clicks.wording import describe_many, describe_one
from adflow.web.changes import CommandId, LiveCluster, Reason, submit
from adflow.web.route import ConcurrencyLimit, Shape

_MAX_USERS = 10_000
# An answer waits this long for the clicks to be taken back or restored, and then gives the figures so far.
_SETTLE_S = 5

# The commands of one answer name at most this many final days between them.
_MAX_FINAL_DAYS = 1_000_000
# A command holds its slot until a worker has applied it, so commands must not take the slots of look-ups.
_COMMANDS = ConcurrencyLimit("commands", running=64, waiting=256, scans=False)


_Action = Annotated[Action, about("What to do.")]
_BanDay = Annotated[
    Day | None,
    BeforeValidator(lambda day: None if day == "" else day),
    about("The first day of a ban. By default today, or the earlier day of a manual ban."),
]
_UserOrNumber = Annotated[str | StrictInt, AfterValidator(lambda user: read_id(str(user)))]


class PastCommand(Shape):
    id: str
    time_ms: int
    action: Action
    reason: str
    actor: str | None
    day: date | None
    number: int
    ignored: bool
    skipped: Literal["allowed", "shared"] | None
    """Why a list of users left this one alone: they are allowed, or the id stands for many people."""
    source: Literal["operator", "mysql"]
    banned_before: date | None
    banned_from: date | None
    ended_allow: bool | None
    taken_back: int | None
    restored: int | None
    taken_back_amount: str | None
    restored_amount: str | None
    seen: bool | None
    settled: bool
    final_days: list[date]
    more_final_days: int


class Outcome(PastCommand):
    user: str


class OneCommand(Shape):
    command: Outcome
    summary: list[str]


class ManyCommands(Shape):
    commands: list[Outcome]
    summary: list[str]


@ROUTES.post("/api/blacklist/{user}/{action}", "Ban, unban or allow a user", OneCommand, limit=_COMMANDS)
async def command_one(
    cluster: LiveCluster,
    *,
    user: User,
    action: _Action,
    reason: Reason,
    day: _BanDay = None,
    id_: CommandId = None,
) -> Answer:
    commands = prepare_commands(cluster, id_=id_, users=[user], action=action, reason=reason, day=day)
    [command] = await _send(cluster, commands)
    return {"command": command, "summary": describe_one(command)}


@ROUTES.post("/api/blacklist", "Give one command for many users", ManyCommands, limit=_COMMANDS)
async def command_many(
    cluster: LiveCluster,
    *,
    users: Annotated[list[_UserOrNumber], Field(max_length=_MAX_USERS, description="The users' ids.")],
    action: _Action = "ban",
    reason: Reason,
    day: _BanDay = None,
    id_: CommandId = None,
    unless_banned: Annotated[bool, about("Leave alone the users who are already banned.")] = False,
    move_earlier: Annotated[bool, about("Leave alone only those banned from `day` or before it.")] = False,
) -> Answer:
    """A ban or an unban skips the users who are allowed, and the `summary` names them."""
    commands = prepare_commands(
        cluster,
        id_=id_,
        users=list(map(str, users)),
        action=action,
        reason=reason,
        day=day,
        unless_banned=unless_banned,
        move_earlier=move_earlier,
        bulk=True,
    )
    done = await _send(cluster, commands) if users else []
    return {"commands": done, "summary": describe_many(done, action)}


async def _send(cluster: LiveCluster, commands: dict[int, list[Command]]) -> list[dict[str, Any]]:
    deadline, id_ = monotonic() + _SETTLE_S, next(iter(commands.values()))[0]["id"]

    async def effect() -> list[dict[str, Any]] | None:
        applied, settled = await progress(cluster, commands)
        return await outcomes(cluster, commands) if settled or (applied and monotonic() >= deadline) else None

    messages = [(channels.COMMANDS, shard, items) for shard, items in commands.items()]
    return await submit(cluster, messages, effect, f'a repeat with "id": "{id_}" is harmless')


def prepare_commands(
    cluster: Cluster,
    *,
    id_: str | None,
    users: Sequence[str],
    action: Action,
    reason: str,
    day: str | None = None,
    unless_banned: bool = False,
    move_earlier: bool = False,
    bulk: bool = False,
) -> dict[int, list[Command]]:
    """The commands of a request, by shard. Sending them twice has no further effect."""
    id_, now_ms, settings = id_ or uuid4().hex, cluster.now_ms(), cluster.settings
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


@local_query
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


@local_query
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
    """A row of `commands` as the API gives it. A figure that its release did not count is None."""
    names = ("id", "time_ms", "action", "reason", "day", "number", "ignored", "banned_before", "banned_from")
    final_days, settled = final_days_of(row), row["id"] not in unsettled_ids
    # A command that is ignored does not look for the user's clicks.
    has_looked = settled and not row["ignored"]
    amounts = {name: row.get(name) for name in ("taken_back_amount", "restored_amount")}
    return {
        **{name: micros and as_money(int(micros)) for name, micros in amounts.items()},
        **{name: row.get(name) for name in (*names, "actor", "ended_allow", "taken_back", "restored")},
        "skipped": row.get("skipped"),
        "source": row.get("source", "operator"),
        "seen": row.get("seen") if has_looked or row.get("seen") else None,
        "settled": settled,
        "final_days": final_days[-most_days:],
        "more_final_days": max(0, len(final_days) - most_days),
    }
