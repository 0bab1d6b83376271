"""The top ads of each province and area.

`count` keeps the leaders among one shard's ads, and `rank` merges them. An ad lives in one shard, so that is
exact. `rank` also keeps each day's totals.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any
from weakref import WeakValueDictionary

import orjson

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import open_days
from adflow.engine.ranking import top
from adflow.engine.state.shard import View
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.errors import UnavailableError
from adflow.jobs.clicks import channels, tables

# A map may be too large for a row, so the tables hold its digest, and queries find the map here.
_by_digest: WeakValueDictionary[str, "Areas"] = WeakValueDictionary()

# For each (kind of place, place), the valid clicks of some ads there.
ValidClicks = defaultdict[tuple[str, str], dict[str, int]]

# Ranking even an empty day costs about as much as reading this many rows.
_DAY_ROWS = 100


class Areas:
    """A province with no entry is an area of its own name."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.entries = dict(entries)
        self.digest = sha256(orjson.dumps(self.entries, option=orjson.OPT_SORT_KEYS)).hexdigest()
        self._members = defaultdict(list)
        for province, area in sorted(entries.items()):
            self._members[area].append(province)
        # The map that was registered first is kept alive for as long as any equal one is in use.
        self._registered = _by_digest.setdefault(self.digest, self)

    def area_of(self, province: str) -> str:
        return self.entries.get(province, province)

    def provinces_of(self, area: str) -> list[str]:
        return self._members.get(area, []) + ([] if area in self.entries else [area])

    def provinces_in(self, areas: Sequence[str], provinces: Sequence[str] = ()) -> list[str]:
        """The provinces of the areas, or those of `provinces` that lie in one, sorted."""
        members = {province for area in areas for province in self.provinces_of(area)}
        return sorted(members.intersection(provinces or members))


def areas_of(view: View) -> Areas:
    """The map that the open days are ranked by."""
    digest = view.rows(tables.JUDGED_BY).get("count", {}).get("areas_digest")
    if areas := _by_digest.get(digest):
        return areas
    raise UnavailableError("the worker is taking up its map of areas; ask again soon")


def update_leaders(batch: Batch, areas: Areas, day: str, changed: ValidClicks) -> None:
    if not is_ranked(batch, day):
        return  # `follow_areas` will rank the whole day from its counts.
    keys = {join_key(day, *place): place for place in changed}
    old = batch.rows(tables.LEADERS).load(keys)
    new = {}
    for key, (kind, place) in keys.items():
        leaders, clicks = dict(old.get(key, ())), changed[kind, place]
        is_full = len(leaders) == batch.settings.top_n
        if is_full and leaders.keys().isdisjoint(clicks) and max(clicks.values()) < min(leaders.values()):
            continue
        if any(clicks.get(ad, before) < before for ad, before in leaders.items()):
            # A leader has lost clicks, so any other ad may now be ahead of it.
            rows = batch.rows(
                tables.AREA_ADS if kind == "area" and areas.entries else tables.PROVINCE_ADS
            ).scan(day, place)
            clicks = {split_key(key)[2]: gross - invalid for key, (gross, invalid) in rows}
        new[key] = top({**leaders, **clicks}, batch.settings.top_n)
    _publish(batch, day, {key: leaders for key, leaders in new.items() if leaders != old.get(key, [])})


def follow_areas(batch: Batch, areas: Areas) -> None:
    """Rank the open days again, a page's worth in a batch, if they were ranked by another map or top size."""
    wanted = {"areas_digest": areas.digest, "top_n": batch.settings.top_n}
    state = batch.rows(tables.JUDGED_BY).get(batch.stage, {})
    if {name: state.get(name) for name in wanted} != wanted:
        state = {**wanted, "days": open_days(batch)}
    elif not state["days"]:
        return
    budget = batch.page_rows
    while state["days"] and budget > 0:
        budget -= _DAY_ROWS + _rank_again(batch, areas, state["days"].pop(0))
        batch.wake_at(batch.now_ms)
    batch.rows(tables.JUDGED_BY).put(batch.stage, state)


def is_ranked(batch: Batch, day: str) -> bool:
    return day not in batch.rows(tables.JUDGED_BY).get(batch.stage)["days"]


def _rank_again(batch: Batch, areas: Areas, day: str) -> int:
    """Sum the day's areas anew from its provinces, and rank both. Gives the number of rows read."""
    valid: defaultdict[str, Counter[str]] = defaultdict(Counter)
    by_area: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
    read = 0
    for key, (gross, invalid) in batch.rows(tables.PROVINCE_ADS).scan(day):
        _, province, ad = split_key(key)
        area = areas.area_of(province)
        for place in (join_key(day, "province", province), join_key(day, "area", area)):
            valid[place][ad] += gross - invalid
        if areas.entries:
            row = by_area[join_key(day, area, ad)]
            row[:] = row[0] + gross, row[1] + invalid
        read += 1
    batch.rows(tables.AREA_ADS).update(
        dict.fromkeys(key for key, _ in batch.rows(tables.AREA_ADS).scan(day)) | by_area
    )
    # Even unchanged leaders are sent, because `rank` must merge them again for another top size.
    places = {key for key, _ in batch.rows(tables.LEADERS).scan(day)} | valid.keys()
    _publish(batch, day, {place: top(valid[place], batch.settings.top_n) for place in sorted(places)})
    return read


def _publish(batch: Batch, day: str, moved: Mapping[str, Any]) -> None:
    batch.rows(tables.LEADERS).update(moved)
    items = [(key, batch.shard.index, leaders) for key, leaders in moved.items()]
    batch.send(channels.LEADERS, shard_of(day, batch.settings.partitions), items, day)


def merge_leaders(batch: Batch, leaders: list[tuple[str, int, list[Any]]]) -> None:
    batch.rows(tables.CONTENDERS).update({join_key(place, str(shard)): ads for place, shard, ads in leaders})
    _merge(batch, {place for place, _, _ in leaders})


def add_to_day(batch: Batch, day: str, added: list[tuple[int, int]]) -> None:
    gross, invalid = map(sum, zip(*added, strict=True))
    totals = _totals(batch, day)
    totals["gross"] += gross
    totals["invalid"] += invalid
    batch.rows(tables.DAY_TOTALS).put(day, totals)
    tables.add_to_ledger(batch, gross, invalid)


def name_version(batch: Batch, day: str, version: int) -> None:
    batch.rows(tables.DAY_TOTALS).put(day, _totals(batch, day) | {"rules": version})


def _totals(batch: Batch, day: str) -> dict[str, Any]:
    totals: dict[str, Any] = batch.rows(tables.DAY_TOTALS).get(
        day, {"gross": 0, "invalid": 0, "final": False}
    )
    return totals


def mark_final(batch: Batch, day: str) -> None:
    if totals := batch.rows(tables.DAY_TOTALS).get(day):
        batch.rows(tables.DAY_TOTALS).put(day, totals | {"final": True})


def _merge(batch: Batch, places: set[str]) -> None:
    shards = range(batch.settings.partitions)
    keys = {f"{place}\t{shard}": place for place in places for shard in shards}
    clicks: dict[str, dict[str, int]] = {place: {} for place in places}
    for key, leaders in batch.rows(tables.CONTENDERS).load(keys).items():
        clicks[keys[key]].update(leaders)
    old = batch.rows(tables.TOP_ADS).load(places)
    for place in places:
        if (ads := top(clicks[place], batch.settings.top_n)) != old.get(place):
            batch.rows(tables.TOP_ADS).put(place, ads)
