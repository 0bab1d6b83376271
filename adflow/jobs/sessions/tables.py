"""The session job's tables."""

from zlib import crc32

from adflow.engine.state.table import Retention, Spread, Table

SESSIONS = Table(
    "sessions",
    "s",
    ("day", "slot", "user", "session", "page"),
    "[first ms, last ms, steps, keywords, clicks, orders, payments]; the last three count by category. "
    "A long session's keywords and categories move to rows with a page, which have 0 steps.",
    Retention.HISTORY,
    sharded_by="user",
)
FIRST_MS, LAST_MS, STEPS, KEYWORDS, CLICKS, ORDERS, PAYMENTS = range(7)
SESSION_DAYS = Table(
    "session_days",
    "t",
    ("day",),
    "The rows that a day has in `sessions`.",
    Retention.HISTORY,
    sharded_by=Spread.LOCAL,
)
PROFILES = Table(
    "profiles",
    "u",
    ("user",),
    "[age, professional, city, sex], from the user's last profile.",
    sharded_by="user",
)

TASK_RESULTS = Table(
    "task_results",
    "v",
    ("day", "task", "part"),
    "A task's answer, under the day that it was stored: each session of the sample under its position, and "
    "all the rest under `summary`.",
    Retention.HISTORY,
    result=True,
    sharded_by="task",
)
SUMMARY = "summary"
TASK_STATES = Table(
    "task_states",
    "w",
    ("day", "task"),
    "The last news of a task, which is its progress or its error, and when it came. `records` is how much "
    "input the job had taken when the task began.",
    Retention.HISTORY,
    sharded_by="task",
)

# Each bucket's name and inclusive upper end. The last has no end.
VISIT_BUCKETS_S = {
    "0s": 0,
    "1s_3s": 3,
    "4s_6s": 6,
    "7s_9s": 9,
    "10s_30s": 30,
    "30s_60s": 60,
    "1m_3m": 180,
    "3m_10m": 600,
    "10m_30m": 1800,
    "30m": float("inf"),
}
STEP_BUCKETS = {"1_3": 3, "4_6": 6, "7_9": 9, "10_30": 30, "30_60": 60, "60": float("inf")}

SLOTS = 1 << 16


def slot_key(slot: int) -> str:
    """Padded, so that slots sort as text."""
    return f"{slot:05}"


def session_key(day: str, who: str) -> str:
    """`who` is the user and the session, joined as in a key.

    The slot spreads sessions evenly and is the same on every day, so a range of slots is a small slice of
    the sessions that holds the whole of each.
    """
    return f"{day}\t{slot_key(crc32(who.encode()) % SLOTS)}\t{who}"
