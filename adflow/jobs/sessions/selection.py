"""Finds the sessions that a task keeps, a slice of a shard at a time."""

from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import Any

from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key
from adflow.jobs.sessions.tables import (
    CLICKS,
    FIRST_MS,
    KEYWORDS,
    LAST_MS,
    ORDERS,
    PAYMENTS,
    PROFILES,
    SESSION_DAYS,
    SESSIONS,
    STEPS,
    slot_key,
)
from adflow.jobs.sessions.task import PROFILE_KEYS, Task

# A session's row, summed over its days and pages, by its user and session id, joined as in a key.
Sessions = dict[str, list[Any]]


def session_days(view: View, task: Task) -> dict[str, int]:
    """The stored days within the task's dates, and the rows of each."""
    days = view.rows(SESSION_DAYS).scan()
    return {day: rows for day, rows in days if task.get("startDate", day) <= day <= task.get("endDate", day)}


def select(view: View, task: Task, slots: Sequence[int]) -> Sessions:
    """The sessions from the first slot up to the second that pass every filter."""
    keywords, categories = set(task.get("keywords", ())), set(task.get("categoryIds", ()))
    sessions: Sessions = {}
    for day in session_days(view, task):
        for who, row in _read_day(view, day, slots):
            if (known := sessions.setdefault(who, row)) is not row:
                _merge(known, row, keywords)
    if keywords:
        sessions = {who: row for who, row in sessions.items() if not keywords.isdisjoint(row[KEYWORDS])}
    if categories:
        sessions = {who: row for who, row in sessions.items() if not categories.isdisjoint(row[CLICKS])}
    if not PROFILE_KEYS.isdisjoint(task):
        users = [who.partition("\t")[0] for who in sessions]
        fits = _profile_filter(task)
        kept = {user for user, facts in view.rows(PROFILES).load(set(users)).items() if fits(*facts)}
        sessions = {who: sessions[who] for who, user in zip(sessions, users, strict=True) if user in kept}
    return sessions


def _profile_filter(task: Task) -> Callable[..., bool]:
    """A fact that is missing fails the filters on it, and no others."""
    any_age = "startAge" not in task and "endAge" not in task
    youngest, oldest = task.get("startAge", -inf), task.get("endAge", inf)
    professionals, cities = set(task.get("professionals", ())), set(task.get("cities", ()))

    def fits(age: float | None, professional: str | None, city: str | None, sex: str | None) -> bool:
        return (
            (any_age or (age is not None and youngest <= age <= oldest))
            and (not professionals or professional in professionals)
            and (not cities or city in cities)
            and task.get("sex", sex) == sex
        )

    return fits


def _read_day(view: View, day: str, slots: Sequence[int]) -> Iterator[tuple[str, list[Any]]]:
    start, stop = (join_key(day, slot_key(slot)) for slot in slots)
    skip = len(start) + 1
    for key, row in view.rows(SESSIONS).scan(day, after=start, before=stop):
        yield key[skip:] if row[STEPS] else key[skip:].rpartition("\t")[0], row


def _merge(known: list[Any], row: list[Any], keywords: set[str]) -> None:
    """Add a row to its session. Only the task's keywords are kept, since a bot can search without end."""
    known[FIRST_MS] = min(known[FIRST_MS], row[FIRST_MS])
    known[LAST_MS] = max(known[LAST_MS], row[LAST_MS])
    known[STEPS] += row[STEPS]
    known[KEYWORDS] = keywords.intersection([*known[KEYWORDS], *row[KEYWORDS]])
    for column in (CLICKS, ORDERS, PAYMENTS):
        counts = known[column]
        for category, count in row[column].items():
            counts[category] = counts.get(category, 0) + count
