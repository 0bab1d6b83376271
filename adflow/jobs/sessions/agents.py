"""The session job's agents. A task reads the stored summaries: see `answer.py`.

                          by user
topic ─ route_actions  ─┬▶ summarise        a task's answer ─▶ keep_results
topic ─ route_profiles ─┘
"""

from adflow.engine.batch import Batch
from adflow.engine.frames import by_shard
from adflow.engine.job import Job, Source, agent
from adflow.engine.state.table import join_key
from adflow.formats.schema import rows_of
from adflow.jobs.sessions import tables
from adflow.jobs.sessions.answer import describe_sessions, session_days, tally_sessions
from adflow.jobs.sessions.results import file_task, newest_tasks, stored_parts, taken_here, task_state
from adflow.jobs.sessions.store import (
    SESSION_BLOCKS,
    SESSION_NODES,
    add_entries,
    entries_of,
    tidy_quiet_days,
)
from adflow.jobs.sessions.tables import PROFILES, RECORDS_TAKEN, TASK_RESULTS, TASK_STATES
from adflow.jobs.sessions.upkeep import ACTION_ROWS, SESSION_DAYS, SESSIONS, blank_answers, earlier_entries
from adflow.settings import Settings


@agent()
def route_actions(batch: Batch) -> None:
    """Check each action and send it to its user's partition."""
    for day, actions in batch.frames.items():
        entries = entries_of(actions)
        for shard, part in by_shard(entries, entries["user"], batch.settings.partitions):
            batch.send_frame(tables.ENTRIES, shard, None, part, day)


@agent()
def route_profiles(batch: Batch) -> None:
    """Check each profile and send it to its user's partition."""
    for frame in batch.frames.values():
        profiles = rows_of(tables.PROFILE, frame)
        batch.scatter(tables.PROFILE_CHANGES, [(profile[0], *profile[3:]) for profile in profiles], by=0)


@agent(
    tables.ENTRIES,
    ACTION_ROWS,
    tables.PROFILE_CHANGES,
    # An expired day's nodes must go before its blocks do, since a task reads the blocks that a node lists.
    tables=(SESSION_NODES, SESSION_BLOCKS, SESSIONS, SESSION_DAYS, PROFILES, RECORDS_TAKEN),
)
def summarise(batch: Batch) -> None:
    """Keep a summary of each session and day, and each user's last profile."""
    taken = batch.rows(RECORDS_TAKEN)
    for profiles in batch.received(tables.PROFILE_CHANGES).values():
        batch.rows(PROFILES).update({user: facts or None for user, *facts in profiles})
        taken.put(tables.OF_PROFILES, taken.get(tables.OF_PROFILES, 0) + len(profiles))
    received = [*earlier_entries(batch), *batch.received_frames(tables.ENTRIES)]
    for day, _, entries in received:
        add_entries(batch.shard, day, entries)
        taken.put(day, taken.get(day, 0) + entries["steps"].sum())
    tidy_quiet_days(batch, [day for day, _, _ in received])


@agent(tables.ANSWER_PARTS, tables.TASK_NEWS, tables.FORGOTTEN, tables=(TASK_RESULTS, TASK_STATES))
def keep_results(batch: Batch) -> None:
    """Store the answer of each session task under its id."""
    for task_id, state in batch.received(tables.TASK_NEWS).get("", ()):
        batch.rows(TASK_STATES).put(file_task(batch, task_id), state | {"heard_ms": batch.now_ms})
    parts = batch.received(tables.ANSWER_PARTS).get("", ())
    keys = {task_id: file_task(batch, task_id) for task_id in {task_id for task_id, _, _ in parts}}
    for task_id, part, value in parts:
        batch.rows(TASK_RESULTS).put(join_key(keys[task_id], part), value)
    for users, after in batch.received(tables.FORGOTTEN).get("", ()):
        blank_answers(batch, users, after)


def build(settings: Settings) -> Job:
    actions = Source(settings.action_topic, tables.ACTION, time_field="action_time")
    profiles = Source(settings.user_topic, tables.PROFILE, time_field=None, takes_tombstones=True)
    return Job(
        "sessions",
        (route_actions.reading(actions), route_profiles.reading(profiles), summarise, keep_results),
        (session_days, tally_sessions, describe_sessions, task_state, stored_parts, newest_tasks, taken_here),
    )
