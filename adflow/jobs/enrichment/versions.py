"""Stores a day's resource rows by key, and finds a key's newest row at a given time.

A key's row is a list of versions in order of time. A list that grows too long becomes {"spans": [...]}, and
its versions move to a row for each span of time, which may be parted again. So no row grows large.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from operator import itemgetter
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.state.table import join_key
from adflow.jobs.enrichment.tables import RESOURCES

# [time, file, enodeb_id], and a dict of the user's own columns if there are any.
Version = Sequence[Any]

# The first spans are 2**20 ms long. Each further level has 32 to a span, down to 32 ms, which always fit.
_FIRST_SPAN_BITS = 20
_LEVEL_BITS = 5
_MAX_VERSIONS = 1 << _LEVEL_BITS

_time = itemgetter(0)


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
