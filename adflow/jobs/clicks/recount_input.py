"""Reads the click topic into SQL for `verify`: what the workers have accepted, and Kafka still has."""

import math
import sqlite3
from collections.abc import Iterable
from decimal import Decimal
from itertools import repeat
from typing import NamedTuple

import orjson

from adflow.admin.app import Offsets
from adflow.admin.replica import ChangelogReplica
from adflow.engine.days.dates import MINUTE_MS, day_of_minute
from adflow.formats.decoder import decoder_for
from adflow.jobs.clicks.click import UNKNOWN
from adflow.jobs.clicks.offset_snapshot import OffsetSnapshot
from adflow.jobs.clicks.recount_fields import AD, TIME, USER, Click, as_click
from adflow.jobs.clicks.schema import CLICK
from adflow.jobs.clicks.verdict import is_shared
from adflow.outputs.findings import Check
from adflow.runtime.decoding import framed_values
from adflow.runtime.kafka.log_identity import compare_logs
from adflow.runtime.kafka.reader import reading

# A row is a click with its exact copies. It is `sure` if the tables must hold it, and may be counted `most`
# times. Rows of one `series` have the same id, user and ad.
# `banned` and `allowed` are its user's standing on its day, or NULL where the tables may go by either.
# The cost is in millionths.
CLICK_TABLES = """
CREATE TABLE clicks (
    day, minute, time_ms, province, city, user, ad, publisher, further, identity, banned, allowed,
    sure, sure_records, cost, series, records DEFAULT 1, most DEFAULT 1, valid DEFAULT 1
);
CREATE UNIQUE INDEX by_identity ON clicks (identity) WHERE identity NOT NULL;
CREATE TABLE own_fields (name PRIMARY KEY) WITHOUT ROWID;
"""
_ADD = """
INSERT INTO clicks (
    day, minute, time_ms, province, city, user, ad, publisher, further, identity, banned, allowed,
    sure, sure_records, cost, series
) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (identity) WHERE identity NOT NULL DO UPDATE
SET records = records + 1, sure_records = sure_records + excluded.sure, sure = sure OR excluded.sure
"""
# Of copies that differ in another field the first to arrive is the click, and the topic does not tell which.
DOUBT_COPIES = """
UPDATE clicks SET sure = 0 WHERE (series, time_ms) IN (
    SELECT series, time_ms FROM clicks WHERE series NOT NULL GROUP BY series, time_ms HAVING count(*) > 1
)
"""


class Accepted(NamedTuple):
    click: Click
    day: str
    sure: bool
    banned: bool | None
    allowed: bool | None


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


async def load_clicks(
    replica: ChangelogReplica, snapshot: OffsetSnapshot, check: Check, now_ms: int
) -> float:
    """Fill `clicks`, and give the most clicks that the workers may have read and Kafka no longer has."""
    app, zone = replica.app, replica.app.settings.zone
    replica.sql.executescript(CLICK_TABLES)
    starts, ends, gone = await _find_range(replica, snapshot, check)
    decoder, unreadable = decoder_for(CLICK, app.settings), 0
    async for partition, records in app.read(starts, ends):
        number, counted = partition.partition, snapshot.counted.get(partition, 0)
        rejected, replaying = snapshot.rejected[number], snapshot.replaying[number]
        records = [record for record in records if (record.offset, None) not in rejected]
        values = framed_values(records)
        await decoder.prepare(values)
        chunk = decoder.decode(partition.topic, number, [record.offset for record in records], values, now_ms)
        if gone and any(chunk.lines):
            gone = math.inf  # Each value that is gone may have held any number of clicks.
        located = list(zip(chunk.offsets, chunk.lines or repeat(None), strict=False))
        unreadable += sum(located[index] not in rejected for index, _, _ in chunk.rejects)
        accepted = []
        for index, click in zip(chunk.accepted, map(as_click, chunk.rows), strict=True):
            if located[index] not in rejected:
                offset, day = chunk.offsets[index], day_of_minute(click[TIME] // MINUTE_MS, zone)
                sure = offset < counted and replaying.isdisjoint((located[index], (offset, None)))
                accepted.append(Accepted(click, day, sure, *snapshot.standing(day, click[USER], click[AD])))
        add_clicks(replica.sql, accepted)
    if doubted := replica.sql.execute(DOUBT_COPIES).rowcount:
        check.notes.append(f"{doubted:,} records are copies that differ, so any of them may be the click.")
    if unreadable:
        check.notes.append(
            f"{unreadable:,} records are no listed rejects, yet cannot be read with this command's settings; "
            "give it the workers' ADFLOW_CLICK_FIELDS, ADFLOW_SEPARATOR and ADFLOW_TIME_FORMAT."
        )
    return gone


def add_clicks(sql: sqlite3.Connection, accepted: Iterable[Accepted]) -> None:
    rows, names = [], set[str]()
    for (time_ms, *own, extras), day, sure, banned, allowed in accepted:
        further = {name: value for name, value in sorted(extras.items()) if value} if extras else {}
        names.update(further)
        cost = int(Decimal(further["cost"]).scaleb(6)) if "cost" in further else None
        identity = series = None
        if "id" in further and not is_shared(further["id"]):
            identity, series = orjson.dumps([time_ms, own, further]), orjson.dumps([*own[2:], further["id"]])
        fields = (
            day,
            time_ms // MINUTE_MS,
            time_ms,
            *own,
            further.get("publisher", UNKNOWN),
            orjson.dumps(further),
        )
        rows.append((*fields, identity, banned, allowed, sure, sure, cost, series))
    sql.executemany(_ADD, rows)
    sql.executemany(
        "INSERT OR IGNORE INTO own_fields VALUES (?)", [[name] for name in names if name.startswith("x_")]
    )
