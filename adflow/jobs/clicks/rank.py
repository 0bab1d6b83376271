"""Merges the shards' leaders into the top ads, and keeps each day's totals."""

from adflow.engine.batch import Batch
from adflow.engine.ranking import top
from adflow.engine.state.table import join_key
from adflow.jobs.clicks.tables import CONTENDERS, DAY_TOTALS, TOP_ADS, add_to_ledger


def rank(batch: Batch) -> None:
    for items in batch.received("leaders").values():
        batch.rows(CONTENDERS).update(
            {join_key(place, str(shard)): leaders for place, shard, leaders in items}
        )
        _merge(batch, {place for place, _, _ in items})
    for day, items in batch.received("totals").items():
        gross, invalid = map(sum, zip(*items, strict=True))
        totals = batch.rows(DAY_TOTALS).get(day, {"gross": 0, "invalid": 0, "final": False})
        totals["gross"] += gross
        totals["invalid"] += invalid
        batch.rows(DAY_TOTALS).put(day, totals)
        add_to_ledger(batch, gross, invalid)


def mark_final(batch: Batch, day: str) -> None:
    if totals := batch.rows(DAY_TOTALS).get(day):
        batch.rows(DAY_TOTALS).put(day, totals | {"final": True})


def _merge(batch: Batch, places: set[str]) -> None:
    shards = range(batch.settings.partitions)
    keys = {f"{place}\t{shard}": place for place in places for shard in shards}
    clicks: dict[str, dict[str, int]] = {place: {} for place in places}
    for key, leaders in batch.rows(CONTENDERS).load(keys).items():
        clicks[keys[key]].update(leaders)
    old = batch.rows(TOP_ADS).load(places)
    for place in places:
        if (ads := top(clicks[place], batch.settings.top_n)) != old.get(place):
            batch.rows(TOP_ADS).put(place, ads)
