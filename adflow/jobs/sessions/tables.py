"""What the session job reads, stores and sends between its agents."""

from typing import Any

from adflow.engine.channel import Channel
from adflow.engine.state.table import Retention, Spread, Table
from adflow.formats.schema import Field, Row, Schema

# The Spark jobs' data has -1 for no id, and "null" for no text, even in a keyword.
_NO_ID = frozenset({"-1"})

ACTION = Schema(
    "actions",
    (
        Field("date", required=False),
        Field("user_id"),
        Field("session_id"),
        Field("page_id", required=False),
        Field("action_time", "time"),
        Field("search_keyword", required=False, is_free_text=True),
        Field("click_category_id", required=False),
        Field("click_product_id", required=False),
        Field("order_category_ids", "ids", required=False),
        Field("order_product_ids", "ids", required=False),
        Field("pay_category_ids", "ids", required=False),
        Field("pay_product_ids", "ids", required=False),
        Field("city_id", required=False),
    ),
    prefix="action",
    # "_" comes before the comma, which an action's lists of ids are full of.
    separators="\t\x01_,; ",
    missing=_NO_ID,
    nulls=frozenset({"null", "NA"}),
)
PROFILE = Schema(
    "users",
    (
        Field("user_id"),
        Field("username", required=False),
        Field("name", required=False),
        Field("age", "number", required=False),
        Field("professional", required=False),
        Field("city", required=False),
        Field("sex", required=False),
    ),
    prefix="user",
    separators="\t\x01,;_ ",
    missing=_NO_ID,
)

RECORDS_TAKEN = Table(
    "session_records",
    "\x1f",
    ("day",),
    "How many actions of a day have been taken in, and under `profiles` how many profiles.",
    sharded_by=Spread.SUMMED,
)
OF_PROFILES = "profiles"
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
    "The last news of a task, which is its progress or its error, and when it came. `taken` is how many of "
    "the records that it reads had been taken in when it began.",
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

# To the shard of the user, a frame of entries: see `store.py`.
ENTRIES: Channel[None] = Channel("summarise", "entries")
# An item is (user, age, profession, city, sex), or only (user,) for a profile that is deleted.
PROFILE_CHANGES: Channel[Row] = Channel("summarise", "profiles")

# To the shard of the task, from the worker that runs it. An item is (task id, part of its answer, value).
ANSWER_PARTS: Channel[tuple[str, str, Any]] = Channel("keep_results", "parts")
# An item is (task id, its progress or its error).
TASK_NEWS: Channel[tuple[str, dict[str, Any]]] = Channel("keep_results", "states")
# To every shard. An item is (forgotten users, the key of the stored answers after which to go on).
FORGOTTEN: Channel[tuple[list[str], str]] = Channel("keep_results", "forgotten")
