"""`report clicks --no-retract`: the blacklist of the Spark jobs, which keep the clicks before the offence."""

from adflow.engine.batch import Batch
from adflow.engine.days.dates import day_of
from adflow.engine.state.table import join_key
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.changes import Changes
from adflow.jobs.clicks.click import as_clicks
from adflow.jobs.clicks.tables import USER_ADS
from adflow.jobs.clicks.user_ads import CLICKS
from adflow.jobs.clicks.verdict import BLACKLISTED, CLEAR, VALID, is_offence, is_valid


def screen_in_order(batch: Batch) -> None:
    """Replaces both `route` and `screen`, on one shard. Its result depends on the order of the lines."""
    rows, bans, zone = batch.rows(USER_ADS), blacklist.bans(batch), batch.settings.zone
    changes = Changes(batch)
    for day, day_rows in batch.records.items():
        changes.add_gross(day, as_clicks(day_rows))
    for click in (click for chunk in batch.chunks for click in as_clicks(chunk.rows)):
        time_ms, _, _, user, ad, _ = click
        day = day_of(time_ms, zone)
        key = join_key(day, user, ad)
        clicks = rows.get(key, [0])[CLICKS] + 1
        rows.put(key, [clicks, CLEAR, [], 0])
        if is_offence(user, clicks, batch.settings.ban_threshold) and is_valid(day, bans.get(user)):
            blacklist.add_offence(batch, day, user, ad, retract=False)
        if not is_valid(day, bans.get(user)):
            changes.move(day, click, VALID, BLACKLISTED)
    changes.send()
