"""Counts the click topic again, in SQL and not by the job's rules, and compares the tables with that.

Each number gets a lower and an upper bound, which are equal unless traffic touched it during the check.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import orjson

from adflow.admin.findings import Check, Difference
from adflow.admin.replica import ChangelogReplica
from adflow.engine.rejects import INTAKE
from adflow.engine.state.table import Table, join_key, split_key
from adflow.jobs.clicks import tables
from adflow.jobs.clicks.rules.model import from_stored
from adflow.jobs.clicks.rules.rulebook import version_key
from adflow.jobs.clicks.trend import minute_label
from adflow.jobs.clicks.verdict import BanState, is_shared
from adflow.jobs.clicks.verify.adjusted import ADJUSTED_TABLES, compare_adjustments
from adflow.jobs.clicks.verify.recount import ADD_COSTS, JUDGE, MAX_COST, RULE_TABLES, load_clicks, mark_day
from adflow.jobs.clicks.verify.snapshot import RULES_TABLES, SNAPSHOT_TABLES, OffsetSnapshot, RulesSnapshot

# By name: the table that holds the number, what it counts, and the parts of its key after the day.
NUMBERS: dict[str, tuple[Table, str, tuple[str, ...]]] = {
    "day gross": (tables.DAY_TOTALS, "gross", ()),
    "day valid": (tables.DAY_TOTALS, "valid", ()),
    "gross": (tables.COUNTS, "gross", ("ad", "province", "city")),
    "valid": (tables.COUNTS, "valid", ("ad", "province", "city")),
    "minute": (tables.TREND, "valid", ("ad", "minute")),
    "rank": (tables.TOP_ADS, "valid", ("province", "position")),
    "ranked ad": (tables.TOP_ADS, "valid", ("province", "ad")),
    "offence": (tables.OFFENCES, "offences", ("user", "ad")),
    "reason": (tables.AD_DAYS, "clicks", ("ad", "reason")),
    "priced": (tables.AD_DAYS, "priced", ("ad", "reason")),
    "cost": (tables.AD_DAYS, "cost in millionths", ("ad", "reason")),
    "publisher": (tables.AD_PUBLISHERS, "clicks", ("ad", "publisher", "reason")),
    "publisher cost": (tables.AD_PUBLISHERS, "cost in millionths", ("ad", "publisher", "reason")),
    "publisher priced": (tables.AD_PUBLISHERS, "priced", ("ad", "publisher", "reason")),
    "rule marked": (tables.RULE_CLICKS, "marked", ("rule",)),
    "rule invalid": (tables.RULE_CLICKS, "invalid", ("rule",)),
    "rule offence": (tables.RULE_OFFENCES, "offences", ("user", "rule")),
}
RECOUNT_TABLES = (
    *SNAPSHOT_TABLES,
    *RULES_TABLES,
    *ADJUSTED_TABLES,
    INTAKE,
    tables.AD_MONTHS,
    tables.ADS_IN_FORCE,
    tables.UNBILLED_DAYS,
    tables.LEDGER,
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
FROM compared WHERE name = 'gross' AND number > high AND knows_places(day)
"""


_SUMS = ("clicks", "priced", "cost in millionths")


async def recount(replica: ChangelogReplica, check: Check) -> None:
    await replica.catch_up()
    snapshot = OffsetSnapshot(replica)
    rules = RulesSnapshot(replica, snapshot.open_days)
    await snapshot.drain()
    replica.sql.executescript(_TABLES)
    replica.sql.executemany("INSERT INTO stored VALUES (?, ?, ?, ?)", stored_numbers(replica))
    ever_counted = sum(gross for stage, (gross, _) in replica.rows(tables.LEDGER) if stage == "rank")
    intakes = [row for stage, row in replica.rows(INTAKE) if stage == "route"]
    await snapshot.finish()
    rules.finish()
    gone = await load_clicks(replica, snapshot, rules, check, int(time.time() * 1000))
    judged_days = _judge(replica, snapshot, rules, is_some_gone=gone > 0)
    check.notes += rules.notes(snapshot.days)
    replica.sql.executescript(_COUNT)
    if snapshot.threshold is not None:
        replica.sql.create_function("is_shared", 1, is_shared)
        replica.sql.execute(_COUNT_OFFENCES, {"threshold": snapshot.threshold})
    has_costs = _add_costs(replica, check)
    replica.sql.execute(_COMPARE)
    replica.sql.create_function("knows_places", 1, rules.knows_places)
    # The surplus is taken over all time, to cover expired days, and row by row, to find one wrong row.
    surplus = max(replica.sql.execute(_SURPLUS, [ever_counted]).fetchone())
    alike = set(filter(rules.is_read_alike, judged_days))
    days = dict.fromkeys(NUMBERS, snapshot.days) | {"reason": judged_days, "rule offence": judged_days}
    days |= dict.fromkeys(("priced", "publisher", "publisher priced", "rule marked", "rule invalid"), alike)
    placed = set(filter(rules.knows_places, snapshot.days))
    days |= dict.fromkeys(("gross", "valid", "rank", "ranked ad"), placed)
    days["offence"] = snapshot.open_days if snapshot.threshold is not None else set()
    days["cost"] = days["publisher cost"] = alike if has_costs else set()
    _compare_numbers(replica, days, check, excused=gone > 0 and surplus <= gone)
    if snapshot.clearing:
        check.notes.append(
            f"{', '.join(sorted(snapshot.clearing))} was being cleared, so that day, the bans and the ledger "
            "were not checked; run this again later."
        )
    else:
        _compare_bans(replica, snapshot, check)
        _compare_uncounted(replica, rules, check, intakes, gone)
    compare_terms(replica, snapshot.open_days, check)
    compare_months(replica, check)
    await compare_adjustments(replica, check)


def _add_costs(replica: ChangelogReplica, check: Check) -> bool:
    [(total,)] = replica.sql.execute("SELECT total(high * cost) FROM reasons")
    if total < MAX_COST:
        replica.sql.executescript(ADD_COSTS)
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


def _compare_uncounted(
    replica: ChangelogReplica, rules: RulesSnapshot, check: Check, intakes: list[Any], gone: float
) -> None:
    """The ledger counts duplicates and removed records over all time. Any that left Kafka may be one."""
    days = replica.sql.execute(_DUPLICATES).fetchall()
    duplicates = sum(sure * rules.is_read_alike(day) for day, sure, _ in days), sum(most for *_, most in days)
    [removed] = replica.sql.execute("SELECT coalesce(sum(sure), 0), count(*) FROM removed")
    is_all_known = not gone and all(map(rules.is_read_alike, rules.mappings))
    for name, (low, high) in (("duplicate", duplicates), ("removed", removed)):
        found = sum(intake.get(name, 0) for intake in intakes)
        if found < low or (found > high and is_all_known):
            expected = low if low == high else f"{low} to {high}"
            check.add(Difference(INTAKE.name, {"stage": "route"}, {name: expected}, {name: found}))


def _compare_bans(replica: ChangelogReplica, snapshot: OffsetSnapshot, check: Check) -> None:
    offence_days = defaultdict(list)
    for user, day, _ in sorted(
        [*threshold_offences(replica), *(split_key(key) for key, _ in replica.rows(tables.RULE_OFFENCES))]
    ):
        offence_days[user].append(day)
    ban_states = dict(replica.rows(tables.USERS))
    for user in sorted({*ban_states, *offence_days} - snapshot.unsettled_users):
        ban_state = BanState(**ban_states.get(user, {}))
        expected, found = ban_state.ban_day(offence_days[user]), ban_state.banned_from
        if expected != found:
            check.add(
                Difference(
                    tables.USERS.name, {"user": user}, {"banned_from": expected}, {"banned_from": found}
                )
            )


def stored_numbers(replica: ChangelogReplica) -> Iterator[tuple[str, str, str, int]]:
    for day, row in replica.rows(tables.DAY_TOTALS):
        yield "day gross", day, "", row["gross"]
        yield "day valid", day, "", row["gross"] - row["invalid"]
    for key, (gross, invalid) in replica.rows(tables.COUNTS):
        day, _, rest = key.partition("\t")
        yield "gross", day, rest, gross
        yield "valid", day, rest, gross - invalid
    for key, counts in replica.rows(tables.TREND):
        day, hour, ad = split_key(key)
        yield from (("minute", day, f"{ad}\t{m}", n) for m, n in enumerate(counts, int(hour) * 60) if n)
    for key, ads in replica.rows(tables.TOP_ADS):
        day, kind, province = split_key(key)
        for position, (ad, clicks) in enumerate(ads if kind == "province" else (), 1):
            yield "rank", day, join_key(province, str(position)), clicks
            yield "ranked ad", day, join_key(province, ad), clicks
    for user, day, ad in threshold_offences(replica):
        yield "offence", day, join_key(user, ad), 1
    yield from _stored_verdicts(replica)


def _stored_verdicts(replica: ChangelogReplica) -> Iterator[tuple[str, str, str, int]]:
    for key, (reasons, _) in replica.rows(tables.AD_DAYS):
        day, ad = split_key(key)
        for reason, sums in reasons.items():
            for name, number in zip(("reason", "priced", "cost"), sums, strict=True):
                yield name, day, join_key(ad, reason), min(int(number), MAX_COST)
    for key, reasons in replica.rows(tables.AD_PUBLISHERS):
        day, _, rest = key.partition("\t")
        for reason, sums in reasons.items():
            clicks, priced, cost = (sums, 0, 0) if isinstance(sums, int) else sums
            yield "publisher", day, join_key(rest, reason), clicks
            yield "publisher priced", day, join_key(rest, reason), priced
            yield "publisher cost", day, join_key(rest, reason), min(int(cost), MAX_COST)
    for key, (marked, invalid) in replica.rows(tables.RULE_CLICKS):
        day, rule, _ = split_key(key)
        yield "rule marked", day, rule, marked
        yield "rule invalid", day, rule, invalid
    for key, offence in replica.rows(tables.RULE_OFFENCES):
        user, day, _ = split_key(key)
        yield "rule offence", day, join_key(user, offence["rule"]), 1


def threshold_offences(replica: ChangelogReplica) -> Iterator[list[str]]:
    """The user, day and ad of each. Those of a shared id are only history."""
    keys = (split_key(key) for key, _ in replica.rows(tables.OFFENCES))
    return ([user, day, ad] for user, day, ad in keys if not is_shared(user))


def compare_terms(replica: ChangelogReplica, open_days: set[str], check: Check) -> None:
    """An open day follows the ads in force. A final day keeps what it had, which cannot be checked."""
    if not (
        version := max((row for key, row in replica.rows(tables.ADS_IN_FORCE) if key == "version"), default=0)
    ):
        return
    passes = [row for name, row in replica.rows(tables.JUDGED_BY) if name == "ads"]
    is_priced = passes == [{"version": version, "after": None}] * replica.app.settings.partitions
    if not is_priced or "version" in replica.changed(tables.ADS_IN_FORCE):
        check.notes.append("The ads were changing, so the open days' prices were not checked.")
        return
    parts = (
        part for _, shard, part in replica.shard_rows(tables.ADS_IN_FORCE, version_key(version)) if shard == 0
    )
    periods = dict(line.split("\t") for line in from_stored("".join(parts)).split("\n") if line)
    for day in sorted(open_days):
        for key, (reasons, terms) in replica.rows(tables.AD_DAYS, day):
            expected = _terms_on(day, orjson.loads(periods.get(ad := split_key(key)[1], "[]")))
            if reasons and terms != expected:
                row = {"day": day, "ad": ad}
                check.add(Difference(tables.AD_DAYS.name, row, {"terms": expected}, {"terms": terms}))


def _terms_on(day: str, periods: list[Any]) -> Any:
    """The last row that has begun holds. Once it ends, an earlier one with a later end does, or no price."""
    begun = [(last_day, terms) for first_day, last_day, terms in periods if first_day <= day]
    for age, (last_day, terms) in enumerate(reversed(begun)):
        if day <= last_day or not (age or last_day):
            return terms
    return [*begun[-1][1][:3], None] if begun else None


def compare_months(replica: ChangelogReplica, check: Check) -> None:
    """A month's row must be the sum of its days, unless it changed meanwhile or some of them are lost."""
    changed = replica.changed(tables.AD_MONTHS) | set(map(_month_key, replica.changed(tables.AD_DAYS)))
    cut_months = {day[:7] for day, _ in replica.rows(tables.UNBILLED_DAYS)}
    sql, insert = replica.sql, "INSERT INTO months VALUES (?, ?, ?)"
    sql.execute("CREATE TABLE months (key, is_month, lines)")
    sql.executemany(
        insert, ((_month_key(key), 0, orjson.dumps([row])) for key, row in replica.rows(tables.AD_DAYS))
    )
    sql.executemany(insert, ((key, 1, orjson.dumps(lines)) for key, lines in replica.rows(tables.AD_MONTHS)))
    for key, group in groupby(sql.execute("SELECT * FROM months ORDER BY key"), itemgetter(0)):
        rows, (month, ad) = list(group), split_key(key)
        expected, found = (_add_up(lines for _, kind, lines in rows if kind == wanted) for wanted in (0, 1))
        if expected != found and key not in changed and month not in cut_months:
            check.add(Difference(tables.AD_MONTHS.name, {"month": month, "ad": ad}, expected, found))


def _month_key(day_key: str) -> str:
    day, ad = split_key(day_key)
    return join_key(day[:7], ad)


def _add_up(texts: Iterable[bytes]) -> dict[str, Any]:
    sums: Counter[str] = Counter()
    for reasons, terms in (line for text in texts for line in orjson.loads(text)):
        under = f" under {'/'.join(filter(None, terms))}" if terms else ""
        for reason, numbers in reasons.items():
            for name, number in zip(_SUMS, numbers, strict=True):
                sums[f"{reason or 'valid'} {name}{under}"] += int(number)
    return {name: number for name, number in sums.items() if number}
