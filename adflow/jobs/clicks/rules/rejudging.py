"""Judges the open days again when the rules change, a page in each round.

Each row of `user_ads` names the version that its clicks are counted by. To bring it up to date, the marks of
the rules that have gone are dropped, and the rules that are new see its clicks. Other rules keep their marks.
"""

from collections import defaultdict
from itertools import islice
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import open_days
from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.changes import Changes
from adflow.jobs.clicks.rules.judging import Unseen, show_to_rules
from adflow.jobs.clicks.rules.versions import Versions, in_force, version_in_force
from adflow.jobs.clicks.tables import JUDGED_BY, RULE_OFFENCES, USER_ADS
from adflow.jobs.clicks.user_ads import CLICKS, ENTRIES, STANDING, VERSION, first_number

_KEY = "rules"
# Judging a user again takes about as long as reading this many rows.
_USER_ROWS = 8


class Rejudging:
    """Brings rows up to the version in force. Put them into the table, and then call `finish`."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._versions = Versions(changes.batch)
        self._in_force = in_force(changes.batch)
        # By day and by the version that the clicks were counted by.
        self._unseen: defaultdict[tuple[str, int], Unseen] = defaultdict(Unseen)

    def update(self, key: str, row: list[Any]) -> None:
        day, user, ad, *_ = split_key(key)
        old, new = self._versions[row[VERSION]], self._versions[self._in_force.version]
        unseen, standing, first = self._unseen[day, old.number], row[STANDING], first_number(key, row)
        for index, (time_ms, province, city, extras, marks) in enumerate(row[ENTRIES]):
            click = (time_ms, province, city, user, ad, extras)
            unseen.clicks.append(click)
            unseen.numbers.append(first + index)
            if first + index == 1 and row[CLICKS] != 1:
                unseen.firsts.append(click)
            if marks:
                kept = [rule for rule in marks if rule in new.rules] or None
                row[ENTRIES][index] = (time_ms, province, city, extras, kept)
                verdicts = old.verdict(marks, standing), new.verdict(kept, standing)
                self._changes.move(day, click, *verdicts, new.number)
        row[VERSION] = new.number

    def finish(self) -> None:
        for (day, old), unseen in self._unseen.items():
            new_rules = [
                rule for rule in self._in_force.rules if rule.number not in self._versions[old].rules
            ]
            show_to_rules(self._changes, day, new_rules, unseen, self._in_force.version)


def is_judged(view: View) -> bool:
    """Whether this shard has shown all its open days to the rules in force."""
    state = view.rows(JUDGED_BY).get(_KEY, {"version": 0, "step": None})
    return bool(state["version"] == version_in_force(view) and state["step"] is None)


def follow_rules(changes: Changes) -> None:
    """First the clicks, and then the offences, so that a user who breaks the new rules too stays banned."""
    batch = changes.batch
    if is_judged(batch):
        return
    state = batch.rows(JUDGED_BY).get(_KEY, {})
    if state.get("version") != in_force(batch).version:
        state = {"version": in_force(batch).version, "step": "clicks", "after": ""}
    if state["step"] == "clicks":
        last = _judge_clicks(changes, state["after"])
        state |= {"step": "clicks" if last else "offences", "after": last}
    else:
        last = _drop_offences(batch, state["after"])
        state |= {"step": "offences" if last else None, "after": last}
    batch.rows(JUDGED_BY).put(_KEY, state)
    batch.wake_at(batch.now_ms)


def _judge_clicks(changes: Changes, after: str) -> str:
    """Gives the key of the last row that was read, or "" at the end."""
    batch = changes.batch
    table, version, rejudging = batch.rows(USER_ADS), in_force(batch).version, Rejudging(changes)
    updated, budget, last = {}, batch.page_rows, ""
    for key, row in (found for day in open_days(batch) for found in table.scan(day, after=after)):
        if row[VERSION] != version:
            rejudging.update(key, row)
            updated[key] = row
        if (budget := budget - max(1, len(row[ENTRIES]))) <= 0:
            last = key
            break
    table.update(updated)
    rejudging.finish()
    return last


def _drop_offences(batch: Batch, after: str) -> str:
    """Delete the open days' offences against rules that have gone. Gives what `_judge_clicks` does."""
    days, numbers = set(open_days(batch)), {str(rule.number) for rule in in_force(batch).rules}
    page = list(islice(batch.rows(RULE_OFFENCES).scan(after=after), max(1, batch.page_rows // _USER_ROWS)))
    gone = {
        key: user for key, _ in page for user, day, n in [split_key(key)] if day in days and n not in numbers
    }
    batch.rows(RULE_OFFENCES).update(dict.fromkeys(gone))
    for user in dict.fromkeys(gone.values()):
        blacklist.judge_again(batch, user, in_force(batch).version)
    return page[-1][0] if page else ""
