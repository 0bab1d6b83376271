"""Finds the clicks of a day that some rules would mark, for `what-if --rules` and `adjust credit --rules`.

A rule is an expression over a day's clicks (`rules/kinds.py`), but a large day does not fit into memory. So a
first pass keeps only a hash of each click's key and time. The clicks whose hashes are crowded enough to break
the rule are its suspects. A second pass runs the expression on the suspects' real values, so a collision of
hashes costs time but never marks a click.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import replace
from weakref import finalize

from adflow.engine.days.dates import start_of
from adflow.engine.frames import concat
from adflow.engine.queries.cluster import Cluster, off_loop
from adflow.engine.queries.parameters import Answer
from adflow.errors import UnavailableError
from adflow.jobs.clicks.adjustments import Corrections
from adflow.jobs.clicks.api.filters import ClickFilter, filtered_columns, passing
from adflow.jobs.clicks.api.scan import fields_of, scan
from adflow.jobs.clicks.click import MINUTE_ONLY, MIXER, STANDARD, Fields, columns_for
from adflow.jobs.clicks.rules import kinds
from adflow.jobs.clicks.rules.model import Rule
from adflow.jobs.clicks.verdict import ALLOWED
from adflow.lazy import np, pl

# A first pass takes as many rules as give this many hashes, and a second about this many suspects.
_PASS_HASHES = 12_000_000
_PASS_SUSPECTS = 1_500_000
# A day of up to this many clicks is read only once, and held in memory.
_HELD_CLICKS = 600_000
# The last bits of a repeat's hash hold the click's time within its day.
_TIME_BITS = 28
_SIEVE_CELLS = 1 << 24
# A repeat's suspects are shared out by periods of at least this length.
_PERIOD_MS = 600_000
# `forget` leaves these fields. A rule that reads any other cannot judge a forgotten user's clicks.
_NEVER_BLANKED = {"time", "ad", "province", "city", "publisher", "cost"}

# Compiled tests by their rule's digest, kept while the rule is in use so that a month's days share them.
_selectors: dict[str, kinds.Selector] = {}


class Trial:
    """One day's clicks as they were at the first pass. A click is known by its place in the scan, `n`."""

    def __init__(
        self, cluster: Cluster, day: Answer, columns: Sequence[str], corrections: Corrections | None = None
    ) -> None:
        """`day` is a row of `days.days`, and `columns` are those that `clicks` is to give."""
        self._cluster, self._day, self._columns, self._corrections = cluster, day, columns, corrections
        # The frames of a small day, which is read only once.
        self._held: list[pl.DataFrame] | None = None
        self._start_ms = start_of(day["day"], cluster.settings.zone)
        # How many rows each block had. Those of an open day go on growing.
        self._ends: dict[int, int] | None = None
        # By the rule's place in its file: the `n` of the clicks that it marks, sorted. Whether their users
        # are allowed is not considered.
        self._marks: dict[int, np.ndarray] = {}
        # By the name of a rule that bans: the users who break it.
        self.offenders: dict[str, set[str]] = {}

    async def judge(self, rules: Sequence[Rule]) -> None:
        day = self._day["day"]
        judges = {
            place: await off_loop(_Judge, rule, self._start_ms)
            for place, rule in enumerate(rules)
            if rule.covers(day)
        }
        if judges and self._day["gross"] <= _HELD_CLICKS:
            read = [*_hashed(judges.values()), *await self._compared(judges.values()), *self._columns]
            self._held = [clicks async for clicks in self._pass(read)]
        waiting, size = list(judges.values()), max(1, _PASS_HASHES // max(1, self._day["gross"]))
        for first in range(0, len(waiting), size):
            await self._run(waiting[first : first + size])
        self._marks = {place: judge.marks for place, judge in judges.items()}
        self.offenders = {judge.rule.name: judge.offenders for judge in judges.values() if judge.rule.bans}

    async def clicks(self) -> AsyncIterator[pl.DataFrame]:
        """All the clicks, with `marks`: a bit for each rule that marks one, at the rule's place."""

        def with_marks(clicks: pl.DataFrame) -> pl.DataFrame:
            bits, first = np.zeros(len(clicks), np.int64), clicks["n"][0]
            for place, numbers in self._marks.items():
                bits[_within(numbers, clicks) - first] |= 1 << place
            return clicks.with_columns(marks=bits)

        async for clicks in self._pass(self._columns):
            yield await off_loop(with_marks, clicks)

    async def _run(self, judges: list[_Judge]) -> None:
        async for clicks in self._pass(_hashed(judges)):
            fields = Fields(clicks)
            for judge in judges:
                await off_loop(judge.note, fields)
        judges = [judge for judge in judges if await off_loop(judge.find_suspects)]
        shares = -(-sum(len(judge.suspects) for judge in judges) // _PASS_SUSPECTS)
        for share in range(shares):
            async for clicks in self._pass(await self._compared(judges)):
                for judge in judges:
                    await off_loop(judge.collect, clicks, share, shares)
            for judge in judges:
                await off_loop(judge.mark)

    async def _compared(self, judges: Collection[_Judge]) -> list[str]:
        """The columns of the second pass."""
        read = [field for judge in judges for field in kinds.counted_fields(judge.rule)]
        if any(kinds.needs_order(judge.rule) for judge in judges):
            read += [*STANDARD, *await fields_of(self._cluster, [self._day])]
        return columns_for(["time", *read])

    async def _pass(self, columns: Sequence[str]) -> AsyncIterator[pl.DataFrame]:
        if self._held is not None:
            for clicks in self._held:
                yield clicks
            return
        ends, count = dict[int, int](), 0

        def numbered(clicks: pl.DataFrame) -> pl.DataFrame:
            found = dict(clicks.group_by("block").agg(pl.max("row") + 1).rows())
            if self._ends is not None and any(end > self._ends.get(block, 0) for block, end in found.items()):
                clicks = clicks.filter(pl.col("row") < pl.col("block").replace_strict(self._ends, default=0))
            ends.update(found)
            return clicks.with_columns(n=np.arange(count, count + len(clicks)))

        columns = list(dict.fromkeys([*columns, "block", "row"]))
        async for found in scan(self._cluster, [self._day], {}, columns, corrections=self._corrections):
            if len(clicks := await off_loop(numbered, found)):
                count += len(clicks)
                yield clicks
        self._ends = ends if self._ends is None else self._ends
        if count != sum(self._ends.values()):
            raise UnavailableError(f"{self._day['day']} was cleared while it was read; ask again")


async def marked_clicks(
    cluster: Cluster,
    day: Answer,
    rules: Sequence[Rule],
    only: ClickFilter,
    columns: Sequence[str],
    corrections: Corrections | None = None,
) -> AsyncIterator[pl.DataFrame]:
    """A scan of a row of `days.days`, for the clicks that an enforced rule marks. Rules see all clicks."""
    trial = Trial(cluster, day, [*columns, *filtered_columns(only), "standing"], corrections)
    await trial.judge([rule for rule in rules if rule.mode == "enforce"])

    def wanted(clicks: pl.DataFrame) -> pl.DataFrame:
        marked = clicks.filter(pl.col("marks") != 0, pl.col("standing") != ALLOWED)
        return passing(marked, only).select(columns)

    async for clicks in trial.clicks():
        if len(found := await off_loop(wanted, clicks)):
            yield found


def _hashed(judges: Collection[_Judge]) -> list[str]:
    """The columns of the first pass."""
    read = [field for judge in judges for field in kinds.read_fields(judge.rule)]
    return columns_for(["time", "user", MINUTE_ONLY, *read])


def _selector_of(rule: Rule) -> kinds.Selector:
    if rule.digest not in _selectors:
        # The selector gets a copy, or it would keep the rule alive for good.
        _selectors[rule.digest] = kinds.Selector(replace(rule))
        finalize(rule, _selectors.pop, rule.digest, None)
    return _selectors.get(rule.digest) or kinds.Selector(rule)


def _within(numbers: np.ndarray, clicks: pl.DataFrame) -> np.ndarray:
    """Those of the sorted numbers that a frame of a pass has."""
    return numbers[numbers.searchsorted(clicks["n"][0]) : numbers.searchsorted(clicks["n"][-1], "right")]


class _Judge:
    """One rule on one day."""

    def __init__(self, rule: Rule, start_ms: int) -> None:
        self.rule, self._start_ms, self._sees = rule, start_ms, _selector_of(rule)
        # For each frame: which clicks the rule sees, and their hashes.
        self._seen: list[np.ndarray] = []
        self._hashes: list[np.ndarray] = []
        self._collected: list[pl.DataFrame] = []
        self.suspects = self.marks = np.empty(0, np.uint32)
        self.offenders: set[str] = set()

    def note(self, fields: Fields) -> None:
        rule, is_seen = self.rule, self._sees(fields)
        if not _NEVER_BLANKED.issuperset(kinds.read_fields(rule)):
            is_seen &= fields.clicks["user"].is_not_null().to_numpy()
        self._seen.append(is_seen)
        if rule.kind == "repeat":
            times = (fields.clicks["time"].to_numpy() - self._start_ms).astype(np.uint64)
            self._hashes.append(((fields.hash_of(rule.by) >> _TIME_BITS << _TIME_BITS) + times)[is_seen])
        elif rule.kind == "limit":
            self._hashes.append(self._hash_with(fields, rule.per_ms or kinds.WHOLE_DAY_MS)[is_seen])

    def find_suspects(self) -> bool:
        """End the first pass. Gives whether a second is needed, which it never is for a `match`."""
        seen, hashes = self._seen, self._hashes
        self._seen, self._hashes = [], []
        numbers = np.flatnonzero(np.concatenate(seen)).astype(np.uint32) if seen else self.marks
        if self.rule.kind == "match" or not len(numbers):
            self.marks = numbers
            return False
        ordered = np.concatenate(hashes)
        ordered.sort()
        if self.rule.kind == "repeat":
            close = np.flatnonzero(np.diff(ordered) <= self.rule.within_ms)
            crowded = ordered[np.concatenate([close, close + 1])]
        else:
            later = ordered[self.rule.over :]
            crowded = later[later == ordered[: len(later)]]
        # The sieve passes a few other clicks too, which does no harm.
        sieve = np.zeros(_SIEVE_CELLS, bool)
        sieve[_cells(crowded)] = True
        self.suspects = numbers[np.concatenate([sieve[_cells(each)] for each in hashes])]
        return bool(len(self.suspects))

    def collect(self, clicks: pl.DataFrame, share: int, shares: int) -> None:
        """Keep one share of the suspects. Clicks that the rule must see together are in the same share."""
        rule, fields = self.rule, Fields(clicks[_within(self.suspects, clicks) - clicks["n"][0]])
        others = fields.clicks.columns if kinds.needs_order(rule) else ()
        suspects = fields.stored("time", "n", *kinds.counted_fields(rule), *others)
        if shares > 1:
            is_repeat = rule.kind == "repeat"
            period_ms = max(rule.within_ms, _PERIOD_MS) if is_repeat else rule.per_ms or kinds.WHOLE_DAY_MS
            own, next_ = (self._hash_with(fields, period_ms, later_ms) for later_ms in (0, rule.within_ms))
            suspects = suspects.filter((_cells(own) % shares == share) | (_cells(next_) % shares == share))
        self._collected.append(suspects)

    def mark(self) -> None:
        marked, self._collected = kinds.marked(self.rule, concat(self._collected), self._start_ms), []
        self.marks = np.sort(np.concatenate([self.marks, marked["n"].to_numpy().astype(np.uint32)]))
        if self.rule.bans:
            self.offenders.update(marked["user"].unique())

    def _hash_with(self, fields: Fields, period_ms: int, later_ms: int = 0) -> np.ndarray:
        """Of each click's key, and of the period that its time lies in, or a later time."""
        periods = (fields.clicks["time"].to_numpy() + later_ms - self._start_ms) // period_ms
        hashes: np.ndarray = fields.hash_of(self.rule.by) + periods.astype(np.uint64)
        return hashes


def _cells(hashes: np.ndarray) -> np.ndarray:
    cells: np.ndarray = (hashes * np.uint64(MIXER) >> np.uint64(40)).astype(np.int32)
    return cells
