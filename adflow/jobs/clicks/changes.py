"""What new clicks and changed verdicts add to the counts. They are sent as sums, so a hot ad costs little."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from adflow.engine.batch import Batch
from adflow.engine.channel import Channel
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.state.table import join_key
from adflow.formats.schema import Row
from adflow.jobs.clicks import channels
from adflow.jobs.clicks.click import AD, CITY, EXTRAS, PROVINCE, TIME, UNKNOWN, Click, column, to_micros
from adflow.jobs.clicks.rules.model import BLACKLIST
from adflow.jobs.clicks.rules.versions import version_key
from adflow.jobs.clicks.tables import (
    LEDGER,
    MOVED_BY_RULES,
    RULE_CLICKS,
    RULE_TOTALS,
    add_to_sums,
    quarter_key,
)
from adflow.jobs.clicks.verdict import VALID, Verdict

# The fields by which a rule's marked clicks are ranked.
TOP_FIELDS = ("user", "ip", "publisher")
# The parts of a click by which the sums by city are keyed.
place_of = itemgetter(AD, PROVINCE, CITY)


class Tallies:
    """Sums clicks and their costs by ad and publisher."""

    def __init__(self) -> None:
        self._plain: Counter[str] = Counter()
        self._sums: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])

    def add(self, clicks: Sequence[Click]) -> None:
        if not any(map(itemgetter(EXTRAS), clicks)):
            self._plain.update(map(itemgetter(AD), clicks))
            return
        for _, _, _, _, ad, extras in clicks:
            total = self._sums[ad, (extras and extras.get("publisher")) or UNKNOWN]
            total[0] += 1
            if extras and (cost := extras.get("cost")):
                total[1] += 1
                total[2] += to_micros(cost)

    def items(self, signs: dict[str, int]) -> list[channels.Tally]:
        """Each sum once for each reason of `signs`."""
        sums = [*self._sums.items(), *(((ad, UNKNOWN), [count, 0, 0]) for ad, count in self._plain.items())]
        return [
            (ad, publisher, reason, sign * count, sign * priced, str(sign * micros))
            for reason, sign in signs.items()
            for (ad, publisher), (count, priced, micros) in sums
        ]


class Minutes:
    """Sums clicks by ad and minute."""

    def __init__(self) -> None:
        self._ads: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def add(self, clicks: Sequence[Row]) -> None:
        for minute, part in _by_minute(clicks).items():
            self._ads[minute].update(map(itemgetter(AD), part))

    def items(self) -> list[tuple[tuple[str, int], int]]:
        return [((ad, minute), count) for minute, ads in self._ads.items() for ad, count in ads.items()]


class Gross:
    """Sums one day's new clicks on the ads of one shard."""

    def __init__(self) -> None:
        self._places: Counter[str] = Counter()
        self._minutes = Minutes()
        self._tallies = Tallies()

    def add(self, clicks: Sequence[Click]) -> None:
        self._places.update(_places_of(clicks))
        self._minutes.add(clicks)
        self._tallies.add(clicks)

    def send(self, batch: Batch, shard: int, day: str) -> None:
        batch.send(channels.GROSS_BY_CITY, shard, list(self._places.items()), day)
        batch.send(channels.GROSS_BY_MINUTE, shard, self._minutes.items(), day)
        batch.send(channels.TALLIES, shard, self._tallies.items({VALID.reason: 1}), day)
        add_to_sums(batch, LEDGER, {"screen": (self._places.total(), 0)})


class Changes:
    """Collects one batch's changes. Nothing takes effect before `send`."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        # By day, the verdict before and after, and the cause.
        self._moved: defaultdict[tuple[str, Verdict, Verdict, int], list[Click]] = defaultdict(list)
        # The new clicks, by day and by the shard of their ad.
        self._gross: defaultdict[tuple[str, int], Gross] = defaultdict(Gross)

    def add_gross(self, day: str, clicks: Sequence[Click]) -> None:
        """Count new clicks as valid. Those that are not must be moved as well."""
        for shard, part in enumerate(self.batch.split(clicks, by=AD)):
            self._gross[day, shard].add(part)

    def move(self, day: str, click: Click, before: Verdict, after: Verdict, cause: int = 0) -> None:
        """`cause` is the version of the rules whose coming has changed the verdict, if one has."""
        if before != after:
            self._moved[day, before, after, cause].append(click)

    def send(self) -> None:
        for (day, shard), gross in self._gross.items():
            gross.send(self.batch, shard, day)
        self._gross.clear()
        for (day, before, after, cause), clicks in self._moved.items():
            if before.reason != after.reason:
                self._change_reason(day, clicks, before, after, cause)
            for rule in sorted({*before.marked, *after.marked}):
                marked = (rule in after.marked) - (rule in before.marked)
                invalid = (rule == after.reason) - (rule == before.reason)
                self._count_for_rule(day, clicks, rule, marked, invalid)
        self._moved.clear()

    def _change_reason(
        self, day: str, clicks: list[Click], before: Verdict, after: Verdict, cause: int
    ) -> None:
        sign = before.is_valid - after.is_valid
        for shard, part in enumerate(self.batch.split(clicks, by=AD)):
            tallies = Tallies()
            tallies.add(part)
            self.batch.send(channels.TALLIES, shard, tallies.items({before.reason: -1, after.reason: 1}), day)
            if sign:
                places, minutes = Counter(_places_of(part)), Minutes()
                minutes.add(part)
                self._send_sums(channels.INVALID_BY_CITY, shard, day, places.items(), sign)
                self._send_sums(channels.INVALID_BY_MINUTE, shard, day, minutes.items(), sign)
        add_to_sums(self.batch, LEDGER, {"screen": (0, sign * len(clicks))})
        totals = {after.reason: (len(clicks), 0), before.reason: (0, len(clicks))}
        by_rule = {rule: pair for rule, pair in totals.items() if rule not in (VALID.reason, BLACKLIST)}
        add_to_sums(self.batch, RULE_TOTALS, by_rule)
        if cause:
            moved = (len(clicks) * (sign > 0), len(clicks) * (sign < 0))
            add_to_sums(self.batch, MOVED_BY_RULES, {version_key(cause): moved})

    def _count_for_rule(self, day: str, clicks: list[Click], rule: str, marked: int, invalid: int) -> None:
        quarters = Counter(map(quarter_key, map(itemgetter(TIME), clicks))) if marked or invalid else {}
        sums = {join_key(day, rule, quarter): (marked * n, invalid * n) for quarter, n in quarters.items()}
        add_to_sums(self.batch, RULE_CLICKS, sums)
        for field in TOP_FIELDS if marked else ():
            values = Counter(filter(None, column(clicks, field)))
            items = [(value, rule, field, marked * count) for value, count in values.items()]
            self.batch.scatter(channels.MARKED_BY_VALUE, items, by=0, day=day)

    def _send_sums(
        self, channel: Channel[Any], shard: int, day: str, sums: Iterable[tuple[Any, int]], sign: int
    ) -> None:
        self.batch.send(channel, shard, [(key, sign * count) for key, count in sums], day)


def _places_of(clicks: Sequence[Row]) -> Iterator[str]:
    return map("\t".join, map(place_of, clicks))


def _by_minute(clicks: Sequence[Row]) -> Mapping[int, Sequence[Row]]:
    times = list(map(itemgetter(TIME), clicks))
    if times and min(times) // MINUTE_MS == max(times) // MINUTE_MS:
        return {times[0] // MINUTE_MS: clicks}
    groups = defaultdict(list)
    for time_ms, click in zip(times, clicks, strict=True):
        groups[time_ms // MINUTE_MS].append(click)
    return groups
