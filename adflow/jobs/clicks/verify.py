"""Counts the click topic again, in SQL and not by the job's rules, and compares the tables with that.

Each number gets a lower and an upper bound, which are equal unless traffic touched it during the check.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from adflow.admin.app import Offsets
from adflow.admin.replica import ChangelogReplica
from adflow.engine.days.dates import MINUTE_MS, day_of_minute
from adflow.engine.state.table import Table, join_key, split_key
from adflow.formats.decoder import decoder_for
from adflow.jobs.clicks.offset_snapshot import SNAPSHOT_TABLES, OffsetSnapshot
from adflow.jobs.clicks.redis_last_hour import minute_label
from adflow.jobs.clicks.schema import CLICK
from adflow.jobs.clicks.tables import COUNTS, DAY_TOTALS, LEDGER, OFFENCES, TOP_ADS, TREND, USERS
from adflow.jobs.clicks.verdict import SHARED_IDS, BanState
from adflow.outputs.findings import Check, Difference
from adflow.runtime.kafka.log_identity import compare_logs
from adflow.runtime.kafka.reader import reading

RECOUNT_TABLES = (*SNAPSHOT_TABLES, COUNTS, DAY_TOTALS, LEDGER, TOP_ADS, TREND)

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
_COUNT_OFFENCES = f"""
INSERT INTO bounds SELECT 'offence', day, user || '\t' || ad, sum(sure) > :threshold, 1
FROM clicks WHERE user NOT IN {SHARED_IDS} GROUP BY day, user, ad HAVING count(*) > :threshold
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


async def recount(replica: ChangelogReplica, check: Check) -> None:
    await replica.catch_up()
    snapshot = OffsetSnapshot(replica)
    await snapshot.drain()
    replica.sql.executescript(_TABLES)
    replica.sql.executemany("INSERT INTO stored VALUES (?, ?, ?, ?)", _stored_numbers(replica))
    ever_counted = sum(gross for stage, (gross, _) in replica.rows(LEDGER) if stage == "rank")
    await snapshot.finish()
    gone = await _load_clicks(replica, snapshot, check)
    replica.sql.executescript(_COUNT)
    if snapshot.threshold is not None:
        replica.sql.execute(_COUNT_OFFENCES, {"threshold": snapshot.threshold})
    replica.sql.execute(_COMPARE)
    # The surplus is taken over all time, to cover expired days, and row by row, to find one wrong row.
    surplus = max(replica.sql.execute(_SURPLUS, [ever_counted]).fetchone())
    _compare_numbers(replica, snapshot, check, excused=gone > 0 and surplus <= gone)
    _compare_bans(replica, snapshot, check)


def _stored_numbers(replica: ChangelogReplica) -> Iterator[tuple[str, str, str, int]]:
    for day, row in replica.rows(DAY_TOTALS):
        yield "day gross", day, "", row["gross"]
        yield "day valid", day, "", row["gross"] - row["invalid"]
    for key, (gross, invalid) in replica.rows(COUNTS):
        day, _, rest = key.partition("\t")
        yield "gross", day, rest, gross
        yield "valid", day, rest, gross - invalid
    for key, counts in replica.rows(TREND):
        day, hour, ad = split_key(key)
        yield from (("minute", day, f"{ad}\t{m}", n) for m, n in enumerate(counts, int(hour) * 60) if n)
    for key, ads in replica.rows(TOP_ADS):
        day, kind, province = split_key(key)
        for position, (ad, clicks) in enumerate(ads if kind == "province" else (), 1):
            yield "rank", day, join_key(province, str(position)), clicks
            yield "ranked ad", day, join_key(province, ad), clicks
    for user, day, ad in _offences(replica):
        yield "offence", day, join_key(user, ad), 1


def _offences(replica: ChangelogReplica) -> Iterator[list[str]]:
    """The user, day and ad of each. Those that release 1 stored for a shared id are only history."""
    keys = (split_key(key) for key, _ in replica.rows(OFFENCES))
    return ([user, day, ad] for user, day, ad in keys if user not in SHARED_IDS)


async def _find_range(
    replica: ChangelogReplica, snapshot: OffsetSnapshot, check: Check
) -> tuple[Offsets, Offsets, float]:
    """The range of what the workers have read and Kafka still has, and how many offsets are gone."""
    app, positions = replica.app, snapshot.maybe_counted
    partitions = positions.keys() & await app.partitions(app.settings.click_topic)
    starts, ends = await app.starts(partitions), await app.ends(partitions)
    logs = await compare_logs(app.admin, {p: snapshot.logs[p].identity(positions[p]) for p in partitions})
    async with reading(app.settings) as reader:
        stable = await reader.offsets(partitions, "end")
    if held := sum(max(0, ends[p] - stable[p]) for p in partitions):
        check.notes.append(f"{held:,} offsets are in or behind an open transaction, and are not counted yet.")
    gone = math.inf if snapshot.earlier_topics else 0
    for partition, position in positions.items():
        first, log = snapshot.firsts.get(partition, 0), snapshot.logs[partition]
        shared_end = logs[partition].shared_end if partition in logs else None
        end = min(position, ends.get(partition, 0), position if shared_end is None else shared_end)
        start = min(max(first, starts.get(partition, 0)), end)
        starts[partition], ends[partition] = start, end
        gone += position - first - (end - start) + log.truncated
        if log.notice:
            check.notes.append(log.notice)
        if end < position:
            check.notes.append(
                f"Kafka no longer has what was read of partition {partition.partition} from offset {end} on."
            )
    if snapshot.earlier_topics:
        check.notes.append(f"The workers have also read {', '.join(sorted(snapshot.earlier_topics))}.")
    return starts, ends, gone


async def _load_clicks(replica: ChangelogReplica, snapshot: OffsetSnapshot, check: Check) -> float:
    """Fill `clicks`, and give the most clicks that the workers may have read and Kafka no longer has."""
    app, zone = replica.app, replica.app.settings.zone
    starts, ends, gone = await _find_range(replica, snapshot, check)
    decoder, now_ms, unreadable = decoder_for(CLICK, app.settings), int(time.time() * 1000), 0
    async for partition, records in app.read(starts, ends):
        number, counted = partition.partition, snapshot.counted.get(partition, 0)
        rejected, replaying = snapshot.rejected[number], snapshot.replaying[number]
        records = [record for record in records if (record.offset, None) not in rejected]
        values = [record.value for record in records]
        await decoder.prepare(values)
        chunk = decoder.decode(partition.topic, number, [record.offset for record in records], values, now_ms)
        if gone and any(chunk.lines):
            gone = math.inf  # Each value that is gone may have held any number of clicks.
        located = list(zip(chunk.offsets, chunk.lines or repeat(None), strict=False))
        unreadable += sum(located[index] not in rejected for index, _, _ in chunk.rejects)
        rows = []
        for index, (time_ms, province, city, user, ad) in zip(chunk.accepted, chunk.rows, strict=True):
            if located[index] in rejected:
                continue
            minute, offset = time_ms // MINUTE_MS, chunk.offsets[index]
            day = day_of_minute(minute, zone)
            sure = offset < counted and replaying.isdisjoint((located[index], (offset, None)))
            rows.append((day, minute, province, city, user, ad, sure, snapshot.verdict(day, user, ad)))
        replica.sql.executemany("INSERT INTO clicks VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
    if unreadable:
        check.notes.append(
            f"{unreadable:,} records are no listed rejects, yet cannot be read with this command's settings; "
            "give it the workers' ADFLOW_CLICK_FIELDS, ADFLOW_SEPARATOR and ADFLOW_TIME_FORMAT."
        )
    return gone


def _compare_numbers(
    replica: ChangelogReplica, snapshot: OffsetSnapshot, check: Check, *, excused: bool
) -> None:
    """A number above its bounds is `excused` if the clicks that have left Kafka can account for all such."""
    offence_days = snapshot.open_days if snapshot.threshold is not None else set()
    check.compared, moving, partial_days = 0, 0, set()
    for name, day, key, low, high, number in replica.sql.execute("SELECT * FROM compared"):
        if day not in (offence_days if name == "offence" else snapshot.days):
            continue
        check.compared += 1
        moving += low != high
        if number > high and excused:
            partial_days.add(day)
        elif not low <= number <= high:
            table, counted, parts = _NUMBERS[name]
            row: dict[str, Any] = {"day": day, **dict(zip(parts, split_key(key), strict=False))}
            if "minute" in row:
                row["minute"] = minute_label(int(row["minute"]), replica.app.settings.zone)
            expected = low if low == high else f"{low} to {high}"
            check.add(Difference(table.name, row, {counted: expected}, {counted: number}))
    if moving:
        check.notes.append(f"{moving:,} numbers were changing, and were held to the range that they passed.")
    if partial_days:
        check.notes.append(
            f"Kafka no longer has all the clicks of {', '.join(sorted(partial_days))}, "
            "so there the tables were only checked to miss none of those that it has."
        )


def _compare_bans(replica: ChangelogReplica, snapshot: OffsetSnapshot, check: Check) -> None:
    offence_days = defaultdict(list)
    for user, day, _ in _offences(replica):
        offence_days[user].append(day)
    ban_states = dict(replica.rows(USERS))
    for user in sorted({*ban_states, *offence_days} - snapshot.unsettled_users):
        ban_state = BanState(**ban_states.get(user, {}))
        expected, found = ban_state.ban_day(offence_days[user]), ban_state.banned_from
        if expected != found:
            check.add(
                Difference(USERS.name, {"user": user}, {"banned_from": expected}, {"banned_from": found})
            )
