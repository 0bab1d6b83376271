"""What one stage on one shard knows of each day: open, closed, or expired with its results gone."""

from adflow.engine.batch import Batch
from adflow.engine.channel import DAY_SEEN
from adflow.engine.state.shard import View
from adflow.engine.state.table import Spread, Table, join_key, split_key

DAY_STATES = Table(
    "day_marks",
    "m",
    ("stage", "day"),
    "Whether a day is open, closed or expired for a stage.",
    sharded_by=Spread.LOCAL,
)


def read_day_states(view: View, stage: str) -> dict[str, str]:
    return {split_key(key)[1]: mark for key, mark in view.rows(DAY_STATES).scan(stage)}


def day_states(batch: Batch) -> dict[str, str]:
    return batch.remember("day_states", lambda: read_day_states(batch, batch.stage))


def set_day_state(batch: Batch, day: str, mark: str) -> None:
    day_states(batch)[day] = mark
    batch.rows(DAY_STATES).put(join_key(batch.stage, day), mark)


def admit(batch: Batch, day: str) -> bool:
    """Whether the day is open. A day that is new here opens, and the calendar hears of it."""
    if day not in day_states(batch):
        set_day_state(batch, day, "open")
        batch.send(DAY_SEEN, 0, [batch.job], day)
    return day_states(batch)[day] == "open"


def open_days(batch: Batch) -> list[str]:
    """The days that this stage has admitted on this shard and not yet closed, oldest first."""
    return sorted(day for day, mark in day_states(batch).items() if mark == "open")
