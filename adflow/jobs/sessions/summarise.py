"""Keeps a summary of each session's actions on each day."""

from collections import defaultdict
from typing import Any

from adflow.engine.batch import Batch
from adflow.formats.schema import Row
from adflow.jobs.sessions.tables import (
    CLICKS,
    FIRST_MS,
    KEYWORDS,
    LAST_MS,
    ORDERS,
    PAYMENTS,
    SESSION_DAYS,
    SESSIONS,
    STEPS,
    session_key,
)

# So many keywords and categories move to a row of their own, so that a bot's row stays small.
_PAGE_ENTRIES = 64


def add_actions(batch: Batch, day: str, actions: list[Row]) -> None:
    by_session = defaultdict(list)
    for action in actions:
        by_session[f"{action[0]}\t{action[1]}"].append(action)
    keys = [session_key(day, who) for who in by_session]
    rows = batch.rows(SESSIONS).load(keys)
    known = len(rows)
    for key, own in zip(keys, by_session.values(), strict=True):
        if key not in rows:
            rows[key] = [own[0][2], own[0][2], 0, [], {}, {}, {}]
        row = rows[key]
        for action in own:
            if _add_action(row, action) >= _PAGE_ENTRIES:
                rows[f"{key}\t{row[STEPS]:012}"] = [row[FIRST_MS], row[LAST_MS], 0, *row[KEYWORDS:]]
                row[KEYWORDS:] = [], {}, {}, {}
    batch.rows(SESSIONS).update(rows)
    if added := len(rows) - known:
        batch.rows(SESSION_DAYS).put(day, batch.rows(SESSION_DAYS).get(day, 0) + added)


def _add_action(row: list[Any], action: Row) -> int:
    """Gives the number of keywords and categories that the row then holds."""
    _, _, time_ms, keyword, click, ordered, paid = action
    keywords, clicks, orders, payments = row[KEYWORDS], row[CLICKS], row[ORDERS], row[PAYMENTS]
    row[STEPS] += 1
    if time_ms > row[LAST_MS]:
        row[LAST_MS] = time_ms
    elif time_ms < row[FIRST_MS]:
        row[FIRST_MS] = time_ms
    if keyword and keyword not in keywords:
        keywords.append(keyword)
    if click:
        clicks[click] = clicks.get(click, 0) + 1
    for category in ordered or ():
        orders[category] = orders.get(category, 0) + 1
    for category in paid or ():
        payments[category] = payments.get(category, 0) + 1
    return len(keywords) + len(clicks) + len(orders) + len(payments)
