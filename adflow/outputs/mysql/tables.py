"""The MySQL tables, and the rows that each row of adflow's own tables puts in them."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any
from zoneinfo import ZoneInfo

from adflow.engine.state.table import Table, split_key
from adflow.jobs.clicks.tables import COUNTS, DAY_TOTALS, TOP_ADS, TREND, USER_ADS, USERS
from adflow.jobs.searches.tables import TOP_KEYWORDS
from adflow.jobs.sessions.tables import STEP_BUCKETS, SUMMARY, TASK_RESULTS, VISIT_BUCKETS_S
from adflow.outputs.mysql.connection import Row
from adflow.settings import Settings


@dataclass(frozen=True, eq=False)
class SqlTable:
    name: str
    source: Table
    # The columns that identify a row come first, and `key_size` counts them.
    columns: tuple[str, ...]
    key_size: int
    rows: Callable[[str, Any], list[Row]]
    # Where a source row can lose rows: a condition for all its rows, and the arguments for a key's parts.
    scope: str = ""
    scope_of: Callable[[list[str]], Row | None] = tuple
    # Tells adflow's rows from those of other programs.
    ours: str = "TRUE"

    @property
    def column_list(self) -> str:
        return ", ".join(f"`{column}`" for column in self.columns)


@lru_cache(maxsize=1 << 14)
def utc_text(minute: int) -> str:
    return f"{datetime.fromtimestamp(minute * 60, UTC):%Y-%m-%d %H:%M:%S}"


@lru_cache(maxsize=256)
def _minutes_of(hour: int, zone: ZoneInfo) -> list[tuple[str, int, int]]:
    local = {minute: datetime.fromtimestamp(minute * 60, zone) for minute in range(hour * 60, hour * 60 + 60)}
    return [(utc_text(minute), time.hour, time.minute) for minute, time in local.items()]


def _trend(zone: ZoneInfo, key: str, counts: list[int]) -> list[Row]:
    day, hour, ad = split_key(key)
    minutes = _minutes_of(int(hour), zone)
    return [(day, ad, *minute, clicks) for minute, clicks in zip(minutes, counts, strict=True) if clicks]


def _trend_scope(parts: list[str]) -> Row:
    day, hour, ad = parts
    return day, ad, utc_text(int(hour) * 60), utc_text(int(hour) * 60 + 59)


def _ban(user: str, ban_state: Any) -> list[Row]:
    return [(user, "adflow")] if ban_state["banned_from"] else []


def _user_count(key: str, row: list[Any]) -> list[Row]:
    return [] if row[0] is None else [(*split_key(key), row[0])]


def _count(key: str, row: list[int]) -> list[Row]:
    gross, invalid = row
    return [(*split_key(key), gross - invalid, invalid)]


def _day(day: str, row: Any) -> list[Row]:
    return [(day, row["gross"], row["gross"] - row["invalid"], row["invalid"], int(row["final"]))]


def _top_ads(key: str, ads: list[Any]) -> list[Row]:
    day, kind, place = split_key(key)
    return [(day, place, position, *ad) for position, ad in enumerate(ads, 1) if kind == "province"]


def _top_keywords(day: str, row: Any) -> list[Row]:
    return [(day, position, *keyword) for position, keyword in enumerate(row["keywords"], 1)]


def _shares(key: str, row: Any) -> list[Row]:
    if split_key(key)[2] != SUMMARY:
        return []
    visits = (row["visit_length_ratio"][bucket] for bucket in VISIT_BUCKETS_S)
    steps = (row["step_length_ratio"][bucket] for bucket in STEP_BUCKETS)
    return [(row["task_id"], row["sessions"], *visits, *steps)]


def _sample(key: str, row: Any) -> list[Row]:
    _, task, part = split_key(key)
    if part == SUMMARY:
        return []
    lists = (",".join(row[name]) for name in ("search_keywords", "click_category_ids"))
    return [(task, int(part), row["session"], row["user"], row["start_time"][:19].replace("T", " "), *lists)]


def _categories(key: str, row: Any) -> list[Row]:
    return [
        (row["task_id"], position, entry["category"], entry["clicks"], entry["orders"], entry["payments"])
        for position, entry in enumerate(row.get("categories", ()), 1)
    ]


def _category_sessions(key: str, row: Any) -> list[Row]:
    return [
        (row["task_id"], entry["category"], position, session["session"], session["user"], session["clicks"])
        for entry in row.get("categories", ())
        for position, session in enumerate(entry["sessions"], 1)
    ]


def sql_tables(settings: Settings) -> list[SqlTable]:
    """Every table of results, whether or not it is switched on."""
    ratios = [f"visit_length_{bucket}_ratio" for bucket in VISIT_BUCKETS_S]
    ratios += [f"step_length_{bucket}_ratio" for bucket in STEP_BUCKETS]
    return [
        SqlTable(
            "black_list",
            USERS,
            ("userid", "source"),
            1,
            _ban,
            scope="userid = %s AND source IN ('adflow', 'taken')",
            ours="source = 'adflow'",
        ),
        SqlTable(
            "tmp_advclick_count",
            USER_ADS,
            ("date", "userid", "advid", "click_count"),
            3,
            _user_count,
        ),
        SqlTable(
            "ad_stat",
            COUNTS,
            ("date", "ad_id", "province", "city", "click_count", "invalid_count"),
            4,
            _count,
        ),
        SqlTable("ad_day", DAY_TOTALS, ("date", "gross", "valid", "invalid", "final"), 1, _day),
        SqlTable(
            "ad_province_top3",
            TOP_ADS,
            ("date", "province", "position", "ad_id", "click_count"),
            3,
            _top_ads,
            scope="`date` = %s AND province = %s",
            scope_of=lambda parts: (parts[0], parts[2]) if parts[1] == "province" else None,
        ),
        SqlTable(
            "ad_click_trend",
            TREND,
            ("date", "ad_id", "utc_minute", "hour", "minute", "click_count"),
            3,
            partial(_trend, settings.zone),
            scope="`date` = %s AND ad_id = %s AND utc_minute BETWEEN %s AND %s",
            scope_of=_trend_scope,
        ),
        SqlTable(
            "search_top3",
            TOP_KEYWORDS,
            ("date", "position", "keyword", "uv"),
            2,
            _top_keywords,
            scope="`date` = %s",
        ),
        SqlTable("session_aggr_stat", TASK_RESULTS, ("task_id", "session_count", *ratios), 1, _shares),
        SqlTable(
            "session_random_extract",
            TASK_RESULTS,
            (
                "task_id",
                "position",
                "session_id",
                "user_id",
                "start_time",
                "search_keywords",
                "click_category_ids",
            ),
            2,
            _sample,
        ),
        SqlTable(
            "top10_category",
            TASK_RESULTS,
            ("task_id", "position", "category_id", "click_count", "order_count", "pay_count"),
            2,
            _categories,
        ),
        SqlTable(
            "top10_session",
            TASK_RESULTS,
            ("task_id", "category_id", "position", "session_id", "user_id", "click_count"),
            3,
            _category_sessions,
        ),
    ]
