"""A task's second pass: the sessions of the sample, and those that clicked most on each top category."""

from collections.abc import Iterable, Mapping, Sequence
from heapq import nsmallest
from typing import Any

from adflow.engine.ranking import id_order
from adflow.engine.shard import View
from adflow.engine.table import split_key
from adflow.jobs.sessions.sample import Candidate, find_candidates
from adflow.jobs.sessions.selection import select
from adflow.jobs.sessions.tables import CLICKS
from adflow.jobs.sessions.task import Task

TOP_SESSIONS = 10

# (user and session, clicks)
Clicker = tuple[str, int]


def pick_sessions(
    view: View, task: Task, slots: Sequence[int], bars: Mapping[str, str], floors: Mapping[str, int]
) -> tuple[list[Candidate], dict[str, list[Clicker]]]:
    """Candidates for the sample, and for each category the top sessions with at least its floor of clicks."""
    sessions = select(view, task, slots)
    clickers: dict[str, list[Clicker]] = {category: [] for category in floors}
    for who, row in sessions.items():
        for category, clicks in row[CLICKS].items():
            if category in floors and clicks >= floors[category]:
                clickers[category].append((who, clicks))
    return (
        find_candidates(sessions, task["seed"], bars, view.settings.zone),
        {category: top_sessions(found) for category, found in clickers.items()},
    )


def top_sessions(clickers: Iterable[Clicker]) -> list[Clicker]:
    """By clicks, then session id, then user."""

    def order(clicker: Clicker) -> tuple[Any, ...]:
        user, session = split_key(clicker[0])
        return -clicker[1], id_order(session), id_order(user)

    return nsmallest(TOP_SESSIONS, clickers, key=order)
