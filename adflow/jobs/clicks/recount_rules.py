"""Judges a day's clicks again for `verify`: in SQL, and with none of the code of the rules' kinds.

A further click never takes a mark away. So a click is surely marked if it is among the clicks that the tables
surely hold, and may be marked if it is among all that they may hold.
"""

import sqlite3
from collections.abc import Sequence
from zoneinfo import ZoneInfo

import orjson

from adflow.engine.days.dates import start_of
from adflow.jobs.clicks.recount_fields import TIME, Click, selector, value_of
from adflow.jobs.clicks.rules.model import BLACKLIST, RESENT, Rule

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
"""
# SQLite's integers hold no more. The costs of an app that passes it are not checked.
MAX_COST = 2**62
ADD_COSTS = """
INSERT INTO bounds SELECT 'cost', day, ad || '\t' || rule, sum(low * cost), sum(high * cost)
FROM reasons WHERE cost NOT NULL GROUP BY day, ad, rule
"""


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
