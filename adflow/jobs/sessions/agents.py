"""The session job's agents. A task reads the stored summaries: see `answer.py`.

                          by user
topic ─ route_actions  ─┬▶ summarise        a task's answer ─▶ keep_results
topic ─ route_profiles ─┘
"""

from adflow.engine.batch import Batch
from adflow.engine.job import Job, Source, agent
from adflow.engine.state.table import join_key
from adflow.jobs.sessions import channels
from adflow.jobs.sessions.history import newest_tasks
from adflow.jobs.sessions.privacy import blank_answers
from adflow.jobs.sessions.results import file_task, stored_parts, task_state
from adflow.jobs.sessions.sample import describe_sessions
from adflow.jobs.sessions.schema import ACTION, PROFILE
from adflow.jobs.sessions.selection import session_days
from adflow.jobs.sessions.summarise import add_actions
from adflow.jobs.sessions.tables import PROFILES, SESSION_DAYS, SESSIONS, TASK_RESULTS, TASK_STATES
from adflow.jobs.sessions.tally import tally_sessions
from adflow.settings import Settings


@agent()
def route_actions(batch: Batch) -> None:
    """Check each action and send it to its user's partition."""
    for day, actions in batch.records.items():
        needed = [
            (user, session, time_ms, keyword, click, orders, payments)
            for _, user, session, _, time_ms, keyword, click, _, orders, _, payments, _, _ in actions
        ]
        batch.scatter(channels.ACTIONS, needed, by=0, day=day)


@agent()
def route_profiles(batch: Batch) -> None:
    """Check each profile and send it to its user's partition."""
    for profiles in batch.records.values():
        batch.scatter(channels.PROFILES, [(profile[0], *profile[3:]) for profile in profiles], by=0)


@agent(channels.ACTIONS, channels.PROFILES, tables=(SESSIONS, SESSION_DAYS, PROFILES))
def summarise(batch: Batch) -> None:
    """Keep a summary of each session and day, and each user's last profile."""
    for profiles in batch.received(channels.PROFILES).values():
        batch.rows(PROFILES).update({user: facts or None for user, *facts in profiles})
    for day, actions in batch.received(channels.ACTIONS).items():
        add_actions(batch, day, actions)


@agent(channels.ANSWER_PARTS, channels.TASK_STATES, channels.FORGOTTEN, tables=(TASK_RESULTS, TASK_STATES))
def keep_results(batch: Batch) -> None:
    """Store the answer of each session task under its id."""
    for task_id, state in batch.received(channels.TASK_STATES).get("", ()):
        batch.rows(TASK_STATES).put(file_task(batch, task_id), state | {"heard_ms": batch.now_ms})
    parts = batch.received(channels.ANSWER_PARTS).get("", ())
    keys = {task_id: file_task(batch, task_id) for task_id in {task_id for task_id, _, _ in parts}}
    for task_id, part, value in parts:
        batch.rows(TASK_RESULTS).put(join_key(keys[task_id], part), value)
    for users, after in batch.received(channels.FORGOTTEN).get("", ()):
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
        (session_days, tally_sessions, describe_sessions, task_state, stored_parts, newest_tasks),
    )
