"""`report clicks --no-retract`: the blacklist of the Spark jobs, which keep the clicks before the offence."""

from adflow.engine.batch import Batch
from adflow.engine.days.dates import day_of
from adflow.engine.state.table import join_key
from adflow.formats.schema import Row
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.changes import send_clicks
from adflow.jobs.clicks.tables import USER_ADS
from adflow.jobs.clicks.user_ads import CLICKS
from adflow.jobs.clicks.verdict import is_offence, is_valid


def screen_in_order(batch: Batch) -> None:
    """Replaces both `route` and `screen`, on one shard. Its result depends on the order of the lines."""
    invalid: dict[str, list[Row]] = {day: [] for day in batch.records}
    rows, bans, zone = batch.rows(USER_ADS), blacklist.bans(batch), batch.settings.zone
    for click in (row for chunk in batch.chunks for row in chunk.rows):
        time_ms, _, _, user, ad = click
        day = day_of(time_ms, zone)
        key = join_key(day, user, ad)
        clicks = rows.get(key, [0])[CLICKS] + 1
        rows.put(key, [clicks, True, []])
        if is_offence(user, clicks, batch.settings.ban_threshold) and is_valid(day, bans.get(user)):
            blacklist.add_offence(batch, day, user, ad, retract=False)
        if not is_valid(day, bans.get(user)):
            invalid[day].append(click)
    for day, day_clicks in batch.records.items():
        send_clicks(batch, day, day_clicks, invalid[day])
