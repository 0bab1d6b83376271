"""Counts the click topic again, in SQL and not by the job's rules, and compares the tables with that.

Each number gets a lower and an upper bound, which are equal unless traffic touched it during the check.
"""

import time
from collections import defaultdict
from typing import Any

from adflow.admin.replica import ChangelogReplica
from adflow.engine.rejects import INTAKE
from adflow.engine.state.table import split_key
from adflow.jobs.clicks.offset_snapshot import SNAPSHOT_TABLES, OffsetSnapshot
from adflow.jobs.clicks.recount_bills import compare_months, compare_terms
from adflow.jobs.clicks.recount_input import load_clicks
from adflow.jobs.clicks.recount_rules import ADD_COSTS, JUDGE, MAX_COST, RULE_TABLES, mark_day
from adflow.jobs.clicks.redis_last_hour import minute_label
from adflow.jobs.clicks.rules_snapshot import RULES_TABLES, RulesSnapshot
from adflow.jobs.clicks.stored_numbers import NUMBERS, stored_numbers, threshold_offences
from adflow.jobs.clicks.tables import (
    AD_MONTHS,
    LEDGER,
    RULE_OFFENCES,
    USERS,
)
from adflow.jobs.clicks.verdict import BanState, is_shared
from adflow.outputs.findings import Check, Difference

RECOUNT_TABLES = (
    *SNAPSHOT_TABLES,
    *RULES_TABLES,
    INTAKE,
    AD_MONTHS,
    LEDGER,
    *(table for table, _, _ in NUMBERS.values()),
)
_TABLES = """
CREATE TABLE stored (name, day, key, number);
CREATE TABLE bounds (name, day, key, low, high);
"""
# A click that is on its way counts as valid until the news that it is not has caught up with it.
_VALID = "sum(sure AND valid IS 1) AS valid_low, sum(most - (sure AND valid IS 0)) AS valid_high"
_COUNT = f"""
CREATE TABLE cities AS
    SELECT day, ad, province, city, sum(sure) AS low, sum(most) AS high, {_VALID}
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
FROM clicks GROUP BY day, user, ad HAVING sum(most) > :threshold AND NOT is_shared(user)
"""
_COMPARE = """
CREATE TABLE compared AS
SELECT name, day, key, sum(low) AS low, sum(high) AS high, sum(number) AS number FROM (
    SELECT name, day, key, low, high, 0 AS number FROM bounds
    UNION ALL SELECT name, day, key, 0, 0, number FROM stored
) GROUP BY day, name, key
"""
_DUPLICATES = """
SELECT day, sum(sure), sum(most) FROM (
    SELECT day, max(0, sum(sure_records) - 1) AS sure, sum(records) - 1 AS most
    FROM clicks WHERE series NOT NULL GROUP BY day, series, time_ms
) GROUP BY day
"""
_SURPLUS = """
SELECT ? - (SELECT total(most) FROM clicks), total(number - high)
FROM compared WHERE name = 'gross' AND number > high
"""


async def recount(replica: ChangelogReplica, check: Check) -> None:
    await replica.catch_up()
    snapshot = OffsetSnapshot(replica)
    rules = RulesSnapshot(replica, snapshot.open_days)
    await snapshot.drain()
    replica.sql.executescript(_TABLES)
    replica.sql.executemany("INSERT INTO stored VALUES (?, ?, ?, ?)", stored_numbers(replica))
    ever_counted = sum(gross for stage, (gross, _) in replica.rows(LEDGER) if stage == "rank")
    resends = sum(row.get("duplicate", 0) for stage, row in replica.rows(INTAKE) if stage == "route")
    await snapshot.finish()
    rules.finish()
    gone = await load_clicks(replica, snapshot, check, int(time.time() * 1000))
    judged_days = _judge(replica, snapshot, rules, is_some_gone=gone > 0)
    check.notes += rules.notes(snapshot.days)
    replica.sql.executescript(_COUNT)
    if snapshot.threshold is not None:
        replica.sql.create_function("is_shared", 1, is_shared)
        replica.sql.execute(_COUNT_OFFENCES, {"threshold": snapshot.threshold})
    has_costs = _add_costs(replica, check)
    replica.sql.execute(_COMPARE)
    # The surplus is taken over all time, to cover expired days, and row by row, to find one wrong row.
    surplus = max(replica.sql.execute(_SURPLUS, [ever_counted]).fetchone())
    alike = set(filter(rules.is_read_alike, judged_days))
    days = dict.fromkeys(NUMBERS, snapshot.days) | {"reason": judged_days, "rule offence": judged_days}
    days |= dict.fromkeys(("priced", "publisher", "rule marked", "rule invalid"), alike)
    days["offence"] = snapshot.open_days if snapshot.threshold is not None else set()
    days["cost"] = alike if has_costs else set()
    _compare_numbers(replica, days, check, excused=gone > 0 and surplus <= gone)
    _compare_bans(replica, snapshot, check)
    _compare_resends(replica, rules, check, resends, gone)
    compare_terms(replica, snapshot.open_days, check)
    compare_months(replica, snapshot.days, check)


def _add_costs(replica: ChangelogReplica, check: Check) -> bool:
    [(total,)] = replica.sql.execute("SELECT total(high * cost) FROM reasons")
    if total < MAX_COST:
        replica.sql.execute(ADD_COSTS)
    else:
        check.notes.append("The clicks' costs add up to too much to be checked.")
    return bool(total < MAX_COST)


def _judge(
    replica: ChangelogReplica, snapshot: OffsetSnapshot, rules: RulesSnapshot, *, is_some_gone: bool
) -> set[str]:
    """Give each click its verdict. Returns the days whose rules are known."""
    sql, judged_days = replica.sql, set()
    sql.executescript(RULE_TABLES)
    held = dict(sql.execute("SELECT day, sum(sure_records) FROM clicks GROUP BY day"))
    for day in sorted(held.keys() | snapshot.days):
        if not (is_alike := rules.is_read_alike(day)):
            # The workers may have read no id, and so have counted each resend.
            sql.execute("UPDATE clicks SET most = records WHERE day = ? AND records > 1", [day])
        if day in snapshot.days:
            is_partial = is_some_gone and held.get(day, 0) < rules.records[day]
            of_day, zone = rules.rules_of(day), replica.app.settings.zone
            mark_day(sql, day, of_day, zone, is_partial=is_partial, is_alike=is_alike)
            judged_days |= set() if of_day is None else {day}
    sql.executescript(JUDGE)
    return judged_days


def _compare_numbers(
    replica: ChangelogReplica, days: dict[str, set[str]], check: Check, *, excused: bool
) -> None:
    """`days` has the days on which each kind of number can be checked.

    A number above its bounds is `excused` if the clicks that have left Kafka can account for all such.
    """
    check.compared, moving, partial_days = 0, 0, set()
    for name, day, key, low, high, number in replica.sql.execute("SELECT * FROM compared"):
        if day not in days[name]:
            continue
        check.compared += 1
        # The other days have a note of their own.
        moving += low != high and day in days["rule marked"]
        if number > high and excused:
            partial_days.add(day)
        elif not low <= number <= high:
            table, counted, parts = NUMBERS[name]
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


def _compare_resends(
    replica: ChangelogReplica, rules: RulesSnapshot, check: Check, resends: int, gone: float
) -> None:
    """The ledger counts them over all time, and any record that has left Kafka may have been one."""
    low = high = 0
    for day, sure, most in replica.sql.execute(_DUPLICATES):
        low += sure * rules.is_read_alike(day)
        high += most
    is_all_known = not gone and all(map(rules.is_read_alike, rules.mappings))
    if resends < low or (resends > high and is_all_known):
        expected = low if low == high else f"{low} to {high}"
        check.add(
            Difference(INTAKE.name, {"stage": "route"}, {"duplicate": expected}, {"duplicate": resends})
        )


def _compare_bans(replica: ChangelogReplica, snapshot: OffsetSnapshot, check: Check) -> None:
    offence_days = defaultdict(list)
    for user, day, _ in sorted(
        [*threshold_offences(replica), *(split_key(key) for key, _ in replica.rows(RULE_OFFENCES))]
    ):
        offence_days[user].append(day)
    ban_states = dict(replica.rows(USERS))
    for user in sorted({*ban_states, *offence_days} - snapshot.unsettled_users):
        ban_state = BanState(**ban_states.get(user, {}))
        expected, found = ban_state.ban_day(offence_days[user]), ban_state.banned_from
        if expected != found:
            check.add(
                Difference(USERS.name, {"user": user}, {"banned_from": expected}, {"banned_from": found})
            )
