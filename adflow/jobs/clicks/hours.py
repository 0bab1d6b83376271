"""The hours of a day on the local clock, and the tables that count clicks by them.

An hour is known by its first minute since the epoch. So the hour that daylight saving repeats is two hours,
and a zone that is half an hour off UTC still has hours that start on the hour.
"""

from datetime import datetime
from functools import lru_cache
from itertools import groupby
from zoneinfo import ZoneInfo

from adflow.engine.days.dates import MINUTE_MS, next_day, start_of
from adflow.engine.state.table import Retention, Spread, Table

INVALID_HOURS = Table(
    "invalid_hours",
    "h",
    ("day", "hour", "ad"),
    "An ad's invalid clicks in a local hour. Its valid ones are in `trend`.",
    Retention.HISTORY,
    sharded_by="ad",
)
DAY_HOURS = Table(
    "day_hours",
    "g",
    ("day", "hour"),
    "[gross, invalid] of all ads in a local hour. The hour `unknown` marks a day that lacks some.",
    Retention.HISTORY,
    sharded_by=Spread.SUMMED,
)
UNKNOWN_HOUR = "unknown"
HOUR_TABLES = (INVALID_HOURS, DAY_HOURS)


@lru_cache(maxsize=1024)
def hours_of(day: str, zone: ZoneInfo) -> dict[str, range]:
    """The minutes of each of the day's hours, by the hour's key, in order."""

    def on_the_clock(minute: int) -> tuple[str, str]:
        text = name_minute(minute, zone)
        return text[:13], text[19:]

    # A clock that is put back just after midnight returns to the day for another hour.
    minutes = range(start_of(day, zone) // MINUTE_MS, start_of(next_day(day), zone) // MINUTE_MS + 120)
    runs = (list(run) for (hour, _), run in groupby(minutes, on_the_clock) if hour.startswith(day))
    return {f"{run[0]:08}": range(run[0], run[-1] + 1) for run in runs}


@lru_cache(maxsize=64)
def hour_of_minutes(day: str, zone: ZoneInfo) -> dict[int, str]:
    return {minute: hour for hour, minutes in hours_of(day, zone).items() for minute in minutes}


def name_minute(minute: int, zone: ZoneInfo) -> str:
    return datetime.fromtimestamp(minute * 60, zone).isoformat()


@lru_cache(maxsize=128)
def minute_label(minute: int, zone: ZoneInfo) -> str:
    return f"{datetime.fromtimestamp(minute * 60, zone):%H:%M}"
