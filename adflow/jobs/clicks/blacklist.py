"""Keeps each user's ban state in step with their offences and with the operators' commands."""

from collections.abc import Iterator
from dataclasses import asdict

from adflow.engine.batch import Batch
from adflow.engine.days.dates import day_of
from adflow.engine.days.day_state import day_states
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.channels import Command
from adflow.jobs.clicks.tables import COMMANDS, OFFENCES, RETRACTIONS, USERS
from adflow.jobs.clicks.verdict import BanState, is_valid


def bans(batch: Batch) -> dict[str, str | None]:
    """The ban day of each of this shard's users who has a ban state."""
    return batch.remember(
        "bans", lambda: {user: row["banned_from"] for user, row in batch.rows(USERS).scan()}
    )


def awaiting_retraction(batch: Batch) -> dict[str, str]:
    """The `retractions` table. Kept in memory, as a scan for each batch would wade through deletions."""
    return batch.remember("retractions", lambda: dict(batch.rows(RETRACTIONS).scan()))


def ban_state_of(view: View, user: str) -> BanState:
    return BanState(**view.rows(USERS).get(user, {}))


def offence_days(view: View, user: str) -> Iterator[str]:
    return (split_key(key)[1] for key, _ in view.rows(OFFENCES).scan(user))


def set_offence(batch: Batch, day: str, user: str, ad: str, offended: bool) -> None:
    key = join_key(user, day, ad)
    if offended:
        batch.rows(OFFENCES).put(key, {"threshold": batch.settings.ban_threshold, "time_ms": batch.now_ms})
    else:
        batch.rows(OFFENCES).delete(key)
    _judge(batch, user, ban_state_of(batch, user))


def offend_without_retraction(batch: Batch, day: str, user: str, ad: str) -> None:
    """For a report's rules, which count the invalid clicks themselves: the ledger must not wait for more."""
    set_offence(batch, day, user, ad, offended=True)
    batch.rows(RETRACTIONS).delete(user)


def apply_command(batch: Batch, command: Command) -> None:
    user = command["user"]
    key = join_key(user, command["id"])
    if batch.rows(COMMANDS).get(key):
        return
    ban_state = ban_state_of(batch, user)
    before = ban_state.banned_from
    ignored = bool(command.get("unless_banned") and (before or ban_state.changed_ms > command["time_ms"]))
    if not ignored:
        ban_state.apply_command(
            command["action"], day_of(command["time_ms"], batch.settings.zone), command.get("day")
        )
        _judge(batch, user, ban_state)
    after = ban_state.banned_from
    final_days = sorted(
        day
        for day, mark in day_states(batch).items()
        if mark == "closed" and is_valid(day, before) != is_valid(day, after)
    )
    effect = {
        "number": ban_state.commands,
        "ignored": ignored,
        "banned_from": after,
        "final_days": final_days,
    }
    batch.rows(COMMANDS).put(key, {**command, **effect})


def _judge(batch: Batch, user: str, ban_state: BanState) -> None:
    """Store the user's verdict, and have their clicks follow it if it changed."""
    banned_from = ban_state.ban_day(offence_days(batch, user))
    if banned_from != ban_state.banned_from:
        ban_state.banned_from, ban_state.changed_ms = banned_from, batch.now_ms
        awaiting_retraction(batch)[user] = ""
        batch.rows(RETRACTIONS).put(user, "")
    bans(batch)[user] = banned_from
    batch.rows(USERS).put(user, asdict(ban_state))
