"""The `calendar` agent: the one place that decides when a day closes and when its results expire.

A day closes in steps, and each step waits until every shard has reported the one before. First the sources
read all that was in Kafka at the deadline. Then they refuse the day, and then each later stage closes it in
turn. Close commands always travel through Kafka, behind whatever the stage before had sent, so no stage
hears of a day after closing it.

An operator can close every day through a given one. That moves the deadlines of the open days to the time of
the command, and has every stage refuse the days that it has not seen.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from adflow.engine.batch import Batch
from adflow.engine.channel import CLOSE_THROUGH, DAY_SEEN, STEP_DONE, Channel, close_commands
from adflow.engine.days.dates import DAY_MS, next_day, start_of
from adflow.engine.days.day_state import cut_off, day_states, set_day_state
from adflow.engine.job import Job, Stage
from adflow.engine.state.table import Retention, Spread, Table, join_key, split_key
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
# As DAY_SEEN, for records that make a day the app's own, but do not start its clock.
DAY_NOTED: Channel[str] = Channel("calendar", "noted")
# The `since_ms` of such a day, until it is seen or an operator closes it. This is the year 2200.
_NOT_STARTED = 7_258_118_400_000

CLOSE_COMMANDS = Table(
    "day_orders",
    "o",
    ("stage", "day"),
    "A close command that a stage has not finished.",
    sharded_by=Spread.LOCAL,
)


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
            if entry["since_ms"] == _NOT_STARTED:
                changes["since_ms"] = min(times)
        if name in jobs and not entry["waiting"]:
            changes |= _advance(batch, jobs[name], day, entry | changes)
        if changes:
            calendar.put(key, entry | changes)


def _note_new_days(batch: Batch) -> list[str]:
    """Gives the keys of the new entries."""
    calendar, keys = batch.rows(CALENDAR), []
    for channel in (DAY_NOTED, DAY_SEEN):
        for day, names in batch.received(channel).items():
            end_ms = start_of(next_day(day), batch.settings.zone)
            since_ms = max(batch.now_ms, end_ms) if channel == DAY_SEEN else _NOT_STARTED
            for key in {join_key(name, day) for name in names}:
                if (entry := calendar.get(key)) is None or entry["since_ms"] == _NOT_STARTED:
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


def run_close_commands(stage: Stage, batch: Batch) -> None:
    """A stage's side of closing a day: carry out each command a page at a time, and report back."""
    commands = batch.rows(CLOSE_COMMANDS)
    received = batch.received(close_commands(stage.name))
    for day, [(action, deadline_ms)] in received.items():
        commands.put(join_key(stage.name, day), {"action": action, "deadline_ms": deadline_ms, "swept": {}})
    if not (received or batch.woken):
        return
    budget = batch.page_rows
    for key, command in commands.scan(stage.name):
        day = split_key(key)[1]
        # A paused job's own topics cannot be written to.
        is_paused = stage.archive and batch.job in batch.shard.paused_jobs and command["action"] == "close"
        if is_paused or not _begin(stage, batch, day, command):
            batch.wake_at(batch.now_ms + RETRY_MS)
            continue
        if not batch.shard.may_sweep:
            continue
        budget -= _sweep(stage, batch, day, command, budget)
        if not budget:
            commands.put(key, command)
            batch.wake_at(batch.now_ms)
            return
        commands.delete(key)
        batch.send(STEP_DONE, 0, [batch.job], day)


def _begin(stage: Stage, batch: Batch, day: str, command: dict[str, Any]) -> bool:
    """Do what the command asks, apart from deleting rows. Gives False if the command must wait."""
    if command["action"] == "drain":
        # A source that is not settled holds the whole day open.
        return (not stage.settled or stage.settled(batch, day)) and _is_drained(stage, batch, day, command)
    if command["action"] == "cut off":
        if not _is_drained(stage, batch, day, command):
            return False
        cut_off(batch, day.removeprefix(THROUGH))
    elif command["action"] == "expire":
        set_day_state(batch, day, "expired")
    elif day_states(batch).get(day) != "closed":
        if stage.settled and not stage.settled(batch, day):
            return False
        set_day_state(batch, day, "closed")
        if stage.on_close:
            stage.on_close(batch, day)
    return True


def _is_drained(stage: Stage, batch: Batch, day: str, command: dict[str, Any]) -> bool:
    """Whether the stage has read all that was in Kafka at the deadline."""
    if stage.source is None:
        return True
    # The deadline is by another worker's clock. If that is slow, the command's arrival is the safer time.
    name, caught_up_ms = f"arrival of {day}", batch.shard.caught_up_ms
    deadline_ms = max(command["deadline_ms"], batch.remember(name, lambda: batch.now_ms))
    if min(caught_up_ms[stage.name], caught_up_ms[CLOCK]) < deadline_ms:
        return False
    batch.forget(name)
    return True


def _sweep(stage: Stage, batch: Batch, day: str, command: dict[str, Any], budget: int) -> int:
    """Delete up to `budget` of the rows that the command ends, and give their number."""
    keep = {"close": Retention.OPEN, "expire": Retention.HISTORY}.get(command["action"])
    deleted = 0
    for table in (table for table in stage.tables if table.keep is keep):
        rows = batch.rows(table)
        found: Iterable[tuple[str, Any]] = rows.load([day]).items()
        if len(table.key) > 1:
            # Resuming after the last key spares RocksDB a walk over the earlier pages' tombstones.
            found = rows.scan(day, after=command["swept"].get(table.name, ""))
        page = []
        for key, row in found if deleted < budget else ():
            page.append((key, row))
            if (deleted := deleted + table.weigh(row)) >= budget:
                break
        if not page:
            continue
        if stage.archive:
            stage.archive(batch, table, page)
        rows.update(dict.fromkeys(key for key, _ in page))
        command["swept"][table.name] = page[-1][0]
    return min(deleted, budget)
