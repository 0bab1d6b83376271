"""`route` and `screen` for a report, which has every click before it judges any.

No verdict changes later, so nothing is kept for a retraction: that is most of what the live `screen` costs.
It knows no rules, no single verdicts and no resends. A report that needs any of these runs the live agents.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from adflow.engine.batch import Batch, split
from adflow.engine.channel import Channel
from adflow.engine.state.spool import Spool
from adflow.errors import UserError
from adflow.formats.schema import Chunk, Row
from adflow.jobs.clicks import blacklist, channels
from adflow.jobs.clicks.changes import Changes, minutes_of, places_of
from adflow.jobs.clicks.click import EXTRAS, UNKNOWN, USER, as_clicks
from adflow.jobs.clicks.verdict import BLACKLISTED, VALID, is_offence, is_valid

# Tells `screen` that every click has been read.
END: Channel[bool] = Channel("screen", "end")

# Memory holds the user-ad pairs of one bucket at a time.
_BUCKETS = 256
# Invalid clicks are summed once so many have been found.
_SUMMED_CLICKS = 50_000


def has_further_fields(chunk: Chunk) -> bool:
    return max(map(len, chunk.rows), default=0) > EXTRAS


class BatchMode:
    """Holds the clicks between the two agents, so it needs a single shard that never restarts."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        # Gross clicks by day, ad and city. They are summed in memory, so that each row is written only once.
        self._gross: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def set_aside(self, batch: Batch) -> None:
        """Count each click as gross, and keep it in its user's bucket."""
        if any(map(has_further_fields, batch.chunks)):
            raise UserError(
                "records that `adflow feed` sent with further fields follow records with none; "
                "name their file first, so that resends are looked for from the start"
            )
        pages: defaultdict[int, dict[str, Sequence[Row]]] = defaultdict(dict)
        for day, clicks in batch.records.items():
            self._gross[day].update(places_of(clicks))
            minutes = Counter(minutes_of(clicks)).items()
            batch.send(channels.GROSS_BY_MINUTE, 0, list(minutes), day)
            tallies = [(ad, UNKNOWN, VALID.reason, count, 0, "0") for (ad, _), count in minutes]
            batch.send(channels.TALLIES, 0, tallies, day)
            for bucket, part in enumerate(split(clicks, USER, _BUCKETS)):
                if part:
                    pages[bucket][day] = part
        for bucket, page in pages.items():
            self._spool.add(bucket, page)

    def judge(self, batch: Batch) -> None:
        """Once every click has been read: ban the offenders, and count their invalid clicks."""
        if not batch.received(END):
            return
        while self._gross:
            day, sums = self._gross.popitem()
            batch.send(channels.GROSS_BY_CITY, 0, list(sums.items()), day)
        changes = Changes(batch)
        for bucket in self._spool.buckets():
            if offenders := self._ban_offenders(batch, bucket):
                self._invalidate(bucket, offenders, changes)
        changes.send()

    def _ban_offenders(self, batch: Batch, bucket: int) -> dict[str, str | None]:
        """Ban the offenders among a bucket's users, and give their ban days."""
        pairs: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        for page in self._spool.pages(bucket):
            for day, clicks in page.items():
                pairs[day].update([(user, ad) for _, _, _, user, ad in clicks])
        threshold = batch.settings.ban_threshold
        offenders = {}
        for day, counts in pairs.items():
            for (user, ad), clicks in counts.items():
                if is_offence(user, clicks, threshold):
                    blacklist.add_offence(batch, day, user, ad, retract=False)
                    offenders[user] = blacklist.bans(batch)[user]
        return offenders

    def _invalidate(self, bucket: int, offenders: dict[str, str | None], changes: Changes) -> None:
        found = 0
        for page in self._spool.pages(bucket):
            for day, rows in page.items():
                for click in as_clicks([row for row in rows if row[USER] in offenders]):
                    if not is_valid(day, offenders[click[USER]]):
                        changes.move(day, click, VALID, BLACKLISTED)
                        if (found := found + 1) % _SUMMED_CLICKS == 0:
                            changes.send()
