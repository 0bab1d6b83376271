"""Merges the shards' leaders into the top ads, and keeps each day's totals."""

from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.ranking import top
from adflow.engine.state.table import join_key
from adflow.jobs.clicks.tables import CONTENDERS, DAY_TOTALS, TOP_ADS, add_to_ledger


def merge_leaders(batch: Batch, leaders: list[tuple[str, int, list[Any]]]) -> None:
    batch.rows(CONTENDERS).update({join_key(place, str(shard)): ads for place, shard, ads in leaders})
    _merge(batch, {place for place, _, _ in leaders})


def add_to_day(batch: Batch, day: str, added: list[tuple[int, int]]) -> None:
    gross, invalid = map(sum, zip(*added, strict=True))
    totals = _totals(batch, day)
    totals["gross"] += gross
    totals["invalid"] += invalid
    batch.rows(DAY_TOTALS).put(day, totals)
    add_to_ledger(batch, gross, invalid)


def name_version(batch: Batch, day: str, version: int) -> None:
    batch.rows(DAY_TOTALS).put(day, _totals(batch, day) | {"rules": version})


def _totals(batch: Batch, day: str) -> dict[str, Any]:
    totals: dict[str, Any] = batch.rows(DAY_TOTALS).get(day, {"gross": 0, "invalid": 0, "final": False})
    return totals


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
