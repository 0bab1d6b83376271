"""The passes over the open days that a changed ban, a new threshold or new rules set off.

Each round does a bounded share of the work, so clicks keep flowing meanwhile.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import open_days
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, join_key, split_key
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.rules.versions import STANDINGS, in_force, version_in_force
from adflow.jobs.clicks.screen import Day, day_named, days_open, follow_rules, retraction_pace
from adflow.jobs.clicks.tables import (
    COMMANDS,
    JUDGED_BY,
    OFFENCES,
    RETRACTIONS,
    RULE_OFFENCES,
    UNSETTLED_COMMANDS,
    USERS,
)
from adflow.jobs.clicks.verdict import is_shared, is_valid
from adflow.lazy import pl

# A retraction reads the users of so many pages of clicks in one batch. On large days it reads more, to be
# done in so many batches, since days cannot close and rules cannot change while it waits behind slow rounds.
_READ_PAGES, _PASS_BATCHES = 25, 6
# Judging a user again takes about as long as reading this many rows.
_USER_ROWS = 8
_STEPS = ("clicks", OFFENCES.name, RULE_OFFENCES.name, None)


@dataclass
class _Position:
    """The next click that the running retraction reads. After a crash it starts again, which is harmless."""

    day: str = ""
    click: int = 0
    # All the clicks that it reads.
    rows: int = 0


def retract(batch: Batch) -> None:
    """Give each click its user's standing. One pass serves all the users who were waiting when it began."""
    waiting, running = blacklist.awaiting_retraction(batch), blacklist.in_retraction(batch)
    if not waiting:
        return
    position = batch.remember("retraction position", _Position)
    if not running:
        users = dict(islice(waiting.items(), batch.page_rows))
        position.day, position.click = min(users.values()), 0
        position.rows = sum(day.progress.clicks for day in days_open(batch) if day.name >= position.day)
        if not retraction_pace(batch).allows(batch, position.rows):
            return
        running |= users
    budget = max(_READ_PAGES * batch.page_rows, int(position.rows * batch.shard.page_share / _PASS_BATCHES))
    # For each user who has a click: the clicks taken back by day, negative if they were restored.
    taken_back: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for day in (day for day in days_open(batch) if day.name >= position.day):
        start = position.click if day.name == position.day else 0
        position.day, position.click = day.name, min(day.progress.clicks, start + budget)
        for clicks in day.clicks.of_users(running, ["user"], start, position.click):
            _set_standings(batch, day, clicks, taken_back)
        if (budget := budget - (position.click - start)) <= 0:
            _update_commands(batch, list(taken_back), taken_back)
            break
    else:
        _update_commands(batch, list(running), taken_back)
        for table in (RETRACTIONS, UNSETTLED_COMMANDS):
            batch.rows(table).update(dict.fromkeys(batch.rows(table).load(running)))
        while running:
            del waiting[running.popitem()[0]]
    if waiting:
        batch.wake_at(batch.now_ms)


def _set_standings(batch: Batch, day: Day, clicks: pl.DataFrame, taken_back: dict[str, Counter[str]]) -> None:
    users = clicks["user"].unique()
    ban_states = batch.rows(USERS).load(users.to_list())
    standings = [STANDINGS[blacklist.standing_of(batch, user, day.name)] for user in users]
    causes = [bool(ban_states.get(user, {}).get("cause")) for user in users]
    standing, is_caused = (
        clicks["user"].replace_strict(users, each).to_numpy() for each in (standings, causes)
    )
    moved = day.changes.set_standing(clicks["n"].to_numpy(), standing, is_caused)
    for user, count in clicks.with_columns(moved=moved).group_by("user").agg(pl.sum("moved")).iter_rows():
        taken_back[user][day.name] += count


def _update_commands(batch: Batch, users: list[str], taken_back: dict[str, Counter[str]]) -> None:
    """Add the clicks to the figures of the commands that moved them. An offence may have moved others."""
    for user, ids in batch.rows(UNSETTLED_COMMANDS).load(users).items():
        keys = [join_key(user, id_) for id_ in ids]
        commands = batch.rows(COMMANDS).load(keys)
        newest_first = [commands[key] for key in reversed(keys)]
        for day, clicks in taken_back.get(user, Counter()).items():
            command = next((command for command in newest_first if _changed(command, day)), None)
            if command and _changed(command, day) * clicks > 0:
                command["restored" if clicks < 0 else "taken_back"] += abs(clicks)
        if user in taken_back or any(command["seen"] for command in newest_first):
            for command in newest_first:
                command["seen"] = True
        batch.rows(COMMANDS).update(commands)


def _changed(command: dict[str, Any], day: str) -> int:
    """1 if the command can have taken clicks of the day back, -1 if it can have restored some, or else 0."""
    by_ban = is_valid(day, command["banned_before"]) - is_valid(day, command["banned_from"])
    return by_ban or int(command.get("ended_allow", 0) - command.get("began_allow", 0))


def is_retracted(batch: Batch, day: str) -> bool:
    return all(first_day > day for first_day in blacklist.awaiting_retraction(batch).values())


def is_judged(view: View) -> bool:
    """Whether this shard has shown the clicks that it had to the threshold and the rules in force."""
    state = view.rows(JUDGED_BY).get("screen")
    return bool(state and state["version"] == version_in_force(view) and state["step"] is None)


def start_judging(batch: Batch) -> None:
    """Put the open days under the threshold and the rules in force, if they were under others."""
    wanted = {"threshold": batch.settings.ban_threshold, "version": in_force(batch).version}
    if not wanted.items() <= batch.rows(JUDGED_BY).get("screen", {}).items():
        batch.rows(JUDGED_BY).put("screen", wanted | {"step": _STEPS[0], "after": ""})
        # `judge` drops what it holds for the rules that have gone.
        batch.shard.wake_ms["judge"] = 0
        for day in days_open(batch):
            follow_rules(batch, day)


def finish_judging(batch: Batch) -> None:
    """Old offences go only after the clicks are judged, so a user who breaks the new rules stays banned."""
    state = batch.rows(JUDGED_BY).get("screen")
    if state["step"] is None or not all(day.progress.has_caught_up for day in days_open(batch)):
        return
    for table in (OFFENCES, RULE_OFFENCES):
        if _STEPS.index(state["step"]) <= _STEPS.index(table.name):
            last = _drop_offences(batch, table, state["after"])
            state |= {"step": table.name if last else _STEPS[_STEPS.index(table.name) + 1], "after": last}
            if last:
                batch.wake_at(batch.now_ms)
                break
    batch.rows(JUDGED_BY).put("screen", state)


def _drop_offences(batch: Batch, table: Table, after: str) -> str:
    """Go through a page of offences. Gives the key of the last, or "" if that was all."""
    days, keys = set(open_days(batch)), {active.key for active in in_force(batch).rules}
    size = max(1, batch.page_rows // _USER_ROWS)
    page, users = list(islice(batch.rows(table).scan(after=after), size)), set()
    for key, offence in page:
        user, day, rule = split_key(key)
        is_gone = not blacklist.still_counts(batch, offence) or (table is RULE_OFFENCES and rule not in keys)
        if day in days and is_gone:
            batch.rows(table).delete(key)
            users.add(user)
        elif is_shared(user):
            users.add(user)
    for user in sorted(users):
        blacklist.judge_again(batch, user, in_force(batch).version if table is RULE_OFFENCES else 0)
    return page[-1][0] if len(page) == size else ""


def has_screened(batch: Batch, day: str) -> bool:
    """Whether nothing that waits in `screen` could change the day."""
    return is_judged(batch) and is_retracted(batch, day) and not day_named(batch, day).progress.waiting
