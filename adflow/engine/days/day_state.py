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
CUTOFFS = Table(
    "day_cutoffs",
    "e",
    ("stage",),
    "The last day that an operator has closed. Input opens no day up to it.",
    sharded_by=Spread.COPIED,
)


def read_day_states(view: View, stage: str) -> dict[str, str]:
    return {split_key(key)[1]: state for key, state in view.rows(DAY_STATES).scan(stage)}


def day_states(batch: Batch) -> dict[str, str]:
    return batch.remember("day_states", lambda: read_day_states(batch, batch.stage))


def set_day_state(batch: Batch, day: str, state: str) -> None:
    day_states(batch)[day] = state
    batch.rows(DAY_STATES).put(join_key(batch.stage, day), state)


def admit(batch: Batch, day: str) -> bool:
    """Whether the day is open. A day that is new here opens, and the agent that closes days is told."""
    if day not in day_states(batch):
        set_day_state(batch, day, "open")
        batch.send(DAY_SEEN, 0, [batch.job], day)
    return day_states(batch)[day] == "open"


def admit_input(batch: Batch, day: str) -> bool:
    """As `admit`, for records that enter the app here. They cannot open a day that an operator has closed."""
    is_cut_off = day not in day_states(batch) and day <= batch.rows(CUTOFFS).get(batch.stage, "")
    return not is_cut_off and admit(batch, day)


def cut_off(batch: Batch, day: str) -> None:
    batch.rows(CUTOFFS).put(batch.stage, max(day, batch.rows(CUTOFFS).get(batch.stage, "")))


def open_days(batch: Batch) -> list[str]:
    """The days that this stage has admitted on this shard and not yet closed, oldest first."""
    return sorted(day for day, state in day_states(batch).items() if state == "open")
