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
from adflow.jobs.clicks.verdict import is_offence, is_valid, watched_from

# A fuller list of entries moves to a row of its own, so that a bot's row stays small.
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
    """Gives the invalid clicks. Each is counted as the rest of its row is: `retract` turns whole rows."""
    threshold = batch.settings.ban_threshold
    watched = watched_from(threshold)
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
            row[0] += 1
            row[2].append(entry)
            if row[0] == watched:
                batch.rows(WATCHED).put(key, True)
            if len(row[2]) == _PAGE_ENTRIES:
                rows[f"{key}\t{row[0]:012}"] = _turn_page(row)
        if not row[1]:
            invalid.append(click)
        if is_offence(row[0], threshold) and not is_offence(row[0] - 1, threshold):
            offences.append((user, ad))
    batch.rows(USER_ADS).update(rows)
    for user, ad in offences:
        blacklist.set_offence(batch, day, user, ad, offended=True)
    return invalid


def _turn_page(row: list[Any]) -> list[Any]:
    """Empty the row's entries into a new row, summed."""
    sums = Counter((minute, province, city) for minute, province, city, _ in row[2])
    row[2] = []
    return [None, row[1], [(*where, clicks) for where, clicks in sums.items()]]
