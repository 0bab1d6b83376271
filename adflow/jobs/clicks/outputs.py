"""The click job's Redis keys and SQL tables. The files in tables/mysql create the tables."""

from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any
from zoneinfo import ZoneInfo

from adflow.engine.state.table import split_key
from adflow.jobs.clicks.bills.ads import NO_TERMS, Terms
from adflow.jobs.clicks.bills.amounts import Amounts
from adflow.jobs.clicks.bills.pricing import REASONS, TERMS
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.mysql_black_list import take_inserted_bans
from adflow.jobs.clicks.redis_last_hour import LastHour
from adflow.jobs.clicks.store import USER_ADS
from adflow.jobs.clicks.tables import (
    AD_DAYS,
    AD_PUBLISHERS,
    COUNTS,
    DAY_TOTALS,
    TOP_ADS,
    TREND,
    USERS,
)
from adflow.outputs.mysql.connection import SqlRow
from adflow.outputs.mysql.tables import SqlTable
from adflow.outputs.redis.keys import RedisKey, ranking
from adflow.settings import Settings


def build(settings: Settings) -> list[RedisKey | SqlTable]:
    return [
        RedisKey("area:ads:count", "hash", TOP_ADS, partial(_region, "area"), ranking),
        RedisKey("province:ads:count", "hash", TOP_ADS, partial(_region, "province"), ranking),
        LastHour("last:ads:hour:count", "hash", TREND, weight=8),
        RedisKey("ads:blacklist", "set", USERS, lambda user: user, lambda row: row["banned_from"] or None),
        SqlTable(
            "black_list",
            USERS,
            ("userid",),
            ("source",),
            lambda user, row: [(user, "adflow")] if row["banned_from"] else [],
            scope="userid = %s AND source IN ('adflow', 'taken')",
            ours="source = 'adflow'",
            intake=take_inserted_bans,
        ),
        SqlTable(
            "tmp_advclick_count", USER_ADS, ("date", "userid", "advid"), ("click_count",), _user_ad, weight=2
        ),
        SqlTable(
            "ad_stat", COUNTS, ("date", "ad_id", "province", "city"), ("click_count", "invalid_count"), _count
        ),
        SqlTable(
            "ad_bill",
            AD_DAYS,
            ("date", "ad_id"),
            ("advertiser", "campaign", "name", "gross", "valid", "invalid", "amount", "waived", "unpriced"),
            _bill,
        ),
        SqlTable(
            "ad_reason",
            AD_DAYS,
            ("date", "ad_id", "reason"),
            ("invalid_count", "waived"),
            _reasons,
            scope="`date` = %s AND ad_id = %s",
        ),
        SqlTable(
            "ad_publisher",
            AD_PUBLISHERS,
            ("date", "ad_id", "publisher"),
            ("click_count", "invalid_count"),
            _publisher,
        ),
        SqlTable("ad_day", DAY_TOTALS, ("date",), ("gross", "valid", "invalid", "final"), _day),
        SqlTable(
            "ad_province_top3",
            TOP_ADS,
            ("date", "province", "position"),
            ("ad_id", "click_count"),
            _top_ads,
            scope="`date` = %s AND province = %s",
            scope_arguments=_top_ads_scope,
            weight=3,
        ),
        SqlTable(
            "ad_click_trend",
            TREND,
            ("date", "ad_id", "utc_minute"),
            ("hour", "minute", "click_count"),
            partial(_trend, settings.zone),
            scope="`date` = %s AND ad_id = %s AND utc_minute BETWEEN %s AND %s",
            scope_arguments=_trend_scope,
            difference=_changed_minutes,
            weight=20,
        ),
    ]


def _region(wanted: str, day: str, kind: str, region: str) -> str | None:
    return region if kind == wanted else None


def _user_ad(key: str, row: list[Any]) -> list[SqlRow]:
    """The log may still hold rows of an earlier format, which go on after the count, or have none."""
    clicks, *_ = row
    return [] if clicks is None else [(*split_key(key), clicks)]


def _count(key: str, row: list[int]) -> list[SqlRow]:
    gross, invalid = row
    return [(*split_key(key), gross - invalid, invalid)]


def _bill(key: str, row: list[Any]) -> list[SqlRow]:
    advertiser, campaign, name, _ = row[TERMS] or NO_TERMS
    line = _amounts(row).describe()
    numbers = (line["gross"], line["valid"], line["invalid"], _money(line["amount"]), _money(line["waived"]))
    return [(*split_key(key), advertiser or UNKNOWN, campaign, name, *numbers, line["unpriced"])]


def _reasons(key: str, row: list[Any]) -> list[SqlRow]:
    lines = _amounts(row).describe_reasons()
    return [(*split_key(key), line["reason"], line["invalid"], _money(line["waived"])) for line in lines]


def _amounts(row: list[Any]) -> Amounts:
    amounts = Amounts()
    amounts.add_clicks(row[REASONS], Terms(*row[TERMS] or NO_TERMS).cpc)
    return amounts


def _money(amount: str) -> Decimal:
    """With all six places, as the column gives it back."""
    return Decimal(f"{Decimal(amount):.6f}")


def _publisher(key: str, reasons: dict[str, int]) -> list[SqlRow]:
    valid = reasons.get("", 0)
    return [(*split_key(key), valid, sum(reasons.values()) - valid)]


def _day(day: str, row: Any) -> list[SqlRow]:
    return [(day, row["gross"], row["gross"] - row["invalid"], row["invalid"], int(row["final"]))]


def _top_ads(key: str, ads: list[Any]) -> list[SqlRow]:
    day, kind, region = split_key(key)
    return [(day, region, position, *ad) for position, ad in enumerate(ads, 1) if kind == "province"]


def _top_ads_scope(parts: list[str]) -> SqlRow | None:
    day, kind, region = parts
    return (day, region) if kind == "province" else None


@lru_cache(maxsize=1 << 14)
def _utc_text(minute: int) -> str:
    return f"{datetime.fromtimestamp(minute * 60, UTC):%Y-%m-%d %H:%M:%S}"


@lru_cache(maxsize=256)
def _minutes_of(hour: int, zone: ZoneInfo) -> list[tuple[str, int, int]]:
    local = {minute: datetime.fromtimestamp(minute * 60, zone) for minute in range(hour * 60, hour * 60 + 60)}
    return [(_utc_text(minute), time.hour, time.minute) for minute, time in local.items()]


def _trend(zone: ZoneInfo, key: str, counts: list[int]) -> list[SqlRow]:
    day, hour, ad = split_key(key)
    minutes = _minutes_of(int(hour), zone)
    return [(day, ad, *minute, clicks) for minute, clicks in zip(minutes, counts, strict=True) if clicks]


def _trend_scope(parts: list[str]) -> SqlRow:
    day, hour, ad = parts
    return day, ad, _utc_text(int(hour) * 60), _utc_text(int(hour) * 60 + 59)


def _changed_minutes(before: list[int], counts: list[int]) -> list[int] | None:
    """The hour with 0 for each unchanged minute. None if a minute has become 0, as its SQL row must go."""
    if any(old and not new for old, new in zip(before, counts, strict=True)):
        return None
    return [0 if new == old else new for old, new in zip(before, counts, strict=True)]
