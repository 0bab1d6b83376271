"""What applying or trying a rules file reads from the shards."""

from __future__ import annotations

from base64 import b64encode
from dataclasses import replace
from itertools import islice
from typing import Any

from adflow.engine.state.shard import View
from adflow.jobs.clicks.blacklist import offence_days
from adflow.jobs.clicks.click import MINUTE_ONLY
from adflow.jobs.clicks.queries.days import open_days_of
from adflow.jobs.clicks.rules.rulebook import read_book
from adflow.jobs.clicks.rules.versions import version_in_force, version_key
from adflow.jobs.clicks.store import Clicks
from adflow.jobs.clicks.tables import (
    OFFENCES,
    RULE_OFFENCES,
    RULE_REQUESTS,
    RULES_IN_FORCE,
    USERS,
)
from adflow.jobs.clicks.verdict import BanState
from adflow.lazy import np

# One call to a shard gives about this many clicks, or this many users.
_STEP_CLICKS = 200_000
_STEP_USERS = 2000


def packed_rules_part(view: View) -> tuple[int, str] | None:
    """The version in force and its packed file, or None if it was replaced while it was read."""
    number = version_in_force(view)
    packed = "".join(text for _, text in view.rows(RULES_IN_FORCE).scan(version_key(number)))
    return (number, packed) if version_in_force(view) == number else None


def rule_request_part(view: View, id_: str) -> dict[str, Any]:
    """On shard 0: the request with this id, and the newest version unless a request waits to replace it."""
    book = read_book(view)
    return {"request": view.rows(RULE_REQUESTS).get(id_), "newest": None if book["queue"] else book["newest"]}


def minute_days_part(view: View) -> list[str]:
    """The open days that hold clicks of which only the minute is known."""
    return [day for day in open_days_of(view) if MINUTE_ONLY in Clicks(view.shard, day).columns]


def standings_part(view: View, replayed: list[str], after: str) -> dict[str, Any]:
    """The next rows of `users`, as they would be with no rules and with no clicks on the `replayed` days."""
    without = {OFFENCES: replayed, RULE_OFFENCES: open_days_of(view)}
    users = {}
    for user, row in islice(view.rows(USERS).scan(after=after), _STEP_USERS):
        state = BanState(**row)
        users[user] = vars(
            replace(state, banned_from=state.ban_day(offence_days(view, user, state, without)))
        )
    return {"users": users, "after": next(reversed(users)) if len(users) == _STEP_USERS else None}


def stored_clicks_part(view: View, day: str, start: int) -> dict[str, Any]:
    """The day's next blocks as they are stored, and how many of their clicks have each verdict.

    Each block comes with the number of its rows that lie before `start`. `next` is None after the last.
    """
    stored, blocks, end = Clicks(view.shard, day), [], start
    while end < min(stored.rows, start + _STEP_CLICKS):
        span, packed = stored.packed_at(end)
        blocks.append((end - span.first, b64encode(packed).decode()))
        end = span.end
    markings, which = stored.markings_of(np.arange(start, end))
    verdicts = [
        (*marking.verdict, n) for marking, n in zip(markings, np.bincount(which).tolist(), strict=False)
    ]
    return {"blocks": blocks, "verdicts": verdicts, "next": end if end < stored.rows else None}
