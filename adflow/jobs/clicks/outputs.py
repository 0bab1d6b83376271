"""The click job's Redis keys and SQL tables. The files in tables/mysql create the tables."""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache, partial
from time import time
from typing import Any
from zoneinfo import ZoneInfo

import orjson

from adflow.admin.replica import ChangelogReplica
from adflow.engine.days.dates import day_of_minute
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.formats.cells import parse_id
from adflow.jobs.clicks import channels, events, tables
from adflow.jobs.clicks.adjustments import ADJUSTMENT_LINES
from adflow.jobs.clicks.ads import NO_TERMS
from adflow.jobs.clicks.bills import REASONS, TERMS, amounts_of, as_money, with_costs
from adflow.jobs.clicks.channels import Command
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.store import USER_ADS
from adflow.jobs.clicks.trend import minute_label, read_series
from adflow.jobs.clicks.verdict import FIRST_DAY
from adflow.outputs.mysql.connection import Database, SqlRow, placeholders
from adflow.outputs.mysql.tables import SqlTable
from adflow.outputs.output import Cell
from adflow.outputs.redis.keys import Entry, RedisKey, SlidingHash, ranking
from adflow.outputs.sink import log
from adflow.runtime.context import TaskContext
from adflow.settings import Settings

_ROWS_BETWEEN_YIELDS = 2000

_INTAKE_ROWS = 2000
# A taken row that nothing has replaced by then was spelled differently, or was overruled by an unban.
_TAKEN_S = 30

_BILLED = ("gross", "valid", "invalid", "amount", "waived", "unpriced")
_ABOUT_ADJUSTMENT = ("kind", "made_utc", "actor", "reason")
_ADD_OWN_COSTS = (
    "ALTER TABLE ad_publisher ADD COLUMN own_cost_count BIGINT NOT NULL DEFAULT 0, "
    "ADD COLUMN own_cost DECIMAL(30, 6) NOT NULL DEFAULT 0"
)


def build(settings: Settings) -> list[RedisKey | SqlTable]:
    return [
        RedisKey("area:ads:count", "hash", tables.TOP_ADS, partial(_region, "area"), ranking),
        RedisKey("province:ads:count", "hash", tables.TOP_ADS, partial(_region, "province"), ranking),
        LastHour("last:ads:hour:count", "hash", tables.TREND, weight=8),
        RedisKey(
            "ads:blacklist", "set", tables.USERS, lambda user: user, lambda row: row["banned_from"] or None
        ),
        SqlTable(
            "black_list",
            tables.USERS,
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
            "ad_stat",
            tables.COUNTS,
            ("date", "ad_id", "province", "city"),
            ("click_count", "invalid_count"),
            _count,
        ),
        SqlTable(
            "ad_bill",
            tables.AD_DAYS,
            ("date", "ad_id"),
            ("advertiser", "campaign", "name", *_BILLED, "cpc"),
            _bill,
            migrations=["ALTER TABLE ad_bill ADD COLUMN cpc DECIMAL(30, 6)"],
        ),
        SqlTable(
            "ad_reason",
            tables.AD_DAYS,
            ("date", "ad_id", "reason"),
            ("invalid_count", "waived"),
            _reasons,
            scope="`date` = %s AND ad_id = %s",
        ),
        SqlTable(
            "ad_publisher",
            tables.AD_PUBLISHERS,
            ("date", "ad_id", "publisher"),
            ("click_count", "invalid_count", "own_cost_count", "own_cost"),
            _publisher,
            migrations=[_ADD_OWN_COSTS],
        ),
        SqlTable(
            "ad_adjustment",
            ADJUSTMENT_LINES,
            ("number", "date", "line"),
            ("ad_id", "advertiser", "campaign", "name", "clicks", "amount", *_ABOUT_ADJUSTMENT),
            _adjustment,
            day_part=1,
        ),
        SqlTable(
            "ad_impression",
            events.IMPRESSIONS,
            ("date", "ad_id", "publisher", "utc_hour"),
            ("hour", "impression_count"),
            partial(_impressions, settings.zone),
            scope="`date` = %s AND ad_id = %s AND publisher = %s",
            difference=_changed_hours,
            weight=8,
        ),
        SqlTable("ad_day", tables.DAY_TOTALS, ("date",), ("gross", "valid", "invalid", "final"), _day),
        SqlTable(
            "ad_province_top3",
            tables.TOP_ADS,
            ("date", "province", "position"),
            ("ad_id", "click_count"),
            _top_ads,
            scope="`date` = %s AND province = %s",
            scope_arguments=_top_ads_scope,
            weight=3,
        ),
        SqlTable(
            "ad_click_trend",
            tables.TREND,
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
    return [(*split_key(key), gross - invalid, invalid)] if gross else []


def _bill(key: str, row: list[Any]) -> list[SqlRow]:
    if not row[REASONS]:
        return []
    advertiser, campaign, name, cpc = row[TERMS] or NO_TERMS
    line, names = amounts_of(row).describe(), (advertiser or UNKNOWN, campaign, name)
    numbers = (line["gross"], line["valid"], line["invalid"], _money(line["amount"]), _money(line["waived"]))
    return [(*split_key(key), *names, *numbers, line["unpriced"], cpc and _money(cpc))]


def _reasons(key: str, row: list[Any]) -> list[SqlRow]:
    lines = amounts_of(row).describe_reasons()
    return [(*split_key(key), line["reason"], line["invalid"], _money(line["waived"])) for line in lines]


def _money(amount: str) -> Decimal:
    """With all six places, as the column gives it back."""
    return Decimal(f"{Decimal(amount):.6f}")


def _publisher(key: str, row: dict[str, Any]) -> list[SqlRow]:
    reasons = with_costs(row)
    valid, with_cost, micros = reasons.pop("", (0, 0, "0"))
    invalid = sum(clicks for clicks, _, _ in reasons.values())
    return [(*split_key(key), valid, invalid, with_cost, Decimal(micros).scaleb(-6))] if row else []


def _adjustment(key: str, row: dict[str, Any]) -> list[SqlRow]:
    number, day, first = split_key(key)
    made_utc = f"{datetime.fromtimestamp(row['time_ms'] // 1000, UTC):%Y-%m-%d %H:%M:%S}"
    about = (row["kind"], made_utc, row["actor"], row["reason"])
    lines = enumerate(row["lines"], int(first) + 1)
    return [
        (int(number), day, n, *cells, _money(as_money(int(micros))), *about) for n, (*cells, micros) in lines
    ]


def _day(day: str, row: Any) -> list[SqlRow]:
    if not row["gross"]:
        return []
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


def _impressions(zone: ZoneInfo, key: str, hours: dict[str, int]) -> list[SqlRow]:
    return [
        (*split_key(key), _utc_text(int(minute)), datetime.fromtimestamp(int(minute) * 60, zone).hour, count)
        for minute, count in hours.items()
    ]


def _changed_hours(before: dict[str, int], hours: dict[str, int]) -> dict[str, int] | None:
    """None if an hour has been cleared, as its SQL row must go."""
    if before.keys() - hours.keys():
        return None
    return {minute: count for minute, count in hours.items() if before.get(minute) != count}


def _changed_minutes(before: list[int], counts: list[int]) -> list[int] | None:
    """The hour with 0 for each unchanged minute. None if a minute has become 0, as its SQL row must go."""
    if any(old and not new for old, new in zip(before, counts, strict=True)):
        return None
    return [0 if new == old else new for old, new in zip(before, counts, strict=True)]


class LastHour(SlidingHash):
    """The Redis hash of each ad's last 60 minutes. It is made from the trend's rows, which are hours."""

    async def due(self, fields: Collection[str], context: TaskContext, minute: int) -> list[str]:
        """One key for each of this worker's ads that the hash shows or should show."""
        ads, hours = set(fields), _hours(minute, context.settings.zone)
        for shard in context.shards:
            for hour in hours:
                for count, (key, _) in enumerate(context.view(shard).rows(tables.TREND).scan(*hour), 1):
                    ads.add(_ad_of(key))
                    if count % _ROWS_BETWEEN_YIELDS == 0:
                        await asyncio.sleep(0)
        partitions = context.settings.partitions
        return [join_key(*max(hours), ad) for ad in ads if shard_of(ad, partitions) in context.stores]

    def changed(self, rows: Mapping[str, Any], context: TaskContext, minute: int) -> Iterator[Entry]:
        """An ad's 60 minutes span rows that may not have changed, so they are read from the tables."""
        settings = context.settings
        shown = tuple(join_key(*hour, "") for hour in _hours(minute, settings.zone))
        labels = [minute_label(each, settings.zone) for each in range(minute - 59, minute + 1)]
        by_shard: dict[int, list[str]] = {}
        for ad in {_ad_of(key) for key in rows if key.startswith(shown)}:
            by_shard.setdefault(shard_of(ad, settings.partitions), []).append(ad)
        for shard, ads in by_shard.items():
            counts = dict(read_series(context.view(shard), minute, sorted(ads)))
            for ad in ads:
                minutes = zip(labels, counts[ad], strict=True) if ad in counts else ()
                yield Entry("", ad, ranking([(label, clicks) for label, clicks in minutes if clicks]))

    def found(self, name: str, field: str, text: str) -> list[Cell]:
        """Each minute is compared by itself, since an ad's minutes come from rows that change separately."""
        try:
            cells = [_cell(name, field, *pair) for shown in orjson.loads(text) for pair in shown.items()]
        except (ValueError, TypeError, AttributeError):
            cells = []
        return cells or super().found(name, field, text)

    def allowed(self, replica: ChangelogReplica, minutes: tuple[int, int]) -> Iterator[Cell]:
        settings, (earliest, latest) = replica.app.settings, minutes
        for key, versions in replica.versions(tables.TREND):
            _, hour, ad = split_key(key)
            for minute in range(max(earliest - 59, int(hour) * 60), min(latest + 1, int(hour) * 60 + 60)):
                counts = {version[minute % 60] if version else 0 for version in versions}
                # A minute at either end may or may not have been in the window when the hash was written.
                if not latest - 59 <= minute <= earliest:
                    counts.add(0)
                if any(counts):
                    label = minute_label(minute, settings.zone)
                    yield from (_cell(settings.redis_prefix + self.name, ad, label, n) for n in counts)


def _hours(last_minute: int, zone: ZoneInfo) -> set[tuple[str, str]]:
    """The day and hour of each `trend` row that the sliding hour touches."""
    minutes = range(last_minute - 59, last_minute + 1)
    return {(day_of_minute(minute, zone), tables.hour_key(minute // 60)) for minute in minutes}


def _ad_of(key: str) -> str:
    _, _, ad = split_key(key)
    return ad


def _cell(name: str, ad: str, label: str, clicks: int) -> Cell:
    return Cell(name, {"field": ad, "minute": label}, {"clicks": clicks} if clicks else None)


async def take_inserted_bans(database: Database, context: TaskContext) -> None:
    """Turn each row that another program has inserted into `black_list` into one ban.

    Such a row is `new` until its command is safe in Kafka, and `taken` until adflow's own row replaces it.
    A crash in between sends the command again under the same id, which does nothing, even after an unban.
    """
    # New rows are found by their source and not by the highest id seen, since ids may commit out of order.
    while rows := await database.run(
        "SELECT id, userid, changed, TIMESTAMPDIFF(MICROSECOND, changed, NOW(6)) DIV 1000 FROM black_list "
        f"WHERE source = 'new' ORDER BY id LIMIT {_INTAKE_ROWS}"
    ):
        # MySQL, unlike MariaDB, leaves an invisible column's time at zero if an INSERT names no columns.
        if untimed := [id_ for id_, _, _, age_ms in rows if age_ms is None]:
            await _mark(database, untimed, "new")
        else:
            await _take(database, context, rows)
    replaced = await database.run(
        "SELECT id FROM black_list AS taken WHERE source = 'taken' "
        f"AND (changed < NOW(6) - INTERVAL {_TAKEN_S} SECOND "
        "OR EXISTS (SELECT 1 FROM black_list WHERE userid = taken.userid AND source = 'adflow')) "
        f"LIMIT {_INTAKE_ROWS}"
    )
    if ids := [id_ for (id_,) in replaced]:
        await database.run(
            f"DELETE FROM black_list WHERE source = 'taken' AND id IN ({placeholders(len(ids))})", ids
        )


async def _take(database: Database, context: TaskContext, rows: list[SqlRow]) -> None:
    now_ms = int(time() * 1000)
    commands: dict[int, list[Command]] = {}
    outcomes: dict[str, list[int]] = {}
    for id_, text, inserted, age_ms in rows:
        user = _user(text)
        outcomes.setdefault("taken" if user else "refused", []).append(id_)
        if user:
            command = Command(
                # The id includes the time, since a table that was emptied or made again repeats its ids.
                id=f"black_list {id_} {inserted}",
                user=user,
                action="ban",
                reason="Inserted into MySQL's black_list",
                time_ms=now_ms - max(age_ms, 0),  # MySQL's clock may differ from ours.
                day=FIRST_DAY,
                unless_banned=True,
                bulk=True,
                source="mysql",
            )
            commands.setdefault(shard_of(user, context.settings.partitions), []).append(command)
    for shard, items in commands.items():
        await context.send(channels.COMMANDS, shard, items)
    for source, ids in outcomes.items():
        await _mark(database, ids, source)
    if refused := outcomes.get("refused"):
        log.warning(
            "%d rows inserted into black_list ban nobody, as their userid is empty or no usable id; "
            "SELECT userid, source FROM black_list shows them as refused",
            len(refused),
        )


async def _mark(database: Database, ids: list[int], source: str) -> None:
    await database.run(
        "UPDATE black_list SET source = %s, changed = NOW(6) "
        f"WHERE source = 'new' AND id IN ({placeholders(len(ids))})",
        (source, *ids),
    )


def _user(text: str) -> str:
    try:
        return parse_id(text)
    except ValueError:
        return ""
