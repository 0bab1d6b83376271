"""Ban, unban and allow. A command goes through Kafka to its user's shard, and is answered with its effect."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Annotated, Any
from uuid import uuid4

import click
from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from adflow.cli.client import Client, connect, segment
from adflow.cli.listing import json_flag
from adflow.cli.render import Row, warn
from adflow.engine.days.dates import day_of
from adflow.engine.queries.cluster import Cluster
from adflow.engine.queries.parameters import Answer, Day, Id, about, read_id
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of
from adflow.errors import UnavailableError, UserError
from adflow.formats.files import read_ban_list
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.api.bans import User, blacklist_command, since
from adflow.jobs.clicks.api.shared import LiveCluster, local_query, print_summary, wait_for
from adflow.jobs.clicks.bills import as_money
from adflow.jobs.clicks.blacklist import final_days_of
from adflow.jobs.clicks.channels import Command
from adflow.jobs.clicks.click import to_micros
from adflow.jobs.clicks.tables import COMMANDS, RETRACTIONS, UNSETTLED_COMMANDS
from adflow.jobs.clicks.verdict import Action

_MAX_USERS = 10_000
_WAIT_S = 30
# An answer waits this long for the clicks to be taken back or restored, and then gives the figures so far.
_SETTLE_S = 5
_MAX_REASON_CHARACTERS = 1000

# The commands of one answer name at most this many final days between them.
_MAX_FINAL_DAYS = 1_000_000

# This many users fit in one request, even with the longest ids.
_IMPORT_USERS = 900

_reason = click.option("--reason", metavar="TEXT", required=True, help="Why. Kept in the user's history.")
_day = click.option("--day", metavar="DAY", help="The first day whose clicks are invalid.  [default: today]")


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
    cluster: LiveCluster,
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
    return {"command": command, "summary": describe_one(command)}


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
    return {"commands": done, "summary": describe_many(done, action)}


async def _send(cluster: LiveCluster, id_: str, commands: dict[int, list[Command]]) -> list[dict[str, Any]]:
    state = "Kafka has not confirmed the command, which may still take effect"
    try:
        async with asyncio.timeout(_WAIT_S):
            for shard, items in commands.items():
                await cluster.worker.send(channels.COMMANDS, shard, items)
            state = "The command is queued and will take effect, but no worker has reached it yet"
            deadline = monotonic() + _SETTLE_S
            return await wait_for(lambda: _outcomes_if_ready(cluster, commands, deadline))
    except TimeoutError:
        raise UnavailableError(f'{state}; a repeat with "id": "{id_}" is harmless') from None


async def _outcomes_if_ready(
    cluster: Cluster, commands: dict[int, list[Command]], deadline: float
) -> list[dict[str, Any]] | None:
    applied, settled = await progress(cluster, commands)
    if settled or (applied and monotonic() >= deadline):
        return await outcomes(cluster, commands)
    return None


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


def describe_one(command: Mapping[str, Any]) -> list[str]:
    """What a command for one user did."""
    user, before, after = command["user"], command["banned_before"], command["banned_from"]
    if after:
        lines = [f"{user} is banned {since(after)}."]
    else:
        lines = [f"{user} is {'allowed' if command['action'] == 'allow' else 'not banned'}."]
    if command["action"] == "ban" and before and after and before < after:
        lines.append(f"This replaces the ban {since(before)}, so the clicks before {after} are valid again.")
    if command["ended_allow"]:
        lines.append("This ends the allow.")
    lines += _describe_clicks([command])
    if command["seen"] is False:
        lines.append("This id was never seen on the open days; check its spelling.")
    return lines


def describe_many(commands: Sequence[Mapping[str, Any]], action: str) -> list[str]:
    """What one action did for many users."""
    applied = sum(not command["ignored"] for command in commands)
    banned = sum(command["ignored"] and not command["skipped"] for command in commands)
    verb = {"ban": "Banned", "unban": "Unbanned", "allow": "Allowed"}[action]
    already = f" Already banned: {banned:,}." if banned else ""
    lines = [f"{verb}: {applied:,}.{already}"]
    for why, said in (("allowed", "they are allowed"), ("shared", "they stand for many people")):
        if skipped := [command["user"] for command in commands if command["skipped"] == why]:
            lines.append(f"Skipped, as {said}: {', '.join(skipped)}.")
    moves = [
        (c["banned_before"], c["banned_from"]) for c in commands if action == "ban" and c["banned_before"]
    ]
    if earlier := sum(after < before for before, after in moves):
        lines.append(f"Bans moved to an earlier day: {earlier:,}.")
    if later := sum(after > before for before, after in moves):
        lines.append(f"Bans moved to a later day, so that earlier clicks are valid again: {later:,}.")
    lines += _describe_clicks(commands)
    if unseen := [command["user"] for command in commands if command["seen"] is False]:
        lines.append(f"Ids never seen on the open days: {len(unseen):,}, such as {', '.join(unseen[:3])}.")
    return lines


def _describe_moved(commands: Sequence[Mapping[str, Any]], name: str) -> str:
    clicks = sum(command[name] for command in commands)
    micros = sum(to_micros(command[f"{name}_amount"]) for command in commands)
    return f"Clicks {name.replace('_', ' ')}: {clicks:,}{f', for {as_money(micros)}' if micros else ''}."


def _describe_clicks(commands: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = []
    if all(command["taken_back_amount"] for command in commands):
        lines.append(f"{_describe_moved(commands, 'taken_back')} {_describe_moved(commands, 'restored')}")
    if not all(command["settled"] for command in commands):
        lines.append(
            "The work is still under way, so these figures may grow; the user's history has the last."
        )
    if days := sorted(set().union(*(command["final_days"] for command in commands))):
        cut = " and earlier ones" if any(command["more_final_days"] for command in commands) else ""
        lines.append(f"These days are final, and did not change: {', '.join(days)}{cut}.")
    return lines


@blacklist_command.command()
@connect
@click.argument("user")
@_reason
@_day
@json_flag
def ban(client: Client, user: str, as_json: bool, **body: str | None) -> None:
    """Ban a user, and take back their clicks on the open days.

    A user who is banned from an earlier day keeps that day, unless --day gives another.
    """
    _command(client, "ban", user, body, as_json)


@blacklist_command.command()
@connect
@click.argument("user")
@_reason
@json_flag
def unban(client: Client, user: str, as_json: bool, **body: str | None) -> None:
    """Lift a ban, and forgive every offence up to and including today. The marks of rules stay."""
    _command(client, "unban", user, body, as_json)


@blacklist_command.command()
@connect
@click.argument("user")
@_reason
@json_flag
def allow(client: Client, user: str, as_json: bool, **body: str | None) -> None:
    """Exempt a user until the next ban or unban."""
    _command(client, "allow", user, body, as_json)


@blacklist_command.command("import")
@connect
@click.argument("file")
@_reason
@_day
@click.option("--action", type=click.Choice(["ban", "unban", "allow"]), default="ban", show_default=True)
@click.option("--move-earlier", is_flag=True, help="Also ban those who are banned only from a later day.")
@click.option("--column", metavar="NAME", help="The column of users: its header, or its number from 1.")
@click.option("--encoding", default="utf-8", show_default=True, help="The file's encoding, such as gbk.")
@json_flag
def import_(client: Client, file: str, column: str | None, encoding: str, as_json: bool, **body: Any) -> None:
    """Ban every user in FILE (- for standard input).

    FILE has one user a line, or a column headed `user`. An export of `blacklist list --csv` brings each
    user's day, unless --day is given. A user who is already banned keeps their ban day, so importing a list
    again changes nothing. Allowed users are skipped and named.
    """
    users = read_ban_list(file, encoding=encoding, column=column)
    if not users:
        raise UserError(f"{file} lists no user")
    is_ban = body["action"] == "ban"
    by_day = defaultdict(list)
    for user, day in users.items():
        by_day[body["day"] or (day if is_ban else None)].append(user)
    requests = [
        _given(
            body
            | {
                "id": uuid4().hex,
                "unless_banned": is_ban,
                "day": day,
                "users": group[at : at + _IMPORT_USERS],
            }
        )
        for day, group in by_day.items()
        for at in range(0, len(group), _IMPORT_USERS)
    ]
    done: list[Row] = []
    try:
        for request in requests:
            done += _post_until_settled(client, "/api/blacklist", request)["commands"]
            if len(users) > _IMPORT_USERS:
                warn(f"{len(done):,} of {len(users):,} users")
    except UserError as error:
        if not done:
            raise
        raise UserError(f"stopped after {len(done):,} users, so run it again: {error}") from None
    summary = describe_many(done, body["action"])
    if later := sum(row["ignored"] and (row["banned_from"] or "") > row["day"] for row in done if row["day"]):
        summary.append(f"Banned from a later day than asked for: {later:,}. --move-earlier moves those bans.")
    print_summary({"commands": done, "summary": summary}, as_json)


def _command(client: Client, action: str, user: str, body: Row, as_json: bool) -> None:
    request = _given(body) | {"id": uuid4().hex}
    print_summary(_post_until_settled(client, f"{user_path(user)}/{action}", request), as_json)


def _post_until_settled(client: Client, path: str, request: Row) -> Answer:
    """A request with the same id changes nothing more, and gives the figures as they are by then."""
    while True:
        answer = client.post(path, request)
        commands = answer["commands"] if "commands" in answer else [answer["command"]]
        if all(command["settled"] for command in commands):
            return answer
        moved = sum(command["taken_back"] + command["restored"] for command in commands)
        warn(f"Applied; waiting for the clicks to follow ({moved:,} so far). Ctrl-C only ends the wait.")


def user_path(user: str) -> str:
    try:
        return f"/api/blacklist/{segment(read_id(user))}"
    except ValueError as error:
        raise UserError(f"user: {error}") from None


def _given(body: Row) -> dict[str, Any]:
    return {name: value for name, value in body.items() if value is not None}
