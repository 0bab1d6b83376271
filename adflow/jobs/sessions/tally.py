"""A task's first pass: counts of sessions by length, steps and start hour, and each category's totals."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from heapq import nlargest
from typing import Any

from adflow.engine.ranking import id_order
from adflow.engine.shard import View
from adflow.jobs.sessions.sample import start_hours
from adflow.jobs.sessions.selection import select
from adflow.jobs.sessions.tables import (
    CLICKS,
    FIRST_MS,
    LAST_MS,
    ORDERS,
    PAYMENTS,
    STEP_BUCKETS,
    STEPS,
    VISIT_BUCKETS_S,
)
from adflow.jobs.sessions.task import Task

TOP_CATEGORIES = 10

_MEASURES = {"clicks": CLICKS, "orders": ORDERS, "payments": PAYMENTS}

# Counts under "visit_length", "step_length", "hours" and each measure. Those of slices add up.
Tally = Mapping[str, Mapping[str, int]]


def tally_sessions(view: View, task: Task, slots: Sequence[int]) -> Tally:
    rows = select(view, task, slots).values()
    tally = {
        "visit_length": _bucket([(row[LAST_MS] - row[FIRST_MS]) // 1000 for row in rows], VISIT_BUCKETS_S),
        "step_length": _bucket([row[STEPS] for row in rows], STEP_BUCKETS),
        "hours": Counter(start_hours(rows, view.settings.zone)),
    }
    for measure, column in _MEASURES.items():
        totals = tally[measure] = {}
        for row in rows:
            for category, count in row[column].items():
                totals[category] = totals.get(category, 0) + count
    return tally


def top_categories(tally: Tally) -> list[dict[str, Any]]:
    """By clicks, then orders, then payments, then id."""
    clicks, orders, payments = (tally[measure] for measure in _MEASURES)

    def score(category: str) -> tuple[int, int, int]:
        return clicks.get(category, 0), orders.get(category, 0), payments.get(category, 0)

    categories = {*clicks, *orders, *payments}
    floor = min(nlargest(TOP_CATEGORIES, map(score, categories)), default=(0, 0, 0))
    contenders = sorted((category for category in categories if score(category) >= floor), key=id_order)
    return [
        {"category": category, **dict(zip(_MEASURES, score(category), strict=True))}
        for category in nlargest(TOP_CATEGORIES, contenders, key=score)
    ]


def _bucket(values: list[int], buckets: Mapping[str, float]) -> dict[str, int]:
    names, ends = list(buckets), list(buckets.values())
    counts = dict.fromkeys(names, 0)
    for value, count in Counter(values).items():
        counts[names[bisect_left(ends, value)]] += count
    return counts
