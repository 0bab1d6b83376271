"""The session job's agents. A task reads the stored summaries: see `answer.py`.

                          by user
topic ─ route_actions  ─┬▶ summarise        a task's answer ─▶ keep_results
topic ─ route_profiles ─┘
"""

from collections import defaultdict
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.job import Job, Source, agent
from adflow.engine.state.table import join_key
from adflow.formats.schema import Row
from adflow.jobs.sessions.results import file_task, newest_tasks, stored_parts, taken_here, task_state
from adflow.jobs.sessions.tables import (
    ACTION,
    ACTIONS,
    ANSWER_PARTS,
    CLICKS,
    FIRST_MS,
    FORGOTTEN,
    KEYWORDS,
    LAST_MS,
    OF_PROFILES,
    ORDERS,
    PAYMENTS,
    PROFILE,
    PROFILE_CHANGES,
    PROFILES,
    RECORDS_TAKEN,
    SESSION_DAYS,
    SESSIONS,
    STEPS,
    TASK_NEWS,
    TASK_RESULTS,
    TASK_STATES,
    session_key,
)
from adflow.jobs.sessions.tally import describe_sessions, session_days, tally_sessions
from adflow.jobs.sessions.upkeep import blank_answers
from adflow.settings import Settings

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


@agent()
def route_actions(batch: Batch) -> None:
    """Check each action and send it to its user's partition."""
    for day, actions in batch.records.items():
        needed = [
            (user, session, time_ms, keyword, click, orders, payments)
            for _, user, session, _, time_ms, keyword, click, _, orders, _, payments, _, _ in actions
        ]
        batch.scatter(ACTIONS, needed, by=0, day=day)


@agent()
def route_profiles(batch: Batch) -> None:
    """Check each profile and send it to its user's partition."""
    for profiles in batch.records.values():
        batch.scatter(PROFILE_CHANGES, [(profile[0], *profile[3:]) for profile in profiles], by=0)


@agent(ACTIONS, PROFILE_CHANGES, tables=(SESSIONS, SESSION_DAYS, PROFILES, RECORDS_TAKEN))
def summarise(batch: Batch) -> None:
    """Keep a summary of each session and day, and each user's last profile."""
    taken = batch.rows(RECORDS_TAKEN)
    for profiles in batch.received(PROFILE_CHANGES).values():
        batch.rows(PROFILES).update({user: facts or None for user, *facts in profiles})
        taken.put(OF_PROFILES, taken.get(OF_PROFILES, 0) + len(profiles))
    for day, actions in batch.received(ACTIONS).items():
        add_actions(batch, day, actions)
        taken.put(day, taken.get(day, 0) + len(actions))


@agent(ANSWER_PARTS, TASK_NEWS, FORGOTTEN, tables=(TASK_RESULTS, TASK_STATES))
def keep_results(batch: Batch) -> None:
    """Store the answer of each session task under its id."""
    for task_id, state in batch.received(TASK_NEWS).get("", ()):
        batch.rows(TASK_STATES).put(file_task(batch, task_id), state | {"heard_ms": batch.now_ms})
    parts = batch.received(ANSWER_PARTS).get("", ())
    keys = {task_id: file_task(batch, task_id) for task_id in {task_id for task_id, _, _ in parts}}
    for task_id, part, value in parts:
        batch.rows(TASK_RESULTS).put(join_key(keys[task_id], part), value)
    for users, after in batch.received(FORGOTTEN).get("", ()):
        blank_answers(batch, users, after)


def build(settings: Settings) -> Job:
    stages = (
        route_actions.reading(Source(settings.action_topic, ACTION, time_field="action_time")),
        route_profiles.reading(Source(settings.user_topic, PROFILE, time_field=None, takes_tombstones=True)),
        summarise,
        keep_results,
    )
    return Job(
        "sessions",
        stages,
        (session_days, tally_sessions, describe_sessions, task_state, stored_parts, newest_tasks, taken_here),
    )
