"""Takes in each user's clicks: drops the duplicates, stores the others, and has the rules judge them."""

from collections.abc import Sequence
from hashlib import blake2b
from operator import itemgetter
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import admit
from adflow.engine.rejects import add_to_intake
from adflow.engine.state.table import join_key
from adflow.formats.schema import Row
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.changes import Changes
from adflow.jobs.clicks.click import TIME, USER, Click, as_clicks, further_fields, id_of, order_key
from adflow.jobs.clicks.rules.judging import Unseen, show_to_rules
from adflow.jobs.clicks.rules.rejudging import Rejudging
from adflow.jobs.clicks.rules.versions import in_force
from adflow.jobs.clicks.tables import CLICK_FIELDS, CLICK_IDS, USER_ADS, WATCHED
from adflow.jobs.clicks.user_ads import CLICKS, ENTRIES, PAGE_CLICKS, STANDING, VERSION, clicks_of, page_key
from adflow.jobs.clicks.verdict import BANNED, BLACKLISTED, CLEAR, VALID, is_offence, watched_from


def take_clicks(changes: Changes, day: str, rows: Sequence[Row]) -> None:
    batch = changes.batch
    admit(batch, day)
    new, rejudging = Unseen(), Rejudging(changes)
    # The table is read and written fastest in the order of its keys.
    clicks = sorted(as_clicks(rows), key=itemgetter(USER))
    _store(changes, day, clicks, new, rejudging)
    changes.add_gross(day, new.clicks)
    note_fields(batch, day, further_fields(clicks))
    if resends := len(rows) - len(new.clicks):
        add_to_intake(batch.shard, "route", duplicate=resends)
    rejudging.finish()
    show_to_rules(changes, day, in_force(batch).rules, new)


def note_fields(batch: Batch, day: str, fields: set[str]) -> None:
    """A listing needs to know its columns before it has seen all its rows."""
    keys = {join_key(day, field) for field in fields}
    batch.rows(CLICK_FIELDS).update(dict.fromkeys(keys - batch.rows(CLICK_FIELDS).load(keys).keys(), 1))


def _store(changes: Changes, day: str, clicks: list[Click], new: Unseen, rejudging: Rejudging) -> None:
    """Add each click that is no duplicate to its row of `user_ads`, and to `new`.

    A click has the standing of the row that it joins, even if the user's ban has just changed, because
    `retract` corrects whole rows.
    """
    batch = changes.batch
    threshold, version, bans = batch.settings.ban_threshold, in_force(batch).version, blacklist.bans(batch)
    watched, one_too_many = watched_from(threshold), threshold + 1
    keys = [f"{day}\t{user}\t{ad}" for _, _, _, user, ad, _ in clicks]
    rows = batch.rows(USER_ADS).load(dict.fromkeys(keys))
    for key, row in rows.items():
        if row[VERSION] != version:
            rejudging.update(key, row)
    offences = []
    for key, click in zip(keys, clicks, strict=True):
        time_ms, province, city, user, ad, extras = click
        row = rows.get(key)
        if row is None:
            standing = blacklist.standing_of(batch, user, day) if user in bans else CLEAR
            row = rows[key] = [1, standing, [(time_ms, province, city, extras, None)], version]
        elif extras and id_of(click) and _is_duplicate(changes, key, row, click):
            continue
        else:
            row[CLICKS] += 1
            row[ENTRIES].append((time_ms, province, city, extras, None))
            if row[CLICKS] == 2:
                time_ms, province, city, extras, _ = row[ENTRIES][0]
                new.firsts.append((time_ms, province, city, user, ad, extras))
            if row[CLICKS] == watched:
                batch.rows(WATCHED).put(key, True)
            if len(row[ENTRIES]) == PAGE_CLICKS:
                rows[page_key(key, row[CLICKS])] = _move_entries(changes, key, row)
        new.clicks.append(click)
        new.numbers.append(row[CLICKS])
        if row[STANDING] == BANNED:
            changes.move(day, click, VALID, BLACKLISTED)
        if row[CLICKS] == one_too_many and is_offence(user, one_too_many, threshold):
            offences.append((user, ad))
    batch.rows(USER_ADS).update_frozen(rows)
    for user, ad in offences:
        blacklist.add_offence(batch, day, user, ad)


def _is_duplicate(changes: Changes, key: str, row: list[Any], click: Click) -> bool:
    """Whether the user's clicks on this ad already hold one with the same time and id."""
    for stored in clicks_of(key, row):
        if stored[TIME] == click[TIME] and id_of(stored) == id_of(click):
            return True
    if row[CLICKS] < PAGE_CLICKS:
        return False
    # Release 2 stored a digest of all the fields.
    keys = [id_key(key, click), f"{key}\t{_digest(order_key(click))}"]
    return bool(changes.batch.rows(CLICK_IDS).load(keys))


def _move_entries(changes: Changes, key: str, row: list[Any]) -> list[Any]:
    """Take the entries out of the row, so that a bot's row stays small, and give a page that holds them."""
    with_ids = [click for click in clicks_of(key, row) if id_of(click)]
    changes.batch.rows(CLICK_IDS).update({id_key(key, click): True for click in with_ids})
    page, row[ENTRIES] = [None, *row[1:]], []
    return page


def id_key(key: str, click: Click) -> str:
    return join_key(key, _digest(f"{click[TIME]} {id_of(click)}"))


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()
