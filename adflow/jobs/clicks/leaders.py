"""The top ads of each place among one shard's ads. An ad lives in one shard, so merging these is exact."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import open_days
from adflow.engine.ranking import top
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.areas import Areas
from adflow.jobs.clicks.tables import AREA_ADS, JUDGED_BY, LEADERS, PROVINCE_ADS

# For each (kind of place, place), the valid clicks of some ads there.
ValidClicks = defaultdict[tuple[str, str], dict[str, int]]

# Ranking even an empty day costs about as much as reading this many rows.
_DAY_ROWS = 100


def update_leaders(batch: Batch, areas: Areas, day: str, changed: ValidClicks) -> None:
    if not is_ranked(batch, day):
        return  # `follow_areas` will rank the whole day from its counts.
    keys = {join_key(day, *place): place for place in changed}
    old = batch.rows(LEADERS).load(keys)
    new = {}
    for key, (kind, place) in keys.items():
        leaders, clicks = dict(old.get(key, ())), changed[kind, place]
        if any(clicks.get(ad, before) < before for ad, before in leaders.items()):
            # A leader has lost clicks, so any other ad may now be ahead of it.
            rows = batch.rows(AREA_ADS if kind == "area" and areas.entries else PROVINCE_ADS).scan(day, place)
            clicks = {split_key(key)[2]: gross - invalid for key, (gross, invalid) in rows}
        new[key] = top({**leaders, **clicks}, batch.settings.top_n)
    _publish(batch, day, {key: leaders for key, leaders in new.items() if leaders != old.get(key, [])})


def follow_areas(batch: Batch, areas: Areas) -> None:
    """Rank the open days again, a page's worth in a batch, if they were ranked by another map or top size."""
    wanted = {"areas_digest": areas.digest, "top_n": batch.settings.top_n}
    state = batch.rows(JUDGED_BY).get(batch.stage, {})
    if {name: state.get(name) for name in wanted} != wanted:
        state = {**wanted, "days": open_days(batch)}
    elif not state["days"]:
        return
    budget = batch.page_rows
    while state["days"] and budget > 0:
        budget -= _DAY_ROWS + _rank_again(batch, areas, state["days"].pop(0))
        batch.wake_at(batch.now_ms)
    batch.rows(JUDGED_BY).put(batch.stage, state)


def is_ranked(batch: Batch, day: str) -> bool:
    return day not in batch.rows(JUDGED_BY).get(batch.stage)["days"]


def _rank_again(batch: Batch, areas: Areas, day: str) -> int:
    """Sum the day's areas anew from its provinces, and rank both. Gives the number of rows read."""
    valid: defaultdict[str, Counter[str]] = defaultdict(Counter)
    by_area: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
    read = 0
    for key, (gross, invalid) in batch.rows(PROVINCE_ADS).scan(day):
        _, province, ad = split_key(key)
        area = areas.area_of(province)
        for place in (join_key(day, "province", province), join_key(day, "area", area)):
            valid[place][ad] += gross - invalid
        if areas.entries:
            row = by_area[join_key(day, area, ad)]
            row[:] = row[0] + gross, row[1] + invalid
        read += 1
    batch.rows(AREA_ADS).update(dict.fromkeys(key for key, _ in batch.rows(AREA_ADS).scan(day)) | by_area)
    # Even unchanged leaders are sent, because `rank` must merge them again for another top size.
    places = {key for key, _ in batch.rows(LEADERS).scan(day)} | valid.keys()
    _publish(batch, day, {place: top(valid[place], batch.settings.top_n) for place in sorted(places)})
    return read


def _publish(batch: Batch, day: str, moved: Mapping[str, Any]) -> None:
    batch.rows(LEADERS).update(moved)
    items = [(key, batch.shard.index, leaders) for key, leaders in moved.items()]
    batch.send(channels.LEADERS, shard_of(day, batch.settings.partitions), items, day)
