"""What `screen` tells `count` and `trend`: sums, so that a hot ad costs one item per city or minute."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.state.table import shard_of
from adflow.formats.schema import Row
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.schema import AD
from adflow.jobs.clicks.tables import add_to_ledger


def send_clicks(batch: Batch, day: str, clicks: Sequence[Row], invalid: Sequence[Row]) -> None:
    """`invalid` are those of the clicks that were invalid on arrival."""
    for some, by_city, by_minute in (
        (clicks, channels.GROSS_BY_CITY, channels.GROSS_BY_MINUTE),
        (invalid, channels.INVALID_BY_CITY, channels.INVALID_BY_MINUTE),
    ):
        for shard, part in enumerate(batch.split(some, by=AD)):
            batch.send(by_city, shard, list(Counter(places_of(part)).items()), day)
            batch.send(by_minute, shard, list(Counter(minutes_of(part)).items()), day)
    add_to_ledger(batch, len(clicks), len(invalid))


def places_of(clicks: Sequence[Row]) -> list[str]:
    return [f"{ad}\t{province}\t{city}" for _, province, city, _, ad in clicks]


def minutes_of(clicks: Sequence[Row]) -> list[tuple[str, int]]:
    return [(ad, time_ms // MINUTE_MS) for time_ms, _, _, _, ad in clicks]


class Invalidations:
    """Collects the stored clicks that become invalid, or valid again."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._sums: defaultdict[tuple[Channel[Any], int, str], Counter[Any]] = defaultdict(Counter)
        self._total = 0

    def add(self, day: str, ad: str, entries: Iterable[Row], sign: int) -> int:
        """Take back the entries of a row of `user_ads`, or with a `sign` of -1 restore them. Give the sum."""
        before = self._total
        shard = shard_of(ad, self._batch.settings.partitions)
        places = self._sums[channels.INVALID_BY_CITY, shard, day]
        minutes = self._sums[channels.INVALID_BY_MINUTE, shard, day]
        for minute, province, city, clicks in entries:
            places[f"{ad}\t{province}\t{city}"] += sign * clicks
            minutes[ad, minute] += sign * clicks
            self._total += sign * clicks
        return self._total - before

    def send(self) -> None:
        for (channel, shard, day), sums in self._sums.items():
            self._batch.send(channel, shard, list(sums.items()), day)
        add_to_ledger(self._batch, 0, self._total)
