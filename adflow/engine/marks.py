"""What one stage on one shard knows of each day: open, closed, or expired with its results gone."""

from adflow.engine.batch import Batch
from adflow.engine.shard import View
from adflow.engine.table import Table, join_key, split_key

MARKS = Table("day_marks", "m", ("stage", "day"), "Whether a day is open, closed or expired for a stage.")


def read_marks(view: View, stage: str) -> dict[str, str]:
    return {split_key(key)[1]: mark for key, mark in view.rows(MARKS).scan(stage)}


def marks(batch: Batch) -> dict[str, str]:
    return batch.remember("marks", lambda: read_marks(batch, batch.stage))


def set_mark(batch: Batch, day: str, mark: str) -> None:
    marks(batch)[day] = mark
    batch.rows(MARKS).put(join_key(batch.stage, day), mark)


def admit(batch: Batch, day: str) -> bool:
    """Whether the day is open. A day that is new here opens, and the calendar hears of it."""
    if day not in marks(batch):
        set_mark(batch, day, "open")
        batch.send("calendar", 0, "seen", [batch.job], day)
    return marks(batch)[day] == "open"


def open_days(batch: Batch) -> list[str]:
    """The days that this stage has admitted on this shard and not yet closed, oldest first."""
    return sorted(day for day, mark in marks(batch).items() if mark == "open")
