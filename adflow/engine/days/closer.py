"""The one place that decides when a day closes and when its results expire.

A day closes in steps, and each waits until every shard has reported the one before: the sources read all
that was in Kafka at the deadline; they refuse the day; then each later stage closes it in turn. Orders always
travel through Kafka, behind whatever the stage before had sent, so no stage hears of a day after closing it.
"""

from collections.abc import Mapping
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.channel import DAY_SEEN, STEP_DONE, close_commands
from adflow.engine.days.dates import DAY_MS, next_day, start_of
from adflow.engine.job import Job
from adflow.engine.state.table import Spread, Table, join_key, split_key
from adflow.settings import Settings

CALENDAR = Table(
    "calendar",
    "d",
    ("job", "day"),
    "When a day closes and expires, and the step it has reached. On shard 0.",
    sharded_by=Spread.FIRST_SHARD,
)


def deadlines(entry: Mapping[str, Any], settings: Settings) -> tuple[int, int]:
    """When the day of a calendar entry closes, and when its results expire."""
    days = (settings.keep_days, max(settings.keep_days, settings.history_days))
    closes_ms, expires_ms = (entry["since_ms"] + int(count * DAY_MS) for count in days)
    return closes_ms, expires_ms


def close_days(jobs: Mapping[str, Job], batch: Batch) -> None:
    calendar = batch.rows(CALENDAR)
    due = set()
    for day, names in batch.received(DAY_SEEN).items():
        for key in {join_key(name, day) for name in names}:
            if calendar.get(key) is None:
                since_ms = max(batch.now_ms, start_of(next_day(day), batch.settings.zone))
                calendar.put(key, {"since_ms": since_ms, "step": "open", "waiting": 0})
                due.add(key)
    for day, names in batch.received(STEP_DONE).items():
        for key in (join_key(name, day) for name in names):
            entry = calendar.get(key)
            calendar.put(key, entry | {"waiting": entry["waiting"] - 1})
            due.add(key)
    if batch.woken:
        due.update(key for key, entry in calendar.scan() if entry["step"] != "expired")
    for key, entry in calendar.load(sorted(due)).items():
        name, day = split_key(key)
        if name in jobs and not entry["waiting"] and (advanced := _advance(batch, jobs[name], day, entry)):
            calendar.put(key, entry | advanced)


def _advance(batch: Batch, job: Job, day: str, entry: dict[str, Any]) -> dict[str, Any] | None:
    """Order the day's next step if its time has come, and give the entry's changes."""
    settings = batch.settings
    closes_ms, expires_ms = deadlines(entry, settings)
    steps = {
        "open": (0, []),
        "drain": (closes_ms, [stage for stage in job.stages if stage.source]),
        **{f"close {stage.name}": (0, [stage]) for stage in job.stages},
        "final": (0, []),
        "expire": (expires_ms, list(job.stages)),
        "expired": (0, []),
    }
    names = list(steps)
    reached = None
    for step in names[names.index(entry["step"]) + 1 :]:
        not_before_ms, stages = steps[step]
        if batch.now_ms < not_before_ms:
            batch.wake_at(not_before_ms)
            break
        reached = {"step": step, "waiting": len(stages) * settings.partitions}
        for stage in stages:
            batch.broadcast(close_commands(stage.name), [(step.split()[0], closes_ms)], day)
        if stages:
            break
    return reached
