"""The `calendar` agent: the one place that decides when a day closes and when its results expire.

A day closes in steps, and each step waits until every shard has reported the one before. First the sources
read all that was in Kafka at the deadline. Then they refuse the day, and then each later stage closes it in
turn. Close commands always travel through Kafka, behind whatever the stage before had sent, so no stage
hears of a day after closing it.

An operator can close every day through a given one. That moves the deadlines of the open days to the time of
the command, and has every stage refuse the days that it has not seen.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from adflow.engine.batch import Batch
from adflow.engine.channel import CLOSE_THROUGH, DAY_SEEN, STEP_DONE, close_commands
from adflow.engine.days.dates import DAY_MS, next_day, start_of
from adflow.engine.job import Job, Stage
from adflow.engine.state.table import Spread, Table, join_key, split_key
from adflow.settings import Settings

CALENDAR = Table(
    "calendar",
    "d",
    ("job", "day"),
    "When a day closes and expires, and the step that it has reached.",
    sharded_by=Spread.FIRST_SHARD,
)
CLOSED_THROUGH = Table(
    "closed_through",
    "b",
    ("job", "day"),
    "When an operator closed every day through this one, and how many stages have yet to confirm it.",
    sharded_by=Spread.FIRST_SHARD,
)
# A close command has this before its day when it is about every day through that one.
THROUGH = "through "
# Under this name, a shard's `caught_up_ms` has the last time at which its worker's clock agreed with Kafka's.
CLOCK = "calendar"
RETRY_MS = 500


class _Step(NamedTuple):
    not_before_ms: int
    stages: list[Stage]


def deadlines(entry: Mapping[str, Any], settings: Settings) -> tuple[int, int]:
    """When the day of a calendar entry closes, and when its results expire."""
    days = (settings.keep_days, max(settings.keep_days, settings.history_days))
    closes_ms, expires_ms = (entry["since_ms"] + int(count * DAY_MS) for count in days)
    return min(closes_ms, entry.get("closed_ms", closes_ms)), expires_ms


def close_days(jobs: Mapping[str, Job], batch: Batch) -> None:
    calendar = batch.rows(CALENDAR)
    due = {*_note_new_days(batch), *_note_done_steps(batch)}
    for day, items in batch.received(CLOSE_THROUGH).items():
        for name, origin in ((item, None) if isinstance(item, str) else item for item in items):
            if name in jobs:
                _close_through(batch, jobs[name], day, origin)
    if batch.woken or batch.received(CLOSE_THROUGH):
        due.update(key for key, entry in calendar.scan() if entry["step"] != "expired")
    early = [(*split_key(key), row["closed_ms"]) for key, row in batch.rows(CLOSED_THROUGH).scan()]
    for key, entry in calendar.load(sorted(due)).items():
        name, day = split_key(key)
        changes = {}
        if entry["step"] == "open" and (
            times := [ms for job, last, ms in early if job == name and day <= last]
        ):
            changes["closed_ms"] = min(times)
        if name in jobs and not entry["waiting"]:
            changes |= _advance(batch, jobs[name], day, entry | changes)
        if changes:
            calendar.put(key, entry | changes)


def _note_new_days(batch: Batch) -> list[str]:
    """Gives the keys of the new entries."""
    calendar, keys = batch.rows(CALENDAR), []
    for day, names in batch.received(DAY_SEEN).items():
        for key in {join_key(name, day) for name in names}:
            if calendar.get(key) is None:
                since_ms = max(batch.now_ms, start_of(next_day(day), batch.settings.zone))
                calendar.put(key, {"since_ms": since_ms, "step": "open", "waiting": 0})
                keys.append(key)
    return keys


def _note_done_steps(batch: Batch) -> list[str]:
    """Gives the keys of the calendar entries that wait for one report less."""
    keys = []
    for day, names in batch.received(STEP_DONE).items():
        table = CLOSED_THROUGH if day.startswith(THROUGH) else CALENDAR
        for key in (join_key(name, day.removeprefix(THROUGH)) for name in names):
            entry = batch.rows(table).get(key)
            batch.rows(table).put(key, entry | {"waiting": entry["waiting"] - 1})
            if table is CALENDAR:
                keys.append(key)
    return keys


def _close_through(batch: Batch, job: Job, day: str, origin: Any) -> None:
    """Close every day of the job through this one. Repeating the command does nothing."""
    rows, key = batch.rows(CLOSED_THROUGH), join_key(job.name, day)
    if rows.get(key) is None:
        waiting = len(job.stages) * batch.settings.partitions
        rows.put(key, {"closed_ms": batch.now_ms, "waiting": waiting, "origin": origin})
        for stage in job.stages:
            batch.broadcast(close_commands(stage.name), [("cut off", batch.now_ms)], THROUGH + day)


def _advance(batch: Batch, job: Job, day: str, entry: dict[str, Any]) -> dict[str, Any]:
    """Start the day's next step if its time has come, and give the entry's changes."""
    closes_ms, expires_ms = deadlines(entry, batch.settings)
    steps = {
        "open": _Step(0, []),
        "drain": _Step(closes_ms, [stage for stage in job.stages if stage.source]),
        **{f"close {stage.name}": _Step(0, [stage]) for stage in job.stages},
        "final": _Step(0, []),
        "expire": _Step(expires_ms, list(job.stages)),
        "expired": _Step(0, []),
    }
    names = list(steps)
    reached = {}
    for name in names[names.index(entry["step"]) + 1 :]:
        not_before_ms, stages = steps[name]
        if batch.shard.caught_up_ms[CLOCK] < not_before_ms:
            batch.wake_at(not_before_ms if batch.now_ms < not_before_ms else batch.now_ms + RETRY_MS)
            break
        reached = {"step": name, "waiting": len(stages) * batch.settings.partitions}
        for stage in stages:
            batch.broadcast(close_commands(stage.name), [(name.split()[0], closes_ms)], day)
        if stages:
            break
    return reached
