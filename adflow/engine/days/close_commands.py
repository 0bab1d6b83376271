"""A stage's side of closing a day: it carries out each close command a page at a time, and reports back."""

from collections.abc import Iterable
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.channel import STEP_DONE, close_commands
from adflow.engine.days.closer import CLOCK, RETRY_MS, THROUGH
from adflow.engine.days.day_state import cut_off, day_states, set_day_state
from adflow.engine.job import Stage
from adflow.engine.state.table import Retention, Spread, Table, join_key, split_key

CLOSE_COMMANDS = Table(
    "day_orders",
    "o",
    ("stage", "day"),
    "A close command that a stage has not finished.",
    sharded_by=Spread.LOCAL,
)


def run_close_commands(stage: Stage, batch: Batch) -> None:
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
        return _is_drained(stage, batch, day, command)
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
            prefix = day[:7] if table.key[0] == "month" else day
            found = rows.scan(prefix, after=command["swept"].get(table.name, ""))
        page = []
        for key, row in found if deleted < budget else ():
            page.append((key, row))
            if (deleted := deleted + table.weigh(row)) >= budget:
                break
        if not page:
            continue
        if stage.archive and keep is Retention.OPEN:
            stage.archive(batch, table, page)
        rows.update(dict.fromkeys(key for key, _ in page))
        command["swept"][table.name] = page[-1][0]
    return min(deleted, budget)
