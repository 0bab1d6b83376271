"""All that a task needs from one slice of a shard's sessions."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from adflow.engine.state.shard import View
from adflow.jobs.sessions.categories import Clicker, count_categories, find_clickers
from adflow.jobs.sessions.sample import Candidate, find_candidates, start_hours
from adflow.jobs.sessions.selection import select
from adflow.jobs.sessions.tables import FIRST_MS, LAST_MS, STEP_BUCKETS, STEPS, VISIT_BUCKETS_S
from adflow.jobs.sessions.task import Task


class Tally(TypedDict):
    # The keys are "visit_length", "step_length", "hours" and the measures of categories. Slices add up.
    counts: dict[str, dict[str, int]]
    candidates: list[Candidate]
    clickers: dict[str, list[Clicker]]


def tally_sessions(
    view: View,
    task: Task,
    slots: Sequence[int],
    hash_cutoffs: Mapping[str, str],
    click_cutoffs: Mapping[str, Sequence[Any]],
    follows_all: bool,
) -> Tally:
    """The cutoffs are those of `Draw` and `TopSessions`: they keep out the sessions that cannot win."""
    sessions = select(view, task, slots)
    rows = sessions.values()
    hours = start_hours(rows, view.settings.zone)
    counts = {
        "visit_length": _bucket([(row[LAST_MS] - row[FIRST_MS]) // 1000 for row in rows], VISIT_BUCKETS_S),
        "step_length": _bucket([row[STEPS] for row in rows], STEP_BUCKETS),
        "hours": Counter(hours),
        **count_categories(sessions),
    }
    return Tally(
        counts=counts,
        candidates=find_candidates(sessions, hours, task["seed"], hash_cutoffs),
        clickers=find_clickers(sessions, click_cutoffs, follows_all),
    )


def _bucket(values: list[int], buckets: Mapping[str, float]) -> dict[str, int]:
    names, ends = list(buckets), list(buckets.values())
    counts = dict.fromkeys(names, 0)
    for value, count in Counter(values).items():
        counts[names[bisect_left(ends, value)]] += count
    return counts
