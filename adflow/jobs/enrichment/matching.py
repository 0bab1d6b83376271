"""Which resource row an event takes, and the record that they make."""

from collections.abc import Iterator, Sequence
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.bulk_json import dump_all
from adflow.engine.days.dates import DAY_MS, day_of, next_day, start_of
from adflow.engine.days.day_state import admit, day_states
from adflow.engine.state.table import Table, join_key, split_key
from adflow.formats.schema import Row
from adflow.jobs.enrichment.layouts import KEY, OWN, TIME, VALUE
from adflow.jobs.enrichment.tables import LAST_RESOURCES
from adflow.jobs.enrichment.versions import Version, Versions

# A resource row matches events for this long after its own time.
_WINDOW_MS = DAY_MS
_NO_MATCH = (None, None, None)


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
