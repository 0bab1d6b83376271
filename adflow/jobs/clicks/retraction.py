"""Takes clicks back or restores them when a ban changes, and changes the bans when the threshold does.

Each round does a bounded share of the work and stores how far it got, so clicks keep flowing meanwhile.
"""

from collections import Counter, defaultdict
from itertools import islice
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import open_days
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.changes import Changes
from adflow.jobs.clicks.rules.versions import Versions
from adflow.jobs.clicks.tables import (
    COMMANDS,
    JUDGED_BY,
    OFFENCES,
    RETRACTIONS,
    UNSETTLED_COMMANDS,
    USER_ADS,
    USERS,
    WATCHED,
)
from adflow.jobs.clicks.user_ads import CLICKS, ENTRIES, STANDING, UserRows, clicks_of, verdicts_of
from adflow.jobs.clicks.verdict import is_offence, is_shared, is_valid, watched_from

# Storing one user's progress and updating their commands takes about as long as reading this many rows.
_USER_ROWS = 8


def retract(changes: Changes) -> None:
    """Correct each row of `user_ads` that is counted by another standing than its user has."""
    batch = changes.batch
    waiting = blacklist.awaiting_retraction(batch)
    if not waiting:
        return
    days, versions = open_days(batch), Versions(batch)
    # Users who have got equally far go on together, so that each day is read once for all of them.
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for user, after in islice(waiting.items(), batch.page_rows):
        groups[after].append(user)
    corrected, budget = {}, batch.page_rows
    for after, group in groups.items():
        users = group[: max(1, batch.page_rows // _USER_ROWS)]
        rows = UserRows(batch, days, dict.fromkeys(users, ""), after, budget)
        ban_states = batch.rows(USERS).load(users)
        # For each user who has a row: the clicks taken back by day, negative if they were restored.
        taken_back: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for key, row in rows:
            day, user, *_ = split_key(key)
            by_day = taken_back[user]
            if row[STANDING] != (standing := blacklist.standing_of(batch, user, day)):
                verdicts = verdicts_of(versions, row), verdicts_of(versions, row, standing)
                for click, old, new in zip(clicks_of(key, row), *verdicts, strict=True):
                    changes.move(day, click, old, new, ban_states.get(user, {}).get("cause", 0))
                    by_day[day] += old.is_valid - new.is_valid
                row[STANDING] = standing
                corrected[key] = row
        _update_commands(batch, users if rows.after is None else list(taken_back), taken_back)
        _store_progress(batch, users, rows.after)
        if (budget := rows.budget - _USER_ROWS * len(users)) <= 0:
            break
    # These are written last, because a scan that follows many writes has to sort them.
    batch.rows(USER_ADS).update(corrected)
    if waiting:
        batch.wake_at(batch.now_ms)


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


def _store_progress(batch: Batch, users: list[str], after: str | None) -> None:
    """`after` is None if the users are done. Otherwise they go to the back, so that no ban waits long."""
    waiting = blacklist.awaiting_retraction(batch)
    for user in users:
        del waiting[user]
    if after is None:
        for table in (RETRACTIONS, UNSETTLED_COMMANDS):
            for user in batch.rows(table).load(users):
                batch.rows(table).delete(user)
    else:
        waiting.update(dict.fromkeys(users, after))
        batch.rows(RETRACTIONS).update(dict.fromkeys(users, after))


def follow_threshold(batch: Batch) -> None:
    """Judge the open days again if they were judged by another threshold, or by an earlier release's rule."""
    shared = batch.remember("shared ids", lambda: list(filter(is_shared, blacklist.bans(batch))))
    while shared:
        blacklist.judge_again(batch, shared.pop())
    threshold = batch.settings.ban_threshold
    state = batch.rows(JUDGED_BY).get(batch.stage)
    if state is None or state["threshold"] != threshold:
        # A row of up to `lowest` clicks is no offence under any threshold that it may have been judged by.
        lowest = min(threshold, state["lowest"]) if state else threshold
        state = {"threshold": threshold, "lowest": lowest, "after": ""}
    elif state["after"] is None:
        return
    if after := _judge_rows(batch, state["after"], state["lowest"]):
        state["after"] = after
        batch.wake_at(batch.now_ms)
    else:
        state |= {"lowest": threshold, "after": None}
    batch.rows(JUDGED_BY).put(batch.stage, state)


def _judge_rows(batch: Batch, after: str, lowest: int) -> str | None:
    """Judge the next rows of `user_ads` by the threshold. Give the last one's key, or None at the end."""
    threshold, days = batch.settings.ban_threshold, set(open_days(batch))
    # The users who have lost an offence on the day that their ban starts.
    to_judge: set[str] = set()
    budget, last = batch.page_rows, None
    for key, row in batch.rows(USER_ADS).scan(after=after):
        day, user, ad, *_ = split_key(key)
        budget -= 1 + len(row[ENTRIES]) // _USER_ROWS
        if (clicks := row[CLICKS]) is not None and day in days:
            if clicks >= watched_from(threshold):
                batch.rows(WATCHED).put(key, True)
            if is_offence(user, clicks, threshold):
                blacklist.add_offence(batch, day, user, ad)
                budget -= _USER_ROWS
            elif is_offence(user, clicks, lowest):
                batch.rows(OFFENCES).delete(join_key(user, day, ad))
                budget -= _USER_ROWS
                if blacklist.bans(batch).get(user) == day:
                    to_judge.add(user)
        if budget <= 0:
            last = key
            break
    for user in sorted(to_judge):
        blacklist.judge_again(batch, user)
    return last


def is_retracted(batch: Batch) -> bool:
    """Whether no ban or threshold is still being applied."""
    return (
        not blacklist.awaiting_retraction(batch) and batch.rows(JUDGED_BY).get(batch.stage)["after"] is None
    )
