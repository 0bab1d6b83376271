"""Calendar days in a time zone. A day is its ISO date, so days compare as text."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from adflow.engine.frames import by_value
from adflow.lazy import np, pl

MINUTE_MS = 60_000
DAY_MS = 86_400_000
_NAMED_DAYS = 4


@lru_cache(maxsize=1 << 16)
def day_of_minute(minute: int, zone: ZoneInfo) -> str:
    return datetime.fromtimestamp(minute * 60, zone).date().isoformat()


def day_of(time_ms: int, zone: ZoneInfo) -> str:
    return day_of_minute(time_ms // MINUTE_MS, zone)


def next_day(day: str) -> str:
    return (date.fromisoformat(day) + timedelta(days=1)).isoformat()


def start_of(day: str, zone: ZoneInfo) -> int:
    """The day's first moment, in epoch milliseconds."""
    return int(datetime.combine(date.fromisoformat(day), time(), zone).timestamp()) * 1000


def name_days(days: Sequence[str]) -> str:
    """Sorted days, for a sentence."""
    return ", ".join(days) if len(days) <= _NAMED_DAYS else f"{len(days):,} days, {days[0]} to {days[-1]}"


def frames_by_day(frame: pl.DataFrame, time_column: str, zone: ZoneInfo) -> dict[str, pl.DataFrame]:
    minutes = frame[time_column].to_numpy() // MINUTE_MS
    if not len(minutes):
        return {}
    first = int(minutes.min())
    offsets = minutes - first
    is_dense = offsets.max() < len(offsets)
    distinct = np.flatnonzero(np.bincount(offsets)) if is_dense else np.unique(offsets)
    day_of_each = [day_of_minute(first + offset, zone) for offset in distinct.tolist()]
    if len(days := sorted(set(day_of_each))) == 1:
        return {days[0]: frame}
    indexes = np.array(days).searchsorted(day_of_each)[distinct.searchsorted(offsets)]
    return {days[index]: part for index, part in by_value(frame, indexes)}
