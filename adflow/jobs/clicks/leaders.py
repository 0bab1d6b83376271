"""The top ads of each place among one shard's ads. An ad lives in one shard, so merging these is exact."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import admit, open_days
from adflow.engine.ranking import top
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.areas import Areas
from adflow.jobs.clicks.tables import JUDGED_BY, LEADERS, PROVINCE_ADS


def update_leaders(batch: Batch, areas: Areas, day: str, changed: Mapping[str, Mapping[str, int]]) -> None:
    """`changed` holds the new valid clicks, by province and ad."""
    admit(batch, day)
    places = _places(areas, day, list(changed))
    old = batch.rows(LEADERS).load(places)
    new = {}
    for key, provinces in places.items():
        leaders = dict(old.get(key, ()))
        if len(provinces) == 1:
            clicks = changed[provinces[0]]
        else:
            clicks = _valid_clicks_of(
                batch, day, provinces, {ad for p in provinces for ad in changed.get(p, ())}
            )
        if any(clicks.get(ad, before) < before for ad, before in leaders.items()):
            clicks = _valid_clicks(batch, day, provinces)  # a leader fell, so any ad may take its place
        new[key] = top({**leaders, **clicks}, batch.settings.top_n)
    _publish(batch, day, {key: leaders for key, leaders in new.items() if leaders != old.get(key, [])})


def follow_areas(batch: Batch, areas: Areas) -> None:
    """Rank the open days again, one a batch, if they were ranked by another area map or top size."""
    wanted = {"areas": areas.entries, "top_n": batch.settings.top_n}
    state = batch.rows(JUDGED_BY).get(batch.stage, {})
    if {name: state.get(name) for name in wanted} != wanted:
        state = {**wanted, "days": open_days(batch)}
    elif not state["days"]:
        return
    if state["days"]:
        _rank_again(batch, areas, state["days"].pop(0))
        batch.wake_at(batch.now_ms)
    batch.rows(JUDGED_BY).put(batch.stage, state)


def is_ranked(batch: Batch, day: str) -> bool:
    return day not in batch.rows(JUDGED_BY).get(batch.stage)["days"]


def _rank_again(batch: Batch, areas: Areas, day: str) -> None:
    old = dict(batch.rows(LEADERS).scan(day))
    provinces = [place for _, kind, place in map(split_key, old) if kind == "province"]
    new: dict[str, Any] = {key: [] for key in old}
    for key, members in _places(areas, day, provinces).items():
        new[key] = top(_valid_clicks(batch, day, members), batch.settings.top_n)
    # Those that did not move too: with another top size, their merger does.
    _publish(batch, day, new)


def _places(areas: Areas, day: str, provinces: list[str]) -> dict[str, list[str]]:
    """The key of each place that the provinces are part of, with all of that place's provinces."""
    places = {join_key(day, "province", province): [province] for province in provinces}
    for area in map(areas.area_of, provinces):
        places[join_key(day, "area", area)] = areas.provinces_of(area)
    return places


def _valid_clicks(batch: Batch, day: str, provinces: list[str]) -> Counter[str]:
    clicks: Counter[str] = Counter()
    for province in provinces:
        for key, (gross, invalid) in batch.rows(PROVINCE_ADS).scan(day, province):
            clicks[split_key(key)[2]] += gross - invalid
    return clicks


def _valid_clicks_of(batch: Batch, day: str, provinces: list[str], ads: set[str]) -> Counter[str]:
    keys = {join_key(day, province, ad): ad for province in provinces for ad in ads}
    clicks: Counter[str] = Counter()
    for key, (gross, invalid) in batch.rows(PROVINCE_ADS).load(keys).items():
        clicks[keys[key]] += gross - invalid
    return clicks


def _publish(batch: Batch, day: str, moved: Mapping[str, Any]) -> None:
    batch.rows(LEADERS).update(moved)
    items = [(key, batch.shard.index, leaders) for key, leaders in moved.items()]
    batch.send(channels.LEADERS, shard_of(day, batch.settings.partitions), items, day)
