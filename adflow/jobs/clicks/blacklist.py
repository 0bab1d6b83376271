"""Keeps each user's ban state up to date with their offences and with the operators' commands."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date
from functools import cache, lru_cache
from heapq import merge
from typing import Any

from adflow.engine.access.audit import add_to_index
from adflow.engine.batch import Batch
from adflow.engine.days.dates import day_of, start_of
from adflow.engine.days.day_state import day_states
from adflow.engine.state.shard import Shard, View
from adflow.engine.state.table import Table, join_key, split_key
from adflow.jobs.clicks import tables
from adflow.jobs.clicks.channels import Command
from adflow.jobs.clicks.click import hashes_of
from adflow.jobs.clicks.rules.versions import ActiveRule
from adflow.jobs.clicks.verdict import CLEAR, BanState, is_shared, standing_on
from adflow.lazy import np, pl

log = logging.getLogger(__name__)

# A command's row lists up to this many final days. It stores more as a bitmap, so that the row stays small.
_LISTED_DAYS = 10
_SIEVE_CELLS = 1 << 20


class Bans(dict[str, str | None]):
    """In memory, the ban day of each of a shard's users who has a ban state. None is no ban."""

    def __init__(self, shard: Shard) -> None:
        self._allowed: set[str] = set()
        # By a user's hash, whether they may be here. It spares nearly every click a look-up.
        self._sieve, self._unhashed = np.zeros(_SIEVE_CELLS, bool), list[str]()
        for user, row in shard.rows(tables.USERS).scan():
            self.note(user, row["banned_from"], row.get("allowed", False))

    def note(self, user: str, banned_from: str | None, is_allowed: bool) -> None:
        self[user] = banned_from
        self._unhashed.append(user)
        if is_allowed:
            self._allowed.add(user)
        else:
            self._allowed.discard(user)

    def standing_of(self, user: str, day: str) -> int:
        return standing_on(day, self.get(user), user in self._allowed)

    def standings_of(self, users: pl.Series, day: str) -> np.ndarray:
        standings = np.full(len(users), CLEAR)
        if (found := self.may_hold(users)).any():
            names = users.filter(pl.Series(found)).to_list()
            by_user = {user: self.standing_of(user, day) for user in set(names)}
            standings[found] = [by_user[user] for user in names]
        return standings

    def may_hold(self, users: pl.Series) -> np.ndarray:
        """True for every user who is here, and for few others."""
        if self._unhashed:
            self._sieve[hashes_of(pl.Series(self._unhashed, dtype=pl.String)) % _SIEVE_CELLS] = True
            self._unhashed = []
        passes: np.ndarray = self._sieve[hashes_of(users) % _SIEVE_CELLS]
        return passes


def bans(view: View) -> Bans:
    return view.shard.remember("bans", lambda: Bans(view.shard))


def awaiting_retraction(batch: Batch) -> dict[str, str]:
    """The `retractions` table. It is kept in memory, as a scan would step over every deleted row."""
    return batch.remember("retractions", lambda: dict(batch.rows(tables.RETRACTIONS).scan()))


def in_retraction(batch: Batch) -> dict[str, str]:
    """The part of `retractions` that the running pass serves."""
    return batch.remember("in retraction", dict)


def ban_state_of(view: View, user: str) -> BanState:
    return BanState(**view.rows(tables.USERS).get(user, {}))


def offence_days(
    view: View, user: str, ban_state: BanState, without: Mapping[Table, Collection[str]] | None = None
) -> Iterator[str]:
    """The day of each offence that is not forgiven, oldest first. `without` has days to skip in a table."""
    # A final day may hold an offence of a shared id. It stays as history, and bans no one.
    if not is_shared(user):
        after = join_key(user, ban_state.forgiven_through) + "\n"

        def days_in(table: Table) -> Iterator[str]:
            days = (split_key(key)[1] for key, _ in view.rows(table).scan(user, after=after))
            return (day for day in days if day not in (without or {}).get(table, ()))

        yield from merge(days_in(tables.OFFENCES), days_in(tables.RULE_OFFENCES))


def add_offence(batch: Batch, day: str, user: str, ad: str) -> None:
    """Store that the user has passed the threshold on this ad, and ban them."""
    offence = {"threshold": batch.settings.ban_threshold, "time_ms": batch.now_ms}
    batch.rows(tables.OFFENCES).put(join_key(user, day, ad), offence)
    _follow_offence(batch, day, user)


def still_counts(batch: Batch, offence: dict[str, Any]) -> bool:
    """An open day's offence that is `stale`, or was found by another threshold, must be found again."""
    threshold = batch.settings.ban_threshold
    return not offence.get("stale") and bool(offence.get("threshold", threshold) == threshold)


def add_rule_offence(
    batch: Batch, day: str, user: str, active: ActiveRule, click_ms: int, cause: int
) -> None:
    """`click_ms` lies in the window that has passed the limit. A day keeps its earliest such window."""
    key, rule = join_key(user, day, active.key), active.rule
    window_ms = start_of(day, batch.settings.zone)
    if rule.per_ms:
        window_ms += (click_ms - window_ms) // rule.per_ms * rule.per_ms
    known = batch.rows(tables.RULE_OFFENCES).get(key)
    if known and still_counts(batch, known) and known["window_ms"] <= window_ms:
        return
    offence = {
        "rule": rule.name,
        **{name: getattr(rule, name) for name in ("by", "distinct", "over", "per_ms")},
        "window_ms": window_ms,
        "time_ms": known["time_ms"] if known else batch.now_ms,
    }
    batch.rows(tables.RULE_OFFENCES).put(key, offence)
    _follow_offence(batch, day, user, cause)


def _follow_offence(batch: Batch, day: str, user: str, cause: int = 0) -> None:
    # A new offence can only move the ban earlier, so the user's other offences need not be read.
    before = bans(batch).get(user)
    if before is None or day < before:
        ban_state = ban_state_of(batch, user)
        after = ban_state.ban_day([day, before] if before else [day])
        _store(batch, user, ban_state, after, cause)
        if after != before:
            _start_retraction(batch, user, day)


def judge_again(batch: Batch, user: str, cause: int | str = 0) -> None:
    """Work out the user's ban day from their stored offences, after some have ceased to count."""
    ban_state = ban_state_of(batch, user)
    after = ban_state.ban_day(offence_days(batch, user, ban_state))
    if after != (before := ban_state.banned_from):
        _store(batch, user, ban_state, after, cause)
        _start_retraction(batch, user, min(filter(None, (before, after))))


def apply_commands(batch: Batch, commands: Sequence[Command]) -> None:
    """Apply each command that is new, and store it with its effect. `retract` adds the clicks later."""
    closed_days = sorted(day for day, state in day_states(batch).items() if state == "closed")

    @cache
    def final_days(before: str | None, after: str | None) -> dict[str, Any]:
        first, end = sorted(
            bisect_left(closed_days, day) if day else len(closed_days) for day in (before, after)
        )
        return _pack_final_days(closed_days[first:end])

    for command in commands:
        key = join_key(command["user"], command["id"])
        if not batch.rows(tables.COMMANDS).get(key):
            effect = _apply_command(batch, command)
            effect |= final_days(effect["banned_before"], effect["banned_from"])
            batch.rows(tables.COMMANDS).put(key, {**command, **effect})
            index_command(batch.shard, key, command)


def index_command(shard: Shard, key: str, command: Command) -> None:
    user, id_ = split_key(key)
    add_to_index(shard, tables.COMMANDS.name, command["time_ms"], user, id_)


def final_days_of(command: dict[str, Any]) -> list[str]:
    """The final days that a stored command could not change, oldest first."""
    days: list[str] = command["final_days"]
    return _unpack_days(days[0], command["final_day_bits"]) if "final_day_bits" in command else days


@lru_cache(maxsize=1024)
def _unpack_days(first_day: str, hex_bits: str) -> list[str]:
    first, bits = date.fromisoformat(first_day).toordinal(), int(hex_bits, 16)
    return [date.fromordinal(first + at).isoformat() for at in range(bits.bit_length()) if bits >> at & 1]


def _pack_final_days(days: list[str]) -> dict[str, Any]:
    if len(days) <= _LISTED_DAYS:
        return {"final_days": days}
    numbers = [date.fromisoformat(day).toordinal() for day in days]
    # Bit N stands for the day N days after the one that is listed.
    return {"final_days": days[:1], "final_day_bits": f"{sum(1 << (n - numbers[0]) for n in numbers):x}"}


def _apply_command(batch: Batch, command: Command) -> dict[str, Any]:
    user, today = command["user"], day_of(command["time_ms"], batch.settings.zone)
    is_known = user in bans(batch)
    ban_state = ban_state_of(batch, user) if is_known else BanState()
    before, was_allowed = ban_state.banned_from, ban_state.allowed
    skipped = _why_skipped(command, ban_state)
    if skipped and command.get("source") == "mysql":
        log.warning("A row in black_list bans nobody, as its id is %s; `adflow audit` names it", skipped)
    ignored = bool(skipped) or _is_ignored(command, ban_state, today)
    if not ignored:
        ban_state.apply_command(command["action"], today, command.get("day"))
        after = ban_state.ban_day(offence_days(batch, user, ban_state) if is_known else ())
        _store(batch, user, ban_state, after)
        # Even if the ban day stays, the user's rows are read once, to tell whether the id was ever seen.
        unsettled = batch.rows(tables.UNSETTLED_COMMANDS).get(user, []) if is_known else []
        has_changed = (after, ban_state.allowed) != (before, was_allowed)
        if has_changed or not (unsettled and user in awaiting_retraction(batch)):
            _start_retraction(batch, user)
        batch.rows(tables.UNSETTLED_COMMANDS).put(user, [*unsettled, command["id"]])
    return {
        "number": ban_state.commands,
        "ignored": ignored,
        "skipped": skipped,
        "banned_before": before,
        "banned_from": ban_state.banned_from,
        "ended_allow": was_allowed and not ban_state.allowed,
        "began_allow": ban_state.allowed and not was_allowed,
        "taken_back": 0,
        "restored": 0,
        # In millionths, as text, since JSON's numbers cannot hold every sum.
        "taken_back_amount": "0",
        "restored_amount": "0",
        "seen": is_known
        and any(any(batch.rows(table).scan(user)) for table in (tables.OFFENCES, tables.RULE_OFFENCES)),
    }


def _why_skipped(command: Command, ban_state: BanState) -> str | None:
    if not command.get("bulk"):
        return None
    if ban_state.allowed and command["action"] != "allow":
        return "allowed"
    return "shared" if command["action"] == "ban" and is_shared(command["user"]) else None


def _is_ignored(command: Command, ban_state: BanState, today: str) -> bool:
    if not command.get("unless_banned"):
        return False
    if ban_state.banned_from is None:
        return ban_state.changed_ms > command["time_ms"]
    return not (command.get("move_earlier") and (command.get("day") or today) < ban_state.banned_from)


def _store(
    batch: Batch, user: str, ban_state: BanState, banned_from: str | None, cause: int | str = 0
) -> None:
    ban_state.cause = cause
    if banned_from != ban_state.banned_from:
        ban_state.banned_from, ban_state.changed_ms = banned_from, batch.now_ms
    bans(batch).note(user, banned_from, ban_state.allowed)
    batch.rows(tables.USERS).put(user, dict(vars(ban_state)))


def _start_retraction(batch: Batch, user: str, first_day: str = "") -> None:
    """The user's standing may have changed from this day on. They go to the back of the queue."""
    waiting = awaiting_retraction(batch)
    in_retraction(batch).pop(user, None)
    waiting[user] = min(first_day, waiting.pop(user, first_day))
    batch.rows(tables.RETRACTIONS).put(user, waiting[user])
