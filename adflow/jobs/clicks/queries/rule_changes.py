"""What applying or trying a rules file reads from the shards."""

from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import Any

from adflow.engine.state.shard import View
from adflow.engine.state.table import split_key
from adflow.jobs.clicks.blacklist import offence_days
from adflow.jobs.clicks.click import Click
from adflow.jobs.clicks.queries.days import open_days_of
from adflow.jobs.clicks.rules.rulebook import read_book
from adflow.jobs.clicks.rules.versions import Versions, version_in_force, version_key
from adflow.jobs.clicks.tables import (
    DAYS_OF_FORMAT_1,
    JUDGED_BY,
    OFFENCES,
    RULE_OFFENCES,
    RULE_REQUESTS,
    RULES_IN_FORCE,
    USER_ADS,
    USERS,
)
from adflow.jobs.clicks.user_ads import CLICKS, ENTRIES, clicks_of, verdicts_of
from adflow.jobs.clicks.verdict import BanState, Verdict

# One call to a shard gives about this many clicks, or this many users.
_STEP_CLICKS = 10_000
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


def format_1_days_part(view: View) -> list[str]:
    """The open days that hold clicks which release 1 stored."""
    days = {split_key(key)[1] for key, _ in view.rows(JUDGED_BY).scan(DAYS_OF_FORMAT_1)}
    return [day for day in open_days_of(view) if day in days]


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


def stored_clicks_part(view: View, day: str, after: str, paged: int) -> dict[str, Any]:
    """The day's next clicks, and how many of them have each verdict. `next` has the next call's arguments.

    A user's row for an ad comes ahead of its pages, and `paged` is how many clicks those held when it was
    read. A later page has clicks that were in the row then, so it is left out.
    """
    clicks: list[Click] = []
    verdicts: Counter[Verdict] = Counter()
    versions, next_ = Versions(view), None
    for key, row in view.rows(USER_ADS).scan(day, after=after):
        if row[CLICKS] is not None:
            paged = row[CLICKS] - len(row[ENTRIES])
        elif int(split_key(key)[-1]) > paged:
            continue
        clicks += clicks_of(key, row)
        verdicts.update(verdicts_of(versions, row))
        if len(clicks) >= _STEP_CLICKS:
            next_ = (key, paged)
            break
    return {"clicks": clicks, "verdicts": [(*verdict, n) for verdict, n in verdicts.items()], "next": next_}
