"""The session job's SQL tables. The files in tables/mysql create them."""

from functools import partial
from typing import Any

from adflow.engine.state.table import split_key
from adflow.jobs.sessions.tables import STEP_BUCKETS, SUMMARY, TASK_RESULTS, VISIT_BUCKETS_S
from adflow.outputs.mysql.connection import SqlRow
from adflow.outputs.mysql.tables import SqlTable
from adflow.settings import Settings


def build(settings: Settings) -> list[SqlTable]:
    table = partial(SqlTable, source=TASK_RESULTS, first_part=TASK_RESULTS.key.index("task"), weight=10)
    ratios = [f"visit_length_{bucket}_ratio" for bucket in VISIT_BUCKETS_S]
    ratios += [f"step_length_{bucket}_ratio" for bucket in STEP_BUCKETS]
    return [
        table("session_aggr_stat", key=("task_id",), values=("session_count", *ratios), rows=_shares),
        table(
            "session_random_extract",
            key=("task_id", "position"),
            values=("session_id", "user_id", "start_time", "search_keywords", "click_category_ids"),
            rows=_sample,
        ),
        table(
            "top10_category",
            key=("task_id", "position"),
            values=("category_id", "click_count", "order_count", "pay_count"),
            rows=_categories,
        ),
        table(
            "top10_session",
            key=("task_id", "category_id", "position"),
            values=("session_id", "user_id", "click_count"),
            rows=_category_sessions,
        ),
    ]


def _shares(key: str, row: Any) -> list[SqlRow]:
    _, _, part = split_key(key)
    if part != SUMMARY:
        return []
    visits = (row["visit_length_ratio"][bucket] for bucket in VISIT_BUCKETS_S)
    steps = (row["step_length_ratio"][bucket] for bucket in STEP_BUCKETS)
    return [(row["task_id"], row["sessions"], *visits, *steps)]


def _sample(key: str, row: Any) -> list[SqlRow]:
    _, task, part = split_key(key)
    if part == SUMMARY:
        return []
    lists = (",".join(row[name]) for name in ("search_keywords", "click_category_ids"))
    return [(task, int(part), row["session"], row["user"], row["start_time"][:19].replace("T", " "), *lists)]


def _categories(key: str, row: Any) -> list[SqlRow]:
    return [
        (row["task_id"], position, entry["category"], entry["clicks"], entry["orders"], entry["payments"])
        for position, entry in enumerate(row.get("categories", ()), 1)
    ]


def _category_sessions(key: str, row: Any) -> list[SqlRow]:
    return [
        (row["task_id"], entry["category"], position, session["session"], session["user"], session["clicks"])
        for entry in row.get("categories", ())
        for position, session in enumerate(entry["sessions"], 1)
    ]
