"""Makes the clicks of the open days follow a changed verdict, and the verdicts a changed threshold.

Both go a page at a time and keep their place in a table, so that no bot makes a huge transaction.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from adflow.engine.batch import ROUND_ROWS, Batch
from adflow.engine.days.day_state import open_days
from adflow.engine.state.table import split_key
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.changes import Invalidations
from adflow.jobs.clicks.tables import JUDGED_BY, RETRACTIONS, USER_ADS, WATCHED
from adflow.jobs.clicks.verdict import is_offence, is_valid, watched_from


def retract(batch: Batch) -> None:
    """Turn each row that disagrees with its user's verdict: take its clicks back, or restore them."""
    if waiting := blacklist.awaiting_retraction(batch):
        invalid = Invalidations(batch)
        _turn_rows(batch, waiting, invalid)
        invalid.send()
    if waiting:
        batch.wake_at(batch.now_ms)


def _turn_rows(batch: Batch, waiting: dict[str, str], invalid: Invalidations) -> None:
    budget = ROUND_ROWS
    for user, after in list(islice(waiting.items(), ROUND_ROWS)):
        banned_from = blacklist.bans(batch)[user]
        for key, (clicks, valid, entries) in _open_rows(batch, user, after=after):
            day, _, ad, *_ = split_key(key)
            if valid != is_valid(day, banned_from):
                invalid.add(day, ad, entries, 1 if valid else -1)
                batch.rows(USER_ADS).put(key, [clicks, not valid, entries])
            budget -= 1 + len(entries)
            if budget <= 0:
                waiting[user] = key
                batch.rows(RETRACTIONS).put(user, key)
                return
        del waiting[user]
        batch.rows(RETRACTIONS).delete(user)


def follow_threshold(batch: Batch) -> None:
    """Judge the open days again if they were judged by another threshold."""
    threshold = batch.settings.ban_threshold
    state = batch.rows(JUDGED_BY).get(batch.stage)
    if state is None or state["threshold"] != threshold:
        # Rows up to `lowest` are no offence under any threshold that they may have been judged by.
        lowest = min(threshold, state["lowest"]) if state else threshold
        state = {"threshold": threshold, "lowest": lowest, "after": ""}
    elif state["after"] is None:
        return
    page = list(islice(_open_rows(batch, after=state["after"]), ROUND_ROWS))
    for key, (clicks, _, _) in page:
        if clicks is not None and clicks >= watched_from(threshold):
            batch.rows(WATCHED).put(key, True)
        if clicks is not None and is_offence(clicks, state["lowest"]):
            day, user, ad = split_key(key)
            blacklist.set_offence(batch, day, user, ad, is_offence(clicks, threshold))
    if len(page) == ROUND_ROWS:
        state["after"] = page[-1][0]
        batch.wake_at(batch.now_ms)
    else:
        state |= {"lowest": threshold, "after": None}
    batch.rows(JUDGED_BY).put(batch.stage, state)


def is_settled(batch: Batch, day: str) -> bool:
    return (
        not blacklist.awaiting_retraction(batch) and batch.rows(JUDGED_BY).get(batch.stage)["after"] is None
    )


def _open_rows(batch: Batch, *user: str, after: str) -> Iterator[tuple[str, Any]]:
    for day in open_days(batch):
        yield from batch.rows(USER_ADS).scan(day, *user, after=after)
