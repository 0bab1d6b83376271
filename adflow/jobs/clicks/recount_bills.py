"""Checks for `verify` what a bill rests on, beside the costs: each day's terms, and each month's sums."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

import orjson

from adflow.admin.replica import ChangelogReplica
from adflow.engine.state.table import join_key, split_key
from adflow.jobs.clicks.bills.ads import read_ads
from adflow.jobs.clicks.tables import AD_DAYS, AD_MONTHS, JUDGED_BY
from adflow.outputs.findings import Check, Difference

_SUMS = ("clicks", "priced", "cost in millionths")


def compare_terms(replica: ChangelogReplica, open_days: set[str], check: Check) -> None:
    """An open day follows the ads file. A final day keeps what it had, which cannot be checked."""
    if not (path := replica.app.settings.ads):
        return
    ads = read_ads(path, time_format=replica.app.settings.time_format)
    states = [state for name, state in replica.rows(JUDGED_BY) if name == "ads"]
    if any(state != {"digest": ads.digest, "after": None} for state in states):
        check.notes.append(
            f"The workers have not priced the open days by {path}, so prices were not checked."
        )
        return
    changed = replica.changed(AD_DAYS) if "ads" in replica.changed(JUDGED_BY) else set()
    for key, (_, terms) in replica.rows(AD_DAYS):
        day, ad = split_key(key)
        if day in open_days and key not in changed and terms != (expected := ads.terms_of(ad, day)):
            check.add(Difference(AD_DAYS.name, {"day": day, "ad": ad}, {"terms": expected}, {"terms": terms}))


def compare_months(replica: ChangelogReplica, kept_days: set[str], check: Check) -> None:
    """A month's row must be the sum of its days, unless it changed meanwhile or some of them have expired."""
    changed = replica.changed(AD_MONTHS) | set(map(_month_key, replica.changed(AD_DAYS)))
    cut_months = {day[:7] for day in replica.steps("clicks").keys() - kept_days}
    sql, insert = replica.sql, "INSERT INTO months VALUES (?, ?, ?)"
    sql.execute("CREATE TABLE months (key, is_month, lines)")
    sql.executemany(insert, ((_month_key(key), 0, orjson.dumps([row])) for key, row in replica.rows(AD_DAYS)))
    sql.executemany(insert, ((key, 1, orjson.dumps(lines)) for key, lines in replica.rows(AD_MONTHS)))
    for key, group in groupby(sql.execute("SELECT * FROM months ORDER BY key"), itemgetter(0)):
        rows, (month, ad) = list(group), split_key(key)
        expected, found = (_add_up(lines for _, kind, lines in rows if kind == wanted) for wanted in (0, 1))
        if expected != found and key not in changed and month not in cut_months:
            check.add(Difference(AD_MONTHS.name, {"month": month, "ad": ad}, expected, found))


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
