"""`route` and `screen` for a report, which has every click before it judges any.

No verdict changes later, so nothing is kept for a retraction: that is most of what the live `screen` costs.
It knows no rules, no single verdicts and no resends. A report that needs any of these runs the live agents,
from the start or from the first click that has further fields.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress

import orjson

from adflow.engine.batch import Batch, split
from adflow.engine.bulk_json import cut, dump_for_cutting, load_all
from adflow.engine.channel import Channel
from adflow.engine.days.dates import group_by_day
from adflow.engine.state.spool import Spool
from adflow.formats.schema import Chunk, Row
from adflow.jobs.clicks import blacklist, channels
from adflow.jobs.clicks.changes import Changes, Minutes, place_of
from adflow.jobs.clicks.click import EXTRAS, TIME, UNKNOWN, USER, as_clicks
from adflow.jobs.clicks.verdict import BLACKLISTED, VALID, is_offence, is_valid

# Tells `screen` that every click has been read.
END: Channel[bool] = Channel("screen", "end")

# Users are hashed into this many cells, which take 4 MiB. A user whose cell has no more clicks than the
# threshold is no offender. The others are suspects, and only their clicks are counted by user and ad.
_CELLS = 1 << 20
# Memory holds the user-ad pairs of one bucket of suspects at a time.
_BUCKETS = 256
# Two further buckets of the spool hold every click, and its cell.
_ALL_CLICKS, _THEIR_CELLS = -1, -2
# Sums are sent on, and suspects' clicks are spooled, once so many clicks have gone into them.
_HELD_CLICKS = 100_000


def _has_further_fields(chunk: Chunk) -> bool:
    return max(map(len, chunk.rows), default=0) > EXTRAS


class BatchMode:
    """Holds the clicks between the two agents, so it needs a single shard that never restarts."""

    def __init__(self, spool: Spool, route: Callable[[Batch], None], screen: Callable[[Batch], None]) -> None:
        self._route, self._screen, self._is_live = route, screen, False
        self._spool = spool
        self._cell_clicks = array("I", [0]) * _CELLS
        # Gross clicks by day, ad and city. They are summed to the end, so that each row is written only once.
        self._places: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        self._minutes: defaultdict[str, Minutes] = defaultdict(Minutes)
        self._held_clicks = 0

    def set_aside(self, batch: Batch) -> None:
        """Count each click as gross and in its user's cell, and spool it."""
        if not self._is_live and any(map(_has_further_fields, batch.chunks)):
            self._go_live(batch)
        if self._is_live:
            self._route(batch)
            return
        cell_clicks = self._cell_clicks
        for day, clicks in batch.records.items():
            self._places[day].update(map(place_of, clicks))
            self._minutes[day].add(clicks)
            self._held_clicks += len(clicks)
            cells = [hash(click[USER]) % _CELLS for click in clicks]
            for cell in cells:
                cell_clicks[cell] += 1
            self._spool.add(_ALL_CLICKS, dump_for_cutting(clicks))
            self._spool.add(_THEIR_CELLS, orjson.dumps(cells))
        if self._held_clicks >= _HELD_CLICKS:
            self._send_minutes(batch)

    def judge(self, batch: Batch) -> None:
        """Once every click has been read: ban the offenders, and count their invalid clicks."""
        if self._is_live:
            self._screen(batch)
        if self._is_live or not batch.received(END):
            return
        self._send_minutes(batch)
        while self._places:
            day, sums = self._places.popitem()
            batch.send(channels.GROSS_BY_CITY, 0, [("\t".join(place), n) for place, n in sums.items()], day)
        for clicks in self._suspect_clicks(batch.settings.ban_threshold):
            for bucket, part in enumerate(split(clicks, USER, _BUCKETS)):
                if part:
                    self._spool.add(bucket, orjson.dumps(part))
        changes = Changes(batch)
        for bucket in range(_BUCKETS):
            if offenders := self._ban_offenders(batch, bucket):
                self._invalidate(bucket, offenders, changes)
        changes.send()

    def _go_live(self, batch: Batch) -> None:
        """Take back what has been counted, and send the spooled clicks to the live `screen`."""
        self._is_live = True
        self._send_minutes(batch)
        for page in self._spool.pages(_ALL_CLICKS):
            for day, clicks in group_by_day(load_all(cut(page)), TIME, batch.settings.zone).items():
                self._minutes[day].add(clicks)
                batch.send(channels.CLICKS, 0, clicks, day)
        self._send_minutes(batch, sign=-1)

    def _send_minutes(self, batch: Batch, sign: int = 1) -> None:
        for day, minutes in self._minutes.items():
            sums = [(key, sign * count) for key, count in minutes.items()]
            tallies = [(ad, UNKNOWN, VALID.reason, count, 0, "0") for (ad, _), count in sums]
            batch.send(channels.GROSS_BY_MINUTE, 0, sums, day)
            batch.send(channels.TALLIES, 0, tallies, day)
        self._minutes.clear()
        self._held_clicks = 0

    def _suspect_clicks(self, threshold: int) -> Iterator[Sequence[Row]]:
        is_full = bytes(map(threshold.__lt__, self._cell_clicks))
        found: list[bytes] = []
        for page, cells in zip(self._spool.pages(_ALL_CLICKS), self._spool.pages(_THEIR_CELLS), strict=True):
            found += compress(cut(page), map(is_full.__getitem__, orjson.loads(cells)))
            if len(found) >= _HELD_CLICKS:
                yield load_all(found)
                found = []
        yield load_all(found)

    def _days_of(self, batch: Batch, bucket: int) -> Iterator[tuple[str, list[Row]]]:
        for page in self._spool.pages(bucket):
            yield from group_by_day(orjson.loads(page), TIME, batch.settings.zone).items()

    def _ban_offenders(self, batch: Batch, bucket: int) -> dict[str, str | None]:
        """Ban the offenders among a bucket's users, and give their ban days."""
        pairs: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        for day, clicks in self._days_of(batch, bucket):
            pairs[day].update([(user, ad) for _, _, _, user, ad in clicks])
        threshold = batch.settings.ban_threshold
        offenders = {}
        for day, counts in pairs.items():
            for (user, ad), count in counts.items():
                if is_offence(user, count, threshold):
                    blacklist.add_offence(batch, day, user, ad, retract=False)
                    offenders[user] = blacklist.bans(batch)[user]
        return offenders

    def _invalidate(self, bucket: int, offenders: dict[str, str | None], changes: Changes) -> None:
        found = 0
        for day, rows in self._days_of(changes.batch, bucket):
            for click in as_clicks([row for row in rows if row[USER] in offenders]):
                if not is_valid(day, offenders[click[USER]]):
                    changes.move(day, click, VALID, BLACKLISTED)
                    if (found := found + 1) % _HELD_CLICKS == 0:
                        changes.send()
