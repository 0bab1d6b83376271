"""The session job's stages: actions and profiles → summarise; and the stage that keeps tasks' answers."""

from adflow.engine.job import Job, Source, Stage
from adflow.jobs.sessions import results, schema, tables
from adflow.jobs.sessions.sample import describe_sessions
from adflow.jobs.sessions.selection import session_days
from adflow.jobs.sessions.summarise import route_actions, route_profiles, summarise
from adflow.jobs.sessions.tally import tally_sessions
from adflow.settings import Settings


def build(settings: Settings) -> Job:
    stages = (
        Stage(
            "route_actions",
            route_actions,
            "Check each action and send it to its user's partition.",
            source=Source(settings.action_topic, schema.ACTION, "action_time"),
        ),
        Stage(
            "route_profiles",
            route_profiles,
            "Check each profile and send it to its user's partition.",
            source=Source(settings.user_topic, schema.PROFILE, None),
        ),
        Stage(
            "summarise",
            summarise,
            "Keep a summary of each session and day, and each user's last profile.",
            tables=(tables.SESSIONS, tables.SESSION_DAYS, tables.PROFILES),
        ),
        Stage(
            results.STAGE,
            results.keep_results,
            "Store the answer of each session task under its id.",
            tables=(tables.TASK_RESULTS, tables.TASK_STATES),
        ),
    )
    probes = (
        session_days,
        tally_sessions,
        describe_sessions,
        results.task_state,
        results.stored_parts,
    )
    return Job("sessions", stages, probes)
