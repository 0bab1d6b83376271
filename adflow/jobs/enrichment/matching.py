"""A day's resource rows by key, which of them an event takes, and the record that they make.

A key's row is a list of versions in order of time. A list that grows too long becomes {"spans": [...]}, and
its versions move to a row for each span of time, which may be parted again. So no row grows large.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from operator import itemgetter
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.days.dates import DAY_MS, day_of, next_day, start_of
from adflow.engine.days.day_state import admit, day_states
from adflow.engine.frames import dump_all
from adflow.engine.state.table import Table, join_key, split_key
from adflow.formats.schema import Row
from adflow.jobs.enrichment.layouts import KEY, OWN, TIME, VALUE
from adflow.jobs.enrichment.tables import LAST_RESOURCES, RESOURCES

# [time, file, enodeb_id], and a dict of the user's own columns if there are any.
Version = Sequence[Any]

# The first spans are 2**20 ms long. Each further level has 32 to a span, down to 32 ms, which always fit.
_FIRST_SPAN_BITS = 20
_LEVEL_BITS = 5
_MAX_VERSIONS = 1 << _LEVEL_BITS

_time = itemgetter(0)

# A resource row matches events for this long after its own time.
_WINDOW_MS = DAY_MS
_NO_MATCH = (None, None, None)


class Versions:
    """The rows of some keys on one day."""

    def __init__(self, batch: Batch, day: str, keys: Collection[str]) -> None:
        self._table = batch.rows(RESOURCES)
        self._prefix = join_key(day, "")
        self._rows = self._table.load([self._prefix + key for key in keys])
        self._changed: dict[str, Any] = {}

    def newest(self, key: str, time_ms: int) -> Version | None:
        """The last version at or before the time."""
        row = self._rows.get(self._prefix + key)
        return row and self._newest(self._prefix + key, row, time_ms, _FIRST_SPAN_BITS)

    def add(self, key: str, version: Version) -> None:
        """For one key and time, the later file by name wins, and then the version added later."""
        key = self._prefix + key
        if key in self._rows:
            self._add(key, self._rows[key], version, _FIRST_SPAN_BITS)
        else:
            self._rows[key] = self._changed[key] = [version]

    def save(self) -> None:
        self._table.update(self._changed)

    def _newest(self, key: str, row: Any, time_ms: int, bits: int) -> Version | None:
        if type(row) is list:
            at = bisect_right(row, time_ms, key=_time)
            return row[at - 1] if at else None
        at = bisect_right(row["spans"], time_ms >> bits)
        # The time's own span may hold only later versions; the span before it holds none of those.
        for span in reversed(row["spans"][max(0, at - 2) : at]):
            if version := self._newest(*self._part(key, span), time_ms, bits - _LEVEL_BITS):
                return version
        return None

    def _add(self, key: str, row: Any, version: Version, bits: int) -> None:
        if type(row) is dict:
            span, spans = _time(version) >> bits, row["spans"]
            if span not in spans:
                spans.insert(bisect_left(spans, span), span)
                self._changed[key] = row
            self._add(*self._part(key, span), version, bits - _LEVEL_BITS)
            return
        at = bisect_left(row, _time(version), key=_time)
        if at == len(row) or _time(row[at]) != _time(version):
            row.insert(at, version)
        elif version[1] >= row[at][1]:
            row[at] = version
        else:
            return
        self._changed[key] = row
        if len(row) > _MAX_VERSIONS:
            self._rows[key] = {"spans": []}
            for each in row:
                self._add(key, self._rows[key], each, bits)

    def _part(self, key: str, span: int) -> tuple[str, Any]:
        key = f"{key}\t{span}"
        if key not in self._rows:
            self._rows[key] = self._table.get(key, [])
        return key, self._rows[key]


def as_versions(file: str, rows: Sequence[Row]) -> list[tuple[str, Version]]:
    return [(row[KEY], (row[TIME], file, row[VALUE], *row[OWN:])) for row in rows]


def store(batch: Batch, day: str, versions: Sequence[tuple[str, Version]]) -> None:
    """Keep (key, version) pairs until the day closes."""
    admit(batch, day)
    stored = Versions(batch, day, {key for key, _ in versions})
    for key, version in versions:
        stored.add(key, version)
    stored.save()


def match(batch: Batch, day: str, events: Sequence[Row]) -> list[Version | None]:
    """For each event of the day, the newest row of its key with event - 24 h < row time <= event."""
    found: list[Version | None] = [None] * len(events)
    unsure: Sequence[int] = range(len(events))
    for stored_day, start_ms in _days_back(batch, day):
        keys = {events[index][KEY] for index in unsure}
        newest, last = Versions(batch, stored_day, keys).newest, _last_versions(batch, stored_day, keys)
        still_unsure = []
        for index in unsure:
            event, best = events[index], found[index]
            version = last.get(event[KEY]) or newest(event[KEY], event[TIME])
            if version and version[0] > (best[0] if best else event[TIME] - _WINDOW_MS):
                found[index] = version
            if not version or version[0] < start_ms:
                still_unsure.append(index)
        unsure = still_unsure
    return found


def enrich(
    own_columns: Sequence[str], events: Sequence[Row], versions: Sequence[Version | None]
) -> list[tuple[bytes | None, bytes]]:
    """Each event's key and record. `own_columns` are those of the resource rows, null with no match."""
    nulls = dict.fromkeys(own_columns)
    records = []
    for event, version in zip(events, versions, strict=True):
        version = version or _NO_MATCH
        record = {
            "int_id": event[KEY],
            "rsrp": event[VALUE],
            "enodeb_id": version[2],
            "mro_timestamp": event[TIME],
            "res_timestamp": version[0],
        }
        if nulls or len(event) > OWN:
            for values in (*event[OWN:], nulls, *version[OWN:]):
                record.update(values)
        records.append(record)
    return list(zip([event[KEY].encode() for event in events], dump_all(records), strict=True))


def carry_over(batch: Batch, _table: Table, rows: list[tuple[str, Any]]) -> None:
    """A closing day hands each key's last row to the later days that it still serves."""
    day, zone = split_key(rows[0][0])[0], batch.settings.zone
    keys = [parts[1] for parts in (split_key(key) for key, _ in rows) if len(parts) == 2]
    later = next_day(day)
    stored, end_ms = Versions(batch, day, keys), start_of(later, zone)
    serving = [(key, version) for key in keys if (version := stored.newest(key, end_ms))]
    while True:
        start_ms = start_of(later, zone)
        serving = [(key, version) for key, version in serving if version[0] + _WINDOW_MS > start_ms]
        if not serving:
            return
        if later not in day_states(batch):
            # Storing them under a day with no record would open that day, which would then close too soon.
            batch.rows(LAST_RESOURCES).update({join_key(day, key): version for key, version in serving})
        elif day_states(batch)[later] == "open":
            store(batch, later, serving)
        later = next_day(later)


def _last_versions(batch: Batch, day: str, keys: set[str]) -> dict[str, Version]:
    """By key, what `carry_over` has kept of a closed day.

    After a repartition, a shard that has yet to close the day may hold such rows from one that had.
    """
    if day_states(batch)[day] == "expired" or not any(batch.rows(LAST_RESOURCES).scan(day)):
        return {}
    rows = batch.rows(LAST_RESOURCES).load([join_key(day, key) for key in keys])
    return {split_key(key)[1]: version for key, version in rows.items()}


def _days_back(batch: Batch, day: str) -> Iterator[tuple[str, int]]:
    """The stored days whose rows can serve this one, newest first, each with its start. A day can be 23 h."""
    zone = batch.settings.zone
    first = day_of(start_of(day, zone) - _WINDOW_MS + 1, zone)
    while day >= first:
        start_ms = start_of(day, zone)
        if day in day_states(batch):
            yield day, start_ms
        day = day_of(start_ms - 1, zone)
