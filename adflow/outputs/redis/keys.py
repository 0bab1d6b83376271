"""The Redis keys, and what each row of a table puts in them."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import orjson

from adflow.engine.state.table import Table, split_key
from adflow.jobs.clicks.tables import TOP_ADS, USERS
from adflow.jobs.searches.tables import TOP_KEYWORDS
from adflow.settings import JobName


class Key(NamedTuple):
    """A key, less ADFLOW_REDIS_PREFIX. A `daily` one is the start of a key for each day."""

    name: str
    kind: Literal["hash", "set", "string"]
    daily: bool = False
    job: JobName = "clicks"


AREA_TOP = Key("area:ads:count", "hash", daily=True)
PROVINCE_TOP = Key("province:ads:count", "hash", daily=True)
LAST_HOUR = Key("last:ads:hour:count", "hash")
BLACKLIST = Key("ads:blacklist", "set")
SEARCH_TOP = Key("search:top:", "string", daily=True, job="searches")
RESULT_KEYS = (AREA_TOP, PROVINCE_TOP, LAST_HOUR, BLACKLIST, SEARCH_TOP)
PLACES = Key("adflow:places", "hash")


class Entry(NamedTuple):
    """A hash's field, a set's member or a whole string. A member's value is empty; None removes it."""

    key: Key
    day: str
    field: str
    value: str | None

    def command(self, prefix: str) -> tuple[str, ...]:
        name = prefix + self.key.name + self.day
        if self.key.kind == "set":
            return ("SREM" if self.value is None else "SADD", name, self.field)
        if self.key.kind == "hash":
            return ("HSET", name, self.field, self.value) if self.value else ("HDEL", name, self.field)
        return ("SET", name, self.value) if self.value else ("DEL", name)


def _pairs(pairs: Sequence[Sequence[Any]] | None) -> str | None:
    return orjson.dumps([{name: count} for name, count in pairs]).decode() if pairs else None


def _top_ads(key: str, ads: Any) -> Entry:
    day, kind, place = split_key(key)
    return Entry(AREA_TOP if kind == "area" else PROVINCE_TOP, day, place, _pairs(ads))


def _ban(user: str, ban_state: Any) -> Entry:
    return Entry(BLACKLIST, "", user, "" if ban_state and ban_state["banned_from"] else None)


def _top_keywords(day: str, row: Any) -> Entry:
    return Entry(SEARCH_TOP, day, "", _pairs(row and row["keywords"]))


# The entry of a row, or of a deleted row (None).
ENTRY_OF: dict[Table, Callable[[str, Any], Entry]] = {
    TOP_ADS: _top_ads,
    USERS: _ban,
    TOP_KEYWORDS: _top_keywords,
}


def last_hour_entry(ad: str, counts: Sequence[int] | None, last_minute: int, zone: ZoneInfo) -> Entry:
    """`counts` are those of the 60 minutes up to `last_minute`."""
    minutes = zip(_labels(last_minute, zone), counts, strict=True) if counts else ()
    return Entry(LAST_HOUR, "", ad, _pairs([minute for minute in minutes if minute[1]]))


@lru_cache(maxsize=2)
def _labels(last_minute: int, zone: ZoneInfo) -> list[str]:
    return [minute_label(minute, zone) for minute in range(last_minute - 59, last_minute + 1)]


@lru_cache(maxsize=128)
def minute_label(minute: int, zone: ZoneInfo) -> str:
    return f"{datetime.fromtimestamp(minute * 60, zone):%H:%M}"
