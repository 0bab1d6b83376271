"""The SQL of `adflow verify` gives the recount's numbers, and bounds them while clicks are on their way."""

import random
import sqlite3
from collections import Counter
from contextlib import closing
from decimal import Decimal

import pytest

from adflow.jobs.clicks.rules.file import parse_rules
from adflow.jobs.clicks.verify.recount import (
    ADD_COSTS,
    CLICK_TABLES,
    DOUBT_COPIES,
    JUDGE,
    RULE_TABLES,
    Accepted,
    add_clicks,
    mark_day,
)
from tests.jobs.clicks.judging.generate import as_toml, random_clicks, random_rules
from tests.jobs.clicks.test_properties import ZONES
from tests.jobs.clicks.world import DAY
from tests.recount.clicks import Recount
from tests.recount.rules import canonical


def recount_of(rows, text, zone):
    recount = Recount(threshold=10_000, timezone=zone).apply(text)
    for row in rows:
        recount.click(*row)
    recount.command("u1", "allow", 0)
    recount.command("u2", "ban", 0)
    return recount


def with_equal_copies(rows):
    firsts = {}
    return [firsts.setdefault((row[0], *row[3:5], row[5]["id"] or n), row) for n, row in enumerate(rows)]


def numbers_of(recount):
    numbers = Counter(("rule offence", day, f"{user}\t{rule}") for user, day, rule in recount.rule_offences())
    for click, names, reason in recount.marks():
        day, ad, reason = click["day"], click["ad"], reason or ""
        numbers.update(("rule marked", day, name) for name in names)
        numbers["rule invalid", day, reason] += bool(reason)
        of_publisher = f"{ad}\t{click.get('publisher', 'unknown')}\t{reason}"
        numbers["publisher", day, of_publisher] += 1
        numbers["reason", day, f"{ad}\t{reason}"] += 1
        for prefix, key in (("", f"{ad}\t{reason}"), ("publisher ", of_publisher)):
            numbers[f"{prefix}priced", day, key] += "cost" in click
            numbers[f"{prefix}cost", day, key] += int(Decimal(click.get("cost", 0)) * 10**6)
    return numbers


def bounds_of(sure, unsure, text, zone):
    """A user's standing is known only if it is the same with and without the clicks that are not sure."""
    least, most = (recount_of(rows, text, zone) for rows in (sure, sure + unsure))
    accepted, bans = [], [least.blacklist(), most.blacklist()]
    is_known = with_equal_copies(sure + unsure) == sure + unsure
    for number, (time_ms, province, city, user, ad, further) in enumerate(sure + unsure):
        day, extras = most.day_of(time_ms), {name: canonical(name, v) or None for name, v in further.items()}
        first, second = (each.get(user, "never") <= day for each in bans)
        click = (time_ms, province, city, user, ad, extras)
        accepted.append(
            Accepted(
                click, day, number < len(sure), first if first == second and is_known else None, user == "u1"
            )
        )
    with closing(sqlite3.connect(":memory:")) as sql:
        sql.executescript(f"CREATE TABLE bounds (name, day, key, low, high); {CLICK_TABLES} {RULE_TABLES}")
        add_clicks(sql, reversed(accepted))
        sql.execute(DOUBT_COPIES)
        for day in most.open_days():
            mark_day(sql, day, parse_rules(text).rules, most.zone, is_partial=False)
        sql.executescript(JUDGE + ADD_COSTS)
        return {tuple(key): (low, high) for *key, low, high in sql.execute("SELECT * FROM bounds") if high}


@pytest.mark.parametrize("seed", range(24))
def test_the_bounds_are_exact_at_rest_and_hold_for_any_share_of_the_clicks_on_their_way(seed):
    rng = random.Random(seed)
    zone, now_ms = ZONES[seed % len(ZONES)]
    rows = random_clicks(rng, 300, now_ms, now_ms + 2 * DAY)
    rng.shuffle(rows)
    text = as_toml(random_rules(rng, [Recount(timezone=zone).day_of(now_ms + DAY)]))

    alike = with_equal_copies(rows)
    expected = numbers_of(recount_of(alike, text, zone))
    assert bounds_of(alike, [], text, zone) == {key: (number, number) for key, number in (+expected).items()}

    rows = alike if seed % 2 else rows
    sure, unsure = rows[:250], rows[250:]
    bounds = bounds_of(sure, unsure, text, zone)
    for size in (0, 25, len(unsure)):
        counted = sure + rng.sample(unsure, size)
        numbers = numbers_of(recount_of(rng.sample(counted, len(counted)), text, zone))
        for key in numbers.keys() | bounds:
            low, high = bounds.get(key, (0, 0))
            assert low <= numbers[key] <= high, key
