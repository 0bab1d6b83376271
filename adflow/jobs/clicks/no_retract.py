"""`report clicks --no-retract`: the blacklist of the Spark jobs, which keep the clicks before the offence."""

from collections import defaultdict

from adflow.engine.batch import Batch
from adflow.engine.days.dates import day_of
from adflow.engine.rejects import add_to_intake
from adflow.engine.state.table import join_key
from adflow.jobs.clicks import blacklist
from adflow.jobs.clicks.changes import Changes
from adflow.jobs.clicks.click import Click, as_clicks, further_fields, id_of
from adflow.jobs.clicks.rules.model import RESENT, Mode
from adflow.jobs.clicks.screen import id_key, note_fields
from adflow.jobs.clicks.tables import CLICK_IDS, USER_ADS
from adflow.jobs.clicks.user_ads import CLICKS
from adflow.jobs.clicks.verdict import CLEAR, VALID, is_offence, is_valid, verdict_of


def screen_in_order(batch: Batch) -> None:
    """Replaces both `route` and `screen`, on one shard. Its result depends on the order of the lines."""
    rows, bans, zone = batch.rows(USER_ADS), blacklist.bans(batch), batch.settings.zone
    changes = Changes(batch)
    gross: defaultdict[str, list[Click]] = defaultdict(list)
    for click in (click for chunk in batch.chunks for click in as_clicks(chunk.rows)):
        time_ms, _, _, user, ad, _ = click
        day = day_of(time_ms, zone)
        key = join_key(day, user, ad)
        marking: list[tuple[str, Mode]] = []
        if id_ := id_of(click):
            if batch.rows(CLICK_IDS).get(id_key(key, click)):
                add_to_intake(batch.shard, batch.stage, duplicate=1)
                continue
            if batch.rows(CLICK_IDS).get(at_any_time := join_key(key, f"={id_}")):
                marking.append((RESENT, "enforce"))
            batch.rows(CLICK_IDS).update({id_key(key, click): True, at_any_time: True})
        gross[day].append(click)
        clicks = rows.get(key, [0])[CLICKS] + 1
        rows.put(key, [clicks, CLEAR, [], 0])
        if is_offence(user, clicks, batch.settings.ban_threshold) and is_valid(day, bans.get(user)):
            blacklist.add_offence(batch, day, user, ad, retract=False)
        if marking or user in bans:
            changes.move(day, click, VALID, verdict_of(marking, blacklist.standing_of(batch, user, day)))
    for day, day_clicks in gross.items():
        changes.add_gross(day, day_clicks)
        note_fields(batch, day, further_fields(day_clicks))
    changes.send()
