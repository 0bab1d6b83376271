"""Reads the click topic into SQL, and judges each day's clicks again with none of the agents' code.

A further click never takes a mark away. So a click is surely marked if it is among the clicks that the tables
surely hold, and may be marked if it is among all that they may hold.
"""

import math
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from ipaddress import ip_network
from itertools import repeat
from typing import Final, NamedTuple
from zoneinfo import ZoneInfo

import orjson

from adflow.admin.app import Offsets
from adflow.admin.findings import Check
from adflow.admin.replica import ChangelogReplica
from adflow.engine.days.dates import MINUTE_MS, day_of_minute, start_of
from adflow.formats.decoder import decoder_for
from adflow.formats.schema import Row
from adflow.jobs.clicks.click import CLICK, UNKNOWN
from adflow.jobs.clicks.places import Places
from adflow.jobs.clicks.rules.matchers import finder, membership
from adflow.jobs.clicks.rules.model import BLACKLIST, RESENT, FieldTest, Rule
from adflow.jobs.clicks.verdict import is_shared
from adflow.jobs.clicks.verify.snapshot import OffsetSnapshot, RulesSnapshot
from adflow.runtime.decoding import framed_values
from adflow.runtime.kafka.reader import reading
from adflow.runtime.positions import compare_logs

# Time, province, city, user and ad, and any further fields.
Click = tuple[int, str, str, str, str, Mapping[str, str | None] | None]
TIME: Final = 0
USER: Final = 3
AD: Final = 4

# A row is a click with its exact copies. It is `sure` if the tables must hold it, and may be counted `most`
# times. Rows of one `series` have the same id, user and ad.
# `banned` and `allowed` are its user's standing on its day, or NULL where the tables may go by either.
# The cost is in millionths. `removed` has a row for each record that `days clear` has removed.
CLICK_TABLES = """
CREATE TABLE clicks (
    day, minute, time_ms, province, city, user, ad, publisher, further, identity, banned, allowed,
    sure, sure_records, cost, series, records DEFAULT 1, most DEFAULT 1, valid DEFAULT 1
);
CREATE UNIQUE INDEX by_identity ON clicks (identity) WHERE identity NOT NULL;
CREATE TABLE removed (sure);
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

RULE_TABLES = """
CREATE INDEX by_day ON clicks (day);
CREATE TABLE seen (click, sure, key, window, value, time_ms, place);
CREATE TABLE marks (click, position, rule, enforced, bans, sure);
"""
_PAGE_CLICKS = 10_000
_FIRST_FIELDS = ("id", "ip", "agent", "publisher", "cost")

# Each gives every click that the rule sees, whether it may be marked, and whether it is surely marked.
_MATCH = "SELECT click, 1 AS maybe, sure FROM seen"
_EARLIER = "ORDER BY time_ms, place, sure DESC, click"
_REPEAT = f"""
SELECT click, time_ms - lag(time_ms) OVER (PARTITION BY key {_EARLIER}) <= :within AS maybe,
    sure AND time_ms - lag(time_ms) OVER (PARTITION BY key, sure {_EARLIER}) <= :within AS sure
FROM seen
"""
_EXCESS = f"""
SELECT click, row_number() OVER (PARTITION BY key, window {_EARLIER}) > :over AS maybe,
    sure AND row_number() OVER (PARTITION BY key, window, sure {_EARLIER}) > :over AS sure
FROM seen
"""
# The value is that of `distinct`, or else the click itself.
_WINDOW = """
SELECT click, high > :over AS maybe, sure AND low > :over AS sure FROM seen JOIN (
    SELECT key, window, count(DISTINCT value) AS high, count(DISTINCT CASE WHEN sure THEN value END) AS low
    FROM seen GROUP BY key, window
) USING (key, window)
"""
_MARK = """
INSERT INTO marks SELECT click, :position, :rule, :enforced, :bans, sure IS 1
FROM ({}) WHERE maybe OR :is_partial
"""
_MARK_RESENT = f"""
INSERT INTO marks
SELECT click, :position, '{RESENT}', 1, 0, (sure AND time_ms > sure_first) IS 1 AND :is_alike
FROM (
    SELECT rowid AS click, sure, time_ms, min(time_ms) OVER copies AS first,
        min(CASE WHEN sure_records THEN time_ms END) OVER copies AS sure_first
    FROM clicks WHERE day = :day AND series NOT NULL WINDOW copies AS (PARTITION BY series)
) WHERE time_ms > first OR :is_partial
"""
_MARK_BANNED = f"""
INSERT INTO marks SELECT rowid, ?, '{BLACKLIST}', 1, 0, sure AND banned IS 1
FROM clicks WHERE day = ? AND banned IS NOT 0
"""
# Where the rules are not known, one that has no name may have marked any click.
_MARK_ALL = "INSERT INTO marks SELECT rowid, 0, NULL, 1, 0, 0 FROM clicks WHERE day = ?"

# `valid` is NULL where the tables may count a click either way. Its reason is the first rule that surely
# marks it, or any before that one which may.
JUDGE = f"""
INSERT INTO bounds SELECT 'rule offence', day, user || '\t' || rule, max(marks.sure), 1
FROM marks JOIN clicks ON clicks.rowid = click WHERE bans GROUP BY day, user, rule;
CREATE TABLE standing_marks AS
    SELECT click, day, ad, publisher, most, cost, position, rule, enforced,
        marks.sure AND (allowed IS 0 OR rule IS '{RESENT}') AS sure
    FROM marks JOIN clicks ON clicks.rowid = click WHERE allowed IS NOT 1 OR rule IS '{RESENT}';
CREATE TABLE firsts (click INTEGER PRIMARY KEY, maybe_first, sure_first);
INSERT INTO firsts SELECT click, min(position), min(CASE WHEN sure THEN position END)
FROM standing_marks WHERE enforced GROUP BY click;
UPDATE clicks
SET valid = (SELECT CASE WHEN sure_first NOT NULL THEN 0 END FROM firsts WHERE click = clicks.rowid)
WHERE rowid IN (SELECT click FROM firsts);
CREATE TABLE reasons AS
    SELECT day, ad, publisher, rule, cost, maybe_first IS sure_first AS low, most AS high
    FROM standing_marks JOIN firsts USING (click)
    WHERE enforced AND rule NOT NULL AND position <= coalesce(sure_first, position);
INSERT INTO bounds SELECT 'rule invalid', day, rule, sum(low), sum(high) FROM reasons GROUP BY day, rule;
INSERT INTO bounds SELECT 'rule marked', day, rule, sum(sure), sum(most)
FROM standing_marks WHERE rule NOT NULL GROUP BY day, rule;
INSERT INTO reasons
SELECT day, ad, publisher, '', cost, sure AND valid IS 1, most - (sure AND valid IS 0) FROM clicks;
INSERT INTO bounds SELECT 'publisher', day, ad || '\t' || publisher || '\t' || rule, sum(low), sum(high)
FROM reasons GROUP BY day, ad, publisher, rule;
INSERT INTO bounds SELECT 'reason', day, ad || '\t' || rule, sum(low), sum(high)
FROM reasons GROUP BY day, ad, rule;
INSERT INTO bounds SELECT 'priced', day, ad || '\t' || rule, sum(low), sum(high)
FROM reasons WHERE cost NOT NULL GROUP BY day, ad, rule;
INSERT INTO bounds SELECT 'publisher priced', day, ad || '\t' || publisher || '\t' || rule,
    sum(low), sum(high)
FROM reasons WHERE cost NOT NULL GROUP BY day, ad, publisher, rule;
"""
# SQLite's integers hold no more. The costs of an app that passes it are not checked.
MAX_COST = 2**62
ADD_COSTS = """
INSERT INTO bounds SELECT 'cost', day, ad || '\t' || rule, sum(low * cost), sum(high * cost)
FROM reasons WHERE cost NOT NULL GROUP BY day, ad, rule;
INSERT INTO bounds SELECT 'publisher cost', day, ad || '\t' || publisher || '\t' || rule,
    sum(low * cost), sum(high * cost)
FROM reasons WHERE cost NOT NULL GROUP BY day, ad, publisher, rule;
"""


def as_click(row: Row) -> Click:
    return row[0], row[1], row[2], row[3], row[4], row[5] if row[5:] else None


def value_of(click: Click, field: str) -> str | None:
    """None where a rule finds no value."""
    _, province, city, user, ad, further = click
    if field in ("province", "city"):
        place = province if field == "province" else city
        return None if place == UNKNOWN else place
    if field == "user":
        return None if is_shared(user) else user
    if field == "subnet":
        ip = value_of(click, "ip")
        return ip and str(ip_network((ip, 64 if ":" in ip else 24), strict=False))
    return ad if field == "ad" else (further or {}).get(field)


def selector(rule: Rule) -> Callable[[Click], bool]:
    """Whether a click passes the rule's `where` and `unless`."""
    where = [(test.field, _compile(test)) for test in rule.where]
    unless = [(test.field, _compile(test)) for test in rule.unless]
    return lambda click: (
        all(passes(value_of(click, field)) for field, passes in where)
        and not any(passes(value_of(click, field)) for field, passes in unless)
    )


def _compile(test: FieldTest) -> Callable[[str | None], bool]:
    field, kind, argument = test
    if kind == "missing":
        return lambda value: (value is None) == argument
    if kind == "in":
        listed, empty = set(argument), UNKNOWN if field in ("province", "city", "publisher") else None
        return lambda value: (value or empty) in listed
    if kind == "known_bot":
        is_bot = finder(argument["patterns"])
        return lambda value: value is not None and is_bot(value) == argument["is_bot"]
    passes = membership(argument) if kind == "in_ranges" else finder(argument)
    return lambda value: value is not None and passes(value)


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
    replica: ChangelogReplica, snapshot: OffsetSnapshot, rules: RulesSnapshot, check: Check, now_ms: int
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
        accepted, removed = [], []
        for index, click in zip(chunk.accepted, map(as_click, chunk.rows), strict=True):
            if located[index] not in rejected:
                offset, day = chunk.offsets[index], day_of_minute(click[TIME] // MINUTE_MS, zone)
                sure = offset < counted and replaying.isdisjoint((located[index], (offset, None)))
                if snapshot.is_removed(day, partition, offset):
                    removed.append([sure])
                    continue
                placed = _with_place(click, rules.places_of(day))
                accepted.append(Accepted(placed, day, sure, *snapshot.standing(day, click[USER], click[AD])))
        add_clicks(replica.sql, accepted)
        replica.sql.executemany("INSERT INTO removed VALUES (?)", removed)
    if doubted := replica.sql.execute(DOUBT_COPIES).rowcount:
        check.notes.append(f"{doubted:,} records are copies that differ, so any of them may be the click.")
    if unreadable:
        check.notes.append(
            f"{unreadable:,} records are no listed rejects, yet cannot be read with this command's settings; "
            "give it the workers' ADFLOW_CLICK_FIELDS, ADFLOW_SEPARATOR and ADFLOW_TIME_FORMAT."
        )
    return gone


def _with_place(click: Click, places: Places | None) -> Click:
    if places and click[1] == click[2] == UNKNOWN and (ip := value_of(click, "ip")):
        return click[TIME], *places.place_of(ip), *click[USER:]
    return click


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


def mark_day(
    sql: sqlite3.Connection,
    day: str,
    rules: Sequence[Rule] | None,
    zone: ZoneInfo,
    *,
    is_partial: bool,
    is_alike: bool = True,
) -> None:
    """Fill `marks`. `RulesSnapshot` gives `rules`.

    A day `is_partial` if some clicks have left Kafka, and `is_alike` if the workers read it as `verify` does.
    """
    if rules is None:
        sql.execute(_MARK_ALL, [day])
    for position, rule in enumerate(rules or (), 1):
        if (rule.first_day or day) <= day <= (rule.last_day or day):
            _fill_seen(sql, day, rule, start_of(day, zone))
            query = {
                "match": _MATCH,
                "repeat": _REPEAT,
                "limit": _EXCESS if rule.void == "excess" else _WINDOW,
            }
            values = {"position": position, "rule": rule.name, "enforced": rule.mode == "enforce"}
            values |= {"bans": rule.bans, "within": rule.within_ms, "over": rule.over}
            sql.execute(_MARK.format(query[rule.kind]), values | {"is_partial": is_partial})
    after = len(rules or ()) + 1
    sql.execute(_MARK_RESENT, {"position": after, "day": day, "is_partial": is_partial, "is_alike": is_alike})
    sql.execute(_MARK_BANNED, [after + 1, day])


def _fill_seen(sql: sqlite3.Connection, day: str, rule: Rule, start_ms: int) -> None:
    sql.execute("DELETE FROM seen")
    select, fields = (
        selector(rule),
        [*_FIRST_FIELDS, *(name for (name,) in sql.execute("SELECT name FROM own_fields ORDER BY name"))],
    )
    query = "SELECT rowid, sure, time_ms, province, city, user, ad, further FROM clicks WHERE day = ?"
    found = sql.execute(query, [day])
    while page := found.fetchmany(_PAGE_CLICKS):
        rows = []
        for row in page:
            click: Click = (*row[2:7], orjson.loads(row[7]))
            key = [value_of(click, field) for field in rule.by]
            value = value_of(click, rule.distinct) if rule.distinct else row[0]
            if value is not None and None not in key and select(click):
                window = (click[TIME] - start_ms) // rule.per_ms if rule.per_ms else 0
                rows.append((*row[:2], orjson.dumps(key), window, value, click[TIME], _place(click, fields)))
        sql.executemany("INSERT INTO seen VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


def _place(click: Click, fields: Sequence[str]) -> str:
    """Orders the clicks of one millisecond. A tab sorts before every character that a field can have."""
    _, province, city, user, ad, further = click
    return "\t".join([user, ad, province, city, *((further or {}).get(name) or "" for name in fields)])
