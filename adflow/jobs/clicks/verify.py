"""Counts the click topic again, in SQL and not by the job's rules, and compares the tables with that.

Each number gets a lower and an upper bound, which are equal unless traffic touched it during the check.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from adflow.admin.offset_snapshot import CUT_TABLES, OffsetSnapshot
from adflow.admin.replica import ChangelogReplica
from adflow.engine.days.dates import MINUTE_MS, day_of_minute
from adflow.engine.state.table import Table, join_key, split_key
from adflow.formats.records import Layout
from adflow.jobs.clicks.schema import CLICK
from adflow.jobs.clicks.tables import COUNTS, DAY_TOTALS, LEDGER, OFFENCES, TOP_ADS, TREND, USERS
from adflow.jobs.clicks.verdict import BanState
from adflow.outputs.findings import Check, Difference
from adflow.outputs.redis.keys import minute_label

RECOUNT_TABLES = (*CUT_TABLES, COUNTS, DAY_TOTALS, LEDGER, TOP_ADS, TREND)

# By name: the table that holds the number, what it counts, and the parts of its key after the day.
_NUMBERS: dict[str, tuple[Table, str, tuple[str, ...]]] = {
    "day gross": (DAY_TOTALS, "gross", ()),
    "day valid": (DAY_TOTALS, "valid", ()),
    "gross": (COUNTS, "gross", ("ad", "province", "city")),
    "valid": (COUNTS, "valid", ("ad", "province", "city")),
    "minute": (TREND, "valid", ("ad", "minute")),
    "rank": (TOP_ADS, "valid", ("province", "position")),
    "ranked ad": (TOP_ADS, "valid", ("province", "ad")),
    "offence": (OFFENCES, "offences", ("user", "ad")),
}
_TABLES = """
CREATE TABLE clicks (day, minute, province, city, user, ad, sure, valid);
CREATE TABLE stored (name, day, key, number);
CREATE TABLE bounds (name, day, key, low, high);
"""
# A click that is on its way counts as valid until the news that it is not has caught up with it.
_VALID = "sum(sure AND valid IS 1) AS valid_low, sum(NOT sure OR valid IS NOT 0) AS valid_high"
_COUNT = f"""
CREATE TABLE cities AS
    SELECT day, ad, province, city, sum(sure) AS low, count(*) AS high, {_VALID}
    FROM clicks GROUP BY day, ad, province, city;
CREATE TABLE provinces AS
    SELECT day, province, ad, sum(valid_low) AS low, sum(valid_high) AS high
    FROM cities GROUP BY day, province, ad;
INSERT INTO bounds SELECT 'day gross', day, '', sum(low), sum(high) FROM cities GROUP BY day;
INSERT INTO bounds SELECT 'day valid', day, '', sum(valid_low), sum(valid_high) FROM cities GROUP BY day;
INSERT INTO bounds SELECT 'gross', day, ad || '\t' || province || '\t' || city, low, high FROM cities;
INSERT INTO bounds
    SELECT 'valid', day, ad || '\t' || province || '\t' || city, valid_low, valid_high FROM cities;
INSERT INTO bounds SELECT 'minute', day, ad || '\t' || minute, {_VALID} FROM clicks GROUP BY day, ad, minute;
INSERT INTO bounds SELECT 'ranked ad', day, province || '\t' || ad, low, high FROM provinces
    WHERE (day, province || '\t' || ad) IN (SELECT day, key FROM stored WHERE name = 'ranked ad');
INSERT INTO bounds SELECT 'rank', day, province || '\t' || position, low, high FROM (
    SELECT day, province, low, 0 AS high,
        row_number() OVER (PARTITION BY day, province ORDER BY low DESC) AS position FROM provinces
    UNION ALL
    SELECT day, province, 0, high, row_number() OVER (PARTITION BY day, province ORDER BY high DESC)
    FROM provinces
) WHERE position = 1
    OR (day, province || '\t' || position) IN (SELECT day, key FROM stored WHERE name = 'rank');
"""
_COUNT_OFFENCES = """
INSERT INTO bounds SELECT 'offence', day, user || '\t' || ad, sum(sure) > :threshold, 1
FROM clicks GROUP BY day, user, ad HAVING count(*) > :threshold
"""
_COMPARE = """
CREATE TABLE compared AS
SELECT name, day, key, sum(low) AS low, sum(high) AS high, sum(number) AS number FROM (
    SELECT name, day, key, low, high, 0 AS number FROM bounds
    UNION ALL SELECT name, day, key, 0, 0, number FROM stored
) GROUP BY day, name, key
"""
_SURPLUS = """
SELECT ? - (SELECT count(*) FROM clicks), total(number - high)
FROM compared WHERE name = 'gross' AND number > high
"""


async def recount(mirror: ChangelogReplica, check: Check) -> None:
    await mirror.catch_up()
    cut = OffsetSnapshot(mirror)
    await cut.drain()
    mirror.sql.executescript(_TABLES)
    mirror.sql.executemany("INSERT INTO stored VALUES (?, ?, ?, ?)", _stored_numbers(mirror))
    ever_counted = sum(gross for stage, (gross, _) in mirror.rows(LEDGER) if stage == "rank")
    await cut.finish()
    gone = await _load_clicks(mirror, cut, check)
    mirror.sql.executescript(_COUNT)
    if cut.threshold is not None:
        mirror.sql.execute(_COUNT_OFFENCES, {"threshold": cut.threshold})
    mirror.sql.execute(_COMPARE)
    # In all, and by what the days hold now: the first covers expired days, the second any one wrong row.
    surplus = max(mirror.sql.execute(_SURPLUS, [ever_counted]).fetchone())
    _compare_numbers(mirror, cut, check, excused=gone > 0 and surplus <= gone)
    _compare_bans(mirror, cut, check)


def _stored_numbers(mirror: ChangelogReplica) -> Iterator[tuple[str, str, str, int]]:
    for day, row in mirror.rows(DAY_TOTALS):
        yield "day gross", day, "", row["gross"]
        yield "day valid", day, "", row["gross"] - row["invalid"]
    for key, (gross, invalid) in mirror.rows(COUNTS):
        day, _, rest = key.partition("\t")
        yield "gross", day, rest, gross
        yield "valid", day, rest, gross - invalid
    for key, counts in mirror.rows(TREND):
        day, hour, ad = split_key(key)
        yield from (("minute", day, f"{ad}\t{m}", n) for m, n in enumerate(counts, int(hour) * 60) if n)
    for key, ads in mirror.rows(TOP_ADS):
        day, kind, province = split_key(key)
        for position, (ad, clicks) in enumerate(ads if kind == "province" else (), 1):
            yield "rank", day, join_key(province, str(position)), clicks
            yield "ranked ad", day, join_key(province, ad), clicks
    for key, _ in mirror.rows(OFFENCES):
        user, day, ad = split_key(key)
        yield "offence", day, join_key(user, ad), 1


async def _load_clicks(mirror: ChangelogReplica, cut: OffsetSnapshot, check: Check) -> float:
    """Fill `clicks`, and give the most clicks that the workers may have read and Kafka no longer has."""
    app, zone = mirror.app, mirror.app.settings.zone
    partitions = cut.maybe_counted.keys() & await app.partitions(app.settings.click_topic)
    starts, ends = await app.starts(partitions), await app.ends(partitions)
    gone, spans = math.inf if cut.earlier_topics else 0, {}
    for partition, end in cut.maybe_counted.items():
        first = cut.firsts.get(partition, 0)
        start = max(first, starts[partition]) if end <= ends.get(partition, -1) else end
        spans[partition] = start
        gone += start - first
    layout, now_ms, unreadable = Layout(CLICK, app.settings), int(time.time() * 1000), 0
    async for partition, records in app.read(spans, cut.maybe_counted):
        number, counted = partition.partition, cut.counted.get(partition, 0)
        rejected, replaying = cut.rejected[number], cut.replaying[number]
        records = [record for record in records if record.offset not in rejected]
        offsets = [record.offset for record in records]
        chunk = layout.parse(partition.topic, number, offsets, [record.value for record in records], now_ms)
        unreadable += len(chunk.rejects)
        rows = []
        for index, (time_ms, province, city, user, ad) in zip(chunk.accepted, chunk.rows, strict=True):
            minute, offset = time_ms // MINUTE_MS, offsets[index]
            day, sure = day_of_minute(minute, zone), offset < counted and offset not in replaying
            rows.append((day, minute, province, city, user, ad, sure, cut.verdict(day, user, ad)))
        mirror.sql.executemany("INSERT INTO clicks VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
    if unreadable:
        check.notes.append(
            f"{unreadable:,} records are no listed rejects, yet cannot be read with this command's settings; "
            "give it the workers' ADFLOW_CLICK_FIELDS, ADFLOW_SEPARATOR and ADFLOW_TIME_FORMAT."
        )
    if cut.earlier_topics:
        check.notes.append(f"The workers have also read {', '.join(sorted(cut.earlier_topics))}.")
    return gone


def _compare_numbers(mirror: ChangelogReplica, cut: OffsetSnapshot, check: Check, *, excused: bool) -> None:
    """A number above its bounds is `excused` if the clicks that have left Kafka can account for all such."""
    offence_days = cut.open_days if cut.threshold is not None else set()
    check.compared, moving, partial_days = 0, 0, set()
    for name, day, key, low, high, number in mirror.sql.execute("SELECT * FROM compared"):
        if day not in (offence_days if name == "offence" else cut.days):
            continue
        check.compared += 1
        moving += low != high
        if number > high and excused:
            partial_days.add(day)
        elif not low <= number <= high:
            table, counted, parts = _NUMBERS[name]
            row: dict[str, Any] = {"day": day, **dict(zip(parts, split_key(key), strict=False))}
            if "minute" in row:
                row["minute"] = minute_label(int(row["minute"]), mirror.app.settings.zone)
            expected = low if low == high else f"{low} to {high}"
            check.add(Difference(table.name, row, {counted: expected}, {counted: number}))
    if moving:
        check.notes.append(f"{moving:,} numbers were changing, and were held to the range that they passed.")
    if partial_days:
        check.notes.append(
            f"Kafka no longer has all the clicks of {', '.join(sorted(partial_days))}, "
            "so there the tables were only checked to miss none of those that it has."
        )


def _compare_bans(mirror: ChangelogReplica, cut: OffsetSnapshot, check: Check) -> None:
    offence_days = defaultdict(list)
    for key, _ in mirror.rows(OFFENCES):
        user, day, _ = split_key(key)
        offence_days[user].append(day)
    ban_states = dict(mirror.rows(USERS))
    for user in sorted({*ban_states, *offence_days} - cut.unsettled_users):
        ban_state = BanState(**ban_states.get(user, {}))
        expected, found = ban_state.ban_day(offence_days[user]), ban_state.banned_from
        if expected != found:
            check.add(
                Difference(USERS.name, {"user": user}, {"banned_from": expected}, {"banned_from": found})
            )
