"""The Redis hash that shows each ad's last 60 minutes. It is made from the trend's rows, which are hours."""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import orjson

from adflow.admin.replica import ChangelogReplica
from adflow.engine.days.dates import day_of_minute
from adflow.engine.state.table import join_key, shard_of, split_key
from adflow.jobs.clicks.queries.trend import read_series
from adflow.jobs.clicks.tables import TREND, hour_key
from adflow.outputs.output import Cell
from adflow.outputs.redis.keys import Entry, SlidingHash, ranking
from adflow.runtime.task_context import TaskContext

_ROWS_BETWEEN_YIELDS = 2000


class LastHour(SlidingHash):
    async def due(self, fields: Collection[str], context: TaskContext, minute: int) -> list[str]:
        """One key for each of this worker's ads that the hash shows or should show."""
        ads, hours = set(fields), _hours(minute, context.settings.zone)
        for shard in context.shards:
            for hour in hours:
                for count, (key, _) in enumerate(context.view(shard).rows(TREND).scan(*hour), 1):
                    ads.add(_ad_of(key))
                    if count % _ROWS_BETWEEN_YIELDS == 0:
                        await asyncio.sleep(0)
        partitions = context.settings.partitions
        return [join_key(*max(hours), ad) for ad in ads if shard_of(ad, partitions) in context.stores]

    def changed(self, rows: Mapping[str, Any], context: TaskContext, minute: int) -> Iterator[Entry]:
        """An ad's 60 minutes span rows that may not have changed, so they are read from the tables."""
        settings = context.settings
        shown = tuple(join_key(*hour, "") for hour in _hours(minute, settings.zone))
        labels = [minute_label(each, settings.zone) for each in range(minute - 59, minute + 1)]
        by_shard: dict[int, list[str]] = {}
        for ad in {_ad_of(key) for key in rows if key.startswith(shown)}:
            by_shard.setdefault(shard_of(ad, settings.partitions), []).append(ad)
        for shard, ads in by_shard.items():
            counts = dict(read_series(context.view(shard), minute, sorted(ads)))
            for ad in ads:
                minutes = zip(labels, counts[ad], strict=True) if ad in counts else ()
                yield Entry("", ad, ranking([(label, clicks) for label, clicks in minutes if clicks]))

    def found(self, name: str, field: str, text: str) -> list[Cell]:
        """Each minute is compared by itself, since an ad's minutes come from rows that change separately."""
        try:
            cells = [_cell(name, field, *pair) for shown in orjson.loads(text) for pair in shown.items()]
        except (ValueError, TypeError, AttributeError):
            cells = []
        return cells or super().found(name, field, text)

    def allowed(self, replica: ChangelogReplica, minutes: tuple[int, int]) -> Iterator[Cell]:
        settings, (earliest, latest) = replica.app.settings, minutes
        for key, versions in replica.versions(TREND):
            _, hour, ad = split_key(key)
            for minute in range(max(earliest - 59, int(hour) * 60), min(latest + 1, int(hour) * 60 + 60)):
                counts = {version[minute % 60] if version else 0 for version in versions}
                # A minute at either end may or may not have been in the window when the hash was written.
                if not latest - 59 <= minute <= earliest:
                    counts.add(0)
                if any(counts):
                    label = minute_label(minute, settings.zone)
                    yield from (_cell(settings.redis_prefix + self.name, ad, label, n) for n in counts)


@lru_cache(maxsize=128)
def minute_label(minute: int, zone: ZoneInfo) -> str:
    return f"{datetime.fromtimestamp(minute * 60, zone):%H:%M}"


def _hours(last_minute: int, zone: ZoneInfo) -> set[tuple[str, str]]:
    """The day and hour of each `trend` row that the sliding hour touches."""
    minutes = range(last_minute - 59, last_minute + 1)
    return {(day_of_minute(minute, zone), hour_key(minute // 60)) for minute in minutes}


def _ad_of(key: str) -> str:
    _, _, ad = split_key(key)
    return ad


def _cell(name: str, ad: str, label: str, clicks: int) -> Cell:
    return Cell(name, {"field": ad, "minute": label}, {"clicks": clicks} if clicks else None)
