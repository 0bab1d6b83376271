"""Keeps each open day's ads under the terms of the ads file, and sums each month's days."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import open_days
from adflow.engine.state.shard import Shard, View
from adflow.engine.state.table import split_key
from adflow.jobs.clicks.bills.ads import Ads
from adflow.jobs.clicks.tables import AD_DAYS, AD_MONTHS, JUDGED_BY

# By reason: [clicks, those that have a cost, their cost in millionths as text].
Reasons = dict[str, list[Any]]
# The parts of a row of `ad_days`. A row of `ad_months` has one such pair for each of the month's terms.
REASONS, TERMS = range(2)

_KEY = "ads"


def add_to_ads(shard: Shard, ads: Ads, day: str, added: Mapping[str, Reasons]) -> None:
    """Add to each ad's day and month, and put all of that day's clicks under the file's terms."""
    days = shard.rows(AD_DAYS).load([f"{day}\t{ad}" for ad in added])
    months = shard.rows(AD_MONTHS).load([f"{day[:7]}\t{ad}" for ad in added])
    for ad, reasons in added.items():
        terms = ads.terms_of(ad, day)
        row = days.setdefault(f"{day}\t{ad}", [{}, terms])
        month = months.setdefault(f"{day[:7]}\t{ad}", [])
        if row[TERMS] != terms:
            _add_to_month(month, row[TERMS], row[REASONS], -1)
            _add_to_month(month, terms, row[REASONS], 1)
            row[TERMS] = terms
        _add(row[REASONS], reasons, 1)
        _add_to_month(month, terms, reasons, 1)
    shard.rows(AD_DAYS).update(days)
    shard.rows(AD_MONTHS).update(months)


def follow_ads(batch: Batch, ads: Ads) -> None:
    """Price the open days again, a page in each batch, if they were priced by another file."""
    state = _state(batch)
    if state["digest"] != ads.digest:
        state = {"digest": ads.digest, "after": ""}
    elif state["after"] is None:
        return
    rows = (row for day in open_days(batch) for row in batch.rows(AD_DAYS).scan(day, after=state["after"]))
    page = list(islice(rows, batch.page_rows))
    changed: dict[str, dict[str, Reasons]] = {}
    for key, (_, terms) in page:
        day, ad = split_key(key)
        if terms != ads.terms_of(ad, day):
            changed.setdefault(day, {})[ad] = {}
    for day, of_day in changed.items():
        add_to_ads(batch.shard, ads, day, of_day)
    batch.rows(JUDGED_BY).put(_KEY, state | {"after": page[-1][0] if page else None})
    batch.wake_at(batch.now_ms)


def is_priced(view: View) -> bool:
    return _state(view)["after"] is None


def _state(view: View) -> dict[str, Any]:
    # With no row the terms are unknown, as after a change of the partition count, so they are checked.
    state: dict[str, Any] = view.rows(JUDGED_BY).get(_KEY, {"digest": None, "after": None})
    return state


def _add(total: Reasons, reasons: Reasons, sign: int) -> None:
    for reason, (clicks, priced, cost) in reasons.items():
        old_clicks, old_priced, old_cost = total.pop(reason, (0, 0, "0"))
        row = [old_clicks + sign * clicks, old_priced + sign * priced, str(int(old_cost) + sign * int(cost))]
        if row != [0, 0, "0"]:
            total[reason] = row


def _add_to_month(month: list[list[Any]], terms: Any, reasons: Reasons, sign: int) -> None:
    line = next((line for line in month if line[TERMS] == terms), None)
    if line is None:
        month.append(line := [{}, terms])
    _add(line[REASONS], reasons, sign)
    if not line[REASONS]:
        month.remove(line)
