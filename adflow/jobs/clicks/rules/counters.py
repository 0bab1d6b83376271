"""Finds the few keys that a repeat or a limit may have marks for, and asks the rule about those alone.

A hash only ever chooses where to look, and the real values decide. No hash is stored, since Polars' changes
between versions. All that is kept here can be made again from the blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from adflow.engine.batch import Batch
from adflow.engine.days.dates import MINUTE_MS
from adflow.engine.frames import concat
from adflow.jobs.clicks.click import MINUTE_ONLY, MIXER, Fields, columns_for, pick, where
from adflow.jobs.clicks.rules import kinds
from adflow.jobs.clicks.rules.model import Rule
from adflow.jobs.clicks.store import Blocks, Span, as_bits
from adflow.lazy import np, pl

# A click's code is the hash of its key, and below that its time within the day in so many bits.
_TIME_BITS = 27
_KEY_BITS = 63 - _TIME_BITS
_TIME_MASK = (1 << _TIME_BITS) - 1
_MINUTES = _TIME_MASK // MINUTE_MS + 1
_FIRST_CELLS, _MOST_CELLS = 1 << 16, 1 << 22
# A judge keeps the codes of so many rows, or of so many rounds if that is more.
_RECENT_CODES, _RECENT_ROUNDS, _MOST_RECENT = 64_000, 12, 1_000_000
_MOST_CANDIDATES = 1_000_000
# Rows whose codes are at hand are looked at so many times as fast as others.
_RECENT_SPEEDUP = 2
# A repeat is shown about so many rows at a time, where it can be.
_JUDGED_ROWS = 250_000
_MOST_BROKEN = 10_000
# After a takeover, the counters take in so many stored rows in each round.
_WARM_ROWS = 100_000

# Without waiting, work may read one stored row for each new one, and with no backlog so many pages more.
_FREE_PAGES = 5
# Beyond that, the work waits a millisecond for so many rows.
_ROWS_PER_MS = 2000
_BACKLOG_ROWS_PER_MS = 30


class Pace:
    """Spaces out work that reads stored rows again, so that its cost stays in step with the new rows."""

    def __init__(self) -> None:
        self.new_rows = 0
        # The further rows that were read last time, when that was, and since when work has been waiting.
        self._debt = self._since_ms = self._asked_ms = 0

    def allows(self, batch: Batch, rows: int) -> bool:
        """Whether so many rows may be read now. If not, the agent will be woken.

        Under a backlog the wait comes first, since more work will gather. Otherwise it follows the work.
        """
        shard, now_ms = batch.shard, batch.now_ms
        free = self.new_rows + (0 if shard.is_backlogged else _FREE_PAGES * batch.page_rows)
        if (debt := rows - free) > 0:
            self._asked_ms = self._asked_ms or now_ms
            if shard.is_backlogged and 0 <= now_ms - self._asked_ms < debt / _BACKLOG_ROWS_PER_MS:
                batch.wake_at(now_ms)
                return False
            if shard.has_clock and 0 <= now_ms - self._since_ms < self._debt / _ROWS_PER_MS:
                batch.wake_at(self._since_ms + self._debt / _ROWS_PER_MS)
                return False
            self._debt, self._since_ms = debt, now_ms
        self.new_rows = self._asked_ms = 0
        return True


class _Counters:
    """Clicks by the hash of their key. A cell counts every key that falls in it, so never too few."""

    def __init__(self, over: int) -> None:
        self._over, self._rows = over, 0
        self._cells = np.zeros(_FIRST_CELLS, np.min_scalar_type(over + 1))

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Gives whether each key may now be over the limit."""
        self._rows += len(keys)
        while len(self._cells) < _MOST_CELLS and self._rows * 8 > len(self._cells) * self._over > 0:
            self._cells = np.tile(self._cells, 4)
        cells = keys & (len(self._cells) - 1)
        touched, counts = np.unique(cells, return_counts=True)
        self._cells[touched] = np.minimum(self._cells[touched].astype(np.int64) + counts, self._over + 1)
        is_over: np.ndarray = self._cells[cells] > self._over
        return is_over


class _RowSet:
    """Numbers of rows, at a bit for each row."""

    def __init__(self) -> None:
        self._bytes = np.zeros(0, np.uint8)

    def lacks(self, numbers: np.ndarray) -> np.ndarray:
        if (needed := int(numbers.max(initial=0)) // 8 + 1) > len(self._bytes):
            self._bytes = np.concatenate([self._bytes, np.zeros(needed, np.uint8)])
        is_lacking: np.ndarray = self._bytes[numbers >> 3] >> (numbers & 7) & 1 == 0
        return is_lacking

    def add(self, numbers: np.ndarray) -> np.ndarray:
        """Gives whether each is new."""
        is_new = self.lacks(numbers)
        np.bitwise_or.at(self._bytes, numbers >> 3, (1 << (numbers & 7)).astype(np.uint8))
        return is_new


class Judge:
    """One repeat or limit over one day's blocks. It gives each marked row once; a new judge may again.

    `note` is shown each row once, in order. A row that may lead to a mark is a candidate, and waits for
    `look_back`. Every mark that the rows before `judged` lead to has been given, so a new judge starts there.
    """

    def __init__(
        self,
        rule: Rule,
        sees: Callable[[Fields], np.ndarray],
        blocks: Blocks,
        day_start_ms: int,
        judged: int,
        *carried: str,
    ) -> None:
        self.judged = self.noted = judged
        self._rule, self._sees, self._blocks, self._start_ms = rule, sees, blocks, day_start_ms
        self._given = ["n", "time", *kinds.counted_fields(rule), *carried]
        self._columns = columns_for(["time", MINUTE_ONLY, *kinds.read_fields(rule), *carried])
        self._counters = _Counters(rule.over) if rule.kind == "limit" else None
        self._uncounted = judged
        # The codes of the rows just before `noted`.
        self._recent = np.empty(0, np.int64)
        # The windows that have passed the limit. Each later click than `after_ms` in one is marked.
        self._broken: pl.DataFrame | None = None
        # With `distinct`: values that busy windows within the limit hold. Another such click changes nothing.
        self._harmless: pl.DataFrame | None = None
        self._candidates: list[np.ndarray] = []
        self._marked = _RowSet()
        # For each minute of the day, whether a click in it may matter to a candidate.
        self._reach = np.zeros(_MINUTES, bool)
        self._pace = Pace()

    def note(self, fields: Fields) -> pl.DataFrame | None:
        """Take in the next rows. Gives those in a window that is known to be over its limit."""
        first, codes, is_candidate = self.noted, self._codes(fields), self._sees(fields)
        kept = min(max(_RECENT_CODES, _RECENT_ROUNDS * len(codes)), _MOST_RECENT)
        self._recent = np.concatenate([self._recent[-kept:], codes])
        self.noted += len(codes)
        self._pace.new_rows += len(codes)
        marked = None
        if self._counters:
            is_warm = self._warm_up(self._counters)
            is_over = self._counters.add(codes[is_candidate] >> _TIME_BITS)
            is_candidate[is_candidate] = is_over if is_warm else True
            if self._broken is not None and is_candidate.any():
                marked = self._in_broken(where(fields.stored(*self._given), is_candidate), self._broken)
                is_candidate[marked["n"].to_numpy() - first] = False
                self._marked.add(marked["n"].to_numpy())
            if self._harmless is not None and is_candidate.any():
                candidates = self._with_window(where(fields.stored(*self._given), is_candidate))
                known = candidates.join(self._harmless, on=self._harmless.columns, how="semi")
                is_candidate[known["n"].to_numpy() - first] = False
        if is_candidate.any():
            self._candidate(codes[is_candidate])
        elif not self._candidates:
            self.judged = self.noted
        return marked

    def look_back(self, batch: Batch) -> tuple[pl.DataFrame | None, int]:
        """The marks that the candidates lead to, unless it is too soon to look. Also gives the rows read."""
        if not self._candidates:
            return None, 0
        reach, stored_end, spans, cost = as_bits(self._reach), self.noted - len(self._recent), [], 0
        for span in self._blocks.spans:
            if reach >> (span.earliest_ms - self._start_ms) // MINUTE_MS & span.minutes:
                spans.append(span)
                cost += (span.end - span.first) // (_RECENT_SPEEDUP if span.first >= stored_end else 1)
        if sum(map(len, self._candidates)) < _MOST_CANDIDATES and not self._pace.allows(batch, cost):
            return None, 0
        candidates, self._candidates, self.judged = np.sort(np.concatenate(self._candidates)), [], self.noted
        codes, numbers = self._with_keys_of(candidates, spans)
        order = codes.argsort()
        codes, numbers, marked = codes[order], numbers[order], []
        self._reach[:] = False
        choose = self._for_repeat if self._rule.kind == "repeat" else self._for_limit
        for at in choose(codes, numbers, candidates):
            if len(at):
                marked.append(self._judge(codes[at], numbers[at], candidates))
                cost += len(at)
        return concat(marked) if marked else None, cost

    def _codes(self, fields: Fields) -> np.ndarray:
        rule, offsets = self._rule, fields.clicks["time"].to_numpy() - self._start_ms
        hashes = fields.hash_of(rule.by)
        if rule.kind == "limit" and rule.per_ms:
            hashes = hashes + (offsets // rule.per_ms).astype(np.uint64) * np.uint64(MIXER)
        codes: np.ndarray = (hashes >> (64 - _KEY_BITS)).astype(np.int64) << _TIME_BITS | offsets
        return codes

    def _stored_codes(self, start: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
        for block in self._blocks.read(columns_for(["time", *self._rule.by]), start, end):
            yield block["n"][0], self._codes(Fields(block))

    def _warm_up(self, counters: _Counters) -> bool:
        """Count some of the rows from before this judge. Until it has all, every click is a candidate."""
        if end := self._uncounted:
            self._uncounted = max(0, end - _WARM_ROWS)
            for _, codes in self._stored_codes(self._uncounted, end):
                counters.add(codes >> _TIME_BITS)
        return not self._uncounted

    def _candidate(self, codes: np.ndarray) -> None:
        rule, starts = self._rule, np.flatnonzero(np.bincount((codes & _TIME_MASK) // MINUTE_MS)) * MINUTE_MS
        ends = starts + MINUTE_MS - 1
        if rule.kind == "repeat":
            starts, ends = np.maximum(0, starts - rule.within_ms), ends + rule.within_ms
        else:
            length = rule.per_ms or kinds.WHOLE_DAY_MS
            starts, ends = starts - starts % length, ends - ends % length + length - 1
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            self._reach[start // MINUTE_MS : end // MINUTE_MS + 1] = True
        self._candidates.append(codes)

    def _for_limit(self, codes: np.ndarray, numbers: np.ndarray, _: np.ndarray) -> Iterator[np.ndarray]:
        """The indexes of the sorted rows that may decide a candidate's marks."""
        at = np.arange(len(codes))
        if self._rule.void == "excess":
            # A marked row is not among the earliest of its window, so it decides nothing.
            at = at[self._marked.lacks(numbers)]
        sizes = np.unique(codes[at] >> _TIME_BITS, return_counts=True)[1]
        yield at[np.repeat(sizes > self._rule.over, sizes)]

    def _for_repeat(
        self, codes: np.ndarray, numbers: np.ndarray, candidates: np.ndarray
    ) -> Iterator[np.ndarray]:
        """As `_for_limit`. A hot key's rows are each tried against the row before, which often is enough."""
        within, gaps = self._rule.within_ms, np.diff(codes)
        # A row is in doubt if it has no mark, may have an earlier row, and is a candidate or follows one.
        is_in_doubt = _beside(gaps == 0)
        is_in_doubt[1:] |= gaps <= within
        doubted = np.flatnonzero(is_in_doubt)
        doubted = doubted[self._marked.lacks(numbers[doubted])]
        doubted = doubted[_any_between(candidates, codes[doubted] - within, codes[doubted])]

        def all_before() -> np.ndarray:
            near = np.flatnonzero(_beside(gaps <= within))
            return np.extract(_any_between(codes[doubted], codes[near], codes[near] + within), near)

        if len(at := all_before()) > min(4 * len(doubted), _JUDGED_ROWS):
            for first in range(0, len(doubted), _JUDGED_ROWS):
                part = doubted[first : first + _JUDGED_ROWS]
                yield np.union1d(part, np.maximum(part - 1, 0))
            doubted = doubted[self._marked.lacks(numbers[doubted])]
            at = all_before()
        yield at

    def _with_keys_of(self, candidates: np.ndarray, spans: list[Span]) -> tuple[np.ndarray, np.ndarray]:
        """The code and number of each row within reach that has a candidate's key, and of a few others."""
        mask = (1 << (len(candidates).bit_length() + 5)) - 1
        sieve = np.zeros(mask + 1, bool)
        sieve[candidates >> _TIME_BITS & mask] = True
        found_codes, found_numbers = [], []
        for first, codes in self._codes_in(spans):
            at = np.flatnonzero(sieve[codes >> _TIME_BITS & mask])
            at = at[self._reach[(codes[at] & _TIME_MASK) // MINUTE_MS]]
            found_codes.append(codes[at])
            found_numbers.append(at + first)
        return np.concatenate(found_codes), np.concatenate(found_numbers)

    def _codes_in(self, spans: list[Span]) -> Iterator[tuple[int, np.ndarray]]:
        stored_end = self.noted - len(self._recent)
        for span in spans:
            if span.first < stored_end:
                yield from self._stored_codes(span.first, min(span.end, stored_end))
            if span.end > stored_end:
                first = max(span.first, stored_end)
                yield first, self._recent[first - stored_end :]
                return

    def _judge(self, codes: np.ndarray, numbers: np.ndarray, candidates: np.ndarray) -> pl.DataFrame:
        """The new marks among these rows, which are sorted by their codes."""
        rule, blocks = self._rule, self._blocks
        # Only clicks with the same key and time need their other fields, to be put in order.
        is_tied = _beside(np.diff(codes) == 0) & kinds.needs_order(rule)
        columns = [name for name in self._columns if name in blocks.columns]
        parts = [(np.sort(numbers[~is_tied]), columns), (np.sort(numbers[is_tied]), None)]
        fields = Fields(concat([blocks.take(some, columns) for some, columns in parts if len(some)]))
        seen = where(fields.stored(*fields.clicks.columns, *self._given), self._sees(fields))
        marked = pick(kinds.marked(rule, seen, self._start_ms), *self._given)
        if self._counters and len(marked):
            self._remember(marked)
        if rule.distinct:
            # Only a candidate's window is sure to have been read whole.
            is_candidate = np.isin(seen["n"].to_numpy(), numbers[_any_between(candidates, codes, codes)])
            self._remember_harmless(where(seen, is_candidate), marked)
        return where(marked, self._marked.add(marked["n"].to_numpy()))

    def _remember(self, marked: pl.DataFrame) -> None:
        rule, key = self._rule, [*self._rule.by, "window"]
        after_ms = pl.col("time").min() if rule.void == "excess" else pl.lit(0, pl.Int64)
        found = marked.group_by(*rule.by, kinds.window(rule, self._start_ms)).agg(after_ms=after_ms)
        found = _copied(found.head(_MOST_BROKEN))
        if self._broken is not None:
            found = concat([self._broken, found]).unique(key, keep="last", maintain_order=True)
        self._broken = found.tail(_MOST_BROKEN)

    def _remember_harmless(self, clicks: pl.DataFrame, marked: pl.DataFrame) -> None:
        key = [*self._rule.by, "window"]
        found = self._with_window(clicks).select(*dict.fromkeys([*key, self._rule.distinct])).unique()
        found = _copied(found.head(_MOST_BROKEN))
        if self._harmless is not None:
            found = concat([self._harmless, found]).unique(maintain_order=True)
        found = found.join(self._with_window(marked), on=key, how="anti", maintain_order="left")
        self._harmless = found.tail(_MOST_BROKEN) if len(found) else None

    def _with_window(self, clicks: pl.DataFrame) -> pl.DataFrame:
        return clicks.with_columns(kinds.window(self._rule, self._start_ms))

    def _in_broken(self, clicks: pl.DataFrame, broken: pl.DataFrame) -> pl.DataFrame:
        joined = self._with_window(clicks).join(broken, on=[*self._rule.by, "window"])
        return joined.filter(pl.col("time") > pl.col("after_ms")).select(clicks.columns)


def _copied(frame: pl.DataFrame) -> pl.DataFrame:
    """A copy that shares no memory. Otherwise its text would keep alive every block that it came from."""
    return pl.DataFrame(frame.to_dict(as_series=False), frame.schema)


def _any_between(codes: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """Whether one of the sorted codes lies from each low to its high."""
    return codes.searchsorted(lows) < codes.searchsorted(highs, "right")


def _beside(is_pair: np.ndarray) -> np.ndarray:
    """From whether each two neighbours are a pair, whether each item is in one."""
    is_in_pair = np.zeros(len(is_pair) + 1, bool)
    is_in_pair[1:] = is_pair
    is_in_pair[:-1] |= is_pair
    return is_in_pair
