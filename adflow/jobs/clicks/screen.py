"""Counts each user's clicks on each ad, and finds the offences."""

from collections import Counter
from operator import itemgetter
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.days.day_state import admit
from adflow.formats.schema import Row
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.schema import USER
from adflow.jobs.clicks.tables import USER_ADS, WATCHED
from adflow.jobs.clicks.user_ads import CLICKS, ENTRIES, VALID
from adflow.jobs.clicks.verdict import is_offence, is_valid, watched_from

# A list of this many entries moves to a row of its own, so that a bot's row stays small.
_PAGE_ENTRIES = 128
_SLICE_CLICKS = 1000


def count_per_user_and_ad(batch: Batch, day: str, clicks: list[Row]) -> list[Row]:
    """Count the clicks, note each new offence, and give the clicks that are invalid on arrival."""
    admit(batch, day)
    # In the order of the table's keys, and few enough at a time to stay in the processor's cache.
    by_user = sorted(clicks, key=itemgetter(USER))
    invalid = []
    for first in range(0, len(clicks), _SLICE_CLICKS):
        invalid += _count_clicks(batch, day, by_user[first : first + _SLICE_CLICKS])
    return invalid


def _count_clicks(batch: Batch, day: str, clicks: list[Row]) -> list[Row]:
    """Add the clicks to their rows of `user_ads`, and give those that are invalid.

    A click is as valid as the row that it joins, even if the user's ban has just changed, because `retract`
    corrects whole rows.
    """
    threshold = batch.settings.ban_threshold
    watched, one_too_many = watched_from(threshold), threshold + 1
    bans = blacklist.bans(batch)
    keys = [f"{day}\t{user}\t{ad}" for _, _, _, user, ad in clicks]
    rows = batch.rows(USER_ADS).load(dict.fromkeys(keys))
    offences, invalid = [], []
    for key, click in zip(keys, clicks, strict=True):
        time_ms, province, city, user, ad = click
        entry = (time_ms // MINUTE_MS, province, city, 1)
        row = rows.get(key)
        if row is None:
            row = rows[key] = [1, user not in bans or is_valid(day, bans[user]), [entry]]
        else:
            row[CLICKS] += 1
            row[ENTRIES].append(entry)
            if row[CLICKS] == watched:
                batch.rows(WATCHED).put(key, True)
            if len(row[ENTRIES]) == _PAGE_ENTRIES:
                rows[f"{key}\t{row[CLICKS]:012}"] = _move_entries(row)
        if not row[VALID]:
            invalid.append(click)
        if row[CLICKS] == one_too_many and is_offence(user, one_too_many, threshold):
            offences.append((user, ad))
    batch.rows(USER_ADS).update(rows)
    for user, ad in offences:
        blacklist.add_offence(batch, day, user, ad)
    return invalid


def _move_entries(row: list[Any]) -> list[Any]:
    """Take the entries out of the row, and give a new row that holds their sums."""
    sums = Counter((minute, province, city) for minute, province, city, _ in row[ENTRIES])
    row[ENTRIES] = []
    return [None, row[VALID], [(*where, clicks) for where, clicks in sums.items()]]
