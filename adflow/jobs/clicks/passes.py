"""The passes over the open days that a changed ban, a new threshold, new rules or a clear set off.

Each round does a bounded share of the work, so clicks keep flowing meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import open_days
from adflow.engine.state.shard import View
from adflow.engine.state.table import Table, join_key, split_key
from adflow.jobs.clicks import blacklist, channels, clearing, screen, tables
from adflow.jobs.clicks.changes import add_moved, prices_of, take_off, total
from adflow.jobs.clicks.rules.versions import STANDINGS, in_force, version_in_force
from adflow.jobs.clicks.store import USER_ADS, Clicks, held_in
from adflow.jobs.clicks.verdict import is_shared, is_valid
from adflow.lazy import np, pl

# A retraction reads the users of so many pages of clicks in one batch. On large days it reads more, to be
# done in so many batches, since days cannot close and rules cannot change while it waits behind slow rounds.
_READ_PAGES, _PASS_BATCHES = 25, 6
# Judging a user again takes about as long as reading this many rows.
_USER_ROWS = 8
_STEPS = ("clicks", tables.OFFENCES.name, tables.RULE_OFFENCES.name, None)
# A clear takes off so many pages of clicks in one batch, and then lets in as many of those that have waited.
_CLEARED_PAGES = 10
_CLEARED_TABLES = {
    t.name: t
    for t in (
        tables.CLICK_MARKS,
        tables.CLICK_FIELDS,
        tables.WATCHED,
        USER_ADS,
        tables.OFFENCES,
        tables.RULE_OFFENCES,
    )
}

# For each user who has a click, and each day: the clicks taken back and their price, negative if restored.
_TakenBack = dict[str, dict[str, tuple[int, int]]]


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
        position.rows = sum(
            day.progress.clicks for day in screen.days_open(batch) if day.name >= position.day
        )
        if not screen.retraction_pace(batch).allows(batch, position.rows):
            return
        running |= users
    budget = max(_READ_PAGES * batch.page_rows, int(position.rows * batch.shard.page_share / _PASS_BATCHES))
    taken_back: _TakenBack = {}
    for day in (day for day in screen.days_open(batch) if day.name >= position.day):
        start = position.click if day.name == position.day else 0
        position.day, position.click = day.name, min(day.progress.clicks, start + budget)
        for clicks in day.clicks.of_users(running, ["user"], start, position.click):
            _set_standings(batch, day, clicks, taken_back)
        if (budget := budget - (position.click - start)) <= 0:
            _update_commands(batch, list(taken_back), taken_back)
            break
    else:
        _update_commands(batch, list(running), taken_back)
        for table in (tables.RETRACTIONS, tables.UNSETTLED_COMMANDS):
            batch.rows(table).update(dict.fromkeys(batch.rows(table).load(running)))
        while running:
            del waiting[running.popitem()[0]]
    if waiting:
        batch.wake_at(batch.now_ms)


def _set_standings(batch: Batch, day: screen.Day, clicks: pl.DataFrame, taken_back: _TakenBack) -> None:
    users, numbers = clicks["user"].unique(), clicks["n"].to_numpy()
    ids, bans = users.to_list(), blacklist.bans(batch)
    which = clicks["user"].replace_strict(users, np.arange(len(ids))).to_numpy()
    causes = {user: row.get("cause") for user, row in batch.rows(tables.USERS).load(ids).items()}
    standings = np.array([STANDINGS[bans.standing_of(user, day.name)] for user in ids])
    by_rules = np.array([isinstance(causes.get(user), int) and causes[user] > 0 for user in ids])
    moved = day.changes.set_standing(numbers, standings[which], by_rules[which])
    # The audit wants the clicks that a command or a clear has moved, with their prices.
    commanded = batch.rows(tables.UNSETTLED_COMMANDS).load(ids)
    for user in commanded:
        taken_back.setdefault(user, {})
    is_audited = np.array([user in commanded or isinstance(causes.get(user), str) for user in ids])
    if not len(at := np.flatnonzero(is_audited[which] & (moved != 0))):
        return
    prices = prices_of(batch, day.name, day.clicks.take(numbers[at], ["ad", "cost"]))
    which, moved = which[at], moved[at]
    order = which.argsort()
    for own in np.split(order, np.flatnonzero(np.diff(which[order])) + 1):
        user = ids[which[own[0]]]
        if isinstance(cause := causes.get(user), str):
            add_moved(batch, cause, prices[own], moved[own] > 0, moved[own] < 0)
        else:
            count, micros = taken_back[user].get(day.name, (0, 0))
            taken_back[user][day.name] = (
                count + int(moved[own].sum()),
                micros + total(prices[own] * moved[own]),
            )


def _update_commands(batch: Batch, users: list[str], taken_back: _TakenBack) -> None:
    """Add the clicks to the figures of the commands that moved them. An offence may have moved others."""
    for user, ids in batch.rows(tables.UNSETTLED_COMMANDS).load(users).items():
        keys = [join_key(user, id_) for id_ in ids]
        commands = batch.rows(tables.COMMANDS).load(keys)
        newest_first = [commands[key] for key in reversed(keys)]
        for day, (clicks, micros) in taken_back.get(user, {}).items():
            command = next((command for command in newest_first if _changed(command, day)), None)
            if command and _changed(command, day) * clicks > 0:
                name = "restored" if clicks < 0 else "taken_back"
                command[name] += abs(clicks)
                # Release 2 counted no money, and a part of it would mislead.
                if amount := command.get(f"{name}_amount"):
                    command[f"{name}_amount"] = str(int(amount) + abs(micros))
        if user in taken_back or any(command["seen"] for command in newest_first):
            for command in newest_first:
                command["seen"] = True
        batch.rows(tables.COMMANDS).update(commands)


def _changed(command: dict[str, Any], day: str) -> int:
    """1 if the command can have taken clicks of the day back, -1 if it can have restored some, or else 0."""
    by_ban = is_valid(day, command["banned_before"]) - is_valid(day, command["banned_from"])
    return by_ban or int(command.get("ended_allow", 0) - command.get("began_allow", 0))


def is_retracted(batch: Batch, day: str) -> bool:
    return all(first_day > day for first_day in blacklist.awaiting_retraction(batch).values())


def is_judged(view: View) -> bool:
    """Whether this shard has shown the clicks that it had to the threshold and the rules in force."""
    state = view.rows(tables.JUDGED_BY).get("screen")
    return bool(state and state["version"] == version_in_force(view) and state["step"] is None)


def start_judging(batch: Batch) -> None:
    """Put the open days under the threshold and the rules in force, if they were under others."""
    wanted = {"threshold": batch.settings.ban_threshold, "version": in_force(batch).version}
    if not wanted.items() <= batch.rows(tables.JUDGED_BY).get("screen", {}).items():
        batch.rows(tables.JUDGED_BY).put("screen", wanted | {"step": _STEPS[0], "after": ""})
        # `judge` drops what it holds for the rules that have gone.
        batch.shard.wake_ms["judge"] = 0
        for day in screen.days_open(batch):
            screen.follow_rules(batch, day)


def finish_judging(batch: Batch) -> None:
    """Old offences go only after the clicks are judged, so a user who breaks the new rules stays banned."""
    state = batch.rows(tables.JUDGED_BY).get("screen")
    if state["step"] is None or not all(day.progress.has_caught_up for day in screen.days_open(batch)):
        return
    for table in (tables.OFFENCES, tables.RULE_OFFENCES):
        if _STEPS.index(state["step"]) <= _STEPS.index(table.name):
            cause = in_force(batch).version if table is tables.RULE_OFFENCES else 0
            last = _drop_offences(batch, table, state["after"], _is_outdated(batch, table), cause)
            state |= {"step": table.name if last else _STEPS[_STEPS.index(table.name) + 1], "after": last}
            if last:
                batch.wake_at(batch.now_ms)
                break
    batch.rows(tables.JUDGED_BY).put("screen", state)


def _is_outdated(batch: Batch, table: Table) -> Callable[[str, Any], bool]:
    days, keys = set(open_days(batch)), {active.key for active in in_force(batch).rules}

    def test(key: str, offence: Any) -> bool:
        _, day, rule = split_key(key)
        has_lost_rule = table is tables.RULE_OFFENCES and rule not in keys
        return day in days and (has_lost_rule or not blacklist.still_counts(batch, offence))

    return test


def _drop_offences(
    batch: Batch, table: Table, after: str, is_gone: Callable[[str, Any], bool], cause: int | str
) -> str:
    """Go through a page of offences. Gives the key of the last, or "" if that was all."""
    size = max(1, batch.page_rows // _USER_ROWS)
    page, users = list(islice(batch.rows(table).scan(after=after), size)), set()
    for key, offence in page:
        user = split_key(key)[0]
        if is_gone(key, offence):
            batch.rows(table).delete(key)
            users.add(user)
        elif is_shared(user):
            users.add(user)
    for user in sorted(users):
        blacklist.judge_again(batch, user, cause)
    return page[-1][0] if len(page) == size else ""


def empty_cleared_days(batch: Batch) -> None:
    """Go on with each clear, after any earlier one of its day. Call it before anything else reads a day."""
    busy = set()
    for key, row in clearing.running_before(batch, "count").items():
        if (day := split_key(key)[0]) not in busy:
            while row["step"] != "count" and _do_step(batch, day, row, clearing.name_of(key)):
                clearing.finish_step(batch, key, row)
            batch.rows(tables.CLEARS).put(key, row)
        if row["step"] != "count":
            batch.wake_at(batch.now_ms)
            if row["step"] != "bans":
                busy.add(day)


def _do_step(batch: Batch, day: str, row: dict[str, Any], cause: str) -> bool:
    """Do a page of a clear's step. Gives whether that has finished it."""
    if row["step"] == "clicks":
        screen.forget_day(batch, day)
        batch.rows(tables.CLICK_DAYS).delete(day)
        return _take_off_blocks(batch, Clicks(batch.shard, day), cause)
    if row["step"] == "bans":
        waiting = batch.rows(tables.USERS).load(blacklist.awaiting_retraction(batch))
        return not any(ban_state.get("cause") == cause for ban_state in waiting.values())
    table, after = _CLEARED_TABLES[row["step"]], row["after"]
    if table in (tables.OFFENCES, tables.RULE_OFFENCES):
        row["after"] = _drop_offences(batch, table, after, lambda key, _: split_key(key)[1] == day, cause)
    else:
        keys = [key for key, _ in islice(batch.rows(table).scan(day, after=after), batch.page_rows)]
        batch.rows(table).update(dict.fromkeys(keys))
        row["after"] = keys[-1] if len(keys) == batch.page_rows else ""
    return not row["after"]


def _take_off_blocks(batch: Batch, stored: Clicks, cause: str) -> bool:
    """The last blocks go first, so the others keep their numbers. Gives whether none is left."""
    last = [span for span in stored.spans if span.end > stored.rows - _CLEARED_PAGES * batch.page_rows]
    if last:
        take_off(batch, stored, last[0].first, cause)
        clearing.count_removed(batch, stored.day, stored.rows - last[0].first)
        stored.drop_last(len(last))
    return not stored.spans


def take_new_clicks(batch: Batch) -> None:
    """Those that were sent on after a clear wait in a table until this shard has emptied their day."""
    held, emptied = held_in(batch, tables.HELD_CLICKS), clearing.days_being_emptied(batch)
    room = _CLEARED_PAGES * batch.page_rows

    def must_wait(day: str, clears: int) -> bool:
        known = clearing.times_cleared(batch, day)
        return clears > known or (clears == known and day in emptied)

    for day, about, clicks in batch.received_frames(channels.CLICKS):
        clears = about or 0
        if must_wait(day, clears) or held.under(day, str(clears)):
            held.add(clicks, day, str(clears))
            room += len(clicks)
        else:
            _take_unless_cleared(batch, day, clears, clicks)
    for day, number in dict.fromkeys(tuple(split_key(key)[:2]) for key in held.keys):
        if not must_wait(day, int(number)):
            for clicks in held.take(room, day, number).values():
                _take_unless_cleared(batch, day, int(number), clicks)
                room -= len(clicks)
            if held.under(day, number):
                batch.wake_at(batch.now_ms)


def _take_unless_cleared(batch: Batch, day: str, clears: int, clicks: pl.DataFrame) -> None:
    if clears < clearing.times_cleared(batch, day):
        clearing.count_removed(batch, day, len(clicks))
    else:
        screen.take_clicks(batch, day, clicks)


def has_screened(batch: Batch, day: str) -> bool:
    """Whether nothing that waits in `screen` could change the day. A clear of any day may lift a ban."""
    if clearing.running_before(batch, "count") or held_in(batch, tables.HELD_CLICKS).keys:
        return False
    screen.day_named(batch, day).is_closing = True
    return is_judged(batch) and is_retracted(batch, day) and not screen.day_named(batch, day).progress.waiting
