"""Operators' commands: each goes through Kafka to its user's shard, and is answered with its effect."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Annotated, Any
from uuid import uuid4

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from adflow.engine.queries.parameters import Answer, Day, Id, about, read_id
from adflow.errors import UnavailableError
from adflow.jobs.clicks import channels, wording
from adflow.jobs.clicks.channels import Command
from adflow.jobs.clicks.queries.commands import outcomes, prepare_commands, progress
from adflow.jobs.clicks.queries.why import User
from adflow.jobs.clicks.verdict import Action
from adflow.web.cluster import WorkerCluster

_MAX_USERS = 10_000
_WAIT_S = 30
# An answer waits this long for the clicks to be taken back or restored, and then gives the figures so far.
_SETTLE_S = 5
_POLL_S = 0.1
_MAX_REASON_CHARACTERS = 1000


def _read_reason(text: str) -> str:
    if not 0 < len(reason := text.strip()) <= _MAX_REASON_CHARACTERS:
        raise ValueError(f"say why, in at most {_MAX_REASON_CHARACTERS:,} characters")
    return reason


_Action = Annotated[Action, about("What to do.")]
Reason = Annotated[str, AfterValidator(_read_reason), about("Why. It is kept in the history.")]
_BanDay = Annotated[
    Day | None,
    BeforeValidator(lambda day: None if day == "" else day),
    about("The first day of a ban. By default today, or the earlier day of a manual ban."),
]
CommandId = Annotated[
    Id | None,
    BeforeValidator(lambda id_: None if id_ == "" else id_),
    about("A repeat with the same id changes nothing, and gives the figures as they are by then."),
]
_UserOrNumber = Annotated[str | StrictInt, AfterValidator(lambda user: read_id(str(user)))]


async def command_one(
    cluster: WorkerCluster,
    *,
    user: User,
    action: _Action,
    reason: Reason,
    day: _BanDay = None,
    id_: CommandId = None,
) -> Answer:
    id_ = id_ or uuid4().hex
    commands = prepare_commands(cluster, id_=id_, users=[user], action=action, reason=reason, day=day)
    [command] = await _send(cluster, id_, commands)
    return {"command": command, "summary": wording.describe_one(command)}


async def command_many(
    cluster: WorkerCluster,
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
    id_ = id_ or uuid4().hex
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
    done = await _send(cluster, id_, commands)
    return {"commands": done, "summary": wording.describe_many(done, action)}


async def _send(cluster: WorkerCluster, id_: str, commands: dict[int, list[Command]]) -> list[dict[str, Any]]:
    state = "Kafka has not confirmed the command, which may still take effect"
    try:
        async with asyncio.timeout(_WAIT_S):
            for shard, items in commands.items():
                await cluster.worker.send(channels.COMMANDS, shard, items)
            state = "The command is queued and will take effect, but no worker has reached it yet"
            return await _wait_for_outcomes(cluster, commands)
    except TimeoutError:
        raise UnavailableError(f'{state}; a repeat with "id": "{id_}" is harmless') from None


async def _wait_for_outcomes(
    cluster: WorkerCluster, commands: dict[int, list[Command]]
) -> list[dict[str, Any]]:
    deadline = monotonic() + _SETTLE_S
    while True:
        # A command survives a rebalance, so the wait goes on through one.
        with suppress(UnavailableError):
            applied, settled = await progress(cluster, commands)
            if settled or (applied and monotonic() >= deadline):
                return await outcomes(cluster, commands)
        await asyncio.sleep(_POLL_S)
