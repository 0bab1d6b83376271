"""Operators' commands: each goes through Kafka to its user's shard, and is answered with its effect."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Annotated, Any
from uuid import uuid4

from pydantic import Field, StrictInt

from adflow.engine.queries.parameters import Answer
from adflow.errors import UnavailableError
from adflow.jobs.clicks import channels, wording
from adflow.jobs.clicks.channels import Command
from adflow.jobs.clicks.queries.commands import outcomes, prepare_commands, progress
from adflow.web.cluster import WorkerCluster

_MAX_USERS = 10_000
_WAIT_S = 30
# An answer waits this long for the clicks to be taken back or restored, and then gives the figures so far.
_SETTLE_S = 5
_POLL_S = 0.1


async def command_one(
    cluster: WorkerCluster,
    *,
    user: str,
    action: str,
    reason: str,
    day: str | None = None,
    id_: str | None = None,
) -> Answer:
    answer = await command_many(cluster, users=[user], action=action, reason=reason, day=day, id_=id_)
    [command] = answer["commands"]
    return {"command": command, "summary": wording.describe_one(command)}


async def command_many(
    cluster: WorkerCluster,
    *,
    users: Annotated[list[str | StrictInt], Field(max_length=_MAX_USERS)],
    action: str = "ban",
    reason: str,
    day: str | None = None,
    id_: str | None = None,
    unless_banned: bool = False,
    move_earlier: bool = False,
) -> Answer:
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
    )
    state = "Kafka has not confirmed the command, which may still take effect"
    try:
        async with asyncio.timeout(_WAIT_S):
            for shard, items in commands.items():
                await cluster.worker.send(channels.COMMANDS, shard, items)
            state = "The command is queued and will take effect, but no worker has reached it yet"
            done = await _wait_for_outcomes(cluster, commands)
            return {"commands": done, "summary": wording.describe_many(done, action)}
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
